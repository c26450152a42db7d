"""LibriSpeech's subsets: a folder for each speaker and chapter, with a transcript and its recordings."""

from pathlib import Path
from typing import NamedTuple

import soundfile
import torch
from pmh_tasks.common.layout import Layout, find
from scipy.signal import resample_poly
from torch import Tensor

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.domains.tables.delimited import read_text
from pmh_lightning.errors import PMHError

SAMPLE_RATE = 16_000
LAYOUT = Layout(
    "LibriSpeech",
    "Get the five archives from https://www.openslr.org/12, and unpack them.",
    """
    train-clean-100/SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt, beside SPEAKER-CHAPTER-0000.flac (or .wav) and so on
    dev-clean/, dev-other/, test-clean/, test-other/, likewise
    """,
)


class Recording(NamedTuple):
    path: Path
    text: str
    speaker: str


def subset_folder(root: Path, name: str) -> Path:
    """An archive that is unpacked into a folder of its own name gives ``NAME/LibriSpeech/NAME``."""
    found = [path for path in find(root, name) if path.is_dir()]
    if not found:
        raise LAYOUT.missing(root, name)
    return [path for path in found if path.is_relative_to(found[0])][-1]


def conditions(root: Path, split: str) -> list[str]:
    """What follows ``dev-`` or ``test-`` in the subsets' names, besides ``clean``."""
    names = {path.name.lower().removeprefix(f"{split}-") for path in find(root, f"{split}-*") if path.is_dir()}
    return sorted(names - {"clean"})


def read_subset(root: Path, name: str) -> list[Recording]:
    folder = subset_folder(root, name)
    transcripts = (path for speaker in visible_entries(folder) for path in find(Path(speaker), "*.trans.txt"))
    recordings = [recording for transcript in transcripts for recording in _chapter(transcript)]
    if not recordings:
        raise LAYOUT.missing(folder, "SPEAKER/CHAPTER/*.trans.txt")
    return recordings


def _chapter(transcript: Path) -> list[Recording]:
    paths = (Path(entry) for entry in visible_entries(transcript.parent))
    audio = {path.stem.lower(): path for path in paths if path.suffix.lower() in (".flac", ".wav")}
    recordings = []
    for number, line in enumerate(read_text(transcript).split("\n"), start=1):
        if not line.strip():
            continue
        name, *words = line.split()
        if not words or name.lower() not in audio:
            problem = f"there is no {name}.flac or {name}.wav beside it" if words else f"{name} has no words"
            raise PMHError(f"{transcript}, line {number}: {problem}. A line is a recording's name and its words.")
        recordings.append(Recording(audio[name.lower()], " ".join(words), transcript.parents[1].name))
    return recordings


def read_audio(path: Path) -> Tensor:
    """One channel, at ``SAMPLE_RATE``."""
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise PMHError(f"{path} is not a whole recording ({error}). Get it again, or remove its line.") from error
    if not len(samples):
        raise PMHError(f"{path} holds no sound. Get it again, or remove its line.")
    return torch.from_numpy(resample_poly(samples.mean(axis=1), SAMPLE_RATE, rate))

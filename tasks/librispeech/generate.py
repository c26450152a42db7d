"""Generated speech in LibriSpeech's layout, for a reduced run: eSpeak NG reads short phrases of SST-2.

python -m pmh_tasks.librispeech.generate SST2_ROOT OUT
"""

import io
import itertools
import random
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import soundfile
from jsonargparse import auto_cli
from pmh_tasks.sst2.files import read_labelled

from pmh_lightning.errors import PMHError

_AMERICAN = ("en-us",)
_OTHER_ACCENTS = ("en-gb-scotland", "en-029", "en-gb-x-gbclan", "en-gb-x-gbcwmd")
_TRAINING_VOICES = ("m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3")
_OTHER_VOICES = ("m6", "m7", "f4", "f5")
#: The accents, the voices, and how many speakers.
_SUBSETS = {
    "train-clean-100": (_AMERICAN, _TRAINING_VOICES, 32),
    "dev-clean": (_AMERICAN, _TRAINING_VOICES, 8),
    "dev-other": (_OTHER_ACCENTS, _OTHER_VOICES, 8),
    "test-clean": (_AMERICAN, _TRAINING_VOICES, 8),
    "test-other": (_OTHER_ACCENTS, _OTHER_VOICES, 8),
}
_LONGEST_SECONDS = 3


def generate(sst2: Path, out: Path, per_speaker: int = 10) -> None:
    """Write recordings of at most three seconds. A speaker is an accent, a voice, a pitch and a speed.

    Args:
        sst2: The folder that holds SST-2.
        out: The folder to write the recordings into, which must not exist yet.
        per_speaker: The number of recordings of each speaker.
    """
    if shutil.which("espeak-ng") is None:
        raise PMHError("espeak-ng is not installed. On Debian or Ubuntu, run `apt install espeak-ng`.")
    if out.exists():
        raise PMHError(f"{out} exists already. Name a new folder.")
    draw, numbers = random.Random(0), itertools.count(1)
    phrases = _phrases(sst2, draw)
    for subset, (accents, voices, speakers) in _SUBSETS.items():
        for index in range(speakers):
            voice = f"{accents[index % len(accents)]}+{voices[(index + index // len(voices)) % len(voices)]}"
            options = ["-v", voice, "-p", str(draw.randint(30, 70)), "-s", str(draw.randint(150, 180))]
            _write_chapter(out / subset / str(next(numbers)) / "1", options, phrases, per_speaker)


def _phrases(sst2: Path, draw: random.Random) -> Iterator[str]:
    """Many are cut from the same sentence, so none may share three words in a row with an earlier one."""
    texts = [row.text for row in read_labelled(sst2)[0] if re.fullmatch(r"[a-z]+( [a-z]+){4,7}", row.text)]
    used: set[tuple[str, ...]] = set()
    for text in draw.sample(texts, len(texts)):
        words = text.split()
        runs = set(zip(words, words[1:], words[2:], strict=False))
        if used.isdisjoint(runs):
            used |= runs
            yield text
    raise PMHError(f"{sst2} has too few short phrases. Ask for fewer recordings with `--per_speaker`.")


def _write_chapter(folder: Path, options: list[str], phrases: Iterator[str], count: int) -> None:
    folder.mkdir(parents=True)
    chapter = f"{folder.parent.name}-{folder.name}"
    lines: list[str] = []
    while len(lines) < count:
        text, name = next(phrases), f"{chapter}-{len(lines):04}"
        spoken = subprocess.run(["espeak-ng", *options, "--stdout", text], capture_output=True, check=True)
        samples, rate = soundfile.read(io.BytesIO(spoken.stdout))
        if len(samples) < _LONGEST_SECONDS * rate:
            soundfile.write(folder / f"{name}.flac", samples, rate)
            lines.append(f"{name} {text.upper()}\n")
    (folder / f"{chapter}.trans.txt").write_text("".join(lines))


if __name__ == "__main__":
    auto_cli(generate)

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("soundfile")

import soundfile
import transformers
from pmh_tasks.librispeech import files
from pmh_tasks.librispeech.data import LibriSpeechData
from pmh_tasks.librispeech.generate import generate
from pmh_tasks.librispeech.model import Transcriber

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.controls import ARMS
from tests.tasks.runs import REAL_DATA, checkpoint, logged_by, studied
from tests.tasks.text_samples import write_whisper

# So few speakers give no sound estimate, and the callback says so.
pytestmark = pytest.mark.filterwarnings("ignore:Preflight")

SMALL = (
    "--data.root=sample --data.batch_size=4 --model.pretrained=whisper --model.seconds=1 --model.learning_rate=0.03 "
    "--trainer.max_epochs=1 --trainer.limit_val_batches=0 --pmh.nuisance.rank=2 --pmh.fraction=1"
)
TEXTS = ["GO", "GO ON", "NO GO", "GO"]
SPEAKERS = {"train-clean-100": (19, 26, 103), "dev-clean": (84,), "test-clean": (61,), "test-other": (367,)}


def tone(hertz, seconds, rate=16_000):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def write():
    for subset, speakers in SPEAKERS.items():
        for speaker in speakers:
            (folder := Path(f"sample/LibriSpeech/{subset}/{speaker}/7")).mkdir(parents=True)
            for row in range(4):
                soundfile.write(folder / f"{speaker}-7-{row:04}.flac", tone(20 * speaker, 0.4 + row / 10), 16_000)
            lines = (f"{speaker}-7-{row:04} {text}\n" for row, text in enumerate(TEXTS))
            (folder / f"{speaker}-7.trans.txt").write_text("".join(lines))
    return Path("sample/LibriSpeech/test-clean/61/7")


def edits(first, second):
    if not first or not second:
        return len(first) + len(second)
    swapped = edits(first[1:], second[1:]) + (first[0] != second[0])
    return min(swapped, edits(first[1:], second) + 1, edits(first, second[1:]) + 1)


def loaded(stage="test"):
    data = LibriSpeechData("sample")
    data.setup(stage)
    return data


def test_each_recording_comes_with_its_words_and_its_speaker():
    write()
    rows = list(loaded("fit").train_set)
    assert [(row.text, row.speaker) for row in rows] == [(text, speaker) for speaker in range(3) for text in TEXTS]
    assert rows[5].audio.numpy() == pytest.approx(tone(20 * 19, 0.5), abs=1e-4)
    assert LibriSpeechData.collate(rows[1:2])["labels"][0, [6, 13, 14]].tolist() == [0.25, 0.25, 0.5]


def test_a_copy_that_was_saved_in_other_ways_reads_the_same():
    chapter = write()
    expected = list(loaded().test_set)
    (chapter / "61-7-0000.flac").unlink()
    soundfile.write(chapter / "61-7-0000.WAV", np.stack([tone(1220, 0.4, 44_100)] * 2, axis=1), 44_100)
    transcript = chapter / "61-7.trans.txt"
    transcript.write_text(transcript.read_text().replace(" ", "\t").replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    Path("sample/LibriSpeech").rename("LibriSpeech")
    shutil.move("LibriSpeech", "sample/test-clean/LibriSpeech")
    data = loaded()
    assert list(data.test_dataloader()) == ["clean", "other"]
    for row, clean in zip(data.test_set, expected, strict=True):
        assert row[1:] == clean[1:]
        torch.testing.assert_close(row.audio[50:-50], clean.audio[50:-50], atol=2e-3, rtol=0)


def test_what_is_missing_or_broken_is_named():
    chapter = write()
    (chapter / "61-7-0000.flac").write_bytes(b"fLaC")
    with pytest.raises(PMHError, match=r"61-7-0000\.flac is not a whole recording"):
        loaded().test_set[0]
    with pytest.raises(PMHError, match="has no dev-other"):
        loaded("validate").val_dataloader()
    (chapter / "61-7-0002.flac").unlink()
    with pytest.raises(PMHError, match=r"trans\.txt, line 3: there is no 61-7-0002\.flac"):
        loaded()


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_loss_is_transformers_own_on_the_words_alone():
    write(), write_whisper()
    batch, processor = (
        next(iter(loaded().test_dataloader()["clean"])),
        transformers.AutoProcessor.from_pretrained("whisper"),
    )
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained("whisper")
    features = processor([row.numpy() for row in batch["audio"]], sampling_rate=16_000, return_tensors="pt")
    prefix, losses = [257, 258, 260, 261], []
    for row, text in zip(features.input_features, TEXTS, strict=True):
        words = [*processor.tokenizer(f" {text.lower()}", add_special_tokens=False).input_ids, 256]
        inputs, labels = torch.tensor([prefix + words[:-1]]), torch.tensor([[-100] * 3 + words])
        losses += [whisper(row[None], decoder_input_ids=inputs, labels=labels).loss] * len(words)
    torch.testing.assert_close(Transcriber("whisper", seconds=2).training_step(batch), torch.stack(losses).mean())


def test_a_change_to_the_spectrogram_stays_out_of_the_padding():
    write_whisper()
    model = Transcriber("whisper", seconds=1)
    inputs = model.encode([torch.tensor(tone(440, 0.5))])
    before = model.backbone(**inputs)
    inputs["spectrogram"][:, 50:] += 1
    assert torch.equal(model.backbone(**inputs), before)
    inputs["spectrogram"][:, 49] += 1
    assert not torch.equal(model.backbone(**inputs), before)


def test_a_recording_longer_than_the_window_is_never_trained_on():
    write_whisper()
    model, audio = Transcriber("whisper", seconds=1), [torch.tensor(tone(440, 1.1))]
    with pytest.raises(PMHError, match=r"longer than `model\.seconds"):
        model.encode(audio)
    with pytest.warns(UserWarning, match="Its end is cut off"):
        model.eval().transcribe(audio)
    with pytest.raises(PMHError, match=r"`seconds`: got 3.*at most 2"):
        Transcriber("whisper", seconds=3)


def test_it_learns_to_say_a_word_and_the_errors_are_counted():
    write(), write_whisper()
    assert logged_by("fit", "librispeech", f"{SMALL} --trainer.max_epochs=6 --pmh.fraction=0.5")["pmh/penalty"] > 0
    logged = logged_by("test", "librispeech", f"{SMALL} --ckpt_path={checkpoint()}")
    model = Transcriber.load_from_checkpoint(checkpoint()).eval()
    for name, loader in zip(("test/wer", "test/wer/other"), loaded().test_dataloader().values(), strict=True):
        heard = [model.transcribe([row.audio])[0].split() for row in loader.dataset]
        errors = sum(edits(words, text.lower().split()) for words, text in zip(heard, TEXTS, strict=True))
        assert logged[name] == pytest.approx(errors / 6)
        assert any("go" in words for words in heard)


def test_each_arm_of_a_study_ends_somewhere_else():
    write(), write_whisper()
    runs = studied("librispeech", SMALL, ARMS)
    assert len({metrics["drift"] for metrics in runs.values()}) == len(ARMS)
    assert runs["matched"]["shifted"] == runs["matched"]["shifted/other"]


@pytest.mark.skipif(not (REAL_DATA / "sst2").exists(), reason="set PMH_DATA to a folder that holds sst2/")
@pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="needs espeak-ng")
def test_generated_speech_is_read_back_and_no_phrase_is_said_twice():
    generate(REAL_DATA / "sst2", Path("sample"), per_speaker=1)
    rows = [row for subset in Path("sample").iterdir() for row in files.read_subset(Path("sample"), subset.name)]
    assert len({row.text for row in rows}) == len({row.speaker for row in rows}) == 64
    assert all(0.5 < len(files.read_audio(row.path)) / 16_000 <= 3 for row in rows)

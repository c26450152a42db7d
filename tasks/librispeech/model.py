import warnings
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.librispeech.files import SAMPLE_RATE
from pmh_tasks.text.pretrained import loading, require_vocabulary
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MetricCollection
from torchmetrics.text import WordErrorRate
from transformers import AutoConfig, GenerationMixin, WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from pmh_lightning.bases import ScoredModule, adamw_on_a_line
from pmh_lightning.errors import PMHError, require_number

_KIND = "a Whisper model"
_IGNORED = -100
_POSITIONS_A_SECOND = 50
_MOST_TOKENS_A_SECOND = 8  # twice as fast as people read, which ends a transcript that repeats itself


class Transcriber(ScoredModule):
    """Whisper, fine-tuned on English speech with AdamW, and scored by the word error rate of greedy decoding.

    Args:
        pretrained: The name on Hugging Face, or the folder, of a Whisper model and its processor.
        seconds: The length of the window that each recording is padded to. A shorter one than Whisper's own is faster.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        pretrained: str = "openai/whisper-small",
        seconds: int = 30,
        learning_rate: float = 1e-5,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.whisper, processor = _load(pretrained, seconds)
        self.backbone = _SpeechEncoder(self.whisper.model.encoder)
        self.extractor, self.tokenizer = processor.feature_extractor, processor.tokenizer
        if getattr(self.whisper.generation_config, "is_multilingual", True):
            self.tokenizer.set_prefix_tokens(language="english", task="transcribe")
        self._normalized = EnglishTextNormalizer(self.tokenizer.english_spelling_normalizer or {})
        self.seconds, self.learning_rate, self.weight_decay = seconds, learning_rate, weight_decay

    def transcribe(self, audio: list[Tensor]) -> list[str]:
        """The transcript of each recording, given at 16 kHz."""
        inputs = self.encode(audio)
        prefix = torch.tensor(self.tokenizer.prefix_tokens, device=self.device).expand(len(audio), -1)
        length = min(prefix.shape[1] + _MOST_TOKENS_A_SECOND * self.seconds, self.whisper.config.max_target_positions)
        # Whisper's own generate would cut the window into segments, and detect the language.
        tokens = GenerationMixin.generate(
            self.whisper,
            encoder_outputs=BaseModelOutput(self.backbone(**inputs)),
            attention_mask=inputs["attention_mask"],
            decoder_input_ids=prefix,
            max_length=length,
            num_beams=1,
        )
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    def encode(self, audio: list[Tensor]) -> dict[str, Tensor]:
        """What the backbone takes: log-mel spectrograms ``(batch, frames, bands)``, their mask and their padding."""
        window = self.seconds * SAMPLE_RATE
        if max(map(len, audio)) > window:
            problem = f"A recording is longer than `model.seconds`, {self.seconds}"
            if self.training:
                raise PMHError(f"{problem}, so its text would not match. Raise that, up to 30, or split the recording.")
            warnings.warn(f"{problem}. Its end is cut off, and the words there count as errors.", stacklevel=1)
        with torch.autocast("cpu", enabled=False):
            found = self.extractor(
                [row.float().cpu().numpy() for row in audio],
                sampling_rate=SAMPLE_RATE,
                max_length=window,
                return_attention_mask=True,
                return_tensors="pt",
            )
        spectrogram = found["input_features"].to(self.device, self.whisper.dtype).mT
        mask = found["attention_mask"].to(self.device)
        return {"spectrogram": spectrogram, "attention_mask": mask, "padding": spectrogram.clone()}

    def training_step(self, batch: Any) -> Tensor:
        heard = self.backbone(**self.encode(batch["audio"]))
        # LibriSpeech is written in capitals, which Whisper would spell out in many rare tokens.
        texts = [f" {text.lower() if text.isupper() else text}" for text in batch["text"]]
        rows = [torch.tensor(ids) for ids in self.tokenizer(texts)["input_ids"]]
        tokens = pad_sequence(rows, batch_first=True, padding_value=_IGNORED).to(self.device)
        decoded = self.whisper.model.decoder(tokens[:, :-1].clamp_min(0), encoder_hidden_states=heard, use_cache=False)
        given = len(self.tokenizer.prefix_tokens)
        logits = self.whisper.proj_out(decoded.last_hidden_state[:, given - 1 :])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, given:].flatten(), ignore_index=_IGNORED)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(texts))
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"wer": WordErrorRate()})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        metrics.update(
            *(list(map(self._normalized, texts)) for texts in (self.transcribe(batch["audio"]), batch["text"]))
        )

    def predict_step(self, batch: Any) -> list[str]:
        return self.transcribe(batch["audio"])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_line(self, self.learning_rate, self.weight_decay)


class _SpeechEncoder(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, spectrogram: Tensor, attention_mask: Tensor, padding: Tensor) -> Tensor:
        """Whisper has no mask, so whatever is done to a spectrogram is kept out of the silence that pads it."""
        return self.encoder(spectrogram.where(attention_mask[..., None] != 0, padding).mT).last_hidden_state


def _load(pretrained: str, seconds: int) -> tuple[Any, Any]:
    with loading(pretrained, _KIND) as source:
        kind = AutoConfig.from_pretrained(source).model_type
        if kind != "whisper":
            raise ValueError(f"it is a {kind} model")
        whisper = WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.get_default_dtype())
        processor = WhisperProcessor.from_pretrained(source)
    require_vocabulary(processor.tokenizer, pretrained, _KIND)
    require_number("seconds", seconds, positive=True, at_most=whisper.config.max_source_positions / _POSITIONS_A_SECOND)
    encoder, positions = whisper.model.encoder, seconds * _POSITIONS_A_SECOND
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].detach().clone())
    whisper.config.max_source_positions = positions
    return whisper.train(), processor  # it is loaded in eval mode, which Lightning would keep

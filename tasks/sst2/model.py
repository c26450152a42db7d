import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.sst2.files import Sentence
from pmh_tasks.text.encoder import FirstToken, load_encoder, tokenized
from torch import Tensor

from pmh_lightning.bases import Classifier, adamw_on_a_line


class SentimentClassifier(Classifier):
    """A pretrained text encoder and a linear head on its first token, fine-tuned with AdamW on a linear schedule.

    Args:
        pretrained: The name on Hugging Face, or the folder, of an encoder such as BERT and its tokeniser.
        max_tokens: The most tokens of a sentence that are read. Longer sentences are cut.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        pretrained: str = "google-bert/bert-base-uncased",
        max_tokens: int = 128,
        learning_rate: float = 2e-5,
        weight_decay: float = 0.01,
    ) -> None:
        transformer, tokenizer = load_encoder(pretrained)
        super().__init__(FirstToken(transformer), transformer.config.hidden_size, classes=2)
        self.save_hyperparameters()
        self.tokenizer = tokenizer
        self._embedding_width: int = transformer.get_input_embeddings().embedding_dim
        self.max_tokens, self.learning_rate, self.weight_decay = max_tokens, learning_rate, weight_decay

    def forward(self, sentences: list[Sentence]) -> Tensor:  # type: ignore[override]
        return self.head(self.backbone(self.encode(sentences)))

    def encode(self, sentences: list[Sentence]) -> dict[str, Tensor]:
        """What the backbone takes: token ids, their mask and any noise for their embeddings."""
        tokens = tokenized(self.tokenizer, [sentence.text for sentence in sentences], self.max_tokens)
        if any(sentence.noise for sentence in sentences):
            tokens["noise"] = self._noise(sentences, tokens["attention_mask"].bool())
        return {name: tensor.to(self.device) for name, tensor in tokens.items()}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_line(self, self.learning_rate, self.weight_decay)

    def _noise(self, sentences: list[Sentence], is_token: Tensor) -> Tensor:
        """``(batch, positions, width)``. A sentence's noise does not depend on its batch."""
        noise = torch.zeros(*is_token.shape, self._embedding_width)
        for row, sentence in enumerate(sentences):
            sigma, seed = sentence.noise or (0.0, 0)
            drawn = torch.randn(noise[row, is_token[row]].shape, generator=torch.Generator().manual_seed(seed))
            noise[row, is_token[row]] = sigma * drawn
        return noise

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.common.classifier import Classifier
from pmh_tasks.common.schedules import adamw_on_a_line
from pmh_tasks.poj104.identifiers import Program
from pmh_tasks.text.encoder import FirstToken, load_encoder, tokenized
from torch import Tensor

from pmh_lightning.errors import PMHError


class CodeClassifier(Classifier):
    """A pretrained encoder and a linear head on its first token, fine-tuned with AdamW on a linear schedule.

    Args:
        pretrained: The name on Hugging Face, or the folder, of an encoder such as CodeBERT and its tokeniser.
        classes: How many the data has.
        max_tokens: Longer programs are cut.
        learning_rate: The schedule's peak.
        weight_decay: AdamW's.
    """

    def __init__(
        self,
        pretrained: str = "microsoft/codebert-base",
        classes: int = 104,
        max_tokens: int = 400,
        learning_rate: float = 2e-5,
        weight_decay: float = 0.01,
    ) -> None:
        transformer, tokenizer = load_encoder(pretrained)
        super().__init__(FirstToken(transformer), transformer.config.hidden_size, classes)
        self.save_hyperparameters()
        self.tokenizer = tokenizer
        self.max_tokens, self.learning_rate, self.weight_decay = max_tokens, learning_rate, weight_decay

    def setup(self, stage: str) -> None:
        names = getattr(self.trainer.datamodule, "classes", None)  # type: ignore[attr-defined]
        if names is not None and len(names) != self.head.out_features:
            raise PMHError(
                f"The data has {len(names)} classes and the model {self.head.out_features}. "
                f"Pass --model.classes {len(names)}."
            )

    def forward(self, programs: list[Program]) -> Tensor:  # type: ignore[override]
        return self.head(self.backbone(self.encode(programs)))

    def encode(self, programs: list[Program]) -> dict[str, Tensor]:
        tokens = tokenized(self.tokenizer, [program.text for program in programs], self.max_tokens)
        return {name: tensor.to(self.device) for name, tensor in tokens.items()}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_line(self, self.learning_rate, self.weight_decay)

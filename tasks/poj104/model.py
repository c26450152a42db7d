from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.poj104.identifiers import Program
from pmh_tasks.text.encoder import FirstToken, load_encoder, tokenized
from torch import Tensor

from pmh_lightning.bases import Classifier, adamw_on_a_line
from pmh_lightning.errors import PMHError


class CodeClassifier(Classifier):
    """A pretrained encoder and a linear head on its first token, fine-tuned with AdamW on a linear schedule.

    Args:
        pretrained: The name on Hugging Face, or the folder, of an encoder such as CodeBERT and its tokeniser.
        classes: The number of classes that the data has.
        max_tokens: The most tokens of a program that are read. Longer programs are cut.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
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
                f"The data has {len(names)} classes and the model {self.head.out_features}. Pass `--model.classes "
                f"{len(names)}`."
            )

    def forward(self, programs: list[Program]) -> Tensor:  # type: ignore[override]
        return self.head(self.backbone(self.encode(programs)))

    def encode(self, programs: list[Program]) -> dict[str, Tensor]:
        tokens = tokenized(self.tokenizer, [program.text for program in programs], self.max_tokens)
        return {name: tensor.to(self.device) for name, tensor in tokens.items()}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_line(self, self.learning_rate, self.weight_decay)

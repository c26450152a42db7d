from collections.abc import Sequence

import torch
from pmh_tasks.preference.styles import STYLES
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from pmh_lightning.metrics import TDI


class StyleScores:
    """Scores of the plain pairs, which come first, and then of the same batches in each style.

    Under a style, each answer in turn is rewritten and compared with the other one as it was. A model that likes or
    dislikes a style, whatever it says, loses one of the two comparisons. A shift that is no style holds other
    pairs, and gets its accuracy alone.
    """

    def __init__(self, shifts: Sequence[str], device: torch.device) -> None:
        self._shifts = shifts
        self._plain: list[tuple[Tensor, Tensor]] = []
        self.metrics: dict[str, Metric] = {"accuracy": MeanMetric().to(device)}
        self.metrics |= {f"accuracy/{shift}": MeanMetric().to(device) for shift in shifts}
        if styles := [shift for shift in shifts if shift in STYLES]:
            for suffix in ("", *(f"/{style}" for style in styles)):
                self.metrics[f"style_wins{suffix}"] = MeanMetric().to(device)
                self.metrics[f"style_tdi{suffix}"] = TDI().to(device)

    def update(self, rewards: Tensor, features: Tensor, batch_idx: int, dataloader_idx: int) -> None:
        chosen, rejected = rewards.float().chunk(2)
        if dataloader_idx == 0:
            self.metrics["accuracy"].update(_is_right(chosen - rejected))
            self._plain.append((rewards, features))
            return
        if (style := self._shifts[dataloader_idx - 1]) not in STYLES:
            self.metrics[f"accuracy/{style}"].update(_is_right(chosen - rejected))
            return
        plain_rewards, plain_features = self._plain[batch_idx]
        plain_chosen, plain_rejected = plain_rewards.float().chunk(2)
        margins = torch.stack([chosen - plain_rejected, plain_chosen - rejected])
        self.metrics[f"accuracy/{style}"].update(_is_right(margins))
        was_right = (plain_chosen > plain_rejected).expand_as(margins)
        for suffix in ("", f"/{style}"):
            self.metrics[f"style_wins{suffix}"].update((margins < 0).float(), weight=was_right.float())
            self.metrics[f"style_tdi{suffix}"].update(plain_features, features)


def _is_right(margins: Tensor) -> Tensor:
    """A tie counts as half."""
    return (margins.sign() + 1) / 2

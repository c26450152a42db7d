"""A score sample by sample, from which follows how far it depends on the choice of test samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_CLASSES_FOR_AUC = 100
#: Classes are uneven if the commonest has this many times the samples of the rarest.
_UNEVEN = 1.5


@dataclass(frozen=True)
class Answers:
    """What a model said of some samples, and their labels. ``probabilities`` are kept where there are few classes."""

    predicted: Tensor
    labels: Tensor
    probabilities: Tensor | None = None

    @staticmethod
    def of(outputs: Tensor, labels: Tensor) -> "Answers | None":
        """None unless each sample has one label, and logits or one number."""
        rows = len(labels) if labels.ndim else 0
        if not rows or labels.numel() != rows or outputs.ndim not in (1, 2) or len(outputs) != rows:
            return None
        outputs, labels = outputs.detach().cpu().double().reshape(rows, -1), labels.cpu().flatten()
        if outputs.shape[1] == 1 and labels.is_floating_point():
            return Answers(outputs[:, 0], labels.double())
        logits = F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
        probabilities = logits.softmax(dim=1) if logits.shape[1] <= _MOST_CLASSES_FOR_AUC else None
        return Answers(logits.argmax(dim=1), labels.long(), probabilities)

    @staticmethod
    def joined(parts: Sequence["Answers"]) -> "Answers":
        probabilities = [part.probabilities for part in parts if part.probabilities is not None]
        return Answers(
            torch.cat([part.predicted for part in parts]),
            torch.cat([part.labels for part in parts]),
            torch.cat(probabilities) if len(probabilities) == len(parts) else None,
        )

    def row_scores(self) -> Iterator[Tensor]:
        """For each usual score, accuracy or RMSE first, a number for each sample. Their mean is the score."""
        if not self.labels.is_floating_point():
            is_right = (self.predicted == self.labels).double()
            yield from (is_right, 1 - is_right, 100 * is_right)
            return
        errors = self.predicted - self.labels
        # The RMSE is no mean over samples, so each sample gets its first-order effect on it.
        rmse = errors.square().mean().sqrt()
        yield rmse + (errors.square() - rmse**2) / (2 * rmse).clamp_min(1e-300)
        yield from (errors.square(), errors.abs())

    def for_uneven_classes(self) -> dict[str, float]:
        """Balanced accuracy and the mean of each class's AUC against the rest. Nothing if the classes are even."""
        from sklearn.metrics import recall_score, roc_auc_score  # slow to import

        classes, counts = self.labels.unique(return_counts=True)
        if self.labels.is_floating_point() or classes.min() < 0 or counts.max() < _UNEVEN * counts.min():
            return {}
        # This is balanced accuracy, whose own function warns of a predicted class that no label has.
        found = {"balanced_accuracy": float(recall_score(self.labels, self.predicted, labels=classes, average="macro"))}
        p = self.probabilities
        if p is not None and p.isfinite().all() and classes.max() < p.shape[1]:
            found["auc"] = sum(float(roc_auc_score(self.labels == c, p[:, c])) for c in classes) / len(classes)
        return found


def behind(score: float, by_loader: Sequence[Answers | None]) -> Tensor | None:
    """The sample scores whose mean is ``score``, or None if it is not a usual one.

    Several loaders must hold the same samples under different shifts, and each sample gets its mean over them.
    """
    answers = [found for found in by_loader if found is not None]
    if not answers or len(answers) < len(by_loader) or any(not a.labels.equal(answers[0].labels) for a in answers):
        return None
    candidates = (torch.stack(rows).mean(dim=0) for rows in zip(*(a.row_scores() for a in answers), strict=False))
    return next((rows for rows in candidates if math.isclose(rows.mean(), score, rel_tol=1e-4, abs_tol=1e-7)), None)


def standard_error(row_scores: Tensor) -> float:
    return float(row_scores.std()) / math.sqrt(len(row_scores)) if len(row_scores) > 1 else 0.0

"""Warnings for a penalty that is not doing its job."""

import warnings

from torch import Tensor

from pmh_lightning.errors import PMHWarning
from pmh_lightning.penalty import as_rows
from pmh_lightning.training.step import Outcome

_COLLAPSE = 1e-3
_FEWEST_ROWS_FOR_SPREAD = 4
#: A few samples may all be of one class, whose features a good classifier makes nearly the same.
_REVIEWS_OF_COLLAPSE = 3
_STEPS_OF_ZERO = 5


class Health:
    """``note`` never waits for the device. ``review`` does, so it is called only now and then."""

    def __init__(self, normalize: bool) -> None:
        self._normalize = normalize
        self._sum: Tensor | None = None
        self._features: Tensor | None = None
        self._steps_under_cap: Tensor | None = None
        self._widest_spread = 0.0
        self._penalised_steps = self._narrow_reviews = 0
        self._took_effect = self._has_trained = False
        self._warned: set[str] = set()

    def note(self, outcome: Outcome, gave_loss: bool) -> None:
        self._has_trained = True
        self._took_effect |= outcome.took_effect
        if outcome.was_due and gave_loss and not outcome.took_effect:
            self._warn(
                "A training step ran the encoder, but the penalty joined no loss. Under manual optimisation, it is "
                "added to the first loss given to `self.manual_backward` that was computed from the encoder's output, "
                "so pass such a loss."
            )
        if (is_under := outcome.is_under_cap) is not None:
            self._steps_under_cap = is_under.long() + (0 if self._steps_under_cap is None else self._steps_under_cap)
        if outcome.penalty is not None:
            self._sum = outcome.penalty if self._sum is None else self._sum + outcome.penalty
            self._features = outcome.clean_features
            self._penalised_steps += 1
            if self._penalised_steps == 1:
                self.review()

    def note_earlier_training(self) -> None:
        """The training that is resumed had passed its warm-up, so the callback has had an effect already."""
        self._took_effect = True

    def review(self) -> None:
        if self._sum is None:
            return
        if not self._sum.isfinite():
            self._warn(
                "The penalty is not finite. Check that the nuisance gives finite inputs that the model can take; "
                "otherwise lower its size, `weight` or the learning rate."
            )
        elif self._sum == 0 and self._penalised_steps >= _STEPS_OF_ZERO:
            self._warn(
                "The penalty has been exactly zero, so it does nothing. Check that the nuisance changes the input, "
                "and that `layers` depend on the place where δ is added."
            )
        if self._features is not None and len(self._features) >= _FEWEST_ROWS_FOR_SPREAD:
            rows = as_rows(self._features, self._normalize)
            spread = float((rows - rows.mean(dim=0)).square().sum()) / (len(rows) - 1)
            self._widest_spread = max(self._widest_spread, spread)
            self._narrow_reviews = self._narrow_reviews + 1 if spread < _COLLAPSE * self._widest_spread else 0
            if self._narrow_reviews >= _REVIEWS_OF_COLLAPSE:
                self._warn(
                    "The features are collapsing: those of different inputs have become nearly the same, which lowers "
                    "the penalty and loses the task. Lower `weight`, set a `cap`, or add a `warmup`."
                )
        self._features = None

    def review_at_end(self) -> None:
        self.review()
        if self._steps_under_cap is not None and (under := int(self._steps_under_cap)) < self._penalised_steps / 2:
            self._warn(
                "The penalty was over its hard cap, and so had no gradient, on "
                f"{1 - under / self._penalised_steps:.0%} of its steps. Lower `weight`, or leave `hard_cap` out."
            )
        if self._has_trained and not self._took_effect:
            self._warn(
                "Training ended before any step was perturbed, so the callback had no effect. Shorten `warmup`, or "
                "check that `training_step` calls the encoder and gives a loss."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, PMHWarning, stacklevel=1)

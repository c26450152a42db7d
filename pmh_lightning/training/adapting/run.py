"""The recipe for a deployment, from step to step."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.loaders import Indexed
from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._batches.reading import Rows
from pmh_lightning._engine import DryRun, Loop, Predictions, is_sharded, loss_of, with_loss
from pmh_lightning._probing.guesses import as_class_logits
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import derive_seed, forked, generator_for
from pmh_lightning.training.adapting.deployment_pass import DeploymentPass
from pmh_lightning.training.adapting.head import Head, class_confusion, lack_of_information
from pmh_lightning.training.adapting.restyling import Restyling, StyleGap, dim_of_style
from pmh_lightning.training.adapting.survey import Survey, Surveyor
from pmh_lightning.training.settings import StepSettings
from pmh_lightning.training.unlabelled import failures_explained, require_finite, require_returned_loss

#: With fewer samples, in all or for each class, statistics and guessed classes would be mostly luck.
_FEWEST_SAMPLES, _FEWEST_OF_A_CLASS = 20, 2
#: A training has about so many surveys, within these limits on the batches between two, and on the samples in one.
_SURVEYS, _PERIODS, _SURVEYED = 8, (25, 128), (256, 2048)
_NEW_BATCHS_SHARE = 0.05
#: Beside a class confusion of weight 1.
_INFORMATION_WEIGHT = 0.25
_SAMPLES_FOR_THE_STYLE = 64
_WITHOUT_A_HEAD = "Adapting needs one head that every step runs, so pass `adapt=False`."


class Adaptation:
    """``restyling`` is the nuisance that it keeps up to date, unless the user named one."""

    def __init__(self, given: Rows, restyling: Restyling | None) -> None:
        self._given, self._restyling = given, restyling
        self._head: Head | None = None
        self._style_dim: int | None = None
        self._survey: Survey | None = None
        self._surveyed_at = 0
        #: A running mean of the probabilities that the model gives to training samples.
        self._source_shares: Tensor | None = None
        self._preparing: DryRun | None = None
        self.confusion: Tensor | None = None

    def start(self, loop: Loop, total_steps: int | None) -> None:
        require_returned_loss(loop)
        samples = Indexed.of("unlabelled", loop.named_source("unlabelled", self._given))
        if samples is None:
            raise PMHError(
                "`unlabelled`: adapting draws some samples more often than others, which a stream or a list of batches "
                "does not allow. Give a tensor, a Dataset or a DataLoader over one, or pass `adapt=False`."
            )
        if len(samples.dataset) < 2:
            raise PMHError(f"`unlabelled`: it needs 2 or more samples, and it has {len(samples.dataset)}. Give more.")
        if is_sharded(loop.module):
            raise PMHError("`unlabelled`: a sharded model cannot be adapted. Use DDP, or pass `adapt=False`.")
        self._samples, self._predictions = samples, Predictions(loop.module, None, _WITHOUT_A_HEAD)
        self._period = _within(_PERIODS, _PERIODS[1] if total_steps is None else total_steps // _SURVEYS)
        self._batch_size: int | None = getattr(loop.train_loader, "batch_size", None)
        if self._source_shares is not None:  # a checkpoint may have been loaded onto another device
            self._source_shares = self._source_shares.to(loop.device)
        if self._survey is not None and int(self._survey.rows.max()) >= len(samples.dataset):
            self._survey = None  # training resumes with other samples
        if self._survey is not None:
            self._adopt(self._survey, loop.device)

    def finish(self) -> None:
        """Let go of the model and the data."""
        self._preparing = None
        for name in ("_samples", "_predictions"):
            vars(self).pop(name, None)

    def pass_over_deployment(
        self, dry_run: DryRun, settings: StepSettings, nuisance: Nuisance, batches: int, seed: int, *, has_penalty: bool
    ) -> DeploymentPass:
        dry_run.discover()  # from a training batch, and not from a drawn one
        self._preparing = self._preparing or dry_run  # each new one would load training samples again, as its template
        size = self._batch_size = max(self._batch_size or len(next(tensors_in(dry_run.batch))[1]), 2)
        if self._survey is None or batches >= self._surveyed_at + self._period:
            with forked(dry_run.device, derive_seed(seed, "survey")):
                self._take_survey(dry_run, size, seed)
            self._surveyed_at = batches
        assert self._survey is not None
        predictions = self._predictions if self._follows_deployment else None
        generator = generator_for(dry_run.device, seed, "unlabelled")
        found = DeploymentPass(settings, nuisance, generator, predictions, has_penalty=has_penalty)
        with forked(dry_run.device, derive_seed(seed, "rows")):
            batch = self._drawn(size)
            with failures_explained(dry_run, batch), self._restyling.suspended() if self._restyling else nullcontext():
                found.run(dry_run, batch)
        if found.penalty is not None and not self._guesses_classes:  # otherwise the survey has looked
            require_finite(found.penalty, batch)
        return found

    def completed(self, step: Callable[[], Any], dry_run: DryRun, found: DeploymentPass, factor: float) -> Any:
        """Run the user's ``step``. Its output gets the class confusion, and BatchNorm the deployment's statistics."""
        with self._predictions.caught(dry_run) if self._guesses_classes else nullcontext() as source_outputs:
            output = step()
        for layer, (mean, variance) in found.statistics.items():
            # Like the layer's own update, this must not count as a change to a tensor that autograd has saved.
            layer.running_mean.data.copy_(mean)  # type: ignore[union-attr]
            layer.running_var.data.copy_(variance)  # type: ignore[union-attr]
        loss, self.confusion = loss_of(output), None
        if loss is None or source_outputs is None or found.outputs is None:
            return output
        assert self._head is not None
        shares = as_class_logits(source_outputs().detach()).float().softmax(dim=1).mean(dim=0)
        before = shares if self._source_shares is None else self._source_shares
        self._source_shares = before.lerp(shares.nan_to_num(1 / len(shares)), _NEW_BATCHS_SHARE)
        logits = as_class_logits(found.outputs)
        addition = class_confusion(logits)
        self.confusion = addition.detach()
        # It pulls the mean answer to the source's. Only BatchNorm has done most of that already, whatever the shares.
        if found.statistics:
            addition = addition + _INFORMATION_WEIGHT * lack_of_information(logits, self._source_shares)
        total = loss + factor * self._head.scale * addition
        total.pmh_task_loss = getattr(loss, "pmh_task_loss", loss.detach())  # type: ignore[attr-defined]
        return with_loss(output, total)

    def __str__(self) -> str:
        assert self._head is not None
        parts = ["steadies their features"]
        if self._style_dim is not None:
            parts.append(f"moves perturbed samples to their means and spreads along dimension {self._style_dim}")
        if self._follows_deployment:
            parts.append("keeps any BatchNorm statistics for them")
        if self._guesses_classes:
            parts.append(f"lowers the confusion between their {self._head.classes} classes")
        said = f"With {len(self._samples.dataset):,} unlabelled samples, it {', and '.join(parts)}."
        if self._head.classes is None:
            return f"{said} The loss is not a classifier's, so BatchNorm keeps the source's statistics."
        return said if self._follows_deployment else f"{said} They are too few for BatchNorm or for guessing classes."

    def state_dict(self) -> dict[str, Any]:
        head, survey = (part and asdict(part) for part in (self._head, self._survey))
        own = {"style_dim": self._style_dim, "surveyed_at": self._surveyed_at, "source_shares": self._source_shares}
        return {"head": head, "survey": survey, **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head, survey = state["head"] and Head(**state["head"]), state["survey"]
        gap = survey and survey["gap"] and StyleGap(**survey["gap"])
        self._survey = survey and Survey(survey["rows"].cpu(), survey["weights"].cpu(), gap)
        self._style_dim, self._surveyed_at = state["style_dim"], state["surveyed_at"]
        self._source_shares = state["source_shares"]

    @property
    def _follows_deployment(self) -> bool:
        """Its own statistics would give any deployment the source's mean answer, so a regression is not given them."""
        classes = None if self._head is None else self._head.classes
        return classes is not None and len(self._samples.dataset) >= max(_FEWEST_SAMPLES, _FEWEST_OF_A_CLASS * classes)

    @property
    def _guesses_classes(self) -> bool:
        return self._follows_deployment and self._head is not None and not self._head.is_dense

    def _drawn(self, size: int) -> Any:
        """A batch of the deployment, by the last survey's weights."""
        assert self._preparing is not None
        if self._survey is None:
            rows = torch.randperm(len(self._samples.dataset))[:size]
        else:
            rows = self._survey.rows[self._survey.weights.multinomial(size, replacement=True)]
        return self._preparing.prepared(self._samples.batch(rows))

    def _take_survey(self, dry_run: DryRun, size: int, seed: int) -> None:
        with failures_explained(dry_run, drawn := self._drawn(size)):
            if self._head is None:
                self._examine(dry_run, self._drawn(_SAMPLES_FOR_THE_STYLE))
            assert self._head is not None
            predictions = self._predictions if self._guesses_classes else None
            spares_targets = predictions is None and not self._head.is_dense
            surveyor = Surveyor(self._samples, size, self._style_dim, predictions, spares_targets)
            count, generator = _within(_SURVEYED, self._period * size // 2), generator_for("cpu", seed, "survey")
            self._adopt(surveyor.survey(dry_run, drawn, count, self._source_shares, generator), dry_run.device)

    def _examine(self, dry_run: DryRun, deployment: Any) -> None:
        """Every rank takes the first one's findings, or they might run different passes."""
        found = self._predictions.probed(dry_run)
        head, dim = Head() if found is None else Head.of(*found), None
        if self._restyling is not None:
            ours, theirs = (dry_run.read(batch)[0] for batch in (dry_run.batch, deployment))
            dim = dim_of_style(ours, theirs, is_hidden=dry_run.discover().has_hidden_site)
        self._head, self._style_dim = dry_run.loop.broadcast((head, dim))

    def _adopt(self, survey: Survey, device: torch.device) -> None:
        self._survey = survey
        if self._restyling is not None:
            self._restyling.gap = survey.gap and survey.gap.to(device)


def _within(limits: tuple[int, int], value: int) -> int:
    return min(max(value, limits[0]), limits[1])

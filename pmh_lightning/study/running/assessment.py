"""What a study learns about its nuisance from inside ``fit``, where the data reaches the model."""

import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from pmh_lightning._batches.loaders import Indexed, named_source, training_rows
from pmh_lightning._batches.nested import cloned
from pmh_lightning._batches.reading import items
from pmh_lightning._engine import DryRun, StepCallback
from pmh_lightning._probing.estimation import Estimation
from pmh_lightning._probing.perturbation import interceptor_for
from pmh_lightning._probing.site_samples import NoLabelledRows, labelled_rows
from pmh_lightning._probing.views import estimation_of
from pmh_lightning.callbacks import PMHCallback, Projection
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Outlook
from pmh_lightning.estimate.checks import Labelled, joined, outlook_of
from pmh_lightning.estimate.signal import MOST_ROWS
from pmh_lightning.nuisance import InPixels, Nuisance
from pmh_lightning.nuisance.base import Placement
from pmh_lightning.nuisance.placed import placements
from pmh_lightning.randomness import derive_seed, generator_for
from pmh_lightning.study.running.callbacks import has_diverged
from pmh_lightning.study.running.pace import Pace, batches_in

_ROWS_SHOWN = 2


class Assessment(StepCallback):
    """Runs the preflight before the first step, if asked, and makes any estimate afresh from the final weights.

    What it finds also goes to ``file``, since a spawned process's callbacks end with it.
    """

    def __init__(
        self,
        nuisance: Nuisance,
        names: tuple[Any, Any, Any],
        file: Path,
        *,
        runs_preflight: bool,
        keeps_sample: bool,
        timed_from: float | None,
        estimates_at_end: bool,
    ) -> None:
        super().__init__()
        self._nuisance, self._names, self._file = nuisance, names, file
        self._runs_preflight, self._keeps_sample = runs_preflight, keeps_sample
        self._estimates_at_end = estimates_at_end and bool(estimation_of(nuisance).wanted)
        self._timed_from = timed_from
        self._batch_ends: list[float] = []
        self._found: dict[str, Any] = {}

    def findings(self) -> "FitRecord":
        found = torch.load(self._file, weights_only=True) if not self._found and self._file.exists() else self._found
        estimation = estimation_of(self._nuisance)
        estimation.load_state_dict(found.get("estimates", []))
        outlook = Outlook._from_dict(json.loads(found["outlook"])) if "outlook" in found else None
        return FitRecord(
            outlook,
            estimation.result,
            found.get("projection"),
            found.get("seconds", 0.0),
            found.get("sample"),
            found.get("train_rows"),
            Pace(*found["pace"]) if "pace" in found else None,
            found.get("plan"),
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._estimates_at_end:
            self._batch = batch
        if self._keeps_sample and "sample" not in self._found:
            self._first_batch = cloned(batch)
        if self._runs_preflight and "outlook" not in self._found:
            rows = training_rows(trainer)
            self._keep(trainer, "train_rows", rows and len(rows.dataset))
            self._keep(trainer, "outlook", json.dumps(asdict(self._preflight(trainer, batch))))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._keeps_sample and "sample" not in self._found:
            self._keep(trainer, "sample", self._sample(trainer, self._first_batch))
        if self._timed_from is not None:
            has_diverged(pl_module)  # waits for the device
            self._batch_ends.append(time.time())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._timed_from is not None and (ends := self._batch_ends):
            per_batch = (ends[-1] - ends[0]) / max(len(ends) - 1, 1)
            batches = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
            batches = batches if batches >= 0 else math.inf
            validated = _validations(trainer, batches) * batches_in(trainer.val_dataloaders, None)
            self._keep(trainer, "pace", (ends[0] - self._timed_from, per_batch, batches, validated))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Projection):
                self._keep(trainer, "projection", callback.state_dict())
            elif isinstance(callback, PMHCallback) and callback._announced and self._timed_from is not None:
                self._keep(trainer, "plan", callback._announced)
        if self._estimates_at_end and not has_diverged(pl_module):
            start = time.perf_counter()
            self._keep(trainer, "estimates", self._estimated(trainer, self._batch).state_dict())
            self._keep(trainer, "seconds", time.perf_counter() - start)

    def _keep(self, trainer: Trainer, name: str, value: Any) -> None:
        self._found[name] = value
        if trainer.is_global_zero:
            torch.save(self._found, self._file)

    def _dry_run(self, trainer: Trainer, batch: Any) -> DryRun:
        interceptor = interceptor_for(self._nuisance, trainer.lightning_module, self._names, needs_gradient=True)
        return DryRun(trainer, interceptor, batch)

    def _estimated(self, trainer: Trainer, batch: Any) -> Estimation:
        estimation = estimation_of(self._nuisance)
        if estimation.wanted:
            estimation.update(self._dry_run(trainer, batch), derive_seed(torch.initial_seed(), 0))
        return estimation

    def _sample(self, trainer: Trainer, batch: Any) -> torch.Tensor | None:
        arm = next(c for c in trainer.callbacks if isinstance(c, PMHCallback))  # type: ignore[attr-defined]
        place = placements(arm._arm.current or self._nuisance)[0]
        try:
            x = self._dry_run(trainer, batch).read(batch, place.layer)[0][:_ROWS_SHOWN].float()
        except PMHError:  # a picture that cannot be had is no reason to refuse a study
            return None
        x = x if arm._arm.current is None else x + place.nuisance.sample(x, generator_for(x.device, "sample"))
        return (place.nuisance._to_pixels(x) if isinstance(place.nuisance, InPixels) else x).cpu()

    def _preflight(self, trainer: Trainer, batch: Any) -> Outlook:
        estimation = self._estimated(trainer, batch)
        assert estimation.result is not None
        self._keep(trainer, "estimates", estimation.state_dict())  # a search reads its ranks
        outlooks = []
        for place in placements(estimation.result):
            clean, shifted, why_not = None, None, ""
            try:
                dry_run = self._dry_run(trainer, batch)
                rows = labelled_rows(dry_run, place, seed=0)
                # A user's transform may work on the model's device alone.
                clean = rows.x.to(dry_run.device), rows.y
                shifted = _labelled_target(dry_run, estimation, place)
                place.nuisance.check(clean[0])
            except PMHError as error:  # advice that cannot be had is no reason to refuse a study
                clean = None
                why_not = (
                    f"It needs labelled samples, but {error}." if isinstance(error, NoLabelledRows) else str(error)
                )
            outlooks.append((place.layer, outlook_of(place.nuisance, clean, shifted, why_not)))
        return joined(outlooks)


@dataclass(frozen=True)
class FitRecord:
    outlook: Outlook | None
    #: The nuisance with its estimates filled in.
    nuisance: Nuisance | None
    projection_state: dict[str, Any] | None
    #: Spent on the last estimate, which is no part of the arm's cost.
    seconds: float
    #: A few training inputs under the arm's perturbation.
    sample: torch.Tensor | None
    train_rows: int | None
    pace: Pace | None
    #: What the arm took for the encoder, its input and its features, in words.
    plan: str | None


def _validations(trainer: Trainer, batches: float) -> float:
    """How often a training of so many batches validates."""
    if not trainer.enable_validation or not math.isfinite(batches) or not trainer.val_check_batch:
        return 0
    return batches / trainer.val_check_batch / (trainer.check_val_every_n_epoch or 1)


def _labelled_target(dry_run: DryRun, estimation: Estimation, place: Placement) -> Labelled | None:
    """The deployment samples of an estimate that goes by class."""
    for layer, wanted in estimation.wanted:
        if layer == place.layer and wanted.method in ("domains", "domain_gram") and wanted.options.get("by_class"):
            source = named_source(dry_run.trainer, "target", wanted.target)
            indexed = Indexed.of("target", source)
            batches = indexed.sample(MOST_ROWS, generator_for("cpu", "target")) if indexed else items("target", source)
            rows = labelled_rows(dry_run, place, 0, batches)
            return rows.x, rows.y
    return None

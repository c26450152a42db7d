"""The callback that puts one model through one test after another."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor, nn

from pmh_lightning._batches.labels import find_labels
from pmh_lightning._batches.pooling import one_vector_a_row
from pmh_lightning._engine import (
    Call,
    DryRun,
    Edit,
    Handler,
    Interceptor,
    Names,
    Observations,
    Passes,
    Plan,
    Tap,
    applying,
    as_function,
    layers_before_features,
    without_fused_recurrence,
)
from pmh_lightning._probing.evaluation import EvaluationCallback
from pmh_lightning._probing.perturbation import adding, perturbing
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import PGD
from pmh_lightning.metrics import TDI, Drift, functional
from pmh_lightning.nuisance import Isotropic, Nuisance
from pmh_lightning.penalty import as_rows
from pmh_lightning.randomness import generator_for

_JACOBIAN_ROWS = 32
_MOST_ROWS_KEPT = 4096


@dataclass
class Geometry:
    """What one pass over the data showed, by layer. ``clean`` and ``moved`` are means over positions."""

    tdi: dict[str, TDI] = field(default_factory=lambda: defaultdict(TDI))
    drift: dict[str, Drift] = field(default_factory=lambda: defaultdict(Drift))
    clean: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    moved: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    labels: list[Tensor] = field(default_factory=list)
    rows: int = 0


class Examiner(EvaluationCallback):
    """It keeps what it learned of the encoder from test to test. ``model`` is what the user's names are of."""

    plan: Plan
    #: The tensor that δ is added to, in the first batch.
    inputs: Tensor

    def __init__(self, model: nn.Module, names: Names, *, adds_stages: bool, seed: int) -> None:
        super().__init__(Isotropic(0), names)
        self._model, self._adds_stages, self._seed = model, adds_stages, seed
        self._make_handler: Callable[..., Handler] | None = None
        self._attacked = Interceptor(model, (names[0], None, names[2]), lambda *_: None, needs_gradient=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass

    def measure_geometry(self, noise: Nuisance) -> Geometry:
        geometry = Geometry()
        self._use(
            lambda make_dry_run, batch, generator: _Layers(self, geometry, batch, perturbing(noise, generator)).handle
        )
        return geometry

    def perturb(self, nuisance: Nuisance) -> None:
        self._use(lambda make_dry_run, batch, generator: applying(perturbing(nuisance, generator)))

    def attack(self, attack: PGD) -> None:
        def handler(make_dry_run: Callable[[], DryRun], batch: Any, generator: Generator) -> Handler:
            dry_run = make_dry_run()
            with without_fused_recurrence(self._model):
                delta = attack.delta(dry_run.loss_by_delta(batch), dry_run.read(batch)[0], generator)
            return applying(adding(delta))

        self._use(handler, first_call_only=True)

    def measure_jacobians(self, noise: Nuisance, notes: list[str]) -> dict[tuple[str, str], float]:
        """By layer and measure, on the first samples of the first batch."""
        found: dict[tuple[str, str], float] = {}

        @contextmanager
        def handle(generator: Generator, plan: Plan, call: Call) -> Iterator[Call]:
            for tap in filter(None, (plan.taps[-1], plan.head)):
                try:
                    with without_fused_recurrence(self._model):
                        for measure, value in _sensitivities(plan, call, tap, noise, generator):
                            found[tap.label, measure] = float(value)
                except (PMHError, NotImplementedError) as error:
                    notes.append(f"The Jacobian of {tap} was not measured in full: {str(error).splitlines()[0]}")
            yield call

        self._use(lambda make_dry_run, batch, generator: partial(handle, generator), first_call_only=True)
        return found

    def _use(self, make_handler: Callable[..., Handler], *, first_call_only: bool = False) -> None:
        self._make_handler, self._first_call_only = make_handler, first_call_only

    def _interceptor_of(self, module: nn.Module) -> Interceptor:
        return super()._interceptor_of(self._model)

    def _approve(self, plan: Plan, observations: Observations) -> None:
        self.plan, self.inputs = plan, observations.at_sites[None]
        head = plan.head if self._adds_stages else None
        stages = layers_before_features(plan, observations.visits) if self._adds_stages else []
        self.layers = [*stages, *plan.taps, *filter(None, [head])]

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        assert self._make_handler is not None
        generator = generator_for(trainer.lightning_module.device, self._seed, "diagnosis", batch_idx)
        return self._make_handler(partial(DryRun, trainer, self._attacked, batch, batch_idx), batch, generator)


class _Layers:
    """Perturbs every call of the encoder in one step, and keeps the features of the first."""

    def __init__(self, examiner: Examiner, geometry: Geometry, batch: Any, edits: list[Edit]) -> None:
        self._examiner, self._geometry, self._edits = examiner, geometry, edits
        self._labels, self._is_first = find_labels(batch), True

    @contextmanager
    def handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        layers, geometry = self._examiner.layers, self._geometry
        passes = Passes(plan.reading(*layers), call)
        with passes.first(self._edits) as hooked:
            yield hooked
        moved, clean = passes.first_features(), passes.second()
        tokens = plan.tokens_in(call)
        keeps = self._is_first and geometry.rows < _MOST_ROWS_KEPT
        for tap, before, after in zip(passes.taps, clean, moved, strict=True):
            for metric in (geometry.tdi[tap.label], geometry.drift[tap.label]):
                metric.to(before.device).update(before, after)
            if keeps:
                geometry.clean[tap.label].append(_pooled(before, tokens))
                geometry.moved[tap.label].append(_pooled(after, tokens))
        if keeps and self._labels is not None and self._labels.ndim:
            geometry.labels.append(self._labels.cpu())
        geometry.rows += self._is_first * len(clean[-1])
        self._is_first = False


def _pooled(features: Tensor, tokens: Tensor | None) -> Tensor:
    return as_rows(one_vector_a_row(features.float() if features.ndim > 2 else features, tokens)).cpu()


def _sensitivities(
    plan: Plan, call: Call, tap: Tap, noise: Nuisance, generator: Generator
) -> Iterator[tuple[str, Tensor]]:
    function, x, rows = as_function(plan, call, tap, _JACOBIAN_ROWS)
    yield "jacobian_norm", functional.jacobian_norm(function, x) * (len(x) / rows) ** 0.5
    if len(x) == rows:
        delta = noise.sample(x, generator)
        yield "path_length_ratio", functional.path_length_ratio(function, x, delta)
        if not tap.reads_input and tap is not plan.taps[-1]:
            yield "saliency_stability", functional.saliency_stability(function, x, delta)
        yield "jacobian_anisotropy", functional.jacobian_anisotropy(function, x)

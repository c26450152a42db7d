from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Generator, Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from pmh_lightning._batches.labels import Labels, find_labels
from pmh_lightning._compat import mark_updated
from pmh_lightning._engine import Call, Handler, Observations, Passes, Plan
from pmh_lightning._probing.evaluation import EvaluationCallback
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.metrics import TDI, Drift, LayoutTDI
from pmh_lightning.nuisance import Isotropic, Nuisance
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.randomness import generator_for


class GeometryMonitor(EvaluationCallback):
    """A callback that logs how far a module's features move under a nuisance, with or without PMH.

    It logs three metrics under ``val/`` and ``test/``. ``drift`` is the distance that the normalised features move
    under ``nuisance``. ``tdi``, the Trajectory Deviation Index, is their relative squared movement under faint
    isotropic noise. ``layout_tdi`` is the distance within classes over that between them. For each, lower is better.

    Args:
        nuisance: The nuisance that drift is measured under. By default it is ``Isotropic(sigma=0.1)``.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``validation_step`` or ``test_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default the features are
            what enters the task head. ``layout_tdi`` is measured on the last one.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.
        tdi_sigma: The standard deviation of the isotropic noise that TDI is measured under.
        labels: The place where a batch holds the classes for ``layout_tdi``, as a dotted path or a function of the
            batch. By default they are looked for, and ``layout_tdi`` is left out if there are none. False always leaves
            it out.
        seed: The seed of the noise, which is the same in every epoch.

    Raises:
        PMHError: If ``nuisance`` is not a nuisance, or if ``tdi_sigma`` is not positive.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[GeometryMonitor(Isotropic(sigma=0.2))])
    """

    #: Whether each rank sees its own share of the data, rather than all of it.
    _is_sharded = True
    _most_loaders: int | None = None

    def __init__(
        self,
        nuisance: Nuisance | None = None,
        *,
        encoder: str | None = None,
        layers: str | Sequence[str] | None = None,
        inject: str | None = None,
        tdi_sigma: float = 0.01,
        labels: bool | Labels = True,
        seed: int = 0,
    ) -> None:
        super().__init__(Isotropic(0.1) if nuisance is None else nuisance, (encoder, layers, inject))
        require_nuisance("nuisance", self.nuisance)
        require_number("tdi_sigma", tdi_sigma, positive=True)
        self._tdi_noise, self._labels, self._seed = Isotropic(tdi_sigma), labels, seed
        self._metrics: list[dict[str, Any]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interceptor = None
        self._interceptor_of(pl_module)  # so that a misspelt name is not found only after an epoch

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_epoch(pl_module, trainer.num_val_batches)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_epoch(pl_module, trainer.num_test_batches)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        position = self._position(trainer)
        for index, metrics in enumerate(self._metrics):
            for name, metric in metrics.items():
                key = f"{'test' if trainer.testing else 'val'}/{name}" + (f"_{position + 1}" if position else "")
                key += f"/{list(_loaders(trainer))[index]}" if len(self._metrics) > 1 else ""
                mark_updated(metric)  # every rank must join the sync, samples or none, and needs no warning
                value = metric.compute()
                if name != "layout_tdi" or not value.isnan():
                    # The value is the same on every rank; the mean only keeps Lightning from advising a sync.
                    pl_module.log(key, value, sync_dist=self._is_sharded, add_dataloader_idx=False)
        self._metrics = []

    on_test_epoch_end = on_validation_epoch_end

    def _start_epoch(self, module: LightningModule, batch_counts: Any) -> None:
        kinds: dict[str, type[Metric]] = {"tdi": TDI, "drift": Drift, "layout_tdi": LayoutTDI}
        self._metrics = [
            {name: kind(sync_on_compute=self._is_sharded).to(module.device) for name, kind in kinds.items()}
            for _ in batch_counts[: self._most_loaders]
        ]

    def _approve(self, plan: Plan, observations: Observations) -> str:
        rank_zero_info(f"GeometryMonitor: {plan}; drift is under {self.nuisance!r}.")
        return "every sample is measured"

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        if dataloader_idx >= len(self._metrics):
            return None
        rank = trainer.global_rank if self._is_sharded else 0
        generator = generator_for(
            trainer.lightning_module.device, self._seed, "monitor", rank, dataloader_idx, batch_idx
        )
        labels = None if self._labels is False else find_labels(batch, None if self._labels is True else self._labels)
        padded_batch_size = _repeated_row(trainer, dataloader_idx, batch_idx)
        return _Measurement(self, self._metrics[dataloader_idx], batch_idx, generator, labels, padded_batch_size).handle

    def _takes_second_passes(self, batch_idx: int, rows: int) -> bool:
        """Whether the batch, which has this many samples, counts towards TDI and drift."""
        return True


class _Measurement:
    """Updates the metrics from one batch."""

    def __init__(
        self,
        monitor: GeometryMonitor,
        metrics: dict[str, Any],
        batch_idx: int,
        generator: Generator,
        labels: Tensor | None,
        padded_batch_size: int | None,
    ) -> None:
        self._monitor, self._metrics, self._generator, self._labels = monitor, metrics, generator, labels
        self._batch_idx, self._padded_batch_size = batch_idx, padded_batch_size

    @contextmanager
    def handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        passes = Passes(plan, call)
        with passes.first() as hooked:
            yield hooked
        clean = self._distinct(passes.first_features())
        if self._monitor._takes_second_passes(self._batch_idx, len(clean[-1])):
            for name, nuisance in (("tdi", self._monitor._tdi_noise), ("drift", self._monitor.nuisance)):
                self._metrics[name].update(clean, self._distinct(passes.second(perturbing(nuisance, self._generator))))
        self._update_layout(clean[-1])

    def _update_layout(self, features: Tensor) -> None:
        """From the step's first call of the encoder. A sequence's width varies, so it has no layout."""
        labels, self._labels = self._labels, None
        if labels is None:
            return
        labels = self._distinct([labels])[0] if labels.ndim else labels
        if not labels.is_floating_point() and labels.numel() == len(features) and features.ndim != 3:
            self._metrics["layout_tdi"].update(features, labels)
        elif self._monitor._labels is not True:
            raise PMHError(
                "`labels`: `layout_tdi` needs one integer class and one vector for each sample, but the labels are "
                f"{labels.dtype} {tuple(labels.shape)} and the features have shape {tuple(features.shape)}. Pass "
                "`labels=False` to leave that metric out."
            )

    def _distinct(self, layers: list[Tensor]) -> list[Tensor]:
        return [layer[:-1] if len(layer) == self._padded_batch_size else layer for layer in layers]


def _loaders(trainer: Trainer) -> Mapping[str, Any]:
    """By the user's names, or else by Lightning's."""
    loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loaders, Mapping):
        return loaders
    listed = loaders if isinstance(loaders, list | tuple) else [loaders]
    return {f"dataloader_idx_{index}": loader for index, loader in enumerate(listed)}


def _repeated_row(trainer: Trainer, index: int, batch_idx: int) -> int | None:
    """The batch's size if its last sample is one that DistributedSampler repeats to even out the ranks."""
    loader = list(_loaders(trainer).values())[index]
    sampler, batch_size = getattr(loader, "sampler", None), getattr(loader, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or not batch_size:
        return None
    last_is_repeated = sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= len(sampler.dataset)  # type: ignore[arg-type]
    last_batch, last_row = divmod(len(sampler) - 1, batch_size)
    return last_row + 1 if last_is_repeated and batch_idx == last_batch else None

"""Fits an adapter to cached features."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader

from pmh_lightning._compat import load_only_given_checkpoints
from pmh_lightning._trainers import QUIET, lightning_hushed
from pmh_lightning.adapters import losses
from pmh_lightning.adapters.adapter import Adapter
from pmh_lightning.adapters.features import Features, require_features
from pmh_lightning.adapters.linear import linear_adapter
from pmh_lightning.adapters.settings import METHODS, Settings
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.randomness import derive_seed, forked, generator_for

#: These compare E(F(t(x))) with F(x) coordinate by coordinate.
KEEP_COORDINATES = ("linear", "markov_wasserstein")

_WARMUP_SHARE = 0.05
#: A nuisance that moves the features by less, as a share of their spread, has left only rounding.
_LEAST_DRIFT = 1e-6
_TRAINER: dict[str, Any] = {**QUIET, "devices": 1, "logger": False, "enable_checkpointing": False}


def fit(
    features: Features,
    method: str = "markov_wasserstein",
    settings: Settings | None = None,
    *,
    seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
) -> Adapter:
    """Fit an adapter that sends augmented features to where the clean ones lie. It needs no labels.

    Args:
        features: The clean and augmented features, from ``extract``.
        method: The way it is fitted. ``"markov_wasserstein"`` pulls every view of a sample to its clean features.
            ``"wasserstein_correlation"`` makes the output depend on the clean features, and can also lower the width.
            ``"linear"`` is a closed form that needs no training. ``"simclr"`` and ``"hsic"`` are baselines.
        settings: The size of the adapter and the settings of its training. By default they are ``Settings()``.
        seed: The seed of the first weights, the order of the samples and the random directions.
        trainer: Arguments for Lightning's Trainer, such as ``{"devices": 2}``. By default one device is used.

    Returns:
        The adapter, on the CPU and in eval mode.

    Raises:
        PMHError: If the method is unknown or cannot give the width, if the nuisance does not move the features, or if
            training diverges.

    Example:
        >>> clean = torch.randn(64, 4)
        >>> features = Features(clean, (clean + torch.randn(64, 1))[None])  # the nuisance is a random offset
        >>> fit(features, "linear")(clean).shape
        torch.Size([64, 4])
    """
    require_features("features", features)
    settings = settings or Settings()
    require_fit(method, settings, features.clean.shape[1])
    mean = features.clean.mean(dim=0)
    scale = (features.clean - mean).square().mean().sqrt()
    if scale == 0:
        raise PMHError("`features`: all samples are alike, so there is no geometry to keep. Give samples that differ.")
    if (features.augmented - features.clean).square().mean().sqrt() < _LEAST_DRIFT * scale:
        raise PMHError(
            "`features`: the nuisance does not move them, so an adapter would learn nothing. Check that it changes "
            "the inputs; the encoder may also be invariant to it already."
        )
    with forked(torch.device("cpu"), derive_seed("adapter weights", seed)):
        if method == "linear":
            return linear_adapter(features, settings.weight, settings.rank).eval()
        views = torch.cat([features.clean[None], features.augmented]).sub_(mean).div_(scale)
        module = _Training(_initial(views[0], settings), method, settings, seed)
        with lightning_hushed():
            make_trainer(trainer, settings.epochs).fit(module, _loader(views, settings.batch_size, seed))
    adapter = module.adapter.cpu().float()
    if not all(weights.isfinite().all() for weights in adapter.parameters()):
        raise PMHError(f"`learning_rate`: training with {method} diverged at {settings.learning_rate:g}. Lower it.")
    return _on_raw_features(adapter, mean, scale).eval()


def make_trainer(options: Mapping[str, Any] | None, epochs: int = 1) -> Trainer:
    try:
        with lightning_hushed():
            trainer = Trainer(**{**_TRAINER, "max_epochs": epochs, **(options or {})})
    except TypeError as error:
        raise PMHError(f"`trainer`: {error}. Give a dict of arguments for Lightning's Trainer.") from error
    load_only_given_checkpoints(trainer)
    return trainer


def require_fit(method: str, settings: Settings, width: int | None = None) -> None:
    require_choice("method", method, METHODS)
    if not isinstance(settings, Settings):
        raise PMHError(f"`settings`: got {type(settings).__name__}. Give a Settings, as in `Settings(epochs=10)`.")
    if settings.width is not None and method in KEEP_COORDINATES:
        raise PMHError(
            f"`width`: {method} keeps the encoder's width. Leave it out, or use the method 'wasserstein_correlation'."
        )
    if settings.width is not None and width is not None and settings.width > width:
        raise PMHError(
            f"`width`: got {settings.width}, but the encoder gives only {width} features. Give at most that."
        )


class _Training(LightningModule):
    def __init__(self, adapter: Adapter, method: str, settings: Settings, seed: int) -> None:
        super().__init__()
        self.adapter, self._method, self._settings, self._seed = adapter, method, settings, seed

    def training_step(self, views: Tensor) -> Tensor:
        adapted = self.adapter(views)
        with torch.autocast(self.device.type, enabled=False):  # kernels and sorted differences need the digits
            loss = self._loss(views[0].float(), adapted.float())
        if self.trainer.loggers or self.trainer.progress_bar_callback:
            self.log("train/loss", loss, prog_bar=True)
        return loss

    def _loss(self, clean: Tensor, adapted: Tensor) -> Tensor:
        if self._method == "markov_wasserstein":
            return losses.markov_wasserstein(clean, adapted)
        if self._method == "wasserstein_correlation":
            seed = derive_seed(self._seed, self.global_rank, self.global_step)
            return losses.wasserstein_correlation(clean, adapted, self._settings.projections, seed)
        if self._method == "simclr":
            return losses.simclr(adapted, self._settings.temperature)
        return losses.hsic(clean, adapted)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        hidden = [weights for name, weights in self.adapter.named_parameters() if not name.startswith("linear")]
        groups: list[dict[str, Any]] = [
            {"params": hidden},
            {"params": self.adapter.linear.parameters(), "weight_decay": 0.0},
        ]
        settings, steps = self._settings, self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(groups, settings.learning_rate, weight_decay=settings.weight_decay)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_share_of_peak, max(steps, 1)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _share_of_peak(steps: float, step: int) -> float:
    return min(1, (step + 1) / (_WARMUP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def _initial(clean: Tensor, settings: Settings) -> Adapter:
    """The identity or, for fewer features, the projection on the principal components, which distorts least."""
    adapter = Adapter(clean.shape[1], settings.hidden, settings.width)
    if adapter.out_features < adapter.in_features:
        components = torch.linalg.eigh(clean.T @ clean).eigenvectors.flip(1)
        adapter.linear.weight.data.copy_(components[:, : adapter.out_features].T)
    return adapter


def _loader(views: Tensor, batch_size: int, seed: int) -> DataLoader[Any]:
    rows: Any = range(views.shape[1])
    generator = generator_for("cpu", "adapter order", seed)
    return DataLoader(rows, batch_size, shuffle=True, generator=generator, collate_fn=partial(_gather, views))


def _gather(views: Tensor, rows: list[int]) -> Tensor:
    return views[:, rows]


@torch.no_grad()
def _on_raw_features(adapter: Adapter, mean: Tensor, scale: Tensor) -> Adapter:
    """Folds the standardisation into the weights: z ↦ scale · E((z − mean) / scale) + mean."""
    assert adapter.up is not None
    adapter.up.bias.mul_(scale).sub_(adapter.up.weight @ mean)  # relu commutes with a positive scale
    adapter.linear.bias.mul_(scale).sub_(adapter.linear.weight @ mean)
    if adapter.out_features == adapter.in_features:
        adapter.linear.bias.add_(mean)
    return adapter

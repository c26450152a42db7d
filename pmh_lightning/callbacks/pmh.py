from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pmh_lightning._batches.reading import Rows
from pmh_lightning._compat import is_logging_step
from pmh_lightning._engine import LightningLoop, StepCallback
from pmh_lightning.callbacks.step_log import StepLog, log_hyperparameters, log_picture
from pmh_lightning.nuisance import Generic, Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.controls import Arm
from pmh_lightning.training.arms import ArmNuisance
from pmh_lightning.training.run import Training
from pmh_lightning.training.settings import Arguments, Distance, Penalty, Scheme, Unit


class PMHCallback(StepCallback):
    """A callback that trains any LightningModule to keep its features still under a nuisance.

    A nuisance is a random change δ of the input x that keeps the label. The callback adds the penalty ``weight ·
    E‖φ(x+δ) − φ(x)‖²`` on the encoder's features φ to the loss, and the module needs no change. It logs
    ``pmh/penalty``, ``pmh/weight`` and ``pmh/share``, which is the weighted penalty over the task loss.

    Each argument can be read back as an attribute of the same name. A new value takes effect when ``fit`` next starts.

    Args:
        nuisance: The distribution of δ, or a ``SecondView`` of the training samples. By default it is ``Generic()``,
            a broad mixture of changes for images and a noise that is scaled to the data for anything else.
        encoder: The dotted name of the submodule or method that makes the features, and is run a second time. By
            default it is the first submodule with parameters that ``training_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default the features are
            what enters the task head.
        inject: The place where δ is added: the name of a submodule, for its output, or ``"input:NAME"`` for one of the
            encoder's inputs. By default it is the input of measurements, or the embedding of token ids.
        arm: The variant to train. ``"matched"`` is the method, and the others are controls to compare it with.
            ``"erm"`` is plain training, and ``"augment"`` perturbs the samples but adds no penalty. ``"isotropic"``,
            ``"wrong"`` and ``"signal"`` keep the energy of δ, but point it in all directions, in random ones, or in
            those that carry the label.
        scheme: The way the two passes are arranged. ``"mixed"`` perturbs samples inside the module's own pass, so the
            task loss sees them, and gets their clean features from a pass without gradient. ``"paired"`` leaves the
            module's pass clean, and runs the perturbed samples in a second pass with gradient.
        fraction: The share of samples that are perturbed, on average.
        weight: The factor that the penalty is multiplied by once the ramp is over. By default it sets itself, so that
            the penalty's gradient at the features is at most 1/16 of the task's. With ``distance`` the default is 1.
        warmup: The time at the start during which nothing is perturbed. A float is a share of training, and an int is a
            number of training steps.
        ramp: The time after the warm-up over which the weight rises along a cosine, as a share of training (float) or
            in training steps (int). By default it is half of training, but at most 2,000 steps.
        cap: The largest size of the weighted penalty, as a multiple of the task loss. By default there is no limit.
        normalize: Whether each sample's features are scaled to unit length before they are compared.
        stop_gradient: Whether the clean features are treated as a constant. They always are under ``"mixed"``, and by
            default are not under ``"paired"``.
        task_mix: The share of the task loss that is taken on the perturbed inputs. It needs ``scheme="paired"``.
        penalty: The way the penalty is computed. ``"difference"`` compares two passes. ``"exact"`` is Tr(JᵀJΣ) for the
            encoder's Jacobian J and the nuisance's covariance Σ, and takes a Jacobian-vector product for each of the
            nuisance's directions. ``"jvp"`` estimates that from one product, along a drawn δ.
        signal: The directions that carry the label, for ``arm="signal"``, as a tensor of shape ``(rank, *input shape)``
            or a subspace. By default they are the differences between the class means, or the regression weights, at
            the place where δ is added.
        unlabelled: Samples of the deployment, which need no labels: a tensor, a Dataset, a DataLoader, or the name
            under which the DataModule holds one. The penalty is then the mean over a training batch and a batch of
            these, and the model is adapted to them as ``adapt`` says.
        seed: The seed of the callback's own random numbers. By default it is derived from the global seed.
        unit: The thing that ``fraction`` is a share of. ``"staggered"`` perturbs that share of the samples in every
            batch, and computes the penalty on that share of the batches. ``"rows"`` computes it on every batch, which
            launches more kernels. ``"batches"`` perturbs every sample of some batches, and leaves the other steps
            alone. By default it is ``"staggered"``, or what it was in the checkpoint that training resumes from.
        distance: A function that takes the place of the mean squared distance, and of ``normalize``. It is given a list
            of each layer's clean features, a list of the perturbed ones, and the encoder's input tensors by name, and
            returns the penalty as a scalar tensor.
        hard_cap: Whether a penalty that exceeds ``cap`` loses its gradient, as in most of the PMH authors' recipes. By
            default it is scaled down, and keeps its direction.
        adapt: Whether the model is suited to the ``unlabelled`` samples, which doubles the cost of a step. A classifier
            then takes their BatchNorm statistics and learns to confuse their classes less, so it may do worse on the
            source. If no nuisance is named, perturbed samples are also moved to their means and spreads. By default it
            is true if there are such samples and no nuisance is named.

    Raises:
        PMHError: If an argument is out of range or conflicts with another. A model or Trainer on which the penalty
            would be wrong is refused when training starts.

    Example:
        A sensor's offset moves all four inputs together, so the nuisance is that one direction.

        >>> import lightning as L
        >>> import torch
        >>> from torch import nn
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from pmh_lightning.nuisance import Subspace
        >>> class Model(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        ...     def training_step(self, batch, batch_idx):
        ...         return nn.functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> x = torch.randn(32, 4)
        >>> batches = DataLoader(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), batch_size=8)
        >>> callback = PMHCallback(Subspace(torch.ones(1, 4), sigma=0.5))
        >>> trainer = L.Trainer(
        ...     callbacks=[callback], max_epochs=1, accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(Model(), batches)
        >>> bool(trainer.callback_metrics["pmh/penalty"] > 0)
        True
    """

    _takes_fsdp = True

    def __init__(
        self,
        nuisance: Nuisance | None = None,
        *,
        encoder: str | None = None,
        layers: str | Sequence[str] | None = None,
        inject: str | None = None,
        arm: Arm = "matched",
        scheme: Scheme = "mixed",
        fraction: float = 0.25,
        weight: float | None = None,
        warmup: int | float = 0,
        ramp: int | float | None = None,
        cap: float | None = None,
        normalize: bool = True,
        stop_gradient: bool | None = None,
        task_mix: float = 0.0,
        penalty: Penalty = "difference",
        signal: Tensor | Subspace | PerPosition | None = None,
        unlabelled: Rows = None,
        seed: int | None = None,
        unit: Unit | None = None,
        distance: Distance | None = None,
        hard_cap: bool = False,
        adapt: bool | None = None,
    ) -> None:
        super().__init__()
        self.nuisance = Generic() if nuisance is None else nuisance
        self.encoder, self.layers, self.inject = encoder, layers, inject
        self.arm, self.scheme, self.fraction, self.weight = arm, scheme, fraction, weight
        self.warmup, self.ramp, self.cap, self.normalize = warmup, ramp, cap, normalize
        self.stop_gradient, self.task_mix, self.penalty = stop_gradient, task_mix, penalty
        self.signal, self.unlabelled, self.seed, self.unit = signal, unlabelled, seed, unit
        self.distance, self.hard_cap, self.adapt = distance, hard_cap, adapt
        # Lightning wants distinct keys before it tells a callback its place among the others.
        self._name = f"pmh_{id(self)}"
        self._training = self._new_training()

    @property
    def estimate(self) -> Nuisance | None:
        """The nuisance with each ``Estimated`` replaced by its latest estimate, or None before there is one."""
        return self._training.estimate

    @property
    def state_key(self) -> str:
        return f"PMHCallback[{self._name}]"

    def state_dict(self) -> dict[str, Any]:
        return self._training.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        position = self._position(trainer)
        self._name = f"pmh_{position + 1}" if position else "pmh"
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)
        earlier, self._training = self._training, self._new_training()
        if trainer.global_step:  # this Trainer goes on from an earlier ``fit``
            self._training.load_state_dict(earlier.state_dict())
        count = sum(isinstance(callback, PMHCallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        self._training.check_loop(LightningLoop(trainer), position, count)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.attach(LightningLoop(trainer))  # not in setup, which comes before configure_model
        self._log = StepLog()
        log_hyperparameters(trainer, self._name, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.start(is_trial=bool(trainer.fast_dev_run))  # type: ignore[attr-defined]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        wrapper = self._training.begin_batch(batch, batch_idx)
        if wrapper is not None:
            self._wrap_step(trainer, "training_step", wrapper)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unwrap_step()
        self._training.after_backward()
        self._training.end_batch(outputs, may_wait=is_logging_step(trainer))
        picture = self._training.preview()
        if picture is not None:
            log_picture(trainer, f"{self._name}/samples", picture)
        values = self._training.logged_values()
        if self._training.settings.penalises:
            self._log.write(trainer, {f"{self._name}/{name}": value for name, value in values.items()})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap_step()  # a batch that the module skips has no end
        self._training.health.review()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.finish(is_trial=bool(trainer.fast_dev_run))  # type: ignore[attr-defined]

    @property
    def _arm(self) -> ArmNuisance:
        return self._training.arm

    @property
    def _announced(self) -> str | None:
        return self._training.announced

    def _new_training(self) -> Training:
        """Check the arguments as they stand now."""
        return Training(Arguments(**{field.name: getattr(self, field.name) for field in fields(Arguments)}))

"""Runs any model a second time and reads its features, with no help from the model. It knows nothing of PMH.

This is the engine's only entry. A client is a ``StepCallback`` that runs the user's step inside an ``Interceptor``,
which hands it each ``Call`` of the encoder together with the ``Plan`` that was made from the first. The client may
``Edit`` that call, and may compare it with a second pass through ``Passes``. A ``DryRun`` runs the step off the record.
"""

from pmh_lightning._engine.call import Call
from pmh_lightning._engine.discovery.depth import layers_before_features
from pmh_lightning._engine.discovery.names import Names
from pmh_lightning._engine.discovery.planner import Approve, find_sites
from pmh_lightning._engine.dry_run import DryRun
from pmh_lightning._engine.edits import Edit, Offset, edited
from pmh_lightning._engine.equivalence import require_same_step
from pmh_lightning._engine.interceptor import Handler, Interceptor, NoGradientPath, applying
from pmh_lightning._engine.layers.batch_norm import is_synchronised
from pmh_lightning._engine.layers.checkpointing import require_sites_outside_checkpoints
from pmh_lightning._engine.layers.fused import without_fused_recurrence, without_fused_transformers
from pmh_lightning._engine.layers.lazy import has_lazy_layers
from pmh_lightning._engine.layers.sharding import is_sharded
from pmh_lightning._engine.loop import LightningLoop, Loop
from pmh_lightning._engine.outputs import Predictions, layer_output
from pmh_lightning._engine.passes import Passes
from pmh_lightning._engine.patching import Patch, StopPass, substituted
from pmh_lightning._engine.plain_loop import PlainLoop
from pmh_lightning._engine.plan import Observations, Plan, Site, Tap
from pmh_lightning._engine.sandbox import attributes_kept, sandboxed, tensors_kept
from pmh_lightning._engine.side_passes import as_function, side_pass
from pmh_lightning._engine.step_callback import StepCallback, loss_of, with_loss

__all__ = [
    "Approve",
    "Call",
    "DryRun",
    "Edit",
    "Handler",
    "Interceptor",
    "LightningLoop",
    "Loop",
    "Names",
    "NoGradientPath",
    "Observations",
    "Offset",
    "Passes",
    "Patch",
    "PlainLoop",
    "Plan",
    "Predictions",
    "Site",
    "StepCallback",
    "StopPass",
    "Tap",
    "applying",
    "as_function",
    "attributes_kept",
    "edited",
    "find_sites",
    "has_lazy_layers",
    "is_sharded",
    "is_synchronised",
    "layer_output",
    "layers_before_features",
    "loss_of",
    "require_same_step",
    "require_sites_outside_checkpoints",
    "sandboxed",
    "side_pass",
    "substituted",
    "tensors_kept",
    "with_loss",
    "without_fused_recurrence",
    "without_fused_transformers",
]

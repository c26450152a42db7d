"""Lightning has two namespaces, and a Trainer takes only the modules and callbacks of its own."""

from lightning_utilities.core import rank_zero

# Importing a namespace sends the messages of both to its logger, past any level that the user set on their own.
_log_before = rank_zero.log

import pytorch_lightning  # noqa: E402
from lightning import pytorch as lightning_pytorch  # noqa: E402

if _log_before.name != rank_zero.__name__:
    rank_zero.log = _log_before

NAMESPACES = (lightning_pytorch, pytorch_lightning)


class EitherCallback(lightning_pytorch.Callback, pytorch_lightning.Callback):
    """One that the Trainers of both accept."""

"""The checkpoint that ``pmh fit`` goes on from. Under SLURM, jobs often share a working folder."""

import hashlib
import os
import posixpath
import sys
from collections.abc import Sequence

import fsspec
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from pmh_lightning._compat import name_requeue_checkpoint


def checkpoint_to_resume(trainer: Trainer, given: str | None, arguments: Sequence[str]) -> str | None:
    """What this command saved when its job was requeued, or else the checkpoint that the user asked for.

    It also tells the Trainer where to save at the next requeue. The name has the job and the command's arguments in
    it, since one job may run several commands.
    """
    if given is None and any(isinstance(saver, OnExceptionCheckpoint) for saver in trainer.checkpoint_callbacks):
        given = "last"  # which that callback stands for
    if not SLURMEnvironment.detect():
        return given
    command = hashlib.sha256(repr(list(arguments)).encode()).hexdigest()[:8]
    own = posixpath.join(trainer.default_root_dir, f"requeued_{os.environ.get('SLURM_JOB_ID')}_{command}.ckpt")
    name_requeue_checkpoint(trainer, own)
    files, root = fsspec.url_to_fs(trainer.default_root_dir)
    if int(os.environ.get("SLURM_RESTART_COUNT", "0")) and files.exists(own):
        return own
    if given is None and trainer.is_global_zero and files.glob(f"{root}/hpc_ckpt_*.ckpt"):
        print(
            f"pmh: the hpc_ckpt files in {root} may be another job's, so training starts anew. To resume from the "
            "newest, give `--ckpt_path hpc`.",
            file=sys.stderr,
        )
    return given

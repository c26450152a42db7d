"""Which errors are the user's to mend, and what is said of them."""

import traceback

from pmh_lightning._core.extras import EXTRAS, missing_extra
from pmh_lightning.errors import PMHError


def plain_message(error: BaseException | None) -> str | None:
    """jsonargparse wraps what a constructor raises, so the causes are searched too."""
    while error is not None:
        if isinstance(error, PMHError | OSError) or _is_about_settings(error):
            # From a loader's worker, the message comes at the end of a traceback.
            return str(error).rpartition(f"{PMHError.__module__}.PMHError: ")[2].strip()
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            return missing_extra(error.name)
        error = error.__cause__
    return None


def _is_about_settings(error: BaseException) -> bool:
    """What Lightning or an optimiser itself raises is. What passes through them needs its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = frames[-1].f_globals.get("__name__", "") if frames else ""
    if type(error).__name__ == "MisconfigurationException":  # by name, so that pmh --help need not import Lightning
        return True
    if origin.startswith("torch.optim."):
        return isinstance(error, ValueError)
    return isinstance(error, ValueError | RuntimeError) and origin.startswith("lightning.")

"""Which errors are the user's to mend, and what is said of them."""

import errno
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pmh_lightning.errors import PMHError
from pmh_lightning.extras import EXTRAS, missing_extra


def plain_message(error: BaseException | None) -> str | None:
    """jsonargparse wraps what a constructor raises, so the causes are searched too."""
    while error is not None:
        if _is_for_want_of_room(error):
            name = getattr(error, "filename", None)
            where = f" for {name}" if name else ""
            return f"there is no room left on the disk{where}. Make room, and run the same command again."
        if isinstance(error, PMHError | OSError) or _is_about_settings(error):
            # From a loader's worker, the message comes at the end of a traceback.
            return str(error).rpartition(f"{PMHError.__module__}.PMHError: ")[2].strip()
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            return missing_extra(error.name)
        error = error.__cause__
    return None


def stopping_signal(stop: BaseException) -> int | None:
    """While it trains, Lightning turns Ctrl-C and SIGTERM into an exit of its own."""
    if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
        return signal.SIGINT
    return signal.SIGTERM if type(stop).__name__ == "SIGTERMException" else None


@contextmanager
def threads_quiet_about_room() -> Iterator[None]:
    """TensorBoard writes in a thread, whose error the main one raises again."""
    usual = threading.excepthook
    threading.excepthook = lambda failure: None if _is_for_want_of_room(failure.exc_value) else usual(failure)
    try:
        yield
    finally:
        threading.excepthook = usual


def _is_for_want_of_room(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # torch.save hides the system's reason.
    return (
        isinstance(error, RuntimeError)
        and "inline_container.cc" in str(error)
        and any(words in str(error) for words in ("file write failed", "unexpected pos"))
    )


def _is_about_settings(error: BaseException) -> bool:
    """Whether Lightning or an optimiser itself raised it. An error that passes through them needs its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = frames[-1].f_globals.get("__name__", "") if frames else ""
    if type(error).__name__ == "MisconfigurationException":  # by name, so that pmh --help need not import Lightning
        return True
    if origin.startswith("torch.optim."):
        return isinstance(error, ValueError)
    return isinstance(error, ValueError | RuntimeError) and origin.startswith("lightning.")

"""The errors and warnings of the package."""

import difflib
import math
import warnings
from collections.abc import Iterable
from numbers import Real

__all__ = ["DataWarning", "PMHError", "PMHWarning", "choices_hint", "require_choice", "require_count", "require_number"]

_MOST_CHOICES_SHOWN = 20
_MOST_NAMED = 8


class PMHError(ValueError):
    """The error for a problem that the user can mend. Its message names the cause and the fix.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> try:
        ...     Isotropic(sigma=-1)
        ... except PMHError as error:
        ...     print(error)
        `sigma`: got -1, but it must be a finite number of 0 or more.
    """


class PMHWarning(UserWarning):
    """The warning that training goes on, but that the penalty may not be doing what you expect.

    Example:
        To stop at the first such warning, turn it into an error.

        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", PMHWarning)  # and call trainer.fit in this block
    """


class DataWarning(UserWarning):
    """The warning that data was read, but that some of it was filled in or left out.

    A study prints each of these once, and repeats them in its report.

    Example:
        To refuse such data, turn the warning into an error.

        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", DataWarning)  # and read the data in this block
    """


def choices_hint(given: object, choices: Iterable[str]) -> str:
    """Write the end of an error message, with the nearest choice, if one is near, and the valid ones.

    Args:
        given: The value that the user gave.
        choices: The values that would have been valid.

    Returns:
        One or two sentences.

    Example:
        >>> choices_hint("mixd", ["mixed", "paired"])
        "Did you mean 'mixed'? Valid choices: 'mixed', 'paired'."
    """
    names = list(choices)
    nearest = difflib.get_close_matches(str(given), names, n=1)
    # A network has hundreds of submodules; the outer ones are those that people name.
    shown = ", ".join(map(repr, sorted(names, key=lambda name: name.count("."))[:_MOST_CHOICES_SHOWN])) or "none"
    if len(names) > _MOST_CHOICES_SHOWN:
        shown += f" and {len(names) - _MOST_CHOICES_SHOWN} more"
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Valid choices: {shown}."


def require_choice(argument: str, given: str, choices: Iterable[str]) -> None:
    """Refuse a value that is none of the choices.

    Args:
        argument: The name of the argument, for the message.
        given: The value that the user gave.
        choices: The values that are valid.

    Raises:
        PMHError: If ``given`` is not among ``choices``.

    Example:
        >>> require_choice("split", "val", ["val", "test"])
    """
    names = list(choices)
    if given not in names:
        raise PMHError(f"`{argument}`: {given!r} is not known. {choices_hint(given, names)}")


def require_number(argument: str, given: object, *, positive: bool = False, at_most: float = math.inf) -> None:
    """Refuse anything but a finite number of 0 or more.

    Args:
        argument: The name of the argument, for the message.
        given: The value that the user gave.
        positive: Whether to refuse 0 too.
        at_most: The largest value that is valid.

    Raises:
        PMHError: If ``given`` is no such number.

    Example:
        >>> require_number("share", 0.2, positive=True, at_most=1)
    """
    if isinstance(given, Real) and not isinstance(given, bool):
        value = float(given)
        if math.isfinite(value) and 0 <= value <= at_most and (value > 0 or not positive):
            return
    valid = "above 0" if positive else "of 0 or more"
    if math.isfinite(at_most):
        valid += f" and at most {at_most:g}"
    raise PMHError(f"`{argument}`: got {given!r}, but it must be a finite number {valid}.")


def as_count(argument: str, given: float, least: int = 1) -> int:
    """``given`` without its fraction. A count may be a float, as a search gives it, but must not round to nothing."""
    require_number(argument, given)
    require_count(argument, int(given) if given >= least else given, least)
    return int(given)


def require_count(argument: str, given: object, least: int = 1) -> None:
    """Refuse anything but a whole number.

    Args:
        argument: The name of the argument, for the message.
        given: The value that the user gave.
        least: The smallest value that is valid.

    Raises:
        PMHError: If ``given`` is no such number.

    Example:
        >>> require_count("folds", 5, least=3)
    """
    if isinstance(given, bool) or not isinstance(given, int) or given < least:
        raise PMHError(f"`{argument}`: got {given!r}, but it must be a whole number of {least} or more.")


def note(message: str) -> None:
    """Tell the user how their data was read."""
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(names: Iterable[object]) -> str:
    shown = list(map(repr, names))
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more

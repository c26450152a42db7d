"""The parser of every command, whose errors are one line that names the setting by its dotted key."""

import argparse
import difflib
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from pmh_lightning.errors import PMHError
from pmh_lightning.extras import EXTRAS, missing_extra

# What jsonargparse says at each level of a nested value, around the one line that names the cause.
_BOILERPLATE = (
    "Does not validate against",
    "Errors:",
    "Expected a <class 'NoneType'>",
    "Given value",
    "Problem with given class_path",
    "Subtypes:",
)
_UNKNOWN = re.compile(
    r"(?:Subcommand '\w+' does not accept o|Group '(.+)' does not accept o|O)ption '(.+?)'( is not .*)?$"
)
_LAYOUT = "give a `class_path`, and that class's arguments under `init_args`"
_PLAINER = {
    r"Expected a <class 'float'>": "it must be a number, such as 0.5 or 1e-3, or null where that is allowed",
    r"Expected a <class 'int'>": "it must be a whole number, without a point or an exponent",
    r"Expected a <class 'bool'>": "it must be true or false",
    r"Expected a typing.Literal\[(.*?)\]": r"it must be one of \1",
    r"\. Got value: (.*)": r"; got \1",
    r"Expected an instantiatable class, but \S+ is abstract.*": _LAYOUT,
    r"Not a valid subclass of \w+ Subclass types expect.*": "give it keys or, for a class, a `class_path`",
}


class Parser(ArgumentParser):
    """jsonargparse makes a parser of this class, without ``exit_on_error``, for each class that a config names."""

    def parse_args(self, args: Any = None, *others: Any, **options: Any) -> Any:
        if args and not self.exit_on_error:  # the outer parser has read null, and written it again as Python does
            args = [re.sub("=None$", "=null", argument) for argument in args]
        return super().parse_args(args, *others, **options)

    def parse_own_options(self, arguments: list[str]) -> tuple[Any, list[str]]:
        """And the other arguments, for a command that hands those to one which checks them."""
        return argparse.ArgumentParser.parse_known_args(self, arguments, self.get_defaults())

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the usage, which lists a hundred options above the one line that matters."""
        unknown = _UNKNOWN.match(message)
        if unknown:
            key = ".".join(filter(None, unknown.groups()[:2]))
            message = _unknown_key(key, self._keys(getattr(ex, "subcommand_parser", self)))
        if not self.exit_on_error:
            super().error(message, ex)
        missing = next((module for module in EXTRAS if re.search(rf"No module named '{module}\b", message)), None)
        raise PMHError(_in_one_line(message) if missing is None else missing_extra(missing)) from None

    @staticmethod
    def _keys(parser: Any) -> list[str]:
        from pmh_lightning._compat import option_keys  # which imports torch, and `pmh --help` must not

        return [key for key in option_keys(parser) if not key.endswith("help")]


def _unknown_key(key: str, valid: Iterable[str]) -> str:
    """The first part of a dotted key that no setting has is the one that is named."""
    if key == "class_path":
        return _LAYOUT
    parts, others = key.split("."), [name.split(".") for name in valid]
    depth = next((n for n in range(len(parts)) if parts[: n + 1] not in (o[: n + 1] for o in others)), len(parts) - 1)
    siblings = list(dict.fromkeys(o[depth] for o in others if o[:depth] == parts[:depth] and len(o) > depth))
    nearest = difflib.get_close_matches(parts[depth].lower(), siblings, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Valid choices: {', '.join(siblings) or 'none'}."
    return f"there is no setting {'.'.join(parts[: depth + 1])!r}. {advice}"


def _in_one_line(message: str) -> str:
    lines = [line.strip(" -") for line in message.splitlines()]
    line = " ".join(dict.fromkeys(line for line in lines if not line.startswith(_BOILERPLATE)))
    keys = re.match(r'(?:Parser key "[^"]+": *)+', line)
    if keys:
        line = "`" + ".".join(re.findall(r'"([^"]+)"', keys[0])) + "`: " + line[keys.end() :]
    for pattern, plainer in _PLAINER.items():
        line = re.sub(pattern, plainer, line)
    given = re.search(r"Given value: (.*)", message)  # an option that may be null names its value only there
    return f"{line}; got {given[1]}" if given and line.endswith("where that is allowed") else line

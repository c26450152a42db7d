"""When two spellings name the same column, class or category."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

NUMBER = r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
TRUTH_VALUES = {"true": 1.0, "false": 0.0}
#: The parts of a heading that carry meaning. A dash between two words only joins them, and is none.
_PARTS = re.compile(
    r"""[0-9]+(?:[.,][0-9]+)? | [^\W\d_]+ | \d+ | [+<>=%]
    | (?<![^\W_])-(?=\.?[0-9]) | (?<=[^\W_])-(?![^\W_])""",
    re.VERBOSE,
)


def heading_key(heading: str) -> str:
    """Equal for headings that differ only in letter case, spaces, idle punctuation or the spelling of a number.

    >>> heading_key("Body mass (kg)") == heading_key("body.mass..kg."), heading_key("1100") == heading_key("1100.0")
    (True, True)
    >>> heading_key("-0.05") == heading_key("0.05"), heading_key("CD4-") == heading_key("CD4+")
    (False, False)
    """
    text = unicodedata.normalize("NFKC", heading).casefold().replace("−", "-").strip()
    if re.fullmatch(NUMBER, text):
        return repr(float(text))
    key = ""
    for part in _PARTS.findall(text):
        if re.fullmatch(r"[0-9]+[.,][0-9]+", part):
            part = part.replace(",", ".").rstrip("0").removesuffix(".")
        are_two_numbers = key[-1:].isdigit() and part[0].isdigit()
        key += f"_{part}" if are_two_numbers else part
    return repr(float(key)) if re.fullmatch(NUMBER, key) else key


def places(names: Sequence[str], known: Sequence[str], *, case_sensitive: bool = False) -> np.ndarray:
    """The place of each name among the ``known`` ones, or -1.

    Failing its spelling, a number or a truth value finds the only known name of its value.

    >>> places(["B", "2.50", "True", "c"], ["1", "2.5", "b"]).tolist()
    [2, 1, 0, -1]
    """
    key = str if case_sensitive else str.casefold
    by_spelling = {key(name): place for place, name in enumerate(known)}
    values = [_value(name) for name in known]
    counts = Counter(values)
    by_value = {value: place for place, value in enumerate(values) if counts[value] == 1 and not math.isnan(value)}
    return np.array([by_spelling.get(key(name), by_value.get(_value(name), -1)) for name in names], dtype=np.int64)


def _value(name: str) -> float:
    return float(name) if re.fullmatch(NUMBER, name) else TRUTH_VALUES.get(name.casefold(), math.nan)

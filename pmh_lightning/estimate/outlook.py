"""The preflight's result."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["pass", "caution", "stop", "not measured"]

_HEADLINES: dict[Status, str] = {
    "stop": "Do not use matched PMH with this nuisance.",
    "caution": "These checks cannot tell whether matched PMH will help.",
    "pass": "Go: matched PMH is likely to beat plain training.",
    "not measured": "Nothing could be checked, so there is no prediction.",
}


@dataclass(frozen=True)
class Check:
    """One of the checks that ``preflight`` makes.

    Attributes:
        name: The name of the check, such as ``"coverage"``.
        value: The number that was measured, or None if it could not be.
        status: The outcome, which is ``"pass"``, ``"caution"``, ``"stop"`` or ``"not measured"``.
        note: What the number means or, if the check did not pass, what is wrong.
    """

    name: str
    value: float | None
    status: Status
    note: str

    @property
    def shown(self) -> str:
        """The value as text for a table, or a dash if it was not measured."""
        if self.value is None:
            return "–"
        return str(self.value) if isinstance(self.value, int) else f"{self.value:,.2f}".replace("inf", "∞")


@dataclass(frozen=True)
class Spectrum:
    """The largest eigenvalues behind one estimate, each of which is the variance along one direction.

    Attributes:
        name: The part of the nuisance that was estimated. It is empty if there is only one part.
        eigenvalues: The eigenvalues in descending order, including some whose directions were dropped.
        rank: The number of directions that were kept.
    """

    name: str
    eigenvalues: list[float]
    rank: int


@dataclass(frozen=True)
class Outlook:
    """The result of ``preflight``, which says whether PMH is likely to help with a nuisance.

    Print it for a table, or index it by name for one check.

    Attributes:
        checks: The checks that were made.
        spectra: The eigenvalues of each estimate in the nuisance.

    Example:
        >>> import torch
        >>> from pmh_lightning.estimate import from_pairs, preflight
        >>> outlook = preflight(from_pairs(torch.zeros(4, 3), torch.ones(4, 3)))
        >>> outlook.status, outlook["samples"].value
        ('caution', 4)
    """

    checks: list[Check]
    spectra: list[Spectrum]

    @property
    def status(self) -> Status:
        """The status of the worst check, or ``"not measured"`` if none was made."""
        found = {check.status for check in self.checks} | {"not measured"}
        return next(status for status in _HEADLINES if status in found)

    @property
    def headline(self) -> str:
        """The status as one sentence."""
        return _HEADLINES[self.status]

    @property
    def recommendation(self) -> str:
        """The headline, followed by the notes of the checks that led to a caution or a stop."""
        reasons = [check.note for check in self.checks if check.status == self.status in ("stop", "caution")]
        return " ".join(dict.fromkeys([self.headline, *reasons]))

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = [f"{c.name:<{width}}  {c.shown:>9}  {c.status:<12}  {c.note}" for c in self.checks]
        return "\n".join([*lines, "", self.recommendation])

    def plot(self) -> "Figure":
        """Plot each estimate's eigenvalues, with filled markers for the directions that were kept.

        Returns:
            A matplotlib figure.
        """
        from matplotlib.figure import Figure  # slow to import
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(4.4, 2.8), layout="constrained")
        axes = figure.subplots()
        for spectrum in self.spectra:
            ranks, values, kept = range(1, len(spectrum.eigenvalues) + 1), spectrum.eigenvalues, spectrum.rank
            (line,) = axes.semilogy(ranks, values, "o-", markersize=4, linewidth=0.8, markerfacecolor="white")
            label = f"{spectrum.name}kept: {kept}".replace("$", r"\$")
            axes.semilogy(ranks[:kept], values[:kept], "o", markersize=4, color=line.get_color(), label=label)
        axes.set(xlabel="direction", ylabel="eigenvalue")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if self.spectra:
            axes.legend(frameon=False)
        return figure

    @staticmethod
    def _from_dict(content: dict[str, Any]) -> "Outlook":
        """From ``dataclasses.asdict`` by way of JSON, which holds an infinite eigengap as null."""
        checks = [
            Check(**check | ({"value": float("inf")} if check["value"] is None and check["status"] == "pass" else {}))
            for check in content["checks"]
        ]
        return Outlook(checks, [Spectrum(**spectrum) for spectrum in content["spectra"]])

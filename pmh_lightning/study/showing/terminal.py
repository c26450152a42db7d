"""What a study prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from pmh_lightning.study.result import FILE_NAME, Job, Run, StudyResult
from pmh_lightning.study.showing import summary
from pmh_lightning.study.showing.decision import decision_of
from pmh_lightning.study.tuning import Trial


class Terminal:
    def __init__(self, shown: bool, shifted: str) -> None:
        """``shifted`` is what that score is called."""
        self._shifted = shifted
        self._console = Console(quiet=not shown, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 120
        self._finished = self._total = 0

    def introduce(self, plan: str | None, result: StudyResult, *lines: str) -> None:
        for note in result.data_notes:
            self._console.print("Data:", note)
        if plan:
            self._console.print("PMH:", plan)
        if result.preflight is not None and result.preflight.status != "not measured":
            self._console.print("Preflight:", result.preflight.recommendation)
        if result.runs:
            self._console.print(f"Going on from {len(result.runs)} finished runs.")
        for line in filter(None, lines):
            self._console.print(line)

    @contextmanager
    def progress(self, runs: int) -> Iterator[None]:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True, speed_estimate_period=600)
        self._finished, self._total, self._task = 0, runs, self._bar.add_task("", total=runs)
        with self._bar:
            yield

    def start(self, job: Job) -> Callable[[float], None]:
        """Returns a function that takes the share of the run that is done."""
        self._bar.update(self._task, description=f"{job.arm}, seed {job.seed}", completed=self._finished)
        return lambda share: self._bar.update(self._task, completed=self._finished + min(share, 1))

    def finish_run(self, run: Run) -> None:
        scores = {"clean": run.metrics["clean"], self._shifted: run.metrics["shifted"]}
        shown = "  ".join(f"{word} {score:.3f}" for word, score in scores.items() if score is not None)
        self._finish(f"{run.arm:<18} {'' if run.model else f'seed {run.seed}':<7} {shown or 'diverged'}")

    def finish_trial(self, trial: Trial) -> None:
        outcome = trial.problem or f"validation: clean {trial.clean:.3f}  {self._shifted} {trial.shifted:.3f}"
        self._finish(f"{trial.arm:<10} {outcome}  ({summary.in_words(trial.values)})")

    def _finish(self, line: str) -> None:
        self._finished += 1
        self._bar.update(self._task, completed=self._finished)
        self._console.print(f"{f'{self._finished}/{self._total}':>7}  {line}")

    def conclude(self, result: StudyResult, folder: Path) -> None:
        decision = decision_of(result, folder)
        self._console.print()
        for card in decision.cards:
            self._console.print(
                Text(f"{card.label}: {card.headline}." if card.headline else f"{card.label}:", "bold"), card.text
            )
        if decision.shares is not None:
            self._console.print(decision.shares.for_terminal(decision.note))
        self._console.print(summary.table(result).for_terminal(summary.intervals(result)), "")
        for extra in (summary.table_of_choices(result), summary.table_of_agreement(result)):
            if extra.rows:
                self._console.print(extra.for_terminal())
        verdict = result.verdicts["score"]
        self._console.print(Text(f"{summary.title_of_verdict(result)}: {verdict.label}.", "bold"), verdict.reason)
        for arm, difference in () if result.is_simulated else verdict.differences.items():
            self._console.print(f"    matched − {arm:<18} {difference.as_change()}")
        lines = [summary.clean_cost(result), *summary.against_baselines(result), summary.share_of_pmh(result)]
        for line in filter(None, [*lines, *summary.notes(result)]):
            self._console.print(line)
        outcome = summary.prediction_and_outcome(result)
        if result.preflight is not None and outcome:
            self._console.print("Preflight:", result.preflight.headline, outcome)
        self._console.print(f"Wrote {folder / 'report.html'} and {folder / FILE_NAME}", soft_wrap=True)

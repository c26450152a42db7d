"""A study's search and runs, in their order, with the folder kept up to date."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import locked, made
from pmh_lightning.arms.arm import DirectArm
from pmh_lightning.domains.card import DataCard
from pmh_lightning.errors import PMHError
from pmh_lightning.study.judging.agreement import add_agreements
from pmh_lightning.study.judging.rows import add_row_errors
from pmh_lightning.study.result import FILE_NAME, Job, Run, StudyResult
from pmh_lightning.study.running import search
from pmh_lightning.study.running.contents import changes_in
from pmh_lightning.study.running.direct_runs import run_direct_arm
from pmh_lightning.study.running.experiment import Experiment
from pmh_lightning.study.running.identity import require_same_study
from pmh_lightning.study.running.launchers.base import Launcher
from pmh_lightning.study.running.numerics import Numerics
from pmh_lightning.study.running.pace import expected_time
from pmh_lightning.study.running.try_out import TryOut
from pmh_lightning.study.running.worker import Worker, finished_run
from pmh_lightning.study.showing import summary
from pmh_lightning.study.showing.report import keep_samples, page_of
from pmh_lightning.study.showing.terminal import Terminal
from pmh_lightning.study.tuning import Tuning


class Coordinator:
    """Under DDP every rank follows it, and the first one writes."""

    def __init__(
        self,
        result: StudyResult,
        experiment: Experiment,
        tried: TryOut,
        launcher: Launcher,
        folder: Path,
        tuning: Tuning | None,
    ) -> None:
        self._result, self._tried, self._launcher, self._folder = result, tried, launcher, folder
        self._is_writer, self._from_first_rank = tried.trainer.is_global_zero, tried.trainer.strategy.broadcast
        self._worker = Worker(experiment, tried.scoring, folder.absolute(), self._is_writer, Numerics.current())
        self._terminal = Terminal(self._is_writer, summary.shifted_in_a_word(result))
        self._trained = [arm for arm in tried.arms if not isinstance(tried.lineup.arms[arm], DirectArm)]
        self._tuning, self._ranges = tuning, self._searched_ranges(self._trained, tuning)

    def alone_in_folder(self) -> AbstractContextManager[None]:
        return locked(self._folder) if self._is_writer else nullcontext()

    def complete(self, seeds: list[int]) -> None:
        result, terminal, tuning, ranges = self._result, self._terminal, self._tuning, self._ranges
        seedless = [arm for arm in self._tried.arms if arm not in self._trained]
        # Seed by seed, so that a study that is stopped early still compares every arm.
        order = [(arm, seed) for seed in seeds for arm in self._trained]
        self._go_on_from_folder(order)
        self._keep_data_card()
        done = {(run.arm, run.seed) for run in result.runs}
        pending = [key for key in order if key not in done]
        unfitted = [arm for arm in seedless if (arm, 0) not in done]
        searched = Counter(search.runs_left(result, tuning, ranges) if tuning else {})
        runs = searched + Counter(arm for arm, _ in pending)
        time = expected_time(self._tried.paces, runs, self._launcher.side_by_side, self._tried.scoring_work)
        terminal.introduce(self._tried.plan, result, time, self._launcher.advice)
        if tuning is not None:
            with terminal.progress(searched.total() // tuning.seeds):
                for trial in search.search(result, tuning, ranges, self._train):
                    terminal.finish_trial(trial)
                    self._save()
        with terminal.progress(len(unfitted) + len(pending)):
            jobs = [Job(arm, seed, result.chosen(arm)) for arm, seed in pending]
            for _, run in chain(self._fit_without_trainer(unfitted), self._train(jobs)):
                result.runs.append(run)
                terminal.finish_run(run)
                self._save()
        # As a study in sequence would have left them.
        places = {key: place for place, key in enumerate([*order, *((arm, 0) for arm in seedless)])}
        result.runs.sort(key=lambda run: (run.seed, places.get((run.arm, run.seed), -1)))
        result.trials.sort(key=lambda trial: trial.arm)

    def conclude(self) -> None:
        if self._is_writer:
            add_agreements(self._result, self._folder)
            add_row_errors(self._result, self._folder)
            self._save()
            keep_samples(self._tried.samples, self._folder)
            page_of(self._result, self._folder).write_html(self._folder / "report.html")
            self._terminal.conclude(self._result, self._folder)

    def _go_on_from_folder(self, wanted: list[tuple[str, int]]) -> None:
        result, stored = self._result, None
        if self._is_writer and (self._folder / FILE_NAME).exists():
            stored = StudyResult.load(self._folder)
            known = {(run.arm, run.seed) for run in stored.runs}
            uncollected = (finished_run(Job(*key), self._folder) for key in wanted if key not in known)
            stored.runs += [run for run in uncollected if run is not None]
        stored = self._from_first_rank(stored)
        if stored is not None:
            changes = self._from_first_rank(changes_in(stored.contents, result.contents))
            require_same_study(stored, result, self._folder, changes)
            result.runs, result.trials, result.skipped = stored.runs, stored.trials, stored.skipped | result.skipped
            result.row_errors, result.records = stored.row_errors, stored.records | result.records
            result.settings["baselines"] = stored.settings.get("baselines", {}) | result.settings["baselines"]
            if result.config and stored.config:
                earlier = stored.config.get("study", {}).get("baselines") or {}
                result.config["study"]["baselines"] = earlier | (result.config["study"].get("baselines") or {})

    def _keep_data_card(self) -> None:
        if self._is_writer and self._tried.domains is not None:
            self._save()  # first, since it marks the folder as a study's
            DataCard.of(self._tried.domains, self._tried.trainer.lightning_module).save(self._folder)

    def _searched_ranges(self, arms: list[str], tuning: Tuning | None) -> dict[str, search.Ranges]:
        """Plain training takes one trial, whatever the arms: the limit on the clean score is set from it."""
        if tuning is None:
            return {}
        sample = next(iter(self._tried.samples.values()), None)
        width = None if sample is None else sample[0].numel()
        estimate = self._tried.findings.nuisance
        ranges = {arm: self._worker.experiment.arms.ranges(arm, tuning, width, estimate) for arm in ("erm", *arms)}
        if not any(ranges.values()):
            raise PMHError(
                f"`tune`: none of the arms {', '.join(arms)} has any of the settings to search. Leave `tune` out."
            )
        return dict(ranges)

    def _fit_without_trainer(self, arms: list[str]) -> Iterator[tuple[Job, Run]]:
        self._save()
        for name in arms:
            arm, job, split = self._tried.lineup.arms[name], Job(name, 0), self._worker.experiment.evaluation.split
            assert isinstance(arm, DirectArm)
            assert self._tried.splits is not None
            self._terminal.start(job)
            run: Any = run_direct_arm(arm, self._tried.splits, split, self._folder) if self._is_writer else None
            yield job, self._from_first_rank(run)

    def _train(self, jobs: list[Job]) -> Iterator[tuple[Job, Run]]:
        self._save()
        for job, run in self._launcher.run(self._worker, jobs, self._terminal.start):
            yield job, self._from_first_rank(run)  # or a search could take the ranks different ways

    def _save(self) -> None:
        if self._is_writer:
            self._result.save(made(self._folder))

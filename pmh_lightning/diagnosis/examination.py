"""Runs every test on one set of weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._probing import scores
from pmh_lightning._probing.answers import AnswerKeeper
from pmh_lightning._probing.row_scores import Answers, behind, standard_error
from pmh_lightning.diagnosis.corruptions import corruption
from pmh_lightning.diagnosis.examiner import Examiner, Geometry
from pmh_lightning.diagnosis.probes import probe_scores
from pmh_lightning.diagnosis.result import ATTACKS, Diagnosis, Measurement
from pmh_lightning.diagnosis.settings import Tests
from pmh_lightning.estimate.signal import are_classes
from pmh_lightning.metrics import functional
from pmh_lightning.nuisance import Isotropic

#: Runs the module's test with these further callbacks and Trainer options, and gives what it logged.
Test = Callable[..., list[Mapping[str, float]]]


class Examination:
    def __init__(
        self, name: str, examiner: Examiner, test: Test, result: Diagnosis, report: Callable[[str], None]
    ) -> None:
        self._name, self._examiner, self._test, self._result, self._report = name, examiner, test, result, report

    def start(self) -> dict[str, float]:
        """On clean data. What the module logged there tells the caller what the score is."""
        self._report(f"{self._name}: clean")
        self._clean = self._examiner.measure_geometry(Isotropic(0))
        self._answers = AnswerKeeper()
        self._logged = scores.joined(self._test(self._answers))
        self._result.features[self._name] = self._examiner.plan.taps[-1].label
        self._result.settings["rows"] = self._clean.rows
        return self._logged

    def finish(self, tests: Tests) -> None:
        self._keep_score("clean", 0, self._logged, self._answers)
        self._by_noise(tests)
        self._jacobians(tests)
        if self._result.score is not None:
            for name in tests.corruptions:
                self._corruption(name, tests)
            self._attacks(tests)

    def _corruption(self, name: str, tests: Tests) -> None:
        by_severity = []
        for severity in range(1, 6):
            self._examiner.perturb(tests.units._like(corruption(name, severity)))
            by_severity.append(self._score(f"corruption/{name}", severity))
        known = [rows for rows in by_severity if rows is not None]
        if len(known) == len(by_severity):
            self._keep(f"corruption/{name}", 0, None, "score_error", standard_error(torch.stack(known).mean(dim=0)))

    def _by_noise(self, tests: Tests) -> None:
        geometries = {0.0: self._clean}
        for sigma in tests.noise:
            geometries[sigma] = self._examiner.measure_geometry(tests.units._like(Isotropic(sigma)))
            self._score("noise", sigma)
        self._report(f"{self._name}: linear probes")
        for layer in self._clean.clean:
            for sigma, geometry in geometries.items():
                self._keep_geometry(layer, sigma, geometry)
            self._keep_probes(layer, geometries)

    def _keep_geometry(self, layer: str, sigma: float, geometry: Geometry) -> None:
        moved, labels = torch.cat(geometry.moved[layer]), _labels(geometry, layer)
        values = {}
        if sigma:
            values = {"drift": geometry.drift[layer].compute(), "tdi": geometry.tdi[layer].compute()}
            values["cka"] = functional.linear_cka(torch.cat(geometry.clean[layer]), moved)
        if labels is not None and are_classes(labels):
            values["layout_tdi"] = functional.layout_tdi(moved, labels)
        for measure, value in values.items():
            self._keep("noise" if sigma else "clean", sigma, layer, measure, value)

    def _keep_probes(self, layer: str, geometries: Mapping[float, Geometry]) -> None:
        labels = _labels(self._clean, layer)
        if labels is None:
            return
        # A whole loader that shuffles gives each test its samples in another order.
        same = {sigma: g for sigma, g in geometries.items() if torch.equal(torch.cat(g.labels), labels)}
        found = probe_scores(
            torch.cat(self._clean.clean[layer]), labels, [torch.cat(g.moved[layer]) for g in same.values()]
        )
        for sigma, value in zip(same, found or (), strict=False):
            self._keep("noise" if sigma else "clean", sigma, layer, "probe", value)

    def _jacobians(self, tests: Tests) -> None:
        self._report(f"{self._name}: Jacobians")
        sigma = tests.noise[len(tests.noise) // 2] if tests.noise else 0.0
        found = self._examiner.measure_jacobians(tests.units._like(Isotropic(sigma)), self._result.notes)
        self._test(limit_test_batches=1)
        for (layer, measure), value in found.items():
            if measure.startswith("jacobian"):
                self._keep("clean", 0, layer, measure, value)
            elif sigma:
                self._keep("noise", sigma, layer, measure, value)

    def _attacks(self, tests: Tests) -> None:
        try:
            for name in ATTACKS:
                for radius in tests.radii:
                    self._examiner.attack(tests.attack(name, radius))
                    self._score(name, radius)
        except Exception as error:  # whatever training_step raises when it is given a test batch, or is missing
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            self._result.notes.append(
                f"The attacks, which climb the training loss on test batches, could not run ({cause})."
            )

    def _score(self, test: str, level: float) -> Tensor | None:
        self._report(f"{self._name}: {test} {level:.3g}")
        answers = AnswerKeeper()
        return self._keep_score(test, level, scores.joined(self._test(answers)), answers)

    def _keep_score(self, test: str, level: float, logged: Mapping[str, float], answers: AnswerKeeper) -> Tensor | None:
        """Returns the score sample by sample, if it is a usual one."""
        if self._result.score is None:
            return None
        self._keep(test, level, None, "score", logged[self._result.score])
        rows = behind(logged[self._result.score], answers.by_loader()[:1])
        if rows is not None:
            self._keep(test, level, None, "score_error", standard_error(rows))
            for measure, value in (
                Answers.joined(list(filter(None, answers.by_loader()[:1]))).for_uneven_classes().items()
            ):
                self._keep(test, level, None, measure, value)
        return rows

    def _keep(self, test: str, level: float, layer: str | None, measure: str, value: Any) -> None:
        if math.isfinite(value):
            self._result.measurements.append(Measurement(self._name, test, level, layer, measure, float(value)))
        elif measure != "layout_tdi":  # which has no value where no class has two samples
            self._result.notes.append(f"{self._name}: {measure} is not finite under {test}, and is left out.")


def _labels(geometry: Geometry, layer: str) -> Tensor | None:
    """If there is one for each sample of the layer's features."""
    sizes = [[len(batch) for batch in batches] for batches in (geometry.labels, geometry.clean[layer])]
    are_alike = sizes[0] == sizes[1] and len({labels.shape[1:] for labels in geometry.labels}) == 1
    return torch.cat(geometry.labels) if are_alike else None

"""Baselines as arms, and the preflight beside the outcome."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pmh_lightning import estimate
from pmh_lightning.callbacks import VAT, JacobianRegularization
from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated, Outlook
from pmh_lightning.estimate.outlook import Check
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.study import Run, StudyResult
from pmh_lightning.study.showing import summary
from tests.callbacks.test_baselines import NUISANCE, Projected
from tests.study.test_study import accuracy, run
from tests.support import Net, fit, rows

CONFIG = """\
model: pmh_tasks.digits.model.DigitsMLP
data: pmh_tasks.digits.data.DigitsData
pmh:
  nuisance:
    class_path: pmh_lightning.nuisance.Sum
    init_args:
      parts:
      - class_path: pmh_lightning.estimate.Estimated
        init_args:
          method: augmentation
          rows: 100
          allocation: uniform
          options:
            augmentation: {class_path: pmh_lightning.nuisance.Isotropic, init_args: {sigma: 1e-1}}
      - class_path: pmh_lightning.estimate.from_pairs
        init_args: {clean: clean.npy, shifted: lit.npy}
study:
  baselines:
    pgd: {class_path: AdversarialTraining, init_args: {attack: {radius: 0.1, steps: 1}}}
trainer: {max_steps: 2, accelerator: cpu}
"""


def test_a_subspace_is_also_projected_out_and_a_baseline_is_an_arm_like_the_others():
    result = run(nuisance=NUISANCE, arms=None, seeds=1, baselines={"jacobian": JacobianRegularization(0.5)})
    own = ["erm", "augment", "matched", "isotropic", "wrong", "signal"]
    assert result.arms == [*own, "projection", "jacobian", "augment_full"]
    projection, jacobian = (found.metrics for found in result.runs[-3:-1])
    assert projection["shifted"] == projection["clean"] == pytest.approx(accuracy(fit(Projected()), *rows(200)))
    assert projection["drift"] < 1e-5
    assert projection["drift/into head"] < 1e-5 < jacobian["drift/into head"]
    assert jacobian["tdi"] != result.runs[0].metrics["tdi"]
    assert "your baseline JacobianRegularization" in Path("out/report.html").read_text()


def test_a_baseline_may_be_added_to_a_study_but_not_changed():
    run(arms=["erm"], seeds=1)
    run(arms=["vat"], seeds=1, baselines={"vat": VAT(1.0)})
    assert run(arms=["erm"], seeds=1).arms == ["erm", "vat"]
    with pytest.raises(PMHError, match=r"radius was 1\.0 and is now 2\.0"):
        run(arms=["vat"], seeds=1, baselines={"vat": VAT(2.0)})


def test_the_preflight_is_that_of_the_function_and_is_kept_and_shown(capsys):
    x, y = rows()
    found = estimate.from_pairs(x, x + NUISANCE.sample(x))
    run(nuisance=found, seeds=1)
    expected, stored = estimate.preflight(found, (x, y)), StudyResult.load("out").preflight
    for name in ("samples", "eigengap", "stability", "signal overlap"):
        assert stored[name].value == pytest.approx(expected[name].value, abs=1e-5)
    assert stored.headline in capsys.readouterr().out
    assert "The estimate&#39;s spectrum" in Path("out/report.html").read_text()


def test_a_study_from_before_preflights_and_baselines_opens_and_goes_on():
    run(seeds=1)
    content = json.loads(Path("out/study.json").read_text())
    del content["preflight"], content["settings"]["baselines"]
    Path("out/study.json").write_text(json.dumps(content))
    assert StudyResult.load("out").preflight is None
    assert len(run(seeds=2, pmh={"penalty": "difference"}).runs) == 4


def test_drift_under_a_hidden_estimate_is_under_one_from_the_final_weights():
    x = rows()[0]
    options = {"arms": ["erm"], "seeds": 1, "pmh": {"inject": "backbone.0"}}
    final = estimate.from_pairs(x, x + 1, features=fit(Net()).backbone[0])
    found = run(nuisance=Estimated("pairs", target=x + 1), **options).runs[0].metrics
    assert found["drift"] == pytest.approx(
        run(nuisance=final, out="other", **options).runs[0].metrics["drift"], rel=0.02
    )


@pytest.mark.parametrize(
    ("status", "isotropic", "words"),
    [
        ("pass", 0.5, "matched beat erm, isotropic, so the prediction held"),
        ("stop", 0.5, "so the prediction failed"),
        ("stop", 0.8, "did not beat isotropic, so the prediction held"),
        ("pass", 0.9, "so the prediction failed"),
        ("caution", 0.5, "left that open"),
    ],
)
def test_the_prediction_is_set_beside_the_outcome(status, isotropic, words):
    scores = {"erm": 0.5, "matched": 0.8, "isotropic": isotropic, "projection": 0.8, "vat": 0.9, "coral": 0.6}
    runs = [Run(arm, seed, {"shifted": score + seed / 100}, 1.0) for arm, score in scores.items() for seed in range(3)]
    result = StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], {}, runs, Outlook([Check("a", 1.0, status, "")], []))
    assert words in summary.prediction_and_outcome(result)
    projection, *others = summary.against_baselines(result)
    assert projection.startswith("PMH is no better than projection")
    assert others == ["PMH is beaten by vat.", "PMH beats coral."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": ["vat"]}, "other methods as `baselines`"),
        ({"arms": ["projection"]}, "projection needs a nuisance that is confined"),
        ({"baselines": [VAT(1.0)]}, "give each a name"),
        ({"baselines": {"../x": VAT(1.0)}}, "cannot name an arm"),
        ({"baselines": {"vat": VAT}}, "Give a baseline callback"),
    ],
)
def test_mistakes_are_found_before_any_run(options, message):
    with pytest.raises(PMHError, match=message):
        run(**options)
    assert not Path("out").exists()


def test_estimators_and_baselines_are_named_in_yaml(capsys):
    clean = np.random.default_rng(0).random((50, 1, 8, 8), dtype=np.float32)
    np.save("clean.npy", clean), np.save("lit.npy", clean + 0.2)
    Path("config.yaml").write_text(CONFIG)
    main(["preflight", "config.yaml", "--plot", "plots/spectrum.svg"])
    printed = capsys.readouterr().out
    assert ("cannot tell whether matched PMH" in printed, "part 2, eigengap" in printed) == (True, True)
    assert Path("plots/spectrum.svg").stat().st_size > 1000
    main(["study", "config.yaml", "--out", "out", "--seeds", "1", "--arms", "matched", "pgd"])
    result = StudyResult.load("out")
    assert (result.arms, result.preflight.status) == (["matched", "pgd"], "caution")
    assert "Preflight: " in result.runs[0].warnings[0]


def test_a_saved_estimate_is_checked_from_the_command_line(capsys):
    x, y = rows(400)
    estimate.from_pairs(x, x + torch.randn(400, 1) * torch.tensor([1.0, -1, 0, 0, 0, 0])).save("e.safetensors")
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    main(["preflight", "e.safetensors", "--data", "data.npz"])
    assert str(estimate.preflight(Nuisance.load("e.safetensors"), (x, y))) in capsys.readouterr().out
    assert Path("spectrum.png").read_bytes().startswith(b"\x89PNG")

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.arms.arm import Setting
from pmh_lightning.callbacks import JacobianRegularization
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import SecondView, Subspace, Transform
from pmh_lightning.study import StudyResult, Tuning, study
from pmh_lightning.study.running.lineup import Lineup
from pmh_lightning.study.tuning import Rule, Trial
from tests.study.test_study import TWO_EPOCHS, accuracy
from tests.support import Net, fit, loader, rows, wobble

LIGHT = Subspace(torch.eye(6)[3:], [3.0, 2.0, 1.0])
VAL = rows(100, seed=1)


def data(test_seed=2):
    return loader(), DataLoader(TensorDataset(*VAL), 100), DataLoader(TensorDataset(*rows(100, test_seed)), 100)


def run(module=Net, data=data, nuisance=LIGHT, **options):
    defaults = {"out": "out", "arms": ["augment", "matched"], "seeds": 1, "trainer": TWO_EPOCHS, "tune": Tuning(3)}
    return study(module, data, nuisance, shift=Transform(wobble), **defaults | options)


def test_each_arm_has_the_same_budget_and_only_the_settings_that_act_on_it():
    baselines = {"jacobian": JacobianRegularization(weight=0.01)}
    result = run(arms=["erm", "augment", "matched", "projection", "jacobian"], baselines=baselines)
    searched = {arm: [sorted(trial.values) for trial in result._trials_of(arm)] for arm in result.arms}
    assert searched == {
        "erm": [[]],
        "augment": [[], *[["fraction", "rank", "sigma"]] * 2],
        "matched": [[], *[["fraction", "rank", "sigma", "weight"]] * 2],
        "projection": [[], ["rank"], ["rank"]],
        "jacobian": [[], ["weight"], ["weight"]],
    }
    for augment, matched in zip(result._trials_of("augment"), result._trials_of("matched"), strict=True):
        assert augment.values.items() <= matched.values.items()
    assert all(0.001 <= trial.values["weight"] <= 0.3 for trial in result._trials_of("jacobian")[1:])
    assert StudyResult.load("out") == result
    assert "The search" in Path("out/report.html").read_text()
    assert sorted(path.name for path in Path("out/runs").iterdir()) == sorted(f"{arm}-0" for arm in result.arms)


def test_trials_and_the_final_run_are_what_training_by_hand_with_those_values_gives():
    def by_hand(values, seed):
        rank = values.get("rank", 3)
        nuisance = Subspace(LIGHT.basis[:rank], values.get("sigma", 1) * LIGHT.sigma[:rank])
        own = {name: values[name] for name in ("weight", "fraction") if name in values}
        return fit(Net(), PMHCallback(nuisance, seed=seed, **{"weight": 100} | own))

    result = run(arms=["matched"], pmh={"seed": 3, "weight": 100}, tune=Tuning(4, clean_limit=1))
    trials = result._trials_of("matched")
    for trial in trials:
        net = by_hand(trial.values, 3)
        assert trial.clean == pytest.approx(accuracy(net, *VAL))
        assert trial.shifted == pytest.approx(accuracy(net, wobble(VAL[0]), VAL[1]))
    best = max(trials, key=lambda trial: (trial.shifted, trial.clean))
    assert best.values
    stored = torch.load("out/runs/matched-0/last.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(stored, by_hand(best.values, 3).state_dict())


def test_the_test_data_has_no_say_and_a_killed_search_goes_on_as_it_would_have():
    lives = iter(range(7))

    class Mortal(Net):
        def on_train_end(self):
            if self.global_step == 8 and next(lives, None) is None:
                raise MemoryError

    tune = Tuning(7)
    with pytest.raises(MemoryError):
        run(Mortal, arms=["matched"], tune=tune)
    assert len(StudyResult.load("out").trials) == 7
    lives = iter(range(2))
    resumed = run(Mortal, arms=["matched"], tune=tune)
    assert resumed.trials == run(data=lambda: data(test_seed=9), arms=["matched"], tune=tune, out="other").trials
    with pytest.raises(PMHError, match=r"tune\.trials was 7 and is now 3"):
        run(Mortal)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_trial_is_within_the_limit_or_else_nearest_to_it(sign):
    pairs = {"greedy": (0.80, 0.9), "near": (0.85, 0.2), "fair": (0.89, 0.7), "weak": (0.95, 0.6)}
    trials = [Trial(name, {}, sign * clean, sign * shifted) for name, (clean, shifted) in pairs.items()]
    rule = Rule(sign > 0, sign * 0.9, 0.01)
    assert rule.best([Trial("failed", {}, None, None), *trials]).arm == "fair"
    assert rule.best(trials[:2]).arm == "near"


def in_directions(count):
    x = rows()[0]
    return Estimated("pairs", source=x, target=x + x[:, :count] @ torch.ones(6, 6).triu()[:count])


def test_no_trial_is_spent_on_a_rank_beyond_those_of_the_preflights_estimate():
    result = run(nuisance=in_directions(2), arms=["projection"], tune=Tuning(5))
    assert {trial.values["rank"] for trial in result._trials_of("projection")[1:]} == {1, 2}


def test_a_final_seed_whose_rows_lack_the_chosen_rank_takes_the_highest_that_they_give():
    def data_with_pairs():
        pairs = in_directions(3 if torch.initial_seed() != 1 else 1)
        module = LightningDataModule.from_datasets(*(one.dataset for one in data()), batch_size=100)
        module.clean, module.changed = pairs.source, pairs.target
        return module

    nuisance = Estimated("pairs", source="clean", target="changed")
    options = {"data": data_with_pairs, "nuisance": nuisance, "arms": ["projection"], "seeds": 2}
    result = run(**options, tune=Tuning(2, rank=(2, 2)))
    # As if that rank had won, which the scores of so short a training leave to chance.
    result.trials = [replace(trial, clean=1.0, shifted=1.0) if trial.values else trial for trial in result.trials]
    result.runs.clear()
    result.save("out")
    shutil.rmtree("out/runs")

    result = run(**options, tune=Tuning(2, rank=(2, 2)))
    assert result.chosen("projection") == {"rank": 2}
    assert [any("has rank 1, not 2" in line for line in found.warnings) for found in result.runs] == [False, True]
    assert "has rank 1, not 2" in Path("out/report.html").read_text()


def test_values_that_are_refused_fail_their_trial_and_not_the_study():
    class Choosy(Net):
        def on_train_start(self):
            if any((getattr(callback, "weight", 0) or 0) > 1 for callback in self.trainer.callbacks):
                raise PMHError("too heavy")

    baselines = {"jacobian": JacobianRegularization(weight=1.0)}
    result = run(Choosy, baselines=baselines, arms=["jacobian"], tune=Tuning(2, weight=(2, 5)))
    assert result._trials_of("jacobian")[1].problem == "too heavy"
    assert result.chosen("jacobian") == {}
    assert json.loads(Path("out/study.json").read_text())["runs"][0]["metrics"]["shifted"] > 0


class Named(Net):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"dev_accuracy": accuracy(self, *batch), "dev_loss": 1.0})

    def test_step(self, batch, batch_idx):
        self.log("test_accuracy", accuracy(self, *batch))


def test_the_validation_score_can_be_named():
    assert run(Named, arms=["augment"], tune=Tuning(2, score="dev_accuracy")).trials[0].clean < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"module": Named}, "does not log 'val_accuracy'. Pass the name of its score as `tune.score`"),
        (lambda: {"data": lambda: data()[::2]}, "the search needs the score on validation data"),
        (lambda: {"arms": ["erm"]}, "none of the arms erm has any of the settings"),
        (lambda: {"tune": {"trials": 3}}, "Give a `pmh_lightning.study.Tuning"),
        (lambda: {"tune": Tuning(1)}, "`tune.trials`: got 1"),
        (lambda: {"tune": Tuning(weight=(3, 1))}, "the lowest value and then the highest"),
        (lambda: {"tune": Tuning(fraction=(0.5, 2))}, "at most 1"),
        (lambda: {"tune": Tuning(weight=None, sigma=None, fraction=None, rank=None)}, "nothing to search"),
    ],
)
def test_mistakes_are_found_before_any_run(options, message):
    with pytest.raises(PMHError, match=message):
        run(**options())
    assert not Path("out").exists()


def test_a_second_view_has_no_size_to_search():
    arms = Lineup(Setting(SecondView(key=2)), {})
    searched = {arm: sorted(arms.ranges(arm, Tuning(), 6, None)) for arm in ("matched", "augment", "augment_full")}
    assert searched == {"matched": ["fraction", "weight"], "augment": ["fraction"], "augment_full": []}

"""Which model a study recommends, and the intervals over test rows that it shows beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics

from pmh_lightning import load_model
from pmh_lightning._probing.row_scores import Answers, behind, standard_error
from pmh_lightning.cli import main
from pmh_lightning.domains.tables.arms import TABLE_ARMS
from pmh_lightning.errors import PMHError
from pmh_lightning.study import ArmRecord, Run, StudyResult
from pmh_lightning.study.judging.agreement import add_agreements_of
from pmh_lightning.study.judging.statistics import interval
from pmh_lightning.study.judging.verdict import judge
from pmh_lightning.study.showing.decision import which_model
from tests.study.test_study import accuracy, run
from tests.study.test_verdict import arms
from tests.support import Net, fit, rows


def study_of(names, by_arm, trusted="adapted", is_like_source=False, **fields):
    direct = {arm.name: arm for arm in TABLE_ARMS}
    runs = [
        Run(
            arm,
            0,
            dict(zip(names, values, strict=True)),
            1.0,
            model="model" if arm in direct else None,
            is_like_source=is_like_source,
        )
        for arm, values in by_arm.items()
    ]
    records = {
        arm: ArmRecord(
            arm,
            is_control=arm in ("wrong", "constant"),
            assumes_no_shift=arm == "boosting",
            trusted_because="It is trusted." if arm == trusted else None,
        )
        for arm in by_arm
    }
    return StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], runs=runs, records=records, **fields)


@pytest.mark.parametrize(("error", "expected"), [(0.01, "boosting"), (0.04, "adapted")])
def test_validation_overrules_the_usual_choice_only_by_more_than_chance_and_the_test_never_does(error, expected):
    scores = {"erm": (0.9, 0.5, 1.0), "boosting": (0.9, 0.8, 0.0), "adapted": (0.9, 0.75, 0.0)}
    errors = {"val/shifted": {"adapted-boosting": error}}
    found = study_of(("val/clean", "val/shifted", "shifted"), scores, row_errors=errors).recommendation
    assert (found.arm, found.basis) == (expected, "validation")


def test_a_study_in_which_a_constant_guess_wins_says_so_first():
    scores = {"erm": (0.8, 0.6, 0.6), "adapted": (0.8, 0.7, 0.7), "constant": (0.5, 0.9, 0.9)}
    result = study_of(("val/clean", "val/shifted", "shifted"), scores)
    card = which_model(result, result.recommendation)
    assert (card.headline, card.tone) == ("Use constant", "bad")
    assert "No model beats the constant guess" in card.text
    assert result.recommendation.next_step.startswith("Do not rely on any")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "adapted"),  # whose score on the source is no fault, if it corrects for a shift
        ({"is_like_source": True, "row_errors": {"val/clean": {"adapted-boosting": 0.02}}}, "boosting"),
        ({"is_like_source": True, "row_errors": {"val/clean": {"adapted-boosting": 0.1}}}, "adapted"),
        ({"trusted": None}, "boosting"),
    ],
)
def test_without_labels_the_simulated_score_does_not_choose(options, expected):
    scores = {
        "matched": (0.9, 0.99, 0.6),
        "wrong": (0.9, 0.5, 0.9),
        "linear": (0.6, None, 0.9),
        "boosting": (0.9, None, 0.7),
        "adapted": (0.7, None, 0.5),
    }
    result = study_of(("val/clean", "val/shifted", "agreement/arms"), scores, is_simulated=True, **options)
    assert result.recommendation.arm == expected


def test_collapsed_models_do_not_elect_each_other_and_an_adapted_one_is_not_dropped_for_its_source_score():
    truth = torch.arange(700) % 7

    def right_for(share, otherwise):
        return torch.where(torch.rand(700) < share, truth, otherwise)

    answers = {arm: right_for(0.25, 3) for arm in ("erm", "augment", "trivial_augment")}
    answers["matched"] = right_for(0.9, 3)
    assert max(answers, key=lambda a: sum((answers[a] == other).sum() for other in answers.values())) != "matched"
    answers["batch_norm"] = right_for(0.7, torch.randint(7, (700,)))
    runs = [Run(arm, 0, {"val/clean": 0.5 if arm == "matched" else 0.9}, 0.0) for arm in answers]
    records = {"matched": ArmRecord("adapted", adapts=True)}
    result = StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], runs=runs, is_simulated=True, records=records)
    add_agreements_of(result, {(arm, 0): found for arm, found in answers.items()}, {})
    expected = [metrics.cohen_kappa_score(answers["erm"], answers[arm]) for arm in list(answers)[1:]]
    assert result.values("agreement/arms")["erm"][0] == pytest.approx(np.mean(expected))
    assert result.recommendation.arm == "matched"


def test_helps_needs_a_win_over_the_stronger_augmentation_and_over_the_luck_of_the_rows():
    values = arms(erm=0.5, augment=0.7, augment_full=0.7, matched=0.74)
    assert judge(values, 0.01, True).label == "helps"
    assert judge(values, 0.01, True, row_errors={"matched-augment_full": 0.03}).label == "too few test rows to tell"
    assert judge(values | arms(augment_full=0.75), 0.01, True).label == "no better than augmentation"


def test_the_interval_covers_the_truth_as_often_as_it_says_when_seeds_and_rows_both_vary():
    random, covered, by_seeds_alone = np.random.default_rng(0), [], []
    for _ in range(400):
        scores = random.normal(size=(5, 1)) * 0.1 + random.normal(size=(1, 50))
        error = standard_error(torch.tensor(scores.mean(axis=0)))
        for found, row_error in ((covered, error), (by_seeds_alone, None)):
            both = interval(scores.mean(axis=1).tolist(), row_error)
            found.append(both.low < 0 < both.high)
    assert 0.92 < np.mean(covered) < 0.98
    assert np.mean(by_seeds_alone) < 0.7


def test_the_rmses_standard_error_is_the_bootstraps():
    predicted, labels = torch.randn(400, 1), torch.zeros(400)
    found = behind(float(predicted.square().mean().sqrt()), [Answers.of(predicted, labels)])
    resampled = stats.bootstrap([predicted[:, 0].numpy()], lambda e, axis: np.sqrt((e**2).mean(axis)), n_resamples=2000)
    assert standard_error(found) == pytest.approx(resampled.standard_error, rel=0.1)
    assert behind(123.0, [Answers.of(predicted, labels)]) is None


def test_the_row_scores_of_any_module_are_found():
    result, share = run(arms=["erm"], seeds=1), accuracy(fit(Net()), *rows(200))
    assert result.row_errors["clean"]["erm"] == pytest.approx((float(share) * (1 - float(share)) / 199) ** 0.5)


def test_a_rival_that_was_named_and_does_not_apply_is_refused():
    with pytest.raises(PMHError, match="'boosting' is not known for this data"):
        run(arms=["erm", "boosting"])


def test_two_tables_with_uneven_classes_get_the_scores_of_the_exported_model(capsys):
    random = np.random.default_rng(0)
    for name, offset in (("source", 0), ("field", 5)):
        y = (random.random(300) < 0.25).astype(int)
        table = pd.DataFrame(random.normal(size=(300, 3)) + y[:, None] + offset, columns=list("abc")).assign(label=y)
        table.to_csv(f"{name}.csv", index=False)
    chosen = ["--arms", "erm", "constant", "adapted", "--trainer.max_steps", "5", "--trainer.val_check_interval", "5"]
    main(["study", "source.csv", "field.csv", "--out", "out", "--seeds", "1", *chosen])
    main(["export", "out", "--out", "model", "--arm", "adapted"])

    from pmh_lightning.domains.tables.data import TableData

    data = TableData("source.csv", "field.csv")
    data.setup("fit")
    x, y = data.shifted(data.test_set)["deployment"].tensors
    tested = torch.cdist(x, data.predict_dataloader().dataset.tensors[0]).argmin(dim=1)
    answers, result = load_model("model").predict(table.iloc[tested]), StudyResult.load("out")
    found, predicted = next(r.metrics for r in result.runs if r.arm == "adapted"), answers["prediction"].astype(int)
    assert found["shifted"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, answers.iloc[:, -1]), abs=1e-3)
    assert result.values("balanced_accuracy")["constant"] == {0: 0.5}
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert text.index(f"Use {result.recommendation.arm}") < text.index("s effect on")
        assert all(words in " ".join(text.split()) for words in ("AUC", "the choice of test samples"))

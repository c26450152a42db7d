"""What a default study recommends and exports. The oracle is the Bayes rule of the generated data, on new rows."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from pmh_lightning import load_model
from pmh_lightning.arms.samples import Samples
from pmh_lightning.cli import main
from pmh_lightning.domains.tables import adapted, distillation
from pmh_lightning.study import StudyResult

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")
#: Each class's mean lies this far along an axis of its own.
APART = 2.6


def drawn(rows, shares, seed):
    random = np.random.default_rng(seed)
    y = random.choice(len(shares), rows, p=shares)
    return (random.normal(size=(rows, 8)) + APART * np.eye(8)[y]).astype(np.float32), y


def best_possible(x, y, shares):
    return np.mean((APART * x[:, : len(shares)] + np.log(np.add(shares, 1e-9))).argmax(axis=1) == y)


SHIFTS = {
    "none": lambda x: x,
    "instrument": lambda x: x * np.linspace(0.5, 2, 8, dtype=np.float32) + 3,
    "towards a class": lambda x: x + 0.45 * APART * (np.eye(8, dtype=np.float32)[0] - np.eye(8, dtype=np.float32)[1]),
}


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.95, 0.05), (0.5, 0.5, 0, 0), (0.7, 0.2, 0.05, 0.05)], ids=str)
def test_the_model_is_right_for_other_shares_for_a_shift_and_for_both(shares, shift):
    source = drawn(500, [1 / len(shares)] * len(shares), 0)
    there, (x, y) = torch.tensor(SHIFTS[shift](drawn(400, shares, 1)[0])), drawn(4000, shares, 2)
    fit = adapted.adapted(
        Samples(tuple(map(torch.tensor, source)), (there[:0], torch.zeros(0).long()), there, len(shares))
    )
    found = fit.model(torch.tensor(SHIFTS[shift](x))).argmax(dim=1).numpy()
    assert np.mean(found == y) > best_possible(x, y, shares) - 0.035
    np.testing.assert_allclose(fit.shares, shares, atol=0.08)


@pytest.mark.parametrize("source_rows", [120, 280])
def test_the_luck_of_a_small_source_is_not_taken_for_a_shift(source_rows):
    x, y = drawn(2000, (0.95, 0.05), 0)
    for seed in range(1, 13):
        source, there = drawn(source_rows, (0.5, 0.5), seed), torch.tensor(drawn(400, (0.95, 0.05), 100 + seed)[0])
        fit = adapted.adapted(Samples(tuple(map(torch.tensor, source)), (there[:0], torch.zeros(0).long()), there, 2))
        assert "corrects no input" in fit.finding
        assert (
            np.mean(fit.model(torch.tensor(x)).argmax(dim=1).numpy() == y) > best_possible(x, y, (0.95, 0.05)) - 0.035
        )


@pytest.mark.parametrize("side", [0, 1], ids=["source", "deployment"])
def test_one_wild_value_is_not_taken_for_a_shift(side):
    sides = drawn(500, (0.5, 0.5), 0), drawn(400, (0.5, 0.5), 1)
    sides[side][0][0, 5] = 25
    source, there = tuple(map(torch.tensor, sides[0])), torch.tensor(sides[1][0])
    assert "corrects no input" in adapted.adapted(Samples(source, (there[:0], source[1][:0]), there, 2)).finding


def test_a_noisier_instrument_is_not_taken_for_a_change_of_shares():
    source, (x, y) = drawn(500, (0.5, 0.5), 0), drawn(2000, (0.5, 0.5), 1)
    there = torch.tensor(x + 2 * np.random.default_rng(2).normal(size=x.shape).astype(np.float32) + 3)
    fit = adapted.adapted(Samples(tuple(map(torch.tensor, source)), (there[:0], torch.zeros(0).long()), there[:500], 2))
    assert np.mean(fit.model(there).argmax(dim=1).numpy() == y) > best_possible(there.numpy(), y, (0.5, 0.5)) - 0.035


def frame(x, y=None):
    table = pd.DataFrame(x).add_prefix("x")
    return table if y is None else table.assign(label=y)


def study(source, deployment, *arms, out="study"):
    source.to_csv("a.csv", index=False)
    deployment.to_csv("b.csv", index=False)
    short = ["--seeds", "1", "--trainer.max_steps", "10", "--trainer.val_check_interval", "10"]
    main(["study", "a.csv", "b.csv", "--out", out, *short, "--arms", *arms])
    return StudyResult.load(out)


def exported(*arm):
    main(["export", "study", "--out", f"model{len(arm)}", *arm])
    return load_model(f"model{len(arm)}")


def test_ten_rows_without_a_shift_get_the_linear_models_answers():
    study(frame(*drawn(300, (0.5, 0.5), 0)), frame(drawn(10, (0.5, 0.5), 1)[0]), "linear", "boosting", "adapted")
    new = frame(drawn(500, (0.5, 0.5), 2)[0])
    pd.testing.assert_frame_equal(exported().predict(new), exported("--arm", "linear").predict(new))


def test_a_quantity_that_is_truly_higher_is_predicted_higher(capsys):
    def rows(count, rise, seed):
        x = np.random.default_rng(seed).normal(size=(count, 3)) + rise
        return x, x @ [3, 2, 1] + np.random.default_rng(seed + 1).normal(size=count)

    study(frame(*rows(200, 0, 0)), frame(rows(200, 1, 2)[0]), "matched", "own_scale", "matched_linear", "linear")
    assert "Only labels or pairs can tell" in " ".join(capsys.readouterr().out.split())
    x, y = rows(1000, 1, 4)
    assert np.sqrt(np.mean((exported().predict(frame(x)).prediction - y) ** 2)) < 1.1


def test_where_nothing_has_shifted_the_sources_validation_rows_may_choose_the_trees():
    x, there = np.random.default_rng(0).normal(size=(2, 600, 2))
    result = study(frame(x, (x[:, 0] * x[:, 1] > 0).astype(int)), frame(there), "linear", "boosting", "adapted")
    assert result.recommendation.arm == "boosting"


def test_two_tables_of_one_column_that_differ_only_by_chance_get_a_study():
    x = np.random.default_rng(0).normal(size=(300, 1))
    result = study(frame(x, (x[:, 0] > 0).astype(int)), frame(0.98 * x[::-1] + 0.01), "matched", "adapted")
    assert result.values("clean")["adapted"][0] > 0.95


def test_the_scores_and_the_first_screen_are_those_of_the_export_and_it_holds_no_row_and_no_path():
    (x, y), (there, _) = drawn(400, (0.5, 0.5), 0), drawn(300, (0.8, 0.2), 1)
    there, names = SHIFTS["instrument"](there), np.array(["ill", "well"])
    cities = np.where(np.arange(400) == 7, "Smallville", np.where(np.arange(400) % 2, "Oslo", "Rome"))
    deployment = frame(there).assign(city=cities[100:])
    result = study(frame(x, names[y]).assign(city=cities), deployment, "erm", "matched", "linear", "adapted")
    model, (new, labels) = exported(), drawn(2000, (0.5, 0.5), 2)
    on_source = np.mean(model.predict(frame(new).assign(city="Oslo")).prediction == names[labels])
    assert result.values("clean")["adapted"][0] == pytest.approx(on_source, abs=0.12)

    page = Path("study/report.html").read_text(encoding="utf-8")
    first, answers = page[page.index("<h1>") : page.index("<h2>")], model.predict(deployment).prediction
    assert not re.search(r"\berm\b|simulated", first)
    assert all(words in first for words in ("Use adapted", "Expected gain", "How sure", "estimated in the deployment"))
    source, estimated, predicted = map(int, re.findall(r"(\d+)%</td>", first)[:3])
    assert (source, predicted) == (round(100 * np.mean(y == 0)), round(100 * np.mean(answers == "ill")))
    assert estimated == pytest.approx(80, abs=8)
    assert set(re.findall(r'class="chosen"><td>(\w+)', page)) == {"adapted"}
    assert "seed by seed" not in page

    exported("--arm", "matched")
    for path in Path().glob("model*/*"):
        assert str(Path.cwd()).encode() not in path.read_bytes()
        assert b"smallville" not in path.read_bytes().lower()


def test_the_exported_centres_are_no_nearer_to_the_rows_than_to_other_samples(monkeypatch):
    def fitted(seed):
        there = torch.tensor(drawn(200, (0.5, 0.5), seed + 1)[0] + 2)
        source = tuple(map(torch.tensor, drawn(200, (0.5, 0.5), seed)))
        return adapted.adapted(Samples(source, (there[:0], source[1][:0]), there, 2)).model, there

    def centres(model):
        return next(stage.centres for stage in model.modules() if hasattr(stage, "centres"))

    model, there = fitted(0)
    monkeypatch.setattr(adapted, "without_rows", lambda exact: exact)
    exact = fitted(0)[0]
    rows = centres(exact)
    to_exported = torch.cdist(rows, centres(model)).amin(dim=1)
    to_other_rows = torch.cdist(rows, rows).fill_diagonal_(9).amin(dim=1)
    assert to_exported.min() > to_other_rows.min() / 2
    assert to_exported.median() > 0.9 * to_other_rows.median()
    assert distillation.holds_rows(exact)
    assert not distillation.holds_rows(model)
    torch.testing.assert_close(model(there).exp(), exact(there).exp(), atol=0.05, rtol=0)


def test_following_the_advice_to_label_gives_measured_scores_in_a_new_folder_and_is_refused_in_the_old(capsys):
    source, (x, y) = frame(*drawn(300, (0.5, 0.5), 0)), drawn(400, (0.95, 0.05), 1)
    advice = study(source, frame(x), "linear", "adapted").recommendation.next_step
    labelled = frame(x, np.where(np.arange(400) < int(re.search(r"\d+", advice)[0]), y, np.nan))
    with pytest.raises(SystemExit):
        study(source, labelled, "linear", "adapted")
    assert "holds a different study" in capsys.readouterr().err
    assert study(source, labelled, "linear", "adapted", out="new").recommendation.basis == "validation"
    source.loc[299, "x7"] += 0.001
    with pytest.raises(SystemExit):
        study(source, labelled, "linear", "adapted", out="new")
    assert "the data has changed" in capsys.readouterr().err


def test_an_empty_row_keeps_its_place_in_every_format():
    study(frame(*drawn(100, (0.5, 0.5), 0)), frame(drawn(20, (0.5, 0.5), 1)[0]), "linear")
    model, rows = exported(), frame(drawn(6, (0.5, 0.5), 2)[0]).astype(float).round(3)
    rows.iloc[[0, 3]] = np.nan
    rows.to_csv("new.csv", index=False)
    rows.to_excel("new.xlsx", index=False)
    Path("blank.csv").write_text(Path("new.csv").read_text().replace(",,,,,,,", ""))
    for name in ("new.csv", "new.xlsx", "blank.csv"):
        pd.testing.assert_frame_equal(model.predict(name), model.predict(rows))

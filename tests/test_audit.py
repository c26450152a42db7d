import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from pmh_lightning.audit.claims import published
from pmh_lightning.audit.marks import audit
from pmh_lightning.cli import main
from pmh_lightning.cli.configs import authors_configs, built_in_configs
from pmh_lightning.study import Run, StudyResult
from tests.tasks.test_office import write

AS_PUBLISHED = {"erm": (0.40, 1.1), "vat": (0.65, 1.0), "matched": (0.80, 0.9)}


def study_of_cifar(values=AS_PUBLISHED, seeds=3, changed=(), train_rows=45_000, task="cifar10", name="authors"):
    runs = [
        Run(
            arm,
            seed,
            {"clean": 0.85, "shifted/noise_0.1": noisy + seed / 1000, "layout_tdi": tdi * (1 + seed / 100)},
            1.0,
        )
        for arm, (noisy, tdi) in values.items()
        for seed in range(seeds)
    ]
    recipe = task and {"task": task, "changed": list(changed), "name": name}
    return StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], runs=runs, train_rows=train_rows, recipe=recipe)


def findings(*studies):
    return [f for f in audit(published(), dict(enumerate(studies))) if f.task == "cifar10"]


def marks(*studies):
    """Of PMH's noisy accuracy, the clean accuracy, and the ordering of noisy accuracies."""
    return [findings(*studies)[index].mark for index in (0, 2, 3)]


def test_a_full_run_is_marked_claim_by_claim():
    assert marks(study_of_cifar()) == ["reproduced", "not reproduced", "reproduced"]
    assert findings(study_of_cifar())[2].note == "it is 0.084 lower"


def test_an_ordering_needs_every_step():
    for noisy, note in ((0.3, "erm is above vat"), (0.4, "the seeds do not tell vat from erm")):
        ordering = findings(study_of_cifar(AS_PUBLISHED | {"vat": (noisy, 1.0)}))[3]
        assert (ordering.mark, ordering.note) == ("not reproduced", note)
    assert marks(study_of_cifar({"erm": (0.4, 1.1), "matched": (0.8, 0.9)}))[-1] == "not run"


@pytest.mark.parametrize(
    ("reduction", "note", "of_figures", "of_ordering"),
    [
        ({"changed": ["trainer.max_epochs"]}, "changed trainer.max_epochs", "not settled", "holds (reduced)"),
        ({"train_rows": 27_000}, "27,000 of 45,000 training samples", "not settled", "holds (reduced)"),
        ({"seeds": 2}, "2 of 3 seeds", "not settled", "not settled"),
        ({"task": None}, "no study of this task", "not run", "not run"),
        ({"name": None}, "our default recipe", "not settled", "not settled"),
    ],
)
def test_only_a_full_run_of_the_authors_recipe_is_marked_reproduced(reduction, note, of_figures, of_ordering):
    assert marks(study_of_cifar(**reduction)) == [of_figures, of_figures, of_ordering]
    assert note in findings(study_of_cifar(**reduction))[0].note
    assert marks(study_of_cifar(**reduction), study_of_cifar()) == marks(study_of_cifar())


def test_a_reduced_run_fails_an_ordering_only_if_a_step_is_clearly_reversed():
    for noisy, mark in ((0.3, "fails (reduced)"), (0.4, "not settled")):
        assert marks(study_of_cifar(AS_PUBLISHED | {"vat": (noisy, 1.0)}, train_rows=100))[-1] == mark


@pytest.mark.parametrize(
    ("task", "reason"), [("cifar10", "no layout TDI"), ("cifar10_vit", "crops"), ("market1501", "jitter")]
)
@pytest.mark.parametrize("tdi", [1.0, 1.3])
def test_a_claim_that_our_task_cannot_settle_is_not_judged_whichever_way_it_falls(task, reason, tdi):
    study = study_of_cifar(AS_PUBLISHED | {"vat": (0.65, tdi)}, task=task)
    last = [finding for finding in audit(published(), {"": study}) if finding.task == task][-1]
    assert last.mark == "not comparable"
    assert reason in last.note


def test_a_task_with_folds_needs_them_all():
    full, one_fold = (study_of_cifar(seeds=10, task="proteins") for _ in range(2))
    full.settings["folds"] = 10
    found = [[f for f in audit(published(), {"": s}) if f.task == "proteins"][-1] for s in (full, one_fold)]
    assert [f.mark for f in found] == ["reproduced", "holds (reduced)"]
    assert "1 of 10 folds" in found[1].note


def test_another_baseline_bears_only_on_the_claims_that_name_it():
    assert marks(study_of_cifar(changed=["study.baselines.vat"]))[::2] == ["reproduced", "holds (reduced)"]


def test_every_claim_is_of_a_built_in_task_and_has_its_source_and_its_arms():
    claims = published()
    for name, task in claims.tasks.items():
        assert task.has_recipe == (name in authors_configs())
        config = Path(built_in_configs()[name]).read_text()
        for claim in task.claims:
            assert set(claim.published or [claim.source]) <= claims.sources.keys()
            assert all(
                arm in ("erm", "augment", "matched", *task.baselines) or f"{arm}:" in config for arm in claim.arms
            )


def test_the_command_writes_a_page_and_leaves_out_what_is_no_study(capsys):
    for folder in ("runs/full", "runs/damaged"):
        Path(folder).mkdir(parents=True)
    study_of_cifar().save("runs/full")
    Path("runs/damaged/study.json").write_text("{")
    main(["audit", "runs"])
    assert "Left out: runs/damaged" in capsys.readouterr().out
    assert "2 reproduced, 1 not reproduced, 2 not comparable" in Path("runs/audit.html").read_text()
    assert json.loads(Path("runs/audit.json").read_text())["findings"][0]["study"] == "full"


def test_only_what_changes_the_result_counts_as_a_departure_from_the_recipe():
    options = [
        "--trainer.max_epochs",
        "1",
        "--model.width",
        "8",
        "--trainer.log_every_n_steps",
        "3",
        "--pmh.fraction",
        "0.25",  # the default
    ]
    main(["study", "digits", "--out", "out", "--seeds", "1", "--arms", "erm", *options])
    result = StudyResult.load("out")
    assert (result.recipe, result.train_rows) == (
        {"task": "digits", "changed": ["model.width", "trainer.max_epochs"]},
        1077,
    )


def test_reproduce_runs_the_authors_recipe_beside_ours_and_each_is_known_as_unchanged(monkeypatch):
    found = {}

    def note(out, _origin, arms, folds, **_):
        found[Path(out).name] = _origin.recipe, arms, folds

    monkeypatch.setattr("pmh_lightning.cli.study.study", note)
    monkeypatch.setattr("subprocess.run", lambda command, check: main(command[3:]) or SimpleNamespace(returncode=0))
    Path("data/proteins/raw").mkdir(parents=True)
    main(["reproduce", "--out", "out"])
    theirs = {"task": "proteins", "changed": [], "name": "authors"}
    assert found.pop("proteins_authors") == (theirs, ["erm", "augment", "matched", "vat"], 10)
    assert found["proteins"][1:] == (["erm", "augment", "matched"], 10)
    assert "name" not in found["proteins"][0]


@pytest.mark.parametrize("task", ["qm9", "qm9_positions"])
def test_configs_that_share_their_classes_are_each_known_as_their_own_task(task, monkeypatch):
    origins = []
    monkeypatch.setattr("pmh_lightning.cli.study.study", lambda _origin, **_: origins.append(_origin))
    main(["study", task, "--out", "out"])
    assert origins[0].recipe["task"] == task


def test_reproduce_runs_the_tasks_whose_data_is_present_and_then_the_audit(capfd):
    write("data/Office/amazon_SURF_L10.mat", 100, 0), write("data/Office/webcam_SURF_L10.mat", 100, 1)
    Path("data/cifar10").mkdir()
    main(["reproduce", "--out", "out", "--seeds", "1", "--trainer.max_epochs", "1", "--model.width", "4"])
    assert StudyResult.load("out/office").arms == ["erm", "augment", "matched", "coral"]
    assert "cifar10: skipped" in capfd.readouterr().out
    (ours,) = (finding for finding in json.loads(Path("out/audit.json").read_text())["findings"] if finding["ours"])
    assert (ours["task"], ours["mark"]) == ("office", "not comparable")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "nowhere"], "holds no study.json"),
        (["fit", "digits", "--recipe", "authors"], "the authors have no recipe for 'digits'"),
        (["report", "."], "holds neither"),
        (["reproduce", "--out", "out"], "holds none of the folders"),
        (["reproduce", "--out", "out", "--tasks", "cifar"], "Did you mean 'cifar10'"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_claim_that_our_task_cannot_settle_shows_the_figure_of_the_authors_recipe():
    not_comparable = findings(study_of_cifar(name=None), study_of_cifar())[1]
    assert (not_comparable.mark, not_comparable.study) == ("not comparable", 1)

"""The studies, exports and checkpoints of tables that earlier releases wrote. The oracle is what they wrote beside."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pmh_lightning import load_model
from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.stored import programs

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")

FIRST, SECOND = (Path(__file__).with_name(commit) for commit in ("1c2436e", "2779856"))
STUDIES = sorted(path.parent for version in (FIRST, SECOND) for path in version.rglob("study.json"))


@pytest.fixture(autouse=True)
def _figures_are_made_but_not_drawn(monkeypatch):
    monkeypatch.setattr("pmh_lightning.report.page._embedded", lambda figure: "")


def copy_of(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("folder", STUDIES, ids=lambda path: "-".join(path.relative_to(FIRST.parent).parts))
def test_a_study_opens_whole_and_reports(folder):
    stored, found = json.loads((folder / "study.json").read_bytes()), StudyResult.load(folder)
    assert all(asdict(run).items() >= then.items() for run, then in zip(found.runs, stored["runs"], strict=True))
    assert found.verdicts["score"].label == stored["verdicts"]["score"]["label"]
    if stored.get("recommendation"):
        assert found.recommendation.arm == stored["recommendation"]["arm"]
    main(["report", shutil.copytree(folder, "study")])
    page = Path("study/report.html").read_text(encoding="utf-8")
    assert all(f"{arm}: " in page for arm in found.arms)


@pytest.mark.parametrize("version", [FIRST, SECOND], ids=lambda path: path.name)
def test_no_run_can_be_added_and_the_way_out_is_named(version):
    before = (version / "python_study/study.json").read_bytes()
    with pytest.raises(PMHError, match=r"an earlier version made the study.*Choose another folder.*pmh export"):
        programs.python_study(shutil.copytree(version / "python_study", "study"), 2)
    assert Path("study/study.json").read_bytes() == before


@pytest.mark.parametrize("version", [FIRST, SECOND], ids=lambda path: path.name)
def test_the_export_of_a_study_trains_its_run_again(version):
    main(["export", str(version / "command_study"), "--out", "model", "--arm", "matched"])
    main(["fit", "model/config.yaml", "--trainer.default_root_dir", "again"])
    found = weights_in(next(Path("again").rglob("*.ckpt")))
    torch.testing.assert_close(found, weights_in(version / "command_study/runs/matched-0/last.ckpt"), atol=2e-5, rtol=0)


def test_a_config_that_names_the_old_rank_rule_scores_as_its_study_did(capsys):
    folder = SECOND / "export_of_an_earlier_study"
    assert "with_ranks_at_gaps" in (folder / "config.yaml").read_text()
    main(["test", "--config", str(folder / "config.yaml"), "--ckpt_path", str(folder / "weights.ckpt")])
    assert f"{StudyResult.load(FIRST / 'command_study').values('clean')['matched'][0]:.6g}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["recommended", "projection"])
def test_an_export_of_tables_predicts_what_it_did(name):
    main(["predict", str(SECOND / f"{name}_export"), str(SECOND / "deployment.csv")])
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), pd.read_csv(SECOND / f"{name}_predictions.csv"))


def test_an_export_of_images_predicts_what_it_did():
    pytest.importorskip("timm")
    programs.write_images()
    main(["predict", str(SECOND / "image_export"), "field"])
    expected = pd.read_csv(SECOND / "image_predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected, atol=1e-5)


def test_a_graph_agrees_with_the_export_beside_it():
    session = pytest.importorskip("onnxruntime").InferenceSession(SECOND / "recommended_export/model.onnx")
    rows = pd.read_csv(SECOND / "deployment.csv")
    (found,) = session.run(
        None, {"numbers": rows[list("abc")].to_numpy(), "categories": rows[["site"]].to_numpy(object)}
    )
    np.testing.assert_allclose(found, load_model(SECOND / "recommended_export").predict(rows).iloc[:, 2:], atol=1e-4)


def test_a_study_of_tables_is_exported_without_the_rows_that_its_model_holds():
    main(["export", str(SECOND / "table_study"), "--out", "model"])
    centres = load_file(SECOND / "table_study/runs/adapted-0/model.safetensors")["8"]
    exported = [x for x in load_file("model/model.safetensors").values() if x.shape[1:] == centres.shape[1:]]
    assert torch.cdist(centres, torch.cat(exported)).amin(dim=1).median() > 0.1
    found, then = load_model("model").predict(SECOND / "deployment.csv"), SECOND / "recommended_predictions.csv"
    np.testing.assert_allclose(found.iloc[:, 2:], pd.read_csv(then).iloc[:, 2:], atol=0.02)


@pytest.mark.parametrize("arm", ["erm", "projection"])
def test_a_network_of_tables_is_exported_and_is_tested_on_the_rows_that_its_study_was(arm, capsys):
    copy_of(SECOND)
    main(["export", "table_study", "--out", "model", "--arm", arm])
    then = load_file(f"table_study/runs/{arm}-0/predictions.safetensors")["classes"]
    assert load_model("model").predict("deployment.csv").prediction.tolist() == [["no", "yes"][k] for k in then]
    main(["test", "model/config.yaml", "--ckpt_path", "model/weights.ckpt"])
    result, printed = StudyResult.load("table_study"), capsys.readouterr().out
    assert all(f" {result.values(metric)[arm][0]:.6g} " in printed for metric in ("clean", "shifted"))


def test_a_checkpoint_of_tables_predicts_without_its_source_and_resumes():
    copy_of(SECOND)
    main(
        [
            "fit",
            *programs.TABLES,
            "--ckpt_path",
            "tables.ckpt",
            "--trainer.max_steps",
            "40",
            "--trainer.default_root_dir",
            "on",
        ]
    )
    assert torch.load(next(Path("on").rglob("*.ckpt")), weights_only=True)["global_step"] == 40
    Path("source.csv").unlink()
    main(["predict", *programs.TABLES, "--ckpt_path", "tables.ckpt"])
    expected = json.loads(Path("tables_predictions.json").read_bytes())
    assert torch.cat(torch.load("predictions.pt", weights_only=True)).tolist() == expected


def test_the_record_of_written_files_still_tells_ours_from_a_users():
    shutil.copytree(SECOND / "table_study", "study")
    Path("study/tables/runs.md").write_text("mine")
    main(["report", "study", "--tables", "markdown"])
    assert Path("study/tables/agreement.md").read_bytes() != (SECOND / "table_study/tables/agreement.md").read_bytes()
    assert [path.name for path in Path("study/tables").glob("*.old*")] == ["runs.old1.md"]


def test_the_first_release_s_tables_are_read_as_it_read_them():
    """They have ids and copies, which today's safeguards would treat otherwise."""
    copy_of(FIRST / "tables")
    expected = json.loads(Path("predictions.json").read_bytes())
    main(["predict", "export/config.yaml", "--ckpt_path", "export/weights.ckpt"])
    assert torch.cat(torch.load("predictions.pt", weights_only=True)).tolist() == expected
    main(["export", "study", "--out", "model", "--arm", "projection"])
    for folder in ("export", "model"):
        main(["predict", folder, "deployment.csv", "--out", f"{folder}.csv"])
        assert pd.read_csv(f"{folder}.csv").prediction.tolist() == [["no", "yes"][number] for number in expected]

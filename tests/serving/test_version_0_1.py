"""What version 0.1 wrote for two tables that today's safeguards would read otherwise: they have ids and copies.

``predictions.json`` holds what its ``pmh predict`` gave for its export.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import pmh_lightning
from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")


@pytest.fixture
def as_it_predicted():
    shutil.copytree(Path(__file__).with_name("version_0_1"), ".", dirs_exist_ok=True)
    return json.loads(Path("predictions.json").read_bytes())


def test_its_export_predicts_by_its_old_command(as_it_predicted):
    main(["predict", "export/config.yaml", "--ckpt_path", "export/weights.ckpt"])
    assert torch.cat(torch.load("predictions.pt", weights_only=True)).tolist() == as_it_predicted
    with pytest.raises(PMHError, match=r"Run it with `pmh predict export.config\.yaml --ckpt_path"):
        pmh_lightning.load_model("export")


def test_its_study_exports_a_model_that_stands_alone_unless_the_data_has_changed(as_it_predicted, capsys):
    main(["export", "study", "--out", "model", "--arm", "projection"])
    found = pmh_lightning.load_model("model").predict("deployment.csv").prediction
    assert found.tolist() == [["no", "yes"][number] for number in as_it_predicted]

    pd.read_csv("source.csv").iloc[:, ::-1].to_csv("source.csv", index=False)
    main(["export", "study", "--out", "changed", "--arm", "projection"])
    assert "no longer gives the run's predictions" in capsys.readouterr().out
    assert {path.name for path in Path("changed").iterdir()} == {"config.yaml", "weights.ckpt"}


def test_its_study_resumes_as_it_began(as_it_predicted):
    stored = json.loads(Path("study/study.json").read_bytes())
    lost = stored["runs"].pop()
    Path("study/study.json").write_text(json.dumps(stored))
    Path("study/runs/projection-0/run.json").write_text("{")
    main(["study", "source.csv", "deployment.csv", "--out", "study", "--seeds", "1", "--arms", "erm", "projection"])
    again = StudyResult.load("study").runs[-1]
    for name in ("clean", "shifted", "val/shifted", "tdi"):
        assert again.metrics[name] == pytest.approx(lost["metrics"][name], rel=1e-3)

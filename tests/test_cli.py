import json
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import SumMetric

from pmh_lightning.cli import main
from pmh_lightning.nuisance import Subspace
from pmh_lightning.study import StudyResult
from tests.support import Net, loader

OWN_CONFIG = """\
model:
  class_path: pmh_tasks.digits.model.DigitsMLP
  init_args: {learning_rate: 1e-3}
data: pmh_tasks.digits.data.DigitsData
pmh:
  nuisance:
    class_path: pmh_lightning.nuisance.Subspace.load
    init_args: {path: light.safetensors}
  weight: 2
  warmup: 3
  layers: [backbone.2, backbone.4]
trainer: {max_epochs: 1, accelerator: cpu}
"""


def test_fit_then_validate_test_and_predict_from_its_checkpoint(capsys):
    main(["fit", "digits", "--trainer.max_epochs", "5", "--pmh.weight", "2", "--model.width", "32"])
    run = Path("lightning_logs/version_0")
    events = EventAccumulator(str(run)).Reload()
    assert events.Scalars("pmh/weight")[-1].value == 2
    assert 0 < events.Scalars("val/drift")[-1].value < 0.5
    (checkpoint,) = run.glob("checkpoints/*.ckpt")
    for command, config in (("validate", "digits"), ("test", str(run / "config.yaml")), ("predict", "digits")):
        main([command, config, "--ckpt_path", str(checkpoint)])
    printed = capsys.readouterr().out
    assert [float(value) > 0.7 for value in re.findall(r"(?:val|test)/accuracy\s+│\s+([\d.]+)", printed)] == [
        True,
        True,
    ]
    assert "test/layout_tdi" in printed
    labels = torch.load("lightning_logs/version_3/predictions.pt", weights_only=True)
    assert torch.cat(labels).shape == (450,)


def test_a_fit_that_ends_before_its_first_validation_still_leaves_its_weights():
    main(["fit", "digits", "--trainer.max_steps", "2"])
    (path,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    assert torch.load(path, weights_only=True)["global_step"] == 2


def test_a_studys_checkpoint_is_tested_with_the_settings_that_it_was_trained_with():
    main(["study", "digits", "--out=out", "--seeds=1", "--arms=erm", "--model.width=8", "--trainer.max_epochs=1"])
    main(["test", "digits", "--ckpt_path", "out/runs/erm-0/last.ckpt"])
    tested = EventAccumulator("lightning_logs/version_0").Reload().Scalars("test/accuracy")[-1].value
    assert tested == pytest.approx(StudyResult.load("out").runs[0].metrics["clean"])


def test_a_config_of_ones_own_with_a_saved_estimate_runs_as_a_study():
    Subspace(torch.ones(1, 64), 0.2).save("light.safetensors")
    Path("my config.yaml").write_bytes(OWN_CONFIG.replace("\n", "\r\n").encode())
    main(["study", "my config.yaml", "--out", "out", "--seeds", "1", "--arms", "ERM,matched"])
    result = StudyResult.load("out")
    assert result.arms == ["erm", "matched"]
    assert (result.settings["pmh"]["weight"], result.settings["pmh"]["warmup"]) == (2, 3)
    assert result.settings["module"]["learning_rate"] == 0.001


ISOTROPIC = "--pmh.nuisance pmh_lightning.nuisance.Isotropic --pmh.nuisance.sigma"


@pytest.mark.parametrize("command", ["fit", "study"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digit", "Did you mean 'digits'. Valid choices: .*'digits'"),
        ("digits --pmh.layers backbon", "Did you mean 'backbone'. Valid choices: 'backbone', 'head'"),
        (f"digits {ISOTROPIC} -0.1", "`sigma`: got -0.1, but it must be a finite number of 0 or more"),
        (
            "digits --pmh.nuisance pmh_lightning.nuisance.Subspace.load --pmh.nuisance.path small",
            r"\(1, 1, 8, 8\) or \(1, 64\)",
        ),
        ("digits --pmh.scheme pair", "mixed.*paired"),
        ("digits --pmh.wieght 1", "wieght"),
        ("digits --trainer.accelerator abacus", "abacus"),
        ("digits --data.batch_size 0", "`batch_size`: got 0"),
        ("digits --trainer.limit_train_batches 0.001", "limit_train_batches"),
        ("cifar10 --data.root nowhere --model.width 4", "nowhere does not exist.*cifar-10-batches-bin"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(command, arguments, message, capsys):
    if "cifar10" in arguments:
        pytest.importorskip("torchvision")
    Subspace(torch.ones(1, 5), 1).save("small")
    with pytest.raises(SystemExit) as stopped:
        main([command, *arguments.split(), *(["--out", "out"] if command == "study" else [])])
    assert stopped.value.code == 2
    error = capsys.readouterr().err.rpartition("pmh: error: ")[2]
    assert re.search(message, error, re.DOTALL)
    assert len(error.splitlines()) == 1


@pytest.mark.parametrize("path", ["text", "weights", "."])
def test_a_file_that_is_no_checkpoint_is_named(path, capsys):
    Path("text").write_text("junk")
    torch.save({"weight": torch.ones(1)}, "weights")
    with pytest.raises(SystemExit):
        main(["test", "digits", "--ckpt_path", path])
    assert "is not a Lightning checkpoint" in capsys.readouterr().err


def test_a_heading_with_nothing_under_it_stands_for_the_defaults(capsys):
    Subspace(torch.ones(1, 64), 0.2).save("light.safetensors")
    Path("config.yaml").write_text(OWN_CONFIG.partition("trainer:")[0] + "trainer:\nstudy:\n")
    main(["preflight", "config.yaml"])
    assert "signal overlap" in capsys.readouterr().out
    main(["validate", "config.yaml"])
    assert "val/accuracy" in capsys.readouterr().out


def test_an_option_that_a_checkpoint_overrides_is_named(capsys):
    options = ["fit", "digits", "--trainer.max_steps", "2", "--trainer.enable_progress_bar", "false"]
    main(options)
    checkpoint = str(next(Path().rglob("*.ckpt")))
    main([*options, "--ckpt_path", checkpoint])
    assert "as in the checkpoint" not in capsys.readouterr().err
    main([*options, "--ckpt_path", checkpoint, "--model.learning_rate", "0.5"])
    assert re.findall(r"`(\S+)` is \S+ as in the checkpoint, and not (\S+)\.", capsys.readouterr().err) == [
        ("model.learning_rate", "0.5")
    ]


@pytest.mark.parametrize("where", ["", "--trainer.devices=2 --trainer.strategy=ddp_fork --trainer.accelerator=cpu"])
def test_fit_on_two_tables_logs_the_deployments_score(where):
    for name, spread in (("a.csv", 1), ("b.csv", 2)):
        lines = [f"{x * spread:.4f},{z:.4f},{int(x > 0)}" for x, z in torch.randn(200, 2).tolist()]
        Path(name).write_text("\n".join(["x,z,label", *lines]))
    main(["fit", "a.csv", "b.csv", "--trainer.max_steps", "40", "--trainer.enable_progress_bar=false", *where.split()])
    logs = max(Path("lightning_logs").iterdir())  # forked processes open a new folder each time that they start
    assert EventAccumulator(str(logs)).Reload().Scalars("val/accuracy/deployment")[-1].value > 0.8
    if where:
        options = ["--arms", "matched", "--seeds", "1", "--trainer.max_steps", "4", "--trainer.val_check_interval", "4"]
        main(["study", "a.csv", "b.csv", "--out", "out", *options, *where.split()])
        assert Path("out/runs/matched-0/last.ckpt").exists()


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (
            "study",
            ["--backbone", "--label", "--pairs", "--recipe", "--data.size", "--data.group", "--study.tune.trials"],
        ),
        ("fit digits", ["--model.width", "--data.batch_size", "--pmh.weight", "--trainer.max_epochs"]),
        ("predict", ["--out", "--overwrite", "--decimal"]),
    ],
)
def test_the_help_lists_the_options_of_every_section(command, options, capsys):
    pytest.importorskip("timm")
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert set(options) <= set(re.findall(r"(?m)^  (--[\w.]+)", capsys.readouterr().out))


def test_an_export_of_a_config_and_weights_predicts_by_the_same_command():
    main(["study", "digits", "--out=out", "--seeds=1", "--arms=erm", "--model.width=8", "--trainer.max_epochs=1"])
    main(["export", "out", "--out", "model"])
    main(["predict", "model"])
    main(["predict", "digits", "--ckpt_path", "out/runs/erm-0/last.ckpt"])
    expected = torch.cat(torch.load(next(Path().rglob("predictions.pt")), weights_only=True)).tolist()
    lines = Path("predictions.csv").read_text().splitlines()
    assert lines == ["row,prediction", *(f"{row},{label}" for row, label in enumerate(expected, start=1))]


class CountsRows(Net):
    def __init__(self):
        super().__init__()
        self.rows = SumMetric()

    def test_step(self, batch, batch_idx):
        self.rows.update(len(batch[0]))
        self.log("rows", self.rows)

    validation_step = test_step


class SevenRows(LightningDataModule):
    def test_dataloader(self):
        return loader(7, 2)

    val_dataloader = test_dataloader


@pytest.mark.parametrize("command", ["test", "validate"])
def test_each_row_is_scored_once_under_ddp(command, capsys):
    config = {"model": f"{__name__}.CountsRows", "data": f"{__name__}.SevenRows"}
    Path("mine.yaml").write_text(json.dumps(config | {"trainer": {"accelerator": "cpu", "strategy": "ddp"}}))
    main([command, "mine.yaml", "--trainer.devices", "3"])
    assert re.search(r"rows\s+│\s+7(\.0*)?\s", capsys.readouterr().out)

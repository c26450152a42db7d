"""Configs as people write them."""

from pathlib import Path

import pytest
import yaml

from pmh_lightning.cli import main

CONFIG = """\
model:
  class_path: pmh_tasks.digits.model.DigitsMLP
  init_args:
    learning_rate: 1e-3
data: pmh_tasks.digits.data.DigitsData
pmh:
  nuisance:
    class_path: pmh_lightning.nuisance.Isotropic
    init_args:
      sigma: 0.1
  weight: 2.5
trainer:
  max_steps: 1
"""


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main([*arguments, "--print_config"])
    assert stopped.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_a_windows_file_under_a_home_with_spaces_is_the_same_config(capsys, monkeypatch, tmp_path):
    (home := tmp_path / "my home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    Path("plain.yaml").write_text(CONFIG.replace("1e-3", "0.001"))
    (home / "my run.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert printed(capsys, "fit", "~/my run.yaml") == printed(capsys, "fit", "plain.yaml")
    main(["fit", "plain.yaml", "--trainer.default_root_dir", "~/my logs"])
    (checkpoint,) = home.rglob("*.ckpt")
    main(["validate", "plain.yaml", f"--ckpt_path=~/{checkpoint.relative_to(home)}"])


def test_null_reaches_a_nested_setting_from_the_command_line(capsys):
    config = printed(capsys, "study", "office", "--out=out", "--pmh.nuisance.rank", "null", "--study.tune.rank=null")
    assert config["pmh"]["init_args"]["nuisance"]["init_args"]["rank"] is None
    assert (config["study"]["tune"]["rank"], config["study"]["tune"]["trials"]) == (None, 16)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("sigma", "sigam", "`pmh.nuisance`: there is no setting 'sigam'. Did you mean 'sigma'?"),
        ("trainer", "Traner", "there is no setting 'Traner'. Did you mean 'trainer'?"),
        ("max_steps", "max_step", "there is no setting 'trainer.max_step'. Did you mean 'max_steps'?"),
        ("  init_args:\n    learning", "  learning", "`model`: give a `class_path`, and that class's arguments under"),
        (
            "2.5",
            "2,5",
            "`pmh.weight`: it must be a number, such as 0.5 or 1e-3, or null where that is allowed; got 2,5",
        ),
        ("max_steps: 1", "max_steps: 1e3", "`trainer.max_steps`: it must be a whole number"),
        ("weight: 2.5", "scheme: Mixed", "`pmh.scheme`: it must be one of 'mixed', 'paired'; got Mixed"),
        ("weight: 2.5", "weight:2.5", "run.yaml, line 11: could not find expected ':'"),
        ("  weight", "\tweight", "run.yaml, line 11"),
        ("trainer:", "pmh:", "run.yaml has 'pmh' twice, on lines 6 and 12"),
        ("1e-3", "-1", "Invalid learning rate"),
        ("max_steps: 1", "accumulate_grad_batches: 0", "`trainer.accumulate_grad_batches`: got 0"),
        ("model:", "# café\nmodel:", "run.yaml is not UTF-8 text"),
    ],
)
def test_a_mistake_gets_one_line(right, wrong, message, capsys):
    Path("run.yaml").write_text(CONFIG.replace(right, wrong), encoding="latin-1")
    with pytest.raises(SystemExit):
        main(["fit", "run.yaml"])
    (line,) = capsys.readouterr().err.rpartition("pmh: error: ")[2].splitlines()
    assert message in line


@pytest.mark.parametrize("typed", ["\xa0 weight: 2.5", "  weight:\xa02.5"])
def test_a_no_break_space_is_named_with_its_line(typed, capsys):
    Path("run.yaml").write_text(CONFIG.replace("  weight: 2.5", typed), encoding="utf-8")
    with pytest.raises(SystemExit):
        main(["fit", "run.yaml"])
    assert "run.yaml, line 11: it has a no-break space" in capsys.readouterr().err

import base64
import errno
import os
import select
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from pmh_lightning._storage.files import locked
from pmh_lightning._storage.sparing import write_sparing
from pmh_lightning.cli import main, tasks
from pmh_lightning.diagnosis import diagnose
from pmh_lightning.errors import PMHError
from pmh_lightning.report import figures, page, rendering
from pmh_lightning.study.running.launchers import processes
from tests.study.test_study import run
from tests.support import Net, fit


def test_a_second_study_is_refused_while_the_first_holds_the_folder():
    with locked(Path("out")), pytest.raises(PMHError, match="another command is writing to out"):
        run(seeds=1, arms=["erm"])
    assert not Path("out/study.json").exists()


@pytest.mark.parametrize("name", ["diagnosis.csv", "diagnosis.json"])
def test_a_diagnosis_leaves_a_users_file_alone(name):
    Path(name).write_text("mine")
    with pytest.raises(PMHError, match="not a diagnosis's"):
        diagnose(torch.nn.Linear(2, 2), (torch.ones(4, 2), torch.zeros(4).long()), out=".")
    assert Path(name).read_text() == "mine"


def test_a_figure_replaces_only_what_an_earlier_command_wrote():
    (path := Path("spectrum.png")).write_bytes(b"mine")
    for content in (b"first", b"second"):
        write_sparing(path, content)
    assert {file.name: file.read_bytes() for file in Path().glob("*.png")} == {
        "spectrum.png": b"second",
        "spectrum.old1.png": b"mine",
    }


def test_without_a_logger_the_saved_config_and_the_predictions_spare_the_users_own():
    for name in ("config.yaml", "predictions.pt"):
        Path(name).write_text("mine")
    main(["predict", "digits", "--trainer.logger", "false", "--trainer.limit_predict_batches", "1"])
    assert Path("config.old1.yaml").read_text() == Path("predictions.old1.pt").read_text() == "mine"
    assert "seed_everything" in Path("config.yaml").read_text()


def _fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "runs/last.ckpt")


class _Interrupting(Callback):
    def on_train_batch_end(self, *arguments):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("work", "status", "line"),
    [
        (_fill_the_disk, 2, "pmh: error: there is no room left on the disk for runs/last.ckpt."),
        (lambda: fit(Net(), _Interrupting()), 130, "pmh: stopped."),
    ],
)
def test_a_full_disk_or_ctrl_c_ends_a_command_with_one_line(work, status, line, monkeypatch, capsys):
    monkeypatch.setattr(tasks, "run", lambda *arguments: work())
    usual = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stopped:
        main(["tasks"])
    signal.signal(signal.SIGINT, usual)  # Lightning ignores the signal once it has had one
    assert stopped.value.code == status
    assert capsys.readouterr().err.splitlines()[-1].startswith(line)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_runs_process_ends_when_its_study_is_killed():
    read_end, write_end = os.pipe()
    if (study := os.fork()) == 0:
        own = os.getpid()
        if os.fork() == 0:
            signal.alarm(20)
            processes._start(b"", "fork", own)
            os.write(write_end, b"started")
        signal.pause()
    os.close(write_end)
    assert os.read(read_end, 7) == b"started"
    os.kill(study, signal.SIGKILL)
    os.waitpid(study, 0)
    assert select.select([read_end], [], [], 10)[0], "the pipe closes when the run's process ends"


def test_names_in_any_script_stay_text_in_a_page_and_find_a_font_in_a_file(capsys):
    figure = figures.scatter({"中文": [(0, 1)], "other": [(1, 0)]}, "\N{SCRIPT SMALL G}", "y")
    assert ">中文</text>" in base64.b64decode(page._embedded(figure).partition(",")[2]).decode()
    rendering.save_figure(figure, Path("figure.png"), dpi=20)
    assert len(figure.axes[0].xaxis.label.get_fontfamily()) == 2  # of matplotlib's own fonts, only STIX has this g
    assert ("中文" in capsys.readouterr().err) == (rendering._family_with("中") is None)

import json
import logging
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.functional import drift
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from pmh_lightning.study import StudyResult, study
from tests.support import EXACT, ByHand, Net, fit, loader, rows, wobble

TWO_EPOCHS = {"max_epochs": 2, "accelerator": "cpu"}


def data():
    return loader(), loader(16), loader(200, 64)


def run(module=Net, data=data, nuisance=None, **options):
    defaults = {"out": "out", "arms": ["erm", "matched"], "seeds": 2, "trainer": TWO_EPOCHS}
    return study(module, data, nuisance or Transform(wobble), **defaults | options)


def accuracy(net, x, y):
    return (net(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize(("split", "count"), [("test", 200), ("val", 16)])
def test_a_run_holds_what_a_hand_written_training_and_evaluation_give(split, count):
    result, (x, y) = run(pmh=EXACT, split=split, seeds=1), rows(count)
    for found, net in zip(result.runs, (fit(Net()), fit(ByHand("mixed"))), strict=True):
        assert found.metrics["clean"] == pytest.approx(accuracy(net, x, y))
        assert found.metrics["shifted"] == pytest.approx(accuracy(net, wobble(x), y))
        assert found.metrics["drift"] == pytest.approx(drift(net.backbone(x), net.backbone(wobble(x))).item(), rel=1e-4)


def test_the_deployment_shift_can_be_another_nuisance_or_another_data_set():
    net, (x, y) = fit(Net()), rows(200)
    by_nuisance = run(shift=Transform(torch.neg), arms=["erm"], seeds=1)
    by_data = run(shifted_data=lambda: (None, DataLoader(TensorDataset(-x, y), 50)), arms=["erm"], seeds=1, out="other")
    for result in (by_nuisance, by_data):
        assert result.runs[0].metrics["shifted"] == pytest.approx(accuracy(net, -x, y))


def test_a_study_says_what_it_perturbs_even_if_logging_is_turned_down(capsys):
    logging.disable(logging.INFO)
    try:
        run(seeds=1)
    finally:
        logging.disable(logging.NOTSET)
    assert capsys.readouterr().out.count("PMH: the encoder is the module itself; δ is added to the input 'x'") == 1


def test_arms_that_share_a_seed_differ_in_the_arm_alone():
    class Drawn(Net):
        def __init__(self):
            super().__init__(torch.nn.Dropout(0.2))
            self.head.reset_parameters()

    def shuffled():
        return loader(shuffle=True), loader(200)

    result = run(Drawn, shuffled, Isotropic(0.5), arms=["augment", "matched"], pmh={"weight": 0})
    first, same, other, _ = (run.metrics for run in result.runs)
    assert first == pytest.approx(same)
    assert first["drift"] != pytest.approx(other["drift"])


def test_the_checkpoint_that_validation_chose_is_the_one_that_is_tested():
    class WorstIsBest(Net):
        def on_validation_epoch_end(self):
            self.log("epoch_number", float(self.current_epoch))

    options = TWO_EPOCHS | {"max_epochs": 5, "callbacks": [ModelCheckpoint(monitor="epoch_number")]}
    result = run(WorstIsBest, arms=["erm"], seeds=1, trainer=options)
    assert result.runs[0].metrics["clean"] == pytest.approx(accuracy(fit(Net(), max_epochs=1), *rows(200)))


def test_the_folder_holds_the_runs_and_a_report_that_needs_no_network_and_keeps_text_as_text(capsys):
    class Marked(Net):
        def validation_step(self, batch, batch_idx):
            self.log("<b>[red]$accuracy^$", accuracy(self, *batch))

    result = run(Marked, nuisance=Isotropic(0.5), arms=["erm", "augment", "matched", "wrong"], seeds=3)
    stored = json.loads(Path("out/study.json").read_text(), parse_constant=pytest.fail)
    assert stored["format"] == 3
    assert [(r["arm"], r["seed"]) for r in stored["runs"]] == [
        (a, s) for s in range(3) for a in ("erm", "augment", "matched")
    ]
    assert {"clean", "shifted", "drift", "tdi"} <= set(stored["runs"][0]["metrics"])
    assert stored["verdicts"]["drift"]["label"] == result.verdicts["drift"].label
    assert StudyResult.load("out") == result
    page, printed = Path("out/report.html").read_text(), capsys.readouterr().out
    assert [address[:18] for address in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/svg+xml"] * 11
    assert "&lt;b&gt;[red]$accuracy^$" in page
    assert "<b>[red]" not in page
    for text in (page, printed):
        assert "wrong was skipped: the nuisance is isotropic" in text
        assert result.verdicts["score"].label in text.lower()
    assert "<b>[red]$accuracy^$ under the shift" in printed


def test_a_study_that_was_killed_goes_on_from_its_finished_runs():
    finished = []

    class Mortal(Net):
        def on_train_end(self):
            if self.global_step == 8:
                finished.append(self)
                if len(finished) == 3:
                    raise MemoryError

    with pytest.raises(MemoryError):
        run(Mortal)
    assert len(StudyResult.load("out").runs) == 2
    resumed = run(Mortal)
    assert len(finished) == 5
    assert [r.metrics for r in resumed.runs] == [r.metrics for r in run(out="straight").runs]
    assert len(run(Mortal, seeds=3).runs) == 6
    assert len(finished) == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pmh": {"weight": 2}}, "pmh.weight was None and is now 2"),
        ({"trainer": TWO_EPOCHS | {"max_epochs": 3}}, "trainer.max_epochs was 2 and is now 3"),
        ({"nuisance": Isotropic(0.1)}, "nuisance was 'Transform.wobble.' and is now 'Isotropic"),
        ({"module": lambda: Net(lr=0.5)}, "the data, the model, the optimiser or the device differs"),
        ({"data": lambda: (loader(), loader(200, 20))}, "the data, the model"),
    ],
)
def test_a_folder_that_holds_a_different_study_is_refused_and_left_as_it_is(change, message):
    run(seeds=1)
    before = Path("out/study.json").read_bytes()
    with pytest.raises(PMHError, match=f"holds a different study: .*{message}"):
        run(seeds=1, **change)
    assert Path("out/study.json").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("study.json", "[1]", "not a study's result"),
        ("study.json", '{"format": 99}', "newer"),
        ("report.html", "", "not a study's"),
    ],
)
def test_files_that_are_not_ours_are_not_overwritten(name, content, message):
    Path("out").mkdir()
    Path("out", name).write_text(content)
    with pytest.raises(PMHError, match=message):
        run()
    assert Path("out", name).read_text() == content


@pytest.mark.parametrize("loss_raises", [False, True])
def test_an_arm_that_diverges_is_reported_and_the_others_finish(loss_raises, capsys):
    class Fragile(Net):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            if loss_raises:
                torch.distributions.Categorical(logits=logits, validate_args=True)
            return F.cross_entropy(logits, batch[1])

    options = {"weight": 1e30, "normalize": False, "ramp": 0}
    result = run(Fragile, arms=["erm", "augment", "matched"], pmh=options)
    assert [r.diverged for r in result.runs] == [False, False, True] * 2
    assert result.verdicts["score"].label == "hurts"
    assert (
        json.loads(Path("out/study.json").read_text(), parse_constant=pytest.fail)["runs"][2]["metrics"]["clean"]
        is None
    )
    for text in (Path("out/report.html").read_text(), capsys.readouterr().out):
        assert "matched diverged to NaN or infinity on seed 0, 1" in text


def test_another_deployment_sample_or_another_patience_is_another_study():
    def again(sign=1, patience=3):
        x, y = rows(200)
        options = TWO_EPOCHS | {"callbacks": [EarlyStopping("accuracy", patience=patience), LearningRateMonitor()]}
        run(seeds=1, trainer=options, shifted_data=lambda: (None, DataLoader(TensorDataset(sign * x, y), 200)))

    again()
    again()
    for change in ({"sign": -1}, {"patience": 1}):
        with pytest.raises(PMHError, match="different study"):
            again(**change)


def test_a_metric_that_is_never_reset_does_not_carry_clean_rows_into_the_shifted_score():
    class Forgetful(Net):
        def __init__(self):
            super().__init__()
            self.metric = MulticlassAccuracy(3, average="micro")

        def test_step(self, batch, batch_idx):
            self.metric.update(self(batch[0]), batch[1])

        def on_test_epoch_end(self):
            self.log("accuracy", self.metric.compute())

    x, y = rows(200)
    result = run(Forgetful, shift=Transform(torch.neg), arms=["erm"], seeds=1)
    assert result.runs[0].metrics["shifted"] == pytest.approx(accuracy(fit(Net()), -x, y))


class KeepsPath(Net):
    def __init__(self, home=Path("a")):
        super().__init__()
        self.save_hyperparameters()


class LogsTwo(Net):
    def test_step(self, batch, batch_idx):
        self.log_dict({"gain": accuracy(self, *batch), "test_loss": F.cross_entropy(self(batch[0]), batch[1])})


def test_a_loss_is_known_to_be_better_when_lower():
    assert run(LogsTwo, score="test_loss", seeds=1).higher_is_better is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": Net()}, "pass a function that makes it"),
        ({"data": loader}, "returned DataLoader"),
        ({"module": LogsTwo}, "logs several values, so pass the name of one. Valid choices: 'gain', 'test_loss'"),
        ({"module": LogsTwo, "score": "gain"}, "does not say which way is better"),
        ({"score": "acuracy"}, "Did you mean 'accuracy'"),
        ({"arms": ["erm", "augmented"]}, "Did you mean 'augment'"),
        ({"seeds": 0}, "`seeds`: got 0"),
        ({"pmh": {"wieght": 1}}, "Did you mean 'weight'"),
        ({"pmh": {"layers": "backbon"}}, "Did you mean 'backbone'"),
        ({"shift": Subspace(torch.ones(1, 5), 1)}, r"Valid shapes: \(1, 6\)"),
        ({"trainer": {}}, "how long"),
        ({"module": KeepsPath, "trainer": TWO_EPOCHS | {"callbacks": [ModelCheckpoint(monitor="accuracy")]}}, "'home'"),
        (
            {"trainer": TWO_EPOCHS | {"callbacks": [PMHCallback(Isotropic(1))]}},
            "adds each arm's PMHCallback or baseline itself",
        ),
    ],
)
def test_mistakes_are_found_before_any_run(options, message):
    with pytest.raises(PMHError, match=message):
        run(**options)
    assert not Path("out").exists()


@pytest.mark.parametrize(("how", "join"), [("mean", lambda a, b: (a + b) / 2), ("worst", min)])
def test_further_test_loaders_are_the_shifts(how, join):
    class ByLoader(Net):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.validation_step(batch, batch_idx)

    net, (x, y) = fit(Net()), rows(200)
    loaders = [DataLoader(TensorDataset(inputs, y), 50) for inputs in (x, -x, wobble(x))]
    (found,) = run(ByLoader, lambda: (loader(), loaders), arms=["erm"], seeds=1, over_shifts=how).runs
    assert found.metrics["clean"] == pytest.approx(accuracy(net, x, y))
    assert found.metrics["shifted/dataloader_idx_1"] == pytest.approx(accuracy(net, -x, y))
    assert found.metrics["shifted"] == pytest.approx(join(accuracy(net, -x, y), accuracy(net, wobble(x), y)))
    assert "dataloader_idx_2" in Path("out/report.html").read_text()

import copy
import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.regression import MeanAbsoluteError

from pmh_lightning._storage.weights import weights_for
from pmh_lightning.cli import main
from pmh_lightning.diagnosis import Diagnosis, diagnose
from pmh_lightning.diagnosis.corruptions import CORRUPTIONS, corruption
from pmh_lightning.errors import PMHError
from tests.support import Net, loader, rows

LITTLE = {"noise": [0.1], "radii": [], "corruptions": []}


def linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data = weight
    return layer


def test_a_linear_classifier_meets_its_closed_forms():
    """At a margin m, a row survives noise with probability Φ(m / σ‖w‖), and an attack if m > radius · ‖w‖₁."""
    first, x = torch.diag(torch.tensor([3.0, 2, 1, 1, 1, 1])), torch.randn(4000, 6)
    model = nn.Sequential(linear(first), linear(torch.tensor([[0.0] * 6, [1, -1, 0, 0, 0, 1]])))
    w = model[1].weight[1].detach() @ first
    found = diagnose(model, (x, (x @ w > 0).long()), noise=[0.5], radii=[0.2], rows=4000, attack_steps=3)
    margins, features = (x @ w).abs(), {"layer": "into 1"}
    assert found.value(test="clean", measure="score") == 1
    expected = torch.special.ndtr(margins / (0.5 * w.norm())).mean().item()
    assert found.value(test="noise", measure="score") == pytest.approx(expected, abs=0.015)
    for attack in ("fgsm", "pgd"):
        assert found.value(test=attack) == pytest.approx(
            (margins > 0.2 * w.abs().sum()).float().mean().item(), abs=1e-3
        )
    assert found.value(measure="tdi", **features) == pytest.approx(0.25, rel=0.05)
    assert found.value(measure="cka", **features) == pytest.approx(0.8, abs=0.02)
    assert found.value(measure="jacobian_norm", **features) == pytest.approx(17**0.5)
    assert found.value(measure="jacobian_norm", layer="1") == pytest.approx(w.norm().item())
    assert found.value(measure="jacobian_anisotropy", **features) == pytest.approx(9 / 17)
    assert found.value(measure="probe", test="clean", **features) > 0.98
    assert found.value(measure="probe", test="noise", **features) == pytest.approx(expected, abs=0.02)


def test_scores_have_intervals_over_the_rows_and_uneven_classes_get_balanced_accuracy_and_auc():
    x, model = torch.randn(400, 2), nn.Sequential(linear(torch.eye(2)), linear(torch.tensor([[0.0, 0], [1, 1]])))
    y, logits = (x[:, 0] > 1).long(), x.sum(dim=1)
    found = diagnose(model, (x, y), out="out", **LITTLE)
    clean = {name: found.value(test="clean", measure=name) for name in ("score_error", "balanced_accuracy", "auc")}
    expected = [
        stats.sem(((logits > 0) == y).double()),
        metrics.balanced_accuracy_score(y, logits > 0),
        metrics.roc_auc_score(y, logits),
    ]
    assert list(clean.values()) == pytest.approx(expected)
    noisy, page = found.value(test="noise", measure="score"), Path("out/report.html").read_text()
    assert f"{noisy:.3f} ± {1.96 * (noisy * (1 - noisy) / 399) ** 0.5:.3f}" in page
    assert "balanced accuracy" in page


def test_probes_show_the_layer_that_loses_the_label():
    x, y = rows(400)
    model = nn.Sequential(linear(torch.eye(6)), linear(torch.diag(torch.tensor([0.0, 0, 0, 1, 1, 1]))), nn.Linear(6, 3))
    found = diagnose(model, (x, y), layers=["0", "1"], **LITTLE)
    kept, lost = (m.value for m in found.find(measure="probe", test="clean"))
    assert (kept > 0.9, lost < 0.45) == (True, True)


def test_a_lightning_module_is_scored_by_its_own_step_and_left_as_it_was():
    net = Net(nn.BatchNorm1d(8), nn.Dropout(0.5))
    before, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    own = diagnose(net, loader(200, shuffle=True), noise=[0.5], radii=[0.3])
    assert (net.training, torch.equal(torch.get_rng_state(), random_state)) == (True, True)
    assert all(parameter.grad is None for parameter in net.parameters())
    torch.testing.assert_close(net.state_dict(), before)
    x, y = rows(200)
    x.requires_grad_()
    attacked = x + 0.3 * torch.autograd.grad(F.cross_entropy(net.eval()(x), y), x)[0].sign()
    for test, inputs in (("clean", x), ("fgsm", attacked)):
        assert own.value(test=test, measure="score") == pytest.approx(
            (net(inputs).argmax(1) == y).float().mean().item()
        )


def test_rows_are_drawn_from_all_over_sorted_data():
    data = DataLoader(TensorDataset(torch.ones(1000, 2), torch.arange(1000) // 500), 50)
    found = diagnose(linear(torch.tensor([[1.0, 0], [0, 0]])), data, rows=200, **LITTLE)
    assert (found.settings["rows"], found.value(measure="score")) == (200, pytest.approx(0.5, abs=0.1))


def test_regression_a_metric_and_data_without_labels():
    model, x = linear(torch.ones(1, 4)), torch.randn(2000, 4)
    squared = diagnose(model, (x, x.sum(1)), rows=None, **LITTLE)
    assert (squared.score, squared.higher_is_better) == ("mse", False)
    assert squared.value(test="noise", measure="score") == pytest.approx(0.04, rel=0.1)
    absolute = diagnose(model, (x, x.sum(1, keepdim=True)), score=MeanAbsoluteError(), **LITTLE | {"radii": [0.5]})
    assert (absolute.higher_is_better, absolute.value(test="pgd")) == (False, pytest.approx(2))
    unlabelled = diagnose(model, DataLoader(x, 500), out="out", **LITTLE)
    assert (unlabelled.score, unlabelled.value(measure="tdi")) == (None, pytest.approx(0.01, rel=0.15))


def test_a_resnets_stages_are_found_and_normalised_images_are_corrupted_as_pixels():
    torchvision = pytest.importorskip("torchvision")
    model, pixels = torchvision.models.resnet18(num_classes=2), torch.rand(4, 3, 16, 16)
    seen = []
    model.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    model.conv1.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    data = (pixels - 0.5) / 0.25, torch.tensor([0, 1, 0, 1])
    found = diagnose(model, data, mean=0.5, std=0.25, **LITTLE | {"corruptions": ["Brightness"]})
    assert [m.layer for m in found.find(measure="drift")] == [
        "conv1",
        "layer1",
        "layer2",
        "layer3",
        "layer4",
        "into fc",
        "fc",
    ]
    torch.testing.assert_close(seen[-1] * 0.25 + 0.5, (2.5 * pixels).clamp(0, 1))
    with pytest.raises(PMHError, match="Give the `mean` and `std`"):
        diagnose(model, data, corruptions=["blur"])


def test_a_text_encoder_without_a_head_is_perturbed_at_its_embeddings():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=8, n_layers=3, n_heads=2, hidden_dim=16, max_position_embeddings=9
    )
    ids = torch.randint(1, 30, (24, 6))
    data = [{"input_ids": ids[:, :n], "attention_mask": torch.ones(24, n), "labels": ids[:, 0] % 2} for n in (4, 6)]
    found = diagnose(transformers.DistilBertModel(config), data, score=False)
    assert [m.layer for m in found.find(measure="probe", test="clean")][-3:] == [
        "transformer.layer.1",
        "transformer.layer.2",
        "output",
    ]
    drifts = [m.value for m in found.find(measure="drift", layer="output")]
    assert 0 < drifts[0] < drifts[1] < drifts[2] < drifts[3]
    assert found.notes == []


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_corruption_grows_with_its_severity_and_stays_in_range(name):
    pytest.importorskip("torchvision")
    from sklearn.datasets import load_sample_image

    pixels = torch.tensor(load_sample_image("china.jpg")[100:164, 100:196]).permute(2, 0, 1)[None] / 255
    deltas = [corruption(name, severity).sample(pixels, torch.Generator().manual_seed(0)) for severity in range(1, 6)]
    sizes = [delta.norm().item() for delta in deltas]
    assert 0 < sizes[0] < sizes[2] < sizes[4]
    assert -1e-5 <= (pixels + deltas[-1]).min() <= (pixels + deltas[-1]).max() <= 1 + 1e-5
    if name == "occlusion":
        assert (pixels + deltas[2] == 0).float().mean().item() == pytest.approx(0.2, abs=0.02)
    if name == "jpeg":
        from PIL import Image

        Image.fromarray((255 * pixels[0]).round().byte().permute(1, 2, 0).numpy()).save(
            file := io.BytesIO(), "JPEG", quality=25
        )
        assert (
            np.abs(np.asarray(Image.open(file)) / 255 - (pixels + deltas[2])[0].permute(1, 2, 0).numpy()).mean() < 0.005
        )


def test_checkpoints_of_any_kind_stand_side_by_side_and_their_names_stay_text():
    models, (x, y) = [nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(4)], rows(100)
    torch.save({"state_dict": {f"net.{name}": value for name, value in models[0].state_dict().items()}}, "a.ckpt")
    torch.save(models[1].state_dict(), "=b<i>&$_x$.pt")
    save_file(models[2].state_dict(), "c.safetensors")
    own = copy.deepcopy(models[3].state_dict())
    found = diagnose(models[3], (x, y), checkpoints=["a.ckpt", "=b<i>&$_x$.pt", "c.safetensors"], out="out", **LITTLE)
    expected = [(model(x).argmax(1) == y).float().mean().item() for model in models[:3]]
    assert [m.value for m in found.find(test="clean", measure="score")] == pytest.approx(expected)
    torch.testing.assert_close(models[3].state_dict(), own)
    assert Diagnosis.load("out") == found
    with Path("out/diagnosis.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [float(row["value"]) for row in table] == [m.value for m in found.measurements]
    assert {row["model"] for row in table} == {"a", "'=b<i>&$_x$", "c"}
    page = Path("out/report.html").read_text()
    assert ("<i>" in page, set(re.findall(r'(?:src|href)="(\w+)', page))) == (False, {"data"})
    main(["report", "out", "--figures", "PDF", "--tables", "latex"])
    assert Path("out/figures/tdi_against_jacobian_norm.pdf").read_bytes().startswith(b"%PDF")
    assert r"=b$<$i$>$\&\$\_x\$" in Path("out/tables/summary.tex").read_text()


def test_attacks_that_cannot_run_are_noted_and_the_rest_is_kept():
    class Untrainable(Net):
        def training_step(self, batch, batch_idx):
            raise KeyError("views")

    found = diagnose(Untrainable(), loader(), **LITTLE | {"radii": [0.1]})
    assert ("KeyError: 'views'" in found.notes[0], len(found.find(measure="score"))) == (True, 2)


def test_the_command_takes_a_checkpoints_own_arguments_and_its_datamodule(capsys):
    main(["fit", "digits", "--trainer.max_epochs", "5", "--model.width", "16", "--monitor", "null"])
    (checkpoint,) = map(str, Path("lightning_logs").rglob("*.ckpt"))
    main(["test", "digits", "--ckpt_path", checkpoint, "--monitor", "null"])
    accuracy = float(re.search(r"test/accuracy\s+│\s+([\d.]+)", capsys.readouterr().out)[1])
    main(
        [
            "diagnose",
            "digits",
            "--ckpt_path",
            checkpoint,
            "--out",
            "out",
            "--noise",
            "1e-1",
            "--corruptions",
            "--radii",
            "0.1",
        ]
    )
    found = Diagnosis.load("out")
    assert found.value(test="clean", measure="score") == pytest.approx(accuracy, abs=1e-5)
    assert found.value(test="pgd") < found.value(test="noise", measure="score") - 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Net}, "give an nn.Module"),
        ({"checkpoints": "missing.ckpt"}, "missing.ckpt does not exist"),
        ({"checkpoints": "notes.ckpt"}, "holds no weights"),
        ({"checkpoints": "other.pt"}, "does not fit the model"),
        ({"corruptions": ["blurr"]}, "Did you mean 'blur'"),
        ({"corruptions": ["blur"]}, "need images"),
        ({"noise": 0.1}, "must be a list"),
        ({"noise": [-1]}, "`noise`: got -1"),
        ({"layers": "backbon"}, "Did you mean 'backbone'"),
        ({"score": "acc"}, "does not log 'acc'"),
        ({"data": []}, "holds no samples"),
        ({"out": "study"}, "not a diagnosis's"),
    ],
)
def test_mistakes_are_named(options, message):
    Path("notes.ckpt").write_text("not a checkpoint")
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    Path("study").mkdir()
    Path("study/report.html").touch()
    with pytest.raises(PMHError, match=message):
        diagnose(**{"model": Net(), "data": loader()} | options)


def test_true_half_precision_does_not_round_the_users_weights():
    model = Net(nn.BatchNorm1d(8))
    before = copy.deepcopy(model.state_dict())
    diagnose(model, rows(8), trainer={"precision": "bf16-true"}, **LITTLE)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_the_mask_between_token_ids_and_labels_is_an_input():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

        def forward(self, ids, mask):
            return self.head((self.embedding(ids) * mask[..., None]).sum(dim=1))

    model, ids, mask = Text(), torch.randint(9, (16, 5)), torch.randint(2, (16, 5))
    found = diagnose(model, (ids, mask, model(ids, mask).argmax(dim=1)), **LITTLE)
    assert found.value(test="clean", measure="score") == 1


def test_the_mean_and_std_may_be_arrays():
    found = diagnose(Net(), (torch.rand(8, 6), rows(8)[1]), mean=np.zeros(6), std=torch.ones(6), **LITTLE)
    assert found.settings["mean"] == [0] * 6


def test_double_arrays_a_whole_subset_and_targets_of_the_inputs_shape_are_scored():
    model, x = nn.Linear(6, 6), rows(8)[0]
    for data in ((x, 2 * x), (x.double().numpy(), 2 * x.double().numpy()), Subset(TensorDataset(x, 2 * x), range(8))):
        found = diagnose(model, data, rows=None, **LITTLE)
        assert found.value(test="clean", measure="score") == pytest.approx(F.mse_loss(model(x), 2 * x).item())


def test_a_plain_model_gets_only_what_it_takes_of_a_mapping_or_a_graph():
    geometric = pytest.importorskip("torch_geometric")
    x, edges = rows(8)[0], torch.randint(8, (2, 20))
    dense, convolution = nn.Linear(6, 3), geometric.nn.GCN(6, 4, 2, 3)
    for model, batch in (
        (dense, {"index": torch.arange(8), "image": x, "label": dense(x).argmax(1), "path": ["a"] * 8}),
        (convolution, geometric.data.Data(x, edges, y=convolution(x, edges).argmax(1))),
    ):
        assert diagnose(model, [batch], **LITTLE).value(test="clean", measure="score") == 1


def test_a_checkpoint_fits_whether_or_not_either_side_was_compiled():
    plain, compiled = Net(), Net()
    compiled.backbone = torch.compile(compiled.backbone, backend="eager")
    for saved, model in ((plain, compiled), (compiled, plain)):
        torch.save(saved.state_dict(), "weights.pt")
        torch.testing.assert_close(weights_for(model, Path("weights.pt"), "checkpoints"), dict(model.state_dict()))

"""The authors' method for each of their nine tasks, through the callback."""

import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("torch_geometric")

from pmh_tasks.common import distances
from torch_geometric.data import Batch, Data

from pmh_lightning.cli.configs import authors_configs
from pmh_lightning.study import StudyResult
from tests.tasks import (
    image_samples,
    test_chestxray,
    test_cifar10,
    test_coco_pose,
    test_imagenet,
    test_market1501,
    test_pneumonia,
    test_proteins,
    test_qm9,
    test_sst2,
)
from tests.tasks.runs import logged_by, studied
from tests.tasks.test_qm9 import sample  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:The penalty was over its hard cap")


def apart(a, b):
    return (F.normalize(a) - F.normalize(b)).pow(2).sum(1).mean()


def test_maps_are_pooled_and_sequences_give_their_first_token():
    clean, perturbed = ([torch.randn(3, 4, size, size) for size in (5, 2)] for _ in range(2))
    pool = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    expected = sum(apart(pool(a), pool(b)) for a, b in zip(clean, perturbed, strict=True)) / 2
    torch.testing.assert_close(distances.pooled_maps(clean, perturbed, {}), expected)
    a, b = torch.randn(2, 3, 5, 4)
    torch.testing.assert_close(distances.class_tokens([a], [b], {}), apart(a[:, 0], b[:, 0]))


def test_the_terms_on_graphs_and_their_gradients_are_those_of_a_loop():
    graphs = Batch.from_data_list([Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=n) for n in (2, 3)])
    inputs = {f"graphs.{name}": graphs[name] for name in ("batch", "ptr", "edge_index")}
    layers = (torch.randn(4, 5, 8) + 0.5).requires_grad_()

    def means(x):
        return torch.stack([x[:2].mean(0), x[2:].mean(0)])

    first, last, moved_first, moved_last = layers.relu()
    by_graph = (apart(means(first).detach(), means(moved_first)) + apart(means(last).detach(), means(moved_last))) / 2
    edges = ((last[0] - last[1]).pow(2).sum() + (last[2] - last[3]).pow(2).sum()) / 2
    expected = 0.5 * by_graph + 0.3 * apart(last.detach(), moved_last) + 0.2 * edges
    found = distances.graphs_nodes_and_edges(list(layers[:2]), list(layers[2:]), inputs)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, layers)) for value in (found, expected)))

    (atoms, moved), outputs = layers[:2], torch.randn(2, 2, 1)
    features = 0.6 * apart(means(atoms), means(moved)) + 0.4 * apart(atoms, moved)
    found = distances.molecules_atoms_and_output([atoms, outputs[0]], [moved, outputs[1]], inputs)
    torch.testing.assert_close(found, 0.7 * features + 0.3 * F.mse_loss(*outputs))


TASKS = {
    "chestxray": (lambda _: image_samples.write_chestxray("nih"), f"{test_chestxray.TINY} --data.num_workers=0"),
    "chestxray_pneumonia": (
        lambda _: test_pneumonia.write(),
        f"{image_samples.TINY_RESNET} --data.root=xrays --data.size=32 --data.num_workers=0",
    ),
    "cifar10": (lambda _: test_cifar10.write("."), "--data.root=. --data.batch_size=8 --model.width=8"),
    "cifar10_vit": (lambda _: test_cifar10.write("."), f"{test_cifar10.SMALL_VIT} --model.depth=6"),
    "coco_pose": (lambda _: image_samples.write_coco("coco"), f"{test_coco_pose.TINY} --data.num_workers=0"),
    "imagenet": (
        lambda _: (test_imagenet.write_vit(), image_samples.write_imagenet("net")),
        f"{test_imagenet.TINY} --data.num_workers=0",
    ),
    "market1501": (lambda _: image_samples.write_market("market"), f"{test_market1501.TINY} --data.num_workers=0"),
    "proteins": (lambda _: test_proteins.write(), test_proteins.SMALL),
    "qm9": (test_qm9.write, test_qm9.SMALL),
    "sst2": (lambda _: (test_sst2.write(), test_sst2.write_encoder()), test_sst2.SMALL),
}


@pytest.mark.parametrize("task", authors_configs())
def test_the_recipe_trains_with_a_penalty(task, sample):  # noqa: F811
    write, options = TASKS[task]
    write(sample)
    short = "--trainer.max_epochs=9 --trainer.max_steps=4 --trainer.limit_val_batches=0 --trainer.callbacks=null"
    logged = logged_by("fit", task, f"--recipe authors {options} {short}")
    assert logged["pmh/penalty"] > 0
    assert 0 < logged["pmh/share"] < 0.3001


def test_a_study_of_proteins_takes_the_recipe_and_folds():
    test_proteins.write()
    options = "--recipe=authors --study.folds=10 --seeds=2 --trainer.limit_val_batches=0 --trainer.limit_test_batches=1"
    studied("proteins", f"{test_proteins.SMALL} {options}", ["matched"])
    result = StudyResult.load("out")
    assert (result.recipe["name"], result.settings["pmh"]["distance"]) == ("authors", "graphs_nodes_and_edges")
    stored = [torch.load(f"out/runs/matched-{seed}/last.ckpt", weights_only=True) for seed in range(2)]
    assert [checkpoint["datamodule_hyper_parameters"]["fold"] for checkpoint in stored] == [0, 1]

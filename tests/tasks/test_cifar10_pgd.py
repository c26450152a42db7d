import pytest
import torch

pytest.importorskip("torchvision")

from pmh_tasks.cifar10.attacks import AttackedCIFAR10Data, AttackedResNet18
from pmh_tasks.cifar10.data import MEAN, STD
from torch import nn

from pmh_lightning.callbacks import Projection
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Subspace
from tests.tasks.runs import studied
from tests.tasks.test_cifar10 import write


def linear_model():
    model = AttackedResNet18(width=8, attack_steps=5)
    model.backbone, model.head = nn.Flatten(), nn.Linear(3072, 2)
    model.head.weight.data /= 10
    return model.eval()


def normalised(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def test_the_attack_on_a_linear_model_reaches_the_worst_corner_even_in_inference_mode():
    model = linear_model()
    towards_one = (model.head.weight[1] - model.head.weight[0]).sign().view(3, 32, 32)
    with torch.inference_mode():
        pixels, labels = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])
        found = model.attacked(normalised(pixels), labels, 4)
    expected = (pixels + 4 / 255 * torch.stack([towards_one, -towards_one])).clamp(0, 1)
    torch.testing.assert_close(found, normalised(expected))


def test_the_attack_sees_a_projection_in_front_of_the_network():
    model, images = linear_model(), normalised(torch.full((1, 3, 32, 32), 0.5))
    direction = nn.functional.normalize(torch.randn(1, 3072) + 300 * (model.head.weight[1] - model.head.weight[0]))
    slope = (model.head.weight[1] - model.head.weight[0]).detach()
    slope -= (slope @ direction[0].detach()) * direction[0].detach()
    with Projection(Subspace(direction.detach(), 1.0)).applied_to(model):
        found = model.attacked(images, torch.tensor([0]), 4)
    assert torch.equal((found - images).sign().flatten(), slope.sign())


def test_a_radius_is_needed():
    with pytest.raises(PMHError, match="`radii`: the list is empty"):
        AttackedCIFAR10Data(radii=())


@pytest.mark.filterwarnings("ignore:Preflight")
def test_a_study_scores_pmh_and_pgd_training_at_each_radius():
    write(".")
    small = "--data.root=. --model.width=8 --model.stem_stride=2 --model.attack_steps=2 --trainer.max_epochs=2"
    options = f"{small} --data.radii=[0.5,64] --pmh.nuisance.rank=2 --pmh.nuisance.steps=1"
    runs = studied("cifar10_pgd", options, ("erm", "matched", "pgd_4"))
    assert len({metrics["drift"] for metrics in runs.values()}) == 3
    assert all(metrics["clean"] >= metrics["shifted/pgd_0.5"] >= metrics["shifted/pgd_64"] for metrics in runs.values())

"""Targets with a class for each pixel."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback, estimate
from pmh_lightning._probing import site_samples as labelled
from pmh_lightning.nuisance import Isotropic, PerPosition


def scenes(rows=200):
    """Channel c is lit where the class is c, for c up to 2. The last two channels are noise."""
    chances = torch.rand(rows, 3) ** 2 + 0.01
    maps = torch.multinomial(chances, 64, replacement=True).view(rows, 8, 8)
    return torch.cat([F.one_hot(maps, 3).movedim(-1, 1).float(), torch.randn(rows, 2, 8, 8)], dim=1), maps


def projector(basis):
    return torch.linalg.pinv(basis.flatten(1)) @ basis.flatten(1)


#: The three shares sum to one, so they move in a plane.
PLANE = torch.block_diag(torch.eye(3) - 1 / 3, torch.zeros(2, 2))


@pytest.mark.parametrize("names", [(0, 1, 2), (255, 7, 3), (-100, 1, 0)])
def test_the_signal_is_the_plane_of_the_classes_shares_whatever_their_numbers(names):
    images, maps = scenes()
    signal = estimate.signal_subspace((images.mean(dim=(2, 3)), torch.tensor(names)[maps]))
    torch.testing.assert_close(projector(signal.basis), PLANE, atol=0.01, rtol=0)


def test_whole_number_keypoints_stay_amounts():
    x = torch.randint(100, (200, 5)).float()
    signal = estimate.signal_subspace((x, x[:, 0].long()[:, None, None].expand(-1, 17, 2)))
    torch.testing.assert_close(signal.basis.abs(), torch.eye(5)[:1], atol=0.01, rtol=0)


class Segmenter(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Conv2d(5, 4, 1), nn.Tanh()), nn.Conv2d(4, 3, 1)

    def training_step(self, batch):
        return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_signal_arm_moves_along_that_plane_though_few_whole_maps_would_fit_in_memory(monkeypatch):
    monkeypatch.setattr(labelled, "MOST_NUMBERS", 2 * 5 * 64)
    model, (images, maps), seen = Segmenter(), scenes(), []
    model.backbone[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    callback = PMHCallback(PerPosition(Isotropic(1.0), 1, shared=True), arm="signal", fraction=1, ramp=0)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    Trainer(max_steps=10, callbacks=[callback], **options).fit(model, DataLoader(TensorDataset(images, maps), 2))
    # The noise of the last two channels tells which image was seen, so what differs from it is δ.
    batches = torch.cat(seen)
    nearest = torch.cdist(*(x[:, 3:].flatten(1) for x in (batches, images))).argmin(dim=1)
    deltas = (batches - images[nearest]).mean(dim=(2, 3))
    torch.testing.assert_close(deltas @ PLANE, deltas, atol=0.02, rtol=0)
    assert torch.linalg.svdvals(deltas)[1] > 1

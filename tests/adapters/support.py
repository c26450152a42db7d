import torch
from torch import nn

from pmh_lightning.adapters import Features


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def classes_with_a_nuisance(rows=240, seed=0, draws=2):
    """Three classes in coordinates 0 to 2. The augmentation moves a row to another class, and says so in 3 to 5."""
    generator = seeded(seed)
    labels = torch.arange(rows) % 3
    clean = 0.15 * torch.randn(rows, 8, generator=generator)
    clean[:, :3] += torch.eye(3)[labels]
    shift = torch.randn(draws, rows, 3, generator=generator)
    return Features(clean + 5, clean + 5 + nn.functional.pad(torch.cat([shift, shift], dim=2), (0, 2)), labels)


class Encoder(nn.Module):
    """It has BatchNorm and dropout, and counts the rows that it encodes where no cache looks."""

    rows = 0

    def __init__(self, inputs=6):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5))

    def forward(self, x):
        Encoder.rows += len(x)
        return self.layers(x)

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import TensorDataset

from pmh_lightning.bases import SplitDataModule


class DigitsData(SplitDataModule):
    """scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998), as ``(1, 8, 8)`` images in [0, 1].

    Args:
        batch_size: The number of images in a batch.
    """

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__(batch_size)
        self.save_hyperparameters()

    def setup(self, stage: str) -> None:
        self.train_set, self.val_set, self.test_set = digit_splits()


def digit_splits() -> list[TensorDataset]:
    """1,077 training, 270 validation and 450 test images, stratified, and the same whatever the run's seed."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    rest, test = train_test_split(range(len(labels)), test_size=450, stratify=digits.target, random_state=0)
    train, val = train_test_split(rest, test_size=270, stratify=digits.target[rest], random_state=0)
    return [TensorDataset(images[rows], labels[rows]) for rows in (train, val, test)]

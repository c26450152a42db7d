from collections import OrderedDict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pmh_lightning._storage.files import format_of, write_whole
from pmh_lightning.adapters.pooled import Pooled
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked

_KIND = "pmh-lightning adapter"
_FORMAT = 1


class Adapter(nn.Module):
    """A small network that maps a frozen encoder's features to ones that hold still under a nuisance.

    It computes E(z) = Az + b + W₂ relu(W₁z + b₁), and starts as the identity. You usually get one from ``fit`` or
    ``Adapter.load``.

    Args:
        in_features: The number of features that the encoder gives.
        hidden: The number of units in the hidden layer, or 0 for a linear adapter.
        out_features: The number of features that come out. By default it is ``in_features``.

    Example:
        >>> Adapter(2, hidden=8)(torch.tensor([[1.0, 2.0]])).detach()
        tensor([[1., 2.]])
    """

    def __init__(self, in_features: int, hidden: int = 0, out_features: int | None = None) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features or in_features
        self.linear = nn.Linear(in_features, self.out_features)
        nn.init.eye_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.up = nn.Linear(in_features, hidden) if hidden else None
        self.down = nn.Linear(hidden, self.out_features, bias=False) if hidden else None
        if self.down is not None:
            nn.init.zeros_(self.down.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Adapt a batch of the encoder's features.

        Args:
            features: The features, of shape ``(batch, in_features)``.

        Returns:
            The adapted features, of shape ``(batch, out_features)``.

        Raises:
            PMHError: If the features have another width than the adapter takes.
        """
        if features.shape[-1] != self.in_features:
            raise PMHError(
                f"This adapter takes {self.in_features} features, and got {features.shape[-1]}. Put it after the "
                "encoder that it was fitted to, as `adapter.after(encoder)` does."
            )
        features = features.to(self.linear.weight.dtype)
        if self.up is None or self.down is None:
            return self.linear(features)
        return self.linear(features) + self.down(self.up(features).relu())

    def after(self, encoder: nn.Module) -> nn.Sequential:
        """Join an encoder and this adapter into one module.

        Args:
            encoder: The encoder that the adapter was fitted to. Its output is pooled in the way that ``extract`` pools
                it.

        Returns:
            A module from the encoder's inputs to the adapted features.
        """
        return nn.Sequential(OrderedDict(encoder=Pooled(encoder), adapter=self))

    def save(self, path: str | Path) -> None:
        """Write the adapter to a safetensors file, which ``Adapter.load`` reads.

        Args:
            path: The file to write.
        """
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        write_whole(Path(path).expanduser(), save(tensors, {"kind": _KIND, "format": str(_FORMAT)}))

    @staticmethod
    def load(path: str | Path) -> "Adapter":
        """Read an adapter from a file that ``save`` wrote.

        Args:
            path: The file to read.

        Returns:
            The adapter, on the CPU and in eval mode.

        Raises:
            PMHError: If the file cannot be read or holds no adapter.
        """
        advice = "Give a file that the `save` method of an adapter wrote."
        try:
            with safe_open(Path(path).expanduser(), framework="pt") as file:
                format_of(path, file.metadata() or {}, "adapter", _KIND, _FORMAT, advice)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            out_features, in_features = tensors["linear.weight"].shape
            with forked(torch.device("cpu")):
                adapter = Adapter(in_features, len(tensors.get("up.bias", ())), out_features)
            adapter.load_state_dict(tensors)
        except (SafetensorError, OSError, KeyError, RuntimeError) as error:
            raise PMHError(f"{path} cannot be read ({error}). {advice}") from error
        return adapter.eval()

from collections import OrderedDict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pmh_lightning._core.randomness import forked
from pmh_lightning._core.stored import format_of, write_whole
from pmh_lightning.adapters.pooled import Pooled
from pmh_lightning.errors import PMHError

_KIND = "pmh-lightning adapter"
_FORMAT = 1


class Adapter(nn.Module):
    """E(z) = Az + b + W₂ relu(W₁z + b₁), which starts as the identity. ``fit`` and ``Adapter.load`` make one.

    Args:
        in_features: The encoder's width.
        hidden: Units in the hidden layer; 0 for a linear adapter.
        out_features: By default, ``in_features``.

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
        if features.shape[-1] != self.in_features:
            raise PMHError(
                f"This adapter takes {self.in_features} features, and got {features.shape[-1]}. "
                "Put it after the encoder that it was fitted to, as adapter.after(encoder) does."
            )
        features = features.to(self.linear.weight.dtype)
        if self.up is None or self.down is None:
            return self.linear(features)
        return self.linear(features) + self.down(self.up(features).relu())

    def after(self, encoder: nn.Module) -> nn.Sequential:
        """One module from inputs to adapted features. The encoder's output is pooled as ``extract`` pooled it."""
        return nn.Sequential(OrderedDict(encoder=Pooled(encoder), adapter=self))

    def save(self, path: str | Path) -> None:
        """Write a versioned safetensors file."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        write_whole(Path(path).expanduser(), save(tensors, {"kind": _KIND, "format": str(_FORMAT)}))

    @staticmethod
    def load(path: str | Path) -> "Adapter":
        """Read a file that ``save`` wrote."""
        advice = "Give a file that an adapter's save wrote."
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

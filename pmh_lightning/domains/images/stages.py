"""A network of timm's as a stage."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pmh_lightning._storage.stages import Stage


class TimmBackbone(Stage):
    """timm's ``architecture``, built with ``options``, with the given ``weights``. Nothing is downloaded."""

    def __init__(self, architecture: str, options: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        import timm  # only a model of images needs it

        if not timm.is_model(architecture) or ":" in architecture or {"checkpoint_path", "pretrained"} & set(options):
            raise ValueError(f"timm {timm.__version__} cannot build {architecture!r} from these options")
        super().__init__(architecture=architecture, options=options)
        self.network = timm.create_model(architecture, pretrained=False, **options).eval().requires_grad_(False)
        self.network.load_state_dict(weights)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"weights": dict(self.network.state_dict())}

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

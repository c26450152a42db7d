from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import ByLayer


def domain_grams(
    stages: tuple[str, ...] = ("layer1", "layer2", "layer3"), rank: int = 64, rows: int = 512, refresh: int | None = 2
) -> ByLayer:
    """Make a nuisance from how Cityscapes' mean channels differ from GTA5's, at several stages of the network.

    All pixels of a crop move alike.

    Args:
        stages: The names of the submodules of the timm network. The default names are a ResNet's.
        rank: The number of directions to keep at each stage.
        rows: The number of GTA5's crops that are drawn.
        refresh: The number of epochs after which the estimate is made again, or None to keep it.

    Returns:
        A nuisance that the callback estimates when training starts.
    """
    gram = Estimated("domain_gram", target="target_dataloader", rank=rank, dim=1, rows=rows, refresh=refresh)
    return ByLayer({f"backbone.network.{stage}": gram for stage in stages})

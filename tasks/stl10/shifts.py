from torchvision.transforms import v2

from pmh_lightning.errors import require_number
from pmh_lightning.nuisance import Transform


def rotation(degrees: float = 180) -> Transform:
    """Make a nuisance that turns each image by an angle of its own, and leaves the corners black.

    Args:
        degrees: The largest angle, in either direction.

    Returns:
        The nuisance.
    """
    require_number("degrees", degrees, positive=True, at_most=180)
    return Transform(v2.RandomRotation(degrees, v2.InterpolationMode.BILINEAR), per_row=True)

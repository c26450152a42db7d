from pmh_tasks.cifar10.data import MEAN, STD

from pmh_lightning.nuisance import InPixels, Isotropic


def pixel_noise(sigma: float = 0.1) -> InPixels:
    """Make a nuisance that adds Gaussian noise to CIFAR-10's pixels, and then clamps them to [0, 1].

    Args:
        sigma: The standard deviation of the noise, for pixels that run from 0 to 1.

    Returns:
        The nuisance, for normalised images.
    """
    return InPixels(Isotropic(sigma), mean=MEAN, std=STD, clamp=(0, 1))

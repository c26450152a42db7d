from pmh_tasks.cifar10.data import MEAN, STD

from pmh_lightning.nuisance import InPixels, Isotropic


def pixel_noise(sigma: float = 0.1) -> InPixels:
    """Gaussian noise on the pixels, which are then clamped to [0, 1].

    Args:
        sigma: Its standard deviation, for pixels that run from 0 to 1.
    """
    return InPixels(Isotropic(sigma), mean=MEAN, std=STD, clamp=(0, 1))

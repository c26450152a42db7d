"""The guess that looks at no input, which every model should beat."""

from pmh_lightning._storage.stages import Constant
from pmh_lightning.arms.arm import DirectArm, Fit
from pmh_lightning.arms.samples import Samples

_FEWEST_LABELS = 5


def constant(samples: Samples) -> Fit:
    """The classes' shares or the mean: the deployment's, where it has some labels."""
    y = samples.labelled[1] if len(samples.labelled[1]) >= _FEWEST_LABELS else samples.source[1]
    if samples.classes is None:
        return Fit(Constant(y.mean()[None]))
    return Fit(Constant((y.bincount(minlength=samples.classes) + 0.5).log()))


CONSTANT = DirectArm(
    name="constant", description="the commonest class or the mean, for every sample", is_control=True, fit=constant
)

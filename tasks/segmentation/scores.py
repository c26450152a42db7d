from collections.abc import Sequence

from pmh_tasks.segmentation.scenes import CLASSES, VOID
from pmh_tasks.vision.gathered import Gathered
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix


class Overlaps(Gathered):
    """Intersection over union, of pixels counted over the whole set. A class that is neither present nor predicted has
    none, and is left out of the means, as in Cityscapes' own scripts.
    """

    def __init__(self, rare_classes: Sequence[str], classes: Sequence[str] = CLASSES) -> None:
        super().__init__("intersections", "unions")
        self._rare, self._classes = list(map(classes.index, rare_classes)), classes

    def add_image(self, row: Tensor, predicted: Tensor, classes: Tensor) -> None:
        counts = multiclass_confusion_matrix(
            predicted[None], classes[None].long(), len(self._classes), ignore_index=VOID, validate_args=False
        )
        self.update(row[None], counts.diag()[None], (counts.sum(dim=0) + counts.sum(dim=1) - counts.diag())[None])

    def compute(self) -> dict[str, Tensor]:
        intersections, unions = (column.sum(dim=0) for column in self.gathered()[1:])
        iou = intersections / unions
        scores = {"miou": iou.nanmean(), "rare_miou": iou[self._rare].nanmean()}
        each = zip(self._classes, iou, strict=True)
        return scores | {f"iou_{name}": value for name, value in each if not value.isnan()}

"""The recommended model for two tables with classes. It adapts only as far as the deployment's rows show a need to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning._storage.stages import Chain, Rescale, Stage
from pmh_lightning.arms.arm import Fit
from pmh_lightning.arms.samples import Samples
from pmh_lightning.domains.tables import rivals
from pmh_lightning.domains.tables.distillation import without_rows
from pmh_lightning.domains.tables.ensemble import agreement_within, ensemble
from pmh_lightning.domains.tables.scaling import own_scales, standardising, unskewing
from pmh_lightning.domains.tables.shapes import ShapeTest, shape_tests
from pmh_lightning.domains.tables.shares import (
    nearest_mixture,
    row_weights,
    shares_along_the_line,
    shares_by_likelihood,
    shares_of,
)

_MOST_ROWS_COMPARED = 10_000
#: How far the guesses are drawn to the expected shares: while those are in doubt, and once the guesses bear them out.
_LOOSE, _FIRM = 0.3, 0.6
#: Changes in the guessed shares, as shares of the rows. Below the first, the guesses bear the expected shares out. A
#: refit needs the second from sure guesses and the third from others, since a model's errors move the shares too.
_SMALL_CHANGE, _CLEAR_CHANGE, _LARGE_CHANGE = 0.15, 0.25, 0.35
_MOST_REFITS = 3
#: Guesses on which the two members agree this far beyond chance give the shares. Others would feed on their errors.
_SURE = 0.8
#: With two classes, so much of a move that other shares could explain is left uncorrected.
_DOUBT = 0.35
#: No class is ruled out. It keeps this much of its share in the source, in the ensemble and in the linear model.
_FLOOR, _LINEAR_FLOOR = 0.02, 0.2


def adapted(samples: Samples, pmh: float = 1.0) -> Fit:
    """``pmh`` multiplies the weight of the ensemble's penalties."""
    assert samples.classes is not None
    some = samples.at_most(_MOST_ROWS_COMPARED)
    root = unskewing(some.source[0], some.deployment)
    unskewed_source, unskewed_deployment = root(some.source[0]), root(some.deployment)
    front = Chain(root, standardising(unskewed_source))
    x, y, there = front(some.source[0]), some.source[1], front(some.deployment)
    nearest, is_explained = nearest_mixture(x, y, there, samples.classes)
    tests = shape_tests(x, y, there, samples.classes)
    if is_explained and not any(test.speaks_for_a_shift(nearest) for test in tests):
        return _for_unshifted_inputs(samples, front, pmh)

    prior, found = shares_of(y, samples.classes), (test.clearly_better_shares(nearest) for test in tests)
    by_shape = next((shares for shares in found if shares is not None), None)
    doubted = shares_along_the_line(x, y, there) if samples.classes == 2 and by_shape is None else None

    def fit(centred_on: Tensor, expected: Tensor, balance: float) -> Stage:
        """The deployment gets the mean and the spread that the source would have with the shares ``centred_on``."""
        centred_on = centred_on if doubted is None else centred_on.lerp(doubted, _DOUBT)
        weights = row_weights(y, centred_on.lerp(prior, _FLOOR))
        scales = own_scales(unskewed_source, unskewed_deployment, weights)
        fronts = Chain(root, scales[0]), Chain(root, scales[1])
        return ensemble(samples, *fronts, expected.lerp(prior, _FLOOR), balance, pmh)

    model = _refitted(fit, prior if by_shape is None else by_shape, some, tests, is_in_doubt=doubted is not None)
    finding = (
        "The deployment's inputs have shifted by more than chance and other class shares could explain, so the model "
        "corrects them."
    )
    return Fit(without_rows(model), finding, _guesses(model, some).mean(dim=0).tolist())


def _refitted(
    fit: Callable[[Tensor, Tensor, float], Stage],
    start: Tensor,
    samples: Samples,
    tests: list[ShapeTest],
    *,
    is_in_doubt: bool,
) -> Stage:
    """Fits again with the shares that the model finds, as far as its guesses deserve that trust."""
    shares, model = start, fit(start, start, _LOOSE)
    for refit in range(_MOST_REFITS):
        found, is_sure = _guesses(model, samples).mean(dim=0), agreement_within(model, samples.deployment) >= _SURE
        change = (found - shares).abs().sum() / 2
        if not is_sure and (refit > 0 or is_in_doubt):
            break
        if refit == 0 and change < _SMALL_CHANGE:
            return fit(start, start, _FIRM)
        if change < (_SMALL_CHANGE if refit > 0 else _CLEAR_CHANGE if is_sure else _LARGE_CHANGE):
            break
        # A model's errors would confirm themselves, so the shape of the rows must agree.
        if not tests or not tests[0].prefers(found.lerp(start, _FLOOR), shares):
            break
        shares, model = found, fit(found, found if is_sure else start, _LOOSE)
    return model


def _for_unshifted_inputs(samples: Samples, front: Stage, pmh: float) -> Fit:
    """The plain linear model, told of the shares if they have changed. With labels to learn from, the ensemble."""
    assert samples.classes is not None
    model, prior = rivals.linear(samples).model, shares_of(samples.source[1], samples.classes)
    shares = shares_by_likelihood(model(samples.deployment), prior)
    finding = "Neither the inputs nor the class shares differ from the source's by more than chance"
    if shares is not None:
        finding = "The class shares differ from the source's, and they explain how the inputs differ"
        model = Chain(model, Rescale(torch.ones_like(prior), (shares.lerp(prior, _LINEAR_FLOOR) / prior).log()))
    is_like_source = shares is None and len(samples.deployment) >= rivals.FEWEST_ROWS_TO_BE_ALIKE
    shares = prior if shares is None else shares
    if len(samples.labelled[1]):
        model = without_rows(ensemble(samples, front, front, shares.lerp(prior, _FLOOR), _LOOSE, pmh))
    return Fit(model, f"{finding}, so the model corrects no input.", shares.tolist(), is_like_source)


def _guesses(model: Stage, samples: Samples) -> Tensor:
    """Each deployment row's class, as probabilities. The ensemble's are sharpened, as they are flatter than is due."""
    known = F.one_hot(samples.labelled[1], samples.classes or -1).float()
    return torch.cat([known, (3 * model(samples.unlabelled)).softmax(dim=1)])

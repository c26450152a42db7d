"""Self-training and PMH along each class's move, in a linear and in a kernel model.

Both models guess the deployment's classes, learn from their guesses, and guess again. The nuisance is each class's move
from the source to the deployment, by the latest guesses. The settings were chosen on half of the benchmark's pairs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning._storage.stages import Affine, Chain, Ensemble, Stage
from pmh_lightning.arms.samples import Samples
from pmh_lightning.domains.tables.shares import row_weights, shares_of
from pmh_lightning.domains.tables.stages import Similarities, UnitLength

_LINEAR_ROWS, _LINEAR_ROUNDS, _LINEAR_PMH = 10_000, 4, 0.05
_RIDGE_A_COLUMN = 2e-4
#: The kernel's cost grows with the cube of its rows.
_KERNEL_ROWS, _KERNEL_ROUNDS, _KERNEL_PMH = 1_200, (4, 5), 20.0
_COMPONENTS, _SHARPNESS = 64, 3.0
#: With fewer rows for each component, the components would span single rows, and the guesses would go astray.
_ROWS_A_COMPONENT = 8
_NOISE_OF_LABELS, _NOISE_OF_GUESSES = 0.3, 1.0
_GUESSING_TEMPERATURE = 0.3
#: How sure the kernel model is, and how much it counts in the ensemble beside the linear one.
_SPREAD_OF_LOGITS, _KERNEL_VOTE = 1.25, 1.5
#: What a deployment row with a label counts for in the kernel model, in source rows.
_LABEL_WEIGHT = 4.0


@dataclass(frozen=True)
class _Rows:
    """The source's rows, then the deployment's with labels, and then those without. ``known`` is one-hot.

    ``shares`` are the classes' that are expected in the deployment. ``balance`` is how far the guesses are drawn to
    them, from 0 to 1. At 0, one class can swallow the others.
    """

    x: Tensor
    known: Tensor
    sources: int
    shares: Tensor
    balance: float

    @property
    def prior(self) -> Tensor:
        return shares_of(self.known.argmax(dim=1), len(self.shares))

    def by_kind(self, source: float, labelled: float, unlabelled: float) -> Tensor:
        """One of the three values for each row."""
        counts = torch.tensor([self.sources, len(self.known) - self.sources, len(self.x) - len(self.known)])
        return torch.tensor([source, labelled, unlabelled]).repeat_interleave(counts)


def ensemble(
    samples: Samples, for_source: Stage, for_deployment: Stage, shares: Tensor, balance: float, pmh: float
) -> Stage:
    """The model for the deployment's rows. ``pmh`` multiplies the weight of both members' penalties.

    The two stages bring each side's rows to one scale. The kernel model's centres are the rows themselves, so the
    result must pass through ``without_rows`` before it is stored.
    """

    def rows(most: int) -> _Rows:
        some = samples.at_most(most)
        known = F.one_hot(torch.cat([some.source[1], some.labelled[1]]), len(shares)).float()
        x = torch.cat([for_source(some.source[0]), for_deployment(some.deployment)])
        return _Rows(x, known, len(some.source[1]), shares, balance)

    members = [_linear(rows(_LINEAR_ROWS), pmh * _LINEAR_PMH), _kernel(rows(_KERNEL_ROWS), pmh * _KERNEL_PMH)]
    return Chain(for_deployment, Ensemble(members, [1.0, _KERNEL_VOTE]))


def agreement_within(model: Stage, x: Tensor) -> float:
    """How often the members of an ``ensemble`` give the same class, from 0 for chance to 1 for always."""
    rows = model.get_submodule("stages.0")(x)
    first, second = (member(rows) for member in model.get_submodule("stages.1.members").children())
    chance = 1 / first.shape[1]
    return (float((first.argmax(dim=1) == second.argmax(dim=1)).float().mean()) - chance) / (1 - chance)


def class_moves(x: Tensor, classes: Tensor, sources: int) -> Tensor:
    """Rows ``(classes, d)`` whose outer products sum to the second moment of each class's move.

    The first ``sources`` rows of ``x`` are the source's, and ``classes`` holds each row's probabilities.
    """
    before, after = classes[:sources], classes[sources:]
    means = [F.normalize(p, p=1, dim=0).T @ rows for p, rows in ((before, x[:sources]), (after, x[sources:]))]
    return (means[1] - means[0]) * (after.mean(dim=0) * before.any(dim=0)).sqrt()[:, None]


def _linear(rows: _Rows, pmh: float) -> Stage:
    x, known = rows.x, len(rows.known)
    # The deployment's labels together count as much as the source's, and so would a guess for each of its rows.
    weights = rows.by_kind(
        1, max(rows.sources / max(known - rows.sources, 1), 1), rows.sources / (len(x) - rows.sources)
    )
    weights[: rows.sources] = rows.sources * row_weights(rows.known[: rows.sources].argmax(dim=1), rows.shares)
    model = Affine(torch.zeros(len(rows.shares), x.shape[1]), rows.shares.log())
    model = logistic(x[:known], rows.known, weights[:known], x[:0], model, steps=40)
    for _ in range(_LINEAR_ROUNDS):
        classes = torch.cat([rows.known, (2 * model(x[known:])).softmax(dim=1)])
        model = logistic(x, classes, weights, pmh**0.5 * class_moves(x, classes, rows.sources), model, steps=20)
    return model


def logistic(x: Tensor, classes: Tensor, weights: Tensor, nuisance: Tensor, start: Affine, steps: int) -> Affine:
    """Fits to the probabilities ``classes``, under PMH's exact penalty for a linear model, ½‖W nuisanceᵀ‖²."""
    weight, bias = (value.clone().requires_grad_() for value in (start.weight, start.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(F.linear(x, weight, bias), classes, reduction="none") @ weights / weights.sum()
        total = fit + (_RIDGE_A_COLUMN * x.shape[1] * weight.square().sum() + (weight @ nuisance.T).square().sum()) / 2
        total.backward()
        return total

    optimizer.step(loss)
    return Affine(weight, bias)


def _kernel(rows: _Rows, pmh: float) -> Stage:
    """Kernel ridge regression on the top components. A row's class is guessed with that row left out."""
    known, prior, unit = len(rows.known), rows.prior, F.normalize(rows.x, dim=1)
    components = _components(unit)
    x = F.normalize(unit @ components.T, dim=1)
    noise = rows.by_kind(_NOISE_OF_LABELS, _NOISE_OF_LABELS / _LABEL_WEIGHT, _NOISE_OF_GUESSES)
    scores = Similarities(x[:known], _SHARPNESS)(x[known:]) @ _inverse(x[:known], noise[:known]) @ (rows.known - prior)
    for rounds in _KERNEL_ROUNDS:
        moves = class_moves(x, torch.cat([rows.known, _guesses(scores, rows.shares, rows.balance)]), rows.sources)
        shrink = _inverse_root(torch.eye(x.shape[1]) + pmh * moves.T @ moves)
        centres = F.normalize(x @ shrink, dim=1)
        inverse = _inverse(centres, noise)
        for _ in range(rounds):
            targets = torch.cat([rows.known, _guesses(scores, rows.shares, rows.balance)]) - prior
            coefficients = inverse @ targets
            left_out = targets - coefficients / inverse.diag()[:, None]
            scores = left_out[known:]
    to_logits = _SPREAD_OF_LOGITS / left_out[rows.sources :].std().clamp_min(1e-6)
    return Chain(
        Affine(shrink @ components, torch.zeros(len(shrink))),
        UnitLength(),
        Similarities(centres, _SHARPNESS),
        Affine(to_logits * coefficients.T, rows.shares.log()),
    )


def _components(x: Tensor) -> Tensor:
    """The top right singular vectors, from the smaller of the two Gram matrices."""
    if len(x) >= x.shape[1]:
        return torch.linalg.eigh(x.T @ x).eigenvectors.T[-_COMPONENTS:]
    count = min(_COMPONENTS, max(len(x) // _ROWS_A_COMPONENT, 2))
    return F.normalize(torch.linalg.eigh(x @ x.T).eigenvectors.T[-count:] @ x, dim=1)


def _inverse(x: Tensor, noise: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(Similarities(x, _SHARPNESS)(x) + noise.diag()))


def _inverse_root(matrix: Tensor) -> Tensor:
    """On inputs that are multiplied by this, a plain norm of the weights is the norm under ``matrix``."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.rsqrt() @ vectors.T


def _guesses(scores: Tensor, prior: Tensor, balance: float) -> Tensor:
    if len(scores) < 2:
        return (scores / _GUESSING_TEMPERATURE + prior.log()).softmax(dim=1)
    logits, offsets = scores / scores.std().clamp_min(1e-6) / _GUESSING_TEMPERATURE + prior.log(), 0 * prior
    for _ in range(10):
        shares = (logits + offsets).softmax(dim=1).mean(dim=0).clamp_min(1e-9)
        offsets = balance * (offsets + (prior / shares).log())
    return (logits + offsets).softmax(dim=1)

"""A real second view of each sample as the nuisance, against steps that are written by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback, estimate
from pmh_lightning.callbacks import LayerOutput
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic, SecondView
from pmh_lightning.study import study
from tests.callbacks.test_schemes import schemes, written_out
from tests.support import (
    EXACT,
    ByHand,
    History,
    Net,
    assert_same_training,
    batches,
    exact,
    fit,
    loader,
    rows,
    squared_distance,
    weights,
    wobble,
)

X, Y = rows()


def viewing(scheme="mixed", **view):
    return PMHCallback(SecondView(**view), scheme=scheme, **EXACT)


class WithView(Net):
    def training_step(self, batch, batch_idx):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch[:2]
        return F.cross_entropy(self(x), y)


@schemes
@pytest.mark.parametrize("key", [2, "other", {"x": "other"}])
def test_a_view_in_the_batch_trains_as_a_hand_written_penalty(key, scheme):
    samples = [
        (x, y, wobble(x)) if key == 2 else {"y": y, "other": wobble(x), "x": x} for x, y in zip(X, Y, strict=True)
    ]
    assert_same_training(fit(WithView(), viewing(scheme, key=key), data=DataLoader(samples, 8)), fit(ByHand(scheme)))


@schemes
def test_a_function_of_the_sample_shares_batch_norms_statistics_between_the_views(scheme):
    view, data = viewing(scheme, fn=lambda sample: (wobble(sample[0]), sample[1])), loader(16, 16)
    found, expected = (fit(Net(nn.BatchNorm1d(8)), callback, data=data) for callback in (view, exact(scheme)))
    assert_same_training(found, expected, 1e-5)


def test_one_batch_in_four_is_seen_in_its_second_view_and_its_penalty_makes_up_for_the_others():
    def by_hand(net, x, y):
        if net.global_step % 4:
            return F.cross_entropy(net(x), y)
        return F.cross_entropy(net(wobble(x)), y) + 2.8 * squared_distance(
            net.backbone(x).detach(), net.backbone(wobble(x))
        )

    callback, data = (
        PMHCallback(SecondView(2), **EXACT | {"fraction": 0.25}),
        DataLoader(TensorDataset(X, Y, wobble(X)), 4),
    )
    found = fit(WithView(), callback, data=data, max_epochs=1)
    assert_same_training(found, fit(written_out(by_hand), data=loader(32, 4), max_epochs=1))


@pytest.mark.parametrize("kind", ["tensors", "loader"])
def test_pairs_without_labels_add_their_own_penalty(kind):
    a = rows(8, seed=3)[0]
    pairs = (a.numpy(), wobble(a).numpy()) if kind == "tensors" else DataLoader(TensorDataset(a, wobble(a)), 8)

    def by_hand(net, x, y):
        return F.cross_entropy(net(x), y) + 0.7 * squared_distance(net.backbone(a), net.backbone(wobble(a)))

    assert_same_training(fit(Net(), viewing("paired", pairs=pairs)), fit(written_out(by_hand)))


class Reader(Net):
    """Takes raw texts, and gives a vector for each letter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = Letters()

    def training_step(self, batch, batch_idx):
        return self.loss_and_features(*batch)[0]

    def loss_and_features(self, texts, y):
        tokens = tokenized(texts)
        mask = tokens["attention_mask"][..., None]
        features = (self.backbone(**tokens) * mask).sum(1) / mask.sum(1)
        return F.cross_entropy(self.head(features), y), features


class Letters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(128, 6), nn.Linear(6, 8)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embedding(input_ids)).tanh()


def tokenized(texts):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(list(map(ord, text))) for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


TEXTS = ["a cat", "the dogs", "no", "a long one", "birds", "it is"]
TYPOS = [text[1:] + "zzz" * len(text) for text in TEXTS]


@pytest.mark.parametrize("kind", ["fn", "pairs"])
def test_views_of_another_length_are_compared_without_their_padding(kind):
    class Written(Reader):
        def training_step(self, batch, batch_idx):
            (loss, clean), (_, moved) = (self.loss_and_features(texts, batch[1]) for texts in (TEXTS, TYPOS))
            return loss + 0.7 * squared_distance(clean, moved)

    data = DataLoader(list(zip(TEXTS, torch.arange(6) % 3, strict=True)), 6)
    views = {
        "fn": lambda sample: (TYPOS[TEXTS.index(sample[0])], sample[1]),
        "pairs": DataLoader(list(zip(TEXTS, TYPOS, strict=True)), 6),
    }
    assert_same_training(fit(Reader(), viewing("paired", **{kind: views[kind]}), data=data), fit(Written(), data=data))


@pytest.mark.parametrize("arm", ["isotropic", "wrong", "signal"])
def test_a_control_has_the_energy_of_the_real_difference(arm):
    callback = PMHCallback(SecondView(fn=lambda sample: (wobble(sample[0]), sample[1])), arm=arm, **EXACT)
    fit(Net(), callback, history := History(), data=loader(32, 32), max_epochs=1)
    drawn = callback._training.arm.current.sample(X.repeat(500, 1)).square().sum(1).mean()
    assert float(drawn) == pytest.approx(float(squared_distance(X, wobble(X))), rel=0.05)
    assert min(history["penalty"]) > 0


def test_a_study_compares_a_second_view_with_its_controls(tmp_path):
    view = SecondView(fn=lambda sample: (sample[0] + 3 * torch.randn(()) * torch.eye(6)[5], sample[1]))
    arms, options = ["erm", "augment", "matched", "wrong"], {"max_epochs": 5, "accelerator": "cpu"}
    result = study(
        Net, lambda: (loader(), loader()), view, out=tmp_path, seeds=1, arms=arms, pmh={"fraction": 1}, trainer=options
    )
    drift = {arm: by_seed[0] for arm, by_seed in result.values("drift").items()}
    assert min(drift, key=drift.get) == "matched"


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        (SecondView("typo"), {}, "has no entry 'typo'"),
        (SecondView(fn=lambda sample: sample), {}, "the same input for both views"),
        (SecondView(fn=lambda sample: sample[0]), {}, "given a tuple of 2 and returned a Tensor"),
        (SecondView(pairs=(X, X[:5])), {}, r"\[32, 5\] samples"),
        (SecondView(pairs=DataLoader(X, 4)), {}, r"must be \(first view, second view\)"),
        (SecondView(pairs=(X, X[:, :4])), {}, "not in samples or in width"),
        (SecondView(0), {"penalty": "jvp"}, "cannot be combined with `penalty='jvp'`"),
        (SecondView(0) + Isotropic(1), {}, "cannot be summed"),
    ],
)
def test_a_view_that_cannot_work_is_refused_before_any_update(view, options, message):
    net = Net()
    with pytest.raises(PMHError, match=message):
        fit(net, PMHCallback(view, **options))
    assert torch.equal(weights(net), weights(Net()))


def test_a_function_needs_samples_to_draw():
    with pytest.raises(PMHError, match="name it as `key`"):
        fit(Net(), viewing(fn=wobble), data=batches((X, Y)))


def test_rewrites_are_read_from_a_tokenisers_output_and_never_as_ids():
    model, (first, second) = Letters(), map(tokenized, (TEXTS, TYPOS))
    found = estimate.from_rewrites(first, [second], rank=5, features=LayerOutput(model, "embedding", dim=-1))
    means = [
        torch.stack([model.embedding(torch.tensor(list(map(ord, t)))).mean(0) for t in ts]) for ts in (TEXTS, TYPOS)
    ]
    expected = torch.linalg.svdvals((means[1] - means[0]).detach() / 6**0.5)[:5]
    torch.testing.assert_close(found.sigma, expected, atol=1e-4, rtol=1e-3)
    for originals in (first, first["input_ids"]):
        with pytest.raises(PMHError, match="token ids"):
            estimate.from_rewrites(originals, [originals])
    with pytest.raises(PMHError, match="padding=True"):
        estimate.from_rewrites({"input_ids": [[1], [2, 3]]}, [second])

"""The callbacks that use the deployment's rows, each against a module that has it written out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning import PMHCallback, estimate
from pmh_lightning.callbacks import AdaptiveBatchNorm, JointTraining, SelfTraining
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated
from pmh_lightning.study import StudyResult
from tests.study.test_study import run
from tests.support import ByHand, Net, assert_same_training, exact, fit, rows

THERE, LABELS = 2 * rows(8, seed=1)[0] + 1, rows(8, seed=1)[1]
NO_LABELS = torch.full((8,), -1)


def loss_of_surer_halves(logits):
    losses, guesses = -logits.log_softmax(dim=1).max(dim=1).values, logits.argmax(dim=1)
    by_class = (losses[guesses == label].sort().values for label in guesses.unique())
    return torch.cat([own[: (len(own) + 1) // 2] for own in by_class]).mean()


def test_self_training_adds_the_loss_of_each_classs_surer_guesses_after_its_warm_up():
    class Written(Net):
        def training_step(self, batch, batch_idx):
            guessed = 0.5 * loss_of_surer_halves(self(THERE)) * (self.global_step >= 2)
            return super().training_step(batch, batch_idx) + guessed

    callback = SelfTraining((THERE, NO_LABELS), weight=0.5, warmup=0.5)
    assert_same_training(fit(Net(), callback, max_steps=4), fit(Written(), max_steps=4))


def test_pmh_and_self_training_add_up():
    class Written(ByHand):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + loss_of_surer_halves(self(THERE))

    assert_same_training(fit(Net(), exact(), SelfTraining(THERE, warmup=0)), fit(Written("mixed")))


def test_joint_training_adds_the_modules_own_loss_on_the_labelled_rows():
    class Written(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + F.cross_entropy(self(THERE), LABELS)

    assert_same_training(fit(Net(), JointTraining((THERE, LABELS))), fit(Written()))


def test_batch_norm_ends_with_the_statistics_that_torch_estimates_on_the_deployment():
    found = fit(Net(nn.BatchNorm1d(8)), AdaptiveBatchNorm((THERE, NO_LABELS), batches=2))
    expected = fit(Net(nn.BatchNorm1d(8)))
    torch.optim.swa_utils.update_bn([THERE], expected)
    torch.testing.assert_close(found.eval()(THERE), expected.eval()(THERE))
    with pytest.raises(PMHError, match="has no BatchNorm"):
        fit(Net(), AdaptiveBatchNorm(THERE))


def test_class_moves_are_estimated_from_the_models_guesses_where_labels_lack():
    (x, y), there = rows(), 2 * rows(40, seed=1)[0] + 1
    labels = torch.where(torch.arange(40) < 10, rows(40, seed=1)[1], -1)
    callback = PMHCallback(Estimated("class_moves", target=(there, labels)), arm="augment")
    fit(Net(), callback, max_steps=1)
    classes = torch.where(labels < 0, Net()(there).argmax(dim=1), labels)
    moves = [(there[classes == c].mean(0) - x[y == c].mean(0), (classes == c).float().mean()) for c in range(3)]
    found = callback.estimate.basis * callback.estimate.sigma[:, None]
    torch.testing.assert_close(found.T @ found, sum(share * move.outer(move) for move, share in moves))
    assert len(estimate.from_class_moves((x, y), (there, classes)).basis) == 3


def test_a_default_study_has_the_rivals_that_its_model_and_its_estimate_call_for():
    nuisance = Estimated("domains", target=(THERE, LABELS), options={"by_class": True}, rank=1)
    run(lambda: Net(nn.BatchNorm1d(8)), nuisance=nuisance, arms=None, seeds=1)
    result = StudyResult.load("out")
    assert result.arms[-4:] == ["augment_full", "self_training", "batch_norm", "labelled"]
    assert len({result.values("drift")[arm][0] for arm in ("erm", "augment", *result.arms[-4:])}) == 6
    with pytest.raises(PMHError, match="batch_norm needs a model with BatchNorm"):
        run(nuisance=nuisance, arms=["batch_norm"], out="other")

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic, Subspace
from tests.support import (
    EXACT,
    ByHand,
    Net,
    Recorded,
    assert_same_training,
    exact,
    fit,
    loader,
    rows,
    squared_distance,
    trainer,
    weights,
    wobble,
)

SPARE = rows(12, seed=7)[0]


def whole(x=SPARE):
    """Each batch holds every row, so a hand-written step need not repeat the draw."""
    return DataLoader(TensorDataset(x), batch_size=len(x))


class WithSpareRows(ByHand):
    def training_step(self, batch, batch_idx):
        loss, penalty = self.loss_and_penalty(*batch)
        clean = self.backbone(SPARE)
        spare = squared_distance(clean.detach() if self.scheme == "mixed" else clean, self.backbone(wobble(SPARE)))
        return loss + (penalty + 0.7 * spare) / 2


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}])
def test_training_matches_a_hand_written_step(scheme, options):
    found = fit(Net(), exact(scheme, unlabelled=whole()), **options)
    assert_same_training(found, fit(WithSpareRows(scheme), **options))
    assert not torch.allclose(weights(found), weights(fit(ByHand(scheme), **options)), atol=1e-4)


def test_the_exact_penalty_takes_the_jacobian_at_the_unlabelled_rows_too():
    direction = torch.eye(6)[:1]

    class WithJacobians(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            tangents = [torch.func.jvp(self.backbone, (r,), (direction.expand_as(r).clone(),))[1] for r in (x, SPARE)]
            return F.cross_entropy(self(x), y) + 0.7 * sum(t.square().sum(1).mean() for t in tangents) / 2

    callback = PMHCallback(Subspace(direction, 1.0), scheme="paired", penalty="exact", unlabelled=whole(), **EXACT)
    assert_same_training(fit(Net(), callback), fit(WithJacobians()))


def test_the_rows_leave_no_trace_but_the_penalty():
    """Not in BatchNorm's running statistics, the dropout masks or the data order."""

    def trained(**options):
        callback = PMHCallback(Isotropic(0.3), weight=0, **options)
        return fit(Net(nn.BatchNorm1d(8), nn.Dropout(0.3)), callback, data=loader(shuffle=True)).state_dict()

    torch.testing.assert_close(trained(unlabelled=5 + SPARE), trained())


@pytest.mark.parametrize("arm", ["erm", "augment"])
def test_arms_without_a_penalty_do_not_read_them(arm):
    assert_same_training(fit(Net(), exact(arm=arm, unlabelled=SPARE)), fit(Net(), exact(arm=arm)), atol=0)


def test_rows_that_the_datamodule_names_are_drawn_afresh_for_each_step():
    class Data(L.LightningDataModule):
        spare_set = TensorDataset(100 + rows(64, seed=3)[0])

        def train_dataloader(self):
            return loader()

    nuisance = Recorded(Isotropic(0.1))
    trainer(PMHCallback(nuisance, unlabelled="spare_set", fraction=1)).fit(Net(), Data())
    drawn = [x for x in nuisance.rows if x.min() > 50]
    assert [len(x) for x in drawn] == [8] * 8
    assert len(torch.cat(drawn).unique(dim=0)) > 32


def test_a_lone_row_that_a_stream_leaves_over_is_passed_by():
    def trained(batches):
        return fit(Net(nn.BatchNorm1d(8)), exact(unlabelled=batches))

    assert_same_training(trained([SPARE[:11], SPARE[11:]]), trained([SPARE[:11]]), atol=0)


def test_mistakes_are_named_before_the_first_step():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

    for module, given, message in [
        (Manual(), SPARE, "under manual optimisation"),
        (Net(), SPARE[:0], "`unlabelled`: it needs 1 or more samples, and it has 0"),
        (Net(), "spare_set", "`unlabelled`: neither the DataModule nor the module has 'spare_set'"),
        (Net(), SPARE[:, :5], r"`unlabelled`: .* shape \(5,\).* \(6,\)"),
        (Net(), SPARE.long(), r"`unlabelled`: .*int64, where the training samples have .*float32"),
        (Net(), whole(SPARE.index_fill(0, torch.tensor(3), torch.nan)), "`unlabelled`: a sample holds NaN"),
        (Net(), ["height", "width"], "`unlabelled`: it gave 'height' as a batch"),
    ]:
        with pytest.raises(PMHError, match=message):
            fit(module, exact(unlabelled=given))
        assert_same_training(module, Net(), atol=0)

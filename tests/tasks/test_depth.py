import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("timm")
pytest.importorskip("h5py")

from pmh_tasks.depth.data import NYUDepthData
from pmh_tasks.depth.model import DepthEstimator, scale_invariant_loss
from pmh_tasks.depth.scores import DepthErrors
from pmh_tasks.depth.shifts import photometric_directions
from sklearn.metrics import mean_absolute_percentage_error, root_mean_squared_error

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks import image_samples as samples
from tests.tasks.dense_samples import rooms, write_nyu_folders, write_nyu_labelled
from tests.tasks.image_samples import loaded
from tests.tasks.runs import studied

TINY = (
    f"{samples.TINY_RESNET} --model.pyramid_width 16 --data.root nyu --data.num_workers 0 "
    "--data.height 24 --data.width 32"
)


def nyu(**options):
    return loaded(NYUDepthData("nyu", **{"height": 48, "width": 64} | options))


@pytest.mark.parametrize("layout", ["labelled", "folders", "zip"])
def test_each_layout_gives_metres_that_fit_the_pixels_and_is_split_by_room(layout):
    (write_nyu_labelled if layout == "labelled" else write_nyu_folders)("nyu")
    if layout == "zip":
        shutil.make_archive("nyu/nyu_data", "zip", "nyu", "data")
        shutil.rmtree("nyu/data")
    data = nyu()
    assert [len(split) for split in (data.train_set, data.val_set, data.test_set)] == [15, 3, 6]
    np.testing.assert_allclose([data.test_set[row][1] for row in range(6)], rooms(24)[1][3::4], atol=6e-4)
    for image, depth, _ in (split[row] for split in (data.train_set, data.test_set) for row in range(len(split))):
        assert (image[0] / 25 - depth).abs().mean() < 0.1
    train, val = ({Path(s.path(row)).parent.name[:12] for row in range(len(s))} for s in (data.train_set, data.val_set))
    assert (len(train), len(val), train & val) == (5, 1, set())


def test_damaged_and_missing_files_are_named():
    with pytest.raises(PMHError, match=r"(?s)nyu does not exist.*splits\.mat"):
        nyu()
    write_nyu_labelled("nyu")
    labelled = Path("nyu/nyu_depth_v2_labeled.mat")
    labelled.write_bytes(labelled.read_bytes()[:9000])
    with pytest.raises(PMHError, match=r"labeled\.mat is not the whole labelled set"):
        nyu()
    Path("nyu/splits.mat").unlink()
    with pytest.raises(PMHError, match=r"has no splits\.mat"):
        nyu()
    write_nyu_folders("nyu")
    Path("nyu/data/nyu2_test/00003_depth.png").unlink()
    with pytest.raises(PMHError, match=r"00003_colors\.png has no depth map"):
        nyu()


def test_errors_are_scikit_learns_on_the_measured_pixels_of_the_crop():
    truth = 12 * torch.rand(3, 480, 640) * (torch.rand(3, 480, 640) > 0.2)
    truth[1], truth[2] = truth[1] / 2, 0
    predicted = 0.1 + truth * (0.5 + torch.rand_like(truth))
    metric = DepthErrors()
    metric.add_images(torch.arange(3), predicted, truth)
    expected = []
    for true, found in zip(truth[:2, 45:471, 41:601].numpy(), predicted[:2, 45:471, 41:601].numpy(), strict=True):
        true, found = true[(true > 0) & (true <= 10)], found[(true > 0) & (true <= 10)].clip(max=10)
        close = np.mean(np.abs(np.log(found / true)) < np.log(1.25))
        expected.append([mean_absolute_percentage_error(true, found), root_mean_squared_error(true, found), close])
    scores = metric.compute()
    assert [scores[name] for name in ("abs_rel", "rmse", "delta1")] == pytest.approx(np.mean(expected, 0), rel=1e-4)


def test_the_loss_halves_an_error_of_scale_and_ignores_holes():
    truth = 1 + torch.rand(2, 4, 4)
    log_predicted = (truth.log() + 0.3).requires_grad_()
    truth[0, 0] = 0
    (loss := scale_invariant_loss(log_predicted, truth)).backward()
    assert loss.item() == pytest.approx(0.3**2 / 2)
    assert torch.equal(log_predicted.grad == 0, truth == 0)


def test_the_photometric_directions_of_grey_images_are_one_flat_field():
    wanted = photometric_directions(rank=1)
    grey = torch.full((50, 3, 4, 4), 100, dtype=torch.uint8)
    found = wanted._estimator(grey, rank=1, **wanted.options)
    torch.testing.assert_close(found.basis.abs(), torch.full((1, 3, 4, 4), 48**-0.5))
    # Brightness and gamma move it, by about 29 and 28 steps. Contrast and saturation, the other half, do not.
    assert found.sigma.item() / 48**0.5 == pytest.approx(28.5 / 2**0.5, rel=0.15)
    assert repr(wanted) != repr(photometric_directions(0.4, rank=1))


def test_two_processes_score_as_one_does():
    write_nyu_folders("nyu", 20)
    model, data = (
        DepthEstimator("test_resnet", pretrained=False, pyramid_width=8),
        nyu(batch_size=2, shifts=["dusk_0.5"]),
    )
    assert samples.scores_of_two_processes(model, data) == pytest.approx(samples.scores(model, data), abs=1e-3)
    assert samples.predictions(model, data)[0].shape == (2, 48, 64)


def test_a_study_learns_and_takes_a_lower_error_as_better():
    write_nyu_labelled("nyu")
    options = "--data.shifts [gamma_2] --data.batch_size 5 --trainer.max_epochs 8 --trainer.check_val_every_n_epoch 4"
    runs = studied("depth", f"{TINY} {options} --model.learning_rate 0.02 --pmh.nuisance.rank 2")
    assert runs["erm"]["clean"] < 0.25  # the model starts at about 0.5
    # So short a run is mostly luck: over four seeds, plain training ends at 0.15 to 0.33, and PMH at 0.21 to 0.27.
    assert runs["matched"]["clean"] < 0.3
    assert len({metrics["drift"] for metrics in runs.values()}) == 3
    assert not StudyResult.load("out").higher_is_better

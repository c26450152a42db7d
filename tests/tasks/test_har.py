import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pmh_tasks.har import files
from pmh_tasks.har.data import HARData
from pmh_tasks.har.shifts import drifted

from pmh_lightning.errors import PMHError
from tests.tasks.har_sample import write_har
from tests.tasks.runs import studied

TRAIN = Path("har/UCI HAR Dataset/train")


def loaded(root="har", **options):
    data = HARData(root, **{"val_subjects": 2} | options)
    data.prepare_data()
    data.setup("fit")
    return data


@pytest.mark.parametrize("layout", ["folder", "saved again", "zip", "zip in a zip"])
def test_each_layout_gives_the_windows_that_were_written(layout):
    written = write_har("har", windows=1)
    root = "har"
    if layout == "saved again":
        for path in list(TRAIN.rglob("*.txt")):
            text = "\n\n".join("\t".join(line.split()) for line in path.read_text().splitlines())
            path.rename(path.with_name(path.name.upper())).write_text(text, "utf-8-sig")
    elif layout != "folder":
        root = Path(shutil.make_archive("inner/UCI HAR Dataset", "zip", root)).parent
        if layout == "zip in a zip":
            root = Path(shutil.make_archive("outer/human+activity+recognition+using+smartphones", "zip", root)).parent
    for windows, (signals, activities, subjects) in zip(files.read(Path(root)), written.values(), strict=True):
        np.testing.assert_allclose(windows.signals, signals, atol=1e-6)
        assert (windows.activities.tolist(), windows.subjects.tolist()) == (list(activities - 1), list(subjects))


def test_no_subject_is_in_two_splits_and_pairs_are_neighbours_that_do_not_overlap():
    write_har("har", windows=4)
    data = loaded()
    subjects = [split.tensors[2].unique().tolist() for split in (data.train_set, data.val_set, data.test_set)]
    assert (list(map(len, subjects)), sorted(s for own in subjects for s in own)) == ([6, 2, 2], list(range(1, 11)))
    assert len(data.earlier_set) == len(data.later_set) == 6 * 6 * 2
    for place, row in enumerate(data.earlier_set.indices):
        earlier, later = data.earlier_set[place], data.later_set[place]
        assert earlier[1:] == later[1:]
        assert torch.equal(torch.cat([earlier[0][:, 64:], later[0][:, :64]], dim=1), data.train_set[row + 1][0])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("y_train.txt", lambda text: "7" + text[1:], r"y_train.txt, row 1: the activity is 7"),
        ("y_train.txt", lambda text: text[2:], r"y_train.txt has 17 rows, but .*subject_train.txt has 18"),
        ("y_train.txt", lambda text: "activity\n" + text, r"y_train.txt is not a table.*no header"),
        ("y_train.txt", lambda text: "", r"y_train.txt has no numbers"),
        ("subject_train.txt", lambda text: "9" + text[1:], "subject 9 is in both"),
        ("Inertial Signals/body_gyro_z_train.txt", lambda text: text[:-99], "body_gyro_z_train.txt is not a table"),
        ("Inertial Signals/body_gyro_z_train.txt", lambda text: "nan" + text[16:], "row 1: a value is not finite"),
    ],
)
def test_a_damaged_file_is_named(name, change, message):
    write_har("har", train=(1, 2, 3), test=(9,), windows=1)
    (TRAIN / name).write_text(change((TRAIN / name).read_text()))
    with pytest.raises(PMHError, match=message):
        loaded()


def test_missing_data_is_explained():
    with pytest.raises(PMHError, match=r"(?s)nowhere does not exist.*Inertial Signals"):
        loaded("nowhere")
    write_har("har", train=(1, 2, 3), windows=1)
    with pytest.raises(PMHError, match="`val_subjects`: 2 of the 3"):
        loaded()
    shutil.rmtree(TRAIN / "Inertial Signals")
    with pytest.raises(PMHError, match=r"has no body_acc_x_train\.txt"):
        loaded()


def test_drift_leaves_gravity_constant_and_moves_it_by_the_stated_amounts():
    body, gravity = torch.randn(3, 128), torch.tensor([1.0, 0, 0])[:, None]
    moved = torch.stack([drifted(2, (torch.cat([body, body + gravity, 0 * body]),))[0] for _ in range(1000)])
    gravities = moved[:, 3:6] - moved[:, :3]
    assert gravities.std(dim=2).max() < 1e-5
    # Along gravity, the gain and the bias; across it, the tilt and the bias. A gyroscope at rest shows the bias.
    expected = [np.hypot(0.1, 0.1), *[np.hypot(np.radians(10), 0.1)] * 2, 0.1, 0.1, 0.1]
    assert torch.cat([gravities, moved[:, 6:]], dim=1)[..., 0].std(dim=0).tolist() == pytest.approx(expected, rel=0.1)


def test_a_study_learns_unseen_subjects_and_runs_the_control_arms():
    write_har("har")
    options = "--data.root=har --data.val_subjects=2 --data.drift_levels=[3] --model.width=16 --trainer.max_epochs=3"
    options += " --data.batch_size=16 --pmh.nuisance.rank=3 --trainer.limit_val_batches=0"
    runs = studied("har", options, ("erm", "matched", "signal"))
    assert min(runs[arm]["clean"] for arm in ("erm", "matched")) > 0.6
    assert runs["erm"]["shifted"] == runs["erm"]["shifted/drift_3"]
    assert len({metrics["drift"] for metrics in runs.values()}) == 3

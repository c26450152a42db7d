import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

pytest.importorskip("timm")

from pmh_tasks.chestxray.data import ChestXrayData
from pmh_tasks.chestxray.files import FINDINGS, read_findings
from pmh_tasks.chestxray.model import ChestXrayClassifier, FindingsAUROC

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import loaded, names, write_chestxray

TABLE = Path("nih/Data_Entry_2017_v2020.csv")
TINY = f"{samples.TINY_RESNET} --data.root nih --data.size 32 --data.batch_size 16"


def splits(root="nih", **options):
    data = loaded(ChestXrayData(root, size=28, **options))
    return data.train_set, data.val_set, data.test_set


@pytest.mark.parametrize("layout", ["publisher", "publisher's archives", "kaggle", "hugging face"])
def test_each_layout_gives_each_image_its_findings_in_the_official_split(layout):
    folder = "images" if layout == "publisher" else "images_00{}/images"
    findings = write_chestxray("nih/data", 8, lambda patient: folder.format(patient % 2 + 1))
    if layout == "kaggle":
        Path("nih/data", TABLE.name).rename("nih/data/Data_Entry_2017.csv")
    elif layout != "publisher":
        for part in list(Path("nih/data").glob("images_*")):
            shutil.make_archive(f"nih/data/images/{part.name}", "zip" if layout == "hugging face" else "gztar", part)
            shutil.rmtree(part)
    train, val, test = splits()
    assert names(test) == Path("nih/data/test_list.txt").read_text().split()
    assert sorted(names(train) + names(val)) == Path("nih/data/train_val_list.txt").read_text().split()
    for part in (train, val, test):
        assert part.columns[0].tolist() == [findings[name].tolist() for name in names(part)]
    for name, (image, *_) in zip(names(test), test, strict=True):
        assert (image[:, ::2, 0] > 135).tolist() == [findings[name].tolist()] * 3


@pytest.mark.filterwarnings("ignore:.*has no test_list")
@pytest.mark.parametrize(("has_lists", "counts"), [(True, [13, 2, 5]), (False, [14, 2, 4])])
def test_no_patient_is_in_two_splits(has_lists, counts):
    write_chestxray("nih")
    for path in [] if has_lists else list(Path("nih").glob("*_list.txt")):
        path.unlink()
    patients = [{name[:8] for name in names(part)} for part in splits()]
    assert list(map(len, patients)) == counts
    assert len(set.union(*patients)) == 20


def test_the_folds_test_each_image_once_and_train_on_other_patients():
    every, tested = write_chestxray("nih"), []
    for fold in range(5):
        parts = [names(part) for part in splits(fold=fold)]
        patients = [{name[:8] for name in part} for part in parts]
        assert (list(map(len, patients)), len(set.union(*patients))) == ([14, 2, 4], 20)
        tested += parts[2]
    assert sorted(tested) == sorted(every)


@pytest.mark.parametrize(("trained", "tested", "advice"), [(None, 0, "Leave it out"), (2, None, "Pass 2")])
def test_a_checkpoint_of_another_split_is_refused(trained, tested, advice):
    with pytest.raises(PMHError, match=advice):
        ChestXrayData(fold=tested).load_state_dict(ChestXrayData(fold=trained).state_dict())


@pytest.mark.parametrize("fold", [-1, 5, 1.5])
def test_a_fold_that_does_not_exist_is_refused(fold):
    with pytest.raises(PMHError, match="`fold`"):
        ChestXrayData(fold=fold)


def test_a_table_saved_by_a_spreadsheet_gives_the_same_findings():
    write_chestxray("nih", 4)
    header, *rows = TABLE.read_text().replace(",", ";").replace("Pleural_T", "pleural t").splitlines()
    Path("saved.csv").write_bytes("\r\n".join(["\ufeffNIH;;", header.upper(), *rows[::-1], rows[0], ";;;"]).encode())
    assert read_findings(Path("saved.csv")).equals(read_findings(TABLE))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (TABLE.name, "No Finding", "Covid", "row 2: Finding Labels is 'Covid'"),
        (TABLE.name, "No Finding", "", "row 2: Finding Labels is ''"),
        (TABLE.name, "No Finding,0,1", "No Finding,0,one", "row 2: Patient ID is 'one'"),
        (TABLE.name, "00000002_000", "00000001_000", "row 5: Image Index .* on one row only"),
        (TABLE.name, "00000002_000", "00000002_009", r"no row for 1 of the images.*00000002_000\.png"),
        (TABLE.name, "Patient ID", "Who", "needs a header that names"),
        ("test_list.txt", "00000004_000", "00000003_000", "some images of patient 3"),
        ("test_list.txt", "0000", "", "names none of the images"),
    ],
)
def test_a_mistake_in_the_files_is_named(file, old, new, message):
    write_chestxray("nih", 4)
    Path("nih", file).write_text(Path("nih", file).read_text().replace(old, new))
    with pytest.raises(PMHError, match=message):
        splits()


def test_missing_data_is_explained_and_a_part_of_it_is_used_only_if_asked():
    with pytest.raises(PMHError, match=r"(?s)nih does not exist.*nihcc.*train_val_list\.txt"):
        splits()
    write_chestxray("nih", 8, lambda patient: f"images_00{patient // 7 + 1}/images")
    shutil.rmtree("nih/images_002")
    with pytest.raises(PMHError, match=r"lacks 6 of the 24 images.*00000007_000\.png.*--data\.partial true"):
        splits()
    assert sum(map(len, splits(partial=True))) == 18
    Path("nih/images_001/images/00000004_002.png").write_bytes(b"\x89PNG")
    with pytest.raises(PMHError, match=r"00000004_002\.png is not a whole image"):
        splits(partial=True)


def test_auroc_is_scikit_learns_over_the_findings_that_occur():
    findings = (torch.rand(200, 14) < 0.3).float() * (torch.arange(14) < 13)
    logits = (20 + 2 * findings + 2 * torch.randn(200, 14)).round()  # with ties, and past float32's sigmoid
    metric = FindingsAUROC()
    for rows in [*torch.randperm(200).split(64), torch.arange(50)]:
        metric.update(rows, logits[rows], findings[rows])
    expected = roc_auc_score(findings[:, :13], logits[:, :13], average=None)
    by_name = {f"auroc_{name}": value for name, value in zip(FINDINGS, expected, strict=False)}
    assert metric.compute() == pytest.approx({"auroc": expected.mean(), **by_name})


def test_two_processes_score_as_one_does():
    write_chestxray("nih")
    model = ChestXrayClassifier("test_resnet", pretrained=False)
    data = ChestXrayData("nih", batch_size=4, size=32, shifts=["noise_0.1", "rotation_10"])
    found = samples.scores_of_two_processes(model, data)
    assert found == pytest.approx(samples.scores(model, data))
    assert found["test/worst_auroc"] == min(found["test/auroc/noise_0.1"], found["test/auroc/rotation_10"])
    chances, findings = torch.cat(samples.predictions(model, data)), data.test_set.columns[0]
    assert found["test/auroc_effusion"] == pytest.approx(roc_auc_score(findings[:, 2], chances[:, 2]))


def test_the_built_in_config_learns_and_is_tested_under_every_shift(capsys):
    write_chestxray("nih", 80)
    found = samples.fit_and_test("chestxray", f"{TINY} --trainer.max_epochs 8 --model.learning_rate 0.01", capsys)
    assert found["test/auroc"] > 0.7
    assert sum(name.startswith("test/auroc/") for name in found) == 13


def test_a_study_takes_the_worst_shift():
    write_chestxray("nih")
    options = "--data.shifts [noise_0.1,zoom_0.9] --trainer.max_epochs 1 --out out --seeds 1 --arms matched signal"
    samples.pmh("study", "chestxray", f"{TINY} {options}")
    metrics = StudyResult.load("out").runs[0].metrics
    assert metrics["shifted"] == np.min([metrics["shifted/noise_0.1"], metrics["shifted/zoom_0.9"]])

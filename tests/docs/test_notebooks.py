"""Every cell of every notebook runs as it is written, in this process, but for the sizes in ``_SMALLER``.

A notebook whose data set is absent runs on a generated sample in the same layout.
"""

import gzip
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import torch

from pmh_lightning.cli import main
from pmh_lightning.study import StudyResult
from tests.docs.commands import commands_in
from tests.docs.pages import NOTEBOOKS, ROOT
from tests.tasks.runs import REAL_DATA

_SMALLER = {"STEPS": 8, "TEST_IMAGES": 20, "TEST_SENTENCES": 32, "LAYERS": 1, "SIZE": 32, "EPOCHS": 8, "ROWS": 200}

pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


def run(name):
    """Returns the variables that the reader then has."""
    plt.switch_backend("agg")
    names = {}
    for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells:
        first, _, rest = cell.source.partition("\n")
        if cell.cell_type != "code":
            continue
        if first == "%%bash":
            for command in commands_in(rest):
                _run_command(command)
        elif first.startswith("%%writefile "):
            Path(first.split()[1]).write_text(rest, encoding="utf-8")
        else:
            exec(_sized(cell.source), names)
    assert plt.get_fignums()
    plt.close("all")
    return names


def _sized(code):
    for name, size in _SMALLER.items():
        code = re.sub(rf"^{name} = \d+$", f"{name} = {size}", code, flags=re.M)
    return code


def _run_command(command):
    if command[0] == "pmh":
        main(command[1:])
    else:
        assert command[0] == "python"
        subprocess.run([sys.executable, *command[1:]], check=True, timeout=600)


def assert_the_arms_trained_differently(results):
    assert list(results) == ["erm", "augment", "matched"]
    assert all(0 <= value <= 2 for scores in results.values() for value in scores.values())
    assert len({scores["drift"] for scores in results.values()}) == 3


def test_every_notebook_has_a_test():
    tested = re.findall(r'\brun\("(\w+)"\)', Path(__file__).read_text(encoding="utf-8"))
    assert {path.stem for path in NOTEBOOKS} == set(tested)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_small_with_the_outputs_of_one_whole_run(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert not [text for text in texts if re.search(r"(?<![\w./])/\w+/", text)], "An output holds an absolute path."
    assert path.stat().st_size < 200_000


def test_the_readers_own_module_withstands_the_light_that_it_was_told_of():
    accuracies = run("own_module")["accuracies"]
    assert accuracies["PMHCallback(nuisance)"][2] > accuracies["plain"][2] + 0.1
    assert accuracies["PMHCallback()"] != accuracies["plain"]


def test_a_diagnosis_shows_what_training_against_a_corruption_has_won():
    pytest.importorskip("torchvision")
    both = run("diagnosis")["both"]
    before, after = (
        both.value(model=name, test="corruption/occlusion", level=3, measure="score") for name in both.models
    )
    assert after > before
    assert Path("runs/diagnosis/report.html").exists()


def _generated_tablets(pandas):
    random, grid = np.random.default_rng(0), np.linspace(0, 1, 40)
    assay = random.normal(200, 20, 300)
    first = 0.01 * assay[:, None] * np.sin(3 * grid) + 0.01 * random.normal(size=(300, 40))
    second = first + random.normal(0.3, 0.1, (300, 1)) * grid + 0.01 * random.normal(size=(300, 40))
    for number, spectra in enumerate((first, second), 1):
        table = pandas.DataFrame(spectra, columns=range(600, 680, 2))
        table = table.assign(assay=assay, SampleType=np.repeat(["Train", "Validate", "Test"], [155, 40, 105]))
        table.to_csv(f"data/tablets/Pharma_Instrument{number}.csv", index=False)


def test_pairs_lower_the_error_on_the_second_instrument_and_onnx_agrees():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("onnxruntime")
    Path("data/tablets").mkdir(parents=True)
    for packed in (REAL_DATA / "tablets").glob("*.csv.gz"):
        Path("data/tablets", packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    if not (REAL_DATA / "tablets").exists():
        _generated_tablets(pandas)
    names = run("second_instrument")
    assert StudyResult.load("runs/tablets").recommendation.arm == "matched_linear"
    assert names["errors"]["model"] < 0.7 * names["errors"]["plain_model"]
    np.testing.assert_allclose(names["from_onnx"], pandas.read_csv("predictions.csv").prediction, rtol=1e-4)


def _images_of(style):
    if not (REAL_DATA / "pacs").exists():
        for index, image in enumerate(np.random.default_rng(0).random((100, 32, 32, 3))):
            Path(f"data/PACS/{style}/{index % 2}").mkdir(parents=True, exist_ok=True)
            plt.imsave(f"data/PACS/{style}/{index % 2}/{index}.png", image)
        return
    with tarfile.open(REAL_DATA / "pacs/pacs_96.tar.gz") as archive:
        images = [member for member in archive if member.isfile() and member.name.startswith(f"PACS/{style}/")]
        archive.extractall("data", images[:: len(images) // 200], filter="data")


def test_the_adapted_model_holds_the_sketches_statistics():
    pytest.importorskip("timm")
    _images_of("photo"), _images_of("sketch")
    names = run("deployment")
    normalise, network = names["model"].backbone
    sketches, photos = (
        (network.conv1(normalise(x)).mean(dim=(0, 2, 3)) - network.bn1.running_mean).norm()
        for x in (names["deployment"], torch.stack([image for image, _ in names["photos"]]))
    )
    assert sketches < photos or not (REAL_DATA / "pacs").exists()
    assert list(names["shares"]) == ["plain", "adapted", "true"]


def test_the_image_model_trains_and_both_loggers_get_the_penalty():
    pytest.importorskip("timm")
    _images_of("photo")
    names = run("images")
    assert_the_arms_trained_differently(names["results"])
    assert names["logs"]["pmh/penalty"].max() > 0
    assert any(b"pmh/penalty" in file.read_bytes() for file in Path("logs/board/matched").rglob("events.*"))


@pytest.fixture
def _sentences():
    pytest.importorskip("transformers")
    if (REAL_DATA / "sst2").exists():
        Path("data").symlink_to(REAL_DATA.resolve() / "sst2")
        return
    Path("data/SST-2").mkdir(parents=True)
    rows = [f"film number {index} is {['dreadful', 'splendid'][index % 2]}\t{index % 2}" for index in range(100)]
    for name in ("train", "dev"):
        Path(f"data/SST-2/{name}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))


@pytest.mark.usefixtures("_sentences")
def test_the_text_model_trains_on_its_second_view():
    assert_the_arms_trained_differently(run("text")["results"])


@pytest.mark.usefixtures("_sentences")
def test_hugging_faces_trainer_logs_a_penalty_that_changes_its_model():
    names = run("hugging_face")
    assert names["logs"]["pmh/penalty"].max() > 0
    assert not names["plain"].model.classifier.weight.equal(names["trainer"].model.classifier.weight)


def test_two_processes_train_a_model_that_withstands_the_light(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    results = run("several_gpus")["results"]
    del sys.modules["train"]
    assert results["matched"]["relit"] > max(0.85, results["erm"]["relit"] + 0.2)

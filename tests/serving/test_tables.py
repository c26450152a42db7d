"""From two tables to predictions, by the three commands."""

import json
import resource
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_wine

import pmh_lightning
from pmh_lightning.classical import MatchedRidge
from pmh_lightning.cli import main
from pmh_lightning.errors import DataWarning, PMHError
from pmh_lightning.study import StudyResult, export

pd = pytest.importorskip("pandas")
from pmh_lightning.domains.tables.data import TableData  # noqa: E402
from pmh_lightning.domains.tables.network import TableMLP  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")
SHORT = ["--seeds", "1", "--trainer.max_steps", "20", "--model.learning_rate", "0.02", "--model.width", "8"]
ARMS = ["erm", "projection", "boosting", "matched_linear", "projected_linear"]
CODES = ["--data.missing", "{ash: [-999]}"]
NAMES = ["3.10", "=cmd", "红"]


def wines():
    """Real measurements, with generated ids, cellars, gaps and a code. The deployment's alcohol is offset."""
    wine, random = load_wine(as_frame=True), np.random.default_rng(0)
    table = wine.data.iloc[:, :7].assign(grape=np.array(NAMES)[wine.target]).sample(frac=1, random_state=0)
    table = table.reset_index(drop=True)
    table.insert(0, "bottle_id", [f"{3 * row:05}" for row in table.index])
    table.insert(3, "cellar", random.choice(["North", "+", "-", None], len(table)))
    table.loc[::20, "ash"], table.loc[[115, 120], "magnesium"] = -999, None
    table.loc[110:, "alcohol"] += 2
    return table[:110], table[110:].reset_index(drop=True)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its training files are gone."""
    with chdir(tmp_path_factory.mktemp("wines")):
        for name, table in zip("ab", wines(), strict=True):
            table.to_csv(f"{name}.csv", index=False)
        main(["study", "a.csv", "b.csv", "--label", "grape", *CODES, "--out", "study", "--arms", *ARMS, *SHORT])
        for name in "ab":
            Path(f"{name}.csv").unlink()
        export("study", "first place", "erm")
        Path("first place").rename("model")
        return Path("study").absolute()


@pytest.fixture
def model(study):
    return pmh_lightning.load_model(study.parent / "model")


def predicted(study, path, *options):
    main(["predict", str(study.parent / "model"), path, "--out", "out.csv", "--overwrite", *options])
    return pd.read_csv("out.csv", dtype={"bottle_id": str, "prediction": str})


@pytest.mark.parametrize("arm", ARMS)
def test_an_export_predicts_what_its_run_did_in_the_study(arm, study):
    export(study, "model", arm)
    in_the_study = load_file(study / f"runs/{arm}-0/predictions.safetensors")["classes"]
    assert len(in_the_study.unique()) > 1
    found = pmh_lightning.load_model("model").predict(wines()[1]).prediction
    assert found.tolist() == [NAMES[number] for number in in_the_study]


def test_the_csv_has_each_rows_id_class_and_probabilities_and_its_text_stays_text(study, model):
    source, deployment = wines()
    source.to_csv("a.csv", index=False)
    deployment.to_csv("b.csv", index=False)
    (data := TableData("a.csv", "b.csv", "grape", missing={"ash": [-999]})).setup("fit")
    network = TableMLP.load_from_checkpoint(study / "runs/erm-0/last.ckpt")
    expected = network(data.predict_dataloader().dataset.tensors[0]).softmax(1).detach()

    table = predicted(study, "b.csv")
    assert list(table) == ["bottle_id", "prediction", *(f"probability_{name}" for name in NAMES)]
    assert table.bottle_id.tolist() == deployment.bottle_id.tolist()
    assert table.prediction.tolist() == [["3.10", "'=cmd", "红"][number] for number in expected.argmax(1)]
    np.testing.assert_allclose(table.iloc[:, 2:], expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(deployment).iloc[:, 2:], table.iloc[:, 2:], rtol=1e-6)


def test_a_rows_prediction_depends_on_no_other_row_and_on_no_order(model):
    rows = wines()[1].sample(frac=1, random_state=1)[:12]
    assert {"+", "-"} <= set(rows.cellar)
    together = model.predict(rows[list(rows)[::-1]].rename(columns=str.upper).drop(columns="GRAPE"))
    alone = pd.concat([model.predict(rows.loc[[index]]) for index in rows.index])
    assert together.index.equals(rows.index)
    assert together.to_numpy().tolist() == alone.to_numpy().tolist()


def test_a_file_as_a_spreadsheet_saves_it_has_a_row_for_each_row_even_of_units(study, capsys):
    rows = wines()[1][:6].round(2)
    rows.to_csv("clean.csv", index=False)
    header, _, body = rows.to_csv(sep=";", decimal=",", index=False).partition("\n")
    Path("saved.csv").write_text(f"Cellar log\n\n{header}\n;{'mg;' * 8}\n{body};;;\n", encoding="utf-8-sig")
    rows.to_excel("book.xlsx", index=False, startrow=2)
    clean, saved = predicted(study, "clean.csv"), predicted(study, "saved.csv")
    assert "The rows 4 hold a total, units or a remark" in capsys.readouterr().err
    assert saved.iloc[0].isna().all()
    pd.testing.assert_frame_equal(saved[1:].reset_index(drop=True), clean)
    pd.testing.assert_frame_equal(predicted(study, "book.xlsx"), clean)


def test_a_row_without_any_value_keeps_its_place_and_gets_no_prediction(model):
    rows = wines()[1][1:4].astype(object)
    expected = model.predict(rows)
    rows.loc[rows.index[1], model.columns] = "n/a"
    with pytest.warns(DataWarning, match="no value that the model reads"):
        found = model.predict(rows)
    assert found.iloc[1, 1:].isna().all()
    pd.testing.assert_frame_equal(found.iloc[[0, 2]], expected.iloc[[0, 2]])


def test_surprises_in_new_rows_are_named(model):
    rows = wines()[1][1:3].assign(cellar="attic", ash=[None, 9999])
    with pytest.warns(DataWarning) as caught:
        model.predict(rows)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(words in said for words in ("'attic'", "1 in all", "'ash' have values over 50 standard"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="ash"), "lacks the columns 'ash'"),
        (lambda rows: rows.assign(ash=["2", "two"]), "row 1: ash is 'two'"),
        (lambda rows: rows.assign(ash=[2, 1e300]), "row 1: ash is too large"),
        (lambda rows: rows.drop(columns="grape").assign(ash="2,345"), "could hold decimals or thousands"),
        (lambda rows: rows.to_numpy(), "columns are found by name"),
    ],
)
def test_mistakes_in_new_rows_are_named(change, message, model):
    with pytest.raises(PMHError, match=message):
        model.predict(change(wines()[1][:2]))


@pytest.mark.parametrize(("out", "message"), [("new.csv", "the data itself"), ("mine.csv", "exists already")])
def test_predictions_replace_no_file(out, message, study, capsys):
    wines()[1].to_csv("new.csv")
    Path("mine.csv").write_text("mine")
    before = Path(out).read_bytes()
    with pytest.raises(SystemExit):
        main(["predict", str(study.parent / "model"), "new.csv", "--out", out])
    assert message in capsys.readouterr().err
    assert Path(out).read_bytes() == before


def test_an_export_that_runs_out_of_room_leaves_nothing_and_can_be_repeated(study):
    sizes = {path.name: path.stat().st_size for path in (study.parent / "model").iterdir()}
    assert sizes["model.safetensors"] < sizes["weights.ckpt"] - 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (sizes["weights.ckpt"] - 1, limits[1]))
    try:
        with pytest.raises(PMHError, match="Make room"):
            export(study, "model", "erm")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("model").iterdir())
    assert export(study, "model", "erm").arm == "erm"


def test_a_newer_export_is_refused(study):
    shutil.copytree(study.parent / "model", "model")
    path = Path("model/model.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 99}))
    with pytest.raises(PMHError, match="needs a newer pmh-lightning"):
        pmh_lightning.load_model("model")


def test_a_checkpoint_carries_its_preprocessing_too(study, capsys):
    wines()[1].iloc[:, ::-1].to_csv("new.csv", index=False)
    export(study, "model", "erm")
    main(["predict", "model/config.yaml", "--ckpt_path", "model/weights.ckpt", "--data.deployment", "new.csv"])
    found = torch.cat(torch.load(next(Path().rglob("predictions.pt")), weights_only=True))
    assert torch.equal(found, load_file(study / "runs/erm-0/predictions.safetensors")["classes"])

    wines()[0].iloc[:, ::-1].to_csv("reordered.csv", index=False)
    paths = ["--data.source", "reordered.csv", "--data.deployment", "new.csv"]
    main(["test", "model/config.yaml", "--ckpt_path", "model/weights.ckpt", *paths])
    assert f" {StudyResult.load(study).values('clean')['erm'][0]:.6g} " in capsys.readouterr().out


def test_the_graph_takes_raw_columns_and_gives_the_same_probabilities(study):
    runtime = pytest.importorskip("onnxruntime")
    export(study, "model", "boosting", onnx=True)
    session, rows = runtime.InferenceSession("model/model.onnx"), wines()[1]
    names = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    texts = rows[names["categories"]].fillna("").map(str.casefold).to_numpy(dtype=object)
    (found,) = session.run(None, {"numbers": rows[names["numbers"]].to_numpy(), "categories": texts})
    assert names["classes"] == NAMES
    np.testing.assert_allclose(found, pmh_lightning.load_model("model").predict(rows).iloc[:, 2:], atol=1e-5)


def test_the_report_describes_the_shift(study):
    shift, (source, deployment) = json.loads((study / "data_card.json").read_bytes())["shift"], wines()
    first = shift["farthest"][0]
    oracle = pytest.importorskip("scipy.stats").ks_2samp(source.alcohol, deployment.alcohol).statistic
    assert (first["name"], shift["moved"], first["distance"]) == ("alcohol", 1, pytest.approx(oracle))
    assert shift["missing"]["magnesium"] == [0, 2 / 68]
    page = (study / "report.html").read_text(encoding="utf-8")
    assert f'<td>红</td><td class="number">{source.grape.eq("红").mean():.1%}</td>' in page
    assert f"{deployment.alcohol.mean():.4g} ±" in page


def test_a_damaged_side_file_is_named_and_the_report_is_written(study, capsys):
    shutil.copytree(study, "study")
    Path("study/samples.safetensors").write_bytes(b"cut")
    Path("study/report.html").unlink()
    main(["report", "study"])
    assert "samples.safetensors is damaged" in capsys.readouterr().err
    assert Path("study/report.html").exists()


def test_a_quantity_with_pairs_is_predicted_in_its_own_units_on_the_second_instrument():
    random = np.random.default_rng(0)
    amount = random.uniform(1000, 2000, 160)
    first = amount[:, None] / 100 * [1, 1, 0, 0] + random.normal(0, 0.1, (160, 4))
    second = first + random.normal(5, 2, (160, 1)) * [1, 0, 1, 0]
    a, b = (pd.DataFrame(x).add_prefix("x").assign(sample=[f"s{i}" for i in range(160)]) for x in (first, second))
    a[:100].assign(amount=amount[:100]).to_csv("a.csv", index=False)
    b[120:].to_csv("b.csv", index=False)
    a[100:120].to_csv("pa.csv", index=False)
    b[100:120][::-1].to_csv("pb.csv", index=False)
    options = ["--label", "amount", "--pairs", "pa.csv", "pb.csv", "--arms", "matched", "linear", "matched_linear"]
    main(["study", "a.csv", "b.csv", "--out", "study", *options, *SHORT])
    assert StudyResult.load("study").score == "test/rmse"

    def error(folder, *arm):
        main(["export", "study", "--out", folder, *arm])
        main(["predict", folder, "b.csv", "--out", f"{folder}.csv"])
        table = pd.read_csv(f"{folder}.csv")
        assert list(table) == ["sample", "prediction"]
        return np.sqrt(np.mean((table.prediction - amount[120:]) ** 2))

    direct = MatchedRidge().fit(first[:100], amount[:100], pairs=(first[100:120], second[100:120]))
    best = error("best")
    assert best == pytest.approx(np.sqrt(np.mean((direct.predict(second[120:]) - amount[120:]) ** 2)), rel=0.2)
    assert error("plain", "--arm", "linear") > 10 * best
    assert {path.name for path in Path("best").iterdir()} == {"model.json", "model.safetensors"}
    main(["export", "study", "--out", "network", "--arm", "matched"])
    network, model = TableMLP.load_from_checkpoint("network/weights.ckpt"), pmh_lightning.load_model("network")
    inputs = json.loads(Path("network/model.json").read_bytes())["inputs"]["columns"]
    x = (first - [column["mean"] for column in inputs]) / [column["scale"] for column in inputs]
    np.testing.assert_allclose(model.predict(a).prediction, network(torch.tensor(x).float()).detach()[:, 0], rtol=1e-5)
    # After so few steps it is only a little better than the best constant, but a wrong unit would be far worse.
    assert np.abs(model.predict(a).prediction - amount).mean() < np.abs(np.median(amount) - amount).mean()

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_wine

from pmh_lightning.cli import main
from pmh_lightning.errors import DataWarning, PMHError
from pmh_lightning.study import StudyResult

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
from pmh_lightning.domains.tables.data import TableData  # noqa: E402
from pmh_lightning.domains.tables.network import TableMLP  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")
SHORT = ["--trainer.max_steps", "30", "--model.learning_rate", "0.01", "--model.width", "16"]


@pytest.fixture
def wines():
    """Real measurements. The deployment's instrument adds a generated offset to five of them."""
    wine = load_wine(as_frame=True)
    table = wine.data.assign(Grape=wine.target_names[wine.target]).sample(frac=1, random_state=0)
    source, deployment = table.iloc[:110].copy(), table.iloc[110:].copy()
    offset = np.random.default_rng(0).normal(2, 1, (len(deployment), 1)) * source.iloc[:, :5].std().to_numpy()
    deployment[list(table)[:5]] = (deployment.iloc[:, :5] + offset).round(3)
    return source.reset_index(drop=True), deployment.reset_index(drop=True)


def read(source, deployment, **options):
    """The prepared data, and what it noted."""
    paths = []
    for name, given in (("source.csv", source), ("deployment.csv", deployment)):
        if isinstance(given, pd.DataFrame):
            given.to_csv(name, index=False)
        paths.append(name if isinstance(given, pd.DataFrame) else given)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        (data := TableData(*paths, **{"label": "grape"} | options)).setup("fit")
    return data, " ".join(str(warning.message) for warning in caught)


def tensors(data):
    return [data.train_set.tensors, data.predict_dataloader().dataset.tensors]


def test_a_study_runs_from_two_csv_files_and_its_best_arm_predicts_the_deployment(wines, capsys):
    source, deployment = wines
    source.loc[3, "hue"] = None
    source.to_csv("my wines.csv", index=False)
    deployment[list(deployment)[::-1]].to_csv("field.csv", index=False)
    main(["study", "my wines.csv", "field.csv", "--label", "grape", "--out", "out", "--seeds", "1", *SHORT])
    result = StudyResult.load("out")
    assert result.arms[:7] == ["erm", "augment", "matched", "isotropic", "wrong", "signal", "projection"]
    assert result.preflight.spectra
    assert not result.is_simulated
    assert result.values("shifted")["matched"] == result.values("shifted/deployment")["matched"]
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert text.count("The source lacks values") == 1

    main(["export", "out", "--out", "best", "--arm", "matched"])
    deployment[:5].drop(columns="Grape").to_csv("new.csv")
    main(["predict", "best/config.yaml", "--ckpt_path", "best/weights.ckpt", "--data.deployment", "new.csv"])
    (file,) = Path().rglob("predictions.pt")
    model = TableMLP.load_from_checkpoint("best/weights.ckpt")
    x = read("my wines.csv", "field.csv")[0].predict_dataloader().dataset.tensors[0]
    assert model.hparams.classes == ["class_0", "class_1", "class_2"]
    assert torch.equal(torch.cat(torch.load(file, weights_only=True)), model(x[:5]).argmax(1))


def test_without_deployment_labels_the_accuracy_is_unknown_and_agreement_is_reported(wines, capsys):
    x = read(wines[0], wines[1].drop(columns="Grape"))[0].predict_dataloader().dataset.tensors[0]
    arms = ["--arms", "erm", "matched", "--seeds", "2"]
    main(["study", "source.csv", "deployment.csv", "--label=Grape", "--out", "out", *arms, *SHORT])
    result = StudyResult.load("out")
    assert result.verdicts["score"].label == "accuracy is unknown"
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert all(words in text for words in ("ccuracy is unknown", "agreement of", "between seeds"))

    def predicted(run):
        return TableMLP.load_from_checkpoint(f"out/runs/{run}/last.ckpt")(x).argmax(1)

    under_nuisance = load_file("out/runs/erm-0/shifted_predictions.safetensors")["classes"]
    for metric, arm, other in [
        ("seeds", "erm", predicted("erm-1")),
        ("erm", "matched", predicted("erm-0")),
        ("nuisance", "erm", under_nuisance),
    ]:
        expected = (predicted(f"{arm}-0") == other).double().mean().item()
        assert result.values(f"agreement/{metric}")[arm][0] == pytest.approx(expected)
        assert expected < 1


def test_numbers_are_standardised_by_the_training_rows_alone_and_no_row_is_in_two_splits(wines):
    data, _ = read(*wines)
    x = data.train_set.tensors[0].double()
    torch.testing.assert_close((x.mean(0), x.std(0, correction=0)), (0 * x[0], 0 * x[0] + 1), atol=1e-6, rtol=0)
    assert data.target_set.tensors[0][:, :5].mean() > 1.5
    parts = [data.train_set, data.val_set, data.test_set, data.target_set]
    parts += [data.shifted(split)["deployment"] for split in parts[1:3]]
    assert len(torch.cat([part.tensors[0] for part in parts]).unique(dim=0)) == sum(map(len, parts)) == 178


def as_a_spreadsheet_saves_it(table, path):
    body = table.rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    header, _, rows = body.partition("\r\n")
    units, total = ";".join(["mg"] * len(table.columns)), "Total" + ";99" * (len(table.columns) - 1)
    Path(path).write_text(
        f"Cellar log\r\n\r\n{header}\r\n{units}\r\n{rows};;;\r\n{total}", encoding="utf-8-sig", newline=""
    )


def as_npz(table, path):
    np.savez(path, **{name: np.array(column.tolist()) for name, column in table.items()})


def as_npy(table, path):
    np.save(path, table.to_records(index=False, column_dtypes={"Grape": "U9"}))


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("txt", as_a_spreadsheet_saves_it),
        ("tsv", lambda table, path: table.to_csv(path, sep="\t")),  # with pandas's unnamed index
        ("parquet", pd.DataFrame.to_parquet),
        ("npz", as_npz),
        ("npy", as_npy),
    ],
)
def test_other_formats_and_column_orders_give_the_same_rows(suffix, save, wines):
    source, deployment = wines
    save(source, f"a.{suffix}")
    save(deployment[list(deployment)[::-1]].assign(Grape=deployment.Grape.str.upper()), f"b.{suffix}")
    torch.testing.assert_close(tensors(read(f"a.{suffix}", f"b.{suffix}")[0]), tensors(read(*wines)[0]))


def test_a_plain_arrays_columns_are_named_by_number(wines):
    for name, table in zip("ab", wines, strict=True):
        np.save(name, table.assign(Grape=table.Grape.str[-1].astype(int)).to_numpy())
    torch.testing.assert_close(tensors(read("a.npy", "b.npy", label="13")[0]), tensors(read(*wines)[0]))


@pytest.mark.parametrize(
    ("cells", "decimal", "meant"),
    [
        (["1,234", "2.5", "12,345.5"], None, [1234, 2.5, 12345.5]),
        (["1.234", "2,5", "−1 000,5"], None, [1234, 2.5, -1000.5]),
        (["1,234", "2", "3"], ",", [1.234, 2, 3]),
        (["1,234", "2", "3"], ".", [1234, 2, 3]),
    ],
)
def test_numbers_are_read_by_the_files_own_decimal_mark(cells, decimal, meant):
    def table(values):
        return pd.DataFrame({"grape": list("abab") * 9, "x": values * 12})

    found = tensors(read(table(cells), table(cells), decimal=decimal)[0])
    torch.testing.assert_close(found, tensors(read(table(meant), table(meant))[0]))


def test_gaps_text_and_classes_of_one_side_are_handled_and_named(wines):
    source, deployment = (table.assign(cellar="North", bottle=[f"b{i}" for i in table.index]) for table in wines)
    source.loc[::2, "cellar"], source.loc[5, "Grape"], source.loc[6, "Grape"] = "south", None, "clas_0"
    deployment = deployment[deployment.Grape != "class_2"].reset_index(drop=True).astype({"hue": object})
    deployment.loc[0, ["hue", "cellar"]], deployment.loc[1, "cellar"] = ["N/A", "SOUTH "], "attic"
    deployment.loc[2:4, "Grape"] = "rosé"
    data, notes = read(source, deployment.assign(taster="x"))
    for words in [
        "'bottle' are left out, as they hold text with too many different values",
        "The columns 'cellar' are read as categories",
        "'cellar' has the values 'attic'",
        "The deployment lacks values in the columns 'hue', 1 in all",
        "'taster' are left out, as only the deployment has them",
        "Only the deployment has the classes 'rosé'",
        "no labelled sample of the classes 'clas_0', 'class_2'",
        "1 samples of the source have no label",
        "'clas_0' have too few samples to be tested",
    ]:
        assert words in notes
    x, hue = data.predict_dataloader().dataset.tensors[0], list(source).index("hue")
    assert x[:3, -2:].tolist() == [[0, 1], [0, 0], [1, 0]]
    assert x[0, hue].item() == pytest.approx(data.train_set.tensors[0][:, hue].quantile(0.5).item(), abs=1e-6)
    scored = [data.shifted(split)["deployment"] for split in (data.val_set, data.test_set)]
    assert sum(map(len, [data.target_set, *scored])) == len(deployment) - 3


def test_a_minus_beside_a_plus_is_a_class_and_not_a_gap(wines):
    signs = {"class_0": "+", "class_1": "-", "class_2": "o"}
    data, notes = read(*(table.assign(Grape=table.Grape.map(signs)) for table in wines))
    labels = data.predict_dataloader().dataset.tensors[1]
    assert [data.classes[label] for label in labels] == wines[1].Grape.map(signs).tolist()
    assert "no label" not in notes


def test_a_class_that_is_spelt_like_a_gap_stops_the_study_and_either_advice_is_followed(wines):
    regions = {"class_0": "EU", "class_1": "NA", "class_2": "APAC"}
    tables = [table.assign(Grape=table.Grape.map(regions)) for table in wines]
    with pytest.raises(PMHError, match="'NA', which could be a class or a missing label") as raised:
        read(*tables)
    as_class, as_gap = map(json.loads, re.findall(r"--data.missing '(.*?)'`", str(raised.value)))
    data, _ = read(*tables, missing=as_class)
    assert [data.classes[label] for label in data.predict_dataloader().dataset.tensors[1]] == list(tables[1].Grape)
    data, notes = read(*tables, missing=as_gap)
    assert data.classes == ["APAC", "EU"]
    assert f"{wines[0].Grape.eq('class_1').sum()} samples of the source have no label" in notes


def test_the_gaps_that_r_writes_in_a_deployments_labels_are_gaps(wines):
    wines[1].loc[30:, "Grape"] = "NA"
    labels = read(*wines)[0].predict_dataloader().dataset.tensors[1]
    assert (labels < 0).tolist() == [row >= 30 for row in wines[1].index]


@pytest.mark.parametrize(("labels", "learnt"), [(12, 0), (21, 7), (40, 15)])
def test_a_few_labels_are_learnt_from_as_far_as_the_scores_can_spare_them(labels, learnt, wines):
    wines[1].loc[labels:, "Grape"] = None
    data, _ = read(*wines)
    scored = sum(len(data.shifted(split)["deployment"]) for split in (data.val_set, data.test_set))
    assert len(data.labelled_set) == pytest.approx(learnt, abs=1)
    assert scored == labels - len(data.labelled_set) >= 12


def with_cell(table, column, value):
    table = table.astype({column: object})
    table.loc[4, column] = value
    return table


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda s, d: (s, d), {"label": "grap"}, "needs a header that names 'grap'"),
        (lambda s, d: (s.assign(Grape=s.index.map("bottle {}".format)), d), {}, "does not hold classes"),
        (lambda s, d: (s, d), {"ignore": ["heu"]}, "`ignore`: .* Did you mean 'hue'"),
        (lambda s, d: (s, d.drop(columns="ash")), {}, "lacks the source's columns 'ash'"),
        (lambda s, d: (with_cell(s, "ash", "2.o"), d), {}, "source.csv, row 6: ash is '2.o', in a column of numbers"),
        (lambda s, d: (s, with_cell(d, "ash", "inf")), {}, "deployment.csv, row 6: ash is 'inf'"),
        (lambda s, d: (s, d.assign(Grape="other")), {}, "None is shared"),
        (lambda s, d: (s.assign(Grape="one"), d), {}, "two classes or more"),
        (lambda s, d: (s, d[:3]), {}, "has 3 usable samples"),
        (lambda s, d: (s[["Grape"]].assign(x="1,234"), d), {}, "'1,234' could hold decimals or thousands"),
    ],
)
def test_mistakes_are_named(change, options, message, wines):
    with pytest.raises(PMHError, match=message):
        read(*change(*wines), **options)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a.csv", "none.csv"], "none.csv, does not exist"),
        (["a.csv", "."], "is a folder and one is a file"),
        (["tables"], "SOURCE"),
    ],
)
def test_the_command_names_wrong_paths(paths, message, capsys):
    Path("a.csv").touch()
    with pytest.raises(SystemExit):
        main(["study", *paths, "--out", "out"])
    assert message in capsys.readouterr().err


def test_each_row_is_predicted_even_without_its_numbers_and_even_in_the_source(wines):
    source = wines[0].assign(cellar=["north", "south"] * 55)
    source.iloc[4, :13] = None
    source.to_csv("wines.csv", index=False)
    (data := TableData("wines.csv", "wines.csv", label="grape")).setup("predict")
    _, labels = data.predict_dataloader().dataset.tensors
    assert [data.classes[label] for label in labels] == list(source["Grape"])
    with pytest.raises(PMHError, match="are the same"):
        data.setup("fit")

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pmh_lightning.cli import main
from pmh_lightning.metrics.functional import drift
from pmh_lightning.report.tables import Table
from pmh_lightning.study import Run, StudyResult
from pmh_lightning.study.showing import plots
from tests.study.test_study import accuracy, run
from tests.support import Net, fit, rows, wobble


def test_a_run_holds_its_robustness_curve_drift_by_layer_and_jacobian_norms():
    result, net, (x, y) = run(seeds=1), fit(Net()), rows(200)
    found, first = result.runs[0].metrics, x[:64]
    for strength in (0.5, 2):
        assert found[f"strength/{strength}"] == pytest.approx(accuracy(net, x + strength * (wobble(x) - x), y))
    for label, layer in (("backbone.0", net.backbone[0]), ("into head", net.backbone)):
        assert found[f"drift/{label}"] == pytest.approx(drift(layer(first), layer(wobble(first))).item(), rel=1e-4)
    for name, function in (("jacobian_norm", net.backbone), ("output_jacobian_norm", net)):
        expected = torch.func.vmap(torch.func.jacrev(function))(first).norm().item() / 8
        assert found[name] == pytest.approx(expected, rel=1e-4)
    curve = plots.robustness(result)["strength"].axes[0].lines[0]
    assert list(curve.get_ydata()) == [found[name] for name in ("clean", "strength/0.5", "shifted", "strength/2")]
    samples = load_file("out/samples.safetensors")
    torch.testing.assert_close((samples["erm"], samples["matched"]), (x[:2], wobble(x[:2])))

    main(["report", "out", "--figures", "png", "--tables", "markdown"])
    assert {"samples", "drift_by_layer", "tdi_against_jacobian_norm"} <= {p.stem for p in Path("out/figures").iterdir()}
    assert f"| erm | 1 | {found['clean']:.3f} |" in Path("out/tables/arms.md").read_text()


def test_the_datas_own_shifts_give_a_curve_for_each_kind_that_has_levels():
    metrics = {
        "clean": 0.9,
        "shifted/noise_0.2": 0.5,
        "shifted/noise_0.05": 0.8,
        "shifted/blur_3": 0.7,
        "shifted/fog": 0.1,
    }
    figures = plots.robustness(StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], runs=[Run("erm", 0, metrics, 1.0)]))
    assert {name: list(figure.axes[0].lines[0].get_ydata()) for name, figure in figures.items()} == {
        "noise": [0.9, 0.8, 0.5]
    }


def test_cells_stay_text_in_markdown_and_latex():
    table = Table("t", ["a|b", "50%"], [["[x]_\\input{y}\nz", "−1 ± 2"]])
    assert table.markdown() == "| a\\|b | 50% |\n|---|---:|\n| \\[x\\]\\_\\\\input{y} z | −1 ± 2 |\n"
    assert table.latex().splitlines()[2::2] == [
        r"a$|$b & 50\% \\",
        r"{[}x]\_\textbackslash{}input\{y\} z & $-$1 $\pm$ 2 \\",
        r"\end{tabular}",
    ]

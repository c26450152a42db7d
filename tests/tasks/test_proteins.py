import json
import shutil
from pathlib import Path

import pytest
import torch
from sklearn.metrics import accuracy_score, roc_auc_score

pytest.importorskip("torch_geometric")

from pmh_tasks.proteins import files
from pmh_tasks.proteins.data import ProteinsData
from pmh_tasks.proteins.model import ProteinsGCN
from torch_geometric.datasets import TUDataset
from torch_geometric.utils import is_undirected, to_dense_adj

from pmh_lightning.errors import PMHError
from tests.tasks.runs import REAL_DATA, TWO_PROCESSES, checkpoint, logged_by, studied

REAL = REAL_DATA / "proteins"
SMALL = "--data.root=sample --model.width=8 --model.depth=2 --trainer.max_epochs=2 --trainer.check_val_every_n_epoch=2"


def write(folder="sample/PROTEINS/raw", graphs=120):
    """Rings, sorted by class as the real graphs are. The second class has a few more turns."""
    lines = {name: [] for name in ("A", "graph_indicator", "graph_labels", "node_labels")}
    for graph in range(graphs):
        first, size, label = len(lines["node_labels"]) + 1, 4 + graph % 5, 2 * graph // graphs
        ring = [(first + node, first + (node + 1) % size) for node in range(size)]
        lines["A"] += [f"{a}, {b}" for pair in ring for a, b in (pair, pair[::-1])]
        lines["graph_indicator"] += [graph + 1] * size
        lines["graph_labels"].append(label + 1)
        lines["node_labels"] += torch.tensor([1, 1, 1.0 + label]).multinomial(size, replacement=True).tolist()
    Path(folder).mkdir(parents=True)
    for name, values in lines.items():
        Path(folder, f"PROTEINS_{name}.txt").write_text("".join(f"{value}\n" for value in values))
    return Path(folder)


def loaded(root="sample", **options):
    data = ProteinsData(str(root), **options)
    data.prepare_data()
    data.setup("fit")
    return data


def plain(items):
    return [(graph.x.tolist(), graph.edge_index.tolist(), int(label)) for graph, label in items]


def as_pyg_reads(root):
    return plain((graph, graph.y) for graph in TUDataset(root, "PROTEINS"))


def test_every_layout_gives_the_graphs_that_pyg_reads():
    folder = write()
    expected = as_pyg_reads("sample")
    shutil.make_archive("zipped/PROTEINS", "zip", folder.parent)
    Path("hub").mkdir()
    rows = [{"edge_index": edges, "node_feat": x, "y": [y], "num_nodes": len(x)} for x, edges, y in expected]
    Path("hub/full.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("windows").mkdir()
    for file in folder.iterdir():
        Path("windows", file.name.lower()).write_text(file.read_text().strip(), encoding="utf-8-sig", newline="\r\n")
    for root in ("sample", folder, "zipped", "hub", "windows"):
        assert plain(files.read(Path(root))) == expected


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("A", lambda lines: lines[:-40], "has no edges"),
        ("A", lambda lines: [*lines, "1, 99999"], "nodes that do not exist"),
        ("A", lambda lines: [*lines, "1, 50"], "joins two graphs"),
        ("graph_indicator", lambda lines: lines[:-40], "does not number the 120 graphs"),
        ("graph_labels", lambda lines: ["3", *lines[1:]], "classes are not 1 and 2"),
        ("node_labels", lambda lines: lines[:-1], "719 nodes, not 720"),
        ("node_labels", lambda lines: ["helix", *lines[1:]], "'helix'"),
        ("node_labels", lambda lines: [], "is empty"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message):
    file = write() / f"PROTEINS_{name}.txt"
    file.write_text("\n".join(damage(file.read_text().splitlines())))
    with pytest.raises(PMHError, match=rf"{file.name} is not as PROTEINS has it: .*{message}"):
        loaded()


def test_missing_files_show_the_tree_expected():
    (write() / "PROTEINS_node_labels.txt").unlink()
    with pytest.raises(PMHError, match=r"has no PROTEINS_node_labels\.txt"):
        loaded()
    with pytest.raises(PMHError, match=r"(?s)typo does not exist.*--data\.download true.*PROTEINS_A\.txt"):
        loaded("typo")


def test_the_folds_are_stratified_and_test_each_graph_once():
    write()
    tested = []
    for fold in range(10):
        data = loaded(fold=fold)
        assert sorted(data.train_set.indices + data.val_set.indices + data.test_set.indices) == list(range(120))
        assert sum(int(label) for _, label in data.test_set) == 6
        tested += data.test_set.indices
    assert sorted(tested) == list(range(120))


def test_a_checkpoint_is_not_tested_on_a_fold_that_it_has_seen(capsys):
    write()
    logged_by("fit", "proteins", f"{SMALL} --data.fold=3 --pmh=null")
    with pytest.raises(SystemExit):
        logged_by("test", "proteins", f"{SMALL} --ckpt_path={checkpoint()}")
    assert "these test samples. Pass 3" in capsys.readouterr().err


def test_the_shifts_have_their_stated_size_and_leave_the_data_as_it_was():
    write()
    data = loaded()
    before, shifts = plain(data.train_set), data.shifted(data.train_set)
    clean, noisy, thinned = (
        data.collate([part[row] for row in range(96)])[0]
        for part in (data.train_set, shifts["noise_0.1"], shifts["dropped_edges_0.3"])
    )
    assert (noisy.x - clean.x).std() == pytest.approx(0.1, rel=0.05)
    assert thinned.num_edges / clean.num_edges == pytest.approx(0.7, abs=0.05)
    assert is_undirected(thinned.edge_index)
    assert plain(data.train_set) == before


def test_the_network_is_kipf_and_wellings():
    write()
    graph, model = loaded().test_set[0][0], ProteinsGCN(width=4, depth=2).eval()
    adjacency = to_dense_adj(graph.edge_index)[0] + torch.eye(graph.num_nodes)
    scale, x = adjacency.sum(1).rsqrt(), graph.x
    for conv, norm in zip(model.backbone.gcn.convs, model.backbone.gcn.norms, strict=True):
        x = norm((scale[:, None] * adjacency * scale) @ conv.lin(x) + conv.bias).relu()
    batch = ProteinsData.collate([(graph, torch.tensor(0))])[0]
    torch.testing.assert_close(model(batch)[0], model.head(x.mean(0)))


@pytest.mark.parametrize("where", ["", TWO_PROCESSES, "--trainer.precision=64-true"])
def test_it_trains_and_its_scores_are_scikit_learns(where):
    write()
    assert logged_by("fit", "proteins", f"{SMALL} --data.batch_size=8 {where}")["pmh/penalty"] > 0
    logged = logged_by("test", "proteins", f"{SMALL} --ckpt_path={checkpoint()} {where}")
    model, data = ProteinsGCN.load_from_checkpoint(checkpoint()).float().eval(), loaded()
    shifted = {f"/{name}": part for name, part in data.shifted(data.test_set).items()}
    for suffix, part in {"": data.test_set, **shifted}.items():
        graphs, labels = data.collate([part[row] for row in range(12)])
        logits = model(graphs).detach()
        assert logged[f"test/accuracy{suffix}"] == pytest.approx(accuracy_score(labels, logits.argmax(1)))
        assert logged[f"test/auc{suffix}"] == pytest.approx(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))


@pytest.mark.skipif(not REAL.exists(), reason="set PMH_DATA to a folder that holds proteins/")
def test_the_real_graphs_are_those_that_pyg_reads():
    Path("copy/PROTEINS/raw").mkdir(parents=True)
    for file in REAL.rglob("PROTEINS_*.txt"):
        shutil.copyfile(file, Path("copy/PROTEINS/raw", file.name))
    graphs = plain(files.read(REAL))
    assert len(graphs) == 1113
    assert graphs == as_pyg_reads("copy")


def test_a_study_scores_each_arm_under_the_mean_of_the_shifts():
    write()
    runs = studied("proteins", f"{SMALL} --data.batch_size=16 --trainer.limit_val_batches=0")
    for metrics in runs.values():
        by_shift = [value for name, value in metrics.items() if name.startswith("shifted/")]
        assert metrics["shifted"] == pytest.approx(sum(by_shift) / 6)
    assert len({metrics["drift"] for metrics in runs.values()}) == 3

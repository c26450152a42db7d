import ast
import random
import shutil
import subprocess
from pathlib import Path
from types import CodeType, SimpleNamespace

import pytest
from sklearn.metrics import accuracy_score

pytest.importorskip("tree_sitter")

from pmh_tasks.poj104 import shifts
from pmh_tasks.poj104.data import ProgramData
from pmh_tasks.poj104.identifiers import parsed
from pmh_tasks.poj104.model import CodeClassifier
from pmh_tasks.poj104.standard_library import StandardLibraryData

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.controls import ARMS
from tests.tasks.runs import checkpoint, logged_by, studied
from tests.tasks.text_samples import write_encoder

# So few identifiers give no sound estimate, and the callback says so.
pytestmark = pytest.mark.filterwarnings("ignore:Preflight")

SMALL = (
    "--data.root=sample --data.batch_size=6 --model.pretrained=encoder --model.classes=3 --model.learning_rate=0.01 "
    "--trainer.max_epochs=1 --pmh.nuisance.rank=2 --pmh.fraction=1"
)
NAMES, SIGNS = ["a", "b", "i", "n", "sum", "total"], {"1": "+", "2": "*", "10": "-"}
WORDS = [*NAMES, "int", "main", "return", "v0", "v1", *"(){}=,;+*-0123456789"]
CPP = r"""
#include <algorithm>
#include <cstdio>
using namespace std;
#define TWICE (limit * 2)
struct point { int x; };
int limit = 3, table[2] = {4, 5};
int larger(int &a, int *b, int step = 1) { return max(a, *b) + step; }  // café: a
int main() {
    int x = 7, i, v0 = 1;
    point p = {x};
    for (i = 0; i < TWICE; i++) { int max = i; x += max; }
    for (int entry : table) x += entry;
    printf("x i %d %d", larger(x, &i), p.x + v0);
}
"""


def write():
    draw = random.Random(0)
    for label, sign in SIGNS.items():
        Path("sample/ProgramData", label).mkdir(parents=True)
        for number in range(10):
            a, b = draw.sample(NAMES, 2)
            text = f"int main()\r\n{{ int {a} = {number}, {b} = 2; return {a} {sign} {b}; }}"
            Path("sample/ProgramData", label, f"{number}.txt").write_text(text)


def loaded(root="sample"):
    data = ProgramData(root)
    data.setup("fit")
    return data


def test_each_class_is_split_without_a_copy_on_two_sides():
    write()
    first = Path("sample/ProgramData/1/0.txt")
    first.with_name("copy.TXT").write_text(first.read_text().replace(" ", "\t"), encoding="utf-8-sig")
    first.with_name("1.txt").write_bytes(b"int main() { return 1 + 1; } // \xd6\xd0\xce\xc4")
    data = loaded()
    assert data.classes == list(SIGNS)
    parts = data.train_set, data.val_set, data.test_set
    assert [sorted(row.label for row in part) for part in parts] == [sorted([0, 1, 2] * n) for n in (6, 2, 2)]
    assert all(list(SIGNS.values())[row.label] in row.text for part in parts for row in part)
    assert loaded("sample/ProgramData").test_set == data.test_set


def test_folders_that_are_no_classes_are_named():
    with pytest.raises(PMHError, match=r"(?s)sample does not exist.*ProgramData/1"):
        loaded()
    write()
    Path("sample/ProgramData/notes").mkdir()
    with pytest.raises(PMHError, match=r"notes holds no \.txt"):
        loaded()
    Path("sample/ProgramData/notes/only.py").write_text("pass")
    with pytest.raises(PMHError, match="class 'notes' has 1 distinct programs"):
        loaded()


def test_only_a_programs_own_names_are_renamed():
    assert parsed(CPP, 0, "cpp").names == ["table", "larger", "a", "b", "step", "i", "v0", "p", "entry"]
    python = "def f(self, é, key, *rest):\n    n = é.n + len(rest)  # n\n    return g(f'{n} n', key=key)"
    assert shifts.numbered(parsed(python, 0, "python")).text == (
        "def f(self, v0, key, *v1):\n    v2 = v0.n + len(v1)  # n\n    return g(f'{v2} n', key=key)"
    )


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_a_renamed_program_prints_the_same():
    program = shifts.swapped(["max", "i", "total", "total", "k"], parsed(CPP, 0, "cpp"))
    assert "larger" not in program.text
    subprocess.run(["g++", "-xc++", "-", "-o", "program"], input=program.text.encode(), check=True)
    assert subprocess.run(["./program"], capture_output=True, check=True).stdout == b"x i 32 8"


def test_renamed_functions_of_the_standard_library_compile_to_the_same_instructions():
    def instructions(code):
        constants = [instructions(value) if isinstance(value, CodeType) else value for value in code.co_consts]
        return code.co_code, code.co_names, constants

    def compiled(text):
        return next(c for c in compile(text, "", "exec").co_consts if isinstance(c, CodeType))

    texts = [text for programs in StandardLibraryData().read().values() for text, _ in programs]
    # The compiler numbers the variables of a closure in the order of their names.
    plain = [text for text in texts if len(compiled(text).co_cellvars) < 2]
    assert len(plain) > 1000
    for text in plain[::3]:
        new = shifts.numbered(parsed(text, 0, "python")).text
        assert ast.dump(ast.parse(new)) != ast.dump(ast.parse(text))
        assert instructions(compiled(new)) == instructions(compiled(text)), text


def test_the_identifiers_tokens_are_found_in_the_models_vocabulary():
    write()
    vocabulary, data = write_encoder(WORDS), loaded()
    data.trainer = SimpleNamespace(lightning_module=CodeClassifier("encoder", classes=3))
    assert data.identifier_tokens() == [vocabulary[name] for name in NAMES]


def test_it_trains_and_its_scores_are_those_of_a_plain_loop(capsys):
    write(), write_encoder(WORDS)
    with pytest.raises(SystemExit):
        logged_by("fit", "poj104", f"{SMALL} --model.classes=104")
    assert "Pass `--model.classes 3`" in capsys.readouterr().err
    assert logged_by("fit", "poj104", SMALL)["pmh/penalty"] > 0
    logged = logged_by("test", "poj104", f"{SMALL} --ckpt_path={checkpoint()}")
    model, data = CodeClassifier.load_from_checkpoint(checkpoint()).eval(), loaded()
    for suffix, part in {"": data.test_set, **{f"/{n}": p for n, p in data.shifted(data.test_set).items()}}.items():
        found = [model([part[row]]).argmax().item() for row in range(6)]
        assert logged[f"test/accuracy{suffix}"] == pytest.approx(
            accuracy_score([p.label for p in data.test_set], found)
        )
    assert min(logged["test/shift_tdi/numbered"], logged["test/shift_tdi/swapped"]) > 0


def test_each_arm_of_a_study_ends_somewhere_else():
    write(), write_encoder(WORDS)
    runs = studied("poj104", f"{SMALL} --trainer.limit_val_batches=0", ARMS)
    assert len({metrics["drift"] for metrics in runs.values()}) == len(ARMS)
    assert {"shifted/numbered", "shifted/swapped"} <= runs["matched"].keys()

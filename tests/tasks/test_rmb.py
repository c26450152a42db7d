import json
from pathlib import Path

import pytest
import torch

pytest.importorskip("peft")

from pmh_tasks.preference.rmb import RMBData
from pmh_tasks.preference.scores import StyleScores

from pmh_lightning.errors import PMHError

RMB = Path("rmb/RMB_dataset/Pairwise_set/Helpfulness/Open QA/Factual.json")
STYLES = ("concise", "detailed", "markdown")


@pytest.fixture(autouse=True)
def _files():
    judged = [
        {
            "conversation_input": [{"role": "user", "content": f"Question {row // 3}?", "language": "English"}],
            "chosen": {"llm_name": "first", "answer": f"Right {row}."},
            "reject": {"llm_name": "second", "answer": f"Wrong {row}."},
        }
        for row in range(300)
    ]
    answers = {side: [f"{side} {style}" for style in STYLES] for side in ("chosen", "rejected")}
    styled = [{"prompt": f"Prompt {row}", **answers} for row in range(4)]
    for path, rows in ((RMB, judged), (Path("rmb/RM-Bench/data/chat_filtered.json"), styled)):
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(rows))


def loaded(**options):
    (data := RMBData("rmb", **options)).prepare_data()
    data.setup("fit")
    return data


def test_no_prompt_is_in_two_splits():
    data = loaded()
    prompts = [{pair.prompt for pair in part} for part in (data.train_set, data.val_set, data.test_set)]
    assert (list(map(len, prompts)), len(set.union(*prompts))) == ([76, 4, 20], 100)
    assert all(pair.chosen.startswith("Right") for pair in data.train_set)


def test_the_hard_pairs_give_the_wrong_answer_the_richer_style():
    data = loaded()
    found = {
        name: sorted((STYLES.index(pair.chosen.split()[1]), STYLES.index(pair.rejected.split()[1])) for pair in pairs)
        for name, pairs in data.shifted(data.test_set).items()
    }
    assert found == {
        "rm_bench_hard": sorted(4 * [(0, 1), (0, 2), (1, 2)]),
        "rm_bench_normal": sorted(4 * [(0, 0), (1, 1), (2, 2)]),
        "rm_bench_easy": sorted(4 * [(1, 0), (2, 0), (2, 1)]),
    }
    assert not any(name.startswith("rm_bench") for name in data.shifted(data.val_set))


def test_other_pairs_are_scored_by_themselves():
    scores = StyleScores(["rm_bench_hard"], torch.device("cpu"))
    scores.update(torch.tensor([1.0, 0]), torch.ones(2, 3), 0, 0)
    scores.update(torch.tensor([5.0, 0, 0, 0, 4, 1, 1, 1]), torch.ones(8, 3), 0, 1)
    found = {name: metric.compute().item() for name, metric in scores.metrics.items()}
    assert found == {"accuracy": 1, "accuracy/rm_bench_hard": 0.25}


@pytest.mark.parametrize("content", ["[{", '[{"chosen": "no answer"}]'])
def test_a_damaged_file_is_named(content):
    RMB.write_text(content)
    with pytest.raises(PMHError, match=r"Factual\.json is not as it was published"):
        loaded()

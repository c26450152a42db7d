import csv
import json
import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("peft")

import pandas as pd
import transformers
from pmh_tasks.preference import files
from pmh_tasks.preference.data import PreferenceData
from pmh_tasks.preference.model import DPO, RewardModel
from pmh_tasks.preference.pairs import Answer, Message, Pair
from pmh_tasks.preference.sentiment import SentimentPairs
from pmh_tasks.preference.styles import STYLES, rewritten

from pmh_lightning._storage.weights import weights_for
from pmh_lightning.errors import PMHError
from tests.tasks.runs import REAL_DATA, TWO_PROCESSES, checkpoint, logged_by, studied
from tests.tasks.text_samples import write_language_model

# So few pairs give no sound estimate, and the callback says so.
pytestmark = pytest.mark.filterwarnings("ignore:Preflight")

SMALL = (
    "--data.root=sample --data.batch_size=4 --model.pretrained=lm --model.learning_rate=0.02 --model.lora_rank=2 "
    "--model.max_tokens=96 --trainer.accumulate_grad_batches=1 --pmh.nuisance.rank=2 --pmh.fraction=0.5"
)
ROWS = [(f"{n} + {n}?", f"The sum is {2 * n}.", f"It is a {'é' * (n % 3)}, no.\nSorry") for n in range(17)]
TRAIN, TEST = ROWS[:9], ROWS[9:]
COLUMNS = ["prompt", "chosen", "rejected"]


def write(rows=None):
    Path("sample").mkdir(exist_ok=True)
    for name, own in (("train", TRAIN), ("test", TEST)):
        lines = rows or [dict(zip(COLUMNS, row, strict=True)) for row in own]
        Path(f"sample/{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def asked(prompt, text):
    return Answer((Message("user", prompt),), text)


def test_every_layout_gives_the_same_pairs():
    write()
    Path("hub/data").mkdir(parents=True), Path("spreadsheet").mkdir()
    for name, rows in (("train", TRAIN), ("test", TEST)):
        table = pd.DataFrame([(p, chat(p, c), chat(p, r), 8.5) for p, c, r in rows], columns=[*COLUMNS, "score_chosen"])
        table[:2].to_parquet(f"hub/data/{name}_gen-00000-of-00001.parquet")
        for shard, part in enumerate((table[:3], table[3:])):
            part.to_parquet(f"hub/data/{name}_prefs-0000{shard}-of-00002.parquet")
        with Path(f"spreadsheet/{name.title()}.CSV").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Pairs"], ["Prompt", "Chosen", "Rejected"], *rows, ["", ""]])
    for root in map(Path, ("sample", "hub", "spreadsheet")):
        for name, rows in (("train", TRAIN), ("test", TEST)):
            assert files.read_pairs(root, name) == [Pair((("user", p),), c, r) for p, c, r in rows]


def test_a_conversation_is_the_prompt_and_a_rewrite_in_the_file_replaces_the_generated_one():
    write([{"chosen": chat("a", "b", "c", "yes"), "rejected": chat("a", "b", "c", "no"), "chosen_bullets": "Mine"}])
    (pair,) = files.read_pairs(Path("sample"), "test")
    assert pair.prompt == (("user", "a"), ("assistant", "b"), ("user", "c"))
    styled = rewritten("bullets", pair, held_out=True)
    assert (styled.chosen, styled.rejected[1:]) == ("Mine", " no")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "a", "rejected": "b"}, "prompt is missing"),
        ({"prompt": " ", "chosen": "a", "rejected": "b"}, "the prompt is empty"),
        ({"prompt": "p", "chosen": "a", "rejected": [{"text": "b"}]}, "rejected is .*a role and a content"),
        ({"chosen": chat("p", "a"), "rejected": chat("q", "b")}, "`chosen` and `rejected` must be one conversation"),
    ],
)
def test_a_bad_row_is_named(row, message):
    write([dict(zip(COLUMNS, "pab", strict=True)), row])
    with pytest.raises(PMHError, match=rf"train\.jsonl, row 2: {message}"):
        files.read_pairs(Path("sample"), "train")


def test_a_row_that_prefers_nothing_is_left_out():
    write([dict(zip(COLUMNS, row, strict=True)) for row in ("pab", "pcc")])
    with pytest.warns(UserWarning, match="same answer twice.*row 2"):
        assert [pair.chosen for pair in files.read_pairs(Path("sample"), "test")] == ["a"]
    write([{"prompt": "p", "chosen": "", "rejected": "b"}])
    with pytest.raises(PMHError, match="no row with two different answers"):
        files.read_pairs(Path("sample"), "test")


def test_a_rewrite_keeps_the_words_that_matter_and_any_code():
    code = "```python\nthe = a if x else b. real\n\n```"
    text = f"Take the vitamin A pill. It is not just 3.5 mg of `a b`.\n{code}\n1. The end."
    for estimated, scored in STYLES.values():
        texts = [rewrite(text) for rewrite in estimated + scored]
        assert {text, *texts[: len(estimated)]}.isdisjoint(texts[len(estimated) :])
        for new in texts:
            assert code in new
            assert re.search(r"(?s)Take.*vitamin A pill.*is not.*3\.5 mg of `a b`.*end", new)
    listed = STYLES["bullets"][0][0](text)
    assert listed == f"- Take the vitamin A pill.\n- It is not just 3.5 mg of `a b`.\n{code}\n- The end."


@pytest.mark.parametrize("kind", ["GPT2", "Qwen2", "Gemma2"])
def test_dpo_starts_at_its_reference_and_then_rewards_the_ratio_of_transformers_own_likelihoods(kind):
    write_language_model(kind)
    model, reference = DPO("lm", beta=0.3), transformers.AutoModelForCausalLM.from_pretrained("lm")
    answers = [asked("Why?", "So."), asked("How so, then?", "Like this, you see.")]
    assert not model(answers).any()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.1)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained("lm"), []
    for (message,), text in answers:
        prompt, own = tokenizer(f"{message.content}\n").input_ids, tokenizer(text + tokenizer.eos_token).input_ids
        inputs = {"input_ids": torch.tensor([prompt + own]), "labels": torch.tensor([[-100] * len(prompt) + own])}
        expected.append(0.3 * len(own) * (reference(**inputs).loss - model.backbone.model(**inputs).loss))
    torch.testing.assert_close(model(answers), torch.stack(expected), atol=1e-4, rtol=1e-3)


def test_a_chat_template_is_used_and_long_texts_lose_their_far_ends():
    write_language_model(chat_template="{{ messages[0].content }}{{ '>' if add_generation_prompt }}")
    tokens = RewardModel("lm", max_tokens=8).encode([asked("abcdef", "123456"), asked("a", "")])
    tokenizer = transformers.AutoTokenizer.from_pretrained("lm")
    for mask, expected in (
        ("attention_mask", ["def>1234", "a><|endoftext|>"]),
        ("is_answer", ["1234", "<|endoftext|>"]),
    ):
        rows = zip(tokens["input_ids"], tokens[mask].bool(), strict=True)
        assert [tokenizer.decode(ids[kept]) for ids, kept in rows] == expected


def test_a_model_that_reads_both_ways_is_refused():
    write_language_model("Bert")
    with pytest.raises(PMHError, match="is a bert model, which does not write from left to right"):
        RewardModel("lm")


@pytest.mark.parametrize(
    ("task", "kind", "epochs", "where"), [("reward", RewardModel, 4, ""), ("dpo", DPO, 2, TWO_PROCESSES)]
)
def test_it_learns_and_its_scores_are_those_of_a_plain_loop(task, kind, epochs, where):
    write(), write_language_model()
    assert logged_by("fit", task, f"{SMALL} --trainer.max_epochs={epochs} {where}")["pmh/penalty"] > 0
    assert all(re.search("lora_|^head", name) for name in torch.load(checkpoint(), weights_only=True)["state_dict"])
    logged = scores_that_a_plain_loop_confirms(task, kind, where)
    assert logged["test/accuracy"] > 0.8
    if task == "dpo":  # a trained reward model ranks these few pairs rightly in every style
        assert logged["test/style_wins"] > 0


def test_a_style_overturns_rankings_of_a_reward_model_that_has_taken_one_step():
    write(), write_language_model()
    logged_by("fit", "reward", f"{SMALL} --trainer.max_steps=1")
    assert scores_that_a_plain_loop_confirms("reward", RewardModel)["test/style_wins"] > 0


def scores_that_a_plain_loop_confirms(task, kind, where=""):
    logged = logged_by("test", task, f"{SMALL} --ckpt_path={checkpoint()} {where}")
    model, data = kind.load_from_checkpoint(checkpoint()).eval(), PreferenceData("sample")
    data.setup("test")
    model.load_state_dict(weights_for(model, checkpoint(), "checkpoint"))  # as pmh diagnose loads it

    @torch.no_grad()
    def read(pairs):
        sides = ([Answer(pairs[row].prompt, pairs[row][side]) for row in range(8)] for side in (1, 2))
        rewards, features = zip(*(model.rewards_and_features(model.encode(side)) for side in sides), strict=True)
        return *rewards, torch.cat(features)

    chosen, rejected, features = read(data.test_set)
    assert logged["test/accuracy"] == (chosen > rejected).float().mean()
    predicted = model.predict_step(data.collate(data.test_set))
    torch.testing.assert_close(predicted, torch.stack([chosen, rejected], dim=1), atol=1e-4, rtol=1e-4)
    wins, tdis = [], []
    for style, pairs in data.shifted(data.test_set).items():
        new_chosen, new_rejected, moved = read(pairs)
        is_right = torch.cat([new_chosen > rejected, chosen > new_rejected]).float()
        wins.append(1 - is_right[(chosen > rejected).repeat(2)].mean().item())
        tdis.append(((moved - features).square().sum() / features.square().sum()).item())
        found = [logged[f"test/{name}/{style}"] for name in ("accuracy", "style_wins", "style_tdi")]
        assert found == pytest.approx([is_right.mean().item(), wins[-1], tdis[-1]], rel=1e-3, abs=1e-6)
    assert [logged["test/style_wins"], logged["test/style_tdi"]] == pytest.approx([sum(wins) / 6, sum(tdis) / 6], 1e-3)
    assert min(tdis) > 0
    return logged


@pytest.mark.parametrize(
    ("task", "arms"), [("reward", ("erm", "matched", "wrong", "signal")), ("dpo", ("augment", "matched"))]
)
def test_each_arm_of_a_study_ends_somewhere_else(task, arms):
    write(), write_language_model()
    runs = studied(task, f"{SMALL} --data.test_rows=2 --pmh.ramp=0 --trainer.limit_val_batches=0", arms)
    assert len({metrics["drift"] for metrics in runs.values()}) == len(arms)
    assert {f"shifted/{style}" for style in STYLES} <= runs["matched"].keys()


@pytest.mark.skipif(not (REAL_DATA / "sst2").exists(), reason="set PMH_DATA to a folder that holds sst2/")
def test_the_generated_pairs_choose_the_positive_review():
    dev = (REAL_DATA / "sst2/SST-2/dev.tsv").read_text().splitlines()
    labels = {text.strip(): label for text, label in (line.split("\t") for line in dev)}
    _, test = SentimentPairs(str(REAL_DATA / "sst2")).read()
    assert len(test) > 100
    assert {(labels[pair.chosen], labels[pair.rejected]) for pair in test} == {("1", "0")}

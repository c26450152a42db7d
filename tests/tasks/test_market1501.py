import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

pytest.importorskip("timm")

from pmh_tasks.market1501.data import Market1501Data
from pmh_tasks.market1501.model import ReIdentifier
from pmh_tasks.market1501.scores import Sightings, search_scores

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import loaded, names, write_market

TINY = f"{samples.TINY_RESNET} --data.root market --data.height 32 --data.width 16 --data.batch_size 12"


def on_a_circle(*rows):
    """From (angle, person, camera). Lengths differ, and must not matter."""
    angles, people, cameras = torch.tensor(rows).T
    lengths = torch.arange(1, len(rows) + 1)[:, None]
    return Sightings(lengths * torch.stack([angles.cos(), angles.sin()], dim=1), people, cameras)


def by_scikit_learn(queries, gallery):
    first, precision = [], []
    for query, similarity in enumerate(cosine_similarity(queries.embeddings, gallery.embeddings)):
        same_person = (gallery.people == queries.people[query]).numpy()
        kept = ~same_person | (gallery.cameras != queries.cameras[query]).numpy()
        if same_person[kept].any():
            first.append(same_person[kept][similarity[kept].argmax()])
            precision.append(average_precision_score(same_person[kept], similarity[kept]))
    return pytest.approx([np.mean(first), np.mean(precision)], abs=1e-5)


def test_a_worked_search():
    gallery = on_a_circle((0.1, 7, 1), (0.2, 0, 1), (0.3, 7, 2), (0.4, 8, 1), (0.5, 7, 3), (0.6, 9, 1))
    queries = on_a_circle((0, 7, 1), (0.4, 8, 2), (0.6, 9, 1))
    # Person 7: their own camera's image is passed over, which leaves wrong, right, wrong, right.
    # Person 8: right at once. Person 9: only their own camera saw them, so the query does not count.
    trapezoid = ((0 + 1 / 2) / 2 + (1 / 3 + 2 / 4) / 2) / 2
    expected = {"rank1": 1 / 2, "map": ((1 / 2 + 2 / 4) / 2 + 1) / 2, "map_trapezoid": (trapezoid + 1) / 2}
    assert search_scores(queries, gallery) == pytest.approx(expected)


def test_a_large_search_agrees_with_scikit_learn():
    centres, people = torch.randn(60, 8), torch.randint(60, (600,))
    everyone = Sightings(centres[people] + 0.7 * torch.randn(600, 8), people, torch.randint(3, (600,)))
    queries, gallery = map(everyone.select, torch.arange(600).chunk(2))
    found = search_scores(queries, gallery)
    assert [found["rank1"], found["map"]] == by_scikit_learn(queries, gallery)


def test_features_that_tell_nobody_apart_score_as_chance_whatever_the_order_of_the_gallery():
    gallery = Sightings(torch.ones(4, 2), torch.tensor([7, 7, 8, 9]), torch.full((4,), 2))
    found = search_scores(on_a_circle((0, 7, 1)), gallery)
    assert (found["rank1"], found["map"]) == (0, 2 / 4)


@pytest.mark.parametrize("root", ["market", "market/Market-1501-v15.09.15", "zipped"])
def test_junk_is_dropped_distractors_stay_and_validation_has_people_of_its_own(root):
    folder = write_market("market")
    shutil.make_archive(f"zipped/{folder.name}", "zip", "market")
    (folder / "query/0001_c1s1_000000_00.jpg").rename(folder / "query/0001_c1s1_000000_00.jpg.jpg")  # as some are
    data = loaded(Market1501Data(root, val_share=0.2))
    people, cameras, is_query = data.test_set.columns
    assert people.bincount().tolist() == [2, 6, 0, 6, 0, 6, 0, 6, 0, 6]
    for row, name in enumerate(names(data.test_set)):
        assert name.startswith(f"{people[row]:04d}_c{cameras[row]}")
        assert is_query[row] == (Path(data.test_set.path(row)).parent.name == "query")
    trained, validated = ({name[:4] for name in names(part)} for part in (data.train_set, data.val_set))
    assert (len(trained), len(validated), len(trained | validated)) == (8, 2, 10)
    assert data.train_set.columns[0].tolist() == [sorted(trained).index(name[:4]) for name in names(data.train_set)]
    assert data.val_set.columns[2].sum() == 4


def test_missing_and_misnamed_files_are_explained():
    with pytest.raises(PMHError, match=r"(?s)market does not exist.*Market-1501-v15\.09\.15\.zip.*query/"):
        loaded(Market1501Data("market"))
    folder = write_market("market", 4, 2)
    (folder / "query/0001_c1s1_000000_00.jpg").rename(folder / "query/me.jpg")
    with pytest.raises(PMHError, match=r"me\.jpg is not named as PERSON_cCAMERA"):
        loaded(Market1501Data("market"))
    shutil.rmtree(folder / "query")
    with pytest.raises(PMHError, match="has no images in query/"):
        loaded(Market1501Data("market"))


def test_shifted_queries_search_the_clean_gallery_on_one_process_or_two():
    write_market("market")
    model = ReIdentifier("test_resnet", pretrained=False)
    # 36 training images make 18 a process, and so a last batch of one.
    data = Market1501Data("market", batch_size=17, height=32, width=16, shifts=["brightness_0.5"])
    Path("market/Market-1501-v15.09.15/query/0001_c1s1_000000_00.jpg").unlink()  # an odd count, which DDP pads
    found = samples.scores_of_two_processes(model, data)
    assert found == pytest.approx(samples.scores(model, data))

    images, people, cameras, is_query, _ = data.collate(list(data.test_set))
    with torch.no_grad():
        clean, dark = (Sightings(model.eval()(x / 255), people, cameras) for x in (images, (images / 2).round()))
    for suffix, queries in (("", clean), ("/brightness_0.5", dark)):
        expected = by_scikit_learn(queries.select(is_query == 1), clean.select(is_query == 0))
        assert [found[f"test/rank1{suffix}"], found[f"test/map{suffix}"]] == expected
    predicted = torch.cat([batch["embedding"] for batch in samples.predictions(model, data)])
    torch.testing.assert_close(predicted, torch.nn.functional.normalize(clean.embeddings))
    assert found["test/map"] != found["test/map/brightness_0.5"]


def test_the_built_in_config_learns_and_is_tested_under_every_shift(capsys):
    write_market("market", 20, 8)
    found = samples.fit_and_test("market1501", f"{TINY} --trainer.max_epochs 4 --model.learning_rate 0.003", capsys)
    assert found["test/map"] > 0.6
    assert sum(name.startswith("test/rank1/") for name in found) == 8


def test_a_head_too_small_for_the_people_is_refused(capsys):
    write_market("market")
    with pytest.raises(SystemExit):
        samples.pmh("fit", "market1501", f"{TINY} --model.people 5")
    assert "Pass `--model.people 9`" in capsys.readouterr().err


def test_a_study_takes_the_mean_over_shifts_and_resumes_though_its_trial_batch_has_no_answer():
    write_market("market")
    options = "--data.shifts [noise_0.1,blur_3] --data.batch_size 2 --trainer.max_steps 2 --out out --seeds 1 --arms"
    for arms in ("matched", "matched signal"):
        samples.pmh("study", "market1501", f"{TINY} {options} {arms}")
    runs = StudyResult.load("out").runs
    assert len(runs) == 2
    metrics = runs[0].metrics
    assert metrics["shifted"] == pytest.approx((metrics["shifted/noise_0.1"] + metrics["shifted/blur_3"]) / 2)

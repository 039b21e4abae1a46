import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import vltk
from tests import made_up
from vltk.batches.draws import Draws
from vltk.batches.streams import Layout
from vltk.batches.task_loader import TaskBatch
from vltk.errors import UsageError, VltkError
from vltk.nn.layers import initialise
from vltk.nn.packing import fixed_weights
from vltk.store.artifact import Artifact
from vltk.tasks.retrieval import LOSSES, Retrieval

EXACT = {"precision": "fp32", "workers": 1}
TINY = {"size": "tiny", "steps": 3, "batch_size": 8, **EXACT}
CLIP = {"width": 32, "text_width": 32, "layers": 1, "text_layers": 1, "image_size": 32}
CAPTIONS = ["a dog", "the cat", "a dog", "red water", "blue grass", "dogs sits on"]


@pytest.fixture(scope="module")
def dual(shapes, tmp_path_factory):
    options = TINY | {"output": tmp_path_factory.mktemp("dual")}
    return vltk.finetune(task="retrieval", data=shapes.dataset, arch="clip", settings=CLIP, **options)


@pytest.fixture(scope="module")
def fusion(shapes, tmp_path_factory):
    options = TINY | {"output": tmp_path_factory.mktemp("fusion"), "settings": {"width": 32}}
    return vltk.finetune(task="retrieval", data=shapes.features, arch="unified-vlp", **options)


def evaluated(model, **options):
    folder = vltk.evaluate(model, **EXACT, **options)
    rows = pq.read_table(folder / "predictions.parquet").to_pylist()
    return json.loads((folder / "scores.json").read_text()), {(r["direction"], r["query"]): r for r in rows}


def made_up_batch():
    rows, places = [{"caption": caption} for caption in CAPTIONS], np.arange(len(CAPTIONS))
    visual = made_up.images(len(rows), np.random.default_rng(0))
    return TaskBatch(Draws(0, 0), rows, np.array([0, 1, 2, 3, 3, 4]), places, visual, Layout([1] * len(rows)))


def test_the_losses_on_paper():
    scores, is_wrong = torch.tensor([[0.0, 0.0, 99.0]]), torch.tensor([[True, False]])
    found = {name: loss(scores, is_wrong).total.item() for name, loss in LOSSES.items()}
    assert found == pytest.approx({"softmax": np.log(2), "binary": 2 * np.log(2), "hinge": 0.2})


def test_the_negative_is_the_wrong_caption_that_the_model_likes_best():
    system, batch = made_up.model("lxmert").eval(), made_up_batch()
    task = Retrieval(system, replace(Retrieval.defaults, loss="softmax", negatives=1))
    scores = system.similarity(
        system.encode_text(task.tokens(CAPTIONS)), system.encode_images(batch.visual)
    ).T
    true = [{0, 2}, {1}, {0, 2}, {3, 4}, {3, 4}, {5}]  # by an equal caption, or by the same picture
    hardest = torch.stack(
        [row[sorted({*range(6)} - own)].max() for row, own in zip(scores, true, strict=True)]
    )
    torch.testing.assert_close(task(batch)["softmax"].total, (hardest - scores.diag()).exp().log1p().sum())


@pytest.mark.parametrize("arch", ["lxmert", "unified-vlp"])
def test_parts_of_a_batch_add_up_to_the_whole(arch):
    task = Retrieval(made_up.model(arch).eval(), replace(Retrieval.defaults, loss="softmax+binary+hinge"))
    initialise(task, 0.1)
    first, second = map(task, made_up_batch().split(2))
    for name, whole in task(made_up_batch()).items():
        torch.testing.assert_close((first[name] + second[name]).mean, whole.mean)


def test_the_shortcuts_of_scoring_all_pairs_change_no_score():
    system = made_up.model("lxmert").eval()
    texts = system.encode_text(system.tokenizer.encode(CAPTIONS, 20))
    images = system.encode_images(made_up_batch().visual)
    shifted = [system.pair_scores(texts.select(np.roll(np.arange(6), -by)), images) for by in range(6)]
    with fixed_weights():
        found = system.similarity(texts, images)
    for by, expected in enumerate(shifted):
        torch.testing.assert_close(found.roll(-by, 0).diag(), expected.detach(), atol=1e-4, rtol=0)


def test_a_shortlist_is_another_models_best_in_this_ones_order(fusion, dual):
    (whole, everything), (_, first) = evaluated(fusion), evaluated(dual)
    assert evaluated(fusion, shortlist=1000, shortlist_model=dual)[0]["scores"] == whole["scores"]
    report, found = evaluated(fusion, shortlist=3, shortlist_model=dual)
    assert report["protocol"]["shortlist"] == 3 and report["protocol"]["shortlist_model"] == dual.name
    for query, row in found.items():
        assert {*row["top"][:3]} == {*first[query]["top"][:3]} and row["top"][3:] == first[query]["top"][3:]
        if query[0] == "t2i":
            known = [item for item in everything[query]["top"] if item in row["top"][:3]]
            assert row["top"][: len(known)] == known
    with pytest.raises(UsageError, match="--shortlist-model"):
        evaluated(fusion, shortlist=3)


def test_a_shuffled_picture_goes_by_the_name_of_the_one_that_it_replaces(dual, shapes):
    report, found = evaluated(dual, shuffle_images=True)
    for row in Artifact.open(shapes.dataset).table("captions").to_pylist():
        if (asked := found.get(("t2i", row["id"]))) and asked["rank"] <= 10:
            assert asked["top"][asked["rank"] - 1] == row["media"][0]
    ranks = np.array([row["rank"] for row in found.values() if row["direction"] == "t2i"])
    assert report["scores"]["t2i_r5"] == pytest.approx(100 * (ranks <= 5).mean(), abs=0.01)


def test_a_named_dataset_is_ranked_whole_and_its_folds_are_in_order(dual, monkeypatch):
    monkeypatch.setitem(Retrieval.official, "shapes", Retrieval.official["coco-karpathy"])
    protocol = evaluated(dual, split="train")[0]["protocol"]
    assert protocol["gallery"] == protocol["images"] > 100
    rows = evaluated(dual, split="train", gallery=36)[1].values()
    folds = [
        fold for _, fold in sorted((row["query"], row["fold"]) for row in rows if row["direction"] == "i2t")
    ]
    assert folds == sorted(folds) and len(set(folds)) == 3


def test_stored_rankings_score_the_same_again(dual):
    folder = vltk.evaluate(dual, split="train", limit=50, gallery=20, **EXACT)
    stored, again = json.loads((folder / "scores.json").read_text()), vltk.score(predictions=folder)
    assert again["scores"] == stored["scores"]
    low, high = stored["protocol"]["intervals"]["rsum"]
    assert low < stored["scores"]["rsum"] < high


def test_a_matrix_and_lists_from_elsewhere(tmp_path):
    def score(name, **settings):
        paths = {"predictions": tmp_path / name, "references": tmp_path / "truth.json"}
        return vltk.score("retrieval", **paths, settings=settings)["scores"]

    (tmp_path / "truth.json").write_text(json.dumps({"a": ["1", "2"], "b": ["3"], "c": ["4"], "d": ["5"]}))
    matrix = np.array([[9, 1, 2, 0], [3, 1, 4, 0], [6, 6, 1, 0], [0, 7, 3, 0], [0, 0, 0, 1]], float)
    np.save(tmp_path / "scores.npy", matrix.T)
    assert [score("scores.npy")[name] for name in ("t2i_r1", "i2t_r1")] == [40, 50]
    assert score("scores.npy", gallery=2)["t2i_r1"] == 80
    np.save(tmp_path / "nan.npy", matrix * np.nan)
    rows = [
        {"direction": "t2i", "query": query, "top": [*"abcd"]}
        for query in ("a#0", "a#1", "b#0", "c#0", "d#0")
    ]
    for name, some in {"whole": rows, "short": rows[1:], "doubled": rows + rows[:1]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(some))
    assert score("whole.json") == {"t2i_r1": 40, "t2i_r5": 100, "t2i_r10": 100}
    for name, fault in {
        "nan.npy": "NaN",
        "short.json": "no prediction",
        "doubled.json": "more than one",
    }.items():
        with pytest.raises(VltkError, match=fault):
            score(name)

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import vltk
from vltk.batches.visuals import StoredFeatures
from vltk.errors import UsageError, VltkError
from vltk.stages.evaluate import evaluate
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact
from vltk.train.saved import load_model


def report(path):
    return json.loads((path / "scores.json").read_text())


@pytest.fixture(scope="module")
def model(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return pretrain(
        shapes.features, arch="lxmert", size="tiny", steps=30, settings={"width": 32}, output=folder
    )


def test_ranks_equal_those_from_scoring_each_pair_alone(model, shapes):
    scores = evaluate(model, precision="fp32")
    predictions = pq.read_table(scores / "predictions.parquet").to_pylist()
    captions = [
        row for row in Artifact.open(shapes.dataset).table("captions").to_pylist() if row["split"] == "val"
    ]
    source, system = StoredFeatures([Artifact.open(shapes.features)]), load_model(model)
    keys = sorted({row["media"][0] for row in captions})
    numbers = [source.samples.columns["key"].to_pylist().index(key) for key in keys]
    with torch.no_grad():
        images = [system.encode_images(source.load(np.array([number]))) for number in numbers]
        expected = {}
        for row in captions:
            text = system.encode_text(system.tokenizer.encode([row["caption"]], 20))
            alone = [system.similarity(text, image).item() for image in images]
            expected[row["id"]] = sum(score >= alone[keys.index(row["media"][0])] for score in alone)
    assert {row["query"]: row["rank"] for row in predictions if row["direction"] == "t2i"} == expected
    found = report(scores)
    assert found["scores"]["t2i_r5"] == round(100 * np.mean([rank <= 5 for rank in expected.values()]), 2)
    assert found["protocol"]["gallery"] == len(keys)
    assert found["protocol"]["chance"]["t2i_r1"] == round(100 / len(keys), 2)


def test_a_reloaded_model_scores_what_it_scored_in_training(model):
    last = pq.read_table(model / "metrics.parquet").to_pylist()[-1]
    scores = report(evaluate(model))["scores"]
    for name in ("perplexity", "mlm_accuracy", "matching_accuracy"):
        assert scores[name] == round(last[f"val_{name}"], 2)


def test_folds_query_everything_once_and_say_when_the_split_was_trained_on(model):
    scores = evaluate(model, task="retrieval", split="train", gallery=20, limit=50)
    protocol, predictions = (
        report(scores)["protocol"],
        pq.read_table(scores / "predictions.parquet").to_pylist(),
    )
    assert (protocol["images"], protocol["gallery"], protocol["folds"]) == (50, 20, 3)
    assert protocol["images_seen_in_training"] == 50
    assert len({(row["direction"], row["query"]) for row in predictions}) == len(predictions) == 50 + 250
    assert "perplexity" not in report(scores)["scores"]


def test_another_dataset_is_extracted_as_the_models_own_was(model, shapes):
    scores = evaluate(model, data=fetch("shapes", seed=1, limit=30, workers=1))
    used = Artifact.open(scores).inputs()[1]
    assert used.manifest.options == Artifact.open(shapes.features).manifest.options
    assert report(scores)["protocol"]["images_seen_in_training"] == 0


def test_training_images_are_recognised_in_another_dataset(model):
    scores = evaluate(model, data=fetch("shapes", limit=20, workers=1), split="train+val")
    assert report(scores)["protocol"]["images_seen_in_training"] == 18


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_model_is_refused(model, shapes, tmp_path, name):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-64] + bytes(64))
    with pytest.raises(VltkError, match=f"{name} is missing or has changed"):
        evaluate(copy, data=shapes.features)


def test_loading_takes_what_eval_takes(model, shapes):
    loaded, stored = vltk.load_model(model, best=True).state_dict(), load_file(model / "best.safetensors")
    torch.testing.assert_close(loaded, stored, atol=0, rtol=0)
    with pytest.raises(UsageError, match="has no average"):
        vltk.load_model(model, average=True)
    with pytest.raises(UsageError, match="needs a model"):
        vltk.load_model(shapes.features)


def test_one_image_gives_no_matching_or_retrieval_score(model):
    scores = report(evaluate(model, data=fetch("shapes", limit=10, workers=1)))["scores"]
    assert set(scores) == {"perplexity", "mlm_accuracy"}


def test_features_from_another_extractor_are_refused(model):
    other = extract(fetch("shapes", limit=10, workers=1), image_size=96, regions=6)
    with pytest.raises(UsageError, match="differs from the model's own features in image_size"):
        evaluate(model, data=other)


def test_a_model_that_cannot_rank_reports_its_objective_and_refuses_retrieval(shapes):
    model = pretrain(shapes.features, arch="unified-vlp", size="tiny", steps=1)
    assert set(report(evaluate(model))["scores"]) == {"perplexity", "mlm_accuracy"}
    with pytest.raises(UsageError, match="cannot do retrieval"):
        evaluate(model, task="retrieval")

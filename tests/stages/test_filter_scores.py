import numpy as np
import pytest
import torch

from tests.foreign import captions_by, photo, write_samples
from vltk.stages.adopt import open_data
from vltk.stages.filter import filter_dataset
from vltk.stages.model_inputs import visual_source
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact
from vltk.train.saved import load_model

WORDS = ["red", "blue", "dog", "cat", "runs", "sits", "grass", "water"]


def write(path, seeds):
    def captions(seed):
        rng = np.random.default_rng(seed)
        return [" ".join(rng.choice(WORDS, length)) for length in (3, 4, 5)[: 1 + seed % 3]]

    write_samples(path, {str(n): {"jpg": photo(n), "json": {"captions": captions(n)}} for n in seeds})


def scores_one_by_one(model, dataset, visuals):
    """By key and caption."""
    system = load_model(model)
    source = visual_source([visuals], system, 1)
    keys, found = source.samples.columns["key"].to_pylist(), {}
    with torch.no_grad():
        for key, captions in captions_by("key", dataset).items():
            image = system.encode_images(source.load(np.array([keys.index(key)])))
            for caption in captions:
                text = system.encode_text(system.tokenizer.encode([caption], system.preset.max_tokens))
                found[key, caption] = system.similarity(text, image).item()
    return found


def pairs(path):
    return {(key, text) for key, texts in captions_by("key", Artifact.open(path)).items() for text in texts}


def test_a_share_sets_the_bar_for_shards_that_come_later(tmp_path):
    write(tmp_path / "t/0.tar", range(9))
    write(tmp_path / "t/1.tar", range(9, 15))
    first = open_data(tmp_path / "t")
    model = pretrain(first.path, arch="clip", size="tiny", steps=2, batch_size=8, workers=1)
    options = {"model": model, "keep_share": 0.4, "precision": "fp32", "workers": 1}
    scores = scores_one_by_one(model, first, first)
    best = sorted(scores, key=scores.get)[-12:]
    result = filter_dataset(first.path, **options)
    assert pairs(result) == set(best)
    for part in ("2/2", "1/2"):  # they share the scoring, and one bar holds for both
        shared = filter_dataset(first.path, part=part, output=tmp_path / "parts", **options)
    assert Artifact.open(shared).fingerprint == Artifact.open(result).fingerprint
    for row in Artifact.open(result).stored(["key", "match_score"]).to_pylist():
        own = max(score for (key, _), score in scores.items() if key == row["key"])
        assert row["match_score"] == pytest.approx(own, abs=1e-3)

    write(tmp_path / "t/2.tar", range(15, 30))
    grown = open_data(tmp_path / "t")
    later = scores_one_by_one(model, grown, grown)
    assert filter_dataset(grown.path, **options) == result
    assert pairs(result) == {pair for pair, score in later.items() if score >= scores[best[0]]} > set(best)


def test_a_model_that_reads_features_has_them_extracted_as_its_own_were(tmp_path):
    from vltk.stages.extract import extract

    write(tmp_path / "own.tar", range(8))
    write(tmp_path / "other.tar", range(8, 16))
    own, other = (
        extract(tmp_path / f"{name}.tar", features="patch", image_size=32) for name in ("own", "other")
    )
    model = pretrain(own, arch="lxmert", size="tiny", steps=2, batch_size=8, workers=1)
    scores = scores_one_by_one(model, open_data(tmp_path / "other.tar"), Artifact.open(other))
    bar = float(np.mean(sorted(scores.values())[7:9]))
    result = filter_dataset(tmp_path / "other.tar", model=model, min_score=bar, precision="fp32", workers=1)
    assert pairs(result) == {pair for pair, score in scores.items() if score >= bar}

"""ERNIE-ViL's masking, and where its graphs come from."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests import made_up
from tests.made_up import TOKENIZER
from vltk.batches.examples import Examples
from vltk.batches.graphs import SceneGraphs
from vltk.batches.parsing import ENGLISH, parse_captions, read_graph
from vltk.errors import UsageError
from vltk.objectives import nodes
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact

QUICK = {"size": "tiny", "steps": 2, "batch_size": 4, "workers": 1}


def masked(caption, graph, arch="ernie-vil", copies=1, **settings):
    """[copies, tokens], without [CLS] and [SEP]."""
    batch = replace(made_up.batch(captions=copies * [caption]), graphs=copies * [graph])
    return made_up.model(arch, **settings).choose_words(batch).reshape(copies, -1)[:, 1:-1]


@pytest.mark.parametrize("arch", ["ernie-vil", "uniter"])
def test_a_nodes_tokens_are_masked_together_at_the_rate(arch):
    assert len(TOKENIZER.encode(["runs under cats"], 20).values) > 5  # a word of several pieces
    graph, settings = (("dog", "runs under cats", "water"),), {"mask_at_least_one": False, "word_share": 0}
    chosen = masked("dog runs under cats water", graph, arch, 600, node_share=0.3, **settings)
    assert (chosen[:, 1:-1] == chosen[:, [1]]).all() and not chosen[:, [0, -1]].any()
    assert chosen[:, 1].mean() == pytest.approx(0.3, abs=0.06)


def test_what_a_masked_node_links_stays_visible():
    graph = read_graph("(dog, is, red), (dog, runs on, grass), (cat), (water, blue)")
    [chosen] = masked("a red dog runs on grass cat", graph, node_share=1, word_share=1)
    assert chosen.tolist() == [True, True, False, True, True, False, True]


def test_a_repeated_word_is_taken_where_its_node_is():
    [chosen] = masked("red cat under the red dog", (("dog", "red"),), node_share=1, word_share=0)
    assert np.flatnonzero(chosen).tolist() == [4]


@pytest.mark.parametrize("text", ["dog, red", "(dog, , grass)", "(a, b, c, d)", '[["dog"]]', "(dog"])
def test_a_cell_that_is_no_graph_is_refused(text):
    with pytest.raises(UsageError, match="not a scene graph"):
        read_graph(text)


def test_the_parser_finds_objects_attributes_and_relations(caption_parser):
    found = parse_captions(["A white cat sits in front of a brown car", "The girl is throwing a ball", "..."])
    assert set(found[0]) == set(read_graph("(cat, white), (car, brown), (cat, sits in front of, car)"))
    assert set(found[1]) == set(read_graph("(girl, throwing, ball)")) and not found[2]
    with pytest.raises(UsageError, match="python -m spacy download en_absent"):
        parse_captions(["a cat"], "en_absent")


def test_a_column_gives_the_graphs_of_all_an_images_captions(tmp_path, monkeypatch):
    rows = [["path", "caption", "scene_graph"]]
    for number in range(20):
        Image.new("RGB", (64, 64), (12 * number, 0, 0)).save(tmp_path / f"{number}.jpg")
        rows += [[f"{number}.jpg", f"{one} dog {number}", f"(dog {number}, {one})"] for one in ("red", "wet")]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    dataset = fetch(
        tmp_path, captions=tmp_path / "rows.csv", save_additional_columns=["scene_graph"], workers=1
    )

    opened = Artifact.open(dataset)
    examples = Examples.read(opened, opened)
    for text, graph in zip(examples.texts(), SceneGraphs([opened], "absent", 20).of(examples), strict=True):
        assert tuple(text.split(" ", 1))[::-1] in graph
    seen = []
    monkeypatch.setattr(
        "vltk.systems.fusion_corruption.with_nodes",
        lambda *given: seen.append(nodes.with_nodes(*given)) or seen[-1],
    )
    pretrain(dataset, arch="vilt", settings={"node_share": 1, "word_share": 0, "parser": "absent"}, **QUICK)
    assert [chosen.sum() for chosen in seen] == [4, 4]


def test_mvptr_keeps_the_phrases_that_many_captions_have(shapes, caption_parser):
    model = pretrain(
        shapes.features, arch="mvptr", settings={"phrase_captions": 3, "parsed_captions": 400}, **QUICK
    )
    phrases = json.loads((model / "config.json").read_text())["data"]["phrases"]
    assert ["red", "circle"] in phrases and ["circle", "red"] not in phrases
    dataset = Artifact.open(shapes.dataset)
    graphs, examples = SceneGraphs([dataset], ENGLISH, 20), Examples.read(dataset, dataset).spread(40)
    assert graphs.common_phrases(examples, 1, 40) and not graphs.common_phrases(examples, 40, 40)

"""Each table is read back from its words, against the scenes, knowing nothing of how it was written."""

import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from vltk.sources.scenes import make_scene
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

THING = re.compile(r"an? (\w+) (\w+)")
CORNERS = ["circle", "triangle", "square", "star", "cross"]
ITALIAN = {
    "cerchio": "circle",
    "quadrato": "square",
    "triangolo": "triangle",
    "stella": "star",
    "croce": "cross",
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return Artifact.open(
        fetch("shapes", limit=400, image_size=16, output=tmp_path_factory.mktemp("s"), workers=1)
    )


@pytest.fixture(scope="module")
def rows(dataset):
    """A table's rows, each with the shapes of its pictures."""
    stored = dataset.stored(["key", "url", "split"]).to_pylist()
    scenes = {(row["key"], row["split"]): make_scene(row["url"]).shapes for row in stored}
    return lambda name: [
        (row, *(scenes[key, row["split"]] for key in row["media"])) for row in dataset.table(name).to_pylist()
    ]


def shows(shapes, text):
    return set(THING.findall(text)) <= {(shape.colour, shape.kind) for shape in shapes}


def named(shapes, text):
    """The one shape that has every colour and kind in the text."""
    words = set(re.findall(r"\w+", text)) & {word for one in shapes for word in (one.colour, one.kind)}
    [shape] = [one for one in shapes if words and words <= {one.colour, one.kind}]
    return shape


def answer_to(question, shapes):
    if question.startswith("how many"):
        return str(len(shapes))
    if question.startswith("is "):
        colour, kind = re.fullmatch(
            r"is (?:there anything|the) (\w+)(?: shape a (\w+))?\?", question
        ).groups()
        return "yes" if any(one.colour == colour and kind in (None, one.kind) for one in shapes) else "no"
    return getattr(named(shapes, question), "colour" if "colour" in question else "kind")


def test_answers_and_labels_are_true(rows):
    for row, shapes in rows("vqa") + rows("gqa"):
        assert set(row["answers"]) == {answer_to(row["question"], shapes)}
    for row, left, right in rows("nlvr2"):
        assert row["label"] == str(shows(left if "left" in row["sentence"] else right, row["sentence"]))
    for row, shapes in rows("entailment"):
        if_shown = "neutral" if "it is" in row["sentence"] else "entailment"
        assert row["label"] == (if_shown if shows(shapes, row["sentence"].split(",")[0]) else "contradiction")
    for row, shapes in rows("foils"):
        assert shows(shapes, row["caption"]) and not shows(shapes, row["foil"])
    for row, shapes in rows("translations"):
        assert ITALIAN[row["translation"].split()[2]] == named(shapes, row["text"]).kind
    for row, shapes in rows("classification"):
        assert sum(one.kind == row["label"] for one in shapes) > len(shapes) / 2
    for row, _ in rows("glue"):
        assert (row["sentence2"].split()[-1] in row["sentence1"].split()) == (row["label"] == "entailment")


def test_one_choice_is_right(rows):
    for row, shapes in rows("choices"):
        colour = row["question"].split()[-2]
        said = [one.replace("the", "a") if " " in one else f"a {colour} {one}" for one in row["choices"]]
        assert [at for at, text in enumerate(said) if shows(shapes, text)] == [row["answer"]]
    for row, shapes in rows("vcr"):
        at = int(re.search(r"\[(\d)]", row["question"])[1])
        assert named(shapes, row["labels"][at]) == shapes[at]
        assert row["choices"].index(f"[{at}] is {shapes[at].colour}") == row["answer"]
        assert row["rationales"].index(f"[{at}] is the one {shapes[at].place}") == row["rationale"]
    for row, shapes in rows("dialogues"):
        it = named(shapes, row["caption"])
        truths = [
            f"a {it.kind}",
            it.place,
            *(answer_to(question, shapes) for question in row["questions"][2:]),
        ]
        assert row["answers"] == truths
        assert [own[at] for own, at in zip(row["options"], row["true_options"], strict=True)] == truths
        assert np.argmax(row["relevance"]) == row["true_options"][row["relevance_round"] - 1]


def test_boxes_are_those_of_what_is_named(rows):
    for row, shapes in rows("referring"):
        assert row["boxes"][row["target"]] == pytest.approx(named(shapes, row["text"]).box)
    for row, shapes in rows("phrases"):
        assert row["boxes"] == [pytest.approx(named(shapes, row["sentence"][row["start"] : row["end"]]).box)]
    for row, shapes in rows("relationships"):
        corners = [CORNERS.index(named(shapes, label).kind) for label in row["labels"]]
        for a, predicate, b in zip(row["subjects"], row["predicates"], row["objects"], strict=True):
            assert np.sign(corners[a] - corners[b]) == ("more" in predicate) - ("fewer" in predicate)


@pytest.mark.parametrize(
    ("table", "text", "target", "most"),
    [
        ("vqa", "question", "answers", 0.4),
        ("gqa", "question", "answers", 0.45),
        ("nlvr2", "sentence", "label", 0.5),
        ("entailment", "sentence", "label", 0.68),
        ("vcr", "question", "answer", 0.35),
        ("choices", "question", "answer", 0.4),
        ("referring", "text", "target", 0.6),
        ("translations", "text", "translation", 0.3),
    ],
)
def test_even_knowing_every_text_by_heart_leaves_most_to_the_picture(dataset, table, text, target, most):
    seen = defaultdict(Counter)
    for row in (examples := dataset.table(table).to_pylist()):
        seen[row[text]][str(row[target])] += 1
    assert sum(max(targets.values()) for targets in seen.values()) / len(examples) <= most


def test_a_raised_limit_gives_the_examples_of_one_run(dataset, tmp_path):
    for limit in (7, 40):
        grown = Artifact.open(fetch("shapes", limit=limit, image_size=16, output=tmp_path / "s", workers=1))
    pairs = grown.table("nlvr2").to_pylist()
    assert pairs == [row for row in dataset.table("nlvr2").to_pylist() if int(max(row["media"])) < 40]
    assert "qa" not in grown.table_names()  # which pretraining would take for descriptions

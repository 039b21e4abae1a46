"""The metrics against their definitions, written out plainly, and against what must not change them."""

import math
from collections import Counter
from itertools import product
from statistics import mean

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from vltk.metrics.answers import vqa_accuracy
from vltk.metrics.boxes import iou
from vltk.metrics.dialogue import ndcg
from vltk.metrics.measures import estimate, median
from vltk.metrics.scoring import score

WORDS = st.lists(st.sampled_from("abc"), max_size=7)
CAPTIONED = st.lists(
    st.tuples(WORDS, st.lists(WORDS.filter(bool), min_size=1, max_size=3)), min_size=1, max_size=5
)


def grams(words, order):
    return Counter(tuple(words[at : at + order]) for at in range(len(words) - order + 1))


def caption_scores(images):
    predictions = [{"id": str(at), "prediction": " ".join(said)} for at, (said, _) in enumerate(images)]
    references = [
        {"id": str(at), "caption": " ".join(one)} for at, (_, true) in enumerate(images) for one in true
    ]
    tables = map(pa.Table.from_pylist, (references, predictions))
    return score("captioning", *tables, intervals=False, tokenised=True).scores


@given(CAPTIONED)
def test_bleu_is_clipped_precision_with_a_penalty_for_brevity(images):
    length = sum(len(said) for said, _ in images)
    closest = sum(min((abs(len(one) - len(said)), len(one)) for one in true)[1] for said, true in images)
    found, precisions = caption_scores(images), []
    for order in range(1, 5):
        matched = sum(
            min(count, max(grams(one, order)[gram] for one in true))
            for said, true in images
            for gram, count in grams(said, order).items()
        )
        precisions.append((matched + 1e-15) / (sum(grams(said, order).total() for said, _ in images) + 1e-9))
        brevity = math.exp(min(0, 1 - closest / length)) if length else 0
        assert found[f"bleu{order}"] == approx(100 * brevity * math.prod(precisions) ** (1 / order), abs=1e-6)


@given(CAPTIONED)
def test_cider_is_a_clipped_cosine_of_weighted_ngrams(images):
    def vector(words, order):
        return {
            gram: count * math.log(len(images) / max(images_with(gram), 1))
            for gram, count in grams(words, order).items()
        }

    def images_with(gram):
        return sum(any(gram in grams(one, len(gram)) for one in true) for _, true in images)

    def similarity(said, one, order):
        ours, theirs = vector(said, order), vector(one, order)
        shared = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours.keys() & theirs.keys())
        gap = grams(said, 2).total() - grams(one, 2).total()
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        return shared / (norms or 1) * math.exp(-(gap**2) / 72)

    each = [mean(similarity(said, *pair) for pair in product(true, range(1, 5))) for said, true in images]
    assert caption_scores(images)["cider"] == approx(1000 * mean(each), abs=1e-6)


COLOURS = st.sampled_from(["red", "pink", "blue"])


@given(COLOURS, st.lists(COLOURS, min_size=10, max_size=10))
def test_vqa_is_the_mean_over_each_nine_annotators(answer, answers):
    nines = [answers[:at] + answers[at + 1 :] for at in range(10)]
    assert vqa_accuracy(answer, answers) == approx(mean(min(nine.count(answer) / 3, 1) for nine in nines))


BOXES = st.lists(st.integers(0, 6), min_size=4, max_size=4)


@given(BOXES, BOXES)
def test_overlap_is_that_of_the_cells_that_two_boxes_cover(a, b):
    ours, theirs = (set(product(range(x0, x1), range(y0, y1))) for x0, y0, x1, y1 in (a, b))
    assert iou([a], [b]).item() == approx(len(ours & theirs) / max(len(ours | theirs), 1))


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 0.5, 1])), max_size=8))
def test_ndcg_ranks_the_worse_of_a_tie_first(options):
    options = [*options, (1, 0.5)]
    depth = sum(gain > 0 for _, gain in options)

    def gained(key):
        return sum(gain / math.log2(at + 2) for at, (_, gain) in enumerate(sorted(options, key=key)[:depth]))

    expected = gained(lambda one: (-one[0], one[1])) / gained(lambda one: -one[1])
    assert ndcg(*map(list, zip(*options, strict=True))) == approx(expected)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_the_median_is_numpys(ranks):
    assert estimate({"m": median(np.array(ranks))}, {}, intervals=False).scores["m"] == np.median(ranks)


LABELS, HALVES = st.sampled_from(["cat", "dog", "hen"]), st.integers(-6, 6).map(lambda number: number / 2)
SPANS = st.tuples(st.integers(0, 9), st.integers(1, 5)).map(lambda pair: [float(pair[0]), float(sum(pair))])
AREAS = st.tuples(SPANS, SPANS).map(lambda sides: [side[end] / 14 for end in (0, 1) for side in sides])
# For each task: its truths, the columns that hold one, and the prediction that equals one.
TASKS = {
    "vqa": (COLOURS, lambda true: {"answers": [true] * 10}, str),
    "video-qa": (COLOURS, lambda true: {"answers": [true]}, str),
    "entailment": (LABELS, lambda true: {"label": true}, str),
    "classification": (LABELS, lambda true: {"label": true}, lambda true: [true]),
    "choices": (st.integers(0, 2), lambda true: {"answer": true}, int),
    "sentiment": (HALVES, lambda true: {"score": true}, float),
    "referring": (AREAS, lambda true: {"boxes": [true], "target": 0}, list),
    "grounding": (AREAS, lambda true: {"boxes": [true]}, lambda true: [true]),
    "moments": (SPANS, lambda true: {"start": true[0], "end": true[1]}, lambda true: [[*true, 1.0]]),
}


def scored(task, pairs, **options):
    _, columns, prediction = TASKS[task]
    references = [{"id": str(at), **columns(true)} for at, (true, _) in enumerate(pairs)]
    predictions = [{"id": str(at), "prediction": prediction(said)} for at, (_, said) in enumerate(pairs)]
    return score(task, pa.Table.from_pylist(references), pa.Table.from_pylist(predictions[::-1]), **options)


@pytest.mark.parametrize("task", TASKS)
@given(data=st.data())
def test_order_and_repetition_change_no_score_and_the_truth_scores_best(task, data):
    pairs = data.draw(st.lists(st.tuples(TASKS[task][0], TASKS[task][0]), min_size=1, max_size=6))
    found = scored(task, pairs, intervals=False).scores
    assert scored(task, data.draw(st.permutations(pairs * 2)), intervals=False).scores == approx(found)
    best = scored(task, [(true, true) for true, _ in pairs], intervals=False).scores
    best.pop("pearson", None)  # which is 0 for a constant
    assert best == approx({name: 0 if name == "mae" else 100 for name in best})

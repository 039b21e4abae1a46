import math
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from vltk.errors import VltkError
from vltk.metrics.answers import normalise, soft_scores, vqa_accuracy
from vltk.metrics.cider import CiderReward
from vltk.metrics.measures import estimate, mean
from vltk.metrics.ptb import caption_words
from vltk.metrics.rouge import rouge_l
from vltk.metrics.scoring import is_labelled, score


def scored(task, predicted, settings=None, /, **columns):
    ids = [str(at) for at in range(len(predicted))]
    predictions = pa.table({"id": ids[::-1], "prediction": predicted[::-1]})
    return score(task, pa.table({"id": ids, **columns}), predictions, **settings or {})


def scores(*arguments, **columns):
    return scored(*arguments, **columns).scores


def test_an_interval_does_not_depend_on_the_order_of_the_examples():
    draw = random.Random(0)
    rows = [(draw.choice("ab"), draw.choice("ab"), str(draw.randrange(40))) for _ in range(150)]

    def intervals(rows):
        predicted, labels, groups = map(list, zip(*rows, strict=True))
        return scored("nlvr2", predicted, label=labels, group=groups).report("nlvr2")["protocol"]["intervals"]

    assert intervals(rows) == intervals(sorted(rows))


def test_vqa_leaves_each_annotator_out():
    earned = [
        vqa_accuracy("Red.", ["red"] * count + ["pink"] * (10 - count)) for count in (0, 1, 2, 3, 4, 10)
    ]
    assert earned == approx([0, 0.3, 0.6, 0.9, 1, 0])  # unanimous answers are not normalised
    assert soft_scores(["two", "2", "3"] + ["The end"] * 7) == approx({"2": 0.6, "3": 0.3, "end": 1})
    assert [vqa_accuracy(answer, ["A"]) for answer in ("a", "the", "")] == [1, 0, 0]


def test_vqa_normalises_as_measured():
    cases = "1,000=1000|t-shirt=t shirt|1,000 t-shirts=1000 tshirts|2.5=2.5|10:30=10:30|2.=2|a.m.=am|Two=2|"
    cases += "dont=don't|im=im|A=|lets=lets|somebody'd=somebodyd|couldnt've=couldn't've"
    pairs = dict(case.split("=") for case in cases.split("|"))
    assert {text: normalise(text) for text in pairs} == pairs


@pytest.mark.parametrize(
    ("text", "stanfords"),
    [
        ("A man's dog (brown) can't sit.", "a man 's dog -lrb- brown -rrb- ca n't sit"),
        ('cannot gonna dogs\' "STOP" sits,there', "can not gon na dogs stop sits there"),
        ("$5.50 50% #1 [x] {x} ok!!", "$ 5.50 50 % # 1 -lsb- x -rsb- -lcb- x -rcb- ok !!"),
        ("black-and-white 3:30 p.m. u.s. st. 1,000 1/2 and/or dog.cat &", None),
        ("café “quoted” it\u2019s — No. 5 but no. not", "café quoted it 's no. 5 but no not"),
    ],
)
def test_treebank_tokens(text, stanfords):
    assert caption_words(text) == (stanfords or text).split()


@given(st.text())
def test_any_text_can_be_a_caption(text):
    found = scores("captioning", [text, ""], caption=["a dog", "..."])
    assert len(found) == 6
    assert all(word == word.strip() != "" for word in caption_words(text))


@given(st.text("abc", max_size=70), st.text("abcd", min_size=1, max_size=70))
def test_rouge_finds_the_longest_common_subsequence(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        table[i + 1, j + 1] = table[i, j] + 1 if a[i] == b[j] else max(table[i, j + 1], table[i + 1, j])
    assert rouge_l(a, [b]) == approx(2.44 * table[-1, -1] / (len(a) + 1.44 * len(b)))


def test_the_reward_of_a_caption_does_not_depend_on_its_batch():
    reward = CiderReward([["a red dog runs home"], ["a blue cat sits", "cat"], ["birds"]])
    captions, images = ["a red dog runs home", "new odd red dog", "", "odd new cat"], [0, 0, 1, 1]
    together = reward(captions, images)
    assert together == approx(
        [reward([text], [image])[0] for text, image in zip(captions, images, strict=True)]
    )
    assert (together[0], together[2]) == approx((10, 0))


def test_an_accent_may_follow_its_letter():
    assert scores("vqa", ["cafe\u0301", "café"], answers=[["café"], ["cafe\u0301"]]) == {"accuracy": 100}


def test_gqa():
    columns = {
        "answers": [["a"], ["b"], ["a"], ["c"], ["d"]],
        "subset": ["balanced"] * 3 + [None] * 2,
        "answer_type": ["query", "verify", "query", None, None],
        "entailed": [["0", "3", "4"], ["3"], [], [], []],
        "group": ["g", "g", "g", "g", None],
    }
    whole = scored("gqa", ["a", "B", "a", "c", "x"], **columns)
    assert whole.scores == approx({"accuracy": 200 / 3, "binary": 0, "open": 100, "consistency": 50})
    assert whole.protocol["distribution"] == 0.01
    balanced = pa.table({"id": list("012"), "prediction": list("aBa")})
    assert list(score("gqa", pa.table({"id": list("01234"), **columns}), balanced).scores) == [
        "accuracy",
        "binary",
        "open",
    ]


def test_vcr_needs_both_right_on_one_item_and_ties_are_wrong():
    def row(answer, reason):
        return [*np.eye(4)[answer], *[0, 0, 0, 9], *np.eye(4)[reason], *[0] * 8]

    texts = [list("abcd")] * 4
    predicted = [row(1, 2), row(1, 0), row(3, 2), [1.0] * 20]
    found = scores("vcr", predicted, choices=texts, rationales=texts, answer=[1] * 4, rationale=[2] * 4)
    assert found == {"q_a": 50, "qa_r": 50, "q_ar": 25}


def test_half_an_overlap_grounds_a_phrase_but_misses_a_referent():
    whole, left, right = [0, 0, 1.0, 1], [0, 0, 0.5, 1], [0.5, 0, 1, 1]
    assert scores("referring", [left, left], boxes=[[right, whole], [left]], target=[1, 0]) == {
        "accuracy": 50
    }
    thin = [[0, 0, 0.1, 1], [0.9, 0, 1, 1]]
    columns = {"boxes": [[whole], [left], thin, []], "types": [["people"], ["other"], ["other"], None]}
    predicted = [[left], [right, left], [whole], []]
    found = scores("grounding", predicted, **columns)
    assert found == approx({"r1": 100 / 3, "r5": 200 / 3, "r10": 200 / 3, "r1_other": 0, "r1_people": 100})
    assert scores("grounding", predicted, {"target": "merged"}, **columns)["r5"] == 100
    with pytest.raises(VltkError, match="from 0 to 1"):
        scores("referring", [[10, 10, 80, 90]], boxes=[[whole]], target=[0])


def test_relationship_recall_is_pooled_and_cut():
    def on(subject, object_):
        return {"subject": subject, "predicate": "on", "object": object_}

    predicted = [[on(0, 1), on(0, 1), *(on(9, at) for at in range(48)), on(1, 2)], [on(1, 0)]]
    columns = {"subjects": [[0, 1, 2], [0]], "predicates": [["on"] * 3, ["on"]], "objects": [[1, 2, 0], [1]]}
    assert scores("relationships", predicted, **columns) == {"r50": 25, "r100": 50}


def test_dialogue():
    found = scores(
        "dialogue",
        [[[3, 2, 1], [1, 1, 1]], [[], [0, 5, 1]]],
        options=[[list("abc")] * 2, [[], list("abc")]],
        true_options=[[0, 0], [None, 2]],
        relevance_round=[1, None],
        relevance=[[0, 0.5, 1], None],
    )
    ndcg = (0.5 / math.log2(3)) / (1 + 0.5 / math.log2(3))
    expected = {"mrr": 100 * (1 + 1 / 3 + 1 / 2) / 3, "r1": 100 / 3, "r5": 100, "r10": 100, "mean_rank": 2}
    assert found == approx(expected | {"ndcg": 100 * ndcg})


def test_winoground_and_valse():
    pairs = scores(
        "foils", [[4, 1, 2, 3], [2, 1, 3, 4], [1, 1, 1, 1]], foil=["x"] * 3, media=[["a", "b"]] * 3
    )
    assert pairs == approx({"accuracy": 200 / 3, "text": 200 / 3, "image": 100 / 3, "group": 100 / 3})
    predicted = [[0.9, 0.6, -1, -2], [0.4, 0.4, -1, -1], [0.7, 0.1, -3, -2], [0.8, 0.95, 0, -9]]
    found = scores("foils", predicted, {"probabilities": True, "text_only": True}, foil=["x"] * 4)
    assert list(found.values()) == approx([50, 50, 75, 50, 62.5, 50, 100 * 10.5 / 16])


def drawn(count, *values):
    generator = random.Random(count)
    truths = generator.choices(values, k=count)
    return [
        truth if generator.random() < 0.5 else generator.choice(values[1:] * 2 + values[:1])
        for truth in truths
    ], truths


def test_labels_and_numbers_are_scored_as_scikit_learn_and_scipy_score_them():
    def glue(subset, predicted, truths):
        return list(scores("glue", predicted, label=truths, subset=[subset] * len(truths)).values())

    assert glue("cola", *drawn(90, "0", "1")) == approx([57.3734, 77.7778], abs=1e-4)
    assert glue("mrpc", *drawn(90, "0", "1")) == approx([77.7778, 80.7692], abs=1e-4)
    assert glue("stsb", *drawn(90, "0", "0.5", "4.2", "5")) == approx([58.5162, 62.3907], abs=1e-4)
    assert glue("cola", ["1"] * 3, list("011"))[0] == 0
    predicted, truths = drawn(30, *"abcdefghijkl")
    found = scores("classification", [[label] for label in predicted], label=truths)
    assert list(found.values()) == approx([56.6667, 60.1389, 55.8862], abs=1e-4)
    predicted, truths = drawn(90, -3.6, -3, -0.4, 0, 0.5, 1, 2.5)
    assert list(scores("sentiment", predicted, {"scale": (-3, 3)}, score=truths).values()) == approx(
        [73.75, 73.7623, 71.1111, 70.8436, 55.5556, 1.3644, 30.9129], abs=1e-4
    )


@pytest.mark.parametrize("truths", [[1, 3, 5], [0, 1, 1], [-3, -2, -1]])
def test_sentiment_has_no_polarity_on_a_scale_that_0_does_not_divide(truths):
    found = scores("sentiment", [truth + 0.5 for truth in truths], score=truths)
    assert list(found.items()) == [("mae", approx(0.5)), ("pearson", approx(100))]


def test_seven_classes_of_sentiment_are_for_a_scale_from_minus_3_to_3():
    assert scores("sentiment", [-1.0, 3.0], score=[-3, 3])["accuracy7"] == 50
    found = scores("sentiment", [-5.0, 5.0], score=[-80, 60])
    assert found["accuracy"] == 100 and "accuracy7" not in found


def test_a_step_may_end_a_little_after_its_video():
    step = {"labels": [["cut"]], "steps": [[0]], "starts": [[5.0]]}
    predicted = [[""] * 5 + ["cut"] * 5]
    assert scores("segmentation", predicted, ends=[[11.0]], **step)["accuracy"] == 100
    with pytest.raises(VltkError, match="up to the end of the reference's last step"):
        scores("segmentation", predicted, ends=[[20.0]], **step)
    assert scores("segmentation", predicted, {"whole_videos": True}, ends=[[20.0]], **step)["accuracy"] == 100


def test_a_moment_in_the_corpus_needs_the_right_video():
    def window(video, start, end):
        return {"video": video, "start": start, "end": end, "score": 0}

    predicted = [[window("b", 0, 10), window("a", 0, 10)], [window("b", 0, 5)]]
    found = scores("corpus-moments", predicted, media=[["a"], ["b"]], start=[0, 0], end=[10, 10])
    assert [found[name] for name in ("r1_iou50", "r5_iou50", "r1_iou70", "r100_iou70")] == [50, 100, 0, 50]
    assert scores("moments", [[], [[0, 9, 1]]], start=[0, 0], end=[10, 10])["map"] == approx(45)


def test_steps():
    columns = {
        "task": ["tea", "tea", "jump"],
        "labels": [["boil", "pour", "stir"]] * 2 + [["jump"]],
        "steps": [[0, 0, 2], [1], [0]],
        "starts": [[0, 3, 4.6], [1], [0]],
        "ends": [[1, 4, 6], [2], [1]],
    }
    assert scores("steps", [[3.5, 0, 4.1], [0, 2, 3], [0.2]], **columns) == approx(
        {"recall": (200 / 3 + 100) / 2}
    )
    predicted = [["boil", "", "", "", "", "stir"], ["pour", "pour", ""], ["jump"]]
    found = scores("segmentation", predicted, **columns)
    assert found == {"accuracy": 80, "accuracy_in_steps": 80, "all_background": 50}


def test_navigation_measures_along_the_graph():
    graph = {"a": {"b": 3}, "b": {"a": 3, "c": 3}, "c": {"b": 3, "d": 2}, "d": {"c": 2}}
    settings, columns = {"graphs": {"s": graph}}, {"scan": ["s"] * 4, "path": [list("abc")] * 4}
    found = scores("navigation", [list(walk) for walk in ("aabc", "abcd", "ab", "abcb")], settings, **columns)
    assert found == {"success_rate": 50, "spl": 43.75, "oracle_success_rate": 75, "error": 2, "length": 6.5}
    with pytest.raises(VltkError, match="neighbouring"):
        scores("navigation", [list("ac")] * 4, settings, **columns)


def test_the_interval_is_the_binomial_one_and_widens_for_examples_of_one_image():
    hits = np.arange(1600) < 800
    assert estimate({"hit": mean(hits)}, {}).intervals["hit"] == approx((47.55, 52.45), abs=0.4)
    together = estimate({"hit": mean(hits)}, {}, np.arange(1600) // 16)
    assert together.intervals["hit"] == approx((40.2, 59.8), abs=1.5)


@pytest.mark.parametrize(
    ("ids", "values", "message"),
    [
        ("a", [1.0], r"1 example \('b'\) is without a prediction"),
        ("abb", [1.0, 2, 2], r"1 id \('b'\) is in the predictions more than once"),
        ("abz", [1.0, 2, 2], r"1 prediction \('z'\) is for no example"),
        ("ab", [1.0, math.nan], r"\('b'\) is null, NaN"),
        ("ab", [None, math.inf], r"2 predictions \('a', 'b'\) are null, NaN or infinite"),
        ("ab", ["one", "two"], "is double, but these are string"),
    ],
)
def test_faulty_predictions_are_refused(ids, values, message):
    references = pa.table({"id": list("abc"), "score": [1.0, -1.0, None]})
    with pytest.raises(VltkError, match=message):
        score("sentiment", references, pa.table({"id": list(ids), "prediction": values}))


def test_a_nan_is_found_at_any_depth_and_secret_answers_are_not_scored():
    with pytest.raises(VltkError, match=r"\('1'\) is null, NaN"):
        scores("moments", [[[0, 1, 1]], [[0, 1, math.nan]]], start=[0, 0], end=[1, 1])
    secret = pa.table({"id": ["a"], "true_options": pa.array([[None]], pa.list_(pa.int32()))})
    assert not is_labelled("dialogue", secret)
    with pytest.raises(VltkError, match="no answers to score against"):
        scores("vqa", ["x"], answers=pa.array([[]], pa.list_(pa.string())))

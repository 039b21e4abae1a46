"""Every value that the public scorer material gives, to the precision at which it is printed."""

import html
import json

import pytest
from pytest import approx

import vltk
from vltk.metrics import bleu, scoring
from vltk.metrics.answers import vqa_accuracy
from vltk.metrics.cider import CiderReward
from vltk.metrics.measures import estimate
from vltk.metrics.moses import moses_words
from vltk.metrics.ptb import DROPPED, caption_words
from vltk.metrics.rouge import rouge_l
from vltk.metrics.texts import bleu_counts
from vltk.stages.score.files import Given
from vltk.stages.score.predictions import read_predictions
from vltk.stages.score.references import read_references

CAPTION_SCORES = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")


@pytest.fixture(scope="module")
def data(test_data):
    return test_data / "scorers"


def lines(path):
    return Given(path).lines


def unrounded(task, predictions, *references, **settings):
    truth = read_references(task, references, None)
    predicted = read_predictions(
        task, Given(predictions), scoring.example_ids(task, truth.table), truth.table
    )
    return scoring.score(task, truth.table, predicted, intervals=False, **settings)


def printed(scored, names, digits):
    return [round(scored.scores[name] / 100, digits) for name in names]


def test_nlg_eval(data):
    files = [data / "nlg-eval" / f"{name}.txt" for name in ("hyp", "ref1", "ref2")]
    found = printed(unrounded("captioning", *files, tokenised=True), CAPTION_SCORES, 6)
    assert found == [0.55, 0.428174, 0.284043, 0.201143, 0.522104, 1.242192]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("good", [0.6667, 0.4899, 0.3469, 0, 0.428, 0.5637]),
        ("bad", [0.4815, 0.2404, 0.1359, 0, 0.3121, 0.279]),
    ],
)
def test_clipscore(data, name, published):
    scored = unrounded("captioning", data / f"clipscore/{name}_captions.json", data / "clipscore/refs.json")
    assert printed(scored, CAPTION_SCORES, 4) == published


def test_the_tokeniser_agrees_with_stanfords(data):
    raw, theirs = (lines(data / "coco-caption" / name) for name in ("hypo.txt", "tokenized_hypo.txt"))
    assert len(raw) == 20_244
    assert list(map(caption_words, raw)) == [[w for w in line.split() if w not in DROPPED] for line in theirs]
    results = json.loads((data / "coco-caption/captions_val2014_fakecap_results.json").read_bytes())
    assert sum(len(caption_words(row["caption"])) for row in results) == 9893


def test_captions_of_a_thousand_images_one_by_one(data):
    expected = json.loads((data / "multi30k/caption_expected.json").read_bytes())
    files = [data / "multi30k" / name for name in (expected["candidate"], *expected["references"])]
    found = [unrounded("captioning", *files).scores[name] / 100 for name in CAPTION_SCORES]
    assert found == approx([*expected["BLEU"], expected["ROUGE_L"], expected["CIDEr"]], abs=1e-10)

    candidates, references = lines(files[0]), list(zip(*map(lines, files[1:]), strict=True))
    reward = CiderReward(references)
    for candidate, truths, image in zip(candidates, references, expected["per_image"], strict=True):
        words, their_words = caption_words(candidate), list(map(caption_words, truths))
        assert [" ".join(each) for each in (words, *their_words)] == [
            image["candidate_tokens"],
            *image["reference_tokens"],
        ]
        assert rouge_l(words, their_words) == approx(image["ROUGE_L"], abs=1e-10)
    ciders = [image["CIDEr"] for image in expected["per_image"]]
    assert reward(candidates, range(1000)) == approx(ciders, abs=1e-10)
    batch = [7, 900, 7, 3]
    assert reward([candidates[at] for at in batch], batch) == approx([ciders[at] for at in batch], abs=1e-10)


def test_sacrebleu(data):
    def found(candidate, *references):
        texts, *truths = (lines(data / "multi30k" / f"test_2016{name}") for name in (candidate, *references))
        counts = bleu_counts(texts, list(zip(*truths, strict=True)), bleu.words_13a)
        return round(estimate({"": bleu.corpus_bleu(counts, smooth=True)}, {}, intervals=False).scores[""], 4)

    assert found(".4.en", ".1.en", ".2.en", ".3.en", ".5.en") == 23.2949
    for name, measured in [("en", 0.4783), ("lc.norm.tok.de", 23.2568)]:
        files = (data / f"multi30k/test_2016_flickr.{each}" for each in (name, "de"))
        assert round(unrounded("translation", *files).scores["sacrebleu"], 4) == measured


@pytest.mark.parametrize(("language", "tokens"), [("en", 12_968), ("de", 12_103), ("fr", 13_988)])
def test_raw_translations_are_split_as_multi30k_splits_them(data, language, tokens):
    raw, split = (data / f"multi30k/test_2016_flickr.{form}{language}" for form in ("", "lc.norm.tok."))
    theirs = [html.unescape(line).split() for line in lines(split)]
    assert sum(map(len, theirs)) == tokens
    assert (
        sum(moses_words(line, language) != words for line, words in zip(lines(raw), theirs, strict=True)) <= 2
    )
    assert vltk.score("translation", predictions=split, references=split)["protocol"]["bleu4"].startswith(
        "split"
    )


def test_vqa(data, tmp_path):
    folder = data / "vqa"
    annotations = json.loads((folder / "annotations.json").read_bytes())["annotations"]

    def found(path):
        report = vltk.score("vqa", predictions=path, references=folder / "annotations.json")
        scores = [report["scores"][f"accuracy{kind}"] for kind in ("", "_yes_no", "_number", "_other")]
        return scores, report["protocol"]["by_question_type"]

    for answer, measured in [
        (lambda row: "yes", [22.37, 64.10, 0.06, 0.83]),
        (lambda row: row["multiple_choice_answer"], [96.74, 100, 96.37, 93.71]),
    ]:
        results = [{"question_id": row["question_id"], "answer": answer(row)} for row in annotations]
        (tmp_path / "results.json").write_text(json.dumps(results))
        assert found(tmp_path / "results.json")[0] == measured

    expected = json.loads((folder / "noisy_expected.json").read_bytes())
    noisy = folder / "noisy_results.json"
    assert found(noisy) == ([68.48, 72.59, 67.30, 65.35], expected["accuracy"]["perQuestionType"])
    given = {row["question_id"]: row["answer"] for row in json.loads(noisy.read_bytes())}
    assert expected["per_question"] == {
        str(id_): round(100 * vqa_accuracy(given[id_], [each["answer"] for each in row["answers"]]), 2)
        for row in annotations
        for id_ in [row["question_id"]]
    }


@pytest.mark.parametrize(
    ("every", "measured"), [(1, [0.5085935262, 0.0386521308]), (2, [0.5020051561, 0.1650148662])]
)
def test_nlvr2(data, tmp_path, every, measured):
    ids = [json.loads(line)["identifier"] for line in lines(data / "nlvr2/dev.json")]
    (tmp_path / "dev.csv").write_text(
        "".join(f"{id_},{int(id_.split('-')[2]) % every == 0}\n" for id_ in ids)
    )
    scored = unrounded("nlvr2", tmp_path / "dev.csv", data / "nlvr2/dev.json")
    assert printed(scored, ["accuracy", "consistency"], 10) == measured
    assert (scored.protocol["examples"], scored.protocol["groups"]) == (6982, 2018)


def test_qvhighlights(data):
    files = (
        data / "qvhighlights" / name for name in ("sample_val_preds.jsonl", "highlight_val_release.jsonl")
    )
    found = printed(
        unrounded("moments", *files), ["r1_iou50", "r1_iou70", "map", "map_iou50", "map_iou75"], 4
    )
    assert found == [0.5394, 0.3484, 0.3220, 0.5496, 0.3101]


@pytest.mark.parametrize(("name", "valid", "items"), [("existence", 505, 534), ("relations", 535, 614)])
def test_valse_keeps_the_valid_items(data, tmp_path, name, valid, items):
    path = data / f"valse/{name}.json"
    (tmp_path / "scores.json").write_text(json.dumps(dict.fromkeys(json.loads(path.read_bytes()), (2, 1))))
    protocol = unrounded("foils", tmp_path / "scores.json", path).protocol
    assert (protocol["examples"], protocol["without_answers"]) == (valid, items - valid)

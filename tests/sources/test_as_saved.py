"""Files as pandas, spreadsheets and `cat` leave them give what the clean file gives."""

import json
from datetime import timedelta
from unicodedata import normalize

import pandas as pd
import pytest

from vltk import VltkError, score
from vltk.batches.switching import read_dictionary
from vltk.sources import find_source, task_rows
from vltk.sources.image_ids import plain_id
from vltk.sources.source import Request
from vltk.tasks import task_columns

A, B = "http://x.test/a.jpg", "http://x.test/b.jpg"
DECOMPOSED = normalize("NFD", "café")
FRAME = pd.DataFrame({"id": [7, 12], "url": [A, B], "caption": [["a dog", 'it\'s "big"'], ["NA"]]})


def rows_of(source):
    listing = source.open(None, None)
    return [row for split in listing.counts for row in listing.rows(split)]


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="list.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return saved


@pytest.fixture
def listed(saved):
    return lambda *file: rows_of(find_source([str(saved(*file))], Request()))


@pytest.fixture
def examples(saved):
    def examples(task, text):
        source = task_rows.source([str(saved(text))], Request(), task_columns(task))
        return [example for row in rows_of(source) for _, example in row.examples]

    return examples


@pytest.fixture
def scores(saved):
    def scores(task, predictions, references, names=("p.csv", "r.csv")):
        paths = map(saved, (predictions, references), names)
        return score(task, **dict(zip(("predictions", "references"), paths, strict=True)))["scores"]

    return scores


@pytest.mark.parametrize("frame", [FRAME, FRAME.astype({"id": float})])
@pytest.mark.parametrize("form", ["csv", "records", "columns", "index", "split", "table"])
def test_whichever_way_pandas_saves_a_list(listed, frame, form):
    rows = listed(frame.to_csv()) if form == "csv" else listed(frame.to_json(orient=form), "list.json")
    assert [(row.source_id, row.location, row.captions) for row in rows] == [
        (str(number), url, captions) for number, url, captions in FRAME.values.tolist()
    ]


def test_a_caption_that_only_looks_like_a_list_is_stored_as_written(listed):
    captions = ["['sic']", "a dog", "a cat"]
    rows = listed("".join(f"{A}?{at}\t{caption}\n" for at, caption in enumerate(captions)))
    assert [row.captions for row in rows] == [[caption] for caption in captions]


def test_pandas_durations_are_seconds(tmp_path):
    times = {"start": [timedelta(seconds=1.5)], "end": [timedelta(minutes=2)]}
    pd.DataFrame({"url": ["http://x.test/a.mp4"], **times}).to_parquet(path := tmp_path / "clips.parquet")
    assert [list(row.span) for row in rows_of(find_source([str(path)], Request()))] == [[1.5, 120]]


def test_json_with_a_list_for_each_split_loses_none(listed):
    document = {"train": [{"url": A}, {"url": f"{A}?2"}], "Val": [{"url": B}]}
    assert [row.split for row in listed(json.dumps(document), "list.json")] == ["train", "train", "val"]


def test_a_split_is_one_however_it_is_typed(listed):
    assert {row.split for row in listed(f"url,split\n{A},Test.\n{B},\uff54est\n")} == {"test"}


def test_rounded_ids_are_pointed_out(listed, capfd):
    listed(f"id,url,caption\n1.23457E+11,{A},a dog\n")
    assert "rounded" in capfd.readouterr().err


def test_an_id_with_a_point_finds_its_file(saved):
    folder = saved("", "photos/007.jpg").parent
    (row,) = rows_of(find_source([str(folder)], Request(captions=saved("image_id,caption\n7.0,a dog\n"))))
    assert (row.location, row.source_id, row.problem) == ("007.jpg", "7", None)
    assert plain_id("7.0") == plain_id("007")


def test_files_joined_by_cat_lose_their_marks(saved, scores):
    text = "\ufeffred rot\r\n\ufeffdog Hund\r\n"
    assert read_dictionary(str(saved(text))) == {"red": ["rot"], "dog": ["Hund"]}
    saved("", "photos/a.jpg")
    (row,) = rows_of(find_source([str(saved(text, "photos/a.txt").parent)], Request()))
    assert row.captions == ["red rot", "dog Hund"]
    lines = ["Ein Hund ist hier .\n", "Zwei rote Hunde sind da .\n"]
    found = scores("translation", "\ufeff".join(lines), "".join(lines), ("p.txt", "r.txt"))
    assert found == {"bleu4": 100, "sacrebleu": 100}


@pytest.mark.parametrize(
    "cells",
    [
        "option C,option A,option B,answer\n{},hen,cat,dog,C",
        "option 10,option 9,option 1,answer\n{},hen,dog,cat,2",
        "option A,option B,option C,option D,answer\n{},cat,,hen,cow,C",  # pandas read None as a gap
        "choices,answer\n{},cat||hen|cow,2",
        "choices,answer\n{},Hen|cat|hen,hen",
    ],
)
def test_an_answer_points_at_the_same_choice(examples, cells):
    (row,) = examples("choices", "image,question," + cells.format(f"{A},Who?"))
    assert row["choices"][row["answer"]] == "hen"


def test_a_list_without_quotes_is_no_single_answer(examples):
    with pytest.raises(VltkError, match="not a list"):
        examples("vqa", f'image,question,answers\n{A},Is it?,"[yes, no]"')


def test_a_label_is_one_class_however_it_was_saved(examples, capfd):
    labels = ["café", DECOMPOSED, "1", "1.0", "1.10"]
    rows = examples("classification", "image,label\n" + "".join(f"{A},{label}\n" for label in labels))
    assert [row["label"] for row in rows] == ["café", "café", "1", "1", "1.10"]


def test_classes_that_differ_only_in_case_are_pointed_out(saved):
    for name in ("train/cat", f"train/{DECOMPOSED}", "val/Cat", "val/café"):
        folder = saved("", f"photos/{name}/1.jpg").parents[2]
    for path in (folder, saved(f"image,label\n{A},cat\n{B},Cat\n")):
        listing = task_rows.source([str(path)], Request(), task_columns("classification")).open(None, None)
        assert ["'cat' and 'Cat'" in note for note in listing.notes] == [True]


def test_a_named_column_is_not_taken_for_another_that_differs_only_in_case(saved):
    path = saved(f"id,ID,image,label\n1,first,{A},cat\n2,second,{B},dog\n")
    source = task_rows.source([str(path)], Request(id_column="ID"), task_columns("classification"))
    assert {example["id"] for row in rows_of(source) for _, example in row.examples} == {"first", "second"}


@pytest.mark.parametrize("task", ["video-qa", "gqa"])
def test_answers_that_differ_in_case_alone_are_noted(task, saved, scores, capsys):
    rows = saved(f"url,question,answer\n{A},Is it?,Yes\n{B},Is it?,yes\n")
    [note] = task_rows.source([str(rows)], Request(), task_columns(task)).open(None, None).notes
    assert "'Yes' and 'yes' count as two" in note
    assert scores(task, "1,yes\n2,yes\n", "id,answer\n1,Yes\n2,yes\n")["accuracy"] == 50
    assert note in capsys.readouterr().err


def test_decimal_commas(examples, scores):
    rows = examples(
        "sentiment", "video;text;score\n" + "".join(f"{A};So;{n}\n" for n in ("1,5", "\u22122,25"))
    )
    assert [row["score"] for row in rows] == [1.5, -2.25]
    assert scores("sentiment", "1;1,5\n2;-0,125\n", "id,score\n1,1.5\n2,-0.125\n")["mae"] == 0
    with pytest.raises(VltkError, match="1,250"):
        scores("sentiment", "1;1,250\n", "id,score\n1,1.25\n")


@pytest.mark.parametrize("task", ["classification", "glue", "entailment"])
@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        ("7.0,1.0\n8.0,0.0\n9.0,1.0\n", "007,1\n008,0\n009,0\n"),
        ("7,1\n8,0\n9,1\n", "7,1.0\n8,0.0\n9,0\n"),
        (f"7,{DECOMPOSED}\n8,TEA\n9,café\n", "7,café\n8,tea\n9,tea\n"),
        ("7,café\n8,tea\n9,café\n", f"7,{DECOMPOSED}\n8,tea\n9,tea\n"),
    ],
)
def test_ids_and_labels_meet_however_they_were_saved(scores, task, predictions, references):
    assert scores(task, predictions, f"id,label\n{references}")["accuracy"] == 66.67


def test_counts_that_pandas_gave_a_point_are_the_same_answers(scores):
    references = pd.DataFrame({"id": [1, 2, 3], "answer": [2, 3, None]}).to_csv()
    assert scores("vqa", "1,2\n2,4\n", references)["accuracy"] == 50


def test_letters_as_classes_keep_their_case(scores):
    assert scores("classification", "1,A\n2,b\n", "id,label\n1,a\n2,b\n")["accuracy"] == 50


def test_numbers_are_not_scored_against_names(scores):
    with pytest.raises(VltkError, match="both by name, or both by number"):
        scores("nlvr2", "1,1\n2,0\n", "id,label\n1,True\n2,False\n")


@pytest.mark.parametrize("name", ["pred", "Predicted label", "predictions"])
def test_the_truth_beside_a_prediction_is_not_scored_in_its_place(scores, name):
    both = f"id,label,{name}\n1,cat,cat\n2,dog,cat\n"
    assert scores("classification", both, both)["accuracy"] == 50


def test_two_columns_of_one_name_are_refused(scores):
    with pytest.raises(VltkError, match="two columns named answer"):
        scores("vqa", "id,answer,Answer\n1,red,blue\n", "id,answer\n1,red\n")


@pytest.mark.parametrize("answers", ["red|pink", "['red' 'pink']", "\"['red', 'pink']\""])
def test_references_have_lists_as_a_tasks_rows_do(scores, answers):
    assert scores("vqa", "1,pink\n", f"id,answers\n1,{answers}\n")["accuracy"] == 100


def test_printed_lists_of_captions_are_several_references(scores):
    references = pd.DataFrame({"image_id": [1], "caption": [["a dog runs off", "two birds sit here"]]})
    assert scores("captioning", "1,two birds sit here\n", references.to_csv())["rouge_l"] == 100


def test_a_column_that_the_first_record_lacks_still_counts(saved):
    references = [{"id": 1, "answer": "a"}, {"id": 2, "answer": "b", "split": "val"}]
    files = {"predictions": saved("2,b\n"), "references": saved(json.dumps(references), "r.json")}
    assert score("vqa", split="val", **files)["protocol"]["examples"] == 1

import csv
import json

import pytest
from PIL import Image

from vltk import Artifact, VltkError, fetch
from vltk.sources.tables import columns_of, table_for
from vltk.stages.shortfalls import shortfalls
from vltk.tasks import TASKS, find_task


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine" / "photos").mkdir(parents=True)
    for number, name in enumerate("abcd"):
        Image.new("RGB", (8, 8), (60 * number, 0, 0)).save(tmp_path / "mine" / "photos" / f"{name}.jpg")
    return tmp_path / "mine"


def fetched(folder, task, text, name="rows.csv"):
    (folder / name).write_text(text)
    dataset = Artifact.open(fetch(folder / name, task=task, workers=1))
    names = dict(zip(*dataset.stored(["key", "url"]).to_pydict().values(), strict=True))
    rows = dataset.table(find_task(task).table).to_pylist()
    return [row | {"media": [names[key] for key in row["media"]]} for row in rows]


@pytest.mark.parametrize(  # a row of navigation is a whole building, which shapes has none of
    "task", [name for name, entry in TASKS.items() if not entry.needs_video and name != "navigation"]
)
def test_each_tasks_table_comes_back_from_a_csv(task, shapes, folder):
    kind, dataset = find_task(task), Artifact.open(shapes.dataset)
    rows = dataset.table(table_for(task, kind.table, dataset.table_names())).to_pylist()[:6]
    columns = ["id", *(name for name, _ in columns_of(kind.table))]
    with (folder / "rows.csv").open("w", newline="") as file:
        images = {0: [], 2: ["image1", "image2"]}.get(kind.images, ["image"])
        csv.writer(file).writerows(
            [[*images, *columns]]
            + [[*["a.jpg", "b.jpg"][: len(images)], *(_cell(row[name]) for name in columns)] for row in rows]
        )
    found = Artifact.open(fetch(folder / "rows.csv", task=task, workers=1)).table(kind.table).to_pylist()
    assert [{name: row[name] for name in columns} for row in found] == [
        {name: row[name] for name in columns} for row in rows
    ]


def _cell(value):
    return json.dumps(value) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "text",
    [
        "image,question,answers\nphotos/a.jpg,Is it?,yes|no\n",
        'File Name;Question;Answer 1;Answer 2\r\na.jpg;"Is it?";yes;no\r\n',
        "question\timg\tanswer\nIs it?\tphotos\\A.JPG\t['yes' 'no']\n",
        '[{"image": "a", "question": "Is it?", "answers": [{"answer": "yes"}, {"answer": "no"}]}]',
    ],
)
def test_questions_as_people_write_them(folder, text):
    (row,) = fetched(folder, "vqa", text, "rows.txt")
    assert (row["media"], row["question"], row["answers"]) == (["photos/a.jpg"], "Is it?", ["yes", "no"])


@pytest.mark.parametrize("answers", [("1", "0"), ("B", "a"), ("Dog", "cow")])
def test_a_choice_is_its_position_its_letter_or_its_text(folder, answers):
    text = "image,question,option A,option B,answer\na.jpg,Who?,cat,dog,{}\nb.jpg,Who?,cow,hen,{}".format(
        *answers
    )
    rows = fetched(folder, "choices", text)
    assert [row["choices"][row["answer"]] for row in rows] == ["dog", "cow"]


def test_a_pair_keeps_its_order_and_is_held_out_whole(folder):
    rows = fetched(
        folder, "nlvr2", "right,left,sentence,label\na.jpg,b.jpg,Two.,True\nd.jpg,c.jpg,One.,False"
    )
    assert [row["media"] for row in rows] == [
        ["photos/b.jpg", "photos/a.jpg"],
        ["photos/c.jpg", "photos/d.jpg"],
    ]
    assert sorted(row["split"] for row in rows) == ["train", "val"]


def test_ids_are_kept_where_each_split_counts_from_one_or_a_row_has_none(folder):
    text = "question_id,image,question,split\n1,a.jpg,A?,train\n1,b.jpg,B?,val\n,c.jpg,C?,val\n9,d.jpg,,val\n"
    rows = fetched(folder, "vqa", text)
    assert sorted((row["question"], row["id"]) for row in rows) == [("A?", "1"), ("B?", "1"), ("C?", "row-3")]
    dataset = Artifact.open(fetch(folder / "rows.csv", task="vqa", workers=1))
    assert next(shortfalls(dataset, "val")).startswith("1 of its 3 files failed")


def test_a_bad_row_costs_itself_and_ids_that_repeat_are_not_the_examples(folder, capsys):
    text = "id,image,question,answer,split\n7,a.jpg,One?,x,Test\n7,a.jpg,Two?,y,test\n"
    rows = fetched(folder, "vqa", f"{text}8,b.jpg,,z,\n9,z.jpg,Three?,z,")
    assert [(row["id"], row["question"]) for row in rows] == [("1", "One?"), ("2", "Two?")]
    assert rows[0]["split"] == "test" and "'7' is in several rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("vqa", "image,caption\na.jpg,A dog.", "no column 'question'.*image, question, answers"),
        ("vqa", "image,question\n../../z.jpg,Who?", "None of the images.*vltk fetch FOLDER"),
        ("choices", "image,question,choices,answer\na.jpg,Who?,x|y,1\nb.jpg,Who?,x|y,2", "position from 0"),
        ("choices", "image,question,choices,answer\na.jpg,How many?,1|2|3,1", "its text or its position"),
        ("referring", 'image,text,box\na.jpg,a dog,"[10, 20, 300, 400]"', "in 0..1"),
    ],
)
def test_refusals(folder, task, text, message):
    with pytest.raises(VltkError, match=message):
        fetched(folder, task, text)


EPISODE = {
    "images": ["a.jpg", "b.jpg", "c.jpg"],
    "instruction": "go on",
    "scan": "home",
    "heading": 0,
    "viewpoints": ["hall", "den", "yard"],
    "positions": [[0, 0, 0], [0, 4, 0], [0, 8, 0]],
    "links": [[1], [0, 2], [1]],
    "path": ["hall", "den"],
}


@pytest.mark.parametrize("images", ["image", "images"])
def test_an_episode_has_an_image_for_each_viewpoint(folder, images):
    written = {images if name == "images" else name: cell for name, cell in EPISODE.items()}
    [row] = fetched(folder, "navigation", json.dumps(written), "rows.jsonl")
    assert row["media"] == [f"photos/{name}" for name in EPISODE["images"]]
    assert row["path"] == EPISODE["path"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"links": [[2], [1, 3], [2]]}, "from 0"),
        ({"path": ["hall", "yard"]}, "no link"),
        ({"path": ["den", "yard"]}, "its start, 'den'"),
        ({"images": ["a.jpg", "b.jpg"]}, "an image"),
        ({"positions": [[0, 0], [0, 4], [0, 8]]}, "x, y and z"),
    ],
)
def test_an_episode_that_cannot_be_walked_is_named(folder, change, message):
    with pytest.raises(VltkError, match=message):
        fetched(folder, "navigation", json.dumps(EPISODE | change), "rows.jsonl")


@pytest.mark.parametrize(("words", "expected"), [("EXIT|", ["EXIT", ""]), ("EXIT|IN|", ["EXIT", "IN"])])
def test_an_empty_last_item_stays_if_it_has_a_box(folder, words, expected):
    text = f'image,question,answer,words,boxes\na.jpg,what?,EXIT,{words},"0,0,.5,.5|.5,.5,1,1"\n'
    [row] = fetched(folder, "scene-text", text)
    assert (row["words"], len(row["boxes"])) == (expected, 2)

"""The foil benchmarks and GLUE, in the layouts in which they are published."""

import json
import shutil
import zipfile

import pytest

from tests.servers import picture
from vltk.errors import VltkError
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


def examples(name, folder, table, **options):
    """With the photos' own names in place of their keys."""
    dataset = Artifact.open(fetch(name, from_=folder, workers=1, **options))
    names = {row["key"]: row["source_id"] for row in dataset.stored(["key", "source_id"]).to_pylist()}
    return [row | {"media": [names[key] for key in row["media"]]} for row in dataset.table(table).to_pylist()]


def test_valse_keeps_the_items_that_its_annotators_upheld(test_data, tmp_path):
    folder = shutil.copytree(test_data / "scorers/valse", tmp_path / "valse", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    items = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    with pytest.raises(VltkError, match="lacks the photos"):
        fetch("valse", from_=folder, workers=1)
    with zipfile.ZipFile(folder / "photos.zip", "w") as photos:
        for name in {item["image_file"] for own in items.values() for item in own.values()}:
            photos.writestr(f"images/{name}", picture(0))

    rows = examples("valse", folder, "foils", image_size=16)
    assert [sum(row["subset"] == name for row in rows) for name in ("existence", "relations")] == [505, 535]
    for row in rows:
        item = items[row["subset"]][row["id"].partition("-")[2]]
        assert (row["media"], row["caption"], row["foil"]) == (
            [item["image_file"]],
            item["caption"],
            item["foil"],
        )
    assert {row["split"] for row in rows} == {"test"}


def test_sugarcrepe_s_files_share_ids_and_photos(tmp_path):
    (folder := tmp_path / "crepe/val2017").mkdir(parents=True)
    (folder / "000000000139.jpg").write_bytes(picture(1))
    (folder.parent / "captions_val2017.json").write_text('{"info": {"year": 2017}, "images": []}')
    for subset in ("add_att", "swap_obj"):
        item = {"filename": "000000000139.jpg", "caption": "A cat.", "negative_caption": subset}
        (folder.parent / f"{subset}.json").write_text(
            json.dumps({"0": item, "1": item | {"filename": "gone.jpg"}})
        )
    rows = examples("sugarcrepe", folder.parent, "foils")
    assert [(row["id"], row["foil"]) for row in rows] == [
        ("add_att-0", "add_att"),
        ("swap_obj-0", "swap_obj"),
    ]
    dataset = Artifact.open(fetch("sugarcrepe", from_=folder.parent, workers=1))
    assert dataset.stored(["origins"])["origins"].to_pylist() == [["coco:139"]]

    (folder.parent / "add_att.json").write_text('{"0": {"negative_caption": "A')
    with pytest.raises(VltkError, match=r"add_att\.json is not as sugarcrepe publishes it"):
        fetch("sugarcrepe", from_=folder.parent, workers=1)


def test_winoground_has_two_photos_an_item(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with (
        zipfile.ZipFile(folder / "images.zip", "w") as photos,
        (folder / "examples.jsonl").open("w") as lines,
    ):
        for at in range(2):
            item = {
                "id": at,
                "caption_0": "dog bites man",
                "caption_1": "man bites dog",
                "collapsed_tag": "Object",
            }
            print(json.dumps(item | {f"image_{n}": f"ex_{at}_img_{n}" for n in (0, 1)}), file=lines)
            for side in (0, 1):
                photos.writestr(f"images/ex_{at}_img_{side}.png", picture(2 * at + side))
    assert [(row["id"], row["media"], row["foil"]) for row in examples("winoground", folder, "foils")] == [
        (str(at), [f"ex_{at}_img_0", f"ex_{at}_img_1"], "man bites dog") for at in range(2)
    ]


@pytest.mark.parametrize(
    ("folder", "text", "expected"),
    [
        ("CoLA", 'gj04\t1\t\t"It runs.\n', ('"It runs.', None, "1")),
        ("SST-2", "sentence\tlabel\nfine \t0\n", ("fine", None, "0")),
        ("MRPC", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n1\t7\t8\tA\tB\r\n", ("A", "B", "1")),
        (
            "QNLI",
            "index\tquestion\tsentence\tlabel\n0\tWho?\tHe.\tentailment\n",
            ("Who?", "He.", "entailment"),
        ),
        ("STS-B", "index\tsentence1\tsentence2\tscore\n0\tA\tB\t3.8\n", ("A", "B", "3.8")),
        (
            "MNLI",
            "index\tsentence1\tsentence2\tlabel1\tgold_label\n0\tA\tB\tx\ty\tneutral\n",
            ("A", "B", "neutral"),
        ),
    ],
)
def test_glue_s_tasks_each_have_their_own_columns(folder, text, expected, tmp_path):
    (tmp_path / folder).mkdir()
    for split in ("train", "dev"):
        (tmp_path / folder / f"{split}.tsv").write_bytes(text.encode())
    (tmp_path / folder / "test.tsv").write_text("index\tsentence\n0\tsecret\n")
    rows = {row["split"]: row for row in examples("glue", tmp_path / folder, "glue")}
    assert tuple(rows["dev"][name] for name in ("sentence1", "sentence2", "label")) == expected
    assert (rows["train"]["subset"], rows["test"]["label"]) == (folder.lower().replace("-", ""), None)


def test_a_row_of_glue_that_lacks_its_label_is_refused(tmp_path):
    (tmp_path / "RTE").mkdir()
    (tmp_path / "RTE/train.tsv").write_text("index\tsentence1\tsentence2\tlabel\n0\tA\tB\n")
    with pytest.raises(VltkError, match="row 1 has too few cells"):
        fetch("glue", from_=tmp_path / "RTE", workers=1)
    with pytest.raises(VltkError, match="not one of GLUE's tasks"):
        fetch("glue", from_=tmp_path, workers=1)

"""The readers on real excerpts of their datasets, against a plain reading of the same files."""

import gzip
import hashlib
import json
import re
import shutil

import pytest

from tests.sources.published import photo, write
from vltk.errors import VltkError
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


def examples(name, folder, table, *columns):
    """Each as the names of the files whose bytes were stored for it, and then `columns`."""
    files = {hashlib.sha256(path.read_bytes()).hexdigest(): path.stem for path in folder.rglob("*.[jp][pn]g")}
    dataset = Artifact.open(fetch(name, from_=folder, image_size=32, workers=1))
    names = {row["key"]: files[row["sha256"]] for row in dataset.stored(["key", "sha256"]).to_pylist()}
    rows = dataset.table(table).to_pylist()
    return sorted((*map(names.get, row["media"]), *map(row.get, columns)) for row in rows)


def load(path):
    return json.loads(path.read_bytes())


def load_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def test_coco(test_data):
    folder = test_data / "coco-mini"
    captions = load(folder / "annotations/captions_val2017.json")["annotations"]
    assert examples("coco", folder, "captions", "caption", "split") == sorted(
        (f"{a['image_id']:012d}", a["caption"].strip(), "val") for a in captions
    )
    instances = load(folder / "annotations/instances_val2017.json")
    sizes = {image["id"]: (image["width"], image["height"]) for image in instances["images"]}
    for name, boxes in examples("coco", folder, "boxes", "boxes"):
        width, height = sizes[int(name)]
        given = [
            a["bbox"] for a in instances["annotations"] if a["image_id"] == int(name) and not a["iscrowd"]
        ]
        back = [(x0 * width, y0 * height, (x1 - x0) * width, (y1 - y0) * height) for x0, y0, x1, y1 in boxes]
        assert back == [pytest.approx(box, abs=0.01) for box in given]


def test_coco_beside_its_masks_and_as_pandas_saves_it(test_data, tmp_path):
    document = load(test_data / "coco-mini/annotations/captions_val2017.json")
    kept, masked = document["images"] = document["images"][:2]
    expected = sorted(a["caption"].strip() for a in document["annotations"] if a["image_id"] == kept["id"])
    document["annotations"] = [a | {"image_id": float(a["image_id"])} for a in document["annotations"]]
    files = {f"annotations/panoptic_val2017/{one['id']:012d}.png": photo(one["id"]) for one in (kept, masked)}
    folder = write(tmp_path / "coco", files | {"annotations/captions_val2017.json": document})
    shutil.copy(
        test_data / "coco-mini/val2017" / kept["file_name"], folder / f"COCO_val2014_{kept['file_name']}"
    )
    name = f"COCO_val2014_{kept['id']:012d}"
    assert examples("coco", folder, "captions", "caption") == [(name, text) for text in expected]

    write(folder, {"annotations/captions_val2017.json": {"images": document["images"]}})
    with pytest.raises(VltkError, match=r"captions_val2017\.json .*no captions"):
        fetch("coco", from_=folder, workers=1)


def test_vqa(test_data):
    folder = test_data / "annotations/vqa-v2"
    questions = load(folder / "v2_OpenEnded_mscoco_train2014_questions.json")["questions"]
    answers = load(folder / "v2_mscoco_train2014_annotations.json")["annotations"]
    assert examples("vqa-v2", folder, "qa", "id", "question", "answers") == [
        (
            "COCO_train2014_000000458752",
            str(a["question_id"]),
            q["question"],
            [x["answer"] for x in a["answers"]],
        )
        for q, a in zip(questions, answers, strict=True)
    ]


def test_gqa(test_data):
    folder = test_data / "annotations/gqa"
    questions = {key: q for path in folder.glob("questions*.json") for key, q in load(path).items()}
    assert examples("gqa", folder, "qa", "id", "question", "answers", "entailed") == sorted(
        (q["imageId"], key, q["question"], [q["answer"]], q["entailed"]) for key, q in questions.items()
    )


def test_visual_genome(test_data):
    folder = test_data / "annotations/visual-genome"
    pairs = [qa for image in load(folder / "question_answers.json") for qa in image["qas"]]
    assert examples("visual-genome", folder, "qa", "id", "question", "answers") == sorted(
        (str(qa["image_id"]), str(qa["qa_id"]), qa["question"], [qa["answer"]]) for qa in pairs
    )


def test_nlvr2(test_data):
    folder = test_data / "annotations/nlvr2"
    records = [r for r in load_lines(folder / "dev.json") if r["identifier"].startswith("dev-850-")]
    assert examples("nlvr2", folder, "statements", "id", "sentence", "label") == sorted(
        (
            *(f"{r['identifier'][:-2]}-img{side}" for side in (0, 1)),
            r["identifier"],
            r["sentence"],
            r["label"],
        )
        for r in records
    )


def test_snli_ve(test_data):
    folder = test_data / "annotations/snli-ve"
    assert examples("snli-ve", folder, "statements", "id", "sentence", "label") == sorted(
        (r["Flickr30K_ID"], r["pairID"], r["sentence2"], r["gold_label"])
        for r in load_lines(folder / "sample_pairs.jsonl")
    )


def test_flickr30k_entities(test_data):
    folder = test_data / "annotations/flickr30k-entities"
    text = (folder / "Sentences/6338542128.txt").read_text()
    found = examples("flickr30k-entities", folder, "phrases", "id", "sentence", "start", "end")
    assert [sentence[start:end] for *_, sentence, start, end in found] == [
        piece.partition("]")[0].partition(" ")[2] for piece in text.split("[")[1:]
    ]
    assert {row[2] for row in found} == set(re.sub(r"\[\S+ |\]", "", text).splitlines())


def test_multi30k(test_data, tmp_path):
    """The excerpt has no photos, so made-up ones stand in for the last of each split."""
    folder = shutil.copytree(
        test_data / "annotations/multi30k", tmp_path / "copy", copy_function=shutil.copyfile
    )
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o700)
    expected = []
    for seed, split in enumerate(["train", "val", "test_2016_flickr"]):
        name = (folder / f"task1/image_splits/{split}.txt").read_text().split()[-1]
        write(folder, {f"flickr30k-images/{name}": photo(seed)})
        last = {
            code: gzip.decompress((folder / f"task1/raw/{split}.{code}.gz").read_bytes())
            .decode()
            .split("\n")[99]
            for code in ("en", "de", "fr", "cs")
        }
        expected += [(name[:-4], split, last["en"], code, last[code]) for code in ("de", "fr", "cs")]
    columns = ("split", "text", "language", "translation")
    assert examples("multi30k", folder, "translations", *columns) == sorted(expected)

    write(folder, {"task1/raw/val.de.gz": gzip.compress(b"Eine Zeile\n")})
    with pytest.raises(VltkError, match=r"val\.de\.gz.*1 lines for 100 photos"):
        fetch("multi30k", from_=folder)

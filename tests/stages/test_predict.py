import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import vltk as toolkit
from vltk.errors import UsageError, VltkError
from vltk.media.images import ImageInfo
from vltk.stages.in_use import ModelInUse
from vltk.stages.model_inputs import visual_source
from vltk.stages.predict import _in_photo
from vltk.stages.raw_media import Photo, RawMedia, in_stored_frame
from vltk.store.artifact import Artifact

EXACT = {"precision": "fp32", "workers": 1}
TINY = {"size": "tiny", "steps": 2, "batch_size": 8, **EXACT}
NARROW = {"width": 32}
PIXELS = NARROW | {"layers": 1, "image_size": 32, "patch_size": 8}


@pytest.fixture(scope="module")
def files(shapes, tmp_path_factory):
    """The pictures of the shared dataset, as a user's files."""
    folder = tmp_path_factory.mktemp("files")
    for shard in Artifact.open(shapes.dataset).shards:
        for row, data in shard.members("jpg"):
            (folder / f"{row['key']}.jpg").write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def regions(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    tasks = "vqa+referring+captioning+choices+nlvr2+vcr"
    return toolkit.finetune(
        task=tasks, data=shapes.features, arch="lxmert", settings=NARROW, output=folder, **TINY
    )


@pytest.fixture(scope="module")
def bordered(tmp_path_factory):
    """Photos that `fetch` must shrink, frame and encode again, with a pixel model trained on them."""
    folder, rng = tmp_path_factory.mktemp("bordered"), np.random.default_rng(0)
    photos = folder / "photos"
    photos.mkdir()
    for number in range(20):
        pixels = rng.integers(0, 256, (6, 9, 3), np.uint8)
        Image.fromarray(pixels).resize((90, 60)).save(photos / f"{number}.png")
        (photos / f"{number}.txt").write_text(f"picture {'abcde'[number % 5]} {'fghi'[number % 4]}")
    dataset = toolkit.fetch(photos, image_size=40, resize_mode="border", output=folder / "dataset", workers=1)
    model = toolkit.pretrain(
        dataset, arch="clip", settings=PIXELS | {"text_width": 32}, output=folder / "model", **TINY
    )
    return SimpleNamespace(photos=photos, dataset=dataset, model=model)


def evaluated(model, dataset, task, table):
    """A few held-out rows, each with what `eval` predicted for it."""
    scores = toolkit.evaluate(model, task=task, limit=2, **EXACT)
    predictions = pq.read_table(scores / "predictions.parquet").drop_columns("paths")
    found = {row.pop("id"): row for row in predictions.to_pylist()}
    rows = Artifact.open(dataset).table(table).to_pylist()
    keyed = {row["media"][0] if task == "captioning" else row["id"]: row for row in rows}
    return [(keyed[name], prediction) for name, prediction in found.items()][:2]


@pytest.mark.parametrize(
    ("task", "table", "column"),
    [
        ("vqa", "vqa", "question"),
        ("referring", "referring", "text"),
        ("captioning", "captions", None),
        ("choices", "choices", "question"),
        ("nlvr2", "nlvr2", "sentence"),
    ],
)
def test_a_region_model_says_of_a_file_what_eval_said(regions, shapes, files, task, table, column):
    predictor = toolkit.Predictor(regions, **EXACT)
    for row, expected in evaluated(regions, shapes.dataset, task, table):
        photos = [files / f"{key}.jpg" for key in row["media"]]
        [found] = predictor(photos, task=task, text=row.get(column, ()), choices=row.get("choices", ()))
        if task == "referring":
            size = np.tile(Image.open(photos[0]).size, 2)
            assert found["prediction"] == pytest.approx(np.array(expected["prediction"]) * size, abs=0.06)
        else:
            assert {name: found[name] for name in expected} == {
                name: pytest.approx(value, abs=1e-5) for name, value in expected.items()
            }


def test_a_pixel_model_ranks_raw_files_as_eval_ranked_the_stored_ones(bordered, tmp_path):
    scores = toolkit.evaluate(bordered.model, task="retrieval", split="train", **EXACT)
    dataset = Artifact.open(bordered.dataset)
    names = {row["key"]: row["url"] for row in dataset.stored(["key", "url"]).to_pylist()}
    texts = {row["id"]: row["caption"] for row in dataset.table("captions").to_pylist()}
    alone = shutil.copytree(bordered.model, tmp_path / "elsewhere" / "model")  # with no dataset beside it
    predictor = toolkit.Predictor(alone, **EXACT)
    for row in pq.read_table(scores / "predictions.parquet").to_pylist()[:3]:
        found = predictor([bordered.photos / names[key] for key in row["top"]], text=texts[row["query"]])
        matches = [one["prediction"] for one in found]
        assert len(set(matches)) == 10 and matches == sorted(matches, reverse=True)


@pytest.mark.parametrize("kind", ["regions", "pixels", "codes"])
def test_a_file_becomes_the_very_input_that_the_model_was_trained_on(regions, shapes, files, bordered, kind):
    model, stored, dataset = bordered.model, bordered.dataset, Artifact.open(bordered.dataset)
    photos = [bordered.photos / name for name in dataset.stored(["url"])["url"].to_pylist()]
    if kind == "regions":
        model, stored, photos = regions, shapes.features, sorted(files.iterdir())
    if kind == "codes":
        codes = {"over": "patch", "image_size": 32, "patch_size": 8, "vocabulary": 16}
        stored = toolkit.extract(bordered.dataset, features="codes", **codes, **EXACT)
        model = toolkit.pretrain(stored, arch="lxmert", settings=NARROW, **TINY)
    used = ModelInUse.open(model, **EXACT)
    expected = visual_source([Artifact.open(stored)], used.system, 1).load(np.arange(3))
    with RawMedia(used.trained, used.system, used.hardware).prepared(map(Photo.read, photos[:3])) as prepared:
        found = prepared.source.load(np.arange(3))
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name].values, expected[name].values) for name in expected)


def test_a_pixel_model_answers_as_in_eval(shapes, files):
    model = toolkit.finetune(task="vqa", data=shapes.dataset, arch="vilt", settings=PIXELS, **TINY)
    for row, expected in evaluated(model, shapes.dataset, "vqa", "vqa"):
        [found] = toolkit.predict(model, files / f"{row['media'][0]}.jpg", text=row["question"], **EXACT)
        assert found["prediction"] == expected["prediction"]
        assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-6)


def test_given_boxes_stand_in_for_a_detector(files):
    dataset = toolkit.fetch("shapes", limit=20, workers=1)
    features = toolkit.extract(dataset, boxes=True, image_size=64, **EXACT)
    model = toolkit.finetune(task="vqa", data=features, arch="lxmert", settings=NARROW, **TINY)
    drawn = {row["media"][0]: row["boxes"] for row in Artifact.open(dataset).table("boxes").to_pylist()}
    row, expected = evaluated(model, dataset, "vqa", "vqa")[0]
    photo = files / f"{row['media'][0]}.jpg"
    boxes = (np.array(drawn[row["media"][0]]) * np.tile(Image.open(photo).size, 2)).tolist()
    [found] = toolkit.predict(model, photo, text=row["question"], boxes=boxes, **EXACT)
    assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)
    with pytest.raises(UsageError, match="no detector, and so needs --box"):
        toolkit.predict(model, photo, text="what?")


def test_boxes_are_in_the_photos_own_pixels_whatever_frame_it_is_stored_in():
    info = ImageInfo(40, 40, 200, 100, 1, window=(0, -0.5, 1, 1.5))
    assert in_stored_frame([[50, 0, 200, 100]], info) == [[0.25, 0.25, 1, 0.75]]
    assert _in_photo([0.25, 0.25, 1, 0.9], info) == [50, 0, 200, 100]
    with pytest.raises(UsageError, match="in pixels of a 200 x 100 photo"):
        in_stored_frame([[0, 0, 100, 200]], info)


def test_choices_are_classes_to_a_model_that_only_matches(bordered):
    predictor, photo = toolkit.Predictor(bordered.model, **EXACT), bordered.photos / "0.png"
    [found] = predictor(photo, choices=["a", "b", "c"], settings={"prompts": "{}"})
    matches = {row["text"]: row["prediction"] for row in predictor(photo, text=["a", "b", "c"])}
    assert found["prediction"] == sorted(matches, key=matches.get, reverse=True)
    with pytest.raises(UsageError, match="a --choice for each class"):
        predictor(photo, choices=["a|b", "c"])


@pytest.mark.parametrize(
    ("photos", "options", "message"),
    [
        (1, {"task": "vqa"}, "vqa needs --text"),
        (1, {"task": "captioning", "text": "a"}, "takes no --text"),
        (1, {"text": " "}, "empty"),
        (1, {"task": "nlvr2", "text": "a"}, "2 photos at a time"),
        (0, {"text": "a"}, "a photo at a time"),
        (1, {"task": "vcr", "text": "a"}, "vltk eval --data"),
        (1, {"task": "gqa", "text": "a"}, "vltk finetune --task gqa"),
    ],
)
def test_what_a_task_cannot_use_is_refused(regions, files, photos, options, message):
    with pytest.raises(UsageError, match=message):
        toolkit.predict(regions, sorted(files.iterdir())[:photos], **options)


def test_a_bad_file_is_named(bordered, tmp_path):
    file = io.BytesIO()
    Image.open(bordered.photos / "0.png").save(file, "JPEG")
    (tmp_path / "cut.jpg").write_bytes(file.getvalue()[:-300])
    for name, message in (
        ("cut.jpg", r"cut\.jpg cannot be read"),
        ("none.jpg", "is not a file"),
        ("", "name its files"),
    ):
        with pytest.raises(VltkError, match=message):
            toolkit.predict(bordered.model, [bordered.photos / "0.png", tmp_path / name], text="a")


def test_the_command_prints_a_row_for_each_photo_with_each_text(vltk, bordered, workspace):
    photos = [str(bordered.photos / name) for name in ("0.png", "1.png")]
    rows = json.loads(vltk("predict", bordered.model, *photos, "--text", "a", "--text", "b", "--json").stdout)
    assert [(*row["photos"], row["text"]) for row in rows] == [(one, text) for one in photos for text in "ab"]
    assert not workspace.exists()

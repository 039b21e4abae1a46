"""Open Images (Kuznetsova et al., 2020) and what was built on its photos: nocaps, TextCaps and TextVQA."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from vltk.sources.catalogue.holdings import Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import OPEN_IMAGES
from vltk.sources.source import TRAIN, Boxes, Row

PHOTOS = "https://open-images-dataset.s3.amazonaws.com"
HOME = "https://storage.googleapis.com/openimages"
NARRATIVES = "https://storage.googleapis.com/localized-narratives/annotations"
CLASSES = loose(
    f"{HOME}/v5/class-descriptions-boxable.csv",
    "open-images",
    pattern=r"(oidv\d-)?class-descriptions-boxable\.csv",
)
TEXT_HOME = "https://dl.fbaipublicfiles.com/textvqa"
TEXT_PHOTOS = published(f"{TEXT_HOME}/images/train_val_images.zip", "textvqa", 7.1e9)
TEXT_TEST_PHOTOS = published(f"{TEXT_HOME}/images/test_images.zip", "textvqa", 1e9)


def _row(photo: str, **said: Any) -> Row:
    return Row(photo, photo, origins=[f"openimages:{photo}"], **said)


def _box_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """The photos that have boxes, with the captions of Localized Narratives (Pont-Tuset et al., 2020)."""
    labels = dict(files.csv_rows(CLASSES))
    lines = files.csv_rows(pick.file, only_start=True)
    header = next(lines, [])
    records = (dict(zip(header, line, strict=True)) for line in lines)
    for photo, things in pick.until_full(groupby(records, itemgetter("ImageID"))):
        if (url := f"{PHOTOS}/{pick.split}/{photo}.jpg") in pick.chosen:
            raise ValueError(f"the boxes of {photo} are not together")
        boxes = Boxes(boxes=[], labels=[], attributes=None, drawn_on=[1, 1])  # already in 0..1
        for thing in things:
            if thing["IsGroupOf"] != "1":
                boxes["boxes"].append([float(thing[edge]) for edge in ("XMin", "YMin", "XMax", "YMax")])
                boxes["labels"].append(labels[thing["LabelName"]])
        yield _row(photo, boxes=boxes)._replace(location=url)
    part = "train_v6" if pick.split == TRAIN else pick.split
    if files.has(narratives := loose(f"{NARRATIVES}/open_images_{part}_captions.jsonl", "open-images")):
        for told in files.json_lines(narratives):
            if (url := f"{PHOTOS}/{pick.split}/{told['image_id']}.jpg") in pick.chosen:
                yield Row(url, captions=[told["caption"].strip()])


def _nocaps_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    urls = {}
    for image in files.items(pick.file, "images"):
        urls[image["id"]] = image["coco_url"]
        row = _row(image["open_images_id"], extra={"domain": image.get("domain")})
        yield row._replace(location=image["coco_url"], source_id=str(image["id"]))
    for annotation in files.items(pick.file, "annotations"):
        yield Row(urls[annotation["image_id"]], captions=[annotation["caption"].strip()])


def _textcaps_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in files.items(pick.file, "data"):
        yield _row(record["image_id"], captions=[record["caption_str"]] if "caption_str" in record else [])


def _textvqa_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in files.items(pick.file, "data"):
        example = {"id": str(record["question_id"]), "question": record["question"]}
        yield _row(record["image_id"], examples=[("qa", example | {"answers": record.get("answers", [])})])


def _text_splits(path: str) -> dict[str, Split]:
    return {
        name: Split(images, loose(f"{TEXT_HOME}/data/{path}_{name}.json", "textvqa"), [photos])
        for name, images, photos in [
            ("train", 21_953, TEXT_PHOTOS),
            ("val", 3166, TEXT_PHOTOS),
            ("test", 3289, TEXT_TEST_PHOTOS),
        ]
    }


BOXES = Named(
    "open-images",
    {
        name: Split(
            images,
            loose(
                f"{HOME}/{path}-annotations-bbox.csv",
                "open-images",
                size,
                pattern=rf"(oidv6-)?{name}-annotations-bbox\.csv",
            ),
        )
        for name, images, path, size in [
            ("train", 1_743_042, "v6/oidv6-train", 2.3e9),
            ("validation", 37_306, "v5/validation", 25e6),
            ("test", 112_194, "v5/test", 78e6),
        ]
    },
    _box_rows,
    OPEN_IMAGES,
    by_url=True,
)
NOCAPS = Named(
    "nocaps",
    {
        "val": Split(4500, loose("https://nocaps.s3.amazonaws.com/nocaps_val_4500_captions.json", "nocaps")),
        "test": Split(10_600, loose("https://s3.amazonaws.com/nocaps/nocaps_test_image_info.json", "nocaps")),
    },
    _nocaps_rows,
    OPEN_IMAGES,
    by_url=True,
)
TEXTCAPS = Named("textcaps", _text_splits("textcaps/TextCaps_0.1"), _textcaps_rows, OPEN_IMAGES)
TEXTVQA = Named("textvqa", _text_splits("TextVQA_0.5.1"), _textvqa_rows, OPEN_IMAGES)

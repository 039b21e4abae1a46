"""COCO's captions (Chen et al., 2015): its own splits with their boxes, Karpathy's, and LXMERT's."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vltk.sources.catalogue.holdings import File, Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split, source_of
from vltk.sources.catalogue.photos import (
    COCO,
    COCO_ALL,
    COCO_HOST,
    COCO_TRAIN,
    COCO_VAL,
    coco_id,
    coco_row,
    corners_of,
    stem,
    unit_box,
)
from vltk.sources.cells import as_text
from vltk.sources.downloads import Download
from vltk.sources.source import TRAIN, Boxes, Request, Row, Source

ANNOTATIONS = {
    year: published(f"{COCO_HOST}/annotations/annotations_trainval{year}.zip", "coco", 253e6, sha256)
    for year, sha256 in [
        (2014, "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009"),
        (2017, "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268"),
    ]
}
KARPATHY_ZIP = published(
    "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
    "karpathy",
    37e6,
    "4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
)
LXMERT_FILES = {
    name: loose(f"https://nlp.cs.unc.edu/data/lxmert_data/lxmert/mscoco_{name}.json", "lxmert")
    for name in ("train", "nominival", "minival")
}


def _official_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    sizes = {}
    for image in pick.until_full(files.value(pick.file, "images")):
        sizes[photo := as_text(image["id"])] = [image["width"], image["height"]]
        yield coco_row(photo, image.get("flickr_url") or "")
    captions = defaultdict(list)
    for annotation in files.items(pick.file, "annotations"):
        if (photo := as_text(annotation["image_id"])) in pick.chosen:
            captions[photo].append(annotation["caption"].strip())
    if pick.chosen and not captions:
        raise ValueError("it has no captions for its images")
    yield from (Row(photo, captions=texts) for photo, texts in captions.items())

    instances = File(pick.file.name.replace("captions", "instances"), pick.file.download)
    if not pick.chosen or not files.has(instances):
        return
    boxes = {
        photo: Boxes(boxes=[], labels=[], attributes=None, drawn_on=sizes[photo]) for photo in pick.chosen
    }
    labels = category_names(files, instances)
    for annotation in files.items(instances, "annotations"):
        if (found := boxes.get(as_text(annotation["image_id"]))) and not annotation.get("iscrowd"):
            box = unit_box(corners_of(*annotation["bbox"]), found["drawn_on"])
            if box[0] < box[2] and box[1] < box[3]:
                found["boxes"].append(box)
                found["labels"].append(labels[annotation["category_id"]])
    yield from (Row(photo, boxes=found) for photo, found in boxes.items())


def category_names(files: Holdings, instances: File) -> dict[int, str]:
    return {category["id"]: category["name"] for category in files.value(instances, "categories")}


def karpathy_images(files: Holdings, pick: Pick) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """One split's, each with its captions. As in the papers, training includes `restval`."""
    for image in pick.until_full(files.items(pick.file, "images")):
        if image["split"].replace("restval", TRAIN) == pick.split:
            yield image, [sentence["raw"].strip() for sentence in image["sentences"]]


def _karpathy_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for image, captions in karpathy_images(files, pick):
        yield coco_row(_id_in(stem(image["filename"])), captions=captions)  # `imgid` is not COCO's


def _lxmert_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for file in [pick.file, LXMERT_FILES["nominival"]] if pick.split == TRAIN else [pick.file]:
        for image in pick.until_full(files.items(file) if not pick.is_full else ()):
            captions = [caption.strip() for caption in image["sentf"]["mscoco"]]
            yield coco_row(_id_in(image["img_id"]), captions=captions)


def _id_in(name: str) -> str:
    if not (found := coco_id(name)):
        raise ValueError(f"{name} is not the name of a COCO photo")
    return found


def _official(name: str, year: int, **splits: tuple[int, list[Download]]) -> Named:
    declared = {
        split: Split(images, File(f"captions_{split}{year}.json", ANNOTATIONS[year]), archives)
        for split, (images, archives) in splits.items()
    }
    return Named(name, declared, _official_rows, COCO)


# The 2017 splits are read from the 2014 archives, which every other dataset on COCO shares.
OF_2017 = _official("coco", 2017, train=(118_287, COCO_ALL), val=(5000, COCO_ALL[::-1]))
OF_2014 = _official("coco-2014", 2014, train=(82_783, COCO_TRAIN), val=(40_504, COCO_VAL))
_KARPATHY = File("dataset_coco.json", KARPATHY_ZIP)
KARPATHY = Named(
    "coco-karpathy",
    {
        "train": Split(113_287, _KARPATHY, COCO_ALL),
        "val": Split(5000, _KARPATHY, COCO_VAL),
        "test": Split(5000, _KARPATHY, COCO_VAL),
    },
    _karpathy_rows,
    COCO,
)
LXMERT = Named(
    "coco-lxmert",
    {
        "train": Split(118_287, LXMERT_FILES["train"], COCO_ALL),
        "minival": Split(5000, LXMERT_FILES["minival"], COCO_VAL),
    },
    _lxmert_rows,
    COCO,
)


def source(request: Request) -> Source:
    if "minival" in (request.split or "").split("+"):
        return LXMERT.source(request)
    return source_of([OF_2017, KARPATHY, OF_2014, LXMERT], request)

"""RefCOCO and RefCOCO+ (Yu et al., 2016) in UNC's splits, and RefCOCOg (Mao et al., 2016) in UMD's."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

from vltk.sources.catalogue.coco import category_names
from vltk.sources.catalogue.holdings import File, Holdings, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import COCO, COCO_TRAIN, coco_row, corners_of, unit_box
from vltk.sources.source import Row

# The authors' server is gone. `id_` asks the Internet Archive for the file as it was.
ADDRESS = "https://web.archive.org/web/{}id_/https://bvisionweb1.cs.unc.edu/licheng/referit/data/{}.zip"
SIBLINGS = ("refcoco", "refcoco+", "refcocog", "refclef")


class PlainUnpickler(pickle.Unpickler):
    """A pickle can run only what it can name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _references(files: Holdings, file: File) -> list[dict[str, Any]]:
    with files.open(file) as opened:
        return PlainUnpickler(opened, encoding="utf-8", errors="replace").load()


def _scenes(files: Holdings, instances: File) -> dict[int, dict[str, Any]]:
    """Each photo's objects, which are the candidates."""
    images = {image["id"]: image for image in files.value(instances, "images")}
    labels = category_names(files, instances)
    scenes: dict[int, dict[str, Any]] = defaultdict(lambda: {"ids": [], "boxes": [], "labels": []})
    for thing in files.items(instances, "annotations"):
        image, scene = images[thing["image_id"]], scenes[thing["image_id"]]
        scene["drawn_on"], scene["url"] = [image["width"], image["height"]], image.get("flickr_url") or ""
        scene["ids"].append(thing["id"])
        scene["boxes"].append(unit_box(corners_of(*thing["bbox"]), scene["drawn_on"]))
        scene["labels"].append(labels[thing["category_id"]])
    return dict(scenes)


def _named(name: str, stamp: str, cut_by: str, **images: int) -> Named:
    download = published(ADDRESS.format(stamp, name), "refcoco", 60e6)
    # The siblings' files have the same names, so one in another's folder is not this one's.
    others = [other.replace("+", r"\+") for other in SIBLINGS if other != name]
    not_theirs = "".join(f"(?<!{other}/)" for other in others)
    references = File(f"refs({cut_by}).p", download, rf"{not_theirs}refs\({cut_by}\)\.p")
    instances = File("instances.json", download, rf"{not_theirs}instances\.json")

    def rows(files: Holdings, pick: Pick) -> Iterator[Row]:
        for reference in files.once(_references, references):
            if reference["split"] == pick.split and pick.wants(str(reference["image_id"])):
                scene = files.once(_scenes, instances)[reference["image_id"]]
                shown = {column: scene[column] for column in ("boxes", "labels", "drawn_on")}
                shown["target"] = scene["ids"].index(reference["ann_id"])
                examples = [
                    ("referring", {"id": str(sentence["sent_id"]), "text": sentence["sent"], **shown})
                    for sentence in reference["sentences"]
                ]
                yield coco_row(reference["image_id"], scene["url"], examples=examples)

    return Named(name, {split: Split(n, references, COCO_TRAIN) for split, n in images.items()}, rows, COCO)


REFCOCO = _named("refcoco", "20220413011718", "unc", train=16_994, val=1500, testA=750, testB=750)
REFCOCO_PLUS = _named("refcoco+", "20220413011656", "unc", train=16_992, val=1500, testA=750, testB=750)
REFCOCOG = _named("refcocog", "20220413012904", "umd", train=21_899, val=1300, test=2600)

"""Visual Genome (Krishna et al., 2017) and what was built on its photos: GQA and Visual7W."""

import hashlib
from collections.abc import Iterator
from typing import Any

from vltk.errors import VltkError
from vltk.sources.catalogue.holdings import File, Holdings, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import GENOME, GENOME_ZIPS, Collection, corners_of, unit_box
from vltk.sources.cells import as_text
from vltk.sources.downloads import Download
from vltk.sources.source import Boxes, Row

HOME = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
IMAGE_DATA, REGIONS, QUESTIONS, OBJECTS = (
    File(f"{name}.json", published(f"{HOME}/{name}.json.zip", "visual-genome", size))
    for name, size in [
        ("image_data", 2e6),
        ("region_descriptions", 128e6),
        ("question_answers", 25e6),
        ("attributes", 84e6),  # the objects, with their attributes
    ]
)
GQA_HOME = "https://downloads.cs.stanford.edu/nlp/data/gqa"
GQA_QUESTIONS = published(f"{GQA_HOME}/questions1.2.zip", "gqa", 1.5e9)
GQA_IMAGES = Download(
    f"{GQA_HOME}/images.zip", "gqa/gqa-images.zip"
)  # 22 GB, but only the few test photos come from it
VISUAL7W_HOME = "https://ai.stanford.edu/~yukez/papers/resources"


def _image_data(files: Holdings) -> dict[str, tuple[list[int], list[str]]]:
    """Each photo's size, and its ids in COCO and on Flickr."""
    return {
        _photo_of(image): (
            [image["width"], image["height"]],
            [f"{name}:{image[f'{name}_id']}" for name in ("coco", "flickr") if image.get(f"{name}_id")],
        )
        for image in files.items(IMAGE_DATA)
    }


def _without_image_data(files: Holdings) -> dict[str, tuple[list[int], list[str]]]:
    files.notes.append(
        f"Without {IMAGE_DATA.name}, the photos that are also COCO's are not known as such: to keep COCO's "
        "held-out photos out of a mix, put Visual Genome's file of that name under --from."
    )
    return {}


def _borrowed_image_data(files: Holdings) -> dict[str, tuple[list[int], list[str]]]:
    """It is not among GQA's or Visual7W's own files, so a whole copy of those must work offline too."""
    try:
        return _image_data(files)
    except VltkError:
        if files.downloads_extras or files.owns(IMAGE_DATA):
            raise
        return _without_image_data(files)


def _photo_of(record: dict[str, Any]) -> str:
    return as_text(record["image_id"] if "image_id" in record else record["id"])


def _row(photo: str, known: dict[str, tuple[list[int], list[str]]], **said: Any) -> Row:
    return Row(photo, photo, origins=[f"vg:{photo}", *(known[photo][1] if photo in known else ())], **said)


def _box(thing: dict[str, Any], size: list[int]) -> list[float]:
    sides = (thing["w"], thing["h"]) if "w" in thing else (thing["width"], thing["height"])
    return unit_box(corners_of(thing["x"], thing["y"], *sides), size)


def _regions(record: dict[str, Any], size: list[int]) -> dict[str, Any]:
    phrases = [
        {"id": str(region["region_id"]), "sentence": text, "start": 0, "end": len(text)}
        | {"boxes": [_box(region, size)], "drawn_on": size}
        for region in record["regions"]
        if (text := region["phrase"].strip())
    ]
    return {"captions": [p["sentence"] for p in phrases], "examples": [("phrases", p) for p in phrases]}


def _questions(record: dict[str, Any], size: list[int]) -> dict[str, Any]:
    return {
        "examples": [
            ("qa", {"id": as_text(qa["qa_id"]), "question": qa["question"], "answers": [qa["answer"]]})
            for qa in record["qas"]
        ]
    }


def _objects(record: dict[str, Any], size: list[int]) -> dict[str, Any]:
    """An object's first name and first attribute."""
    boxed = ((thing, _box(thing, size)) for thing in record["attributes"] if thing["names"])
    things = [(thing, box) for thing, box in boxed if box[0] < box[2] and box[1] < box[3]]
    return {
        "boxes": Boxes(
            boxes=[box for _, box in things],
            labels=[thing["names"][0].strip() for thing, _ in things],
            attributes=[(thing.get("attributes") or [""])[0].strip() for thing, _ in things],
            drawn_on=size,
        )
    }


def _genome_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    known = _image_data(files) if files.has(IMAGE_DATA) else _without_image_data(files)
    yield from (_row(photo, known) for photo in pick.until_full(known))
    for file, said_in in [(REGIONS, _regions), (QUESTIONS, _questions), (OBJECTS, _objects)]:
        done = 0
        for record in files.items(file) if files.has(file) else ():
            if pick.wants(photo := _photo_of(record)):
                size = known[photo][0] if photo in known else pick.size_of(photo)
                yield _row(photo, known, **said_in(record, size))
                done += 1
                if pick.is_full and done == len(pick.chosen):
                    break


def _gqa_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    seen = set()  # loose files may repeat a question
    for part in files.parts(pick.file):
        for question_id, question in files.pairs(part):
            if question_id in seen or not pick.wants(photo := str(question["imageId"])):
                continue
            if not pick.split:
                seen.add(question_id)
            types = question.get("types", {})
            example = {
                "id": question_id,
                "question": question["question"],
                "answers": [question["answer"]] if "answer" in question else [],
                "question_type": types.get("detailed"),
                "answer_type": types.get("structural"),
                "group": question.get("groups", {}).get("global"),
                "entailed": question.get("entailed"),
                "subset": "balanced" if question.get("isBalanced") else None,
            }
            if photo.isdigit():
                yield _row(photo, files.once(_borrowed_image_data), examples=[("qa", example)])
            else:  # the test photos are not Visual Genome's
                yield Row(photo, photo, origins=[f"gqa:{photo}"], examples=[("qa", example)])


def _visual7w_images(files: Holdings, pick: Pick) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for image in pick.until_full(files.items(pick.file, "images")):
        if image["split"] == pick.split and pick.wants(photo := str(image["image_id"])):
            yield photo, image["qa_pairs"]


def _shuffled(qa: dict[str, Any]) -> tuple[list[Any], int]:
    """The choices and the answer's place among them, which must not give it away. It is published apart."""
    choices = list(qa["multiple_choices"])
    place = hashlib.sha256(as_text(qa["qa_id"]).encode()).digest()[0] % (len(choices) + 1)
    choices.insert(place, qa["answer"])
    return choices, place


def _telling_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    known = files.once(_borrowed_image_data)
    for photo, pairs in _visual7w_images(files, pick):
        for qa in pairs:
            asked = {"id": as_text(qa["qa_id"]), "question": qa["question"], "question_type": qa["type"]}
            choices, answer = _shuffled(qa)
            examples = [
                ("choices", asked | {"choices": choices, "answer": answer}),
                ("qa", asked | {"answers": [qa["answer"]]}),
            ]
            yield _row(photo, known, examples=examples)


def _pointing_boxes(files: Holdings, file: File) -> dict[int, list[float]]:
    return {
        box["box_id"]: corners_of(box["x"], box["y"], box["width"], box["height"])
        for box in files.items(file, "boxes")
    }


def _pointing_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """The boxes' names are left out, since they would answer the question."""
    known, boxes = files.once(_borrowed_image_data), files.once(_pointing_boxes, pick.file)
    for photo, pairs in _visual7w_images(files, pick):
        size = known[photo][0] if photo in known else pick.size_of(photo)
        for qa in pairs:
            choices, target = _shuffled(qa)
            example = {"id": as_text(qa["qa_id"]), "text": qa["question"], "target": target, "drawn_on": size}
            example["boxes"] = [unit_box(boxes[choice], size) for choice in choices]
            yield _row(photo, known, examples=[("referring", example)])


def _gqa(name: str, kind: str, **images: int) -> Named:
    splits = {
        split: Split(
            count,
            File(f"{split}_{kind}_questions.json", GQA_QUESTIONS, rf"{split}_{kind}_questions(_\d+)?\.json"),
            [*GENOME_ZIPS, GQA_IMAGES] if split in ("train", "val") else [GQA_IMAGES],
        )
        for split, count in images.items()
    }
    unsplit = File("questions.json", pattern=r"questions_?\d*\.json")
    return Named(name, splits, _gqa_rows, Collection(GENOME.name, folder="gqa"), unsplit=unsplit)


def _visual7w(kind: str, **images: int) -> dict[str, Split]:
    file = File(
        f"dataset_v7w_{kind}.json", published(f"{VISUAL7W_HOME}/dataset_v7w_{kind}.zip", "visual7w", 30e6)
    )
    return {split: Split(count, file, GENOME_ZIPS) for split, count in images.items()}


_ANY = File(
    IMAGE_DATA.name, REGIONS.download, r"(image_data|region_descriptions|question_answers|attributes)\.json"
)
VISUAL_GENOME = Named("visual-genome", {"train": Split(108_077, _ANY, GENOME_ZIPS)}, _genome_rows, GENOME)
GQA = _gqa("gqa", "balanced", train=72_140, val=10_234, testdev=398, test=2987)
GQA_ALL = _gqa("gqa-all", "all", train=74_256, val=10_564, testdev=398, test=2993, challenge=1590)
TELLING = Named("visual7w", _visual7w("telling", train=14_366, val=5678, test=8609), _telling_rows, GENOME)
POINTING = Named(
    "visual7w-pointing", _visual7w("pointing", train=12_881, val=5072, test=7780), _pointing_rows, GENOME
)

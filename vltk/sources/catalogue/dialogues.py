"""GuessWhat?! (de Vries et al., 2017) and Visual Dialog 1.0 (Das et al., 2017)."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vltk.sources.catalogue.holdings import File, Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import COCO, COCO_ALL, coco_id, coco_row, corners_of, unit_box
from vltk.sources.downloads import Download
from vltk.sources.source import TRAIN, Row

DROPBOX = "https://www.dropbox.com/s/{}/{}?dl=1"
RELEVANCE = loose(DROPBOX.format("3knyk09ko4xekmc", "visdial_1.0_val_dense_annotations.json"), "visdial")


def _game_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for game in files.json_lines(pick.file):
        image, things = game["image"], game["objects"]
        if not pick.wants(str(image["id"])):
            continue
        size = [image["width"], image["height"]]
        things = list(things.values()) if isinstance(things, dict) else things  # by id, in the first release
        example = {
            "id": str(game["id"] if "id" in game else game["dialogue_id"]),
            "questions": [qa["question"] for qa in game["qas"]],
            "answers": [qa["answer"] for qa in game["qas"]],
            "status": game["status"],
            "boxes": [unit_box(corners_of(*thing["bbox"]), size) for thing in things],
            "labels": [thing["category"] for thing in things],
            "target": [thing["id"] for thing in things].index(game["object_id"]),
            "drawn_on": size,
        }
        yield coco_row(image["id"], image.get("flickr_url") or "", examples=[("dialogues", example)])


def _visdial_id(name: str) -> str | None:
    """The held-out photos are not COCO's, but have numbers that COCO uses too."""
    found = re.fullmatch(r"VisualDialog_(val|test)2018_(\d+)", name)
    return f"{found[1]}-{int(found[2])}" if found else coco_id(name)


def _visdial_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    judged = files.items(RELEVANCE) if pick.split == "val" and files.has(RELEVANCE) else ()
    relevance = {
        entry["image_id"]: {"relevance_round": entry["round_id"], "relevance": entry["gt_relevance"]}
        for entry in judged
    }
    questions, answers = (files.value(pick.file, f"data.{name}") for name in ("questions", "answers"))
    for dialogue in pick.until_full(files.items(pick.file, "data.dialogs")):
        number = dialogue["image_id"]
        rounds = [entry for entry in dialogue["dialog"] if "question" in entry]
        example: dict[str, Any] = {
            "id": str(number),
            "caption": dialogue["caption"],
            "questions": [questions[entry["question"]] for entry in rounds],
            "answers": [answers[entry["answer"]] if "answer" in entry else None for entry in rounds],
            "options": [[answers[at] for at in entry.get("answer_options", ())] for entry in rounds],
            "true_options": [entry.get("gt_index") for entry in rounds],
        }
        examples = [("dialogues", example | relevance.get(number, {}))]
        if pick.split == TRAIN:
            yield coco_row(number, examples=examples)
        else:
            yield Row(f"{pick.split}-{number}", str(number), examples=examples)


def _visdial_file(split: str, token: str, size: float) -> File:
    download = published(DROPBOX.format(token, f"visdial_1.0_{split}.zip"), "visdial", size)
    return File(f"visdial_1.0_{split}.json", download)


def _visdial_photos(split: str, token: str, size: float) -> list[Download]:
    return [published(DROPBOX.format(token, f"VisualDialog_{split}2018.zip"), "visdial", size)]


GUESSWHAT = Named(
    "guesswhat",
    {
        name: Split(
            images, loose(f"https://florian-strub.com/guesswhat.{name}.jsonl.gz", "guesswhat"), COCO_ALL
        )
        for name, images in [("train", 46_794), ("valid", 9844), ("test", 9899)]
    },
    _game_rows,
    COCO,
)
VISDIAL = Named(
    "visdial",
    {
        "train": Split(123_287, _visdial_file("train", "ix8keeudqrd8hn8", 350e6), COCO_ALL),
        "val": Split(
            2064,
            _visdial_file("val", "ibs3a0zhw74zisc", 7e6),
            _visdial_photos("val", "twmtutniktom7tu", 330e6),
        ),
        "test": Split(
            8000,
            _visdial_file("test", "o7mucbre2zm7i5n", 4e6),
            _visdial_photos("test", "mwlrg31hx0430mt", 1.3e9),
        ),
    },
    _visdial_rows,
    replace(COCO, id_of=_visdial_id),
)

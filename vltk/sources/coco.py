"""Boxes from a COCO instances file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vltk.errors import VltkError
from vltk.sources.cells import as_id, as_label, as_text
from vltk.sources.lists import read_json
from vltk.sources.source import Boxes, Request, Row


def box_rows(path: Path, request: Request) -> Iterator[Row]:
    document = read_json(path, request)
    try:
        rows = _rows(document)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise VltkError(
            f"{path} is not a COCO instances file ({type(error).__name__}: {error}): --boxes needs "
            "`images` with sizes, `categories`, and `annotations` with a `bbox`."
        ) from None
    yield from rows


def _rows(document: dict[str, Any]) -> list[Row]:
    labels = {as_id(category["id"]): as_label(category["name"]) for category in document["categories"]}
    rows, boxes_of = [], {}
    for image in document["images"]:
        size = [int(image["width"]), int(image["height"])]
        boxes = boxes_of[as_id(image["id"])] = Boxes(boxes=[], labels=[], attributes=None, drawn_on=size)
        rows.append(Row(as_text(image["file_name"]), as_id(image["id"]), boxes=boxes))
    for annotation in document["annotations"]:
        x, y, width, height = map(float, annotation["bbox"])
        if not math.isfinite(x + y + width + height):
            raise ValueError(f"a bbox is {annotation['bbox']}")
        if int(annotation.get("iscrowd") or 0) or as_id(annotation["image_id"]) not in boxes_of:
            continue  # a crowd is not one object, and subsets are often made by trimming `images` alone
        boxes = boxes_of[as_id(annotation["image_id"])]
        corners = zip((x, y, x + width, y + height), boxes["drawn_on"] * 2, strict=True)
        box = [min(max(value / side, 0.0), 1.0) for value, side in corners]
        if box[0] < box[2] and box[1] < box[3]:
            boxes["boxes"].append(box)
            boxes["labels"].append(labels[as_id(annotation["category_id"])])
    return rows

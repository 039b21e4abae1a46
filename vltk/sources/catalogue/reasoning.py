"""NLVR2 (Suhr et al., 2019) and VCR (Zellers et al., 2019), whose photos are given out on request."""

import json
from collections.abc import Iterator
from typing import Any

from vltk.sources.catalogue.holdings import Entry, File, Holdings, loose
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import Collection, stem, unit_box
from vltk.sources.source import Row

NLVR2_HOME = "https://github.com/lil-lab/nlvr/raw/master/nlvr2/data"
NOT_NLVR1 = "(?<!nlvr/train/)(?<!nlvr/dev/)"  # the same repository has it, under the same names


def _nlvr2_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in files.json_lines(pick.file):
        split, photo_set, pair, sentence = record["identifier"].split("-")
        left, right = (f"{split}-{photo_set}-{pair}-img{side}" for side in (0, 1))
        if pick.wants(left, right):
            example = {
                "id": record["identifier"],
                "media": [left, right],
                "sentence": record["sentence"],
                "label": str(record["label"]).title() if record.get("label") is not None else None,
                "group": f"{split}-{photo_set}-{sentence}",
            }
            together = f"{split}-{photo_set}"  # so that holding out never parts a sentence's pairs
            yield Row(left, left, group=together, examples=[("statements", example)])
            yield Row(right, right, group=together)


def _vcr_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in files.json_lines(pick.file):
        if not pick.wants(photo := stem(record["img_fn"])):
            continue
        with files.open(files.once(_json_by_stem)[stem(record["metadata_fn"])]) as file:
            scene = json.load(file)
        files.last_opened = pick.file.name
        size = [scene["width"], scene["height"]]
        example = {
            "id": record["annot_id"],
            "question": _vcr_text(record["question"]),
            "choices": list(map(_vcr_text, record["answer_choices"])),
            "answer": record.get("answer_label"),
            "rationales": list(map(_vcr_text, record["rationale_choices"])),
            "rationale": record.get("rationale_label"),
            "boxes": [unit_box(box[:4], size) for box in scene["boxes"]],  # the fifth number is a score
            "labels": record["objects"],
            "drawn_on": size,
        }
        yield Row(photo, record["img_id"], group=record.get("movie", ""), examples=[("choices", example)])


def _json_by_stem(files: Holdings) -> dict[str, Entry]:
    return {stem(entry.name): entry for entry in files.own_files if entry.name.endswith(".json")}


def _vcr_text(tokens: list[Any]) -> str:
    """A token is a word, or a list of the objects that are meant."""
    return " ".join(
        token if isinstance(token, str) else " and ".join(f"[{at}]" for at in token) for token in tokens
    )


NLVR2 = Named(
    "nlvr2",
    {
        name: Split(images, loose(f"{NLVR2_HOME}/{name}.json", "nlvr2", pattern=rf"{NOT_NLVR1}{name}\.json"))
        for name, images in [("train", 103_170), ("dev", 8102), ("test1", 8082), ("test2", 8132)]
    },
    _nlvr2_rows,
    Collection(
        how_to_obtain="ask for them through the form at https://github.com/lil-lab/nlvr/tree/master/nlvr2"
    ),
)
VCR = Named(
    "vcr",
    {
        name: Split(images, File(f"{name}.jsonl"))
        for name, images in [("train", 80_418), ("val", 9929), ("test", 9557)]
    },
    _vcr_rows,
    Collection(
        how_to_obtain="accept the terms at https://visualcommonsense.com/download, put vcr1images.zip and "
        "vcr1annots.zip together"
    ),
)

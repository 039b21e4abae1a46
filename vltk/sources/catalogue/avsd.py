"""AVSD (Alamri et al., 2019), as DSTC7 gave it out: dialogues about the videos of Charades."""

from collections.abc import Iterator

from vltk.sources.catalogue.holdings import File, Holdings
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import Collection
from vltk.sources.source import Row

SECRET = "__UNDISCLOSED__"


def _rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in files.items(pick.file, "dialogs"):
        video, rounds = record["image_id"], record["dialog"]
        told = {name: record.get(name) or None for name in ("caption", "summary")}
        dialogue = told | {
            "questions": [turn["question"] for turn in rounds],
            "answers": [None if turn["answer"] == SECRET else turn["answer"] for turn in rounds],
        }
        captions = [] if video in pick.chosen else [text for text in told.values() if text]
        yield Row(video, video, captions=captions, examples=[("dialogues", dialogue)])


AVSD = Named(
    "avsd",
    {
        split: Split(count, File(f"{name}_set4DSTC7-AVSD.json"))
        for split, name, count in [("train", "train", 7659), ("val", "valid", 1787), ("test", "test", 1710)]
    },
    _rows,
    Collection(
        media="video",
        how_to_obtain="ask for the dialogues at "
        "https://github.com/hudaAlamri/DSTC7-Audio-Visual-Scene-Aware-Dialog-AVSD-Challenge, put beside them "
        "Charades_v1_480.zip and Charades_vu17_test_480.tar from https://prior.allenai.org/projects/charades",
    ),
)

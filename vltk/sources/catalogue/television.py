"""Clips of television shows with their subtitles: TVQA, TVR and TVC (Lei et al.), and VIOLIN (Liu et al.)."""

import math
from collections.abc import Iterator
from typing import Any

from vltk.sources.catalogue.holdings import File, Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import Collection
from vltk.sources.catalogue.videos import clip_row
from vltk.sources.source import Cue, Row

GITHUB = "https://raw.githubusercontent.com/jayleicn"
SPLITS = ("train", "val", "test_public")
SUBTITLES = loose(f"{GITHUB}/TVRetrieval/master/data/tvqa_preprocessed_subtitles.jsonl", "tv", 60e6)
TVR_VIDEOS = loose(f"{GITHUB}/TVRetrieval/master/data/tvr_video2dur_idx.json", "tv", 1e6)
SHOWS = Collection(
    media="video",
    frame_rate=3,
    how_to_obtain="ask for TVQA's frames by the form at https://github.com/jayleicn/TVQA",
)


def _subtitles(files: Holdings) -> dict[str, list[Cue]]:
    if not files.has(SUBTITLES):
        files.notes.append(f"There are no subtitles, because {SUBTITLES.name} is not among the files.")
        return {}
    return {
        record["vid_name"]: [
            (cue["start"], cue["end"], " ".join(cue["text"].split())) for cue in record["sub"]
        ]
        for record in files.json_lines(SUBTITLES)
    }


def _row(files: Holdings, pick: Pick, video: str, *examples: tuple[str, dict[str, Any]]) -> Row:
    subtitles = () if video in pick.chosen else files.once(_subtitles).get(video, ())
    return Row(video, video, origins=[f"tv:{video}"], examples=examples, subtitles=subtitles)


def _tvqa_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    files.once(_subtitles)
    for record in files.json_lines(pick.file):
        start, end = (None if math.isnan(time) else time for time in map(float, record["ts"].split("-")))
        example = {
            "id": record["qid"],
            "question": record["q"].strip(),
            "choices": [record[f"a{at}"].strip() for at in range(5)],
            "answer": record.get("answer_idx"),
        }
        yield _row(files, pick, record["vid_name"], ("choices", example | {"start": start, "end": end}))


def _tvr_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """The test does not say which of its videos a query is about, so the first carries them all."""
    files.once(_subtitles)
    unplaced = []
    for record in files.json_lines(pick.file):
        example = {"id": record["desc_id"], "text": record["desc"].strip(), "type": record.get("type")}
        if pick.split == "test_public" and "vid_name" not in record:
            unplaced.append(("moments", example | {"is_unplaced": True}))
        else:
            times = dict(zip(("start", "end"), map(float, record["ts"]), strict=True))
            yield _row(files, pick, record["vid_name"], ("moments", example | times))
    if unplaced and not files.has(TVR_VIDEOS):
        files.notes.append(f"The videos of {pick.split} are listed in {TVR_VIDEOS.name}, which is missing.")
        pick.may_be_empty = True
    elif unplaced:
        for video in files.value(TVR_VIDEOS, pick.split):
            yield _row(files, pick, video, *(() if pick.chosen else unplaced))


def _tvc_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    from vltk.sources.subtitles import near  # PyAV is slow to import

    subtitles = files.once(_subtitles)
    for record in files.json_lines(pick.file):
        video, (start, end) = record["vid_name"], map(float, record["ts"])
        captions = [caption["desc"].strip() for caption in record.get("descs", ())]
        cues = near(subtitles.get(video, ()), (start, end))
        yield clip_row(video, start, end, record["clip_id"], captions=captions, subtitles=cues)


def _violin_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for _, record in files.pairs(pick.file):
        if record.get("split") == {"val": "validate"}.get(pick.split, pick.split):
            clip = record["file"].strip()
            statements = [
                ("statements", {"id": f"{clip}-{at}-{label}", "sentence": sentence.strip(), "label": label})
                for at, pair in enumerate(record["statement"])
                for sentence, label in zip(pair, ("true", "false"), strict=True)
            ]
            subtitles = [("subtitles", {"text": " ".join(cue[0].split())}) for cue in record["sub"]]
            yield Row(clip, clip, examples=statements + subtitles)


def _splits(name: str, repository: str, counts: tuple[int, ...]) -> dict[str, Split]:
    return {
        split: Split(
            count, loose(f"{GITHUB}/{repository}/master/data/{name}_{split}_release.jsonl", "tv", 10e6)
        )
        for split, count in zip(SPLITS, counts, strict=True)
    }


_TVQA = published("http://tvqa.cs.unc.edu/files/tvqa_qa_release.tar.gz", "tv", 15e6)
_VIDEOS = (17_435, 2179, 1089)
TVQA = Named(
    "tvqa",
    {
        split: Split(count, File(f"tvqa_{split}.jsonl", _TVQA))
        for split, count in zip(SPLITS, _VIDEOS, strict=True)
    },
    _tvqa_rows,
    SHOWS,
)
TVR = Named("tvr", _splits("tvr", "TVRetrieval", _VIDEOS), _tvr_rows, SHOWS)
TVC = Named("tvc", _splits("tvc", "TVCaption", (86_603, 10_841, 5420)), _tvc_rows, SHOWS, has_clips=True)

_VIOLIN = File("violin_annotation.json")
VIOLIN = Named(
    "violin",
    {"train": Split(12_687, _VIOLIN), "val": Split(1600, _VIOLIN), "test": Split(1600, _VIOLIN)},
    _violin_rows,
    Collection(
        media="video",
        how_to_obtain="get violin_annotation.json from https://github.com/jimmy646/violin, put beside it "
        "your own copies of its clips, each named as its `file`",
    ),
)

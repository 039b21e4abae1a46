"""Instructional videos on YouTube: YouCook2, HowTo100M, How2, COIN and CrossTask."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vltk.sources.catalogue.holdings import File, Holdings, loose, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.videos import CLIP_BYTES, YOUTUBE, YOUTUBE_BYTES, clip_row, youtube_row
from vltk.sources.cells import as_text
from vltk.sources.source import Row
from vltk.sources.text import LONGEST_RECORD

SUBSETS = {"train": ("training",), "val": ("validation",), "test": ("testing", "validation")}
WHOLE, CLIPS = (replace(YOUTUBE, typical_bytes=size) for size in (YOUTUBE_BYTES, CLIP_BYTES))


def _records(files: Holdings, pick: Pick) -> Iterator[tuple[str, Any]]:
    for video, record in files.value(pick.file, "database").items():
        if not any(record["subset"] in names for names in SUBSETS.values()):
            raise ValueError(f"{video} is of the unknown subset {record['subset']!r}")
        if record["subset"] in SUBSETS[pick.split]:
            yield video, record


def _youcook_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for video, record in _records(files, pick):
        for step in record["annotations"]:
            said = {"captions": [step["sentence"].strip()], "extra": {"task": as_text(record["recipe_type"])}}
            start, end = step["segment"]
            yield clip_row(video, start, end, f"{video}_{step['id']}", **said)


def _steps(task: str, labels: list[str], found: Sequence[Sequence[float]], **more: Any) -> Any:
    columns = {name: [step[at] for step in found] for at, name in enumerate(("steps", "starts", "ends"))}
    return [("steps", {"task": task, "labels": labels, **columns, **more})]


def _coin_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for video, record in _records(files, pick):
        labels = {int(step["id"]): step["label"] for step in record["annotation"]}
        found = [
            (list(labels).index(int(step["id"])), *map(float, step["segment"]))
            for step in record["annotation"]
        ]
        steps = _steps(record["class"], list(labels.values()), found, id=video, label_ids=list(labels))
        yield youtube_row(video, examples=steps)


def _crosstask_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    """A task is five lines: its id, title, URL, number of steps, and steps."""
    lines = list(filter(None, files.lines(_CROSSTASK_TASKS)))
    tasks = {task: (title, steps) for task, title, _, _, steps in zip(*[iter(lines)] * 5, strict=True)}
    held_out = {video for _, video, *_ in files.csv_rows(File("videos_val.csv", _CROSSTASK))}
    annotated = {part.name.rpartition("/")[2]: part for part in files.parts(_CROSSTASK_STEPS)}
    for task, video, *_ in list(files.csv_rows(pick.file)):
        is_wanted = task in tasks and (video in held_out) == (pick.split == "val")
        if is_wanted and (part := annotated.get(f"{task}_{video}.csv")) and pick.wants(video):
            title, labels = tasks[task][0], tasks[task][1].split(",")
            found = [(int(step) - 1, float(start), float(end)) for step, start, end in files.csv_rows(part)]
            if not all(0 <= step < len(labels) for step, _, _ in found):
                raise ValueError(f"task {task} has steps 1 to {len(labels)}")
            yield youtube_row(video, examples=_steps(title, labels, found, id=f"{task}_{video}"))


def _howto_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for video, said in pick.until_full(_pairs_with_nan(files, pick.file)):
        cues = zip(said["start"], said["end"], map(as_text, said["text"]), strict=True)
        yield youtube_row(video, subtitles=[cue for cue in cues if cue[2] and cue[0] < cue[1]])


def _pairs_with_nan(files: Holdings, file: File) -> Iterator[tuple[str, Any]]:
    """Those of a JSON object of gigabytes that Python wrote, whose NaN ijson would refuse."""
    decode, opening = json.JSONDecoder().raw_decode, re.compile(r'\s*[{,]\s*("[^"]*")\s*:\s*')
    with files.open(file) as opened:
        stream, text = io.TextIOWrapper(opened, encoding="utf-8"), ""
        while len(text) < LONGEST_RECORD and (more := stream.read(1 << 20)):
            text, at = text + more, 0
            with suppress(json.JSONDecodeError):  # the rest of this record has yet to be read
                while key := opening.match(text, at):
                    value, at = decode(text, key.end())
                    yield json.loads(key[1]), value
            text = text[at:]
    if text.strip() != "}":
        raise ValueError(f"it is not JSON near {text[:40]!r}")


def _how2_file(split: str, name: str) -> File:
    return File(f"{split}/{name}")


def _how2_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    def texts(language: str) -> dict[str, str]:
        lines = filter(None, files.lines(_how2_file(pick.split, f"text.id.{language}")))
        return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}

    english = texts("en")
    portuguese = texts("pt") if files.has(_how2_file(pick.split, "text.id.pt")) else {}
    for clip, video, start, end in map(str.split, filter(None, files.lines(pick.file))):
        pair = {"id": clip, "text": english[clip], "language": "pt", "translation": portuguese.get(clip)}
        examples = [("translations", pair)] * (clip in portuguese)
        yield clip_row(video, start, end, clip, captions=[english[clip]], examples=examples)


_YOUCOOK = File(
    "youcookii_annotations_trainval.json",
    published(
        "http://youcook2.eecs.umich.edu/static/YouCookII/youcookii_annotations_trainval.tar.gz",
        "youcook2",
        1e6,
    ),
)
YOUCOOK2 = Named(
    "youcook2",
    {"train": Split(10_337, _YOUCOOK), "val": Split(3492, _YOUCOOK)},
    _youcook_rows,
    CLIPS,
    by_url=True,
    has_clips=True,
)

_COIN = loose("https://raw.githubusercontent.com/coin-dataset/annotations/master/COIN.json", "coin", 7e6)
COIN = Named(
    "coin", {"train": Split(9030, _COIN), "test": Split(2797, _COIN)}, _coin_rows, WHOLE, by_url=True
)

_CROSSTASK = published("https://www.di.ens.fr/~dzhukov/crosstask/crosstask_release.zip", "crosstask", 2e6)
_CROSSTASK_TASKS, _CROSSTASK_VIDEOS = File("tasks_primary.txt", _CROSSTASK), File("videos.csv", _CROSSTASK)
_CROSSTASK_STEPS = File("annotations/TASK_VIDEO.csv", _CROSSTASK, r"annotations/\d+_[\w-]+\.csv")
CROSSTASK = Named(
    "crosstask",
    {"train": Split(2390, _CROSSTASK_VIDEOS), "val": Split(360, _CROSSTASK_VIDEOS)},
    _crosstask_rows,
    WHOLE,
    by_url=True,
)

_HOWTO = published(
    "https://www.rocq.inria.fr/cluster-willow/amiech/howto100m/HowTo100M.zip", "howto100m", 1.9e9
)
HOWTO100M = Named(
    "howto100m", {"train": Split(1_220_000, File("caption.json", _HOWTO))}, _howto_rows, WHOLE, by_url=True
)

HOW2 = Named(
    "how2",
    {
        split: Split(clips, _how2_file(split, "segments"))
        for split, clips in {"train": 184_949, "val": 2022, "dev5": 2305}.items()
    },
    _how2_rows,
    CLIPS,
    by_url=True,
    has_clips=True,
    how_to_obtain="ask for its 300 hours' text by the form at https://github.com/srvk/how2-dataset",
)

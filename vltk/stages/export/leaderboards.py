"""The file that each task's leaderboard or official scorer takes."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vltk.errors import VltkError
from vltk.metrics.dialogue import require_all_options
from vltk.metrics.examples import Paired
from vltk.reports.spreadsheets import is_formula
from vltk.sources.cells import line_place
from vltk.stages.score.predictions import TVR_LISTS, VCR_COLUMNS

GLUE_FILES = {"cola": "CoLA", "sst2": "SST-2", "stsb": "STS-B"}
MOST_WINDOWS = 100


@dataclass(frozen=True)
class Origin:
    dataset: str
    split: str
    has_ordered_ids: bool = True  # if not, a line could not be matched with its row, and needs its id


File = tuple[str, str]  # its name and its text


def _vqa(examples: Paired, origin: Origin) -> File:
    rows = [{"question_id": _number(id_), "answer": answer} for answer, id_ in examples.having("id")]
    return f"vqa_{origin.split}_results.json", json.dumps(rows)


def _gqa(examples: Paired, origin: Origin) -> File:
    rows = [{"questionId": id_, "prediction": answer} for answer, id_ in examples.having("id")]
    return f"gqa_{origin.split}_predictions.json", json.dumps(rows)


def _nlvr2(examples: Paired, origin: Origin) -> File:
    examples.require((label.title() in ("True", "False") for label in examples.predicted), "be True or False")
    return f"nlvr2_{origin.split}.csv", _cells([id_, label.title()] for label, id_ in examples.having("id"))


def _vcr(examples: Paired, origin: Origin) -> File:
    whole = (
        len(row) == len(VCR_COLUMNS) and all(any(row[at : at + 4]) for at in range(0, 20, 4))
        for row in examples.predicted
    )
    examples.require(whole, "score 4 answers, and 4 rationales under each")
    rows = ([id_, *row] for row, id_ in examples.having("id"))
    return f"vcr_{origin.split}.csv", _cells([["annot_id", *VCR_COLUMNS], *rows])


def _captions(examples: Paired, origin: Origin) -> File:
    if origin.dataset == "tvc":
        clips = (
            {"vid_name": video, "clip_id": _number(id_), "ts": span, "descs": [{"desc": caption}]}
            for caption, id_, video, span in examples.having("id", "group", "span")
        )
        return f"tvc_{origin.split}_submission.jsonl", "\n".join(map(json.dumps, clips))
    # Only these servers number their images. Another's id may consist of digits, and is still a text.
    are_numbers = origin.dataset.startswith(("coco", "nocaps"))
    rows = [
        {"image_id": _number(id_) if are_numbers else id_, "caption": text}
        for text, id_ in examples.having("id")
    ]
    year = "2014" if origin.dataset == "coco-2014" else ""
    return f"captions_{origin.split}{year}_vltk_results.json", json.dumps(rows)


def _translations(examples: Paired, origin: Origin) -> File:
    texts = {id_: " ".join(text.split()) for text, id_ in examples.having("id")}
    if not origin.has_ordered_ids:
        rows = [{"id": id_, "translation": text} for id_, text in texts.items()]
        return f"{origin.split}.json", json.dumps(rows, ensure_ascii=False)
    lines = map(texts.__getitem__, sorted(texts, key=line_place))
    return f"{origin.split}.{examples.only('language') or 'txt'}", "\n".join(lines)


def _dialogues(examples: Paired, origin: Origin) -> File:
    def ranks(scores: list[float]) -> list[int]:
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        return [1 + rank for rank in sorted(range(len(scores)), key=order.__getitem__)]

    require_all_options(examples)
    rows = [
        {"image_id": _number(id_), "round_id": number, "ranks": ranks(scores)}
        for rounds, id_ in examples.having("id")
        for number, scores in enumerate(rounds, 1)
        if scores
    ]
    return f"visdial_{origin.split}_ranks.json", json.dumps(rows)


def _glue(examples: Paired, origin: Origin) -> File:
    subset = examples.only("subset") or origin.split
    name = GLUE_FILES.get(subset, subset.upper())
    if subset == "mnli":
        name += "-mm" if "mismatched" in origin.split else "-m"
    labels = {id_: label for label, id_ in examples.having("id")}
    lines = map(labels.__getitem__, sorted(labels, key=line_place))
    rows = enumerate(lines) if origin.has_ordered_ids else labels.items()
    return f"{name}.tsv", _cells([["index", "prediction"], *rows], "\t")


def _moments(examples: Paired, origin: Origin) -> File:
    placed = [[(media[0], *window) for window in row] for row, media in examples.having("media")]
    return _tvr(examples, origin, TVR_LISTS["moments"], placed)


def _corpus_moments(examples: Paired, origin: Origin) -> File:
    placed = [[tuple(window.values()) for window in row] for row in examples.predicted]
    return _tvr(examples, origin, TVR_LISTS["corpus-moments"], placed)


def _tvr(examples: Paired, origin: Origin, name: str, placed: list[list[tuple[Any, ...]]]) -> File:
    videos = {video for media in examples["media"] for video in media} | {
        window[0] for row in placed for window in row
    }
    numbers = {video: number for number, video in enumerate(sorted(videos))}
    rows = [
        {
            "desc_id": _number(id_),
            "desc": text,
            "predictions": [[numbers[video], *rest] for video, *rest in row[:MOST_WINDOWS]],
        }
        for id_, text, row in zip(examples["id"], examples["text"], placed, strict=True)
    ]
    return f"tvr_{origin.split}_submission.json", json.dumps({"video2idx": numbers, name: rows})


def _trajectories(examples: Paired, origin: Origin) -> File:
    """Headings and elevations are not scored."""
    rows = [
        {"instr_id": id_, "trajectory": [[place, 0, 0] for place in walk]}
        for walk, id_ in examples.having("id")
    ]
    return f"r2r_{origin.split}.json", json.dumps(rows)


WRITERS: dict[str, Callable[[Paired, Origin], File]] = {
    "vqa": _vqa,
    "gqa": _gqa,
    "nlvr2": _nlvr2,
    "vcr": _vcr,
    "captioning": _captions,
    "translation": _translations,
    "dialogue": _dialogues,
    "glue": _glue,
    "moments": _moments,
    "corpus-moments": _corpus_moments,
    "navigation": _trajectories,
}


def _number(id_: str) -> int | str:
    """The official ids are numbers. One's own need not be."""
    return int(id_) if id_.isdecimal() and str(int(id_)) == id_ else id_


def _cells(rows: Iterable[Sequence[Any]], separator: str = ",") -> str:
    text, rows = io.StringIO(), list(rows)
    # A leaderboard needs each cell exactly as it is, so one cannot be made harmless.
    for cell in (cell for row in rows for cell in row if isinstance(cell, str) and is_formula(cell)):
        raise VltkError(f"{cell!r} would be a formula in a spreadsheet: rename that id or label.")
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue().removesuffix("\n")

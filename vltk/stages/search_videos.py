"""What searching videos adds: what is said in them, and spans that another model orders or sharpens."""

import re
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any, cast
from unicodedata import east_asian_width, name, normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.clips import Clips
from vltk.batches.subtitles import SUBTITLES
from vltk.batches.videos import VideoSource
from vltk.errors import VltkError
from vltk.stages.evaluate.source import source_for
from vltk.stages.in_use import ModelInUse
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.store.artifact import Artifact
from vltk.tasks import find_task
from vltk.tasks.moments import Moments
from vltk.tasks.tuned import tuned_for
from vltk.train.saved import Config

IN_VIDEO = ("start", "end", "found_in", "subtitle")
UNSPACED = ("THAI", "LAO", "KHMER", "MYANMAR")  # as wide scripts do, these run their words together

Result = dict[str, Any]


def seen_during(start: float, end: float) -> Result:
    return dict(zip(IN_VIDEO, (round(float(start), 3), round(float(end), 3), "picture", None), strict=True))


def lines_with(dataset: Artifact, texts: Sequence[str], count: int) -> list[list[Result]]:
    """For each text, the subtitles that have all its words. The score is their share of the line."""
    queries = [list(dict.fromkeys(re.findall(r"[^\W_]+", normalize("NFKD", text.lower())))) for text in texts]
    found: list[list[Result]] = [[] for _ in texts]
    for shard in (shard for shard in dataset.shards if SUBTITLES in shard.table_names()):
        table = dataset.table_in(shard, SUBTITLES, ["media", "start", "end", "text"])
        table = table.append_column("plain", pc.utf8_normalize(table["text"], "NFKD"))
        for rows, words in zip(found, queries, strict=True):
            lines = table if words else table[:0]
            for word in words:
                lines = lines.filter(pc.match_substring_regex(lines["plain"], _whole(word), ignore_case=True))
            letters = pc.count_substring_regex(lines["plain"], r"[\pL\pN]").to_numpy()
            shares = (len("".join(words)) / letters).clip(max=1)
            best = (-shares).argsort(kind="stable")[:count]
            rows += [
                {"score": float(share), "shard": shard.number, "key": line["media"][0]}
                | dict(zip(IN_VIDEO, (line["start"], line["end"], SUBTITLES, line["text"]), strict=True))
                for line, share in zip(lines.take(best).to_pylist(), shares[best], strict=True)
            ]
            rows[:] = _best_first(rows)[:count]
    return found


def _whole(word: str) -> str:
    is_unspaced = any(east_asian_width(one) == "W" or name(one, "").startswith(UNSPACED) for one in word)
    return word if is_unspaced else rf"(^|[^\pL\pN]){word}($|[^\pL\pN])"


def in_turn(said: list[Result], seen: list[Result]) -> list[Result]:
    """Their scores cannot be compared."""
    return list(filter(None, chain.from_iterable(zip_longest(said, seen))))


@torch.no_grad()
def reranked_spans(
    judge: ModelInUse, dataset: Artifact, texts: list[str], found: list[list[Result]]
) -> list[list[Result]]:
    """In the order of the judge's scores. One that retrieves moments finds its own in the same videos."""
    finders = [task for task in tuned_for(judge.system) if issubclass(find_task(task), Moments)]
    task = judge.task(min(finders, default="retrieval"))  # which puts corpus-moments first
    stored = stored_input(judge.trained, dataset) or source_for(
        judge.trained, Config.read(judge.trained.path), dataset.path, False, workers=judge.hardware.cores
    )
    assert stored
    source = cast(VideoSource, visual_source([stored], judge.system, judge.hardware.cores))
    rows, askers = list(chain.from_iterable(found)), np.repeat(np.arange(len(found)), list(map(len, found)))
    samples = pc.index_in(pa.array([row["key"] for row in rows]), source.samples.columns["key"])
    if samples.null_count:
        raise VltkError("Some of these videos gave the model of --rerank no features: choose another.")
    videos, firsts, owners = np.unique(samples.to_numpy(), return_index=True, return_inverse=True)
    if isinstance(task, Moments):
        windows = task.windows(source, videos)
        moments = task.best_spans(texts, windows, [np.unique(askers[owners == at]) for at in windows.owners])
        return [
            [
                rows[firsts[int(at)]] | seen_during(*span) | {"score": score}
                for at, *span, score in own.tolist()
            ]
            for own in moments
        ]
    clips = Clips(source, videos, owners, np.array([[row["start"], row["end"]] for row in rows]))
    places = np.arange(len(rows))
    scores = iter(judge.ranker(clips).pairs(texts, places, np.stack([askers, places], 1)).tolist())
    return [_best_first([row | {"score": next(scores)} for row in own]) for own in found]


def _best_first(rows: list[Result]) -> list[Result]:
    return sorted(rows, key=lambda row: -row["score"])

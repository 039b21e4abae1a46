"""What searching videos adds: what is said in them, and spans that another model orders or sharpens."""

from collections.abc import Sequence
from itertools import chain, groupby, zip_longest
from typing import Any, cast
from unicodedata import category, east_asian_width, name

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches import untimed
from vltk.batches.clips import Clips
from vltk.batches.frames import overlapping
from vltk.batches.subtitles import SUBTITLES
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import CPU, Visual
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
ACCENTS = r"[\x{300}-\x{36f}]"  # of Latin, Greek and Cyrillic. Other scripts' marks are part of the spelling
IN_WORD = r"\pL\pN\pM"
GOES_ON = r"\pM\x{1160}-\x{11ff}"  # still the character before: a mark, or the rest of a Hangul syllable

Result = dict[str, Any]


def seen_during(start: float, end: float) -> Result:
    return dict(zip(IN_VIDEO, (round(float(start), 3), round(float(end), 3), "picture", None), strict=True))


def in_source(row: Result) -> Result:
    """With the times of the video at its `url`, from which the stored one may have been cut."""
    return row | {end: round(row[end] + (row["cut_at"] or 0), 3) for end in ("start", "end")}


def lines_with(dataset: Artifact, texts: Sequence[str], count: int) -> list[list[Result]]:
    """For each text, the subtitles that have all its words. The score is their share of the line.

    A line that has no times is said somewhere in its video, so its span is the whole of that.
    """
    queries = list(map(_words, _plain(pa.array(texts, pa.string())).to_pylist()))
    found: list[list[Result]] = [[] for _ in texts]
    for shard in (shard for shard in dataset.shards if SUBTITLES in shard.table_names()):
        table = dataset.table_in(shard, SUBTITLES, ["media", "start", "end", "text"])
        table = untimed.throughout(table, dataset, shard).append_column("plain", _plain(table["text"]))
        for rows, words in zip(found, queries, strict=True):
            lines = table if words else table[:0]
            for word in words:
                lines = lines.filter(pc.match_substring_regex(lines["plain"], _whole(word)))
            letters = pc.count_substring_regex(lines["plain"], f"[{IN_WORD}]").to_numpy()
            shares = (len("".join(words)) / letters).clip(max=1)
            best = (-shares).argsort(kind="stable")[:count]
            rows += [
                {"score": float(share), "shard": shard.number, "key": line["media"][0]}
                | dict(zip(IN_VIDEO, (line["start"], line["end"], SUBTITLES, line["text"]), strict=True))
                for line, share in zip(lines.take(best).to_pylist(), shares[best], strict=True)
            ]
            rows[:] = _best_first(rows)[:count]
    return found


def _plain(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Without case or accents. By way of capitals, so that a final sigma is a sigma."""
    bare = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKD"), ACCENTS, "")
    return pc.replace_substring(pc.utf8_lower(pc.utf8_upper(bare)), "ß", "ss")


def _words(text: str) -> list[str]:
    runs = groupby(text, lambda one: category(one)[0] in "LNM")
    return list(dict.fromkeys("".join(run) for is_word, run in runs if is_word))


def _whole(word: str) -> str:
    is_unspaced = any(east_asian_width(one) == "W" or name(one, "").startswith(UNSPACED) for one in word)
    return f"{word}($|[^{GOES_ON}])" if is_unspaced else f"(^|[^{IN_WORD}]){word}($|[^{IN_WORD}])"


def in_turn(said: list[Result], seen: list[Result]) -> list[Result]:
    """Their scores cannot be compared."""
    return list(filter(None, chain.from_iterable(zip_longest(said, seen))))


class ThinnedClips(Clips):
    """Another model's spans. Of one that is too long for this source, it gives evenly spaced frames."""

    def load(self, numbers: np.ndarray, device: torch.device = CPU, lots: np.ndarray | None = None) -> Visual:
        videos, windows = self.videos[self.owners[numbers]], []
        for frames, span in zip(map(self.source.frame_spans, videos), self.spans[numbers, None], strict=True):
            [first], [count] = overlapping(frames, span)
            thinned = self.source.framing.window(frames[first : first + count], None, None, is_clip=False)
            windows.append(span if thinned is None else thinned)
        return self.source.read(videos, windows, device)


@torch.no_grad()
def reranked_spans(
    judge: ModelInUse, dataset: Artifact, texts: list[str], found: list[list[Result]], top: int
) -> list[list[Result]]:
    """In the order of the judge's scores. A finder of moments gives its own `top`, in the same videos."""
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
        asking = [np.unique(askers[owners == at]) for at in windows.owners]
        moments = task.best_spans(texts, windows, asking, count=top)
        return [
            [
                rows[firsts[int(at)]] | seen_during(*span) | {"score": score}
                for at, *span, score in own.tolist()
            ]
            for own in moments
        ]
    clips = ThinnedClips(source, videos, owners, np.array([[row["start"], row["end"]] for row in rows]))
    places = np.arange(len(rows))
    scores = iter(judge.ranker(clips).pairs(texts, places, np.stack([askers, places], 1)).tolist())
    return [_best_first([row | {"score": next(scores)} for row in own]) for own in found]


def _best_first(rows: list[Result]) -> list[Result]:
    return sorted(rows, key=lambda row: -row["score"])

"""Moment retrieval in a corpus: which video a text is about, and when."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from vltk.batches.clips import Clips
from vltk.batches.examples import Examples
from vltk.metrics.retrieval import SCORES_AT_ONCE, best_columns, blocks
from vltk.tasks.moments import Moments, MomentSettings
from vltk.tasks.ranker import Ranker, in_shares
from vltk.tasks.task import Row, TaskLoader


@dataclass(frozen=True)
class CorpusSettings(MomentSettings):
    negatives: int = 1
    shortlist: int = 100  # windows that a text meets, if the system has vectors to choose them by; 0 is all

    when_scoring: ClassVar[tuple[str, ...]] = (*MomentSettings.when_scoring, "shortlist")


class CorpusMoments(Moments):
    images = None  # a test does not say which video a text is about
    defaults = CorpusSettings()
    validated = 256
    listed, from_each_window = 100, 20
    trains_vectors = True
    others: Mapping[str, int] = {}  # the samples of videos to search besides the examples' own, by key
    _protocol: Mapping[str, Any] = {}

    def corpus(self, examples: Examples) -> dict[str, int]:
        rows = examples.table.select(["media", "samples"]).to_pylist()
        own = (pair for row in rows for pair in zip(row["media"], row["samples"], strict=True))
        return {**self.others, **dict(own)}

    def work(self, examples: Examples) -> int:
        videos = len(self.corpus(examples))
        return len(examples) * (min(self.settings.shortlist, videos) if self._shortlists else videos)

    def each_prediction(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> Iterator[Row]:
        corpus, texts = self.corpus(loader.examples), loader.examples.table["text"].to_pylist()
        keys, windows = list(corpus), self.windows(self.videos_of(loader), np.array(list(corpus.values())))
        askers = self._askers(texts, windows)
        pairs = sum(map(len, askers))
        self._protocol = {"videos": len(keys), "windows_searched": pairs // len(texts)}
        for own in self.best_spans(texts, windows, askers, in_shares(on_progress, len(texts), pairs)):
            yield {
                "prediction": [
                    {"video": keys[int(video)], "start": start, "end": end, "score": score}
                    for video, start, end, score in own.tolist()
                ]
            }

    @property
    def protocol(self) -> dict[str, Any]:
        return dict(self._protocol)

    @property
    def _shortlists(self) -> bool:
        return self.system.has_vectors and self.settings.shortlist > 0

    def _askers(self, texts: list[str], windows: Clips) -> list[np.ndarray]:
        if not self._shortlists or len(windows) <= (size := self.settings.shortlist):
            return [np.arange(len(texts))] * len(windows)
        ranker = Ranker(self.system, windows, self.tokens)
        queries, items = ranker.text_vectors(texts), ranker.image_vectors(np.arange(len(windows)))
        parts = blocks(len(texts), max(SCORES_AT_ONCE // len(windows), 1))
        chosen = np.concatenate(
            [best_columns((queries[part] @ items.T).cpu().numpy(), size) for part in parts]
        )
        counts = np.bincount(chosen.ravel(), minlength=len(windows))
        return np.split(chosen.argsort(None, kind="stable") // size, counts.cumsum()[:-1])


TASK = CorpusMoments

"""What the tasks share that say something of each frame. They read a long video window by window."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import numpy as np
from torch import nn

from vltk.batches.clips import Clips
from vltk.batches.frames import SPAN, frame_spans
from vltk.batches.streams import Layout, Stream
from vltk.batches.videos import VideoSource
from vltk.errors import UsageError
from vltk.metrics.retrieval import blocks
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.systems.system import System
from vltk.systems.video.base import VideoFusion
from vltk.tasks.ranker import finite
from vltk.tasks.task import Row, Task, TaskLoader

WINDOWS_AT_ONCE, PAIRS_AT_ONCE = 32, 256
OVERLAP = 0.5  # of windows, so that whatever lasts half of one is whole in some window


class Timed(Task):
    """A head on the state that each frame has once it has met a text."""

    outputs: ClassVar[int | None] = 1  # for each frame; None is one for each label

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        if not zero_shot:
            width = system.region_width
            self.head = nn.Sequential(
                Transform(self.shape(width)), Linear(width, self.outputs or len(labels))
            )

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None if isinstance(system, VideoFusion) else "it is not a video system"

    def predict_in(self, source: VideoSource, rows: list[Row]) -> list[Row]:
        """As `predict`, but of the whole videos."""
        raise NotImplementedError

    def each_prediction(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> Iterator[Row]:
        for block in blocks(len(loader.examples), self.examples_at_once):
            rows = loader.examples.table[block].to_pylist()
            yield from self.predict_in(self.videos_of(loader), rows)
            on_progress(len(rows))

    def videos_of(self, loader: TaskLoader) -> VideoSource:
        if not isinstance(loader.source, VideoSource):
            raise UsageError(
                f"{self.name} reads a video frame by frame, which this model does not: use another."
            )
        return loader.source

    def on_frames(self, texts: Stream, videos: Stream, frames: Layout, owners: np.ndarray) -> Stream:
        """The outputs, with the mark `span`, for each encoded text with encoded video number `owners[n]`."""
        videos, frames = videos.select(owners), frames.select(owners)[0]
        rows = cast(VideoFusion, self.system).frame_rows(videos, frames)
        states = self.system.fuse(texts, videos, region_rows=rows).regions
        return Stream(self.head(states).float(), frames)

    def windows(self, source: VideoSource, videos: np.ndarray) -> Clips:
        return Clips.along(source, videos, overlap=OVERLAP)

    def own_windows(self, source: VideoSource, samples: Sequence[int]) -> tuple[Clips, list[np.ndarray]]:
        """Those of the videos that some texts are about, and the texts that each must meet."""
        videos, numbers = np.unique(samples, return_inverse=True)
        windows = self.windows(source, videos)
        return windows, [np.flatnonzero(numbers == owner) for owner in windows.owners]

    def scan(
        self, texts: Sequence[str], windows: Clips, askers: Sequence[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Stream]]:
        """Each window with its `askers` among the texts. It gives some pairs' texts, windows and outputs."""
        tokens = self.tokens(texts)
        wanted = np.flatnonzero(list(map(len, askers)))
        for numbers in (wanted[block] for block in blocks(len(wanted), WINDOWS_AT_ONCE)):
            visual = windows.load(numbers, self.device)
            videos, (frames, _) = self.system.encode_images(visual), frame_spans(visual)
            asking = np.concatenate([askers[number] for number in numbers])
            owners = Layout([len(askers[number]) for number in numbers]).owners
            order = asking.argsort(kind="stable")
            for part in (order[block] for block in blocks(len(order), PAIRS_AT_ONCE)):
                distinct, places = np.unique(asking[part], return_inverse=True)
                encoded = self.system.encode_text(tokens.select(distinct)).select(places)
                outputs = self.on_frames(encoded, videos, frames, owners[part])
                yield asking[part], numbers[owners[part]], outputs.with_values(finite(outputs.values))

    def throughout(
        self, source: VideoSource, texts: Sequence[str], samples: Sequence[int]
    ) -> list[np.ndarray]:
        """For each text, [frames of its video, outputs]: the mean over the windows that hold each frame."""
        starts = {sample: source.frame_spans(sample)[:, 0] for sample in set(samples)}
        sums = [np.zeros((len(starts[sample]), self.outputs or len(self.labels))) for sample in samples]
        counts = [np.zeros((len(one), 1)) for one in sums]
        for numbers, _, outputs in self.scan(texts, *self.own_windows(source, samples)):
            values, spans = outputs.unpack(), outputs.layout.split(outputs.layout.marks[SPAN])
            for text, own, seconds in zip(numbers, values, spans, strict=True):
                places = starts[samples[text]].searchsorted(seconds.mean(1)) - 1
                sums[text][places] += own
                counts[text][places] += 1
        return [total / count for total, count in zip(sums, counts, strict=True)]

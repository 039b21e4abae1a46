"""Running a model along a video, with only a batch of its frames in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch

from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, BadSample, Extent, Extractor, Sample
from vltk.features.spans import open_video, row_count, row_spans, timed_rows
from vltk.media.containers import BadVideo
from vltk.media.decord_frames import decord_frames
from vltk.media.isolation import IsolatedVideo
from vltk.media.videos import Video

if TYPE_CHECKING:
    from vltk.features.frame import FramePlan, WindowPlan
    from vltk.features.video_models import VideoNetwork

USUAL_FRAME = (480, 640)
BATCHES_AT_ONCE = 6  # short videos go together until they fill this many, since a last batch is part blank


def distinct_frames(
    video: IsolatedVideo, times: np.ndarray, decoder: str
) -> tuple[Iterator[np.ndarray], np.ndarray]:
    """The frames on screen at `times`, each once, and for each time its frame's place among them."""
    _, firsts, places = np.unique(video.timeline.frames_at(times), return_index=True, return_inverse=True)
    frames = video.each(decord_frames if decoder == "decord" else Video.frames, times[firsts])
    return (frame.pixels for frame in frames), places


class FrameExtractor(Extractor):
    """Each span's rows are those of the frame at its middle."""

    def __init__(self, plan: "FramePlan", images: ImageExtractor) -> None:
        self.plan, self.images = plan, images
        self.batch_size = images.batch_size(images.input_size(USUAL_FRAME))

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        batch, frames = [], 0
        for sample in samples:
            batch.append(sample)
            frames += row_count(Extent.of(sample.row).duration, 1 / self.plan.fps)
            if frames >= BATCHES_AT_ONCE * self.batch_size:
                yield batch
                batch, frames = [], 0
        if batch:
            yield batch

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        outcomes: list[tuple[np.ndarray, np.ndarray] | BadSample] = []

        def all_frames() -> Iterator[tuple[int, np.ndarray]]:
            for number, sample in enumerate(samples):
                try:
                    with open_video(sample) as video:
                        spans = row_spans(video.duration, 1 / self.plan.fps)
                        frames, places = distinct_frames(video, spans.mean(1), self.plan.decoder)
                        yield from ((number, frame) for frame in frames)
                    outcomes.append((spans, places))
                except BadVideo as error:
                    outcomes.append(BadSample(str(error)))

        waiting, computed = all_frames(), defaultdict(list)
        while batch := list(islice(waiting, self.batch_size)):
            numbers, frames = zip(*batch, strict=True)
            for number, arrays in zip(numbers, self.images(frames), strict=True):
                # Copied, since a view would keep torch's scattered blocks from being used again.
                computed[number].append({name: array.copy() for name, array in arrays.items()})
        return [
            outcome if isinstance(outcome, BadSample) else along_time(computed[number], *outcome)
            for number, outcome in enumerate(outcomes)
        ]


def along_time(frames: list[Arrays], spans: np.ndarray, places: np.ndarray) -> Arrays:
    arrays = {name: np.concatenate([frames[place][name] for place in places]) for name in frames[0]}
    counts = [len(frames[place]["features"]) for place in places]
    return arrays | {"times": spans.repeat(counts, 0).astype(np.float32)}


class WindowExtractor(Extractor):
    """Windows follow one another without overlap. The last is filled up with the video's last frame."""

    def __init__(self, plan: "WindowPlan", network: "VideoNetwork") -> None:
        self.plan, self.network = plan, network

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        return list(map(self.one, samples))

    def one(self, sample: Sample) -> Arrays | BadSample:
        window, fps = self.plan.window, self.plan.fps
        try:
            with open_video(sample) as video:
                spans = row_spans(video.duration, window / fps)
                times = (np.arange(len(spans) * window) + 0.5) / fps
                frames, places = distinct_frames(video, times, self.plan.decoder)
                prepared = (
                    each
                    for frame, count in zip(frames, np.bincount(places).tolist(), strict=True)
                    for each in [self.network.prepare(frame)] * count
                )
                features = np.empty((len(spans), self.plan.width), np.float32)
                for row in features:
                    row[:] = self.network(torch.stack(list(islice(prepared, window))))
        except BadVideo as error:
            return BadSample(str(error))
        return timed_rows(features, spans)

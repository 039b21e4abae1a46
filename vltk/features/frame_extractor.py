"""Running a model along videos, with only a few batches of their frames in memory."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch

from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, BadSample, Extractor, Finish, Result, Sample
from vltk.features.spans import open_video, row_spans, timed_rows
from vltk.features.threads import consume_in_batches, core_pool
from vltk.media.containers import BadVideo
from vltk.media.decord_frames import decord_frames
from vltk.media.isolation import IsolatedVideo
from vltk.media.videos import Video

if TYPE_CHECKING:
    from vltk.features.frame import FramePlan, WindowPlan
    from vltk.features.video_models import VideoNetwork

USUAL_FRAME = (480, 640)


def distinct_frames(
    video: IsolatedVideo, times: np.ndarray, decoder: str
) -> tuple[Iterator[np.ndarray], np.ndarray]:
    """The frames on screen at `times`, each once, and for each time its frame's place among them."""
    _, firsts, places = np.unique(video.timeline.frames_at(times), return_index=True, return_inverse=True)
    frames = video.each(decord_frames if decoder == "decord" else Video.frames, times[firsts])
    return (frame.pixels for frame in frames), places


@dataclass
class Clip:
    """A video on its way through the model."""

    sample: Sample
    frames: dict[int, Arrays] = field(default_factory=dict)  # by place, as they are computed
    # Once it has been read to its end: the rows' spans, and the place of each one's frame.
    outcome: tuple[np.ndarray, np.ndarray] | BadSample | None = None

    def is_whole(self) -> bool:
        if isinstance(self.outcome, tuple):
            return len(self.frames) > self.outcome[1][-1]
        return self.outcome is not None

    def take_arrays(self) -> Arrays | BadSample:
        assert self.outcome
        computed, self.frames = self.frames, {}
        if isinstance(self.outcome, BadSample):
            return self.outcome
        spans, places = self.outcome
        frames = [computed[place] for place in places.tolist()]
        arrays = {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
        counts = [len(frame["features"]) for frame in frames]
        return arrays | {"times": spans.repeat(counts, 0).astype(np.float32)}


Decoded = tuple[Clip, int, np.ndarray]  # a frame's video, its place there, and its pixels


class FrameExtractor(Extractor):
    """Each span's rows are those of the frame at its middle.

    Any core decodes or computes the next batch, whichever videos it is of, so one long video uses several.
    """

    def __init__(self, plan: "FramePlan", images: ImageExtractor) -> None:
        self.plan, self.images = plan, images
        self.batch_size = images.batch_size(images.input_size(USUAL_FRAME))

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        return list(self.run(samples, 1, lambda _, found: found))

    def run(self, samples: Sequence[Sample], cores: int, finish: Finish[Result]) -> Iterator[Result]:
        clips = deque(map(Clip, samples))
        unread = iter(list(clips))
        finishing: deque[Future[Result]] = deque()
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(self._decode(unread))) for _ in range(cores)]
            pool = stack.enter_context(core_pool(cores))
            for _ in consume_in_batches(self._compute, readers, self.batch_size, pool):
                while clips and clips[0].is_whole():
                    clip = clips.popleft()
                    finishing.append(pool.submit(lambda one: finish(one.sample, one.take_arrays()), clip))
                while finishing and finishing[0].done():
                    yield finishing.popleft().result()
            yield from (future.result() for future in finishing)

    def _decode(self, clips: Iterator[Clip]) -> Generator[Decoded, None, None]:
        for clip in clips:
            try:
                with open_video(clip.sample) as video:
                    spans = row_spans(video.duration, 1 / self.plan.fps)
                    frames, places = distinct_frames(video, spans.mean(1), self.plan.decoder)
                    yield from ((clip, place, pixels) for place, pixels in enumerate(frames))
                clip.outcome = spans, places
            except BadVideo as error:
                clip.outcome = BadSample(str(error))

    def _compute(self, batch: list[Decoded]) -> None:
        clips, places, pixels = zip(*batch, strict=True)
        for clip, place, arrays in zip(clips, places, self.images(pixels), strict=True):
            # Copied, since a view would keep torch's scattered blocks from being used again.
            clip.frames[place] = {name: array.copy() for name, array in arrays.items()}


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

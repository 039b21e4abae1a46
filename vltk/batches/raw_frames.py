"""The pixels of videos, decoded as they are needed. An image is a video of one frame."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from vltk.batches.frames import SPAN, STILL, overlapping
from vltk.batches.streams import Layout, Stream
from vltk.batches.videos import Framing, VideoSource, Window
from vltk.batches.visuals import CPU, Visual, cut_into_patches
from vltk.errors import VltkError
from vltk.media.containers import FileRange
from vltk.media.failures import BadMedia
from vltk.media.images import decode_image
from vltk.media.isolation import IsolatedVideo
from vltk.media.timeline import Timeline
from vltk.media.videos import Video
from vltk.store.artifact import Artifact
from vltk.store.samples import MEDIA, Samples

USUAL_FRAMES = 8  # of a video, for a system that sets no limit
LONGEST_SECONDS = 8  # that one frame stands for: a longer video has more frames, and is seen in windows
KEPT_BYTES = 256 << 20  # of the first frames to be decoded, so that a small dataset is decoded only once
TIMELINE_BYTES = 128 << 20  # for 50 hours of video, which need not be read through again at each visit


class RawFrames(VideoSource):
    """The streams of `Patches`, frame after frame. Each frame is that on screen in the middle of its span."""

    def __init__(
        self,
        datasets: Sequence[Artifact],
        framing: Framing,
        fit: Callable[[np.ndarray], np.ndarray],
        image_size: int,
        patch_size: int,
        workers: int,
    ) -> None:
        super().__init__(datasets, framing)
        self.samples = Samples(datasets, [MEDIA], ["duration"])
        self._seconds = self.samples.columns["duration"].cast(pa.float64()).fill_null(0).to_numpy()
        least = framing.max_frames if np.isfinite(framing.max_frames) else USUAL_FRAMES
        counts = np.ceil(self._seconds / LONGEST_SECONDS).clip(least)
        self.frame_counts = np.where(self._seconds > 0, counts, 1).astype(np.int64)
        self._fit, self._image_size, self._side = fit, image_size, patch_size
        self._pool = ThreadPoolExecutor(workers)  # each thread waits on a decoder process
        self._kept: dict[tuple[int, int], np.ndarray] = {}  # by sample and frame
        self._timelines: dict[int, Timeline] = {}
        self._room, self._timeline_room = KEPT_BYTES, TIMELINE_BYTES

    def frame_spans(self, number: int) -> np.ndarray:
        bounds = np.linspace(0, self._seconds[number] or STILL[1], self.frame_counts[number] + 1)
        return np.stack([bounds[:-1], bounds[1:]], 1).astype(np.float32)

    def frames(self, numbers: np.ndarray, windows: Sequence[Window]) -> Visual:
        chosen = list(map(self._places, numbers, windows))
        asked = [
            (int(number), tuple(places.tolist())) for number, places in zip(numbers, chosen, strict=True)
        ]
        # Several captions of a batch may share a video. The largest go first, so that the cores end together.
        distinct = sorted(set(asked), key=lambda one: -self.samples.place_of(one[0])[2])
        found = dict(zip(distinct, self._pool.map(self._pixels, *zip(*distinct, strict=True)), strict=True))
        visual = cut_into_patches([frame for one in asked for frame in found[one]], self._side, CPU)
        frames, patches = Layout(list(map(len, chosen))), visual["patches"].layout
        spans = np.concatenate([self.frame_spans(number)[[*places]] for number, places in asked])
        layout = Layout(np.bincount(frames.owners[patches.owners]), marks={SPAN: spans[patches.owners]})
        return {name: Stream(stream.values, layout) for name, stream in visual.items()}

    def _places(self, number: int, window: Window) -> np.ndarray:
        if window is None:
            return np.arange(self.frame_counts[number])
        firsts, counts = overlapping(self.frame_spans(number), window)
        return np.concatenate(list(map(np.arange, firsts, firsts + counts)))

    def _pixels(self, number: int, places: tuple[int, ...]) -> list[np.ndarray]:
        if all((number, place) in self._kept for place in places):
            return [self._kept[number, place] for place in places]
        try:
            frames = list(map(self._fit, self._decoded(number, places)))
        except BadMedia as error:  # what `fetch` read of it was sound
            key, tar = self.samples.columns["key"][number].as_py(), self.samples.place_of(number)[0]
            raise VltkError(
                f"The {'video' if self._seconds[number] else 'image'} {key} in {tar} is damaged ({error}): "
                "`vltk verify` the dataset and, if it is as it was fetched, `vltk filter` that row out."
            ) from error
        if self._room > 0:
            self._room -= sum(frame.nbytes for frame in frames)
            self._kept |= {(number, place): frame for place, frame in zip(places, frames, strict=True)}
        return frames

    def _decoded(self, number: int, places: tuple[int, ...]) -> list[np.ndarray]:
        if not self._seconds[number]:
            return [decode_image(self.samples.read(np.array([number]))[0][MEDIA], self._image_size)]
        times = self.frame_spans(number)[[*places]].mean(1)
        with IsolatedVideo(FileRange(*self.samples.place_of(number)), self._timelines.get(number)) as video:
            if number not in self._timelines and self._timeline_room > 0:
                self._timelines[number] = video.timeline
                self._timeline_room -= video.timeline.nbytes
            return [frame.pixels for frame in video.each(Video.frames, times, self._image_size)]

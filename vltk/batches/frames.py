"""The rows of visual streams, as frames in time. An image is a video of one frame."""

import numpy as np
from torch import Tensor

from vltk.batches.streams import Layout, Stream, on_device_of, take
from vltk.batches.visuals import Visual

SPAN = "span"  # the mark that gives a row's start and end, in seconds
STILL = (0.0, 1.0)  # the span of an image
AXIS_SECONDS = 2.0**18  # more than any video lasts, so that a batch's videos lie end to end on one axis
TOUCH_SECONDS = 1e-3  # spans that share less do not overlap


def spans_of(layout: Layout) -> np.ndarray:
    """[rows, 2]."""
    return (
        layout.marks[SPAN]
        if SPAN in layout.marks
        else np.tile(np.array(STILL, np.float32), (layout.offsets[-1], 1))
    )


def frames_in(layout: Layout) -> tuple[Layout, np.ndarray]:
    """The layout of the frames, and each one's first row. Rows that start together are one frame."""
    spans = spans_of(layout)
    firsts = np.flatnonzero((layout.positions == 0) | (np.diff(spans[:, 0], prepend=0) != 0))
    marks = {name: one[firsts] for name, one in layout.marks.items()} | {SPAN: spans[firsts]}
    return Layout(np.bincount(layout.owners[firsts], minlength=len(layout)), marks=marks), firsts


def frame_spans(visual: Visual) -> tuple[Layout, np.ndarray]:
    """The layout of the frames, and their [frames, 2] seconds."""
    frames = frames_in(visual["features" if "features" in visual else "patches"].layout)[0]
    return frames, frames.marks[SPAN]


def overlapping(rows: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `spans`, the first of the `rows` that share time with it, and how many do.

    Both are [count, 2] seconds, and the rows are in order.
    """
    firsts = rows[:, 1].searchsorted(spans[:, 0].astype(float) + TOUCH_SECONDS, "right")
    ends = rows[:, 0].searchsorted(spans[:, 1].astype(float) - TOUCH_SECONDS)
    return firsts, (ends - firsts).clip(0)


def on_one_axis(layout: Layout) -> np.ndarray:
    return spans_of(layout).clip(0, AXIS_SECONDS - 1) + AXIS_SECONDS * layout.owners[:, None]


def rows_during(stream: Layout, frames: Layout) -> tuple[Layout, np.ndarray]:
    """A sequence for each frame, and in it the stream's rows that share time with that frame."""
    firsts, counts = overlapping(on_one_axis(stream), on_one_axis(frames))
    layout = Layout(counts)
    return layout, firsts[layout.owners] + layout.positions


def pooled(stream: Stream, frames: Layout) -> Tensor:
    """[frames, width]: the mean of the rows during each frame, or zeros if there are none."""
    during, rows = rows_during(stream.layout, frames)
    if (during.lengths == 1).all():
        return take(stream.values, rows)
    values = take(stream.values, rows).float()
    sums = values.new_zeros(len(during), values.shape[1])
    sums = sums.index_add(0, on_device_of(sums, during.owners), values)
    return sums / on_device_of(sums, during.lengths.clip(1))[:, None]

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vltk.batches.frames import frames_in, pooled
from vltk.batches.streams import Layout, Stream
from vltk.batches.videos import Framing


def seconds(count, length=1.0):
    return np.float32(length * (np.arange(count)[:, None] + [0, 1]))


@given(st.integers(1, 90), st.integers(1, 20), st.floats(0, 1, exclude_max=True), st.data())
def test_a_window_is_bounded_and_holds_its_span_or_lies_within_it(count, most, lot, data):
    first = data.draw(st.integers(0, count - 1))
    last, is_clip = data.draw(st.integers(first + 1, count)), data.draw(st.booleans())
    window = Framing(most, clip_seconds=5).window(seconds(count), np.float32([first, last]), lot, is_clip)
    start, end = (0, count) if window is None else window[0]
    assert end - start == min(count, most, max(last - first, 5) if is_clip else most)
    assert (start <= first and last <= end) or (first <= start and end <= last)


def test_windows_are_drawn_from_all_of_a_video_and_scoring_spans_it():
    framing, frames = Framing(4), seconds(12)
    assert {framing.window(frames, None, lot, False)[0, 0] for lot in np.linspace(0, 0.999, 50)} == {
        *range(9)
    }
    assert framing.window(frames, None, None, False)[:, 0].tolist() == [1, 4, 7, 10]


def test_rows_are_averaged_into_the_frames_of_their_own_video_that_they_overlap():
    cells = Layout([4, 2], marks={"span": np.concatenate([seconds(2).repeat(2, 0), seconds(2)])})
    frames = frames_in(cells)[0]
    assert pooled(Stream(torch.arange(6.0)[:, None], cells), frames)[:, 0].tolist() == [0.5, 2.5, 4, 5]
    sound = Layout([3, 1], marks={"span": np.concatenate([seconds(3, 0.5), seconds(1)])})
    assert pooled(Stream(torch.tensor([[1.0], [3], [5], [7]]), sound), frames)[:, 0].tolist() == [2, 5, 7, 0]

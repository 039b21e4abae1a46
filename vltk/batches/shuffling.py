"""Videos with their frames in a random order, which is the baseline for a model's use of time."""

import numpy as np

from vltk.batches.examples import HELD_OUT_SEED
from vltk.batches.frames import frame_spans, on_one_axis
from vltk.batches.streams import Stream, take
from vltk.batches.visuals import Visual


def with_frames_shuffled(visual: Visual, numbers: np.ndarray) -> Visual:
    """Every stream's rows go with their frame, and the times stay. A video's number decides its order."""
    frames = frame_spans(visual)[0]
    orders = zip(numbers.tolist(), frames.lengths, strict=True)
    places = np.concatenate([np.random.default_rng([HELD_OUT_SEED, at]).permutation(n) for at, n in orders])
    starts = on_one_axis(frames)[:, 0]

    def shuffled(stream: Stream) -> Stream:
        owners, middles = stream.layout.owners, on_one_axis(stream.layout).mean(1)
        during = (starts.searchsorted(middles, "right") - 1).clip(frames.firsts[owners])
        return stream.with_values(take(stream.values, np.lexsort((places[during], owners))))

    return {name: stream if name.endswith("times") else shuffled(stream) for name, stream in visual.items()}

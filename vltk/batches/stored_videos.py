"""Stored features of videos, and of images among them, with other features of the same datasets."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
import torch

from vltk.batches.frames import SPAN, STILL, overlapping
from vltk.batches.joined import others_of
from vltk.batches.streams import Layout, Stream
from vltk.batches.videos import Framing, VideoSource, Window
from vltk.batches.visuals import SCALE_VALUES, StoredFeatures, Visual
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples

MISSING = -1
TRIAL_SAMPLES = 4


class Track:
    """One kind of features, for the samples of all the inputs. One that has none gets a row of zeros."""

    def __init__(self, inputs: Sequence[Artifact], artifacts: Sequence[Artifact | None]) -> None:
        self._sources = [StoredFeatures([one]) if one else None for one in artifacts]
        present = [source for source in self._sources if source]
        widths = [source.widths | {"times": 2} for source in present]
        self.widths = {name: width for name, width in widths[0].items() if all(name in one for one in widths)}
        self.code_vectors = present[0].code_vectors
        numbers = []
        for main, source in zip(inputs, self._sources, strict=True):
            keys = main.stored(["key"])["key"]
            own = pc.index_in(keys, source.samples.columns["key"] if source else keys[:0])
            numbers.append(own.fill_null(MISSING).to_numpy())
        self._numbers = np.concatenate(numbers)  # each sample's, in its own source
        self._owners = np.where(self._numbers == MISSING, MISSING, Layout(list(map(len, numbers))).owners)

    def row_spans(self, number: int) -> np.ndarray:
        source = self._sources[self._owners[number]]
        if source and "times" in source.widths:
            return source.times(self._numbers[number])
        return np.array([STILL], np.float32)

    def load(self, numbers: np.ndarray, windows: Sequence[Window]) -> Visual:
        owners, pieces = self._owners[numbers].copy(), {}
        for at, window in enumerate(windows):
            if window is not None and owners[at] != MISSING:
                pieces[at] = np.stack(overlapping(self.row_spans(numbers[at]), window), 1)
                owners[at] = owners[at] if pieces[at][:, 1].any() else MISSING
        parts, order = [], owners.argsort(kind="stable")
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            if owner == MISSING or not (source := self._sources[owner]):
                parts.append(self._blank(len(places)))
            elif pieces:
                parts.append(
                    source.load_pieces(
                        self._numbers[numbers[places]], [pieces.get(at) for at in places.tolist()]
                    )
                )
            else:
                parts.append(source.load(self._numbers[numbers[places]]))
        for part in parts:
            boxes = part["boxes"]
            part.setdefault("times", boxes.with_values(torch.tensor(STILL).repeat(len(boxes.values), 1)))
        values = {name: [part[name].values for part in parts] for name in self.widths}
        flat = {name: each[0] if len(each) == 1 else torch.cat(each) for name, each in values.items()}
        lengths = np.concatenate([part["boxes"].layout.lengths for part in parts])
        layout = Layout(lengths, marks={SPAN: flat["times"].numpy()})
        return {name: Stream(one, layout).select(order.argsort()) for name, one in flat.items()}

    def _blank(self, count: int) -> Visual:
        return {
            name: Stream(
                torch.zeros(count, width, dtype=torch.int32 if name == "codes" else torch.half),
                Layout(np.ones(count)),
            )
            for name, width in self.widths.items()
            if name != "times"
        }


class StoredVideos(VideoSource):
    """Streams as from `StoredFeatures`. Those of a joined artifact follow its name: `audio.features`, say."""

    def __init__(self, inputs: Sequence[Artifact], framing: Framing) -> None:
        super().__init__(inputs, framing)
        self.samples = Samples(inputs, ["boxes.npy"], ["rows"])
        self.frame_counts = self.samples.columns["rows"].to_numpy()
        self._tracks = {"": Track(inputs, inputs)} | joined_tracks(inputs)
        self.widths = {
            prefix + name: width
            for prefix, track in self._tracks.items()
            for name, width in track.widths.items()
        }
        books = (track.code_vectors for track in self._tracks.values())
        self.code_vectors = next((book for book in books if book is not None), None)

    def frame_spans(self, number: int) -> np.ndarray:
        rows = self._tracks[""].row_spans(number)
        return rows[np.diff(rows[:, 0], prepend=-1) != 0]

    def frames(self, numbers: np.ndarray, windows: Sequence[Window]) -> Visual:
        return {
            prefix + name: stream
            for prefix, track in self._tracks.items()
            for name, stream in track.load(numbers, windows).items()
        }

    def some(self, numbers: np.ndarray) -> Visual:
        """As many of these samples as are needed to judge the features' scale."""

        def spread(count: int) -> Visual:
            return self.load(numbers[np.unique(np.linspace(0, len(numbers) - 1, count).astype(int))])

        each = sum(stream.values.numel() for stream in spread(TRIAL_SAMPLES).values()) / TRIAL_SAMPLES
        return spread(max(int(min(SCALE_VALUES / each, len(numbers))), 1))


def joined_tracks(inputs: Sequence[Artifact]) -> dict[str, Track]:
    """By what the names of their streams begin with."""
    names = sorted({name for one in inputs for name in others_of(one)})
    return {f"{name}.": Track(inputs, [others_of(one).get(name) for one in inputs]) for name in names}

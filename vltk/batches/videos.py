"""Videos as visual streams: a window of bounded length on each, with what is said meanwhile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from vltk.batches.frames import overlapping, spans_of
from vltk.batches.mixture import dataset_of
from vltk.batches.shuffling import with_frames_shuffled
from vltk.batches.subtitles import NARRATION, SUBTITLES, Subtitles
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import CPU, Visual
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples

TOLD = "told"  # the mark of the rows during which an example's own line is said
Window = np.ndarray | None  # [spans, 2] seconds, or the whole video


@dataclass(frozen=True)
class Framing:
    """What a system takes of a video."""

    max_frames: float = math.inf
    clip_seconds: float = math.inf  # the least that is shown around a line of narration
    subtitles: bool = False
    neighbours: int = 0  # lines of narration on each side of an example's own

    def window(
        self, frames: np.ndarray, around: np.ndarray | None, lot: float | None, is_clip: bool
    ) -> Window:
        """`frames` are all the video's spans. With a `lot`, the window's place is drawn."""
        count, most = len(frames), int(min(len(frames), self.max_frames))
        if around is None and lot is None:
            return None if most == count else frames[((np.arange(most) + 0.5) * count / most).astype(int)]
        earliest, latest = 0, count - most
        if around is not None:
            (first,), (covered,) = overlapping(frames, around[None])
            first, covered = min(first, count - 1), max(covered, 1)
            if is_clip:
                least = round(min(self.clip_seconds / max(frames[0, 1] - frames[0, 0], 1e-3), most))
                most = min(max(covered, least), most)
            # It holds the span or, if that is the longer, lies within it.
            earliest, latest = np.clip(sorted((first, first + covered - most)), 0, count - most)
        start = earliest + int((0.5 if lot is None else lot) * (latest - earliest + 1))
        return None if most == count else np.array([[frames[start, 0], frames[start + most - 1, 1]]])


class VideoSource:
    """A subclass sets `samples` and `frame_counts`, and has `frame_spans` and `frames`."""

    samples: Samples
    frame_counts: np.ndarray  # [samples]; they may be too high
    shuffles_frames = False

    def __init__(self, inputs: Sequence[Artifact], framing: Framing) -> None:
        self.inputs, self.framing = inputs, framing
        self._spelling: tuple[Tokenizer, int] | None = None

    def frame_spans(self, number: int) -> np.ndarray:
        """[frames, 2] seconds."""
        raise NotImplementedError

    def frames(self, numbers: np.ndarray, windows: Sequence[Window]) -> Visual:
        """On the host, with the mark `span`."""
        raise NotImplementedError

    def is_long(self, number: int) -> bool:
        """Whether a window shows only a part of it."""
        most = self.framing.max_frames
        return bool(self.frame_counts[number] > most) and len(self.frame_spans(number)) > most

    @property
    def has_videos(self) -> bool:
        """And not only images, as videos of one frame."""
        return any(dataset_of(one).media == "video" for one in self.inputs)

    @cached_property
    def subtitles(self) -> Subtitles:
        return Subtitles(self.inputs)

    def spell_with(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        """Until this is called, no speech is loaded."""
        self._spelling = tokenizer, max_tokens

    def load(
        self,
        numbers: np.ndarray,
        device: torch.device = CPU,
        lots: np.ndarray | None = None,
        around: np.ndarray | None = None,
        narrated: bool = False,
    ) -> Visual:
        """`around` are [videos, 2] seconds to show, or NaN. If `narrated`, each is of a line.

        Such a line is left out of the subtitles, where it would give itself away.
        """
        framing = self.framing
        around = np.full((len(numbers), 2), np.nan, np.float32) if around is None else around.astype("f4")
        spans = _known(around)
        windows = [
            framing.window(self.frame_spans(number), span, None if lots is None else lots[at, 0], narrated)
            if self.frame_counts[number] > framing.max_frames or (narrated and span is not None)
            else None
            for at, (number, span) in enumerate(zip(numbers, spans, strict=True))
        ]
        return self.read(numbers, windows, device, around if narrated else None)

    def read(
        self,
        numbers: np.ndarray,
        windows: Sequence[Window],
        device: torch.device,
        around: np.ndarray | None = None,
    ) -> Visual:
        """`around` are the [videos, 2] seconds of the examples' own lines, if they are narrated."""
        framing, narrated = self.framing, around is not None
        told = [None] * len(numbers) if around is None else _known(around)
        visual = self.frames(numbers, windows)
        if self.shuffles_frames:
            visual = with_frames_shuffled(visual, numbers)
        if around is not None:
            for name, stream in visual.items():
                own, rows = around[stream.layout.owners], spans_of(stream.layout)
                is_told = (rows[:, 0] < own[:, 1]) & (rows[:, 1] > own[:, 0])
                visual[name] = stream.with_marks(**{TOLD: is_told})
        if self._spelling and framing.subtitles:
            said = [self.subtitles.during(*each) for each in zip(numbers, windows, told, strict=True)]
            visual[SUBTITLES] = self.subtitles.stream(said, *self._spelling)
        if self._spelling and framing.neighbours and narrated:
            near = [
                self.subtitles.beside(*each, framing.neighbours) for each in zip(numbers, told, strict=True)
            ]
            visual[NARRATION] = self.subtitles.stream(near, *self._spelling)
        return {name: stream.to(device) for name, stream in visual.items()}


def _known(spans: np.ndarray) -> list[np.ndarray | None]:
    return [None if np.isnan(span).any() else span for span in spans]

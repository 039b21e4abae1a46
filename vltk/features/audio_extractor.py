"""Running a speech model along a video's sound, a window at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vltk.features.interface import Arrays, BadSample, Extractor, Sample
from vltk.features.pixels import turn_on
from vltk.features.pretrained import in_precision, load_transformers
from vltk.features.spans import open_video, row_spans, timed_rows
from vltk.media.containers import BadVideo
from vltk.media.sound import in_blocks, sound_pieces

if TYPE_CHECKING:
    from vltk.features.audio import AudioPlan

WINDOW_SECONDS = 30  # attention's cost grows with the square, and these models were trained on less
CONTEXT_SECONDS = 2  # a later window hears this much again, so that its first states have a past
VARIANCE_FLOOR = 1e-7  # transformers'


class AudioExtractor(Extractor):
    def __init__(self, plan: "AudioPlan", device: torch.device, dtype: torch.dtype) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        self.model = load_transformers(plan.checkpoint, "AutoModel", device, torch.float32)

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        return list(map(self.one, samples))

    def one(self, sample: Sample) -> Arrays | BadSample:
        plan = self.plan
        try:
            with open_video(sample) as video:
                windows = self.states(video.each(sound_pieces, plan.rate))
                rows = self.averaged(windows) if plan.fps else self.every_state(windows)
        except BadVideo as error:
            return BadSample(str(error))
        # A video without sound stays in the data, to be joined with its frames.
        return rows or timed_rows(np.zeros((1, plan.width), np.float32), np.array([[0, video.duration]]))

    def every_state(self, windows: Iterable[np.ndarray]) -> Arrays | None:
        # Halved at once, as they will be stored: an hour has 180,000.
        if not (halves := [torch.from_numpy(states).half().numpy() for states in windows]):
            return None
        features, seconds = np.concatenate(halves), self.plan.row_seconds
        return timed_rows(features, row_spans(len(features) * seconds, seconds))

    def averaged(self, windows: Iterable[np.ndarray]) -> Arrays | None:
        """A state belongs to the row in whose span its middle lies."""
        state_seconds, done = self.plan.stride / self.plan.rate, 0
        sums: list[np.ndarray] = []
        counts: list[int] = []
        for states in windows:
            rows = ((done + np.arange(len(states)) + 0.5) * state_seconds / self.plan.row_seconds).astype(int)
            done += len(states)
            for row, state in zip(rows.tolist(), states, strict=True):
                if row == len(sums):
                    sums.append(np.zeros_like(state))
                    counts.append(0)
                sums[row] += state
                counts[row] += 1
        if not done:
            return None
        spans = row_spans(done * state_seconds, self.plan.row_seconds)[: len(sums)]
        firsts = np.arange(len(spans))  # a sliver at the end joins the row before it
        return timed_rows(np.add.reduceat(sums, firsts) / np.add.reduceat(counts, firsts)[:, None], spans)

    def states(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Each window's new states, fp32 [states, width]. In all, as many as one pass would give."""
        rate, stride, field = self.plan.rate, self.plan.stride, self.plan.field
        past, known = np.zeros(0, np.float32), 0
        for block in in_blocks(pieces, WINDOW_SECONDS * rate):
            samples = np.concatenate([past, block])
            count = max((len(samples) - field) // stride + 1, 1)
            if count > known:
                yield self.last_states(np.pad(samples, (0, max(field - len(samples), 0))))[known:]
            known = min(count, CONTEXT_SECONDS * rate // stride)
            past = samples[(count - known) * stride :]

    @torch.inference_mode()
    def last_states(self, samples: np.ndarray) -> np.ndarray:
        if self.plan.normalises:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(VARIANCE_FLOOR))
        with turn_on(self.device), in_precision(self.device, self.dtype):
            states = self.model(torch.from_numpy(samples)[None].to(self.device)).last_hidden_state
            return states[0].float().cpu().numpy()

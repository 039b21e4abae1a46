"""Examples to batches."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples, normal_answer
from vltk.batches.order import batch_examples
from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, VisualSource

NO_ANSWER = -1
HELD_OUT_SEED = 0  # every model meets the same masks and negatives
SPARE_IMAGES = 2


@dataclass(frozen=True)
class Batch:
    """A global batch, or a part of one. A part still has all the text, from which its negatives are drawn."""

    draws: Draws
    text: Stream  # token ids, by place in the global batch
    image_ids: np.ndarray  # [global batch], equal for equal images
    answers: np.ndarray  # [global batch], an answer's number or NO_ANSWER
    places: np.ndarray  # [part], where the samples of `visual` stand in the global batch
    visual: Visual
    spare: Visual  # a few other images, to draw stand-ins for masked regions from


@dataclass
class Loader:
    examples: Examples
    source: VisualSource
    tokenizer: Tokenizer
    max_tokens: int
    answers: Sequence[str]
    device: torch.device
    _answer_numbers: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self._answer_numbers = {answer: number for number, answer in enumerate(self.answers)}

    def text(self, examples: Examples) -> Stream:
        return self.tokenizer.encode(examples.texts(), self.max_tokens).to(self.device)

    def visual(self, samples: np.ndarray) -> Visual:
        return {name: stream.to(self.device) for name, stream in self.source.load(samples).items()}

    def batch(self, numbers: np.ndarray, draws: Draws, part: slice = slice(None)) -> Batch:
        chosen = self.examples.take(numbers)
        places = np.arange(len(chosen))
        spare = self.examples.take(draws.below(len(self.examples), "spare image", np.arange(SPARE_IMAGES)))
        return Batch(
            draws,
            self.text(chosen),
            chosen["image"],
            self._draw_answers(chosen, draws.uniform("answer", places)),
            places[part],
            self.visual(chosen["sample"][part]),
            self.visual(spare["sample"]),
        )

    def training(self, batch_size: int, seed: int, start: int) -> Iterator[Batch]:
        """The batches of step `start` and onwards, without end."""

        def load(step: int) -> Batch:
            return self.batch(batch_examples(len(self.examples), batch_size, seed, step), Draws(seed, step))

        if self.device.type != "cuda":  # a CPU has no core to spare, and MPS must be used from one thread
            yield from map(load, count(start))
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(load, start)
            for step in count(start + 1):
                batch, ahead = ahead.result(), pool.submit(load, step)
                yield batch

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        """Every example once, mixed so that a batch has other images to draw negatives from."""
        order = np.random.default_rng(HELD_OUT_SEED).permutation(len(self.examples))
        for step, numbers in enumerate(np.array_split(order, -(-len(order) // batch_size))):
            yield self.batch(numbers, Draws(HELD_OUT_SEED, step))

    def _draw_answers(self, chosen: Examples, uniform: np.ndarray) -> np.ndarray:
        """One known answer to each question, in proportion to how often it was given."""
        drawn = np.full(len(chosen), NO_ANSWER)
        for place, given in enumerate(chosen.table["answers"].to_pylist()):
            numbers = [self._answer_numbers.get(normal_answer(answer)) for answer in given or ()]
            if known := [number for number in numbers if number is not None]:
                drawn[place] = known[int(uniform[place] * len(known))]
        return drawn

"""Examples to batches."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import TypeVar

import numpy as np
import torch

from vltk.batches.augment import LOTS
from vltk.batches.draws import Draws
from vltk.batches.examples import HELD_OUT_SEED, NO_SAMPLE, Examples, Modality, normal_answer
from vltk.batches.order import Order
from vltk.batches.parsing import Graph
from vltk.batches.streams import Layout, Stream
from vltk.batches.subtitles import SUBTITLES
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import Visual, VisualSource

NO_ANSWER = -1
SPARE_IMAGES = 2
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Batch:
    """A global batch, or a part of one. A part still has all the text, from which its negatives are drawn."""

    draws: Draws
    text: Stream  # token ids, by place in the global batch
    tokens: np.ndarray  # the same on the host, where reading them does not wait for a GPU
    image_ids: np.ndarray  # [global batch], equal for equal images
    answers: np.ndarray  # [global batch], an answer's number or NO_ANSWER
    places: np.ndarray  # [part], where the samples of `visual` stand in the global batch
    visual: Visual
    spare: Visual  # a few other images, to draw stand-ins for masked regions from
    modality: Modality = "pairs"  # the side that is missing is blank
    objectives: frozenset[str] | None = None  # those to compute; None is all that the system has
    graphs: Sequence[Graph] = ()  # [global batch], where training masks their nodes

    def split(self, parts: int) -> list["Batch"]:
        return [
            replace(
                self,
                places=self.places[chosen],
                visual={name: stream.select(chosen) for name, stream in self.visual.items()},
            )
            for chosen in np.array_split(np.arange(len(self.places)), parts)
        ]


def loaded_ahead(
    load: Callable[[int], Loaded], start: int, workers: int, device: torch.device
) -> Generator[Loaded, None, None]:
    """The batch of each step from `start`. Each worker is a thread with one in hand."""

    def load_there(step: int) -> Loaded:
        with torch.cuda.device_of(torch.empty(0, device=device)):  # each thread has its own
            return load(step)

    steps = count(start)
    if not workers:
        yield from map(load, steps)
    pool = ThreadPoolExecutor(workers)
    try:
        ahead = deque(pool.submit(load_there, step) for step in islice(steps, workers))
        for step in steps:
            ahead.append(pool.submit(load_there, step))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass
class Loader:
    examples: Examples
    source: VisualSource
    tokenizer: Tokenizer
    max_tokens: int
    answers: Sequence[str]
    device: torch.device
    with_spare: bool = True
    graphs_of: Callable[[Examples], Sequence[Graph]] | None = None
    switch: Callable[[Sequence[str], Draws], list[str]] | None = None  # rewrites the texts of training
    _answer_numbers: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self._answer_numbers = {answer: number for number, answer in enumerate(self.answers)}

    def text(self, examples: Examples) -> Stream:
        return self.tokenizer.encode(examples.texts(), self.max_tokens).to(self.device)

    def visual(self, samples: np.ndarray, lots: np.ndarray | None = None) -> Visual:
        return self.source.load(samples, self.device, lots)

    def batch(
        self, numbers: np.ndarray, draws: Draws, rank: int = 0, ranks: int = 1, augment: bool = False
    ) -> Batch:
        """One rank's part of the batch of these examples, which are all of one modality."""
        chosen, everywhere = self.examples.take(numbers), np.arange(len(numbers))
        places, samples, texts = np.array_split(everywhere, ranks)[rank], chosen["sample"], chosen.texts()
        modality: Modality = "texts" if samples[0] == NO_SAMPLE else "pairs" if texts[0] else "images"
        if modality == "texts":
            visual = {name: stream.select(np.zeros_like(places)) for name, stream in self._blank.items()}
        else:
            lots = draws.uniform("augment", places[:, None], np.arange(LOTS)) if augment else None
            if isinstance(self.source, VideoSource) and (spans := chosen.spans()) is not None:
                visual = self.source.load(samples[places], self.device, lots, spans[places], narrated=True)
            else:
                visual = self.visual(samples[places], lots)
        spare = draws.below(len(self._samples), "spare image", np.arange(SPARE_IMAGES))
        if augment and self.switch and modality == "pairs":
            texts = self.switch(texts, draws)
        text = self.tokenizer.encode(texts, self.max_tokens)
        return Batch(
            draws,
            text.to(self.device),
            text.values.numpy(),
            chosen["image"],
            self._draw_answers(chosen, draws.uniform("answer", everywhere)),
            places,
            visual,
            self.visual(self._samples[spare]) if self.with_spare else {},
            modality,
            graphs=self.graphs_of(chosen) if augment and self.graphs_of else (),
        )

    def training(
        self, order: Order, start: int, workers: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Batch, None, None]:
        """The batches of step `start` and onwards, without end."""

        def load(step: int) -> Batch:
            return self.batch(order.batch(step), Draws(order.seed, step), rank, ranks, augment=True)

        return loaded_ahead(load, start, workers, self.device)

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        """Every example once, mixed so that a batch has other images to draw negatives from."""
        order = np.random.default_rng(HELD_OUT_SEED).permutation(len(self.examples))
        for step, numbers in enumerate(np.array_split(order, -(-len(order) // batch_size))):
            yield self.batch(numbers, Draws(HELD_OUT_SEED, step))

    @cached_property
    def _samples(self) -> np.ndarray:
        samples = self.examples["sample"]
        return samples[samples != NO_SAMPLE]

    @cached_property
    def _blank(self) -> Visual:
        """An image of one row of zeros."""
        visual = self.visual(self._samples[:1])
        visual.pop(SUBTITLES, None)
        return {name: Stream(torch.zeros_like(one.values[:1]), Layout([1])) for name, one in visual.items()}

    def _draw_answers(self, chosen: Examples, uniform: np.ndarray) -> np.ndarray:
        """One known answer to each question, in proportion to how often it was given."""
        drawn = np.full(len(chosen), NO_ANSWER)
        for place, given in enumerate(chosen.table["answers"].to_pylist() if self.answers else ()):
            numbers = [self._answer_numbers.get(normal_answer(answer)) for answer in given or ()]
            if known := [number for number in numbers if number is not None]:
                drawn[place] = known[int(uniform[place] * len(known))]
        return drawn

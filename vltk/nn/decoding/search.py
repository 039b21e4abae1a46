"""Greedy search, beam search and sampling, over any generator."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vltk.batches.draws import Draws
from vltk.batches.streams import on_device_of
from vltk.errors import UsageError
from vltk.nn.packing import fixed_weights


class Generator(Protocol):
    """A model in the middle of writing. It begins with a row for each prompt, and one beam in each row."""

    prompts: int
    device: torch.device

    def next_logits(self, written: Tensor) -> Tensor:
        """[rows, beams, vocabulary] after [rows, beams, tokens], which grows by one token between calls."""

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these rows alone. They may repeat."""

    def follow(self, parents: Tensor) -> None:
        """Beam j of row i now continues what beam `parents[i, j]` had."""


@dataclass(frozen=True)
class Strategy:
    beams: int = 1
    length_penalty: float = 1.0  # beams are ranked by their log-probability over their length to this power
    temperature: float = 0.0  # above 0, tokens are sampled
    top_k: int | None = None  # only from so many of the likeliest
    top_p: float = 1.0  # and of those, only from the fewest that hold this share of the probability
    samples: int = 1  # for each prompt

    def __post_init__(self) -> None:
        filters = self.top_k is not None or self.top_p < 1 or self.samples > 1
        for holds, rule in (
            (self.beams >= 1 and self.samples >= 1, "beams and samples must be at least 1"),
            (0 <= self.length_penalty < math.inf, "length_penalty must be finite and not negative"),
            (0 <= self.temperature < math.inf, "temperature must be finite and not negative"),
            (self.top_k is None or self.top_k >= 1, "top_k must be at least 1"),
            (0 < self.top_p <= 1, "top_p must be above 0 and at most 1"),
            (self.beams == 1 or not self.temperature, "beams are not sampled, so temperature must be 0"),
            (self.temperature or not filters, "top_k, top_p and samples need a temperature above 0"),
        ):
            if not holds:
                raise UsageError(f"These settings do not fit: {rule}.")


@dataclass(frozen=True)
class Written:
    tokens: np.ndarray  # with the end token, if it came in time
    log_probability: float  # under the model itself, whatever the temperature


GREEDY, UNSEEDED = Strategy(), Draws(0, 0)


def search(
    generator: Generator,
    max_tokens: int,
    end_id: int | None,
    strategy: Strategy = GREEDY,
    draws: Draws = UNSEEDED,
    places: np.ndarray | None = None,
) -> list[Written]:
    """The best text for each prompt, or each prompt's samples in turn.

    A sample depends on `draws` and on its prompt's entry in `places`, not on the other prompts.
    """
    end = -1 if end_id is None else end_id
    with fixed_weights():
        if strategy.beams > 1:
            return _beam_search(generator, max_tokens, end, strategy)
        places = np.arange(generator.prompts) if places is None else places
        copies, steps = np.arange(strategy.samples)[:, None], np.arange(max_tokens)
        lots = draws.uniform("token", places[:, None, None], copies, steps).reshape(-1, max_tokens)
        return _single_search(generator, end, strategy, lots)


def _single_search(generator: Generator, end: int, strategy: Strategy, lots: np.ndarray) -> list[Written]:
    """`lots` is [texts, most tokens]."""
    if strategy.samples > 1:
        generator.keep(np.arange(generator.prompts).repeat(strategy.samples))
    running = np.arange(len(lots))
    found: dict[int, Written] = {}
    written = torch.zeros(len(lots), 1, 0, dtype=torch.long, device=generator.device)
    totals = torch.zeros(len(lots), 1, device=generator.device)
    for length in range(1, lots.shape[1] + 1):
        scores = generator.next_logits(written)[:, 0].float().log_softmax(1)
        if strategy.temperature:
            tokens = _draw(
                scores, strategy, on_device_of(scores, lots[running, length - 1 : length].astype("f"))
            )
        else:
            tokens = scores.max(1, keepdim=True).indices
        written, totals = torch.cat([written, tokens[..., None]], 2), totals + scores.gather(1, tokens)
        is_over = (tokens[:, 0] == end).cpu().numpy() | (length == lots.shape[1])
        if is_over.any():
            found |= _finished(running, is_over, written[:, 0], totals[:, 0])
            if not len(rows := np.flatnonzero(~is_over)):
                break
            running, written, totals = running[rows], written[rows], totals[rows]
            generator.keep(rows)
    return [found[number] for number in range(len(lots))]


def _draw(scores: Tensor, strategy: Strategy, lots: Tensor) -> Tensor:
    """[rows, 1]: the token at which the cumulative probability passes each row's lot."""
    tokens = None
    if strategy.top_k or strategy.top_p < 1:
        scores, tokens = scores.topk(min(strategy.top_k or scores.shape[1], scores.shape[1]))
    coldest = torch.finfo(scores.dtype).tiny  # below it, even the best token's score would not be a number
    cumulative = (
        ((scores - scores.amax(1, keepdim=True)) / max(strategy.temperature, coldest)).softmax(1).cumsum(1)
    )
    mass = cumulative[:, -1:]
    if strategy.top_p < 1:
        mass = cumulative.gather(1, torch.searchsorted(cumulative, strategy.top_p * mass))
    # The lot is kept above 0, where a token with no probability could be reached.
    chosen = torch.searchsorted(cumulative, (lots * mass).clamp(min=torch.finfo(lots.dtype).tiny))
    return chosen if tokens is None else tokens.gather(1, chosen)


def _beam_search(generator: Generator, max_tokens: int, end: int, strategy: Strategy) -> list[Written]:
    """A text ends when its end token is among a step's best `beams`, and another takes its place.

    A prompt is dropped once none of its beams can still beat its best ended text.
    """
    running = np.arange(generator.prompts)
    found: dict[int, Written] = {}
    written = torch.zeros(len(running), 1, 0, dtype=torch.long, device=generator.device)
    totals = torch.zeros(len(running), 1, device=generator.device)
    best = torch.full((len(running),), -torch.inf, device=generator.device)
    for length in range(1, max_tokens + 1):
        scores = generator.next_logits(written).float().log_softmax(2)
        # Each beam can end in one way only, so these hold enough that go on.
        scores, tokens = scores.topk(min(strategy.beams + 1, scores.shape[2]))
        totals, order = (scores + totals[..., None]).flatten(1).sort(dim=1, descending=True, stable=True)
        tokens, parents = tokens.flatten(1).gather(1, order), order // scores.shape[2]
        written = torch.cat([written.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)

        ends = (tokens == end) | (length == max_tokens)
        ended, which = totals.masked_fill(~ends, -torch.inf)[:, : strategy.beams].max(1)
        ranked = ended / length**strategy.length_penalty
        texts = written.take_along_dim(which[:, None, None], 1)[:, 0]
        found |= _finished(running, (ranked > best).cpu().numpy(), texts, ended)
        best = best.maximum(ranked)

        totals, going = totals.masked_fill(ends, -torch.inf).topk(min(strategy.beams, totals.shape[1]))
        written, parents = written.take_along_dim(going[..., None], 1), parents.gather(1, going)
        rows = np.flatnonzero((totals[:, 0] / max_tokens**strategy.length_penalty > best).cpu().numpy())
        if not len(rows):
            break
        generator.follow(parents)
        if len(rows) < len(running):
            running, written, totals, best = running[rows], written[rows], totals[rows], best[rows]
            generator.keep(rows)
    # Only a model whose logits are not numbers ends no text.
    return [
        found.get(number, Written(np.empty(0, np.int64), math.nan)) for number in range(generator.prompts)
    ]


def _finished(
    numbers: np.ndarray, is_chosen: np.ndarray, written: Tensor, totals: Tensor
) -> dict[int, Written]:
    texts, sums = written.cpu().numpy(), totals.tolist()
    return {int(numbers[row]): Written(texts[row], sums[row]) for row in np.flatnonzero(is_chosen)}

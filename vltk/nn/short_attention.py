"""Attention over flat streams of short sequences, as one Triton kernel each way.

A caption or an image's regions fit one tile. The libraries' kernels for variable lengths are built for
thousands of tokens, and spend most of their time on the empty part of theirs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Side(NamedTuple):
    """The sequences that ask, or those that are read."""

    offsets: Tensor  # [sequences + 1]
    causal: Tensor | None  # [tokens], bool; None if no token is
    tokens: int  # rows past these are zeros, in and out
    longest: int


@triton.jit(do_not_specialize=["seed"])
def _attend(  # type: ignore[no-untyped-def]
    asking,  # [rows, 3 * width]: each token's query, key and value
    read,
    mixed,  # [rows, width]: the result or, going backward, its gradient
    asking_gradient,
    read_gradient,
    asking_offsets,
    read_offsets,
    causal,
    seed,
    RATE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One head of one sequence."""
    width: tl.constexpr = HEADS * SIZE
    scale: tl.constexpr = SIZE**-0.5
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    query_places, key_places = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)
    query_rows = tl.load(asking_offsets + sequence) + query_places
    key_rows = tl.load(read_offsets + sequence) + key_places
    is_query = query_rows < tl.load(asking_offsets + sequence + 1)
    is_key = key_rows < tl.load(read_offsets + sequence + 1)
    columns = head * SIZE + tl.arange(0, SIZE)[None, :]
    at_query, at_mixed = query_rows * 3 * width + columns, query_rows * width + columns
    at_key = key_rows[:, None] * 3 * width + width + columns
    query = tl.load(asking + at_query, is_query, 0.0)
    key = tl.load(read + at_key, is_key[:, None], 0.0)
    value = tl.load(read + at_key + width, is_key[:, None], 0.0)

    visible = is_key[None, :]
    if causal is not None:
        is_open = tl.load(causal + key_rows, is_key, 0) == 0
        visible = visible & (is_open[None, :] | (key_places[None, :] <= query_places))
    scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = weights / tl.sum(weights, 1)[:, None]

    # An integer hash gives both passes the same dropout, at a fraction of Philox's cost.
    bits = ((tl.program_id(0) * QUERIES + query_places) * KEYS + key_places[None, :]).to(tl.uint32)
    bits = (bits ^ seed.to(tl.uint32)) * 0x21F0AAAD + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    kept = tl.where((bits >> 16).to(tl.float32) >= RATE * 65536, 1 / (1 - RATE), 0.0)
    dropped = (weights * kept).to(value.dtype)

    if asking_gradient is None:
        tl.store(mixed + at_mixed, tl.dot(dropped, value), is_query)
    else:
        upstream = tl.load(mixed + at_mixed, is_query, 0.0)
        tl.store(read_gradient + at_key + width, tl.dot(tl.trans(dropped), upstream), is_key[:, None])
        of_weights = tl.dot(upstream, tl.trans(value)) * kept
        of_scores = (weights * (of_weights - tl.sum(weights * of_weights, 1)[:, None]) * scale).to(key.dtype)
        tl.store(asking_gradient + at_query, tl.dot(of_scores, key), is_query)
        tl.store(read_gradient + at_key, tl.dot(tl.trans(of_scores), query), is_key[:, None])


class ShortAttention(torch.autograd.Function):
    """`read` is None where the sequences read themselves."""

    @staticmethod
    def forward(
        ctx: Any, asking: Tensor, read: Tensor | None, queries: Side, keys: Side, heads: int, rate: float
    ) -> Tensor:
        width = asking.shape[1] // 3
        seed = int(torch.randint(2**31, ())) if rate else 0
        tiles = (32 if side.longest <= 32 else 64 for side in (queries, keys))
        ctx.settings = queries.offsets, keys.offsets, keys.causal, seed, rate, heads, width // heads, *tiles
        ctx.launch, ctx.tokens = _attend[((len(queries.offsets) - 1) * heads,)], queries.tokens
        ctx.save_for_backward(asking, read)
        mixed = _unwritten(asking, width, queries.tokens)
        ctx.launch(asking, asking if read is None else read, mixed, None, None, *ctx.settings)
        return mixed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        asking, read = ctx.saved_tensors
        if read is None:
            gradient = _unwritten(asking, asking.shape[1], ctx.tokens)
            ctx.launch(asking, asking, upstream.contiguous(), gradient, gradient, *ctx.settings)
            return gradient, *[None] * 5
        gradients = torch.zeros_like(asking), torch.zeros_like(read)
        ctx.launch(asking, read, upstream.contiguous(), *gradients, *ctx.settings)
        return *gradients, *[None] * 4


def _unwritten(like: Tensor, width: int, tokens: int) -> Tensor:
    rows = like.new_empty(len(like), width)
    if tokens < len(rows):
        rows[tokens:].zero_()
    return rows

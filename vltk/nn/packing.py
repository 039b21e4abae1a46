"""Weights laid out once for the CPU's matrix library, which otherwise does so in every product.

With the few rows of a decoding step, that is most of the product's time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vltk.features.layers import can_fuse, onednn

TYPICAL_ROWS = 128

_packed: ContextVar[dict[Tensor, Tensor | None] | None] = ContextVar("packed", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """No gradient is taken inside, and no weight may change. The outermost use keeps the packed copies."""
    outer = _packed.get()
    token = _packed.set({} if outer is None else outer)
    try:
        with torch.no_grad(), parametrize.cached():  # LoRA's sums are also made once
            yield
    finally:
        _packed.reset(token)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, then_gelu: bool = False) -> Tensor:
    packed = None if torch.compiler.is_compiling() else _packed.get()
    if packed is not None and type(weight) is nn.Parameter and len(input):
        if weight not in packed:
            packed[weight] = onednn._reorder_linear_weight(weight, TYPICAL_ROWS) if can_fuse(weight) else None
        if packed[weight] is not None:
            activation, approximation = ("gelu", "none") if then_gelu else ("none", "")
            return onednn._linear_pointwise(input, packed[weight], bias, activation, [], approximation)
    output = F.linear(input, weight, bias)
    return F.gelu(output) if then_gelu else output

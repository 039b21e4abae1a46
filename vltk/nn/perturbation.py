"""Where adversarial training reaches into a model: its embedders ask here for what to add to their input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from torch import Tensor

from vltk.batches.streams import Layout

Side = Literal["text", "images"]
Perturb = Callable[[Side, Tensor, Layout], Tensor]

_perturb: ContextVar[Perturb | None] = ContextVar("perturb", default=None)


@contextmanager
def perturbing(perturb: Perturb | None) -> Iterator[None]:
    token = _perturb.set(perturb)
    try:
        yield
    finally:
        _perturb.reset(token)


def perturbed(side: Side, vectors: Tensor, layout: Layout) -> Tensor:
    """`vectors` themselves, except in an adversarial step."""
    return perturb(side, vectors, layout) if (perturb := _perturb.get()) else vectors

"""What the extract stage asks of every kind of features."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

Arrays = dict[str, np.ndarray]  # one image's [rows, width] arrays, by member name
Size = tuple[int, int]  # height, width


class Extractor(Protocol):
    """A loaded model. Several threads may call it at once."""

    def batch_size(self, size: Size) -> int:
        """How many images with this `Plan.input_size` are best given together."""

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        """Each upright RGB image's arrays, whatever it came with. `boxes` are those a dataset gives."""


class Plan(Hashable, Protocol):
    """An extraction whose options are checked and settled. It travels to the workers."""

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `extract` that ask for this plan, with the defaults filled in."""

    @property
    def details(self) -> dict[str, Any]:
        """For the manifest: the `widths` of the members, and whatever else readers need."""

    @property
    def rows(self) -> int:
        """The rows of an image's arrays, for the estimate of disk."""

    def weights_hash(self) -> str: ...

    def input_size(self, size: Size) -> Size:
        """The size at which the model sees an image of this size."""

    def flops(self, size: Size) -> float:
        """Roughly the work for an image with this `input_size`, for the estimate of time."""

    def load(self, device: "torch.device", dtype: "torch.dtype") -> Extractor: ...

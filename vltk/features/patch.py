"""`--features patch`: raw patches as ViLT cuts them or, with a model, a vision transformer's token states."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vltk.errors import UsageError
from vltk.features.cells import cell_boxes
from vltk.features.grid import plan as plan_grid
from vltk.features.images import OneByOne
from vltk.features.interface import Arrays, Cost, Extent, Plan, Size

if TYPE_CHECKING:
    import torch

DEFAULT_IMAGE_SIZE, DEFAULT_PATCH_SIZE = 384, 32


@dataclass(frozen=True)
class PatchPlan(Plan):
    image_size: int
    patch_size: int

    @property
    def options(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "patch_size": self.patch_size}

    @property
    def details(self) -> dict[str, Any]:
        return {
            "widths": {"features": 3 * self.patch_size**2, "boxes": 4},
            "dtypes": {"features": "uint8"},
            "classes": [],
            "attributes": [],
            "patch_size": self.patch_size,
        }

    def weights_hash(self) -> None:
        return None

    def cells(self, size: Size) -> Size:
        """ViLT's rule: the short side is `image_size` unless the long one would pass 1333/800 of that."""
        scale = min(self.image_size / min(size), int(1333 / 800 * self.image_size) / max(size))
        rows, columns = (max(int(side * scale + 0.5) // self.patch_size, 1) for side in size)
        return rows, columns

    def cost(self, extent: Extent) -> Cost:
        rows, columns = self.cells(extent[:2])
        return Cost(rows * columns, 0)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "PatchCutter":
        return PatchCutter(self)


class PatchCutter(OneByOne):
    def __init__(self, plan: PatchPlan) -> None:
        self.plan = plan

    def one(self, image: np.ndarray, given: np.ndarray | None) -> Arrays:
        from vltk.features.pixels import resize

        (rows, columns), side = self.plan.cells((image.shape[0], image.shape[1])), self.plan.patch_size
        lines = (
            resize(image, (rows * side, columns * side), "bicubic")
            .numpy()
            .reshape(rows, side, columns, side * 3)
        )
        return {
            "features": lines.swapaxes(1, 2).reshape(rows * columns, -1),
            "boxes": cell_boxes((rows, columns)),
        }


def plan(
    model: str | None = None,
    image_size: int | None = None,
    patch_size: int | None = None,
    grid: str | int | None = None,
) -> Plan:
    if model is None:
        if grid is not None:
            raise UsageError("--grid pools the token states of a --model: name one, or raise --patch-size.")
        image_size = image_size or DEFAULT_IMAGE_SIZE
        patch_size = DEFAULT_PATCH_SIZE if patch_size is None else patch_size
        if not 1 <= patch_size <= image_size:
            raise UsageError(
                f"--patch-size must be from 1 to the --image-size, {image_size}, not {patch_size}."
            )
        return PatchPlan(image_size, patch_size)
    if patch_size is not None:
        raise UsageError("--patch-size does not apply with --model, which has patches of its own.")
    cells = plan_grid(model, image_size, grid)
    if not cells.backbone.has_tokens:
        raise UsageError(f"{cells.backbone.checkpoint.name} has no tokens: use --features grid for its map.")
    return replace(cells, leading_tokens=True)

"""`--features grid`: a backbone's last map, as it is or pooled, or the backbone run on each cell's pixels."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError
from vltk.features.backbone import Backbone
from vltk.features.interface import Cost, Extent, Plan, Size

if TYPE_CHECKING:
    import torch

    from vltk.features.grid_extractor import GridExtractor

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
DEFAULT_CROPS = (8, 8)  # FashionBERT's
LARGEST_GRID = 64


@dataclass(frozen=True)
class GridPlan(Plan):
    backbone: Backbone
    grid: Size | None = None  # None keeps the map's own cells
    crops: bool = False
    leading_tokens: bool = False  # whether a transformer's class token comes before the cells

    @property
    def options(self) -> dict[str, Any]:
        return (
            {"model": self.backbone.checkpoint.name, "image_size": self.backbone.preprocessing.side}
            | ({"grid": "{}x{}".format(*self.grid)} if self.grid else {})
            | ({"crops": True} if self.crops else {})
        )

    @property
    def details(self) -> dict[str, Any]:
        preprocessing = self.backbone.preprocessing
        return {
            "widths": {"features": self.backbone.width, "boxes": 4},
            "classes": [],
            "attributes": [],
            "grid": self.grid or (self.backbone.cells if preprocessing.fixed_size else None),
            "leading_rows": self.leading_tokens * self.backbone.leading_tokens,
            "preprocessing": preprocessing.described(),
        }

    def weights_hash(self) -> str:
        return self.backbone.checkpoint.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        cells = math.prod(self.grid or self.backbone.cells)
        rows = cells + self.leading_tokens * self.backbone.leading_tokens
        return Cost(rows, self.backbone.flops(extent[:2]) * (cells if self.crops else 1))

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "GridExtractor":
        from vltk.features.grid_extractor import GridExtractor

        return GridExtractor(self, device, dtype)


def plan(
    model: str | None = None,
    image_size: int | None = None,
    grid: str | int | None = None,
    crops: bool = False,
) -> GridPlan:
    cells = parse_grid(grid) if grid is not None else DEFAULT_CROPS if crops else None
    backbone = Backbone.named(model or DEFAULT_MODEL, image_size)
    if cells and not crops and (cells[0] > backbone.cells[0] or cells[1] > backbone.cells[1]):
        raise UsageError(
            "The map of {} has only {} x {} cells: lower --grid, raise --image-size, or add --crops.".format(
                backbone.checkpoint.name, *backbone.cells
            )
        )
    return GridPlan(backbone, cells, crops)


def parse_grid(grid: str | int) -> Size:
    if found := re.fullmatch(r"\s*(\d{1,4})\s*(?:[xX\u00d7]\s*(\d{1,4})\s*)?", str(grid)):
        rows, columns = int(found[1]), int(found[2] or found[1])
        if 1 <= min(rows, columns) <= max(rows, columns) <= LARGEST_GRID:
            return rows, columns
    raise UsageError(f"--grid must be N or ROWSxCOLUMNS, each from 1 to {LARGEST_GRID}, not {grid!r}.")

"""What the `tiny` and `small` sizes of this family share, so that a short run learns to match."""

from typing import Any

from vltk.systems.fusion_presets import QUICK_MATCHING
from vltk.systems.presets import SMALL, TINY

REGIONS: dict[str, Any] = QUICK_MATCHING | {"root_features": True, "region_distribution_weight": 0.1}
TINY_REGIONS, SMALL_REGIONS = TINY | REGIONS, SMALL | REGIONS

"""What several of these systems' `tiny` and `small` sizes share."""

from typing import Any

from vltk.systems.one_stream.base import MANY_MASKS

# Matching is content with whatever tells most wrong captions apart, such as their nouns or their length.
# These systems' tasks ask about every word, so masked words get more of a short run.
EVERY_WORD: dict[str, Any] = MANY_MASKS | {"matching_weight": 2.0, "root_features": True}

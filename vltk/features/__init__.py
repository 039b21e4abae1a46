"""Extractors: from an image to the arrays that a model reads.

A kind of features is one line here and one module whose `plan(model, image_size, regions, boxes)`
returns a `vltk.features.interface.Plan`. That module leaves torch to `Plan.load`.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    module: str
    summary: str


EXTRACTORS = {
    "region": Kind(
        "vltk.features.region", "A detector's most confident boxes, with RoI features and class scores"
    ),
}

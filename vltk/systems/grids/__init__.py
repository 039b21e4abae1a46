"""Systems that put words and a grid of cells or patches through one encoder."""

from vltk.systems.entry import TRANSFORMERS, Entry

SYSTEMS = {
    "vilt": Entry(
        "grids.vilt",
        "pixels",
        "One stream on raw patches",
        TRANSFORMERS,
        departs="No RandAugment",
        task="vqa",
    ),
}

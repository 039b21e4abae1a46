"""Dual encoders: the two sides meet only in a product of vectors."""

from vltk.systems.entry import TRANSFORMERS, Entry

SYSTEMS = {
    "clip": Entry(
        "dual.clip",
        "pixels",
        "Dual encoder with a contrastive loss",
        TRANSFORMERS,
        departs="The rate falls linearly",
        task="classification",
    ),
}

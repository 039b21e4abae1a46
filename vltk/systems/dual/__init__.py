"""Dual encoders: the two sides meet only in a product of vectors."""

from vltk.systems.entry import DESCRIPTION, TRANSFORMERS, Entry

SYSTEMS = {
    "clip": Entry(
        "dual.clip",
        "pixels",
        "Dual encoder with a contrastive loss",
        f"{TRANSFORMERS} and open_clip",
        departs="The rate falls linearly; the tokenizer is BERT's unless another is named",
        task="classification",
        parameters=151,
    ),
    "align": Entry(
        "dual.align",
        "pixels",
        "BERT projected onto an EfficientNet, with smoothed labels",
        TRANSFORMERS,
        departs="AdamW for LAMB; group norm; BERT's vocabulary; the network keeps its last convolution",
        task="retrieval",
        parameters=820,
    ),
    "brivl": Entry(
        "dual.brivl",
        "pixels",
        "Dual encoder with momentum copies and queues of negatives",
        DESCRIPTION,
        departs="A grid of boxes, as in its second version; random backbones unless towers are named",
        task="retrieval",
    ),
    "lightningdot": Entry(
        "dual.lightningdot",
        "features",
        "Two UNITER towers, whose masked words and regions are helped by the other side",
        DESCRIPTION,
        departs="Cosines over a temperature for dot products; the image's class token is its mean region",
        task="retrieval",
    ),
    "cookie": Entry(
        "dual.cookie",
        "features",
        "Towers that end in a shared layer, contrasted across and within modalities",
        DESCRIPTION,
        departs="Stored features for a trained CNN, so an image's second view lacks cells; one stage",
        task="retrieval",
    ),
    "siglip": Entry(
        "dual.siglip",
        "pixels",
        "Dual encoder with a sigmoid loss",
        TRANSFORMERS,
        departs="AdamW for Adafactor; BERT's tokenizer; texts are padded only for imported weights",
        task="classification",
    ),
}

"""The authors' UniterForPretraining, whose names VILLA's checkpoints have too."""

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import names, region_berts
from vltk.convert.names import Names, Tensors, affine
from vltk.convert.source import Source
from vltk.systems.one_stream.uniter import Uniter
from vltk.train.saved import Config

HEADS = {
    "mlm": region_berts.WORD_HEAD,
    "matching": "itm_output",
    "region_feature": "feat_regress",
    "region_distribution": "region_classifier",
}
EMBEDDER = {
    "features": "img_linear",
    "features_norm": "img_layer_norm",
    "boxes": "pos_linear",
    "boxes_norm": "pos_layer_norm",
    "norm": "LayerNorm",
}
CLASSIFIER, MASK = "region_classifier.net.3", "img_embeddings.mask_embedding"


def describe(source: Source) -> tuple[Config, Tokenizer]:
    widths = {"features": source.size("img_embeddings.img_linear", 1)}
    if source.has(CLASSIFIER):
        widths["classes"] = source.size(CLASSIFIER, 0) - 1  # less the background, as stored features are
    return region_berts.describe(source, widths, HEADS)


def read(source: Source, model: Uniter) -> Tensors:
    wanted: Names = {}
    for ours, theirs in EMBEDDER.items():
        wanted |= affine(f"region_embedder.{ours}", f"img_embeddings.{theirs}")
    if source.has(HEADS["matching"]):
        wanted |= affine("match_head.classifier", HEADS["matching"])
    for loss in filter(lambda loss: source.has(HEADS[loss]), model.region_heads):
        wanted |= affine(f"region_heads.{loss}.0.dense", f"{HEADS[loss]}.net.0")
        wanted |= affine(f"region_heads.{loss}.0.norm", f"{HEADS[loss]}.net.2")
    found = region_berts.read(source, model) | names.read(source, wanted)
    found["masked_feature.weight"] = source.take(f"{MASK}.weight")[1:]  # row 0, for the unmasked, is unused
    if source.has(CLASSIFIER):
        classifier = names.read(source, affine("region_heads.region_distribution.1", CLASSIFIER))
        found |= {name: rows[1:] for name, rows in classifier.items()}
    if source.has(HEADS["region_feature"]):
        found["region_heads.region_feature.1.bias"] = source.take("feat_regress.bias")
        if not torch.equal(source.take("feat_regress.weight"), found["region_embedder.features.weight"]):
            raise source.refusal("its head for features is not its projection of them, transposed")
    return found

"""The authors' BertImgForPreTraining: Oscar with two classes of match, and VinVL with three."""

from dataclasses import replace

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import names, region_berts
from vltk.convert.names import Tensors, affine
from vltk.convert.source import Source
from vltk.progress import say
from vltk.systems.one_stream.oscar import Oscar
from vltk.train.saved import Config

BOX_NUMBERS = 6  # which end each of their features
NORM = "LayerNorm"


def describe(source: Source) -> tuple[Config, Tokenizer]:
    config, has_norm = source.config, source.has(NORM)
    if has_norm and config.get("img_layer_norm_eps", config["layer_norm_eps"]) != config["layer_norm_eps"]:
        raise source.refusal("its regions' norm has another epsilon than its other norms")
    if not source.classes:
        say("import: it will go without tags, unless --data names features whose classes have names.")
    widths = {"features": source.size("img_embedding", 1) - BOX_NUMBERS}
    widths |= {"classes": len(source.classes)} if source.classes else {}
    found, tokenizer = region_berts.describe(source, widths, region_norm=has_norm, tags=bool(source.classes))
    if source.family == "oscar" and not source.classes:  # its head judges nothing but the tags
        found = replace(found, untrained=sorted({*found.untrained, "matching"}))
    return found, tokenizer


def read(source: Source, model: Oscar) -> Tensors:
    weight, bias = (source.take(f"img_embedding.{kind}") for kind in region_berts.KINDS)
    found = {
        "region_embedder.features.weight": weight[:, :-BOX_NUMBERS],
        "region_embedder.features.bias": bias,
        "region_embedder.boxes.weight": weight[:, -BOX_NUMBERS:],
        "region_embedder.boxes.bias": 0 * bias,
    }
    if model.preset.region_norm:
        found |= names.read(source, affine("region_embedder.norm", NORM))
    return found | region_berts.read(source, model) | region_berts.read_match_head(source)

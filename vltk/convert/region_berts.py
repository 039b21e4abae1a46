"""What the checkpoints of VisualBERT, UNITER and Oscar share: a BERT, with BERT's names."""

from collections.abc import Mapping
from typing import Any

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, names
from vltk.convert.importing import has_own_decoder, imported_settings, notes_of, require_gelu
from vltk.convert.names import Names, Tensors, affine
from vltk.convert.source import Source
from vltk.systems.designs import Design, TextDesign
from vltk.systems.one_stream.base import RegionBert
from vltk.systems.system import DataShape
from vltk.train.saved import Config

WORD_HEAD, MATCH_HEAD = "cls.predictions", "cls.seq_relationship"
HEADS = {"mlm": WORD_HEAD, "matching": MATCH_HEAD}
DECODER, WORDS = f"{WORD_HEAD}.decoder.weight", "embeddings.word_embeddings.weight"
WORD_BIASES = (f"{WORD_HEAD}.decoder.bias", f"{WORD_HEAD}.bias")  # one tensor, under either name or both
KINDS = ("weight", "bias")


def body(model: RegionBert) -> Names:
    return (
        names.bert_embedder("text_embedder", "embeddings")
        | names.bert_layer().stack("stack", "encoder.layer", model.preset.layers)
        | affine("match_head.pooler", "pooler.dense")
    )


def word_head(model: RegionBert, bias: str = WORD_BIASES[1]) -> Names:
    own: Names = {} if model.text_design.tied else {"word_head.decoder.weight": (DECODER,)}
    return (
        names.transform("word_head.transform", f"{WORD_HEAD}.transform") | own | {"word_head.bias": (bias,)}
    )


def describe(
    source: Source, widths: dict[str, int], heads: Mapping[str, str] = HEADS, **settings: Any
) -> tuple[Config, Tokenizer]:
    """`heads` are their modules, by our losses."""
    config = source.config
    require_gelu(source)
    if min(widths.values()) < 1:
        raise source.mismatch("has no weights for the features")
    text = TextDesign(
        **families.layers_of(source, config),
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        segments=config["type_vocab_size"],
        tied=not has_own_decoder(source, DECODER, WORDS),
    )
    settings = imported_settings(source, text.positions, **families.sizes_of(config), **settings)
    untrained = [loss for loss, head in heads.items() if not source.has(head)]
    data = DataShape(widths | {"boxes": 4}, [], list(source.classes))
    extractor = notes_of(source).get("extractor")
    found = Config(source.family, "base", settings, data, extractor, Design(text), untrained)
    return found, source.tokenizer(text.vocabulary, masks=True)


def read(source: Source, model: RegionBert) -> Tensors:
    wanted = body(model)
    if source.has(WORD_HEAD):
        wanted |= word_head(model, next(filter(source.has, WORD_BIASES), WORD_BIASES[1]))
        source.ignore(WORD_BIASES)
    return names.read(source, wanted)


def read_match_head(source: Source) -> Tensors:
    """Their class 0 is a match, as in BERT, and ours is class 1."""
    if not source.has(MATCH_HEAD):
        return {}
    found = names.read(source, affine("match_head.classifier", MATCH_HEAD))
    return {name: rows[[1, 0, *range(2, len(rows))]] for name, rows in found.items()}

"""The encoders that a `Stack` computes exactly: each one's sizes, design and tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import names
from vltk.convert.names import Names, Tensors, affine, table
from vltk.convert.source import Source, offers
from vltk.features.preprocessing import Preprocessing
from vltk.nn.layers import ACTIVATIONS
from vltk.systems.designs import TextDesign, VisionDesign

ROBERTAS = ("roberta", "xlm-roberta", "camembert")
DISTILBERT_SETTINGS = {
    "hidden_size": "dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
}
# The dense layer, the norm and the bias of each family's word head.
WORD_HEADS = (
    ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.bias"),
    ("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
    ("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
)
POOLING = "1_Pooling/config.json"  # of a sentence-transformers model


@dataclass(frozen=True)
class Tower:
    """`sizes` and the tensors that `read` gives are named as in a `Socket`."""

    source: Source
    sizes: dict[str, int]
    design: TextDesign | VisionDesign
    read: Callable[[], Tensors]
    tokenizer: Tokenizer | None = None


def sizes_of(config: dict[str, Any]) -> dict[str, int]:
    stated = {"width": "hidden_size", "heads": "num_attention_heads", "layers": "num_hidden_layers"}
    return {size: config[name] for size, name in stated.items()}


def layers_of(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `EncoderDesign` that most configs state alike."""
    inner = config["intermediate_size"]
    return {
        "eps": config.get("layer_norm_eps", 1e-12),
        "activation": source.activation(config["hidden_act"]),
        "widened": None if inner == 4 * config["hidden_size"] else inner,
    }


def pooling_of(source: Source) -> Any:
    """The mean of the tokens, unless the publisher has trained the first for the purpose."""
    stated = source.checkpoint.settings(POOLING) if offers(source.checkpoint, POOLING) else {}
    return "first" if stated.get("pooling_mode_cls_token") or stated.get("pooling_mode") == "cls" else "mean"


def is_bert(source: Source) -> bool:
    if source.family not in ("bert", "distilbert", *ROBERTAS):
        return False
    if source.stated.get("position_embedding_type", "absolute") != "absolute":
        raise source.refusal("its positions are relative, which transformers no longer computes")
    return source.config.get("hidden_act", source.config.get("activation")) in ACTIVATIONS


def bert(source: Source, masks: bool) -> Tower:
    config, is_distilled = source.config, source.family == "distilbert"
    if is_distilled:
        config = config | {usual: config[own] for usual, own in DISTILBERT_SETTINGS.items()}
    skipped = config["pad_token_id"] + 1 if source.family in ROBERTAS else 0  # positions that are never used
    head = next((head for head in WORD_HEADS if all(map(source.has, head))), None)
    head = head if config.get("tie_word_embeddings", True) else None
    sizes = sizes_of(config)
    design = TextDesign(
        **layers_of(source, config),
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"] - skipped,
        segments=config.get("type_vocab_size", 1),
        pooling=pooling_of(source),
        has_word_head=head is not None,
    )

    def read() -> Tensors:
        wanted = names.bert_embedder("embedder", "embeddings")
        if is_distilled:
            wanted |= names.DISTILBERT_LAYER.stack("stack", "transformer.layer", sizes["layers"])
            del wanted["embedder.segments.weight"]
        else:
            wanted |= names.bert_layer().stack("stack", "encoder.layer", sizes["layers"])
        if head:
            wanted |= affine("word_head.transform.dense", head[0]) | affine(
                "word_head.transform.norm", head[1]
            )
            wanted["word_head.bias"] = (head[2],)
        found = {"embedder.segments.weight": torch.zeros(1, sizes["width"])} | names.read(source, wanted)
        return found | {"embedder.positions.weight": found["embedder.positions.weight"][skipped:]}

    return Tower(source, sizes, design, read, source.tokenizer(design.vocabulary, masks))


def is_vit(source: Source) -> bool:
    if source.family not in ("vit", "dinov2"):
        return False
    config = source.config
    is_plain = config["qkv_bias"] and not config.get("use_swiglu_ffn") and config["hidden_act"] in ACTIVATIONS
    return bool(is_plain) and isinstance(config["patch_size"], int)


def vit(source: Source, image_size: int | None) -> Tower:
    config, is_dinov2 = source.config, source.family == "dinov2"
    if is_dinov2:
        config = config | {"intermediate_size": int(config["hidden_size"] * config["mlp_ratio"])}
    pixels = square_pixels(source, source.preprocessing, image_size)
    sizes = sizes_of(config) | _patch_sizes(source, config, pixels)
    design = VisionDesign(**layers_of(source, config), norm="pre", scaled=is_dinov2, preprocessing=pixels)

    def read() -> Tensors:
        layer = names.DINOV2_LAYER if is_dinov2 else names.VIT_LAYER
        wanted = layer.stack("stack", "encoder.layer", sizes["layers"]) | affine(
            "stack.final_norm", "layernorm"
        )
        grid = pixels.side // sizes["patch_size"]
        return names.read(source, wanted) | names.VIT_PATCHES.read(source, "embedder", grid)

    return Tower(source, sizes, design, read)


def clip_text_names(embedder: str, stack: str, depth: int) -> Names:
    return (
        table(f"{embedder}.words", "text_model.embeddings.token_embedding")
        | table(f"{embedder}.positions", "text_model.embeddings.position_embedding")
        | names.CLIP_LAYER.stack(stack, "text_model.encoder.layers", depth)
        | affine(f"{stack}.final_norm", "text_model.final_layer_norm")
    )


def clip_vision_names(first_norm: str, stack: str, depth: int) -> Names:
    return (
        affine(first_norm, "vision_model.pre_layrnorm")
        | names.CLIP_LAYER.stack(stack, "vision_model.encoder.layers", depth)
        | affine(f"{stack}.final_norm", "vision_model.post_layernorm")
    )


def clip_text(source: Source) -> Tower:
    config = source.config["text_config"]
    design = TextDesign(
        **layers_of(source, config),
        norm="pre",
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        segments=0,
        pooling="last",
    )
    tokenizer = source.tokenizer(design.vocabulary, masks=False)
    # Older configs say 2, which transformers takes to mean the highest id.
    pooled = tokenizer.known_size - 1 if config["eos_token_id"] == 2 else config["eos_token_id"]
    if pooled != tokenizer.end_id:
        raise source.refusal(
            f"its config ends a text with token {pooled}, but its tokenizer with {tokenizer.end_id}"
        )
    wanted = clip_text_names("embedder", "stack", config["num_hidden_layers"])
    return Tower(source, sizes_of(config), design, lambda: names.read(source, wanted), tokenizer)


def clip_vision(source: Source, image_size: int | None) -> Tower:
    config = source.config["vision_config"]
    pixels = square_pixels(source, source.preprocessing, image_size)
    sizes = sizes_of(config) | _patch_sizes(source, config, pixels)
    design = VisionDesign(
        **layers_of(source, config), norm="pre", preprocessing=pixels, patch_bias=False, first_norm=True
    )

    def read() -> Tensors:
        patches = names.CLIP_PATCHES.read(source, "embedder", pixels.side // sizes["patch_size"])
        return patches | names.read(source, clip_vision_names("first_norm", "stack", sizes["layers"]))

    return Tower(source, sizes, design, read)


def square_pixels(source: Source, published: Preprocessing, image_size: int | None) -> Preprocessing:
    if published.fixed_size != (published.side, published.side):
        raise source.refusal("its image processor does not make squares of one size")
    return published.with_short_side(image_size or published.side)


def _patch_sizes(source: Source, config: dict[str, Any], pixels: Preprocessing) -> dict[str, int]:
    if config["num_channels"] != 3:
        raise source.refusal("it does not read three colours")
    return {"image_size": pixels.side, "patch_size": config["patch_size"]}

"""transformers' SiglipModel."""

from typing import NoReturn

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, names
from vltk.convert.importing import imported_settings
from vltk.convert.names import Tensors, affine, table
from vltk.convert.saving import no_counterpart
from vltk.convert.source import Source
from vltk.features.preprocessing import Preprocessing
from vltk.systems.designs import Design, TextDesign, VisionDesign
from vltk.systems.dual.siglip import Siglip
from vltk.systems.system import DataShape
from vltk.train.saved import Config

EMBEDDINGS, POOL = "vision_model.embeddings", "vision_model.head"


def describe(source: Source) -> tuple[Config, Tokenizer]:
    text, vision = source.config["text_config"], source.config["vision_config"]
    tokenizer = Tokenizer.load(source.name)
    if tokenizer.framing() != ([], [tokenizer.end_id]) or tokenizer.known_size > text["vocab_size"]:
        raise source.refusal("its tokenizer is not SigLIP's, which puts no token before a text and one after")
    pixels = families.square_pixels(source, Preprocessing.published_with(source.checkpoint), None)
    if pixels.side != vision["image_size"]:
        raise source.refusal(f"its processor makes images of {pixels.side} pixels, which it does not read")
    text_design = TextDesign(
        **families.layers_of(source, text),
        norm="pre",
        vocabulary=text["vocab_size"],
        positions=text["max_position_embeddings"],
        segments=0,
        pad_id=_pad_id(source, tokenizer),
    )
    design = Design(
        text_design, VisionDesign(**families.layers_of(source, vision), norm="pre", preprocessing=pixels)
    )
    sizes = {f"text_{name}": size for name, size in families.sizes_of(text).items()} | families.sizes_of(
        vision
    )
    patch = vision["patch_size"]
    sizes |= {"image_size": pixels.side // patch * patch, "patch_size": patch}
    settings = imported_settings(source, text_design.positions, **sizes)
    return Config("siglip", "base", settings, DataShape(), None, design), tokenizer


def _pad_id(source: Source, tokenizer: Tokenizer) -> int:
    """The tokenizer's. A model's config may state transformers' default and not its own."""
    token = source.checkpoint.settings("tokenizer_config.json").get("pad_token")
    found = tokenizer.backend.token_to_id(token["content"] if isinstance(token, dict) else token or "")
    if found is None:
        raise source.refusal("its tokenizer names no token to pad with")
    return found


def read(source: Source, model: Siglip) -> Tensors:
    wanted = (
        families.clip_text_names("text_embedder", "text_stack", model.preset.text_layers)
        | affine("contrast_head.text", "text_model.head")
        | table("patch_embedder.positions", f"{EMBEDDINGS}.position_embedding")
        | {"patch_embedder.project.bias": (f"{EMBEDDINGS}.patch_embedding.bias",)}
        | names.CLIP_LAYER.stack("patch_stack", "vision_model.encoder.layers", model.preset.layers)
        | affine("patch_stack.final_norm", "vision_model.post_layernorm")
        | {f"pool.attention.qkv.{kind}": (f"{POOL}.attention.in_proj_{kind}",) for kind in ("weight", "bias")}
        | affine("pool.attention.out", f"{POOL}.attention.out_proj")
        | affine("pool.norm", f"{POOL}.layernorm")
        | affine("pool.widen", f"{POOL}.mlp.fc1")
        | affine("pool.narrow", f"{POOL}.mlp.fc2")
    )
    kernel = source.take(f"{EMBEDDINGS}.patch_embedding.weight")
    return names.read(source, wanted) | {
        "patch_embedder.project.weight": kernel.permute(0, 2, 3, 1).flatten(1),
        "patch_embedder.class_token.weight": source.take(f"{POOL}.probe").view(1, -1),
        "contrast_head.log_scale": source.take("logit_scale").squeeze(),
        "logit_bias": source.take("logit_bias").squeeze(),
    }


def write(model: Siglip) -> NoReturn:
    raise no_counterpart("SiglipModel", "vltk reads that form and does not write it", "use it through vltk")

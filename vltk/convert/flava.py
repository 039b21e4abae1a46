"""transformers' FlavaModel and FlavaForPreTraining."""

import math
from typing import Any

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, names
from vltk.convert.importing import imported_settings
from vltk.convert.names import Names, PatchNames, Tensors, affine, table
from vltk.convert.saving import Exported, encoder_config, no_counterpart, pixel_config
from vltk.convert.source import Source
from vltk.nn.heads import LARGEST_LOGIT_SCALE
from vltk.nn.layers import Shape
from vltk.systems.designs import Design, TextDesign, VisionDesign
from vltk.systems.system import DataShape
from vltk.systems.two_streams.flava import Flava
from vltk.train.saved import Config

EMBEDDINGS = "image_model.embeddings"
PATCHES = PatchNames(
    f"{EMBEDDINGS}.patch_embeddings.projection",
    f"{EMBEDDINGS}.cls_token",
    f"{EMBEDDINGS}.position_embeddings",
    True,
)
TOKENS = {"mask_token.weight": f"{EMBEDDINGS}.mask_token", "class_token.weight": "multimodal_model.cls_token"}
STACKS = {"text_stack": "text_model", "patch_stack": "image_model", "stack": "multimodal_model"}
# By loss: their head, and our transform, decoder and bias.
HEADS = {
    "mlm": ("mmm_text_head", "word_head.transform", "word_head.decoder", "word_head"),
    "mlm_alone": ("mlm_head", "text_head.transform", "text_head.decoder", "text_head"),
    "region_class": (
        "mmm_image_head",
        "region_transform",
        "region_heads.region_class",
        "region_heads.region_class",
    ),
    "region_alone": ("mim_head", "patch_head.0", "patch_head.1", "patch_head.1"),
}
MATCHING = affine("match_head.pooler", "itm_head.pooler.dense") | affine(
    "match_head.classifier", "itm_head.seq_relationship"
)
WEIGHTS = {
    "mlm": "mmm_text",
    "mlm_alone": "mlm",
    "region_class": "mmm_image",
    "region_alone": "mim",
    "matching": "itm",
    "contrastive": "global_contrastive",
}


def _body(model: Flava) -> Names:
    found = (
        names.bert_embedder("text_embedder", "text_model.embeddings")
        | affine("text_projection", "text_to_mm_projection")
        | affine("patch_projection", "image_to_mm_projection")
        | affine("contrast_head.text", "text_projection")
        | affine("contrast_head.vision", "image_projection")
        | {"contrast_head.log_scale": ("logit_scale",)}
    )
    for ours, theirs in STACKS.items():
        found |= names.VIT_LAYER.stack(ours, f"{theirs}.encoder.layer", len(getattr(model, ours).layers))
        found |= affine(f"{ours}.final_norm", f"{theirs}.layernorm")
    return found


def _head(loss: str, bias: str = "decoder.bias") -> Names:
    theirs, transform, decoder, biased = HEADS[loss]
    found = names.transform(transform, f"{theirs}.transform") | table(decoder, f"{theirs}.decoder")
    return found | {f"{biased}.bias": (f"{theirs}.{bias}",)}


def describe(source: Source) -> tuple[Config, Tokenizer]:
    text, image, joint = (source.config[f"{part}_config"] for part in ("text", "image", "multimodal"))
    if not all(part["qkv_bias"] and part["hidden_act"] == "gelu" for part in (text, image, joint)):
        raise source.refusal("its layers lack biases, or use another activation than gelu")
    usual = {"eps": 1e-12, "activation": "gelu", "widened": None}
    if families.layers_of(source, joint) != usual or not (joint["use_cls_token"] and image["mask_token"]):
        raise source.refusal("its joint encoder or its mask token is not as in the published FLAVA")
    pixels = families.square_pixels(source, source.preprocessing, None)
    if pixels.side != image["image_size"]:
        raise source.refusal(
            f"its processor makes images of {pixels.side} pixels, but it reads {image['image_size']}"
        )
    design = Design(
        TextDesign(
            **families.layers_of(source, text),
            norm="pre",
            vocabulary=text["vocab_size"],
            positions=text["max_position_embeddings"],
            segments=text["type_vocab_size"],
        ),
        VisionDesign(**families.layers_of(source, image), norm="pre", preprocessing=pixels),
        source.config["projection_dim"],
    )
    sizes = families.sizes_of(joint)
    sizes["fusion_layers"] = sizes.pop("layers")
    for side, part in (("text", text), ("patch", image)):
        sizes |= {f"{side}_{name}": size for name, size in families.sizes_of(part).items()}
    sizes |= {"image_size": pixels.side, "patch_size": image["patch_size"], "codes": image["vocab_size"]}
    settings = imported_settings(source, text["max_position_embeddings"], **sizes)
    # Its codes are not those of any codebook that vltk has, so the losses on them would mean nothing.
    untrained = ["region_class", "region_alone"]
    heads = {"mlm": "mmm_text_head", "mlm_alone": "mlm_head", "matching": "itm_head"}
    untrained += [
        loss
        for loss, head in heads.items()
        if not source.has(head) or not source.config[f"{WEIGHTS[loss]}_weight"]
    ]
    if "matching" in untrained:  # it then ranks by its contrastive logit alone
        untrained.remove("matching")
        settings["matching_weight"] = 0.0
    config = Config("flava", "base", settings, DataShape(), None, design, untrained)
    return config, source.tokenizer(text["vocab_size"], masks=True)


def read(source: Source, model: Flava) -> Tensors:
    wanted = _body(model)
    wanted |= (
        MATCHING if source.has("itm_head") else affine("match_head.pooler", "multimodal_model.pooler.dense")
    )
    for loss, (head, *_) in HEADS.items():
        if source.has(head):  # its bias is one tensor, saved under either name or both
            wanted |= _head(loss, "decoder.bias" if source.has(f"{head}.decoder.bias") else "bias")
            source.ignore([f"{head}.bias"])
    source.ignore_modules("image_codebook", *(f"{part}.pooler" for part in STACKS.values()))
    tokens = {ours: source.take(theirs)[0] for ours, theirs in TOKENS.items()}
    return names.read(source, wanted) | tokens | PATCHES.read(source, "patch_embedder", model.preset.grid)


def write(model: Flava) -> Exported:
    preset, text, vision, state = model.preset, model.text_design, model.vision_design, model.state_dict()
    if text.norm != "pre" or vision.scaled or vision.first_norm:
        raise no_counterpart("FLAVA", "a tower is of another architecture", "use it through vltk")
    if not (model.contrast_head and preset.region_class_weight):
        raise no_counterpart(
            "FLAVA", "it lacks a head", "pretrain it with contrastive and region_class losses"
        )
    if preset.width != preset.text_width or preset.width != preset.patch_width or preset.pooler_width:
        raise no_counterpart("FLAVA", "its parts differ in width", "use it through vltk")
    body = names.write(state, _body(model)) | PATCHES.write(state, "patch_embedder")
    body |= {theirs: state[ours][None] for ours, theirs in TOKENS.items()}
    body |= names.write(state, affine("match_head.pooler", "multimodal_model.pooler.dense"))
    for part, width in (("text_model", preset.text_width), ("image_model", preset.patch_width)):
        # No loss trains these poolers, which would otherwise be drawn afresh at every loading.
        body |= {
            f"{part}.pooler.dense.weight": torch.eye(width),
            f"{part}.pooler.dense.bias": torch.zeros(width),
        }
    body["logit_scale"] = body["logit_scale"].clamp(max=math.log(LARGEST_LOGIT_SCALE))
    heads = dict(MATCHING)
    for loss in HEADS:
        heads |= _head(loss)
    tensors = {f"flava.{name}": tensor for name, tensor in body.items()}
    tensors |= names.write(state, heads)

    def stack(shape: Shape, depth: int, **more: int) -> dict[str, Any]:
        return encoder_config(shape) | {"num_hidden_layers": depth} | more

    config = {
        "model_type": "flava",
        "architectures": ["FlavaForPreTraining"],
        "init_codebook": False,
        "hidden_size": preset.width,
        "projection_dim": model.contrast_head.width,
        "text_config": stack(
            text.shape(preset.text_width, preset.text_heads, 0),
            preset.text_layers,
            vocab_size=text.vocabulary,
            max_position_embeddings=text.positions,
            type_vocab_size=text.segments,
        ),
        "image_config": stack(
            vision.shape(preset.patch_width, preset.patch_heads, 0),
            preset.patch_layers,
            vocab_size=preset.codes,
            image_size=preset.image_size,
            patch_size=preset.patch_size,
        ),
        "multimodal_config": stack(Shape(preset.width, preset.heads), preset.fusion_layers),
    } | {
        f"{theirs}_weight": model.weight(ours) * (ours in model.objectives)
        for ours, theirs in WEIGHTS.items()
    }
    pixels, square = vision.preprocessing, dict.fromkeys(("height", "width"), preset.image_size)
    if pixels.squash != pixels.fixed_size:
        raise no_counterpart("FLAVA", "its vision tower crops images", "use it through vltk")
    processor = pixel_config(pixels) | {
        "image_processor_type": "FlavaImageProcessor",
        "processor_class": "FlavaProcessor",
        "size": square,
        "crop_size": square,
    }
    return Exported(config, tensors, processor, "its codebook, so the masked image losses need `mim_labels`")

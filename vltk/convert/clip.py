"""transformers' CLIPModel."""

import math
from typing import Any, cast

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, names
from vltk.convert.importing import imported_settings
from vltk.convert.names import Names, Tensors, table
from vltk.convert.saving import Exported, encoder_config, no_counterpart, pixel_config
from vltk.convert.source import Source
from vltk.nn.heads import LARGEST_LOGIT_SCALE
from vltk.systems.designs import Design, TextDesign, VisionDesign
from vltk.systems.dual.clip import Clip
from vltk.systems.system import DataShape
from vltk.train.saved import Config


def _names(model: Clip) -> Names:
    return (
        families.clip_text_names("text_embedder", "text_stack", model.preset.text_layers)
        | families.clip_vision_names("patch_norm", "patch_stack", model.preset.layers)
        | table("contrast_head.text", "text_projection")
        | table("contrast_head.vision", "visual_projection")
        | {"contrast_head.log_scale": ("logit_scale",)}
    )


def describe(source: Source) -> tuple[Config, Tokenizer]:
    text, vision = families.clip_text(source), families.clip_vision(source, None)
    if (given := vision.sizes["image_size"]) != (own := source.config["vision_config"]["image_size"]):
        raise source.refusal(f"its processor makes images of {given} pixels, but it reads those of {own}")
    text_design = cast(TextDesign, text.design)
    sizes = vision.sizes | {f"text_{name}": size for name, size in text.sizes.items()}
    settings = imported_settings(source, text_design.positions, **sizes)
    design = Design(text_design, cast(VisionDesign, vision.design), source.config["projection_dim"])
    return Config("clip", "base", settings, DataShape(), None, design), cast(Tokenizer, text.tokenizer)


def read(source: Source, model: Clip) -> Tensors:
    return names.read(source, _names(model)) | names.CLIP_PATCHES.read(
        source, "patch_embedder", model.preset.grid
    )


def write(model: Clip) -> Exported:
    preset, text, vision, tokenizer = model.preset, model.text_design, model.vision_design, model.tokenizer
    if text.pooling != "last" or not vision.first_norm:
        raise no_counterpart("CLIPModel", "a tower is of another architecture", "use it through vltk")
    if tokenizer.end_id == 2:
        reason = "its texts end with token 2, which CLIPModel takes to mean the highest"
        raise no_counterpart("CLIPModel", reason, "train it with another tokenizer")
    state = model.state_dict()
    tensors = names.write(state, _names(model)) | names.CLIP_PATCHES.write(state, "patch_embedder")
    tensors["logit_scale"] = tensors["logit_scale"].clamp(max=math.log(LARGEST_LOGIT_SCALE))
    shared = {"projection_dim": model.contrast_head.width}
    config = shared | {
        "model_type": "clip",
        "architectures": ["CLIPModel"],
        "text_config": encoder_config(text.shape(preset.text_width, preset.text_heads, 0))
        | shared
        | {
            "num_hidden_layers": preset.text_layers,
            "vocab_size": text.vocabulary,
            "max_position_embeddings": text.positions,
            "bos_token_id": tokenizer.start_id,
            "eos_token_id": tokenizer.end_id,
        },
        "vision_config": encoder_config(vision.shape(preset.width, preset.heads, 0))
        | shared
        | {
            "num_hidden_layers": preset.layers,
            "image_size": preset.image_size,
            "patch_size": preset.patch_size,
        },
    }
    left_out = "its cropping before resizing, so images may shift by half a pixel"
    return Exported(config, tensors, _processor(model), left_out if model.design.crops_first else None)


def _processor(model: Clip) -> dict[str, Any]:
    pixels, side = model.vision_design.preprocessing, model.preset.image_size
    squash = pixels.squash and dict(zip(("height", "width"), pixels.squash, strict=True))
    return pixel_config(pixels) | {
        "image_processor_type": "CLIPImageProcessor",
        "processor_class": "CLIPProcessor",
        "size": squash or {"shortest_edge": pixels.short_side},
        "do_center_crop": pixels.crop is not None,
        "crop_size": {"height": side, "width": side},
    }

"""A CLIP as open_clip publishes it, presented under transformers' names."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vltk.convert.source import DESCRIPTIONS, Source, offers
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint, joint_hash
from vltk.features.preprocessing import Preprocessing
from vltk.store.files import sha256_of
from vltk.systems.dual.clip import DEVIATION, MEAN

CONFIG, WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
OPENAI_TOKENIZER = "openai/clip-vit-base-patch32"  # the one that is built into open_clip
# Each with open_clip's default.
VISION = {"layers": 12, "width": 768, "head_width": 64, "mlp_ratio": 4, "patch_size": 16, "image_size": 224}
TEXT = {"layers": 12, "width": 512, "heads": 8, "mlp_ratio": 4, "context_length": 77, "vocab_size": 49408}
HARMLESS = ("patch_dropout", "output_tokens")  # any other setting changes what a tower computes
RENAMED = {
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^visual\.proj$": "visual_projection.weight",
    r"^(text\.)?token_embedding": "text_model.embeddings.token_embedding",
    r"^(text\.)?positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^(text\.)?transformer\.resblocks": "text_model.encoder.layers",
    r"^(text\.)?ln_final": "text_model.final_layer_norm",
    r"^(text\.)?text_projection$": "text_projection.weight",
    r"\.ln_([12])\.": r".layer_norm\1.",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}


def is_open_clip(checkpoint: Checkpoint) -> bool:
    """A model that is published in transformers' form too is read in that."""
    return not offers(checkpoint, "config.json") and offers(checkpoint, CONFIG)


class OpenClipSource(Source):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.name, self.family, self._taken = checkpoint, checkpoint.name, "clip", set()
        self.stated = checkpoint.settings(CONFIG)
        if not checkpoint.has(WEIGHTS):
            raise UsageError(f"{self.name} has no {WEIGHTS}: save it with open_clip's `save_for_hf`.")

    @cached_property
    def config(self) -> dict[str, Any]:
        model = self.stated.get("model_cfg") or {}
        if not {"embed_dim", "vision_cfg", "text_cfg"} <= model.keys():
            raise self.refusal(f"its {CONFIG} does not describe two towers")
        text, vision = TEXT | model["text_cfg"], VISION | model["vision_cfg"]
        others = (text.keys() - TEXT | vision.keys() - VISION).difference(HARMLESS)
        if others or not all(isinstance(vision[size], int) for size in ("layers", "image_size")):
            found = f"it sets {min(others)}" if others else "its image tower is a ResNet or is not square"
            raise self.refusal(f"{found}, and vltk reads open_clip's plain transformers only")

        def layers(tower: dict[str, Any], heads: int) -> dict[str, Any]:
            return {
                "hidden_size": tower["width"],
                "num_attention_heads": heads,
                "num_hidden_layers": tower["layers"],
                "intermediate_size": int(tower["width"] * tower["mlp_ratio"]),
                "hidden_act": "quick_gelu" if model.get("quick_gelu") else "gelu",
                "layer_norm_eps": 1e-5,
            }

        # To transformers an end of 2 means the highest id, which is where open_clip reads a text.
        tokens = {
            "vocab_size": text["vocab_size"],
            "max_position_embeddings": text["context_length"],
            "eos_token_id": 2,
        }
        patches = {"image_size": vision["image_size"], "patch_size": vision["patch_size"], "num_channels": 3}
        return {
            "projection_dim": model["embed_dim"],
            "text_config": layers(text, text["heads"]) | tokens,
            "vision_config": layers(vision, vision["width"] // vision["head_width"]) | patches,
        }

    @property
    def preprocessing(self) -> Preprocessing:
        stated, side = self.stated.get("preprocess_cfg") or {}, self.config["vision_config"]["image_size"]
        if (mode := stated.get("resize_mode", "shortest")) not in ("shortest", "squash"):
            raise self.refusal("it pads its images")
        return Preprocessing(
            side,
            None,
            tuple(stated.get("mean") or MEAN),
            tuple(stated.get("std") or DEVIATION),
            squash=(side, side) if mode == "squash" else None,
            crop=(side, side),
            filter="bilinear" if stated.get("interpolation") == "bilinear" else "bicubic",
            resizer="pillow",
            rounds_crop=True,
        )

    @property
    def fingerprint(self) -> str:
        files = [CONFIG, WEIGHTS, *(name for name in DESCRIPTIONS if offers(self.checkpoint, name))]
        return joint_hash([sha256_of(self.checkpoint.file(name)) for name in files])[:32]

    @property
    def tokenizer_name(self) -> str:
        return self.name if offers(self.checkpoint, "tokenizer.json") else OPENAI_TOKENIZER

    def _load(self) -> Mapping[str, Tensor]:
        try:
            tensors = load_file(path := self.checkpoint.file(WEIGHTS))
        except SafetensorError as error:
            raise VltkError(f"{path} is damaged ({error}): save or download the model again.") from error
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            layer, fused, kind = name.partition("in_proj_")
            if fused:
                found |= {
                    f"{layer}{part}_proj.{kind}": one
                    for part, one in zip("qkv", tensor.chunk(3), strict=True)
                }
            else:
                found[name] = tensor.T if name.endswith("_projection.weight") else tensor
        return found

"""The files of a transformers folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from vltk.batches.tokenizer import Tokenizer
from vltk.convert.names import Tensors
from vltk.errors import UsageError
from vltk.features.checkpoint import WEIGHTS
from vltk.features.preprocessing import FILTERS, PROCESSOR, Preprocessing
from vltk.nn.embedders import Standardiser
from vltk.nn.layers import Shape
from vltk.store.files import write_text
from vltk.systems.system import System
from vltk.train.saved import write_tensors

PADS, UNKNOWNS = ("[PAD]", "<pad>"), ("[UNK]", "<unk>")


@dataclass(frozen=True)
class Exported:
    config: dict[str, Any]
    tensors: Tensors
    processor: dict[str, Any] | None = None
    left_out: str | None = None  # what transformers has no place for

    def save(self, folder: Path, model: System, notes: Mapping[str, Any]) -> None:
        """`notes` go into the config, where transformers keeps them and `vltk import` finds them."""
        backend, tokens = _framed(model.tokenizer, self.config.get("text_config", self.config)["vocab_size"])
        inputs = ["input_ids", *["token_type_ids"] * ("type_vocab_size" in self.config), "attention_mask"]
        files = {
            "config.json": self.config | {"dtype": "float32", "vltk": notes},
            "tokenizer_config.json": tokens
            | {
                "tokenizer_class": "PreTrainedTokenizerFast",  # which follows tokenizer.json to the letter
                "model_max_length": model.preset.max_tokens,
                "model_input_names": inputs,
                "split_special_tokens": True,
            },
        } | ({PROCESSOR: self.processor} if self.processor else {})
        for name, settings in files.items():
            write_text(folder / name, json.dumps(settings, indent=2) + "\n")
        write_text(folder / "tokenizer.json", backend.to_str())
        # Copies, since the parts of a fused projection share their memory.
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def no_counterpart(name: str, reason: str, cure: str) -> UsageError:
    return UsageError(f"This model cannot be saved as transformers' {name}, since {reason}: {cure}.")


def reading_raw_features(state: Mapping[str, Tensor], standardise: Standardiser) -> Tensors:
    """The weights, with the standardiser folded into the layer that reads the features."""
    weight, bias = (f"region_embedder.features.{kind}" for kind in ("weight", "bias"))
    return {
        **state,
        weight: state[weight] * standardise.scale,
        bias: state[bias] + state[weight] @ standardise.shift,
    }


def encoder_config(shape: Shape) -> dict[str, Any]:
    return {
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.inner,
        "hidden_act": shape.activation,
        "layer_norm_eps": shape.eps,
    }


def pixel_config(pixels: Preprocessing) -> dict[str, Any]:
    steps = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
    colours = {"do_convert_rgb": True, "image_mean": pixels.mean, "image_std": pixels.std}
    return steps | colours | {"resample": FILTERS.index(pixels.filter)}


def _framed(tokenizer: Tokenizer, vocabulary: int) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """A backend that adds the start and the end itself, and the special tokens as transformers names them."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    ids = {"[CLS]": tokenizer.start_id, "[SEP]": tokenizer.end_id, "[MASK]": tokenizer.mask_id}
    backend.add_special_tokens([name for name, i in ids.items() if tokenizer.known_size <= i < vocabulary])
    start, end, mask = map(backend.id_to_token, ids.values())
    backend.post_processor = TemplateProcessing(
        single=[start, "$A", end],
        pair=[start, "$A", end, "$B:1", f"{end}:1"],
        special_tokens=[(start, tokenizer.start_id), (end, tokenizer.end_id)],
    )
    pad, unknown = (
        next((name for name in choices if backend.token_to_id(name) is not None), None)
        for choices in (PADS, UNKNOWNS)
    )
    tokens = {
        "bos": start,
        "cls": start,
        "eos": end,
        "sep": end,
        "mask": mask,
        "unk": unknown,
        "pad": pad or end,
    }
    return backend, {f"{role}_token": token for role, token in tokens.items() if token}

"""Checkpoints as the authors of UNITER, VILLA, LXMERT, Oscar and VinVL released them.

They are torch's pickles, of which only tensors are read. Sizes are told from their shapes.
"""

import pickle
import re
import struct
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
from tokenizers.implementations import BertWordPieceTokenizer
from torch import Tensor

from vltk.batches.tokenizer import SPECIAL_TOKENS, Tokenizer
from vltk.convert.source import Source
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint, joint_hash
from vltk.store.files import sha256_of

# A tensor that only this system has.
SIGNS = {
    "uniter": "img_embeddings.img_linear.weight",
    "oscar": "img_embedding.weight",
    "lxmert": "encoder.visn_fc.visn_fc.weight",
}
TOKENIZERS = {30522: "google-bert/bert-base-uncased", 28996: "google-bert/bert-base-cased"}  # by size
VOCABULARY = "vocab.txt"
HEAD_SIZE = 64  # in every released model
LAYERS = {"num_hidden_layers": "layer", "l_layers": "layer", "r_layers": "r_layers", "x_layers": "x_layers"}
# Sizes by their names in transformers' configs, each with the tensor and the axis that show it.
SHAPES = {
    "vocab_size": ("embeddings.word_embeddings", 0),
    "hidden_size": ("embeddings.word_embeddings", 1),
    "max_position_embeddings": ("embeddings.position_embeddings", 0),
    "type_vocab_size": ("embeddings.token_type_embeddings", 0),
    "intermediate_size": ("encoder.layer.0.intermediate.dense", 0),
}
LXMERT_SHAPES = {
    "visual_feat_dim": ("encoder.visn_fc.visn_fc", 1),
    "visual_pos_dim": ("encoder.visn_fc.box_fc", 1),
    "num_object_labels": ("obj_predict_head.decoder_dict.obj", 0),
    "num_attr_labels": ("obj_predict_head.decoder_dict.attr", 0),
    "num_qa_labels": ("answer_head.logit_fc.3", 0),
}
USUAL = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "task_mask_lm": True, "task_matched": True}


class AuthorsSource(Source):
    """A folder's config.json is read only if `is_described`: a lone file may lie beside anything."""

    def __init__(self, file: Path, is_described: bool) -> None:
        self.file, self.name, self._taken = file, str(file.parent if is_described else file), set()
        self.checkpoint = Checkpoint(str(file.parent))
        self.stated = self.checkpoint.settings("config.json") if is_described else {}
        self._files = [file, file.with_name(VOCABULARY), *[file.with_name("config.json")] * is_described]
        self.family = next((family for family, sign in SIGNS.items() if self.has(sign)), "")
        if not self.family:
            raise UsageError(
                f"{file} holds pickled weights, of which vltk imports only those of UNITER, VILLA, LXMERT, "
                "Oscar and VinVL: save any other model with `save_pretrained`, and name that folder."
            )
        if self.family == "oscar" and self.size("cls.seq_relationship", 0) == 3:
            self.family = "vinvl"

    @cached_property
    def config(self) -> dict[str, Any]:
        sizes = {name: self.size(*place) for name, place in (SHAPES | LXMERT_SHAPES).items()}
        if missing := [module for name, (module, _) in SHAPES.items() if not sizes[name]]:
            raise self.mismatch(f"has no matrix {missing[0]}.weight")
        for name, stack in LAYERS.items():
            numbers = (re.match(rf"encoder\.{stack}\.(\d+)\.", one) for one in self._tensors)
            sizes[name] = len({number[1] for number in numbers if number})
        return (
            USUAL | {"num_attention_heads": max(sizes["hidden_size"] // HEAD_SIZE, 1)} | self.stated | sizes
        )

    @property
    def fingerprint(self) -> str:
        return joint_hash([sha256_of(path) for path in self._files if path.is_file()])[:32]

    @property
    def tokenizer_name(self) -> str:
        if self._vocabulary:
            return str(self.file.parent)
        if (size := self.config["vocab_size"]) not in TOKENIZERS:
            raise UsageError(
                f"{self.name} has a vocabulary of {size:,} tokens, which is not BERT's: put its "
                f"{VOCABULARY} beside it."
            )
        return TOKENIZERS[size]

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        """The one beside the file, unless its size shows it to be another model's."""
        path = self.file.with_name(VOCABULARY)
        pieces = path.read_text("utf-8-sig", "replace").rstrip("\n").split("\n") if path.is_file() else []
        fits = len(pieces) == self.config["vocab_size"] and set(SPECIAL_TOKENS) <= set(pieces)
        return {piece: number for number, piece in enumerate(pieces)} if fits else {}

    def _load_tokenizer(self) -> Tokenizer:
        if not self._vocabulary:
            return super()._load_tokenizer()
        pieces = BertWordPieceTokenizer(self._vocabulary, lowercase="A" not in self._vocabulary)
        return Tokenizer(tokenizers.Tokenizer.from_str(pieces.to_str()))

    def mismatch(self, finding: str) -> VltkError:
        return VltkError(f"{self.name} {finding}: it is not the model that {self.family}'s authors released.")

    def _load(self) -> Mapping[str, Tensor]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about the protocols of old pickles
                saved = torch.load(self.file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"{self.file} is damaged, or holds more than tensors, which could run code: download it "
                "again, or save only the model's `state_dict()`."
            ) from error
        except (RuntimeError, OSError, EOFError, ValueError, LookupError, struct.error) as error:
            raise VltkError(f"{self.file} is damaged, or is no checkpoint: download it again.") from error
        is_flat = isinstance(saved, Mapping) and all(isinstance(one, Tensor) for one in saved.values())
        if not is_flat:
            raise UsageError(f"{self.file} holds more than weights: save only the model's `state_dict()`.")
        return {str(name).removeprefix("module."): tensor for name, tensor in saved.items()}

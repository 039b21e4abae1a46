"""Starting a system from the pretrained models that `text_tower` and `vision_tower` name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import families, wrapped
from vltk.convert.families import Tower
from vltk.convert.names import copy_into
from vltk.convert.source import Source
from vltk.convert.t5 import t5
from vltk.errors import UsageError
from vltk.features.backbone import hub_name
from vltk.features.checkpoint import Checkpoint
from vltk.systems.designs import Design
from vltk.systems.presets import OWN_TOKENIZER, Preset, Socket
from vltk.systems.system import System


@dataclass(frozen=True)
class Towers:
    by_setting: dict[str, Tower]
    preset: Preset  # with their sizes

    @classmethod
    def open(cls, preset: Preset, chosen: Mapping[str, int]) -> Self:
        """`chosen` are the depths and the image size that were asked for in place of the towers' own."""
        towers: dict[str, Tower] = {}
        decided: dict[str, Any] = {}
        for setting, name in preset.towers.items():
            socket = preset.sockets[setting]
            tower = towers[setting] = _open(setting, name, socket, chosen.get("image_size"))
            for size, value in (tower.sizes | {"tokenizer": name}).items():
                if not (own := socket.settings.get(size)):
                    continue
                if size == "layers" and own in chosen:
                    value = _depth(tower, own, chosen[own])
                if decided.setdefault(own, value) != value:
                    raise UsageError(
                        f"The towers differ in {own} ({decided[own]} and {value}), and this system "
                        "has but one: choose two that agree."
                    )
        if decided.get("image_size", 1) % decided.get("patch_size", 1):
            raise UsageError(
                f"image_size must be a multiple of the tower's {decided['patch_size']}-pixel patches."
            )
        return cls(towers, replace(preset, **decided))

    @property
    def design(self) -> Design:
        designs: dict[str, Any] = {
            name.removesuffix("_tower"): one.design for name, one in self.by_setting.items()
        }
        return Design(**designs)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.by_setting["text_tower"].tokenizer if "text_tower" in self.by_setting else None

    def load_into(self, model: System) -> None:
        for setting, tower in self.by_setting.items():
            load_tower(model, tower, model.preset.sockets[setting])


def load_tower(model: System, tower: Tower, socket: Socket) -> None:
    """Layers past the system's depth, and heads that it has no use for, are left out."""
    state, found = model.state_dict(), {}
    for name, tensor in tower.read().items():
        part, _, rest = name.partition(".")
        if (own := f"{socket.parts.get(part)}.{rest}") in state:
            if name == "embedder.segments.weight":  # further segments begin as copies
                tensor = tensor[torch.arange(len(state[own])) % len(tensor)]
            found[own] = tensor
    needed = tuple(f"{own}." for part, own in socket.parts.items() if part != "word_head")
    if missing := [name for name in state if name.startswith(needed) and name not in found]:
        raise tower.source.mismatch(f"has nothing for {missing[0]}")
    copy_into(state, found, tower.source)


def download_weights(preset: Preset) -> list[str]:
    """Cache all that a run with this preset reads from the Hub as it starts. Returns the models' names."""
    for tower in Towers.open(preset, {}).by_setting.values():
        tower.source.checkpoint.weight_files()
    if preset.text_tower or preset.tokenizer == OWN_TOKENIZER:
        return list(preset.towers.values())
    Tokenizer.load(preset.tokenizer)
    return [*preset.towers.values(), preset.tokenizer]


def _open(setting: str, name: str, socket: Socket, image_size: int | None) -> Tower:
    is_text = setting == "text_tower"
    source = Source(Checkpoint.named(name if is_text else hub_name(name)))
    if is_text and source.stated.get("is_decoder"):
        raise source.refusal("it is a decoder")
    if "t5" in socket.parts:
        if source.family != "t5":
            raise source.refusal("it is not a T5")
        return t5(source)
    if is_text and families.is_bert(source):
        return families.bert(source, masks=not socket.takes_any)
    if not is_text and families.is_vit(source):
        return families.vit(source, image_size)
    if source.family == "clip" and "first_norm" in socket.parts:
        return families.clip_vision(source, image_size)
    if not socket.takes_any:
        kinds = "BERT, RoBERTa or DistilBERT" if is_text else "ViT or DINOv2"
        raise UsageError(
            f"This system's own layers take the weights of {setting}, which must therefore be a {kinds} "
            f"in transformers' form. {name} is not: choose another, or use --arch clip."
        )
    if source.family == "clip":
        return families.clip_text(source) if is_text else families.clip_vision(source, image_size)
    return wrapped.text_tower(source) if is_text else wrapped.vision_tower(source, image_size)


def _depth(tower: Tower, setting: str, asked: int) -> int:
    if tower.design.library:
        raise UsageError(f"{tower.source.name} is used whole: leave out --set {setting}.")
    if asked > (most := tower.sizes["layers"]):
        raise UsageError(f"{setting} must be at most the {most} that {tower.source.name} has, not {asked}.")
    return asked

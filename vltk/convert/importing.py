"""What the importers of whole models share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert import counterpart
from vltk.convert.names import copy_into
from vltk.convert.source import Source
from vltk.nn.layers import initial_scale, initialise
from vltk.systems import find_system
from vltk.systems.system import System
from vltk.train.saved import Config


def imported_model(source: Source, config: Config, tokenizer: Tokenizer) -> System:
    """Each of their tensors has a place, and each of ours a source, but for the heads that they lack."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = config.build(tokenizer)
        initialise(model, initial_scale(model.preset.width))
    copy_into(model.state_dict(), counterpart(config.arch).read(source, model), source)
    source.require_all_taken()
    return model


def imported_settings(source: Source, positions: int, **sizes: Any) -> dict[str, Any]:
    """The published size's settings, with this model's own sizes and a rate that suits trained weights."""
    base = find_system(source.family).load().PRESETS["base"]
    max_tokens = notes_of(source).get("max_tokens", min(base.max_tokens, positions))
    rate = min(socket.rate for socket in base.sockets.values())
    return replace(
        base, tokenizer=source.tokenizer_name, max_tokens=max_tokens, learning_rate=rate, **sizes
    ).settings()


def notes_of(source: Source) -> Mapping[str, Any]:
    """What `vltk export` left in the config."""
    return source.stated.get("vltk", {})


def has_own_decoder(source: Source, decoder: str, words: str) -> bool:
    """Judged by the tensors, since releases of transformers disagree about what a config ties."""
    return source.has(decoder) and not torch.equal(source.take(decoder), source.take(words))


def require_gelu(source: Source) -> None:
    if (activation := source.config["hidden_act"]) != "gelu":
        raise source.refusal(f"its heads use {activation}, where vltk's use gelu")

"""Towers of any other architecture, which their own library goes on computing."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from vltk.batches.streams import Layout, Stream
from vltk.convert.families import Tower, pooling_of, square_pixels
from vltk.convert.names import Tensors
from vltk.convert.source import Source
from vltk.features.preprocessing import Preprocessing
from vltk.features.pretrained import load_timm, load_transformers
from vltk.nn.library import LibraryText, LibraryVision, Wrapper
from vltk.systems.designs import TextDesign, VisionDesign

CPU = torch.device("cpu")
UNNEEDED = ("id2label", "label2id", "_name_or_path", "auto_map", "dtype")  # in a config
UNSIZED = {"heads": 1, "layers": 1}  # settings that mean nothing for such a tower


def text_tower(source: Source) -> Tower:
    config, library = source.config, _transformers(source)
    if "vocab_size" not in config or config.get("is_encoder_decoder"):
        raise source.refusal("it is not a text encoder")
    tokenizer, pooling = source.tokenizer(config["vocab_size"], masks=False), pooling_of(source)
    width = _width(source, "text", lambda: LibraryText(library, 0, False), tokenizer.encode(["a"], 3))
    # Those that count positions from the padding id have two fewer than they state.
    positions = config.get("max_position_embeddings", 514) - 2
    design = TextDesign(
        library=library, vocabulary=config["vocab_size"], positions=positions, pooling=pooling
    )

    def read() -> Tensors:
        return _tensors(load_transformers(source.checkpoint, "AutoModel", CPU, torch.float32))

    return Tower(source, UNSIZED | {"width": width}, design, read, tokenizer)


def vision_tower(source: Source, image_size: int | None) -> Tower:
    checkpoint, is_timm = source.checkpoint, "architecture" in source.stated
    if is_timm:
        pixels = square_pixels(source, Preprocessing.of_timm(checkpoint, image_size), None)
        library = _timm(source, pixels.side)
    elif "vocab_size" in source.config:
        raise source.refusal("it is not an image encoder")
    else:
        pixels = square_pixels(source, Preprocessing.published_with(checkpoint), image_size)
        library = _transformers(source)
    side = pixels.side
    blank = Stream(torch.zeros(1, 3 * side**2, dtype=torch.uint8), Layout([1]))
    width = _width(
        source, f"an image of {side} pixels", lambda: LibraryVision(library, 0, False, pixels), blank
    )

    def read() -> Tensors:
        if is_timm:
            return _tensors(load_timm(checkpoint, (side, side), CPU))
        return _tensors(load_transformers(checkpoint, "AutoModel", CPU, torch.float32))

    sizes = UNSIZED | {"width": width, "image_size": side, "patch_size": side}
    return Tower(source, sizes, VisionDesign(library=library, preprocessing=pixels), read)


def _transformers(source: Source) -> dict[str, Any]:
    config = {name: value for name, value in source.config.items() if name not in UNNEEDED}
    if "mask_ratio" in config:  # an autoencoder would hide patches at random
        config["mask_ratio"] = 0.0
    return {"name": "transformers", "version": version("transformers"), "config": config}


def _timm(source: Source, side: int) -> dict[str, Any]:
    import timm

    stated = source.stated
    if not timm.is_model(architecture := stated["architecture"]) or ":" in architecture:
        raise source.refusal(f"timm has no architecture {architecture}")
    arguments = dict(stated.get("model_args", {}))
    if stated.get("pretrained_cfg", stated).get("fixed_input_size"):
        arguments["img_size"] = side
    return {"name": "timm", "version": version("timm"), "architecture": architecture, "arguments": arguments}


@torch.no_grad()
def _width(source: Source, what: str, build: Callable[[], Wrapper], trial: Stream) -> int:
    """Found by running it once. A model that cannot run is refused here."""
    try:
        return build().eval()(trial, torch.float32).shape[1]
    except (ValueError, TypeError, AttributeError, RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise source.refusal(f"it does not turn {what} into a vector ({reason})") from error


def _tensors(network: nn.Module) -> Tensors:
    return {f"stack.network.{name}": tensor for name, tensor in network.state_dict().items()}

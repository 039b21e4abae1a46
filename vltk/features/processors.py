"""Following any transformers image processor: its settings are read, and checked against its own output."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.pixels import PixelBatches
from vltk.features.preprocessing import Preprocessing, image_settings
from vltk.features.pretrained import quiet_transformers, refusal

CONVNEXT_SQUASHES_FROM = 384


def load_processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoImageProcessor

    image_settings(checkpoint)  # which downloads them
    folder = checkpoint.file("config.json").parent  # some processors are known only by their model's type
    with quiet_transformers():
        try:
            return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise refusal(checkpoint, error) from error


def measured_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    processor = load_processor(checkpoint)

    def processed(image: np.ndarray) -> np.ndarray:
        """[height, width, 3]. A video's processor takes the image for a clip of one frame."""
        try:
            pixels = processor(Image.fromarray(image), return_tensors="pt")["pixel_values"]
            return pixels.reshape(-1, 3, *pixels.shape[-2:])[0].permute(1, 2, 0).double().numpy()
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise refusal(checkpoint, error) from error

    # Processors scale, shift and order the channels in many ways, and three plain colours tell which.
    black, white, red = (
        processed(np.full((64, 64, 3), colour, np.uint8))[0, 0] for colour in (0, 255, (255, 0, 0))
    )
    std = 1 / (white - black)
    mean, std = (tuple(values.round(6).tolist()) for values in (-black * std, std))
    if found := Preprocessing.sized_as(with_usual_names(processor), mean, std):
        is_torch = getattr(processor, "backend", "pil") != "pil" and found.filter in ("bilinear", "bicubic")
        found = replace(found, bgr=bool(red[2] != black[2]), resizer="torch" if is_torch else "pillow")
        blocks = np.random.default_rng(0).integers(0, 256, (23, 31, 3), np.uint8).repeat(13, 0).repeat(13, 1)
        [ours] = PixelBatches(found, torch.device("cpu"), torch.float32).prepare([blocks]).numpy()
        theirs = processed(blocks)
        if ours.shape == theirs.shape and np.abs((ours - theirs) * std).mean() < 0.5 / 255:
            return found
    raise UsageError(
        f"The image processor of {checkpoint.name} does something other than resize, crop the centre and "
        "normalise, which is all that vltk follows: choose another model."
    )


def with_usual_names(processor: Any) -> dict[str, Any]:
    """Some families state the size after the crop, and the share of the resized image that it keeps."""
    settings = processor.to_dict()
    size = {name: length for name, length in dict(settings.get("size") or {}).items() if length}
    family = type(processor).__name__
    share = 224 / 256 if family.startswith("Levit") else settings.get("crop_pct")
    if share and (side := size.get("shortest_edge")):
        square = {"height": side, "width": side}
        size = {"shortest_edge": int(side / share)}
        if family.startswith("ConvNext"):
            settings |= {"do_center_crop": True, "crop_size": square}
            size = square if side >= CONVNEXT_SQUASHES_FROM else size
    return settings | {"size": size}

"""The weights of torchvision's models: one file each, published or the user's own."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision import models

from vltk.errors import UsageError, VltkError
from vltk.progress import say


def published_weights(name: str) -> Path:
    """In torch's own cache, where torchvision would put them."""
    url = models.get_model_weights(name).DEFAULT.url
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not file.is_file():
        say(f"Downloading {name}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(file), file.stem.rpartition("-")[2], progress=False)
        except (OSError, RuntimeError) as error:
            raise VltkError(
                f"Could not download {url}: check the connection, or give --model a copy of that file."
            ) from error
    return file


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """torch's restricted reader builds tensors and plain containers, and refuses anything else."""
    try:
        saved = (
            load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        )
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise UsageError(
            f"{file} is a file that is damaged or holds more than tensors, and vltk never runs pickled code: "
            "give --model a torchvision model's saved `state_dict()`, or a transformers model's folder."
        ) from error
    if isinstance(saved, dict) and isinstance(saved.get("model"), dict):  # as torchvision's trainer saves it
        saved = saved["model"]
    entries = saved.items() if isinstance(saved, dict) else ()
    return {str(name): value for name, value in entries if isinstance(value, Tensor)}

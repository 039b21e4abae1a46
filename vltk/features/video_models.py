"""torchvision's and transformers' video models, each behind its own library's preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import models

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.frame import READS_CLASS_TOKEN, TORCHVISION_MODELS
from vltk.features.pixels import turn_on
from vltk.features.pretrained import (
    counting_flops,
    in_precision,
    load_transformers,
    quiet_transformers,
    refusal,
)
from vltk.features.processors import load_processor
from vltk.features.torchvision_files import published_weights, read_state_dict
from vltk.store.files import sha256_of

HEADS = ("fc", "head", "classifier")  # what torchvision calls the part that gives class scores
VIDEO_PROCESSOR = "video_preprocessor_config.json"
USUAL_WINDOW_SECONDS = 2  # for a transformers model, whose files do not give its frame rate


@dataclass(frozen=True)
class VideoNetwork:
    prepare: Callable[[np.ndarray], Tensor]  # an RGB frame to [3, height, width]
    forward: Callable[[Tensor], Tensor]  # [1, frames, 3, height, width] to [1, width]
    device: torch.device
    dtype: torch.dtype

    @torch.inference_mode()
    def __call__(self, window: Tensor) -> np.ndarray:
        with turn_on(self.device), in_precision(self.device, self.dtype):
            return self.forward(window[None].to(self.device))[0].float().cpu().numpy()


@dataclass(frozen=True)
class TorchvisionModel:
    """Its vector is what its classifier reads."""

    name: str
    architecture: str
    file: Path
    window: int
    fps: float

    def weights_hash(self) -> str:
        return sha256_of(self.file)

    def load(self, device: torch.device, dtype: torch.dtype) -> VideoNetwork:
        model = headless(self.architecture)
        model.load_state_dict(without_head(read_state_dict(self.file)))
        model.eval().requires_grad_(False).to(device)
        transform = models.get_model_weights(self.architecture).DEFAULT.transforms()
        return VideoNetwork(
            lambda frame: transform(torch.from_numpy(frame).permute(2, 0, 1)[None])[:, 0],
            # Channels last, which the convolutions then keep, is the faster layout.
            lambda clip: model(clip.transpose(1, 2).contiguous(memory_format=torch.channels_last_3d)),
            device,
            dtype,
        )


@dataclass(frozen=True)
class TransformersModel:
    """Its vector is the last layer's class token, or the mean of its tokens if it has none."""

    name: str
    window: int
    fps: float

    def weights_hash(self) -> str:
        return Checkpoint(self.name).weights_hash()

    def load(self, device: torch.device, dtype: torch.dtype) -> VideoNetwork:
        checkpoint = Checkpoint(self.name)
        model: Any = load_transformers(checkpoint, "AutoModel", device, torch.float32)
        processor, kind = video_processor(checkpoint), model.config.model_type
        options = {"skip_predictor": True} if kind == "vjepa2" else {}

        def prepare(frame: np.ndarray) -> Tensor:
            [clips] = processor([frame], input_data_format="channels_last", return_tensors="pt").values()
            return clips[0, 0]

        def forward(clip: Tensor) -> Tensor:
            tokens = model(clip, **options).last_hidden_state.float()
            return tokens[:, 0] if READS_CLASS_TOKEN[kind] else tokens.mean(1)

        return VideoNetwork(prepare, forward, device, dtype)


VideoModel = TorchvisionModel | TransformersModel


def find_video_model(name: str) -> VideoModel:
    if (path := Path(name).expanduser()).is_file():
        architecture, file = architecture_of(path), path.resolve()
        return TorchvisionModel(str(file), architecture, file, *TORCHVISION_MODELS[architecture])
    if name in TORCHVISION_MODELS:
        return TorchvisionModel(name, name, published_weights(name), *TORCHVISION_MODELS[name])
    checkpoint = Checkpoint.named(name)
    config = checkpoint.settings("config.json")
    window = config.get("num_frames") or config.get("frames_per_clip") or 16
    return TransformersModel(checkpoint.name, window, window / USUAL_WINDOW_SECONDS)


def measure(model: VideoModel, window: int) -> tuple[int, float]:
    """The vector's width and a window's FLOPs, from one run. A window that it cannot take is refused here."""
    network = model.load(torch.device("cpu"), torch.float32)
    try:
        with counting_flops() as counter:
            vector = network(torch.stack([network.prepare(np.zeros((240, 320, 3), np.uint8))] * window))
    except (ValueError, TypeError, RuntimeError) as error:
        if window == model.window:
            raise refusal(Checkpoint(model.name), error) from error
        raise UsageError(
            f"{model.name} cannot take {window} frames: leave out --window, for its own {model.window}."
        ) from error
    return len(vector), counter.get_total_flops()


def video_processor(checkpoint: Checkpoint) -> Any:
    """Older checkpoints come with an image processor that takes clips."""
    if not checkpoint.has(VIDEO_PROCESSOR):
        return load_processor(checkpoint)
    from transformers import AutoVideoProcessor

    with quiet_transformers():
        try:
            return AutoVideoProcessor.from_pretrained(
                checkpoint.folder(), trust_remote_code=False, local_files_only=True, do_sample_frames=False
            )
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise refusal(checkpoint, error) from error


def headless(architecture: str) -> torch.nn.Module:
    model = models.get_model(architecture, weights=None)
    setattr(model, next(name for name in HEADS if hasattr(model, name)), torch.nn.Identity())
    return model


def without_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] not in HEADS}


def architecture_of(file: Path) -> str:
    """By the names and shapes of its tensors."""
    shapes = {name: tensor.shape for name, tensor in without_head(read_state_dict(file)).items()}
    for architecture in TORCHVISION_MODELS:
        with torch.device("meta"):
            if shapes == {name: tensor.shape for name, tensor in headless(architecture).state_dict().items()}:
                return architecture
    raise UsageError(
        f"{file} is a file, but holds none of torchvision's {', '.join(TORCHVISION_MODELS)}: "
        "give --model the folder of a timm or transformers model."
    )

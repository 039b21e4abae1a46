"""`--features audio`: the last states of wav2vec 2.0, or a model like it, for a video's sound."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.interface import Cost, Extent, Plan
from vltk.features.preprocessing import PROCESSOR
from vltk.features.spans import checked_rate, details_of_timed_rows

if TYPE_CHECKING:
    import torch

    from vltk.features.audio_extractor import AudioExtractor

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
CONVOLUTION_FLOPS = 1e8  # for a state, in the front end that these models share


@dataclass(frozen=True)
class AudioPlan(Plan):
    checkpoint: Checkpoint
    fps: float | None  # rows a second, if states are averaged
    rate: int  # samples a second
    normalises: bool
    stride: int  # samples from one state to the next
    field: int  # samples that make one state
    width: int
    state_flops: float

    @property
    def media(self) -> str:
        return "video"

    @property
    def usual_precision(self) -> str:
        """In bf16 some of wav2vec 2.0's states keep a cosine of only 0.8 to their true values."""
        return "fp32"

    @property
    def row_seconds(self) -> float:
        return 1 / self.fps if self.fps else self.stride / self.rate

    @property
    def options(self) -> dict[str, Any]:
        return {"model": self.checkpoint.name} | ({"fps": self.fps} if self.fps else {})

    @property
    def details(self) -> dict[str, Any]:
        preprocessing = {"sampling_rate": self.rate, "normalise": self.normalises}
        return details_of_timed_rows(self.width, self.row_seconds) | {"preprocessing": preprocessing}

    def weights_hash(self) -> str:
        return self.checkpoint.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        states = extent.duration * self.rate / self.stride
        return Cost(max(extent.duration / self.row_seconds, 1), states * self.state_flops)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "AudioExtractor":
        from vltk.features.audio_extractor import AudioExtractor

        return AudioExtractor(self, device, dtype)


def plan(model: str | None = None, fps: float | None = None) -> AudioPlan:
    checkpoint = Checkpoint.named(model or DEFAULT_MODEL)
    match config := checkpoint.settings("config.json"):
        case {
            "conv_kernel": list(kernels),
            "conv_stride": list(strides),
            "hidden_size": int(width),
            "num_hidden_layers": int(layers),
        } if not config.get("add_adapter"):
            field = 1 + sum((kernel - 1) * math.prod(strides[:n]) for n, kernel in enumerate(kernels))
        case _:
            raise UsageError(
                f"{checkpoint.name} does not read a waveform as wav2vec 2.0, HuBERT and WavLM do: "
                "choose one of those."
            )
    settings = checkpoint.settings(PROCESSOR)
    rate, stride = settings.get("sampling_rate", 16_000), math.prod(strides)
    if fps is not None and checked_rate(fps) > rate / stride:
        raise UsageError(f"{checkpoint.name} gives {rate / stride:g} states a second: lower --fps.")
    flops = CONVOLUTION_FLOPS + 28 * layers * width**2
    normalises = settings.get("do_normalize", True)
    return AudioPlan(checkpoint, fps and float(fps), rate, normalises, stride, field, width, flops)

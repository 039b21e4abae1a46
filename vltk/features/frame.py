"""`--features frame`: an image backbone on a video's frames, or a video model on windows of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError, unknown
from vltk.features import grid as grids
from vltk.features.backbone import hub_name
from vltk.features.checkpoint import Checkpoint
from vltk.features.interface import Cost, Extent, Plan
from vltk.features.spans import checked_rate, details_of_timed_rows, row_count, timed_details

if TYPE_CHECKING:
    import torch

    from vltk.features.frame_extractor import FrameExtractor, WindowExtractor
    from vltk.features.region import RegionPlan
    from vltk.features.video_models import VideoModel

DEFAULT_FPS = 1.0
DECODERS = ("pyav", "decord")
LONGEST_WINDOW = 256
DECODING_FLOPS = 4e4  # what a second of video costs for each of its pixels, as a model's arithmetic would

# torchvision's video models, with the frames in a window and the rate at which they were evaluated.
# S3D was evaluated on whole clips: its window is the one that video-language systems use.
TORCHVISION_MODELS = (
    dict.fromkeys(("r3d_18", "mc3_18", "r2plus1d_18", "s3d"), (16, 15.0))
    | dict.fromkeys(("mvit_v1_b", "mvit_v2_s"), (16, 7.5))
    | dict.fromkeys(("swin3d_t", "swin3d_s", "swin3d_b"), (32, 15.0))
)
# transformers' video models, and whether their classifiers read a class token or the mean of all.
READS_CLASS_TOKEN = {"videomae": False, "vjepa2": False, "timesformer": True, "vivit": True}


@dataclass(frozen=True)
class VideoPlan(Plan):
    fps: float
    decoder: str

    @property
    def media(self) -> str:
        return "video"

    def own_options(self) -> dict[str, Any]:
        return {"fps": self.fps} | ({"decoder": self.decoder} if self.decoder != DECODERS[0] else {})

    def cost_of(self, extent: Extent, row_seconds: float, each: Cost) -> Cost:
        count = row_count(extent.duration, row_seconds)
        decoding = extent.duration * extent.height * extent.width * DECODING_FLOPS
        return Cost(count * each.rows, count * each.flops + decoding)


@dataclass(frozen=True)
class FramePlan(VideoPlan):
    image: "grids.GridPlan | RegionPlan"

    @property
    def options(self) -> dict[str, Any]:
        return self.image.options | self.own_options()

    @property
    def details(self) -> dict[str, Any]:
        return timed_details(self.image.details, 1 / self.fps)

    def weights_hash(self) -> str:
        return self.image.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        return self.cost_of(extent, 1 / self.fps, self.image.cost(extent))

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "FrameExtractor":
        from vltk.features.frame_extractor import FrameExtractor

        return FrameExtractor(self, self.image.load(device, dtype))


@dataclass(frozen=True)
class WindowPlan(VideoPlan):
    model: "VideoModel"
    window: int  # frames
    width: int
    flops: float  # for a window

    @property
    def options(self) -> dict[str, Any]:
        return {"model": self.model.name, "window": self.window} | self.own_options()

    @property
    def details(self) -> dict[str, Any]:
        return details_of_timed_rows(self.width, self.window / self.fps)

    def weights_hash(self) -> str:
        return self.model.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        return self.cost_of(extent, self.window / self.fps, Cost(1, self.flops))

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "WindowExtractor":
        from vltk.features.frame_extractor import WindowExtractor

        return WindowExtractor(self, self.model.load(device, dtype))


def plan(
    model: str | None = None,
    image_size: int | None = None,
    grid: str | int | None = None,
    fps: float | None = None,
    window: int | None = None,
    decoder: str = DECODERS[0],
    classes: bool = False,
) -> Plan:
    rows = _plan_rows(model, image_size, grid, fps, window, decoder)
    if not classes:
        return rows
    from vltk.features.classes import ClassesPlan

    return ClassesPlan.over(rows)


def _plan_rows(
    model: str | None,
    image_size: int | None,
    grid: str | int | None,
    fps: float | None,
    window: int | None,
    decoder: str,
) -> VideoPlan:
    fps = None if fps is None else checked_rate(fps)
    if decoder not in DECODERS:
        raise unknown("decoder", decoder, DECODERS)
    if decoder == "decord":
        from vltk.media.decord_frames import require_decord

        require_decord()
    if not (model and is_video_model(model)):
        if window is not None:
            raise UsageError("--window needs a video model: add one, such as --model r2plus1d_18.")
        return FramePlan(
            fps or DEFAULT_FPS, decoder, grids.plan(model, image_size, 1 if grid is None else grid)
        )

    if image_size is not None or grid is not None:
        raise UsageError(f"{model} gives one vector at its own size: leave out --image-size and --grid.")
    if window is not None and not 1 <= window <= LONGEST_WINDOW:
        raise UsageError(f"--window must be from 1 to {LONGEST_WINDOW} frames, not {window}.")
    from vltk.features.video_models import find_video_model, measure

    found = find_video_model(model)
    window = window or found.window
    return WindowPlan(fps or found.fps, decoder, found, window, *measure(found, window))


def is_video_model(name: str) -> bool:
    """A file can only be a torchvision model's: the other libraries save folders."""
    if name in TORCHVISION_MODELS or Path(name).expanduser().is_file():
        return True
    return Checkpoint.named(hub_name(name)).settings("config.json").get("model_type") in READS_CLASS_TOKEN

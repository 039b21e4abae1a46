"""`--features region`: which boxes are kept, and what describes them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from vltk.errors import UsageError
from vltk.features.backbone import Backbone
from vltk.features.checkpoint import joint_hash
from vltk.features.detectors import Detector, Selection, find_detector
from vltk.features.frame import DECODERS, FramePlan
from vltk.features.grid import DEFAULT_MODEL as DEFAULT_BACKBONE
from vltk.features.images import ImageExtractor
from vltk.features.interface import Cost, Extent, Plan
from vltk.features.spans import checked_rate

if TYPE_CHECKING:
    import torch

DEFAULT_MODEL = "facebook/detr-resnet-50"
DEFAULT_REGIONS = 36
MOST_ABOVE_THRESHOLD = 100
POOLED_IMAGE_SIZE = 800  # for a backbone that has no detector to follow


@dataclass(frozen=True)
class RegionPlan(Plan):
    detector: Detector | None  # None if the boxes are given and the backbone describes them
    selection: Selection | None  # None if the boxes are given
    regions: int | None  # with given boxes, None keeps them all
    backbone: Backbone | None = None  # describes the boxes in the detector's place
    crops: bool = False

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"regions": self.regions, "boxes": not self.selection}
        if self.backbone:
            options |= {
                "backbone": self.backbone.checkpoint.name,
                "image_size": self.backbone.preprocessing.side,
            }
        if self.detector:
            options |= {"model": self.detector.name, "image_size": self.detector.image_size}
        if self.selection and self.selection.threshold is not None:
            options |= {"threshold": self.selection.threshold, "min_regions": self.selection.least}
        return options | ({"crops": True} if self.crops else {})

    @property
    def details(self) -> dict[str, Any]:
        classes = [name for _, name in self.detector.classes] if self.detector else []
        width = self.backbone.width if self.backbone else self.detector and self.detector.width
        details = {"widths": {"features": width, "boxes": 4, "classes": len(classes)}, "classes": classes}
        return (
            details
            | {"attributes": []}
            | ({"preprocessing": self.detector.described_preprocessing()} if self.detector else {})
            | ({"backbone_preprocessing": self.backbone.preprocessing.described()} if self.backbone else {})
        )

    def weights_hash(self) -> str:
        models = (self.detector, self.backbone and self.backbone.checkpoint)
        return joint_hash([model.weights_hash() for model in models if model])

    def cost(self, extent: Extent) -> Cost:
        rows = self.regions or DEFAULT_REGIONS
        flops = self.detector.flops(extent[:2], detects=bool(self.selection)) if self.detector else 0
        if self.backbone:
            flops += self.backbone.flops(extent[:2]) * (rows if self.crops else 1)
        return Cost(rows, flops)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> ImageExtractor:
        finder = self.detector.load(self.selection, device, dtype) if self.detector else None
        if not self.backbone:
            assert finder
            return finder
        from vltk.features.region_backbone import DescribedRegions

        return DescribedRegions(finder, self.backbone.load(device, dtype), self.crops)


def plan(
    model: str | None = None,
    image_size: int | None = None,
    regions: int | None = None,
    threshold: float | None = None,
    min_regions: int | None = None,
    boxes: bool = False,
    backbone: str | None = None,
    crops: bool = False,
    fps: float | None = None,
) -> Plan:
    if fps is not None:
        if boxes:
            raise UsageError("--boxes does not apply with --fps: the boxes of a video's frames are detected.")
        each = plan(model, image_size, regions, threshold, min_regions, False, backbone, crops)
        return FramePlan(checked_rate(fps), DECODERS[0], cast(RegionPlan, each))
    check_numbers(regions, threshold, min_regions, boxes)
    backbone = backbone or (DEFAULT_BACKBONE if crops else None)
    if boxes and backbone:
        if model:
            raise UsageError(
                "--model does not apply with --boxes and a backbone, which leave it nothing to do."
            )
        alone = Backbone.named(backbone, image_size)
        return RegionPlan(
            None, None, regions, alone if crops else alone.seeing_all(image_size or POOLED_IMAGE_SIZE), crops
        )

    detector, selection = find_detector(model or DEFAULT_MODEL, image_size), None
    if not boxes:
        regions = regions or min(
            DEFAULT_REGIONS if threshold is None else MOST_ABOVE_THRESHOLD, detector.proposals
        )
        if regions > detector.proposals:
            raise UsageError(
                f"{detector.name} proposes {detector.proposals} regions an image: lower --regions."
            )
        selection = Selection(regions, threshold, min_regions or 1)
        if selection.least > regions:
            raise UsageError(f"--min-regions must be at most --regions, {regions}, not {min_regions}.")
    if not backbone and not detector.width:
        raise UsageError(f"{detector.name} has no map that vltk can pool: add --backbone {DEFAULT_BACKBONE}.")
    network = Backbone.named(backbone) if backbone else None
    if network and not crops:
        network = network.seeing_all(detector.image_size)
    return RegionPlan(detector, selection, regions, network, crops)


def check_numbers(regions: int | None, threshold: float | None, min_regions: int | None, boxes: bool) -> None:
    for option, count in (("--regions", regions), ("--min-regions", min_regions)):
        if count is not None and count < 1:
            raise UsageError(f"{option} must be at least 1, not {count}.")
    if threshold is None:
        if min_regions is not None:
            raise UsageError("--min-regions applies only with --threshold.")
    elif boxes:
        raise UsageError("--threshold does not apply with --boxes, which have no confidence.")
    elif not 0 <= threshold <= 1:
        raise UsageError(f"--threshold must be from 0 to 1, not {threshold}.")

"""`--features region`: which detector, which classes, and what it will cost."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from vltk.errors import UsageError
from vltk.features.checkpoint import WEIGHTS, Checkpoint
from vltk.features.interface import Cost, Extent, Extractor, Plan, Size
from vltk.features.preprocessing import Preprocessing
from vltk.store.files import sha256_of

if TYPE_CHECKING:
    import torch

DEFAULT_MODEL = "facebook/detr-resnet-50"
DEFAULT_REGIONS = 36
FEATURE_WIDTH = 2048
FLOPS_PER_PIXEL = {"resnet50": 165e3, "resnet101": 310e3, "resnet152": 460e3}
# COCO numbers its 80 classes from 1 to 90. No box has one of these ids, though some checkpoints name them.
UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
CONFIG_DEFAULTS: dict[str, Any] = {  # what transformers assumes where config.json is silent
    "num_queries": 100,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "position_embedding_type": "sine",
    "activation_function": "relu",
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
}


@dataclass(frozen=True)
class RegionPlan(Plan):
    checkpoint: Checkpoint
    preprocessing: Preprocessing
    backbone: str
    attention_heads: tuple[int, int]  # of the encoder and the decoder
    classes: tuple[tuple[int, str], ...]  # the detector's output and the name, for each class that is kept
    regions: int | None  # with given boxes, None keeps them all
    given_boxes: bool

    @property
    def options(self) -> dict[str, Any]:
        return {
            "model": self.checkpoint.name,
            "image_size": self.preprocessing.short_side,
            "regions": self.regions,
            "boxes": self.given_boxes,
        }

    @property
    def details(self) -> dict[str, Any]:
        return {
            "widths": {"features": FEATURE_WIDTH, "boxes": 4, "classes": len(self.classes)},
            "classes": [name for _, name in self.classes],
            "attributes": [],
            "preprocessing": asdict(self.preprocessing),
        }

    @property
    def rows(self) -> int:
        return self.regions or DEFAULT_REGIONS

    def weights_hash(self) -> str:
        return sha256_of(self.checkpoint.file(WEIGHTS))

    def input_size(self, size: Size) -> Size:
        return self.preprocessing.resized(size)

    def cost(self, extent: Extent) -> Cost:
        size = self.input_size(extent[:2])
        pixels = size[0] * size[1]
        transformer = 0 if self.given_boxes else 2e9 + 25e3 * pixels
        return Cost(self.rows, FLOPS_PER_PIXEL[self.backbone] * pixels + transformer)

    def load(self, device: "torch.device", dtype: "torch.dtype") -> Extractor:
        from vltk.features.region_extractor import RegionExtractor

        return RegionExtractor(self, device, dtype)


def plan(
    model: str | None = None, image_size: int | None = None, regions: int | None = None, boxes: bool = False
) -> RegionPlan:
    if regions is not None and regions < 1:
        raise UsageError(f"--regions must be at least 1, not {regions}.")
    checkpoint = Checkpoint.named(model or DEFAULT_MODEL)
    config = CONFIG_DEFAULTS | checkpoint.settings("config.json")
    backbone = backbone_of(checkpoint, config)
    if not boxes:
        queries = config["num_queries"]
        regions = regions or min(DEFAULT_REGIONS, queries)
        if regions > queries:
            raise UsageError(f"{checkpoint.name} proposes {queries} regions an image: lower --regions.")
    preprocessing = Preprocessing.published_with(checkpoint)
    return RegionPlan(
        checkpoint,
        preprocessing.with_short_side(image_size or preprocessing.short_side),
        backbone,
        (config["encoder_attention_heads"], config["decoder_attention_heads"]),
        trained_classes(config),
        regions,
        boxes,
    )


def backbone_of(checkpoint: Checkpoint, config: dict[str, Any]) -> str:
    """The ResNet of a DETR that `RegionExtractor` computes exactly. Any other model is refused."""
    backbone = config.get("backbone_config") or config
    if config.get("architectures") != ["DetrForObjectDetection"]:
        fault = f"is not a DETR object detector (its type is {config.get('model_type', 'not stated')})"
    elif backbone.get("backbone") not in FLOPS_PER_PIXEL or config.get("use_timm_backbone") is False:
        fault = f"has a backbone other than timm's {', '.join(FLOPS_PER_PIXEL)}"
    elif config.get("dilation") or backbone.get("output_stride") not in (None, 32):
        fault = "has a dilated backbone"
    elif (config["position_embedding_type"], config["activation_function"]) != ("sine", "relu"):
        fault = "departs from DETR's sine positions and ReLU"
    else:
        return backbone["backbone"]
    raise UsageError(f"{checkpoint.name} {fault}: region features need a model like {DEFAULT_MODEL}.")


def trained_classes(config: dict[str, Any]) -> tuple[tuple[int, str], ...]:
    names = {int(output): name for output, name in config["id2label"].items()}
    is_coco = len(names) == 91 and (names.get(1), names.get(90)) == ("person", "toothbrush")
    unused = UNUSED_COCO_IDS if is_coco else ()
    return tuple((output, name) for output, name in sorted(names.items()) if output not in unused)

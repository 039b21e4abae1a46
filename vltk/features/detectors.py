"""A pretrained object detector: which one, which classes, and what it will cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vltk.errors import UsageError
from vltk.features.backbone import RESNETS
from vltk.features.checkpoint import Checkpoint
from vltk.features.images import ImageExtractor
from vltk.features.interface import Size
from vltk.features.preprocessing import Preprocessing

if TYPE_CHECKING:
    import torch

Classes = tuple[tuple[int, str], ...]  # the detector's output and the name, for each class that is kept

DETR_BACKBONES = ("resnet50", "resnet101", "resnet152")
# COCO numbers its 80 classes from 1 to 90. No box has one of these ids, though some checkpoints name them.
UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
DETR_DEFAULTS: dict[str, Any] = {  # what transformers assumes where config.json is silent
    "num_queries": 100,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "position_embedding_type": "sine",
    "activation_function": "relu",
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
}


class Selection(NamedTuple):
    """Which regions are kept: the `most` confident, without those below `threshold`, but at `least` some."""

    most: int
    threshold: float | None = None
    least: int = 1

    def choose(self, confidence: "torch.Tensor") -> "torch.Tensor":
        best = confidence.argsort(descending=True, stable=True)[: self.most]
        if self.threshold is None:
            return best
        return best[: max(int((confidence >= self.threshold).sum()), self.least)]


@dataclass(frozen=True)
class Detector(ABC):
    name: str
    image_size: int
    classes: Classes
    proposals: int  # the most regions that it can give
    width: int | None  # of its features; None if it has no map to pool

    @abstractmethod
    def described_preprocessing(self) -> dict[str, Any]: ...

    @abstractmethod
    def flops(self, size: Size, detects: bool) -> float:
        """For an image of this size. With given boxes there may be less to do."""

    @abstractmethod
    def load(
        self, selection: Selection | None, device: "torch.device", dtype: "torch.dtype"
    ) -> ImageExtractor:
        """Without a `selection`, it pools the boxes that it is given."""

    def weights_hash(self) -> str:
        return Checkpoint(self.name).weights_hash()


@dataclass(frozen=True)
class PlainDetr(Detector):
    """A DETR that vltk's own layers compute exactly."""

    preprocessing: Preprocessing
    backbone: str
    attention_heads: tuple[int, int]  # of the encoder and the decoder

    def described_preprocessing(self) -> dict[str, Any]:
        return self.preprocessing.described()

    def flops(self, size: Size, detects: bool) -> float:
        height, width = self.preprocessing.resized(size)
        return RESNETS[self.backbone][1] * height * width + detects * (2e9 + 25e3 * height * width)

    def load(
        self, selection: Selection | None, device: "torch.device", dtype: "torch.dtype"
    ) -> ImageExtractor:
        from vltk.features.detr_extractor import DetrExtractor

        return DetrExtractor(self, selection, device, dtype)


def find_detector(name: str, image_size: int | None) -> Detector:
    path = Path(name).expanduser()
    if path.is_file() or (name.startswith("fasterrcnn") and not path.exists()):
        from vltk.features.faster_rcnn import find_faster_rcnn

        return find_faster_rcnn(name, image_size)
    checkpoint = Checkpoint.named(name)
    config = checkpoint.settings("config.json")
    if "model_type" not in config or not any(
        "ObjectDetection" in each for each in config.get("architectures") or ()
    ):
        raise UsageError(
            f"{checkpoint.name} is not an object detector (its type is "
            f"{config.get('model_type') or config.get('architecture', 'not stated')}): "
            "give it as --backbone, or use --features grid."
        )
    if plain := plain_detr(checkpoint, DETR_DEFAULTS | config, image_size):
        return plain
    from vltk.features.library_detector import measured_detector

    return measured_detector(checkpoint, image_size)


def plain_detr(checkpoint: Checkpoint, config: dict[str, Any], image_size: int | None) -> PlainDetr | None:
    backbone = config.get("backbone_config") or config
    is_plain = (
        config["architectures"] == ["DetrForObjectDetection"]
        and backbone.get("backbone") in DETR_BACKBONES
        and config.get("use_timm_backbone") is not False
        and not config.get("dilation")
        and backbone.get("output_stride") in (None, 32)
        and (config["position_embedding_type"], config["activation_function"]) == ("sine", "relu")
    )
    preprocessing = Preprocessing.plainly_stated(checkpoint) if is_plain else None
    if not preprocessing or preprocessing.crop:
        return None
    preprocessing = preprocessing.with_short_side(image_size or preprocessing.side)
    return PlainDetr(
        checkpoint.name,
        preprocessing.side,
        trained_classes(config["id2label"]),
        config["num_queries"],
        RESNETS[backbone["backbone"]][0],
        preprocessing,
        backbone["backbone"],
        (config["encoder_attention_heads"], config["decoder_attention_heads"]),
    )


def trained_classes(names_by_output: dict[Any, str]) -> Classes:
    names = {int(output): name for output, name in names_by_output.items()}
    is_coco = max(names) == 90 and (names.get(1), names.get(90)) == ("person", "toothbrush")
    unused = UNUSED_COCO_IDS if is_coco else ()
    return tuple((output, name) for output, name in sorted(names.items()) if output not in unused)

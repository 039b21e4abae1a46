"""Regions from torchvision's Faster R-CNN: a proposal's best class, refined box and box head output."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import models
from torchvision.ops import batched_nms, clip_boxes_to_image, remove_small_boxes

from vltk.errors import UsageError, unknown
from vltk.features.detectors import Detector, Selection, trained_classes
from vltk.features.images import OneByOne
from vltk.features.interface import Arrays, BadSample, Size
from vltk.features.pixels import turn_on
from vltk.features.pretrained import in_precision
from vltk.features.torchvision_files import published_weights, read_state_dict
from vltk.store.files import sha256_of

FLOPS_AT_800 = {  # for the estimate of time
    "fasterrcnn_resnet50_fpn": 270e9,
    "fasterrcnn_resnet50_fpn_v2": 560e9,
    "fasterrcnn_mobilenet_v3_large_fpn": 40e9,
    "fasterrcnn_mobilenet_v3_large_320_fpn": 40e9,
}
CLASS_SCORES = "roi_heads.box_predictor.cls_score.weight"
CLASS_NAMES = "classes.txt"
# How the SHA-256 of the published ResNet-50 weights begins. They were trained with no epsilon in their norms.
WITHOUT_EPSILON = "258fb6c6"


@dataclass(frozen=True)
class FasterRcnn(Detector):
    architecture: str
    file: Path
    long_side_limit: int = 0

    def described_preprocessing(self) -> dict[str, Any]:
        return {
            "min_size": self.image_size,
            "max_size": self.long_side_limit,
            "architecture": self.architecture,
        }

    def flops(self, size: Size, detects: bool) -> float:
        return FLOPS_AT_800[self.architecture] * (self.image_size / 800) ** 2

    def weights_hash(self) -> str:
        return sha256_of(self.file)

    def load(self, selection: Selection | None, device: torch.device, dtype: torch.dtype) -> "RcnnExtractor":
        return RcnnExtractor(self, selection, device, dtype)


class RcnnExtractor(OneByOne):
    def __init__(
        self, detector: FasterRcnn, selection: Selection | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.selection, self.device, self.dtype = selection, device, dtype
        self.outputs = torch.tensor([output for output, _ in detector.classes], device=device)
        self.model = build(detector.architecture, read_tensors(detector.file), detector.file).to(device)
        self.model.transform.min_size = (detector.image_size,)
        self.model.transform.max_size = detector.long_side_limit
        if detector.weights_hash().startswith(WITHOUT_EPSILON):
            for norm in self.model.modules():
                if isinstance(norm, torch.nn.BatchNorm2d):
                    norm.eps = 1e-30  # it has to be positive

    @torch.inference_mode()
    def one(self, image: np.ndarray, given: np.ndarray | None) -> Arrays:
        if min(image.shape[:2]) * self.model.transform.max_size < max(image.shape[:2]):
            raise BadSample("the image is too thin for the model's processor")
        heads = self.model.roi_heads
        with turn_on(self.device):
            batch, _ = self.model.transform([torch.tensor(image, device=self.device).permute(2, 0, 1) / 255])
            height, width = batch.image_sizes[0]
            to_pixels = torch.tensor([width, height, width, height], device=self.device)
            # Only the two heavy parts may run in bf16, which would round a box's edges by several pixels.
            with in_precision(self.device, self.dtype):
                maps = self.model.backbone(batch.tensors.contiguous(memory_format=torch.channels_last))
            maps = {level: each.float() for level, each in maps.items()}
            if given is None:
                [proposals], _ = self.model.rpn(batch, maps)
            else:
                proposals = torch.tensor(given, dtype=torch.float32, device=self.device) * to_pixels
            pooled = heads.box_roi_pool(maps, [proposals], batch.image_sizes)
            with in_precision(self.device, self.dtype):
                features = heads.box_head(pooled).float()
            if not self.selection:
                return {"features": features.cpu().numpy()}
            kept, boxes, classes = self.detect(features, proposals, (height, width), self.selection)
            found = {"features": features[kept], "boxes": boxes[kept] / to_pixels, "classes": classes[kept]}
            return {name: tensor.cpu().numpy() for name, tensor in found.items()}

    def detect(
        self, features: Tensor, proposals: Tensor, size: Size, selection: Selection
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The proposals to keep, and every proposal's box and probabilities."""
        if not len(proposals):
            raise BadSample("the detector proposed no region")
        heads = self.model.roi_heads
        logits, shifts = heads.box_predictor(features)
        classes = logits.softmax(-1)[:, self.outputs]
        confidence, best = classes.max(-1)
        refined = heads.box_coder.decode(shifts, [proposals])  # [proposals, outputs, 4]
        boxes = clip_boxes_to_image(refined[torch.arange(len(best)), self.outputs[best]], size)
        # A box that is empty, or overlaps a better one of its class, is kept only to make up the number.
        rank = confidence - 2
        sized = remove_small_boxes(boxes, min_size=1e-2)
        unsuppressed = sized[batched_nms(boxes[sized], confidence[sized], best[sized], heads.nms_thresh)]
        rank[unsuppressed] = confidence[unsuppressed]
        return selection.choose(rank), boxes, classes


def find_faster_rcnn(name: str, image_size: int | None) -> FasterRcnn:
    """By torchvision's name for it, or from the file of its state dict."""
    path = Path(name).expanduser()
    is_local = path.is_file()
    if not is_local and name not in FLOPS_AT_800:
        raise unknown("Faster R-CNN", name, FLOPS_AT_800)
    file = path.resolve() if is_local else published_weights(name)
    tensors = read_tensors(file)
    architecture = architecture_of(tensors, file) if is_local else name
    model = build(architecture, tensors, file)
    own = model.transform.min_size[-1]
    outputs, width = tensors[CLASS_SCORES].shape
    detector = FasterRcnn(
        str(file) if is_local else name,
        image_size or own,
        trained_classes(dict(enumerate(class_names(file, outputs - 1), 1))),
        model.rpn.post_nms_top_n(),
        width,
        architecture,
        file,
    )
    return replace(detector, long_side_limit=round(model.transform.max_size * detector.image_size / own))


def read_tensors(file: Path) -> dict[str, Tensor]:
    if CLASS_SCORES not in (tensors := read_state_dict(file)):
        raise UsageError(
            f"{file} is a file, but not a torchvision Faster R-CNN's: "
            "give --model a transformers model's folder."
        )
    return tensors


def architecture_of(tensors: dict[str, Tensor], file: Path) -> str:
    if "backbone.body.conv1.weight" in tensors:
        return "fasterrcnn_resnet50_fpn" + ("" if "roi_heads.box_head.fc6.weight" in tensors else "_v2")
    # The two MobileNets have the same layers, and differ in their settings alone.
    return f"fasterrcnn_mobilenet_v3_large{'_320' if '_320_' in file.name else ''}_fpn"


def build(architecture: str, tensors: dict[str, Tensor], file: Path) -> Any:
    outputs = len(tensors[CLASS_SCORES])
    model = models.get_model(architecture, weights=None, weights_backbone=None, num_classes=outputs)
    try:
        model.load_state_dict(dict(tensors))
    except RuntimeError as error:
        raise UsageError(f"{file} fits none of {', '.join(FLOPS_AT_800)}: choose another model.") from error
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def class_names(file: Path, count: int) -> list[str]:
    """Without the background."""
    listed = file.with_name(CLASS_NAMES)
    if listed.is_file():
        try:
            names = [line.strip() for line in listed.read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeDecodeError:
            raise UsageError(f"{listed} is not UTF-8 text: save it as that.") from None
        if len(names) not in (count, count + 1):
            raise UsageError(f"{listed} names {len(names)} classes, but {file.name} has {count}: correct it.")
        return names[-count:]
    coco = models.get_model_weights("fasterrcnn_resnet50_fpn").DEFAULT.meta["categories"][1:]
    return coco if count == len(coco) else [f"LABEL_{output}" for output in range(1, count + 1)]

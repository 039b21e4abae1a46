"""Regions from any transformers object detector, run by transformers with its own image processor."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vltk.features.checkpoint import Checkpoint
from vltk.features.detectors import Detector, Selection, trained_classes
from vltk.features.images import OneByOne
from vltk.features.interface import Arrays, BadSample, Size
from vltk.features.pixels import turn_on
from vltk.features.pooling import pool_boxes, stride_of
from vltk.features.preprocessing import image_settings
from vltk.features.pretrained import counting_flops, in_precision, load_transformers, refusal
from vltk.features.processors import load_processor

NOT_OF_THE_PIXELS = ("image_processor_type", "processor_class", "format", "do_convert_annotations")


@dataclass(frozen=True)
class LibraryDetector(Detector):
    lengths: tuple[tuple[str, tuple[tuple[str, int], ...]], ...]  # the processor's `size` and `pad_size`
    usual_flops: float = 0

    @property
    def sizes(self) -> dict[str, dict[str, int]]:
        return {name: dict(lengths) for name, lengths in self.lengths}

    def described_preprocessing(self) -> dict[str, Any]:
        stated = image_settings(Checkpoint(self.name))
        return {name: value for name, value in stated.items() if name not in NOT_OF_THE_PIXELS} | self.sizes

    def flops(self, size: Size, detects: bool) -> float:
        return self.usual_flops

    def load(
        self, selection: Selection | None, device: torch.device, dtype: torch.dtype
    ) -> "LibraryExtractor":
        return LibraryExtractor(self, selection, device, dtype)


class LibraryExtractor(OneByOne):
    def __init__(
        self, detector: LibraryDetector, selection: Selection | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        checkpoint = Checkpoint(detector.name)
        self.detector, self.selection, self.device, self.dtype = detector, selection, device, dtype
        self.processor = load_processor(checkpoint)
        self.model: Any = load_transformers(checkpoint, "AutoModelForObjectDetection", device, torch.float32)
        self.seen = threading.local()
        for module in self.model.modules():
            if type(module).__name__.endswith("ConvEncoder"):  # the backbone, in every family that has one
                module.register_forward_hook(self.keep_last_map)
                break

    def keep_last_map(self, module: Any, inputs: Any, output: Any) -> None:
        *_, self.seen.last_map = maps_in(output)

    @torch.inference_mode()
    def one(self, image: np.ndarray, given: np.ndarray | None) -> Arrays:
        try:
            inputs = self.processor(Image.fromarray(image), return_tensors="pt", **self.detector.sizes)
        except (ValueError, RuntimeError) as error:
            if min(image.shape[:2]) * 32 > max(image.shape[:2]):
                raise
            raise BadSample("the image is too thin for the model's processor") from error
        with turn_on(self.device):
            probabilities, boxes, last_map = self.detect(inputs.to(self.device))
            found = {"boxes": boxes if given is None else torch.tensor(given).to(boxes)}
            if self.selection:
                classes = probabilities[:, [output for output, _ in self.detector.classes]]
                kept = self.selection.choose(classes.amax(-1))
                found = {"boxes": boxes[kept], "classes": classes[kept]}
            if last_map is not None:
                found["features"] = pool_boxes(last_map, found["boxes"] * cells_spanned(inputs, last_map))
            return {name: tensor.cpu().numpy() for name, tensor in found.items()}

    def detect(self, inputs: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each query's probabilities and box, and the last map as [height, width, channels]."""
        config, self.seen.last_map = self.model.config, None
        with in_precision(self.device, self.dtype):
            output = self.model(**inputs)
        logits = output.logits[0].float()
        # A head with a no-object class was trained by softmax, and one without by a sigmoid for each class.
        probabilities = logits.softmax(-1) if logits.shape[-1] > config.num_labels else logits.sigmoid()
        centre, size = output.pred_boxes[0].float().chunk(2, -1)
        boxes = torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)
        if config.model_type == "yolos":  # no backbone: the patches' tokens follow the class token
            rows, columns = (side // config.patch_size for side in inputs["pixel_values"].shape[2:])
            return (
                probabilities,
                boxes,
                output.last_hidden_state[0, 1 : 1 + rows * columns].view(rows, columns, -1),
            )
        last_map = self.seen.last_map
        return probabilities, boxes, None if last_map is None else last_map[0].permute(1, 2, 0)


def maps_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, list | tuple):
        for part in output:
            yield from maps_in(part)
    elif isinstance(output, Tensor) and output.ndim == 4 and output.is_floating_point():
        yield output


def cells_spanned(inputs: Any, last_map: Tensor) -> Tensor:
    """The image's width, height, width and height in cells of the map, without the processor's padding."""
    height, width = inputs["pixel_values"].shape[2:]
    down, across = stride_of((height, width), (last_map.shape[0], last_map.shape[1]))
    if "pixel_mask" in inputs:
        height, width = int(inputs["pixel_mask"][0, :, 0].sum()), int(inputs["pixel_mask"][0, 0].sum())
    return torch.tensor([width / across, height / down] * 2, device=last_map.device)


def measured_detector(checkpoint: Checkpoint, image_size: int | None) -> LibraryDetector:
    """With its sizes and its cost, found by running it once. A model that cannot run is refused here."""
    settings = load_processor(checkpoint).to_dict()
    sizes = {name: dict(settings[name]) for name in ("size", "pad_size") if settings.get(name)}
    own = min(filter(None, sizes.get("size", {}).values()), default=800)
    side = image_size or own
    lengths = tuple(
        (name, tuple((key, round(length * side / own)) for key, length in size.items() if length))
        for name, size in sizes.items()
    )
    detector = LibraryDetector(checkpoint.name, side, (), 0, None, lengths)
    extractor = detector.load(None, torch.device("cpu"), torch.float32)
    try:
        with counting_flops() as counter, torch.no_grad():
            inputs = extractor.processor(Image.new("RGB", (640, 480)), return_tensors="pt", **detector.sizes)
            _, boxes, last_map = extractor.detect(inputs)
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise refusal(checkpoint, error) from error
    return replace(
        detector,
        classes=trained_classes(extractor.model.config.id2label),
        proposals=len(boxes),
        width=None if last_map is None else last_map.shape[-1],
        usual_flops=counter.get_total_flops(),
    )

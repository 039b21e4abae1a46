"""`--features frame --classes`: what the model's own classifier makes of each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torchvision import models

from vltk.errors import UsageError
from vltk.features.frame import FramePlan, VideoPlan, WindowPlan
from vltk.features.grid import GridPlan
from vltk.features.interface import Arrays, Cost, Extent, Extractor, Plan, Refined
from vltk.features.torchvision_files import read_state_dict
from vltk.features.video_models import TorchvisionModel, without_head
from vltk.features.weights import Weights


def classifier_of(plan: VideoPlan) -> tuple[list[Tensor], Sequence[str]]:
    """The weight and bias that turn a row into logits, and the names of the classes."""
    head: list[Tensor] = []
    names: Sequence[str] = ()
    if isinstance(plan, WindowPlan) and isinstance(plan.model, TorchvisionModel):
        tensors = read_state_dict(plan.model.file)
        head = [tensors[name] for name in sorted(tensors.keys() - without_head(tensors), reverse=True)]
        names = models.get_model_weights(plan.model.architecture).DEFAULT.meta["categories"]
    elif isinstance(plan, FramePlan) and isinstance(plan.image, GridPlan):
        checkpoint = plan.image.backbone.checkpoint
        weights = Weights.load(checkpoint, torch.device("cpu"), torch.float32)
        if plan.image.backbone.runner == "resnet" and "fc" in weights:
            head = list(weights.affine("fc"))
            imagenet = models.ResNet18_Weights.DEFAULT.meta["categories"]
            names = checkpoint.settings("config.json").get("label_names") or imagenet
    if len(head) != 2 or len(head[1]) != len(names):
        raise UsageError(
            f"{plan.options['model']} has no classifier whose classes vltk can name: leave out --classes, "
            "or choose a torchvision video model or a timm ResNet, as published."
        )
    return [head[0].flatten(1).float(), head[1].float()], names


@dataclass(frozen=True)
class ClassesPlan(Plan):
    rows: VideoPlan
    names: tuple[str, ...]

    @classmethod
    def over(cls, rows: VideoPlan) -> Self:
        return cls(rows, tuple(classifier_of(rows)[1]))

    @property
    def media(self) -> str:
        return self.rows.media

    @property
    def options(self) -> dict[str, Any]:
        return self.rows.options | {"classes": True}

    @property
    def details(self) -> dict[str, Any]:
        details = self.rows.details
        return details | {
            "widths": details["widths"] | {"classes": len(self.names)},
            "classes": [*self.names],
        }

    def weights_hash(self) -> str | None:
        return self.rows.weights_hash()

    def cost(self, extent: Extent) -> Cost:
        return self.rows.cost(extent)

    def load(self, device: torch.device, dtype: torch.dtype) -> Extractor:
        return Classifying(self.rows.load(device, dtype), classifier_of(self.rows)[0])


@dataclass
class Classifying(Refined):
    base: Extractor
    head: list[Tensor]

    def refine(self, arrays: Arrays) -> Arrays:
        logits = torch.nn.functional.linear(torch.tensor(arrays["features"]).float(), *self.head)
        return arrays | {"classes": logits.softmax(1).numpy()}

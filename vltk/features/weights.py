"""A checkpoint's tensors, handed out as frozen layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from vltk.errors import VltkError
from vltk.features.checkpoint import Checkpoint
from vltk.features.layers import Convolution, Projection

NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, and the device and type that their layers will run in."""

    name: str
    tensors: Mapping[str, Tensor]
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> "Weights":
        tensors: dict[str, Tensor] = {}
        for path in checkpoint.weight_files():
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise VltkError(f"{path} is damaged ({error}): save or download the model again.") from error
        return cls(checkpoint.name, tensors, device, dtype)

    def __getitem__(self, name: str) -> Tensor:
        if self.prefix + name not in self.tensors:
            raise VltkError(
                f"{self.name} has no {self.prefix}{name}: it is not the model that its config names."
            )
        return self.tensors[self.prefix + name].to(self.device, torch.float32)

    def __contains__(self, name: str) -> bool:
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.tensors)

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def numbered(self, name: str) -> list["Weights"]:
        """The modules `name.0`, `name.1` and so on."""
        modules: list[Weights] = []
        while (child := f"{name}.{len(modules)}") in self:
            modules.append(self.under(child))
        return modules

    def affine(self, name: str, batch_norm: str | None = None) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias, with the batch norm that follows it folded in."""
        if batch_norm is None:
            return self[f"{name}.weight"].to(self.dtype), self[f"{name}.bias"]
        norm = self.under(batch_norm)
        scale = norm["weight"] * (norm["running_var"] + NORM_EPSILON).rsqrt()
        weight = self[f"{name}.weight"] * scale[:, None, None, None]
        return weight.to(self.dtype), norm["bias"] - norm["running_mean"] * scale

    def convolution(self, name: str, batch_norm: str, stride: int) -> Convolution:
        return Convolution(*self.affine(name, batch_norm), stride)

    def projection(self, name: str, batch_norm: str | None = None) -> Projection:
        weight, bias = self.affine(name, batch_norm)
        return Projection(weight.flatten(1), bias)

    def layer_norm(self, name: str, epsilon: float = NORM_EPSILON) -> Callable[[Tensor], Tensor]:
        weight, bias = self[f"{name}.weight"], self[f"{name}.bias"]
        return partial(
            functional.layer_norm, normalized_shape=bias.shape, weight=weight, bias=bias, eps=epsilon
        )

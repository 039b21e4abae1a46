"""A pretrained network that turns an image into a map of cells: which one, and what it will cost."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.interface import Size
from vltk.features.preprocessing import Preprocessing

if TYPE_CHECKING:
    import torch

    from vltk.features.networks import Network

# timm's ResNets that vltk computes itself: the last map's width, and the FLOPs for a pixel.
RESNETS = {
    "resnet18": (512, 72e3),
    "resnet34": (512, 146e3),
    "resnet50": (2048, 165e3),
    "resnet101": (2048, 310e3),
    "resnet152": (2048, 460e3),
}
RESNET_STRIDE = 32


@dataclass(frozen=True)
class Backbone:
    checkpoint: Checkpoint
    preprocessing: Preprocessing
    runner: str  # vltk's own `resnet` or `vit`, or the library: `timm` or `transformers`
    width: int = 0
    cells: Size = (0, 0)  # of the map, at the usual input size
    flops_per_pixel: float = 0
    has_tokens: bool = False  # a transformer, which may well take only one size
    leading_tokens: int = 0  # such as the class token

    @classmethod
    def named(cls, name: str, image_size: int | None = None) -> "Backbone":
        checkpoint = Checkpoint.named(hub_name(name))
        config = checkpoint.settings("config.json")
        if "architecture" in config:
            found = cls(checkpoint, Preprocessing.of_timm(checkpoint, image_size), "timm")
            if config["architecture"] in RESNETS and not config.get("model_args"):
                return found.as_resnet(config["architecture"])
        else:
            preprocessing = Preprocessing.published_with(checkpoint)
            found = cls(
                checkpoint, preprocessing.with_short_side(image_size or preprocessing.side), "transformers"
            )
            if is_plain_vit(config) and found.preprocessing.fixed_size:
                return found.as_vit(config)
        from vltk.features.networks import measured

        return measured(found)

    def as_resnet(self, architecture: str) -> Self:
        width, flops = RESNETS[architecture]
        rows, columns = (-(-side // RESNET_STRIDE) for side in self.usual_size)
        return replace(self, runner="resnet", width=width, cells=(rows, columns), flops_per_pixel=flops)

    def as_vit(self, config: dict[str, Any]) -> Self:
        width, patch = config["hidden_size"], config["patch_size"]
        rows, columns = (side // patch for side in self.usual_size)
        if not rows * columns:
            raise UsageError(f"{self.checkpoint.name} has patches of {patch} pixels: raise --image-size.")
        token_flops = config["num_hidden_layers"] * (24 * width + 4 * rows * columns) * width
        return replace(
            self,
            runner="vit",
            width=width,
            cells=(rows, columns),
            flops_per_pixel=token_flops / patch**2,
            has_tokens=True,
            leading_tokens=1,
        )

    @property
    def usual_size(self) -> Size:
        return self.preprocessing.input_size((480, 640))

    def flops(self, size: Size) -> float:
        """For an image of this size."""
        height, width = self.preprocessing.input_size(size)
        return height * width * self.flops_per_pixel

    def seeing_all(self, short_side: int) -> Self:
        """Without its crop, so that any box can be pooled. A transformer keeps its size, and so squashes."""
        if self.has_tokens:
            return replace(self, preprocessing=replace(self.preprocessing, squash=self.usual_size, crop=None))
        sizes: dict[str, Any] = {"short_side": short_side, "long_side_limit": round(short_side * 1333 / 800)}
        return replace(self, preprocessing=replace(self.preprocessing, squash=None, crop=None, **sizes))

    def load(self, device: "torch.device", dtype: "torch.dtype") -> "Network":
        from vltk.features.networks import Network

        return Network(self, device, dtype)


def hub_name(name: str) -> str:
    """timm's own names, such as `resnet50` or `resnet50.a1_in1k`, stand for its models on the Hub."""
    if "/" in name or Path(name).expanduser().exists():
        return name
    import timm

    try:
        settings = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # a known architecture, but no such weights
        raise UsageError(f"timm has no weights named {name}: `timm.list_pretrained()` lists them.") from error
    return (settings and settings.hf_hub_id) or name


def is_plain_vit(config: dict[str, Any]) -> bool:
    """Whether `vltk.features.vit` computes this transformers model exactly."""
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size")
    return (
        config.get("model_type") in ("vit", "dinov2")
        and all(isinstance(config.get(name), int) for name in sizes)
        and (config.get("hidden_act"), config.get("qkv_bias", True)) == ("gelu", True)
        and "layer_norm_eps" in config
        and not config.get("use_swiglu_ffn")
    )

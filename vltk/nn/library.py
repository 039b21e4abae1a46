"""Towers that transformers or timm computes, since a `Stack` cannot.

Their weights stay in fp32, and autocast sees to the products.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltk.batches.streams import Stream, on_device_of, take
from vltk.features.preprocessing import Preprocessing
from vltk.features.pretrained import in_precision, quiet_transformers
from vltk.nn.encoders import Stage


def build_network(library: dict[str, Any]) -> Any:
    """With random weights, and with no head."""
    if library["name"] == "timm":
        import timm

        return timm.create_model(library["architecture"], **library["arguments"] | {"num_classes": 0})
    import transformers

    with quiet_transformers():
        config = transformers.AutoConfig.for_model(**library["config"])
        if config.model_type == "align_vision_model":  # which AutoModel does not know
            return transformers.AlignVisionModel(config)
        network = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if isinstance(pooler := getattr(network, "pooler", None), nn.Module) and list(pooler.parameters()):
        network.pooler = None  # which is a head, and which many checkpoints lack
    return network


class Wrapper(Stage):
    """Another library's network as a stage."""

    def __init__(self, network: Any, drops_out: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList()  # none for FSDP to slice
        self.network, self.drops_out = network, drops_out
        for block in _blocks(self.network):
            block.forward = partial(self._run_block, block.forward)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps its published statistics, so a result does not depend on the rest of a pass."""
        super().train(mode and self.drops_out)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def _run_block(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(forward, *inputs, use_reentrant=False, **options)
        return forward(*inputs, **options)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost of the modules that come in numbered runs, and are more than one operation."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and list(child.children()):
            yield child
        else:
            yield from _blocks(child)


class LibraryText(Wrapper):
    def __init__(self, library: dict[str, Any], width: int, drops_out: bool) -> None:
        super().__init__(build_network(library), drops_out)
        self.width = width

    def forward(self, stream: Stream, dtype: torch.dtype) -> Tensor:
        """[tokens, width]."""
        if self.is_skipped:
            return stream.values.new_ones(len(stream.values), self.width, dtype=dtype)
        layout = stream.layout
        filled = np.arange(layout.lengths.max()) < layout.lengths[:, None]  # [sequences, longest]
        mask = on_device_of(stream.values, filled)
        tokens = torch.full_like(mask, self.network.config.pad_token_id or 0, dtype=torch.long)
        with in_precision(mask.device, dtype):
            output = self.network(
                input_ids=tokens.masked_scatter(mask, stream.values), attention_mask=mask.long()
            )
        return take(output.last_hidden_state.flatten(0, 1), np.flatnonzero(filled))


def patch_side(patches: Tensor) -> int:
    return round((patches.shape[1] / 3) ** 0.5)


def lines_of(patches: Tensor, width: int) -> Tensor:
    """The lines of pixels, as [lines, 3 * width], of the images of that width that were cut into these."""
    side = patch_side(patches)
    return patches.view(-1, width // side, side, 3 * side).transpose(1, 2).reshape(-1, 3 * width)


class LibraryVision(Wrapper):
    """It reads whole images, in whatever patches they come."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, library: dict[str, Any], width: int, drops_out: bool, pixels: Preprocessing) -> None:
        super().__init__(build_network(library), drops_out)
        self.width, self.side, self.is_timm = width, pixels.side, library["name"] == "timm"
        for name, channels in (("mean", pixels.mean), ("deviation", pixels.std)):
            self.register_buffer(name, 255 * torch.tensor(channels).repeat(self.side), persistent=False)

    def forward(self, stream: Stream, dtype: torch.dtype) -> Tensor:
        """[images, width]."""
        if self.is_skipped:
            return stream.values.new_ones(len(stream.layout), self.width, dtype=dtype)
        lines = lines_of(stream.values, self.side).float().sub_(self.mean).div_(self.deviation)
        pixels = lines.view(-1, self.side, self.side, 3).permute(0, 3, 1, 2)
        with in_precision(pixels.device, dtype):
            if self.is_timm:
                return self.network(pixels)
            output = self.network(pixel_values=pixels)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

"""A trainable convolutional network over the `patches` and `cells` streams."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, take
from vltk.batches.visuals import Visual
from vltk.errors import UsageError
from vltk.features.cells import cell_boxes
from vltk.features.interface import Size
from vltk.features.preprocessing import Preprocessing
from vltk.features.pretrained import in_precision
from vltk.nn.library import Wrapper, build_network, lines_of, patch_side

IMAGENET = Preprocessing(224, None, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop=(224, 224))
PLAIN = {"plain8": (32, 64), "plain16": (32, 64, 128)}  # the channels of vltk's own, named for their strides
GROUP_CHANNELS, LONGEST_STRIDE = 8, 32
THREE_STAGES = "-c4"  # after a ResNet's name, it leaves out the last stage


class Convolutions(Wrapper):
    """Each image's last map, as a stream of cells row by row, max-pooled over squares of side `pooling`.

    `network` is a key of PLAIN or one of timm's architectures, which start at random and have group norm for
    batch norm, or else the `library` of a pretrained tower. With `skippable` off it runs even while layers
    are skipped, for a system whose targets depend on the map.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        network: str | dict[str, Any] | None,
        pixels: Preprocessing = IMAGENET,
        pooling: int = 1,
        skippable: bool = True,
    ) -> None:
        if network is None:  # a tower that vltk's own layers compute
            raise _not_convolutional()
        super().__init__(_random(network) if isinstance(network, str) else build_network(network), False)
        self.pooling, self.skippable = pooling, skippable
        self._map_sizes: dict[Size, Size] = {}
        for name, channels in (("mean", pixels.mean), ("deviation", pixels.std)):
            self.register_buffer(name, 255 * torch.tensor(channels), persistent=False)
        self.width: int = getattr(self.network, "num_features", 0) or self._blank_map((64, 64)).shape[1]

    def forward(self, visual: Visual, dtype: torch.dtype) -> Stream:
        """[cells, width]. Images of one size share a pass, and none is padded."""
        patches, sizes = visual["patches"], _image_sizes(visual)
        if self.is_skipped and self.skippable:
            layout = self.boxes(visual).layout
            return Stream(self.mean.new_ones(len(layout.owners), self.width, dtype=dtype), layout)
        cells, owners = [], []
        for size in sorted(set(sizes)):
            chosen = np.flatnonzero([own == size for own in sizes])
            # On a CPU in bf16, a kernel that is wider than a map of one cell gets wrong gradients.
            is_too_small = min(size) <= LONGEST_STRIDE and patches.values.is_cpu
            with in_precision(patches.values.device, torch.float32 if is_too_small else dtype):
                maps = self._maps(self._pixels(patches.select(chosen).values, size))
            self._map_sizes[size] = rows, columns = maps.shape[2], maps.shape[3]
            cells.append(maps.permute(0, 2, 3, 1).reshape(-1, self.width).to(dtype))
            owners.append(chosen.repeat(rows * columns))
        joined = np.concatenate(owners)
        return Stream(take(torch.cat(cells), joined.argsort(kind="stable")), Layout(np.bincount(joined)))

    def grids(self, visual: Visual) -> list[Size]:
        """The rows and columns of each image's map."""
        sizes = _image_sizes(visual)
        for size in set(sizes) - self._map_sizes.keys():
            _, _, rows, columns = self._blank_map(size).shape
            self._map_sizes[size] = rows, columns
        return [self._map_sizes[size] for size in sizes]

    def boxes(self, visual: Visual) -> Stream:
        """The box of each cell that `forward` gives."""
        return Stream.pack(list(map(cell_boxes, self.grids(visual)))).to(self.mean.device)

    def _pixels(self, patches: Tensor, size: Size) -> Tensor:
        """Normalised [images, 3, height, width], with the channels last in memory."""
        height, width = size
        lines = lines_of(patches, width).float()
        lines.sub_(self.mean.repeat(width)).div_(self.deviation.repeat(width))
        return lines.view(-1, height, width, 3).permute(0, 3, 1, 2)

    def _maps(self, pixels: Tensor) -> Tensor:
        maps = getattr(self.network, "forward_features", self.network)(pixels)
        maps = maps if isinstance(maps, Tensor) else maps.last_hidden_state
        if maps.ndim != 4 or getattr(self.network, "output_fmt", None) == "NHWC":
            raise _not_convolutional()
        return maps if self.pooling == 1 else F.max_pool2d(maps, self.pooling, ceil_mode=True)

    @torch.no_grad()
    def _blank_map(self, size: Size) -> Tensor:
        return self._maps(self.mean.new_zeros(1, 3, *size))


def _image_sizes(visual: Visual) -> list[Size]:
    cells, side = visual["cells"], patch_side(visual["patches"].values)
    in_first_row = (cells.values[:, 1] == 0).cpu().numpy()
    columns = np.add.reduceat(in_first_row.astype(np.int64), cells.layout.firsts)
    return list(
        zip((side * cells.layout.lengths // columns).tolist(), (side * columns).tolist(), strict=True)
    )


def _random(name: str) -> nn.Module:
    if name in PLAIN:
        return _Plain(PLAIN[name])
    import timm

    name, is_cut = name.removesuffix(THREE_STAGES), name.endswith(THREE_STAGES)
    if not timm.is_model(name) or "." in name or ":" in name:
        raise UsageError(
            f"The network must be {', '.join(PLAIN)} or one of timm's architectures, such as resnet50, not "
            f"{name!r}. For pretrained weights, --set vision_tower=NAME."
        )
    network = timm.create_model(name, num_classes=0)
    if is_cut:
        if not isinstance(network, timm.models.ResNet):
            raise UsageError(
                f"Only a ResNet can be cut by {THREE_STAGES}, and {name} is none: leave that out."
            )
        network.layer4, network.num_features = nn.Identity(), network.feature_info[-2]["num_chs"]
    for parent in list(network.modules()):
        for key, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):  # timm's own kind holds the activation too
                setattr(parent, key, nn.Sequential(_group_norm(child.num_features), *child.children()))
    return network


class _Plain(nn.Sequential):
    def __init__(self, channels: tuple[int, ...]) -> None:
        convolutions = [nn.Conv2d(3, channels[0], 4, 4)]
        convolutions += [nn.Conv2d(inputs, outputs, 3, 2, 1) for inputs, outputs in pairwise(channels)]
        super().__init__(
            *(nn.Sequential(one, _group_norm(one.out_channels), nn.GELU()) for one in convolutions)
        )
        self.num_features = channels[-1]


def _group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(1 if channels % GROUP_CHANNELS else channels // GROUP_CHANNELS, channels)


def _not_convolutional() -> UsageError:
    return UsageError("This system's image network must be convolutional: choose one such as resnet50.")

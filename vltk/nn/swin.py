"""torchvision's Video Swin, changed as in VIOLET so that time is not halved."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.video import SwinTransformer3d

from vltk.batches.streams import Stream, take
from vltk.features.pretrained import in_precision
from vltk.nn.layers import Linear
from vltk.nn.library import Wrapper

HEAD_WIDTH, WINDOW_FRAMES, WINDOW_SIDE = 32, 8, 7
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class VideoSwin(Wrapper):
    """Each stage after the first doubles the width, and the side of what a token covers."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, width: int, depths: Sequence[int], patch_size: int, grid: int, dropout: float, changes: bool
    ) -> None:
        """A patch is what a token of the last stage covers, and a frame has `grid` of them a side.

        With `changes`, the second frame of each pair is given as its difference from the first. The first
        layer can then compute the same things, but starts out blind to whatever stands still in that half.
        """
        merges = len(depths) - 1
        side, window = patch_size >> merges, min(WINDOW_SIDE, grid)
        network = SwinTransformer3d(
            [2, side, side],
            width,
            list(depths),
            [max(width // HEAD_WIDTH, 1) << stage for stage in range(len(depths))],
            [WINDOW_FRAMES, window, window],
            stochastic_depth_prob=dropout,
        )
        # With a stride of one frame, the convolution is a product with each pair of frames' pixels.
        network.patch_embed.proj = Linear(2 * 3 * side**2, width)
        del network.head
        super().__init__(network, drops_out=True)
        self.grid, self.side, self.across, self.width = grid, side, 1 << merges, width << merges
        self.changes = changes
        for name, channels in (("mean", MEAN), ("deviation", DEVIATION)):
            self.register_buffer(name, 255 * torch.tensor(channels).repeat(side**2), persistent=False)

    def forward(self, frames: Stream) -> Tensor:
        """[frames, the bytes of their patches] to [frames, patches, width]."""
        layout, embedder = frames.layout, self.network.patch_embed
        if self.is_skipped:
            return self.mean.new_ones(len(frames.values), self.grid**2, self.width)
        states, rows = [], []
        for count in np.unique(layout.lengths).tolist():  # so that no video is padded
            rows.append(np.flatnonzero(layout.lengths[layout.owners] == count))
            pixels = self._cells(take(frames.values, rows[-1]), count)
            following = pixels.diff(dim=1) if self.changes else pixels[:, 1:]
            pairs = torch.cat([pixels, F.pad(following, (0, 0, 0, 0, 0, 0, 0, 1))], -1)
            with in_precision(pairs.device, embedder.proj.weight.dtype):
                tokens = self.network.features(embedder.norm(embedder.proj(pairs).float()))
                states.append(self.network.norm(tokens.float()).view(-1, self.grid**2, self.width))
        return take(torch.cat(states), np.concatenate(rows).argsort())

    def _cells(self, frames: Tensor, count: int) -> Tensor:
        """[videos, count, rows, columns, the standardised pixels of a first-stage token]."""
        grid, across, side = self.grid, self.across, self.side
        cells = frames.view(-1, grid, grid, across, side, across, 3 * side).permute(0, 1, 3, 2, 5, 4, 6)
        cells = cells.reshape(-1, count, grid * across, grid * across, 3 * side**2)
        return (cells.float() - self.mean) / self.deviation

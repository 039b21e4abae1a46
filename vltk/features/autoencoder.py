"""A small discrete autoencoder: a code for each patch of pixels, and pixels again from the codes.

van den Oord et al. 2017, "Neural Discrete Representation Learning". Codes are short unit vectors, as in
Yu et al. 2022, "Vector-quantized Image Modeling with Improved VQGAN", which keeps most of them in use.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vltk.errors import UsageError
from vltk.features.cells import cell_boxes
from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, Size
from vltk.features.pixels import PixelBatches
from vltk.features.pretrained import in_precision

if TYPE_CHECKING:
    from vltk.features.codes import PixelCodes

CODE_WIDTH, FINE_WIDTH, COARSE_WIDTH = 16, 64, 128
FINE_PATCH = 4  # the first layer reads, and the last one paints, squares of this side
COMMITMENT, QUANTISING_WEIGHT = 0.25, 0.1


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Autoencoder(nn.Module):
    def __init__(self, vocabulary: int, patch_size: int) -> None:
        super().__init__()
        halvings = (patch_size // FINE_PATCH).bit_length() - 1
        widths = [FINE_WIDTH] + [COARSE_WIDTH] * halvings
        self.encoder = nn.Sequential(nn.Conv2d(3, FINE_WIDTH, FINE_PATCH, FINE_PATCH), Residual(FINE_WIDTH))
        for fine, coarse in pairwise(widths):
            self.encoder.extend([nn.Conv2d(fine, coarse, 2, 2), Residual(coarse)])
        self.encoder.append(nn.Conv2d(widths[-1], CODE_WIDTH, 1))
        self.vectors = nn.Parameter(functional.normalize(torch.randn(vocabulary, CODE_WIDTH)))
        self.decoder = nn.Sequential(nn.Conv2d(CODE_WIDTH, widths[-1], 3, padding=1), Residual(widths[-1]))
        for fine, coarse in reversed(list(pairwise(widths))):
            self.decoder.extend([nn.ConvTranspose2d(coarse, fine, 2, 2), Residual(fine)])
        self.decoder.extend([nn.Conv2d(FINE_WIDTH, 3 * FINE_PATCH**2, 1), nn.PixelShuffle(FINE_PATCH)])

    @classmethod
    def restored(cls, tensors: dict[str, np.ndarray], patch_size: int) -> Self:
        with torch.random.fork_rng([]):
            model = cls(len(tensors["vectors"]), patch_size)
        model.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
        return model.requires_grad_(False)

    def encode(self, pixels: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """[batch, height, width, 3] in -1..1 to each cell's unit vector, and the nearest code."""
        with in_precision(pixels.device, dtype):
            states = self.encoder(pixels.permute(0, 3, 1, 2))
        states = functional.normalize(states.permute(0, 2, 3, 1).float(), dim=-1)
        return states, (states.detach() @ self.vectors.detach().T).argmax(-1)

    def decode(self, states: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        with in_precision(states.device, dtype):
            return self.decoder(CODE_WIDTH**0.5 * states.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).float()

    def loss(self, pixels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """With the codes that were used."""
        states, codes = self.encode(pixels, dtype)
        chosen = functional.embedding(codes, self.vectors)
        painted = self.decode(states + (chosen - states).detach(), dtype)  # the gradient skips the choice
        pulls = (chosen - states.detach()).square() + COMMITMENT * (states - chosen.detach()).square()
        return functional.mse_loss(painted, pixels) + QUANTISING_WEIGHT * pulls.sum(-1).mean(), codes

    def pictures(self, codes: np.ndarray) -> np.ndarray:
        numbers = torch.as_tensor(np.array(codes), dtype=torch.long)
        if numbers.ndim != 3 or not ((numbers >= 0) & (numbers < len(self.vectors))).all():
            raise UsageError(
                f"Codes must be [images, rows, columns], each from 0 to {len(self.vectors) - 1}."
            )
        return ((self.decode(self.vectors[numbers]) + 1) * 127.5).round().clamp(0, 255).byte().numpy()


class PixelEncoder(ImageExtractor):
    """Always in fp32: the network is small, and rounding would change the codes."""

    def __init__(self, plan: "PixelCodes", device: torch.device) -> None:
        self.cells, self.preprocessing = plan.cells, plan.preprocessing
        self.model = Autoencoder.restored(plan.book.tensors(), plan.patch_size).to(device)
        self.pixels = PixelBatches(plan.preprocessing, device, torch.float32, cpu_pixels=1)

    def input_size(self, size: Size) -> Size:
        return self.preprocessing.input_size(size)

    def batch_size(self, size: Size) -> int:
        return self.pixels.batch_size(size)

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        grids = self.pixels.run(images, lambda pixels, _: list(self.model.encode(pixels)[1].cpu().numpy()))
        windows = (self.preprocessing.window((image.shape[0], image.shape[1])) for image in images)
        return [
            {"codes": grid.reshape(-1, 1), "boxes": cell_boxes(self.cells, window)}
            for grid, window in zip(grids, windows, strict=True)
        ]

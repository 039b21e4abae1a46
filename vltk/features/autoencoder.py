"""A small discrete autoencoder: a code for each patch of pixels, and pixels again from the codes.

van den Oord et al. 2017, "Neural Discrete Representation Learning". Codes are short unit vectors, as in
Yu et al. 2022, "Vector-quantized Image Modeling with Improved VQGAN", which keeps most of them in use.
`Relaxed` is trained as DALL-E's is instead: Ramesh et al. 2021, "Zero-Shot Text-to-Image Generation".
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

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
DECODED_PIXELS = 1 << 19  # at once
COMMITMENT, QUANTISING_WEIGHT = 0.25, 0.1
FIRST_SHARPNESS, LAST_TEMPERATURE, DIVERGENCE_WEIGHT = 30, 1 / 16, 6.6
MARGIN = 0.1  # pixels are mapped into 0.1..0.9, where their logits are finite
NARROWEST_SPREAD = 0.05


class Residual(nn.Sequential):
    def __init__(self, width: int, kernel: int = 3) -> None:
        super().__init__(
            nn.SiLU(),
            nn.Conv2d(width, width, kernel, padding=kernel // 2),
            nn.SiLU(),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Autoencoder(nn.Module):
    """With an encoder's `kernel` of 1, a code depends on its own patch alone.

    A wider one hides news of the neighbours in the codes of blank patches, which no painter can then predict.
    """

    channels = 3  # that the decoder gives for a pixel

    def __init__(self, vocabulary: int, patch_size: int, kernel: int = 1) -> None:
        super().__init__()
        self.patch_size = patch_size
        halvings = (patch_size // FINE_PATCH).bit_length() - 1
        widths = [FINE_WIDTH] + [COARSE_WIDTH] * halvings
        self.encoder = nn.Sequential(
            nn.Conv2d(3, FINE_WIDTH, FINE_PATCH, FINE_PATCH), Residual(FINE_WIDTH, kernel)
        )
        for fine, coarse in pairwise(widths):
            self.encoder.extend([nn.Conv2d(fine, coarse, 2, 2), Residual(coarse, kernel)])
        self.encoder.append(nn.Conv2d(widths[-1], CODE_WIDTH, 1))
        self.vectors = nn.Parameter(functional.normalize(torch.randn(vocabulary, CODE_WIDTH)))
        self.decoder = nn.Sequential(nn.Conv2d(CODE_WIDTH, widths[-1], 3, padding=1), Residual(widths[-1]))
        for fine, coarse in reversed(list(pairwise(widths))):
            self.decoder.extend([nn.ConvTranspose2d(coarse, fine, 2, 2), Residual(fine)])
        self.decoder.extend(
            [nn.Conv2d(FINE_WIDTH, self.channels * FINE_PATCH**2, 1), nn.PixelShuffle(FINE_PATCH)]
        )

    @staticmethod
    def restored(tensors: dict[str, np.ndarray], patch_size: int) -> "Autoencoder":
        with torch.random.fork_rng([]):
            model = (Relaxed if "log_sharpness" in tensors else Autoencoder)(
                len(tensors["vectors"]), patch_size, tensors["encoder.1.1.weight"].shape[-1]
            )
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

    def loss(
        self, pixels: Tensor, dtype: torch.dtype, spent: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """With the codes that were used. `spent` is the share of the training that is done."""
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
        at_once = max(DECODED_PIXELS // (numbers.shape[1:].numel() * self.patch_size**2), 1)
        parts = (self.as_pixels(self.decode(self.vectors[part])) for part in numbers.split(at_once))
        return torch.cat([((part + 1) * 127.5).round().clamp(0, 255).byte() for part in parts]).numpy()

    def as_pixels(self, decoded: Tensor) -> Tensor:
        return decoded


class Relaxed(Autoencoder):
    """A cell's logits are its cosines with the codes, so the likeliest code is also the nearest."""

    channels = 6  # the centre and the spread of each colour's logit

    def __init__(self, vocabulary: int, patch_size: int, kernel: int = 1) -> None:
        super().__init__(vocabulary, patch_size, kernel)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(FIRST_SHARPNESS)))

    def loss(
        self, pixels: Tensor, dtype: torch.dtype, spent: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each value's negative evidence bound, reweighted, with a Gumbel-softmax in place of the choice."""
        (states, codes), (temperature, weight) = self.encode(pixels, dtype), annealed(spent)
        chances = (self.log_sharpness.exp() * states @ self.vectors.T).log_softmax(-1)
        waits = torch.from_numpy(rng.standard_exponential(tuple(chances.shape), np.float32)).to(pixels.device)
        noisy = (chances - waits.clamp(min=1e-10).log()) / temperature
        # Far below its largest, a softmax is denormal, which a CPU multiplies a hundred times slower.
        chosen = (noisy - noisy.detach().amax(-1, keepdim=True)).clamp(min=-30).softmax(-1)
        centres, spreads = self.decode(chosen @ self.vectors, dtype).chunk(2, -1)
        divergence = (chances.clamp(min=-30).exp() * chances).sum(-1) + math.log(len(self.vectors))
        mapped = 0.5 + (0.5 - MARGIN) * pixels
        spreads = NARROWEST_SPREAD + functional.softplus(spreads)
        # A value's gradient is divided by its spread, so what is painted badly gets a wide one and is given
        # up. Weighing it by the variance undoes that (Seitzer et al. 2022), and moves no value's best fit.
        emphasis = spreads.detach().square()
        surprise = logit_laplace(mapped, centres, spreads) * (emphasis / emphasis.mean())
        return (surprise.sum() + weight * divergence.sum()) / pixels.numel(), codes

    def as_pixels(self, decoded: Tensor) -> Tensor:
        return (decoded[..., :3].sigmoid() - 0.5) / (0.5 - MARGIN)


def annealed(spent: float) -> tuple[float, float]:
    """The temperature and the divergence's weight."""
    left = (1 + math.cos(math.pi * spent)) / 2
    return LAST_TEMPERATURE + (1 - LAST_TEMPERATURE) * left, DIVERGENCE_WEIGHT * (1 - left)


def logit_laplace(values: Tensor, centres: Tensor, spreads: Tensor) -> Tensor:
    """The negative log density of values in 0..1 whose logits have a Laplace distribution."""
    return (values.logit() - centres).abs() / spreads + (2 * spreads * values * (1 - values)).log()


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

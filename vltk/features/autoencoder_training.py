"""Training the discrete autoencoder, to the same bits whatever the number of cores or of interruptions."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from vltk.errors import VltkError
from vltk.features.autoencoder import Autoencoder, Relaxed
from vltk.features.codes import PixelCodes
from vltk.features.threads import core_pool
from vltk.orthogonal import orthogonalise, step_length
from vltk.store.files import atomic, on_disk

BATCH_SIZE = 32
CPU_PARTS = 4  # of a batch: each has one core, and their gradients are added in order
LEARNING_RATE, WARM_UP_STEPS = 1e-2, 20
MUON_ITERATIONS = 5
ROUND_STEPS = 25  # between restarts of unused codes; a run resumes at the start of a round
RESTARTING_SHARE = 0.75  # of the steps
SAVE_EVERY_SECONDS = 30


class Training:
    def __init__(self, plan: PixelCodes, images: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """`images` are bytes, [images, height, width, 3]."""
        self.plan, self.images, self.device, self.dtype = plan, images, device, dtype
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(plan.seed)
            self.model = (Relaxed if plan.dvae else Autoencoder)(plan.vocabulary, plan.patch_size).to(device)
        for weight in self.model.decoder[-2].parameters():
            weight.detach().zero_()  # else the first hundred steps go to erasing a random pattern
        self.weights = list(self.model.parameters())
        self.moments = [torch.zeros(2, *weight.shape, device=device) for weight in self.weights]
        self.step = 0

    def run(self, saved: Path, cores: int, on_progress: Callable[[int], None]) -> dict[str, np.ndarray]:
        """The finished weights. The state to resume from is kept at `saved`."""
        if saved.is_file():
            with on_disk(saved) as local:
                self.restore(load_file(local))
            on_progress(self.step)
        saved_at, parts = time.monotonic(), CPU_PARTS if self.device.type == "cpu" else 1
        with core_pool(min(cores, parts)) as pool:
            while self.step < self.plan.steps:
                used = torch.zeros(self.plan.vocabulary, dtype=torch.bool, device=self.device)
                if self.step == 0:
                    pool.submit(self.restart, used).result()
                for _ in range(min(ROUND_STEPS, self.plan.steps - self.step)):
                    results = list(pool.map(self.gradients, self.batch().chunk(parts), range(parts)))
                    pool.submit(self.update, [gradients for gradients, _ in results]).result()
                    used[torch.cat([codes for _, codes in results])] = True
                    on_progress(1)
                if self.step < RESTARTING_SHARE * self.plan.steps:
                    pool.submit(self.restart, used).result()
                if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                    with atomic(saved) as partial:
                        save_file(self.state(), partial)
                    saved_at = time.monotonic()
        if not all(weight.isfinite().all() for weight in self.weights):
            raise VltkError("The autoencoder's training diverged: try another --seed, or --precision fp32.")
        return {name: weight.detach().cpu().numpy() for name, weight in self.model.named_parameters()}

    def batch(self) -> Tensor:
        return self.images[
            np.random.default_rng([self.plan.seed, self.step]).integers(len(self.images), size=BATCH_SIZE)
        ]

    def pixels(self, images: Tensor) -> Tensor:
        return images.to(self.device) / 127.5 - 1

    def gradients(self, images: Tensor, part: int) -> tuple[tuple[Tensor, ...], Tensor]:
        rng = np.random.default_rng([self.plan.seed, self.step, 2, part])
        loss, codes = self.model.loss(self.pixels(images), self.dtype, self.step / self.plan.steps, rng)
        return torch.autograd.grad(loss * len(images) / BATCH_SIZE, self.weights), codes.flatten()

    @torch.no_grad()
    def update(self, parts: list[tuple[Tensor, ...]]) -> None:
        """Muon for the convolutions and Adam for the rest, with a warm-up and a cosine decay."""
        self.step += 1
        decay = (1 + math.cos(math.pi * (self.step - 1) / self.plan.steps)) / 2
        rate = LEARNING_RATE * min(self.step / WARM_UP_STEPS, 1) * decay / (1 - 0.9**self.step)
        for weight, (mean, square), *gradients in zip(self.weights, self.moments, *parts, strict=True):
            gradient = torch.stack(gradients).sum(0)
            mean.lerp_(gradient, 0.1)
            if weight.ndim == 4:
                ahead = gradient.lerp(mean, 0.9).reshape(1, len(weight), -1)
                direction = orthogonalise(ahead, MUON_ITERATIONS, self.dtype).view_as(weight)
                weight.add_(direction, alpha=-step_length(rate, ahead.shape))
            else:
                square.lerp_(gradient.square(), 0.01)
                weight.addcdiv_(mean, (square / (1 - 0.99**self.step)).sqrt() + 1e-8, value=-rate)
        self.model.vectors.copy_(functional.normalize(self.model.vectors))

    @torch.no_grad()
    def restart(self, used: Tensor) -> None:
        """Move each code that nothing chose to where some cell's vector lies."""
        states = self.model.encode(self.pixels(self.batch()))[0].flatten(0, 2)
        unused = (~used).nonzero()[:, 0]
        rng = np.random.default_rng([self.plan.seed, self.step, 1])
        count = min(len(unused), len(states))
        codes, cells = (torch.tensor(rng.permutation(len(each))[:count]) for each in (unused, states))
        self.model.vectors[unused[codes]] = states[cells]

    def state(self) -> dict[str, Tensor]:
        tensors = [*self.weights, *self.moments]
        return {str(place): tensor.detach().cpu() for place, tensor in enumerate(tensors)} | {
            "step": torch.tensor(self.step)
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """The state of a network with other shapes is passed over, and the fitting begins again."""
        pairs = [(own, state[str(place)]) for place, own in enumerate([*self.weights, *self.moments])]
        if all(own.shape == saved.shape for own, saved in pairs):
            self.step = int(state["step"])
            for own, saved in pairs:
                own.copy_(saved)

"""The device that runs a model, and what a piece of work will ask of it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vltk.allocator import reuse_freed_memory
from vltk.devices import PRECISIONS, choose_device, choose_precision
from vltk.errors import UsageError
from vltk.jobs.local import worker_count
from vltk.nn.heads import WordHead
from vltk.stages.budget import flop_rate
from vltk.systems.system import System
from vltk.train.ranks import ALONE, Team

HALF_SPEED_WIDTH = 150  # at about this width, all the rest takes as long as the matrix products
USUAL_THREADS = torch.get_num_threads()  # before any stage has set it
CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_team_device(name: str | None, team: Team) -> torch.device:
    """Each rank has a GPU to itself. Ranks on a CPU share its cores."""
    device = choose_device(name)
    if team.local_size == 1 or device.type == "cpu":
        return device
    if device.type != "cuda" or name not in (None, "cuda"):
        raise UsageError(f"{team.local_size} ranks cannot share {device}: use --device cuda or --device cpu.")
    if (present := torch.cuda.device_count()) < team.local_size:
        raise UsageError(
            f"{team.local_size} ranks need a GPU each, and this machine has {present}: use fewer."
        )
    return torch.device("cuda", team.local_rank)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    cores: int

    @classmethod
    def claim(
        cls, device: str | None, precision: str | None, workers: int | None, team: Team = ALONE
    ) -> "Hardware":
        chosen, cores = choose_team_device(device, team), max(worker_count(workers) // team.local_size, 1)
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
            torch.set_num_threads(1)  # the loader's threads have the cores
        else:
            torch.set_num_threads(cores if workers else min(cores, USUAL_THREADS))
        reuse_freed_memory()
        return cls(chosen, choose_precision(precision, chosen), cores)

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"

    def seconds(self, model: System, flops: float) -> float:
        """A rough time for that much of the model's work."""
        slowdown = 1 + HALF_SPEED_WIDTH / model.preset.width
        return flops * slowdown / flop_rate(self.device.type, self.precision, self.cores)

    def matrix_rate(self) -> float:
        """FLOP/s in a large product: the best of a few tries."""
        side, repeats = (8192, 10) if self.device.type == "cuda" else (1536, 1)
        matrix = torch.randn(side, side, device=self.device).to(PRECISIONS[self.precision])
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            for _ in range(repeats):
                product = matrix @ matrix
            product[0, 0].item()  # which waits for the device
            seconds.append(time.perf_counter() - started)
        return repeats * 2 * side**3 / min(seconds)

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        allowed = CGROUP_MEMORY_LIMIT.read_text().strip() if CGROUP_MEMORY_LIMIT.exists() else "max"
        return installed if allowed == "max" else min(installed, int(allowed))


def forward_flops(model: System, work: Callable[[], object]) -> int:
    """Of the products that `work` asks of the model's weights."""
    flops = 0

    def count(layer: Any, inputs: Any, output: Tensor) -> None:
        nonlocal flops
        terms = layer.weight[0].numel() if isinstance(layer, nn.Conv2d) else inputs[0].shape[-1]
        flops += 2 * output.numel() * terms

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | WordHead)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        work()
    for hook in hooks:
        hook.remove()
    return flops


def activation_bytes(model: System, work: Callable[[], object]) -> int:
    """What `work` keeps for the backward pass, apart from the model's weights."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so no address is reused
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)

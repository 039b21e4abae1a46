"""The device that runs a model, and what a piece of work will ask of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vltk.allocator import reuse_freed_memory
from vltk.devices import choose_device, choose_precision
from vltk.jobs.local import worker_count
from vltk.nn.layers import Linear
from vltk.stages.budget import flop_rate
from vltk.systems.system import System

HALF_SPEED_WIDTH = 150  # at about this width, all the rest takes as long as the matrix products


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    cores: int

    @classmethod
    def claim(cls, device: str | None, precision: str | None, workers: int | None) -> "Hardware":
        chosen = choose_device(device)
        hardware = cls(chosen, choose_precision(precision, chosen), worker_count(workers))
        torch.set_num_threads(hardware.cores if workers else min(hardware.cores, torch.get_num_threads()))
        reuse_freed_memory()
        return hardware

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"

    def seconds(self, model: System, work: Callable[[], object]) -> float:
        """A rough time for `work`, from the products it asks of the model's linear layers."""
        flops = 0

        def count(layer: Any, inputs: Any, output: Tensor) -> None:
            nonlocal flops
            flops += 2 * output.numel() * layer.in_features

        hooks = [layer.register_forward_hook(count) for layer in model.modules() if isinstance(layer, Linear)]
        with torch.no_grad():
            work()
        for hook in hooks:
            hook.remove()
        slowdown = 1 + HALF_SPEED_WIDTH / model.preset.width
        return flops * slowdown / flop_rate(self.device.type, self.precision, self.cores)

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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

"""Where an extractor runs: on which devices, in how many processes, and with how many cores each."""

from functools import partial
from typing import NamedTuple, Self

import torch

from vltk.devices import choose_device, choose_precision
from vltk.errors import UsageError
from vltk.jobs.runner import LocalRunner, Runner, Staff

CORES_PER_PROCESS = 8  # threads share one copy of the weights, but more than this queue for the interpreter
# Enough to keep a GPU fed: images take turns on it, while each video's thread has a batch in its memory.
CUDA_THREADS = {"image": 16, "video": 4}


class Placement(NamedTuple):
    device: torch.device  # as a worker names it
    precision: str
    gpus: int  # that are shared out among the workers; 0 if the device is one that was named

    @classmethod
    def choose(cls, runner: Runner, device: str | None, precision: str | None) -> Self:
        takes_all = device in (None, "cuda")
        gpus = runner.gpus(seen_here=torch.cuda.device_count()) if takes_all else 0
        if not (gpus or isinstance(runner, LocalRunner)):
            if device not in (None, "cpu"):
                cause = "The cluster has no GPU" if takes_all else "Ray gives each worker its GPU"
                raise UsageError(f"{cause}: leave out --device {device}.")
            device = "cpu"
        settle = partial(_settle, "cuda" if gpus else device, precision)
        return cls(*(runner.on_gpu(settle) if gpus else settle()), gpus)

    def __str__(self) -> str:
        return f"{f'{self.gpus} GPUs' if self.gpus > 1 else self.device}, {self.precision}"

    def staff(self, runner: Runner, media: str, shards: int) -> Staff:
        if self.device.type == "mps":  # which is not safe to call from several threads
            return Staff(1)
        on_cuda = self.device.type == "cuda"
        wanted = min(self.gpus, runner.cores) if on_cuda else runner.cores // CORES_PER_PROCESS
        processes = max(min(wanted, shards), 1)
        threads = min(runner.cores // processes, runner.most_cores_each(on_cuda))
        if on_cuda:
            return Staff(processes, min(threads, CUDA_THREADS[media]), has_gpu=self.gpus > 0)
        return Staff(max(min(runner.cores // threads, shards), 1), threads)


def _settle(device: str | None, precision: str | None) -> tuple[torch.device, str]:
    chosen = choose_device(device)
    return chosen, choose_precision(precision, chosen)

"""What a run will ask of the machine, judged from a trial batch."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vltk.batches.draws import Draws
from vltk.batches.examples import NO_SAMPLE
from vltk.batches.loader import Loader
from vltk.devices import PRECISIONS
from vltk.errors import VltkError
from vltk.progress import format_bytes, say
from vltk.stages.budget import announce
from vltk.stages.hardware import Hardware, activation_bytes, forward_flops
from vltk.stages.pretrain.request import Execution
from vltk.systems.system import System
from vltk.train.ranks import Team
from vltk.train.schedule import Budget

TRIAL_EXAMPLES = 8
# Last and best weights, and a checkpoint (weights and two moments) while the next is being written.
DISK_BYTES_PER_PARAMETER = 4 * (2 + 2 * 3)
MEMORY_BYTES_PER_PARAMETER = 20  # the weight in two precisions, its two moments, its gradient and their sum
AVERAGE_BYTES_PER_PARAMETER = 4
COMFORTABLE_SHARE = 0.7  # of the memory


@dataclass(frozen=True)
class Needs:
    parameters: int
    example_flops: float  # forward and backward
    seconds: float
    micro_batch: int

    @classmethod
    def judge(
        cls,
        model: System,
        loader: Loader,
        budget: Budget,
        hardware: Hardware,
        team: Team,
        execution: Execution,
    ) -> "Needs":
        """The model is still in fp32, and whole."""
        pictured = np.flatnonzero(loader.examples["sample"] != NO_SAMPLE)
        trial = pictured[np.linspace(0, len(pictured) - 1, TRIAL_EXAMPLES).astype(int)]
        work = partial(model, loader.batch(trial, Draws(0, 0)))
        flops = 3 * forward_flops(model, work) / TRIAL_EXAMPLES
        share = math.ceil(model.preset.batch_size / team.size)
        seconds = budget.steps * share * hardware.seconds(model, flops) if budget.steps else budget.seconds
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if execution.micro_batch_size:
            return cls(parameters, flops, seconds, execution.micro_batch_size)

        each = MEMORY_BYTES_PER_PARAMETER + AVERAGE_BYTES_PER_PARAMETER * bool(model.preset.average_decay)
        fixed = parameters * each / (team.size if execution.fsdp else 1)
        narrowing = PRECISIONS[hardware.precision].itemsize / 4
        example = narrowing * activation_bytes(model, work) / TRIAL_EXAMPLES
        memory = hardware.memory_bytes() / (1 if hardware.device.type == "cuda" else team.local_size)
        fitting = -team.largest(-(COMFORTABLE_SHARE * memory - fixed) / example)[0]
        if fitting < 1:
            raise VltkError(
                f"This model needs about {format_bytes((fixed + example) / COMFORTABLE_SHARE)} of memory, "
                f"and {hardware.device} has {format_bytes(memory)}: use a smaller --size, or --fsdp."
            )
        if (passes := math.ceil(share / int(fitting))) > 1:
            say(f"pretrain: to fit the memory, a step takes {passes} passes (see --micro-batch-size).")
        return cls(parameters, flops, seconds, math.ceil(share / passes))

    def announce(self, model: System, examples: int, hardware: Hardware, team: Team, folder: Path) -> None:
        each = DISK_BYTES_PER_PARAMETER + 3 * AVERAGE_BYTES_PER_PARAMETER * bool(model.preset.average_decay)
        ranks = f"{team.size} ranks, " * (team.size > 1)
        announce(
            f"pretrain: {self.parameters / 1e6:.1f}M parameters on {examples:,} examples ({ranks}{hardware})",
            folder,
            disk_bytes=self.parameters * each
            - sum(path.stat().st_size for path in folder.glob("*.safetensors")),
            seconds=self.seconds,
        )

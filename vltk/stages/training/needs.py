"""What a run will ask of the machine, judged from a trial batch."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from vltk.batches.loader import Batch
from vltk.batches.task_loader import TaskBatch
from vltk.devices import PRECISIONS
from vltk.errors import VltkError
from vltk.progress import format_bytes, say
from vltk.stages.budget import announce
from vltk.stages.hardware import Hardware, activation_bytes, forward_flops
from vltk.stages.training.request import Execution
from vltk.systems.system import System
from vltk.train.ranks import Team
from vltk.train.schedule import Budget

TRIAL_EXAMPLES = 8
# Last and best weights, and a checkpoint (weights and two moments) while the next is being written.
DISK_BYTES_PER_PARAMETER = 4 * (2 + 2 * 3)
KEPT_SHARE = 4 * 2 / DISK_BYTES_PER_PARAMETER  # of that, once the run is complete
MEMORY_BYTES_PER_PARAMETER = 20  # the weight in two precisions, its two moments, its gradient and their sum
AVERAGE_BYTES_PER_PARAMETER = 4
COMFORTABLE_SHARE = 0.7  # of the memory


@dataclass(frozen=True)
class Needs:
    stage: str
    parameters: int
    example_flops: float  # forward and backward
    seconds: float
    micro_batch: int

    @classmethod
    def judge(
        cls,
        stage: str,
        model: System,
        trial: Batch | TaskBatch,
        budget: Budget,
        hardware: Hardware,
        team: Team,
        execution: Execution,
        teacher: System | None = None,
    ) -> "Needs":
        """The model is still in fp32, and whole."""
        work = partial(model, trial)
        flops = 3 * forward_flops(model, work) / TRIAL_EXAMPLES
        share = math.ceil(model.preset.batch_size / team.size)
        teaching = hardware.seconds(teacher, forward_flops(teacher, work) / TRIAL_EXAMPLES) if teacher else 0
        seconds = (budget.steps or 0) * share * (hardware.seconds(model, flops) + teaching) or budget.seconds
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if execution.micro_batch_size:
            return cls(stage, parameters, flops, seconds, execution.micro_batch_size)

        each = MEMORY_BYTES_PER_PARAMETER + AVERAGE_BYTES_PER_PARAMETER * bool(model.preset.average_decay)
        fixed = parameters * each / (team.size if execution.fsdp else 1)
        fixed += sum(parameter.nbytes for parameter in teacher.parameters()) if teacher else 0
        narrowing = PRECISIONS[hardware.precision].itemsize / 4
        example = narrowing * max(activation_bytes(model, work), 1) / TRIAL_EXAMPLES
        memory = hardware.memory_bytes() / (1 if hardware.device.type == "cuda" else team.local_size)
        fitting = -team.largest(-(COMFORTABLE_SHARE * memory - fixed) / example)[0]
        if fitting < 1:
            raise VltkError(
                f"This model needs about {format_bytes((fixed + example) / COMFORTABLE_SHARE)} of memory, "
                f"and {hardware.device} has {format_bytes(memory)}: use a smaller --size, or --fsdp."
            )
        if (passes := math.ceil(share / int(fitting))) > 1:
            say(f"{stage}: to fit the memory, a step takes {passes} passes (see --micro-batch-size).")
        return cls(stage, parameters, flops, seconds, math.ceil(share / passes))

    def announce(self, model: System, examples: int, hardware: Hardware, team: Team, folder: Path) -> None:
        each = DISK_BYTES_PER_PARAMETER + 3 * AVERAGE_BYTES_PER_PARAMETER * bool(model.preset.average_decay)
        ranks = f"{team.size} ranks, " * (team.size > 1)
        announce(
            f"{self.stage}: {self.parameters / 1e6:.1f}M parameters on {examples:,} examples "
            f"({ranks}{hardware})",
            folder,
            disk_bytes=self.parameters * each
            - sum(path.stat().st_size for path in folder.glob("*.safetensors")),
            seconds=self.seconds,
        )


def refuse_too_large(model: System) -> None:
    """Before its weights are drawn on the host, when the system would kill the process without a word."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    if size > (memory := Hardware(torch.device("cpu"), "fp32", 1).memory_bytes()):
        raise VltkError(
            f"This model's weights take {format_bytes(size)}, and this machine has {format_bytes(memory)} "
            "of memory: use a smaller --size."
        )

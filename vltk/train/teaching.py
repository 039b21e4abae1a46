"""Distillation (Hinton et al., 2015), for any system and any task.

Teacher and student meet one batch with the same masks and negatives. Each loss that is a choice among classes
or candidates is mixed with the divergence from the teacher's choice, and keeps its name and its count. So
accumulation, ranks and resuming need to know nothing of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.errors import UsageError
from vltk.nn.perturbation import perturbing
from vltk.objectives.decisions import deciding
from vltk.objectives.losses import Coupling, Loss
from vltk.systems.system import System
from vltk.tasks.task import Task, TaskBatch

RULED_OUT = -1e4  # as a logit. Minus infinity times a probability of 0 would be NaN


@dataclass(frozen=True)
class Teaching:
    """These are settings of `distil`."""

    teacher_share: float = 0.7  # of each loss; the rest is the true targets'
    teacher_temperature: float = 2.0  # which softens both models' choices

    def __post_init__(self) -> None:
        if not (0 < self.teacher_share <= 1 and self.teacher_temperature > 0):
            raise UsageError("teacher_share must be above 0 and at most 1, and teacher_temperature above 0.")


class Teacher:
    def __init__(self, model: System, teaching: Teaching) -> None:
        self.model, self._teaching = model.eval().requires_grad_(False), teaching
        # These corrupt a batch as they would in training, while the layers inside them have no dropout.
        for module in model.modules():
            module.training = isinstance(module, System | Task)
        self.guided: set[str] = set()  # the losses in which it has had a say

    def teach(self, student: System) -> None:
        """From now on, the student's losses in training are the mixed ones."""
        alone: Callable[[Any], dict[str, Loss]] = student.forward
        untaught = {*student.untaught, *self.model.idle}  # an imported model may lack a head
        is_running = False  # a task may call the system for its losses, which are to be mixed only once

        def forward(batch: Batch | TaskBatch) -> dict[str, Loss]:
            nonlocal is_running
            if is_running or not student.training:
                return alone(batch)
            choices: list[Any] = []
            is_running = True
            try:
                with deciding(choices):
                    losses = alone(batch)
            finally:
                is_running = False
            with torch.no_grad(), perturbing(None), deciding(choices, repeats=True):
                known = self.model(batch)
            for name in (name for name in losses if name in known and name not in untaught):
                losses[name] = self._mixed(name, losses[name], known[name], len(batch.image_ids))
            return losses

        vars(student)["forward"] = forward

    def _mixed(self, name: str, own: Loss, known: Loss, batch_size: int) -> Loss:
        if own.coupling and known.coupling:
            coupling = self._coupled(name, own.coupling, known.coupling)
            is_whole = len(coupling.vectors[0]) == batch_size
            total = coupling.loss(*coupling.vectors).total if is_whole else own.total
            return replace(own, total=total, coupling=coupling)
        if own.logits is None or known.logits is None:
            return own
        theirs, words = known.logits, self.model.tokenizer.size
        if own.logits.shape[-1] == words:  # a published table may have spare rows after the tokenizer's
            theirs = theirs[..., :words]
        return self._with(name, own, self._divergence(own.logits, theirs))

    def _coupled(self, name: str, own: Coupling, known: Coupling) -> Coupling:
        """The teacher's vectors are gathered from all the passes and ranks, beside the student's."""
        count = len(own.vectors)

        def loss(*vectors: Tensor) -> Loss:
            ours = own.loss(*vectors[:count])
            with torch.no_grad():
                theirs = known.loss(*vectors[count:]).logits
            if ours.logits is None or theirs is None:
                return ours
            both_ways = self._divergence(ours.logits, theirs) + self._divergence(ours.logits.T, theirs.T)
            return self._with(name, ours, both_ways * ours.count / (2 * len(theirs)))

        return Coupling(own.vectors + known.vectors, loss)

    def _with(self, name: str, own: Loss, divergence: Tensor) -> Loss:
        self.guided.add(name)
        share = self._teaching.teacher_share
        return replace(own, total=torch.lerp(own.total.float(), own.weight * divergence, share))

    def _divergence(self, own: Tensor, known: Tensor) -> Tensor:
        """Summed over rows. The square of the temperature keeps its gradient as large as the loss's own."""
        if own.shape != known.shape:
            raise ValueError(f"The student's logits are {own.shape}, and the teacher's {known.shape}.")
        temperature, is_out = self._teaching.teacher_temperature, own.isinf() | known.isinf()
        own, known = (
            (logits.float() / temperature).masked_fill(is_out, RULED_OUT).log_softmax(-1)
            for logits in (own, known)
        )
        return temperature**2 * (known.exp() * (known - own)).sum()

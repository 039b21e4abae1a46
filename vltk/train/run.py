"""A training run's progress, and the checkpoints from which it continues."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from vltk.errors import VltkError
from vltk.nn.lora import merged
from vltk.store.names import AVERAGE_WEIGHTS, BEST_WEIGHTS, CHECKPOINT, LAST_WEIGHTS, METRICS
from vltk.store.parquet import read_parquet, write_parquet
from vltk.train.history import HELD_OUT, History, Row
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import Team
from vltk.train.saved import load_tensors, save_tensors

CHECKPOINT_EVERY_SECONDS = 30
CHECKPOINT_SHARE = 0.02  # of the time, at most: a large model is saved less often
SCORE = "score"  # the held-out figure that chooses the best weights, where there is no `loss`
UNREAD_STEPS = 10  # reading a loss waits for the GPU, which then idles until the next step is queued


class Run:
    """Starts from the checkpoint in `folder`, if there is one. Of a team's, only the leader's writes."""

    def __init__(self, folder: Path, optimiser: Optimiser, team: Team) -> None:
        self._folder, self._optimiser, self._team = folder, optimiser, team
        self.history = History()  # of the steps whose losses have been read
        self._unread: list[tuple[Row, Mapping[str, Tensor]]] = []
        if (folder / CHECKPOINT).exists():
            state, notes = load_tensors(folder / CHECKPOINT)
            optimiser.restore(state)
            self.history = History(_saved_metrics(folder, notes["step"]))
        self.step_zero: Row = {}  # the held-out figures before the first step, if they were taken
        self.checks = self.history.validations()  # each validation's step and figures
        if len(set(map(abs, team.largest(self.step, -self.step)))) > 1:
            raise VltkError(
                f"The ranks see different checkpoints in {folder}: put it on a disk that all share."
            )
        self._started = time.monotonic() - (self.history.last["seconds"] if self.history else 0)
        self._next_checkpoint = self.seconds + CHECKPOINT_EVERY_SECONDS

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.history) + len(self._unread)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_checkpoint_due(self) -> bool:
        return self.seconds >= self._next_checkpoint

    def record(self, values: Mapping[str, Tensor], learning_rate: float) -> None:
        row = {"step": self.step + 1, "seconds": self.seconds, "learning_rate": learning_rate}
        self._unread.append((row, values))
        if not values["loss"].is_cuda or len(self._unread) >= UNREAD_STEPS or not self.history:
            self._read_losses()

    def record_step_zero(self, values: Row) -> None:
        """The weights that a run begins with are the best until others beat them."""
        self.step_zero = values
        self._save(BEST_WEIGHTS, merged(self._optimiser.weights()))
        self._started = time.monotonic()

    def record_validation(self, values: Row) -> None:
        """Add held-out figures to the last step's row, and keep the weights if they are the best yet."""
        self._read_losses()
        if not math.isfinite(_merit(values)):
            raise VltkError(
                f"The held-out loss is not finite at step {self.step:,}: lower --set learning_rate=..."
            )
        earlier = filter(None, [self.step_zero, *(figures for _, figures in self.checks)])
        best = max(map(_merit, earlier), default=-math.inf)
        self.history.last.update({HELD_OUT + name: value for name, value in values.items()})
        self.checks.append((self.step, values))
        if self._team.largest(_merit(values) > best)[0]:
            self._save(BEST_WEIGHTS, merged(self._optimiser.weights()))

    def checkpoint(self) -> None:
        before = self.seconds
        self._write_metrics()  # first, so that they never lack a step that the checkpoint has
        self._save(CHECKPOINT, self._optimiser.state())
        self._team.wait()  # or the others, who write nothing, would soon find the next one due
        wait = max(CHECKPOINT_EVERY_SECONDS, (self.seconds - before) / CHECKPOINT_SHARE)
        self._next_checkpoint = self.seconds + wait

    def finish(self, averaged: bool) -> None:
        self._write_metrics()
        weights = merged(self._optimiser.weights())
        self._save(LAST_WEIGHTS, weights)
        if not (self._folder / BEST_WEIGHTS).exists():
            self._save(BEST_WEIGHTS, weights)
        if averaged:
            self._save(AVERAGE_WEIGHTS, merged(self._optimiser.weights(averaged=True)))

    def _read_losses(self) -> None:
        """Nothing is saved before this has found every step sound."""
        for row, values in self._unread:
            row |= zip(values, torch.stack(list(values.values())).tolist(), strict=True)
            if not math.isfinite(row["loss"] + row["gradient_norm"]):
                raise VltkError(
                    f"The loss or its gradient is not finite at step {row['step']:,}: "
                    "lower the rate with --set learning_rate=..., or check the input with `vltk verify`."
                )
            self.history.append(row)
        self._unread = []

    def _save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if self._team.leads:
            save_tensors(self._folder / name, tensors, step=self.step)

    def _write_metrics(self) -> None:
        self._read_losses()
        if self._team.leads:
            write_parquet(self.history.table(), self._folder / METRICS)


def _merit(figures: Row) -> float:
    return figures[SCORE] if SCORE in figures else -figures["loss"]


def _saved_metrics(folder: Path, steps: int) -> pa.Table:
    """A run that went on from fewer rows would repeat steps with the checkpoint's weights."""
    if not (folder / METRICS).exists() or len(table := read_parquet(folder / METRICS)) < steps:
        raise VltkError(
            f"{folder / METRICS} lacks some of the checkpoint's {steps:,} steps: restore it, or delete "
            f"{CHECKPOINT} to start again."
        )
    return table.slice(0, steps)

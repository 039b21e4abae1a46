"""A training run's progress, and the checkpoints from which it continues."""

import math
import time
from pathlib import Path

import pyarrow as pa

from vltk.store.names import BEST_WEIGHTS, CHECKPOINT, LAST_WEIGHTS, METRICS
from vltk.store.shards import read_parquet, write_parquet
from vltk.train.optimiser import Optimiser
from vltk.train.saved import load_tensors, save_tensors

CHECKPOINT_EVERY_SECONDS = 30
CHECKPOINT_SHARE = 0.02  # of the time, at most: a large model is saved less often


class Run:
    """Starts from the checkpoint in `folder`, if there is one."""

    def __init__(self, folder: Path, optimiser: Optimiser) -> None:
        self._folder, self._optimiser = folder, optimiser
        self.rows: list[dict[str, float]] = []  # one per step
        if (folder / CHECKPOINT).exists():
            state, notes = load_tensors(folder / CHECKPOINT)
            optimiser.restore(state)
            self.rows = read_parquet(folder / METRICS).slice(0, notes["step"]).to_pylist()
        self._started = time.monotonic() - (self.rows[-1]["seconds"] if self.rows else 0)
        self._next_checkpoint = self.seconds + CHECKPOINT_EVERY_SECONDS

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.rows)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def record(self, values: dict[str, float]) -> None:
        self.rows.append({"step": self.step + 1, "seconds": self.seconds, **values})

    def record_validation(self, values: dict[str, float]) -> None:
        """Add held-out figures to the last step's row, and keep the weights if they are the best yet."""
        best = min(
            (row["val_loss"] for row in self.rows if row.get("val_loss") is not None), default=math.inf
        )
        self.rows[-1] |= {f"val_{name}": value for name, value in values.items()}
        if values["loss"] < best:
            save_tensors(self._folder / BEST_WEIGHTS, self._optimiser.weights(), step=self.step)

    def checkpoint_if_due(self) -> None:
        if (before := self.seconds) >= self._next_checkpoint:
            self.checkpoint()
            wait = max(CHECKPOINT_EVERY_SECONDS, (self.seconds - before) / CHECKPOINT_SHARE)
            self._next_checkpoint = self.seconds + wait

    def checkpoint(self) -> None:
        self._write_metrics()  # first, so that they never lack a step that the checkpoint has
        save_tensors(self._folder / CHECKPOINT, self._optimiser.state(), step=self.step)

    def finish(self) -> None:
        self._write_metrics()
        for name in (
            [LAST_WEIGHTS] if (self._folder / BEST_WEIGHTS).exists() else [LAST_WEIGHTS, BEST_WEIGHTS]
        ):
            save_tensors(self._folder / name, self._optimiser.weights(), step=self.step)

    def _write_metrics(self) -> None:
        names = dict.fromkeys(name for row in self.rows for name in row)
        write_parquet(
            pa.table({name: [row.get(name) for row in self.rows] for name in names}), self._folder / METRICS
        )

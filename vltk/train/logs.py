"""Sending a run's figures to TensorBoard or Weights & Biases, with how fast it goes."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vltk.errors import UsageError, unknown
from vltk.store.files import mirrored
from vltk.train.history import History

Write = Callable[[int, Mapping[str, float]], None]
SPEED_EVERY_SECONDS = 2


@contextmanager
def _tensorboard(folder: Path, config: Mapping[str, Any], step: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    # Steps that a killed run logged after its last checkpoint are taken again.
    with mirrored(folder / "logs") as logs, SummaryWriter(str(logs), purge_step=step + 1) as writer:
        yield write


@contextmanager
def _wandb(folder: Path, config: Mapping[str, Any], step: int) -> Iterator[Write]:
    import wandb

    name = hashlib.sha256(f"{folder}{config}".encode()).hexdigest()[:16]
    with mirrored(folder / "logs") as logs:
        try:
            run = wandb.init(dir=logs, id=name, name=folder.name, config=dict(config), resume="allow")
        except wandb.Error as error:
            raise UsageError(
                f"Weights & Biases refused ({error}): log in, or set WANDB_MODE=offline."
            ) from error
        with run:
            run.define_metric("*", step_metric="step")
            yield lambda step, values: run.log({"step": step, **values})


LOGS = {"tensorboard": _tensorboard, "wandb": _wandb}


def check_logs(names: Sequence[str]) -> None:
    for name in names:
        if name not in LOGS:
            raise unknown("--log", name, LOGS)
        if not find_spec(name):
            raise UsageError(f"--log {name} needs its library: pip install {name}.")


class Log:
    """`peak_pairs` is how many a second the team would train if it only multiplied matrices."""

    def __init__(self, writers: Sequence[Write], step: int, batch_size: int, peak_pairs: float) -> None:
        self._writers, self._batch_size, self._peak_pairs = writers, batch_size, peak_pairs
        self._written = self._timed_step = step
        self._timed_at, self._waited = time.monotonic(), 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._waited += time.monotonic() - started

    def catch_up(self, history: History, is_final: bool = False) -> None:
        """Write the rows that are new."""
        if not self._writers or len(history) == self._written:
            return
        for row in history.after(self._written):
            self._write(int(row["step"]), {name: value for name, value in row.items() if name != "step"})
        self._written = step = len(history)
        if (seconds := time.monotonic() - self._timed_at) >= SPEED_EVERY_SECONDS or is_final:
            pairs = (step - self._timed_step) * self._batch_size / seconds
            speed = {"pairs_per_second": pairs, "data_wait_share": self._waited / seconds}
            self._write(step, speed | {"peak_share": pairs / self._peak_pairs})
            self._timed_step, self._timed_at, self._waited = step, time.monotonic(), 0.0

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        for write in self._writers:
            write(step, values)


@contextmanager
def open_writers(
    names: Sequence[str], folder: Path, config: Mapping[str, Any], step: int
) -> Iterator[list[Write]]:
    with ExitStack() as stack:
        yield [stack.enter_context(LOGS[name](folder, config, step)) for name in dict.fromkeys(names)]

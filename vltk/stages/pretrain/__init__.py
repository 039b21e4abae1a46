"""The pretrain stage: datasets or their features become a model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vltk.stages.pretrain.run import Pretraining
from vltk.stages.training.request import Execution, Request
from vltk.store.artifact import PathLike
from vltk.store.paths import listed
from vltk.train.launch import run_on


def pretrain(
    data: PathLike | Sequence[PathLike],
    *,
    arch: str | None = None,
    size: str | None = None,
    init: PathLike | None = None,
    mix: Sequence[float] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    train_split: str = "train",
    val_split: str | None = None,
    settings: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    devices: int = 1,
    fsdp: bool = False,
    micro_batch_size: int | None = None,
    recompute: bool = False,
    compile: bool = False,
    loader_workers: int | None = None,
    stop_after: str | None = None,
    log: Sequence[str] = (),
    dry_run: bool = False,
) -> Path:
    """Pretrain a system, and return the model's folder. Calling it again finishes an interrupted run.

    The keywords are the options of `vltk pretrain`; `settings` holds those given by --set.
    """
    given = locals()
    request, execution = Request.settle(given), Execution.settle(given)
    return run_on(devices, Pretraining(listed(data), request, execution, output, dry_run))

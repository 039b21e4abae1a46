"""The distil stage: a trained model teaches a smaller one of the same system."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vltk.stages.distil.request import TunedStudentRequest, settle
from vltk.stages.distil.run import PretrainedDistilling, TunedDistilling
from vltk.stages.evaluate.beside import measure_beside
from vltk.stages.training.request import Execution
from vltk.store.artifact import Artifact, PathLike
from vltk.store.paths import listed
from vltk.train.launch import run_on
from vltk.train.ranks import Team


def distil(
    model: PathLike,
    *,
    size: str,
    data: PathLike | Sequence[PathLike] = (),
    mix: Sequence[float] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    train_split: str | None = None,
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
    """Train a student of `model`, and return its folder. Calling it again finishes an interrupted run.

    The keywords are the options of `vltk distil`; `settings` holds those given by --set.
    """
    given = locals()
    request, execution = settle(given), Execution.settle(given)
    course = TunedDistilling if isinstance(request, TunedStudentRequest) else PretrainedDistilling
    path = run_on(devices, course(listed(data or ()), request, execution, output, dry_run))
    if request.init and not dry_run and Team.of_this_process().leads:
        measure_beside(Artifact.open(path), request.init, workers=workers, device=device, precision=precision)
    return path

"""The compare stage: variants are trained and scored alike, or finished runs are taken, and then tested."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from vltk.errors import UsageError, unknown
from vltk.progress import say
from vltk.stages.adopt import open_data
from vltk.stages.compare.display import write_all
from vltk.stages.compare.plans import OfFinishedRuns, OfTraining
from vltk.stages.compare.summary import summarise
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import UNNAMED_INPUT
from vltk.store.output import Output, current_command, stem
from vltk.tasks import TASKS


def compare(
    inputs: PathLike | Sequence[PathLike],
    *,
    arch: str | Sequence[str] = (),
    features: str | Sequence[str] = (),
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    size: str | None = None,
    also: Sequence[PathLike] = (),
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seeds: int | Sequence[int] | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    task: str | None = None,
    zero_shot: bool = False,
    finetune_steps: int | None = None,
    finetune_epochs: float | None = None,
    finetune_minutes: float | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    gallery: int | Literal["usual"] | None = "usual",
    limit: int | None = None,
    best: bool = False,
    measure: str | None = None,
    baseline: str | None = None,
    allow_differences: bool = False,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    devices: int = 1,
    micro_batch_size: int | None = None,
    dry_run: bool = False,
) -> Path:
    """Compare variants, and return the folder that holds `comparison.json`. Calling it again finishes it.

    `inputs` are datasets or features to train on, or else finished models or scores. The keywords are the
    options of `vltk compare`; `settings` holds those given by --set, and `variants` those by --variant.
    """
    given = dict(locals())
    if task not in (None, *TASKS):
        raise unknown("task", str(task), TASKS)
    if zero_shot and not task:
        raise UsageError("--zero-shot is for a task: name one with --task.")
    paths = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Sequence) else inputs
    opened = list(map(open_data, paths))
    kinds = {one.kind for one in opened}
    trains = kinds <= {"dataset", "features"}
    if not kinds or not (trains or kinds <= {"model", "scores"}):
        found = "".join(
            f" {kind.capitalize()}: {one.path}." for kind, one in {one.kind: one for one in opened}.items()
        )
        raise UsageError(
            f"Give either datasets or features to train on, or else finished models or scores.{found}"
        )
    with _as_inner_stages(opened[0]):
        plan = (OfTraining if trains else OfFinishedRuns)(opened, given)
    options = plan.options | {name: given[name] for name in ("measure", "baseline")}
    # One that trains has its folder by the time that it is refused, and is then finished in it.
    if not trains:
        options["allow_differences"] = allow_differences
    name = stem(opened[0]).removesuffix("-scores")  # or a pattern for all the scores would match it next time
    out = Output("comparison", f"{name}-comparison", options, plan.inputs, output)
    if out.is_complete:
        say(f"compare: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(*out.manifest.files)

    with _as_inner_stages(opened[0]):
        plan.forecast()
    if dry_run:
        return out.path
    with ExitStack() as stack:
        if trains:
            stack.enter_context(out.writing())
        with _as_inner_stages(opened[0]):
            runs = plan.run()
        summary = summarise(runs, measure, baseline, allow_differences, out.path)
        if not trains:  # only now, so that runs which cannot be compared leave no folder behind
            stack.enter_context(out.writing())
        workspace.remember(out.path)  # the ranks of --devices are other processes, which nothing pinned
        counts = {"variants": len(runs), "runs": sum(map(len, runs.values()))}
        return out.finish(counts, files=write_all(summary, out.path))


@contextmanager
def _as_inner_stages(first_input: Artifact) -> Iterator[None]:
    """What they leave unfinished names this command, with the input that it found for itself."""
    command = current_command.get()
    if command and command.endswith(UNNAMED_INPUT):
        command = command.removesuffix(UNNAMED_INPUT) + shlex.quote(str(first_input.path))
    token = current_command.set(command)
    try:
        with workspace.pinned():
            yield
    finally:
        current_command.reset(token)

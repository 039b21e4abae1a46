"""What the stage commands share: their common options, where input comes from, and what goes to stdout."""

import os
import shlex
import stat
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vltk.errors import UsageError, VltkError

if TYPE_CHECKING:
    from vltk.store.manifest import Kind

MOST_PIPED_BYTES = 10_000_000

output_option = click.option(
    "-o", "--output", metavar="DIR", help="Where to write. Default: a folder in ./vltk-out or $VLTK_HOME."
)
workers_option = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Cores to use. Default: all that are allowed."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Print the disk and time needed, and stop.")
device_option = click.option(
    "--device", metavar="NAME", help="cuda, cuda:N, mps or cpu. Default: the first found."
)
precision_option = click.option(
    "--precision", type=click.Choice(["bf16", "fp32"]), help="Default: bf16 where the hardware has it."
)
runner_option = click.option(
    "--runner", default="local", metavar="NAME", help="local (the default), or ray for a running Ray cluster."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")


def _forget_part(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """The command that an artifact remembers is the one that finishes it, whichever parts are left."""
    if text is not None:
        from vltk.store.parts import Part

        Part.parse(text)  # before any pipe
        words = shlex.split(context.meta["command"])
        pairs = zip(["", *words], words, strict=False)
        kept = [word for before, word in pairs if "--part" not in (before, word.partition("=")[0])]
        context.meta["command"] = shlex.join(kept)
    return text


part_option = click.option(
    "--part",
    metavar="I/N",
    callback=_forget_part,
    help="Do one share of the shards, as a task of a job array.",
)


def run_stage(stage: Callable[..., Path], *inputs: Any, quiet: bool = False, **options: Any) -> Path:
    """Call a stage, and print its artifact's path unless `quiet`, a dry run, or other parts are left."""
    from vltk.store.manifest import Manifest
    from vltk.store.output import current_command

    current_command.set(click.get_current_context().meta["command"])
    path = stage(*inputs, **options)
    if not (quiet or options.get("dry_run")) and (not options.get("part") or Manifest.read(path).complete):
        click.echo(path)
    return path


def find_input(named: str | None, *kinds: "Kind") -> str:
    path, *others = find_inputs([] if named is None else [named], *kinds)
    if others:
        name = click.get_current_context().info_name
        raise UsageError(f"`vltk {name}` takes one path, but the pipe held {1 + len(others):,} lines.")
    return path


def find_inputs(named: Sequence[str], *kinds: "Kind") -> list[str]:
    """The paths that were named, or else piped in, or else the nearest of `kinds` to the workspace's last."""
    if named:
        return list(named)
    from vltk.store.manifest import UNNAMED_INPUT

    paths = _read_pipe() if _stdin_is_pipe() else [_nearest_in_workspace(kinds)]
    click.get_current_context().meta["command"] += f" {shlex.join(paths) if paths[1:] else UNNAMED_INPUT}"
    return paths


def _stdin_is_pipe() -> bool:
    try:
        return sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)
    except OSError:  # a stand-in for stdin, with no descriptor
        return False


def _read_pipe() -> list[str]:
    name = click.get_current_context().info_name
    click.echo(f"{name}: waiting for a path on stdin.", err=True)
    if len(piped := sys.stdin.buffer.read(MOST_PIPED_BYTES + 1)) > MOST_PIPED_BYTES:
        raise UsageError(
            f"The pipe into `vltk {name}` holds over {MOST_PIPED_BYTES:,} bytes: it takes paths."
        )
    paths = [os.fsdecode(line) for line in piped.splitlines() if line.strip()]
    if not paths:
        raise VltkError(
            f"The pipe into `vltk {name}` was empty: fix the command before it, or name the input."
        )
    return paths


def _nearest_in_workspace(kinds: "tuple[Kind, ...]") -> str:
    from vltk.store import workspace
    from vltk.store.artifact import describe_kinds

    last = workspace.last_artifact()
    for artifact in last.lineage() if last else ():
        if not kinds or artifact.kind in kinds:
            click.echo(f"Using {artifact.path}", err=True)
            return str(artifact.path)
    if last and not last.manifest.complete:
        raise VltkError(f"{last.path} is incomplete: {last.how_to_finish}")
    wanted = describe_kinds(kinds) or "an artifact"
    raise UsageError(
        f"No input was named, and the last work in {workspace.home()} does not lead to {wanted}: "
        "name one, or run the stage that makes it."
    )

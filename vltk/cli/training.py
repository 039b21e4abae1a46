"""The options that the commands which train or score a model share."""

import os
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError


def _weights(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.replace(":", ",").split(",")]
    except ValueError:
        raise click.BadParameter(f"it takes a number for each input, as in 3,1, not {text!r}.") from None


def _gallery(context: click.Context, parameter: click.Parameter, text: str | None) -> int | str | None:
    if text and text != "all" and not (text.isdecimal() and int(text) > 1):
        raise UsageError(f"--gallery takes a number above 1 or 'all', not {text!r}.")
    return None if text == "all" else int(text) if text else "usual"


gallery_option = click.option(
    "--gallery",
    callback=_gallery,
    metavar="N|all",
    help="Images to rank among. Default: 100, or the official number.",
)


def settings_of(assignments: tuple[str, ...]) -> dict[str, str]:
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise UsageError(f"--set takes KEY=VALUE, not {malformed[0]!r}.")
    return {key.strip(): value.strip() for key, _, value in (one.partition("=") for one in assignments)}


def settings_option(description: str) -> Callable[..., Any]:
    return click.option(
        "--set",
        "settings",
        multiple=True,
        callback=lambda context, parameter, assignments: settings_of(assignments),
        metavar="KEY=VALUE",
        help=description,
    )


OPTIONS = [
    click.option(
        "--mix", callback=_weights, metavar="W,W", help="The inputs' weights. Default: their sizes."
    ),
    click.option("--steps", type=int, metavar="N", help="The length of the run, in steps,"),
    click.option("--epochs", type=float, metavar="N", help="or in epochs (the default),"),
    click.option("--minutes", type=float, metavar="M", help="or in minutes."),
    click.option("--batch-size", type=int, metavar="B", help="Examples a step, over all devices."),
    click.option("--seed", type=int, default=0, show_default=True, metavar="S"),
    click.option("--train-split", metavar="A+B", help="Default: train."),
    click.option("--val-split", metavar="S", help="Default: the dataset's validation split."),
    settings_option("Change a setting of the preset."),
    conventions.output_option,
    conventions.workers_option,
    conventions.device_option,
    conventions.precision_option,
    click.option(
        "--devices", type=int, default=1, metavar="N", help="Train on this many of the machine's GPUs."
    ),
    click.option(
        "--fsdp", is_flag=True, help="Slice the weights and the optimiser's state among the devices."
    ),
    click.option("--micro-batch-size", type=int, metavar="B", help="Examples a pass. Default: all that fit."),
    click.option("--recompute", is_flag=True, help="Save memory by running each layer again going backward."),
    click.option("--compile", is_flag=True, help="On CUDA, fuse the layers' small steps. For large batches."),
    click.option("--loader-workers", type=int, metavar="N", help="Batches loaded ahead. Default: 3 on CUDA."),
    click.option(
        "--stop-after", metavar="TIME", help="Save and stop after 90m, 11.5h, 11:30:00 or 500steps."
    ),
    click.option("--log", multiple=True, metavar="tensorboard|wandb", help="Also send the figures there."),
    conventions.dry_run_option,
]


def training_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return reduce(lambda decorated, option: option(decorated), reversed(OPTIONS), command)


def refuse_pipe_under_torchrun() -> None:
    if "LOCAL_RANK" in os.environ:
        raise UsageError("Under torchrun the ranks cannot share a pipe: name the input.")


def run_training(stage: Callable[..., Path], first: Any, options: dict[str, Any]) -> None:
    """Of torchrun's ranks, only the leader prints the model's path."""
    from vltk.train.ranks import Team

    if options["train_split"] is None:  # the stage has its own default
        del options["train_split"]
    conventions.run_stage(stage, first, quiet=not Team.of_this_process().leads, **options)

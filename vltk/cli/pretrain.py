import os
from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError
from vltk.systems import SIZES, SYSTEMS, find_system


def _weights(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.replace(":", ",").split(",")]
    except ValueError:
        raise click.BadParameter(f"it takes a number for each input, as in 3,1, not {text!r}.") from None


def settings_of(assignments: tuple[str, ...]) -> dict[str, str]:
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise UsageError(f"--set takes KEY=VALUE, not {malformed[0]!r}.")
    return {key.strip(): value.strip() for key, _, value in (one.partition("=") for one in assignments)}


@click.command("pretrain")
@click.argument("data", metavar="[IN]...", nargs=-1)
@click.option("--arch", metavar="NAME", help=f"One of: {', '.join(SYSTEMS)}.")
@click.option("--size", type=click.Choice(SIZES), help="Default: base.")
@click.option("--init", metavar="MODEL", help="Go on from this model's weights and settings.")
@click.option("--mix", callback=_weights, metavar="W,W", help="The inputs' weights. Default: their sizes.")
@click.option("--steps", type=int, metavar="N", help="The length of the run, in steps,")
@click.option("--epochs", type=float, metavar="N", help="or in epochs (default: the system's own),")
@click.option("--minutes", type=float, metavar="M", help="or in minutes.")
@click.option("--batch-size", type=int, metavar="B", help="Examples a step, over all devices.")
@click.option("--seed", type=int, default=0, show_default=True, metavar="S")
@click.option("--train-split", default="train", show_default=True, metavar="A+B")
@click.option("--val-split", metavar="S", help="Default: the dataset's validation split.")
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting of the preset."
)
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@click.option("--devices", type=int, default=1, metavar="N", help="Train on this many of the machine's GPUs.")
@click.option("--fsdp", is_flag=True, help="Slice the weights and the optimiser's state among the devices.")
@click.option("--micro-batch-size", type=int, metavar="B", help="Examples a pass. Default: all that fit.")
@click.option("--recompute", is_flag=True, help="Save memory by running each layer again going backward.")
@click.option("--compile", is_flag=True, help="On CUDA, fuse the layers' small steps. For large batches.")
@click.option("--loader-workers", type=int, metavar="N", help="Batches loaded ahead. Default: 3 on CUDA.")
@click.option("--stop-after", metavar="TIME", help="Save and stop after 90m, 11.5h, 11:30:00 or 500steps.")
@click.option("--log", multiple=True, metavar="tensorboard|wandb", help="Also send the figures there.")
@conventions.dry_run_option
def command(data: tuple[str, ...], assignments: tuple[str, ...], **options: Any) -> None:
    """Pretrain a published system on features or pixels. Several inputs are mixed."""
    if options["arch"]:
        find_system(options["arch"])  # before the slow import
    options["settings"] = settings_of(assignments)
    from vltk.stages.pretrain import pretrain
    from vltk.stages.pretrain.request import Execution, Request
    from vltk.train.ranks import Team

    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    Request.settle(options), Execution.settle(options)
    if not data and "LOCAL_RANK" in os.environ:
        raise UsageError("Under torchrun the ranks cannot share a pipe: name the input.")
    paths = conventions.find_inputs(data, "features", "dataset")
    conventions.run_stage(pretrain, paths, quiet=not Team.of_this_process().leads, **options)

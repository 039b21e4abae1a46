from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import refuse_pipe_under_torchrun, run_training, training_options
from vltk.systems import SIZES, SYSTEMS, find_system


@click.command("pretrain")
@click.argument("data", metavar="[IN]...", nargs=-1)
@click.option("--arch", metavar="NAME", help=f"One of: {', '.join(SYSTEMS)}.")
@click.option("--size", type=click.Choice(SIZES), help="Default: base.")
@click.option("--init", metavar="MODEL", help="Go on from this model's weights and settings.")
@training_options
def command(data: tuple[str, ...], **options: Any) -> None:
    """Pretrain a published system on features or pixels. Several inputs are mixed."""
    if options["arch"]:
        find_system(options["arch"])  # before the slow import
    from vltk.stages.pretrain import pretrain
    from vltk.stages.training.request import Execution, Request

    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    Request.settle(options), Execution.settle(options)
    if not data:
        refuse_pipe_under_torchrun()
    paths = conventions.find_inputs(data, "features", "dataset")
    run_training(pretrain, paths, options)

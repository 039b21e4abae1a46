from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError
from vltk.systems import SIZES, SYSTEMS, find_system


@click.command("pretrain")
@click.argument("data", metavar="[IN]", required=False)
@click.option("--arch", required=True, metavar="NAME", help=f"One of: {', '.join(SYSTEMS)}.")
@click.option("--size", type=click.Choice(SIZES), default="base", show_default=True)
@click.option("--steps", type=int, metavar="N", help="The length of the run, in steps,")
@click.option("--epochs", type=float, metavar="N", help="or in epochs (default: the system's own),")
@click.option("--minutes", type=float, metavar="M", help="or in minutes.")
@click.option("--batch-size", type=int, metavar="B", help="Examples a step. Default: the system's own.")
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
@conventions.dry_run_option
def command(data: str | None, assignments: tuple[str, ...], **options: Any) -> None:
    """Pretrain a published system on features or pixels."""
    find_system(options["arch"])  # before the slow import
    if malformed := [assignment for assignment in assignments if "=" not in assignment]:
        raise UsageError(f"--set takes KEY=VALUE, not {malformed[0]!r}.")
    settings = {key.strip(): value.strip() for key, _, value in (one.partition("=") for one in assignments)}
    from vltk.stages.pretrain import pretrain, settle

    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    names = ("arch", "size", "steps", "epochs", "minutes", "batch_size", "seed", "device")
    settle(settings=settings, **{name: options[name] for name in names})
    data = conventions.find_input(data, "features", "dataset")
    conventions.run_stage(pretrain, data, settings=settings, **options)

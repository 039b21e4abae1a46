from typing import Any

import click

from vltk.cli import conventions
from vltk.features import EXTRACTORS, make_plan

STAGE_OPTIONS = ("output", "workers", "device", "precision", "dry_run")


@click.command("extract")
@click.argument("dataset", metavar="[IN]", required=False)
@click.option(
    "--features",
    default="region",
    show_default=True,
    metavar="KIND",
    help=f"One of: {', '.join(EXTRACTORS)}.",
)
@click.option("--model", metavar="NAME_OR_PATH", help="The detector. Default: facebook/detr-resnet-50.")
@click.option(
    "--image-size", type=int, metavar="N", help="The short side that the model sees. Default: its own."
)
@click.option("--regions", type=int, metavar="N", help="Regions an image. Default: 36, or with --boxes all.")
@click.option("--boxes", is_flag=True, help="Pool the boxes in the dataset's boxes table, and detect none.")
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@conventions.dry_run_option
def command(dataset: str | None, **options: Any) -> None:
    """Turn a dataset's images into features."""
    from vltk.stages.extract import extract

    if dataset is None:  # report a mistake before waiting on a pipe
        make_plan(**{name: value for name, value in options.items() if name not in STAGE_OPTIONS})
    dataset = conventions.find_input(dataset, "dataset")
    conventions.run_stage(extract, dataset, **options)

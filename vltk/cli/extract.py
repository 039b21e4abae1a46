from typing import Any

import click

from vltk.cli import conventions
from vltk.features import EXTRACTORS, make_plan

STAGE_OPTIONS = ("output", "workers", "part", "runner", "device", "precision", "dry_run")


@click.command("extract")
@click.argument("dataset", metavar="[IN]", nargs=-1)
@click.option(
    "--features",
    default="region",
    show_default=True,
    metavar="KIND",
    help=f"One of: {', '.join(EXTRACTORS)}.",
)
@click.option("--model", metavar="NAME_OR_PATH", help="The detector or backbone; embedding: a trained model.")
@click.option(
    "--image-size", type=int, metavar="N", help="The short side that the model sees. Default: its own."
)
@click.option("--regions", type=int, metavar="N", help="region: how many. Default: 36, or with --boxes all.")
@click.option("--threshold", type=float, metavar="P", help="region: keep those this confident, up to 100.")
@click.option("--min-regions", type=int, metavar="N", help="region: the fewest with --threshold. Default: 1.")
@click.option("--boxes", is_flag=True, help="region: pool the dataset's boxes table, and detect none.")
@click.option("--backbone", metavar="NAME_OR_PATH", help="region: pool this network's map instead.")
@click.option("--grid", metavar="N|RxC", help="grid, patch, frame: pool the map to these cells, such as 1.")
@click.option("--crops", is_flag=True, help="region, grid: run the backbone on each box's own pixels.")
@click.option("--patch-size", type=int, metavar="N", help="patch, codes: pixels a side. Default: 32, and 8.")
@click.option("--fps", type=float, metavar="R", help="frame, region: frames a second. Or rows a second.")
@click.option("--classes", is_flag=True, help="frame: also keep the scores of the model's own classifier.")
@click.option("--window", type=int, metavar="N", help="frame: frames in each window of a video model.")
@click.option("--decoder", metavar="NAME", help="frame: pyav (the default) or decord.")
@click.option("--over", metavar="KIND", help="codes: pixels, or the kind of features to quantise.")
@click.option("--vocabulary", type=int, metavar="N", help="codes: how many there are. Default: 1024.")
@click.option("--levels", type=int, metavar="N", help="codes: the depth of the k-means tree. Default: 2.")
@click.option("--steps", type=int, metavar="N", help="codes: the autoencoder's training. Default: 2000.")
@click.option("--dvae", is_flag=True, help="codes: train the autoencoder as DALL-E's was.")
@click.option("--seed", type=int, metavar="S", help="codes: for the fitting. Default: 0.")
@click.option("--codebook", metavar="DIR", help="codes: use the codebook of these codes, and fit none.")
@conventions.output_option
@conventions.workers_option
@conventions.part_option
@conventions.runner_option
@click.option("--device", metavar="NAME", help="cuda, cuda:N, mps or cpu. Default: every GPU, if any.")
@conventions.precision_option
@conventions.dry_run_option
def command(dataset: tuple[str, ...], **options: Any) -> None:
    """Turn a dataset's images or videos into features."""
    from vltk.stages.extract import extract

    # Report a mistake before waiting on a pipe. What codes are over may depend on what the pipe brings.
    if not dataset and (options["features"] != "codes" or options["over"]):
        make_plan(**{name: value for name, value in options.items() if name not in STAGE_OPTIONS})
    conventions.run_stage(extract, dataset or conventions.find_input(None, "dataset"), **options)

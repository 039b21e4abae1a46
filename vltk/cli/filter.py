"""`vltk filter`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("filter", short_help="Keep the part of a dataset that passes some rules.")
@click.argument("dataset", metavar="[IN]", nargs=-1)
@click.option("--where", multiple=True, metavar="CONDITION", help="On the index's columns: 'width >= 256'.")
@click.option("--min-image-size", type=int, metavar="N", help="The least short side, as stored.")
@click.option("--max-aspect-ratio", type=float, metavar="R", help="Drop longer, narrower images.")
@click.option("--min-caption-length", type=int, metavar="N", help="In characters.")
@click.option("--max-caption-length", type=int, metavar="N", help="In characters.")
@click.option("--min-words", type=int, metavar="N", help="Drop shorter captions.")
@click.option("--max-words", type=int, metavar="N", help="Drop longer captions.")
@click.option("--duplicates", type=click.Choice(["exact", "near"]), help="Keep one copy of each image.")
@click.option("--distance", type=int, metavar="BITS", help="Between the hashes of near copies. Default: 4.")
@click.option("--model", metavar="MODEL", help="A model, or a Hub name, to score captions with.")
@click.option("--min-score", type=float, metavar="X", help="Drop captions that --model scores lower.")
@click.option("--keep-share", type=float, metavar="F", help="Keep this share of captions, the best scored.")
@click.option("--exclude", multiple=True, metavar="DATASET", help="Drop the images that it holds out.")
@click.option("--exclude-split", metavar="A+B", help="Its splits to exclude. Default: all but training.")
@conventions.output_option
@conventions.workers_option
@conventions.part_option
@conventions.runner_option
@conventions.device_option
@conventions.precision_option
@conventions.dry_run_option
def command(dataset: tuple[str, ...], **options: Any) -> None:
    """Make a dataset of the samples that pass every rule given, and count the rest by reason.

    IN is a dataset, img2dataset's output or WebDataset tars. Keys and splits stay as they are.
    """
    from vltk.stages.filter import filter_dataset
    from vltk.stages.filter.rules import Rules

    rules = Rules(**{name: options[name] for name in Rules.__annotations__})
    # Before any pipe.
    rules.check(options["model"] is not None, bool(options["exclude"]), options["exclude_split"])
    conventions.run_stage(filter_dataset, dataset or _unnamed_input(), **options)


def _unnamed_input() -> str:
    """What this same command made or began, or any filter left unfinished, stands for its own input."""
    from vltk.stages.adopt import is_foreign
    from vltk.store.artifact import Artifact

    path = conventions.find_input(None, "dataset")
    if not is_foreign(path) and (found := Artifact.peek(path)).kind == "dataset" and found.manifest.inputs:
        is_own = found.manifest.command == click.get_current_context().meta["command"]
        if is_own or not found.manifest.complete:
            return str(found.input_path(found.manifest.inputs[0]))
    return path

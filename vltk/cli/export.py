"""`vltk export`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("export")
@click.argument("model", required=False, metavar="[MODEL|SCORES]")
@click.option(
    "--to", type=click.Choice(["transformers", "submission"]), help="Default: the one that suits the input."
)
@click.option("--int8", is_flag=True, help="Make a model a quarter of the size, which is faster on a CPU.")
@click.option("--data", metavar="IN", help="--int8: what to measure it on. Default: the model's own.")
@click.option(
    "--limit", type=click.IntRange(min=2), metavar="N", help="--int8: measure it on this many images."
)
@click.option("--best", is_flag=True, help="Use the weights with the lowest held-out loss, not the last.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@click.option("--partial", is_flag=True, help="Write a submission that lacks some of the split's examples.")
@conventions.output_option
@conventions.workers_option
@conventions.dry_run_option
def command(model: str | None, **options: Any) -> None:
    """Save a model in int8 or for transformers, or predictions for a leaderboard.

    MODEL is any for --int8, and an LXMERT, ViLT or CLIP for transformers.
    SCORES is what `vltk eval` wrote.
    """
    model = conventions.find_input(model, "scores" if options["to"] == "submission" else "model")
    from vltk.stages.export import export

    conventions.run_stage(export, model, **options)

"""`vltk export`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("export")
@click.argument("model", required=False, metavar="[MODEL|SCORES]")
@click.option(
    "--to", type=click.Choice(["transformers", "submission"]), help="Default: the one that suits the input."
)
@click.option("--best", is_flag=True, help="Use the weights with the lowest held-out loss, not the last.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@click.option("--partial", is_flag=True, help="Write a submission that lacks some of the split's examples.")
@conventions.output_option
@conventions.dry_run_option
def command(model: str | None, **options: Any) -> None:
    """Save a model for transformers, or predictions for a leaderboard.

    MODEL is an LXMERT, ViLT or CLIP model. SCORES is what `vltk eval` wrote.
    """
    model = conventions.find_input(model, "scores" if options["to"] == "submission" else "model")
    from vltk.stages.export import export

    conventions.run_stage(export, model, **options)

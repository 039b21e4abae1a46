"""`vltk export`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("export")
@click.argument("model", required=False)
@click.option("--to", type=click.Choice(["transformers"]), default="transformers", show_default=True)
@click.option("--best", is_flag=True, help="Use the weights with the lowest held-out loss, not the last.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@conventions.output_option
@conventions.dry_run_option
def command(model: str | None, **options: Any) -> None:
    """Save an LXMERT, ViLT or CLIP model as a transformers folder."""
    model = conventions.find_input(model, "model")
    from vltk.stages.export import export

    conventions.run_stage(export, model, **options)

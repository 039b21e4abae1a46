"""`vltk report`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("report")
@click.argument("artifact", required=False)
@click.option(
    "-o",
    "--output",
    metavar="FILE|DIR",
    help="Where to write. Default: reports/ in ./vltk-out or $VLTK_HOME.",
)
@click.option(
    "--csv", metavar="FILE", help="Also write all the rows, steps or predictions, for a spreadsheet."
)
def command(artifact: str | None, **options: Any) -> None:
    """Show a dataset, features, a model or scores as one HTML page.

    The page holds all that it shows, and runs no script. Its path is printed.
    """
    artifact = conventions.find_input(artifact)
    from vltk.stages.report import report

    conventions.run_stage(report, artifact, **options)

import json

import click

from vltk.cli import conventions


@click.command("inspect")
@click.argument("artifact", required=False)
@conventions.json_option
def command(artifact: str | None, as_json: bool) -> None:
    """Say what an artifact holds and what made it."""
    artifact = conventions.find_input(artifact)
    from vltk.progress import format_bytes, show_table
    from vltk.reports.wording import flatten
    from vltk.stages.inspect import inspect

    summary = inspect(artifact)
    if as_json:
        click.echo(json.dumps(summary))
    else:
        show_table(
            ["field", "value"], flatten(summary | {"bytes": format_bytes(summary["bytes"])}), stdout=True
        )

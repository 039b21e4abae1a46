import click

from vltk.cli import conventions
from vltk.errors import VltkError


@click.command("verify")
@click.argument("artifact", required=False)
def command(artifact: str | None) -> None:
    """Check an artifact's files and inputs against their checksums."""
    artifact = conventions.find_input(artifact)
    from vltk.stages.verify import verify

    if problems := verify(artifact):
        raise VltkError("\n  ".join([f"{artifact} is not sound.", *problems]))
    click.echo("Every file is whole and unchanged.", err=True)
    click.echo(artifact)

import json
from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError
from vltk.tasks import TASKS


@click.command("eval")
@click.argument("model", required=False)
@click.option("--task", type=click.Choice(["pretraining", *TASKS]), default="pretraining", show_default=True)
@click.option("--data", metavar="IN", help="A dataset or features. Default: what the model was trained from.")
@click.option("--split", metavar="S", help="Default: the held-out split.")
@click.option("--gallery", default="100", show_default=True, metavar="N|all", help="Images to rank among.")
@click.option(
    "--limit", type=click.IntRange(min=2), metavar="N", help="Score only this many of the split's images."
)
@click.option("--best", is_flag=True, help="Use the weights with the lowest held-out loss, not the last.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@conventions.json_option
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@conventions.dry_run_option
def command(model: str | None, gallery: str, as_json: bool, **options: Any) -> None:
    """Score a model on held-out examples.

    MODEL is vltk's own, or a transformers folder or Hub name, which is imported.
    """
    if gallery != "all" and not (gallery.isdecimal() and int(gallery) > 1):
        raise UsageError(f"--gallery takes a number above 1 or 'all', not {gallery!r}.")
    model = conventions.find_input(model, "model")
    from vltk.cli.display import show_scores
    from vltk.stages.evaluate import evaluate
    from vltk.store.names import SCORES

    size = None if gallery == "all" else int(gallery)
    path = conventions.run_stage(evaluate, model, gallery=size, quiet=True, **options)
    if not options["dry_run"]:
        report = json.loads((path / SCORES).read_bytes())
        show_scores(report)
        click.echo(json.dumps(report) if as_json else path)

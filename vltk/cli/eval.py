import json
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import settings_of
from vltk.errors import UsageError, unknown
from vltk.tasks import PRETRAINING, TASKS


@click.command("eval")
@click.argument("model", required=False)
@click.option(
    "--task", metavar="NAME", help="See `vltk list tasks`. Default: the model's own, or else its objectives."
)
@click.option("--data", metavar="IN", help="A dataset, features or a file of rows. Default: the model's own.")
@click.option("--split", metavar="S", help="Default: the held-out split.")
@click.option(
    "--gallery", metavar="N|all", help="Images to rank among. Default: 100, or the official number."
)
@click.option(
    "--shortlist", type=click.IntRange(min=1), metavar="K", help="retrieval: fuse only each query's best K."
)
@click.option(
    "--shortlist-model", metavar="MODEL", help="Whose vectors choose them. Default: the model's own."
)
@click.option(
    "--limit", type=click.IntRange(min=2), metavar="N", help="Score only this many of the split's images."
)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a task's setting.")
@click.option("--shuffle-images", is_flag=True, help="Show each example another's image, as a baseline.")
@click.option("--shuffle-frames", is_flag=True, help="Show a video's frames in random order, as a baseline.")
@click.option(
    "--best", is_flag=True, help="Use the weights that did best on the held-out split, not the last."
)
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@conventions.json_option
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@conventions.dry_run_option
def command(
    model: str | None, gallery: str | None, assignments: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Score a model on held-out examples.

    MODEL is vltk's own, or a transformers folder or Hub name, which is imported.
    """
    if options["task"] not in (None, PRETRAINING, *TASKS):
        raise unknown("task", options["task"], [PRETRAINING, *TASKS])
    options["settings"] = settings_of(assignments)
    if gallery and gallery != "all" and not (gallery.isdecimal() and int(gallery) > 1):
        raise UsageError(f"--gallery takes a number above 1 or 'all', not {gallery!r}.")
    model = conventions.find_input(model, "model")
    from vltk.cli.display import show_scores
    from vltk.stages.evaluate import evaluate
    from vltk.store.names import SCORES

    size = None if gallery == "all" else int(gallery) if gallery else "usual"
    path = conventions.run_stage(evaluate, model, gallery=size, quiet=True, **options)
    if not options["dry_run"]:
        report = json.loads((path / SCORES).read_bytes())
        show_scores(report)
        click.echo(json.dumps(report) if as_json else path)

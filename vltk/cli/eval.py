import json
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import gallery_option, settings_of
from vltk.errors import unknown
from vltk.reports.wording import NO_VALUE, some_groups
from vltk.tasks import PRETRAINING, TASKS

LONGEST_VALUE = 60


@click.command("eval")
@click.argument("model", required=False)
@click.option(
    "--task", metavar="NAME", help="See `vltk list tasks`. Default: the model's own, or else its objectives."
)
@click.option("--data", metavar="IN", help="A dataset, features or a file of rows. Default: the model's own.")
@click.option("--split", metavar="S", help="Default: the held-out split.")
@gallery_option
@click.option(
    "--shortlist", type=click.IntRange(min=1), metavar="K", help="retrieval: fuse only each query's best K."
)
@click.option(
    "--shortlist-model", metavar="MODEL", help="Whose vectors choose them. Default: the model's own."
)
@click.option(
    "--limit", type=click.IntRange(min=2), metavar="N", help="Score only this many of the split's images."
)
@click.option(
    "--by", multiple=True, metavar="COLUMN", help="Also score each group by a column of the table or index."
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
def command(model: str | None, assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score a model on held-out examples.

    MODEL is vltk's own, or a transformers folder or Hub name, which is imported.
    """
    if options["task"] not in (None, PRETRAINING, *TASKS):
        raise unknown("task", options["task"], [PRETRAINING, *TASKS])
    options["settings"] = settings_of(assignments)
    model = conventions.find_input(model, "model")
    from vltk.cli.display import show_scores
    from vltk.stages.evaluate import evaluate
    from vltk.store.names import SCORES

    path = conventions.run_stage(evaluate, model, quiet=True, **options)
    if not options["dry_run"]:
        report = json.loads((path / SCORES).read_bytes())
        show_scores(report)
        stored = report.pop("by", {})  # which also has those of earlier runs
        for column in dict.fromkeys(options["by"]):
            report.setdefault("by", {})[column] = stored[column]
            _show_groups(column, **stored[column])
        click.echo(json.dumps(report) if as_json else path)


def _show_groups(column: str, measure: str, groups: list[dict[str, Any]]) -> None:
    from vltk.progress import say, show_table

    def row(group: dict[str, Any]) -> list[str]:
        value, ends = group["value"], group["intervals"].get(measure)
        name = NO_VALUE if value is None else value if value.isprintable() else repr(value)
        return [
            name if len(name) <= LONGEST_VALUE else f"{name[: LONGEST_VALUE - 3]}...",
            f"{group['examples']:,}".rjust(8),
            (f"{group['scores'][measure]:,.2f}" if measure in group["scores"] else "").rjust(len(measure)),
            "{:,.2f} to {:,.2f}".format(*ends) if ends else "",
        ]

    shown, remark = some_groups(groups, measure)
    rows = [row(group) if group else ["...", "", "", ""] for group in shown]
    show_table([column, "examples", measure, "95% interval"], rows)
    if remark:
        say(remark)

import json
from collections.abc import Callable
from typing import Any

import click

from vltk.cli import conventions

Rows = list[dict[str, Any]]


def _datasets() -> Rows:
    from vltk.sources import DATASETS

    return [
        {"name": name, "splits": entry.splits.split(), "summary": entry.summary}
        for name, entry in DATASETS.items()
    ]


def _systems() -> Rows:
    from vltk.systems import SYSTEMS

    shown = ("reads", "summary", "checked", "departs")
    return [{"name": name} | {key: getattr(entry, key) for key in shown} for name, entry in SYSTEMS.items()]


def _tasks() -> Rows:
    from vltk.tasks import TASKS

    return [{"name": name, "summary": entry.summary} for name, entry in TASKS.items()]


def _extractors() -> Rows:
    from vltk.features import EXTRACTORS

    return [{"name": name, "summary": entry.summary} for name, entry in EXTRACTORS.items()]


def _artifacts() -> Rows:
    from vltk.store import workspace

    return [
        {
            "name": found.path.name,
            "kind": found.kind,
            "complete": found.manifest.complete,
            "path": str(found.path),
        }
        for found in workspace.artifacts()
    ]


LISTS: dict[str, Callable[[], Rows]] = {
    "datasets": _datasets,
    "systems": _systems,
    "tasks": _tasks,
    "extractors": _extractors,
    "artifacts": _artifacts,
}


@click.command("list")
@click.argument("what", type=click.Choice(list(LISTS)))
@conventions.json_option
def command(what: str, as_json: bool) -> None:
    """List what vltk knows, or the workspace's artifacts."""
    rows = LISTS[what]()
    if as_json:
        click.echo(json.dumps(rows))
    elif rows:
        from vltk.progress import show_table
        from vltk.reports.wording import flatten

        show_table(list(rows[0]), [[value for _, value in flatten(row)] for row in rows], stdout=True)
    else:
        click.echo("The workspace is empty: `vltk fetch` makes a dataset.", err=True)

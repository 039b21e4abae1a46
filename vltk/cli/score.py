"""`vltk score`."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import settings_option


@click.command("score")
@click.option("--task", metavar="NAME", help="vqa, nlvr2, captioning, moments and so on.")
@click.option(
    "--predictions", required=True, metavar="FILE", help="A result file, or what `vltk eval` wrote."
)
@click.option(
    "--references",
    multiple=True,
    metavar="FILE",
    help="Annotations or a dataset. Repeat it for several files.",
)
@click.option("--split", metavar="S", help="Which split, if the references have several.")
@click.option("--subset", metavar="NAME", help="Score one subset, or the translations into one language.")
@click.option("--partial", is_flag=True, help="Score only the examples that have a prediction, and say so.")
@click.option("--bertscore", metavar="MODEL", help="Add BERTScore, from this text encoder.")
@settings_option("Change the task's protocol.")
@conventions.json_option
def command(task: str | None, as_json: bool, **options: Any) -> None:
    """Score predictions that were made elsewhere, with no model."""
    with nullcontext() if options["bertscore"] else _lean():
        from vltk.stages.score import score

        report = score(task, **options)
    if as_json:
        click.echo(json.dumps(report))
    else:
        from vltk.cli.display import show_scores

        show_scores(report, stdout=True, in_full=True)


@contextmanager
def _lean() -> Iterator[None]:
    """Two costs that buy nothing here, and together are a third of a small job.

    The collector searches parsed files for cycles, and pyarrow imports pandas wherever that is installed.
    """
    gc.disable()
    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        gc.enable()


class _WithoutPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)

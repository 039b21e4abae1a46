import json
import shlex
from collections.abc import Iterable
from typing import Any

import click

from vltk.cli import conventions, extract
from vltk.cli.training import gallery_option, settings_of
from vltk.errors import UsageError, unknown
from vltk.systems import SIZES, find_system
from vltk.tasks import TASKS


def _seeds(context: click.Context, parameter: click.Parameter, text: str | None) -> int | list[int] | None:
    try:
        if text is None or "," not in text:
            return None if text is None else int(text)
        return [int(seed) for seed in text.split(",") if seed.strip()]
    except ValueError:
        raise click.BadParameter(f"it takes a number, or the seeds, as in 0,7,8, not {text!r}.") from None


@click.command("compare")
@click.argument("inputs", metavar="[IN]...", nargs=-1)
@click.option("--arch", multiple=True, metavar="A,B", help="Systems. See `vltk list systems`.")
@click.option("--features", multiple=True, metavar="A,B", help="Kinds of features, extracted from a dataset.")
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Try each of these values of a setting.")
@click.option("--variant", multiple=True, metavar="'NAME KEY=VALUE...'", help="A named set of changes.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting for all.")
@click.option("--size", type=click.Choice(SIZES), help="Default: base.")
@click.option("--also", multiple=True, metavar="IN", help="A further input of every run, joined or mixed.")
@click.option("--steps", type=int, metavar="N", help="The length of pretraining, in steps (0 for none),")
@click.option("--epochs", type=float, metavar="N", help="or in epochs (the default),")
@click.option("--minutes", type=float, metavar="M", help="or in minutes.")
@click.option("--batch-size", type=int, metavar="B", help="Examples a step of pretraining.")
@click.option("--seeds", callback=_seeds, metavar="N|S,S", help="How many, or which. Default: 3.")
@click.option("--train-split", metavar="A+B", help="Default: train.")
@click.option("--val-split", metavar="S", help="Default: the dataset's validation split.")
@click.option("--task", metavar="NAME", help="Fine-tune each run for this task, and score it on that.")
@click.option("--zero-shot", is_flag=True, help="Score the task with no fine-tuning.")
@click.option("--finetune-steps", type=int, metavar="N", help="The length of fine-tuning, in steps,")
@click.option("--finetune-epochs", type=float, metavar="N", help="or in epochs (the default),")
@click.option("--finetune-minutes", type=float, metavar="M", help="or in minutes.")
@click.option("--data", metavar="IN", help="What to fine-tune and score on. Default: each run's own input.")
@click.option("--split", metavar="S", help="The split to score. Default: as for `vltk eval`.")
@gallery_option
@click.option("--limit", type=click.IntRange(min=2), metavar="N", help="Score only this many images.")
@click.option("--best", is_flag=True, help="Score the weights that did best on the held-out split.")
@click.option("--measure", metavar="NAME", help="The score to test. Default: the task's main one.")
@click.option("--baseline", metavar="NAME", help="Test each variant against this one, and not every pair.")
@click.option("--allow-differences", is_flag=True, help="List runs that were not scored alike, untested.")
@conventions.json_option
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@click.option("--devices", type=int, default=1, metavar="N", help="Train each run on this many GPUs.")
@click.option("--micro-batch-size", type=int, metavar="B", help="Examples a pass. Default: all that fit.")
@conventions.dry_run_option
def command(
    inputs: tuple[str, ...],
    vary: tuple[str, ...],
    variant: tuple[str, ...],
    assignments: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Train and score variants alike, and say which differences are noise.

    IN are datasets or features, of which each is a variant. Or they are finished models or scores.

    \b
        vltk compare FEATURES --arch lxmert,uniter --size tiny --steps 300
        vltk compare FEATURES --arch uniter --variant full --variant 'no-mlm mlm_weight=0' --task vqa
        vltk compare MODEL MODEL...
    """
    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    for name in filter(None, map(str.strip, ",".join(options["arch"]).split(","))):
        find_system(name)
    if options["task"] not in (None, *TASKS):
        raise unknown("task", options["task"], TASKS)
    options |= {"settings": _changes(assignments), "vary": _values(vary), "variants": _variants(variant)}
    if options["features"]:
        paths = conventions.find_inputs(inputs, "dataset")
    elif options["arch"] or vary or variant:
        paths = conventions.find_inputs(inputs, "features", "dataset")
    else:
        paths = conventions.find_inputs(inputs, "model", "scores")
    from vltk.progress import say, show_table
    from vltk.stages.compare import compare
    from vltk.stages.compare.display import LEGEND, PAGE, read_summary, tables_of
    from vltk.store.artifact import Artifact

    path = conventions.run_stage(compare, paths, quiet=True, **options)
    if options["dry_run"]:
        return
    summary = read_summary(Artifact.open(path))
    for table in tables_of(summary):
        say("")
        show_table(table.header, table.rows)
    say("\n".join(["", LEGEND, *summary["notes"], f"The page, with score against compute: {path / PAGE}"]))
    click.echo(json.dumps(summary) if as_json else path)


def _changes(assignments: Iterable[str]) -> dict[str, Any]:
    return {key: _typed(key, value) for key, value in settings_of(tuple(assignments)).items()}


def _values(assignments: Iterable[str]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, equals, listed = map(str.strip, assignment.partition("="))
        if not equals:
            raise UsageError(f"--vary takes KEY=A,B, not {assignment!r}.")
        values.setdefault(key, []).extend(_typed(key, value.strip()) for value in listed.split(","))
    return values


def _variants(texts: Iterable[str]) -> dict[str, dict[str, Any]]:
    variants = {}
    for text in texts:
        try:
            words = shlex.split(text)
        except ValueError:
            words = []
        if not words or "=" in words[0] or not all("=" in word for word in words[1:]):
            raise UsageError(
                f"--variant takes a name and its changes, as in 'no-mlm mlm_weight=0', not {text!r}."
            )
        if (name := words[0].removesuffix(":")) in variants:
            raise UsageError(f"Two variants are called {name}: rename one.")
        variants[name] = _changes(words[1:])
    return variants


def _typed(key: str, value: str) -> Any:
    """An option of `extract` is read as that command reads it."""
    stage, _, name = key.partition(".")
    if stage != "extract":
        return value
    options = {str(one.name): one for one in extract.command.params if isinstance(one, click.Option)}
    if name not in options or name in extract.STAGE_OPTIONS:
        raise unknown("option of extract", name, sorted(options.keys() - {*extract.STAGE_OPTIONS}))
    return options[name].type(value, options[name])

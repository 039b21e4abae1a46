import os
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import settings_of, training_options
from vltk.errors import UsageError, unknown
from vltk.systems import SIZES, find_system
from vltk.tasks import TASKS


@click.command("finetune")
@click.argument("model", required=False)
@click.option("--task", required=True, metavar="A+B", help="See `vltk list tasks`. Several share one model.")
@click.option(
    "--data",
    multiple=True,
    metavar="IN",
    help="A dataset, features or a file of rows. Default: the model's own.",
)
@click.option("--arch", metavar="NAME", help="With no MODEL, train this system from the start, or on towers.")
@click.option("--size", type=click.Choice(SIZES), help="With --arch. Default: base.")
@training_options
def command(model: str | None, assignments: tuple[str, ...], **options: Any) -> None:
    """Fine-tune a model on a task.

    MODEL is vltk's own, or a transformers folder or Hub name, which is imported.
    """
    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    for name in set(map(str.strip, options["task"].split("+"))) - TASKS.keys():
        raise unknown("task", name, TASKS)
    if options["arch"]:
        find_system(options["arch"])
    options["settings"] = settings_of(assignments)
    from vltk.stages.finetune import finetune
    from vltk.stages.training.request import Execution
    from vltk.train.ranks import Team

    Execution.settle(options)
    if not model and not (options["arch"] and options["data"]):
        if "LOCAL_RANK" in os.environ:
            raise UsageError("Under torchrun the ranks cannot share a pipe: name the input.")
        if options["arch"]:
            options["data"] = conventions.find_inputs((), "features", "dataset")
        else:
            model = conventions.find_input(None, "model")
    conventions.run_stage(finetune, model, quiet=not Team.of_this_process().leads, **options)

from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import refuse_pipe_under_torchrun, run_training, training_options
from vltk.errors import unknown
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
def command(model: str | None, **options: Any) -> None:
    """Fine-tune a model on a task.

    MODEL is vltk's own, or a transformers folder or Hub name, which is imported.
    """
    # A mistake is reported now, and not days later when the stage before this one in a pipe has finished.
    for name in set(map(str.strip, options["task"].split("+"))) - TASKS.keys():
        raise unknown("task", name, TASKS)
    if options["arch"]:
        find_system(options["arch"])
    from vltk.stages.finetune import finetune
    from vltk.stages.training.request import Execution

    Execution.settle(options)
    if not model and not (options["arch"] and options["data"]):
        refuse_pipe_under_torchrun()
        if options["arch"]:
            options["data"] = conventions.find_inputs((), "features", "dataset")
        else:
            model = conventions.find_input(None, "model")
    run_training(finetune, model, options)

import os
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import settings_of, training_options
from vltk.errors import UsageError
from vltk.systems import SIZES


@click.command("distil")
@click.argument("model", required=False)
@click.option("--size", required=True, type=click.Choice(SIZES), help="The student's.")
@click.option("--data", multiple=True, metavar="IN", help="What to teach with. Default: the model's own.")
@training_options
def command(model: str | None, assignments: tuple[str, ...], **options: Any) -> None:
    """Teach a smaller model what a trained one knows.

    MODEL is pretrained or fine-tuned: vltk's own, or a transformers folder or Hub name, which is imported.
    """
    options["settings"] = settings_of(assignments)
    from vltk.stages.distil import distil
    from vltk.stages.training.request import Execution
    from vltk.train.ranks import Team

    Execution.settle(options)
    if not model and "LOCAL_RANK" in os.environ:
        raise UsageError("Under torchrun the ranks cannot share a pipe: name the input.")
    model = conventions.find_input(model, "model")
    conventions.run_stage(distil, model, quiet=not Team.of_this_process().leads, **options)

from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import refuse_pipe_under_torchrun, run_training, training_options
from vltk.systems import SIZES


@click.command("distil")
@click.argument("model", required=False)
@click.option("--size", required=True, type=click.Choice(SIZES), help="The student's.")
@click.option("--data", multiple=True, metavar="IN", help="What to teach with. Default: the model's own.")
@training_options
def command(model: str | None, **options: Any) -> None:
    """Teach a smaller model what a trained one knows.

    MODEL is pretrained or fine-tuned: vltk's own, or a transformers folder or Hub name, which is imported.
    Without --data, the splits and the mix default to its own.
    """
    from vltk.stages.distil import distil
    from vltk.stages.training.request import Execution

    Execution.settle(options)
    if not model:
        refuse_pipe_under_torchrun()
    model = conventions.find_input(model, "model")
    run_training(distil, model, options)

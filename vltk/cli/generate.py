from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError


@click.command("generate")
@click.argument("model", required=False)
@click.option("--text", multiple=True, help="What to paint. Each gets its own pictures.")
@click.option("--count", type=int, default=4, metavar="N", help="Pictures for each text. Default: 4.")
@click.option("--candidates", type=int, metavar="N", help="To choose them from. Default: 4 times as many.")
@click.option("--rerank", metavar="MODEL", help="Choose by this model's scores, not by the caption loss.")
@click.option("--temperature", type=float, default=1.0, metavar="T", help="Lower is safer. Default: 1.")
@click.option("--top-k", type=int, metavar="K", help="Draw each code from so many of the likeliest.")
@click.option("--top-p", type=float, default=1.0, metavar="P", help="Or from those that hold this share.")
@click.option(
    "--guidance", type=float, metavar="G", help="Heed the text more; 1 is off. Default: the model's."
)
@click.option("--seed", type=int, default=0, metavar="S", help="Default: 0.")
@click.option("--image", metavar="PHOTO", help="A picture to redraw a part of.")
@click.option("--redraw", metavar="TOP,BOTTOM", help="That part, in shares of the height. Default: 0.5,1.")
@click.option("--best", is_flag=True, help="Use the weights that did best on the held-out split.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@conventions.output_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
@conventions.dry_run_option
def command(model: str | None, redraw: str | None, **options: Any) -> None:
    """Paint pictures for texts, and a contact sheet.

    MODEL is a dall-e, a cogview or a cm3.
    """
    if not options["text"]:
        raise UsageError("There is nothing to paint: give --text.")
    try:
        band = None if redraw is None else [float(share) for share in redraw.split(",")]
    except ValueError:
        raise UsageError(f"--redraw takes two numbers, as in 0.5,1, not {redraw!r}.") from None
    model = conventions.find_input(model, "model")
    from vltk.stages.generate import generate

    conventions.run_stage(generate, model, redraw=band, **options)

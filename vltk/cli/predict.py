import json
from typing import Any

import click

from vltk.cli import conventions
from vltk.cli.training import settings_option
from vltk.errors import UsageError


@click.command("predict")
@click.argument("model")
@click.argument("photos", metavar="[PHOTO|VIDEO]...", nargs=-1)
@click.option("--text", multiple=True, help="A question, a phrase or a caption. Each meets every photo.")
@click.option(
    "--choice", "choices", multiple=True, metavar="TEXT", help="One possible answer, class or step."
)
@click.option("--box", "boxes", multiple=True, metavar="X0,Y0,X1,Y1", help="One region, in pixels.")
@click.option("--task", metavar="NAME", help="Default: the model's own.")
@settings_option("Change a task's setting.")
@click.option("--best", is_flag=True, help="Use the weights that did best on the held-out split.")
@click.option("--average", is_flag=True, help="Use the moving average of the weights, if one was kept.")
@conventions.json_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
def command(boxes: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Answer, caption, point, classify or score a match, straight from photos or videos."""
    options["boxes"] = list(map(_box, boxes))
    from vltk.stages.predict import predict

    rows = predict(**options)
    if as_json:
        click.echo(json.dumps(rows))
        return
    has_photos = len({tuple(row["photos"]) for row in rows}) > 1
    for row in rows:
        asked = [*row["photos"] * has_photos, *[row["text"]] * (len(options["text"]) > 1)]
        for cells in _lines(row, options["choices"]):
            click.echo("\t".join([*asked, *cells]))


def _lines(row: dict[str, Any], choices: tuple[str, ...]) -> list[list[str]]:
    match row["task"], row["prediction"]:
        case "moments", [[start, end, _], *_]:
            return [[_shown([start, end])]]
        case "corpus-moments", [best, *_]:
            return [[best["video"], _shown([best["start"], best["end"]])]]
        case "steps", times:
            return [[f"{time:g}", step] for time, step in zip(times, choices, strict=True)]
        case "segmentation", _:
            return [[_shown([one["start"], one["end"]]), one["label"]] for one in row["segments"]]
    return [[_shown(row.get("choice", row["prediction"]))]]


def _box(text: str) -> list[float]:
    try:
        return [float(number) for number in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"--box takes four numbers, as in 10,20,110,220, not {text!r}.") from None


def _shown(prediction: Any) -> str:
    """Of a ranked list, its first."""
    match prediction:
        case [float(), *_]:
            return ",".join(f"{number:g}" for number in prediction)
        case [first, *_]:
            return _shown(first)
        case dict():
            return " ".join(map(str, prediction.values()))
    return f"{prediction:.3f}" if isinstance(prediction, float) else str(prediction)

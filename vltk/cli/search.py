import json
from typing import Any

import click

from vltk.cli import conventions
from vltk.errors import UsageError


@click.command("search")
@click.argument("embeddings", required=False)
@click.option("--text", multiple=True, help="What to look for. Each is a query.")
@click.option("--image", multiple=True, metavar="PHOTO", help="A photo to find the like of. Each is a query.")
@click.option("--top", type=click.IntRange(min=1), default=10, metavar="N", help="Results. Default: 10.")
@click.option("--rerank", metavar="MODEL", help="Order a text's best results by this model's scores.")
@click.option("--shortlist", type=click.IntRange(min=1), metavar="N", help="How many it scores. Default: 50.")
@click.option("--model", metavar="MODEL", help="The model that made the vectors, if it has moved.")
@conventions.json_option
@conventions.workers_option
@conventions.device_option
@conventions.precision_option
def command(embeddings: str | None, as_json: bool, **options: Any) -> None:
    """Find the images, or the spans of videos, that match a text or a photo.

    EMBEDDINGS come from `vltk extract --features embedding --model MODEL`.
    """
    if not (options["text"] or options["image"]):
        raise UsageError("There is nothing to search for: give --text or --image.")
    embeddings = conventions.find_input(embeddings, "features")
    from vltk.progress import show_table
    from vltk.stages.search import search

    results = search(embeddings, **options)
    if as_json:
        click.echo(json.dumps(results))
        return
    shown = {
        "query": len(options["text"]) + len(options["image"]) > 1,
        "rank": True,
        "score": True,
        "id": any(row["id"] != row["path"] for row in results),
        "path": any(row["path"] for row in results),
        "seconds": any("start" in row for row in results),
        "subtitle": any(row.get("subtitle") for row in results),
        "caption": any(row["caption"] for row in results),
    }
    header = [name for name in shown if shown[name]]
    rows = (row | {"score": f"{row['score']:.3f}", "seconds": _seconds(row)} for row in results)
    show_table(header, ([row[name] or "" for name in header] for row in rows), stdout=True)


def _seconds(row: dict[str, Any]) -> str:
    return "" if row.get("start") is None else f"{row['start']:.1f}-{row['end']:.1f}"

"""`vltk fetch`."""

from typing import Any

import click

from vltk.cli.conventions import dry_run_option, output_option, run_stage, workers_option

COUNT, POSITIVE = click.IntRange(min=0), click.IntRange(min=1)


@click.command("fetch", short_help="Turn a named dataset, a URL list or a folder into a dataset.")
@click.argument("source", nargs=-1)
@click.option("--from", "from_", metavar="PATH", help="Files of a named dataset that you already have.")
@click.option("--captions", metavar="FILE", help="A folder's captions. Default: a .txt beside each image.")
@click.option("--boxes", metavar="FILE", help="A folder's boxes, as COCO instances JSON.")
@click.option(
    "--split", metavar="A+B", help="The splits to fetch; for a source without any, its rows' split."
)
@click.option("--limit", type=POSITIVE, metavar="N", help="Try only the first N images.")
@click.option(
    "--image-size", type=POSITIVE, default=512, metavar="N", help="The longest short side. Default: 512."
)
@click.option("--seed", type=int, metavar="S", help="Which scenes `shapes` draws. Default: 0.")
@click.option("--encoding", metavar="NAME", help="The encoding of lists and captions. Default: UTF-8.")
@click.option(
    "--url-column", metavar="NAME", help="The column of URLs or file names (1, 2, ... if no header)."
)
@click.option("--caption-column", metavar="NAME", help="The column of captions.")
@click.option("--id-column", metavar="NAME", help="The column of the source's own image ids.")
@click.option("--group-by", metavar="NAME", help="Rows that share this column's value are held out together.")
@click.option("--allow-private", is_flag=True, help="Let the list name private and loopback addresses.")
@click.option(
    "--timeout", type=float, default=30, metavar="SECONDS", help="For a whole transfer. Default: 30."
)
@click.option(
    "--per-host", type=POSITIVE, default=6, metavar="N", help="Requests at once to a host. Default: 6."
)
@click.option("--max-redirects", type=COUNT, default=20, metavar="N", help="For one URL. Default: 20.")
@click.option("--retries", type=COUNT, default=2, metavar="N", help="After a reset or a 5xx. Default: 2.")
@click.option("--ignore-ssl-certificate", is_flag=True, help="Accept any certificate, even a forged one.")
@output_option
@workers_option
@dry_run_option
def command(source: tuple[str, ...], **options: Any) -> None:
    """Fetch images and their text into a dataset.

    SOURCE is a name from `vltk list datasets` (default: shapes), one or more lists of URLs (TSV, CSV, JSON,
    JSON Lines, Parquet or plain text), or a folder of images or of such lists.

    Run the same command again to resume, to retry temporary failures, or with a higher --limit to add rows.
    """
    from vltk.stages.fetch import fetch

    run_stage(fetch, source or "shapes", **options)

"""`vltk fetch`."""

from typing import Any

import click

from vltk.cli.conventions import (
    dry_run_option,
    output_option,
    part_option,
    run_stage,
    runner_option,
    workers_option,
)
from vltk.cli.img2dataset_flags import translate

COUNT, POSITIVE = click.IntRange(min=0), click.IntRange(min=1)
MODES = "keep_ratio (default), keep_ratio_largest, center_crop, border or no."
OTHER_DEFAULTS = (
    "vltk's defaults are not img2dataset's, which are --image-size 256 --resize-mode border --enlarge."
)


class Fetch(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell is completing the line, which is no time to refuse it
            return super().parse_args(ctx, args)
        translated = translate(args)
        flags = {argument.partition("=")[0] for argument in (*args, *translated)}
        if "--url_list" in flags and not {"--image-size", "--resize-mode"} <= flags:
            click.echo(OTHER_DEFAULTS, err=True)
        return super().parse_args(ctx, translated)


@click.command("fetch", cls=Fetch, short_help="Turn a named dataset, a URL list or a folder into a dataset.")
@click.argument("source", nargs=-1)
@click.option("--from", "from_", metavar="PATH", help="Files of a named dataset that you already have.")
@click.option("--captions", metavar="FILE", help="A folder's captions. Default: a .txt beside each image.")
@click.option("--task", metavar="NAME", help="SOURCE, or --captions, is a file with this task's columns.")
@click.option("--boxes", metavar="FILE", help="A folder's boxes, as COCO instances JSON.")
@click.option("--text", is_flag=True, help="SOURCE is a text corpus, even if it looks like a list.")
@click.option("--media", metavar="KIND", help="image or video: what a list or folder is of. Default: found.")
@click.option("--split", metavar="A+B", help="The splits to fetch; for a source without any, its name.")
@click.option("--limit", type=POSITIVE, metavar="N", help="Try only the first N images.")
@click.option("--seed", type=int, metavar="S", help="Of `shapes` and `shapes-video`. Default: 0.")
@click.option("--image-size", type=POSITIVE, metavar="N", help="Cap the short side. Images' default: 512.")
@click.option("--fps", type=float, metavar="R", help="Cap the frame rate of videos.")
@click.option("--subtitles", metavar="LANGUAGE", help="Which subtitles to take, such as de, or none.")
@click.option("--subtitle-encoding", metavar="NAME", help="That of subtitle files. Default: --encoding.")
@click.option("--resize-mode", metavar="MODE", help=MODES)
@click.option("--enlarge/--no-enlarge", default=None, help="Default: only for center_crop and border.")
@click.option("--encode-format", metavar="NAME", help="jpg (default), png or webp.")
@click.option("--encode-quality", type=int, metavar="N", help="Of JPEG or WebP, 1 to 100. Default: 95.")
@click.option("--skip-reencode/--reencode", default=None, help="Keep a fitting JPEG's data. Default: at 95.")
@click.option("--min-image-size", type=COUNT, metavar="N", help="Leave out images with a shorter side.")
@click.option("--max-image-area", type=float, metavar="N", help="Leave out images with more pixels.")
@click.option("--max-aspect-ratio", type=float, metavar="R", help="Leave out longer, narrower images.")
@click.option("--encoding", metavar="NAME", help="The encoding of lists and captions. Default: UTF-8.")
@click.option("--url-column", metavar="NAME", help="The column of URLs or files (1, 2, ... if no header).")
@click.option("--caption-column", metavar="NAME", help="The column of captions.")
@click.option("--id-column", metavar="NAME", help="The column of the source's own image ids.")
@click.option("--start-column", metavar="NAME", help="The column of clips' starts, as 75.5 or 1:15.5.")
@click.option("--end-column", metavar="NAME", help="The column of clips' ends.")
@click.option("--group-by", metavar="NAME", help="Rows that share this column's value are held out together.")
@click.option("--blur-column", metavar="NAME", help="The column of boxes to blur, as x0, y0, x1, y1 in 0..1.")
@click.option("--save-additional-columns", metavar="A,B", help="Other columns of the list to keep.")
@click.option("--compute-hash", metavar="NAME", help="Record md5, sha1 or sha512 as well as sha256.")
@click.option("--verify-hash", metavar="NAME", help="The column of hashes that the images must have.")
@click.option("--keep-mismatches", is_flag=True, help="Store images that have another hash, and mark them.")
@click.option("--allow-private", is_flag=True, help="Let the list name private and loopback addresses.")
@click.option("--timeout", type=float, metavar="SECONDS", help="For a transfer. Default: 30; video, 900.")
@click.option("--per-host", type=POSITIVE, metavar="N", help="Requests at once to a host. Default: 6.")
@click.option("--max-redirects", type=COUNT, metavar="N", help="For one URL. Default: 20.")
@click.option("--retries", type=COUNT, metavar="N", help="After a reset or a 5xx. Default: 2.")
@click.option("--ignore-ssl-certificate", is_flag=True, help="Accept any certificate, even a forged one.")
@click.option("--engine", metavar="NAME", help="What downloads: vltk (default), img2dataset or yt-dlp.")
@click.option("--update", is_flag=True, help="Bring a list's or folder's earlier dataset up to date.")
@click.option("--self-contained", is_flag=True, help="Copy the images that a dataset nearby could lend.")
@output_option
@workers_option
@part_option
@runner_option
@dry_run_option
def command(source: tuple[str, ...], **options: Any) -> None:
    """Fetch images or videos, and their text, into a dataset.

    SOURCE is a name from `vltk list datasets` (default: shapes), one or more lists of URLs (TSV, CSV, JSON,
    JSON Lines, Parquet or plain text), or a folder of images, of videos or of such lists. img2dataset's
    flags, such as --url_list, are understood too.

    Run the same command again to resume, to retry temporary failures, or with a higher --limit to add rows.
    """
    from vltk.stages.fetch import fetch

    run_stage(fetch, source or "shapes", **options)

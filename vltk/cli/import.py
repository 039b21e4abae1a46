"""`vltk import`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("import", short_help="Turn published feature files into features.")
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--data", metavar="IN", help="The dataset of their images. Default: stdin, or the workspace's last."
)
@conventions.output_option
@conventions.workers_option
@conventions.dry_run_option
def command(files: tuple[str, ...], data: str | None, **options: Any) -> None:
    """Import region features, and join them to a dataset by its images' own ids.

    FILES are bottom-up TSV, LXMERT TSV, Oscar or VinVL TSV, or UNITER npz files, or folders of them.
    The format is told from the content.
    """
    from vltk.stages.import_features import find_feature_files, import_features

    if data is None:  # report a mistake before waiting on a pipe
        find_feature_files(files)
        data = conventions.find_input(None, "dataset")
        context = click.get_current_context()
        head, _, placeholder = context.meta["command"].rpartition(" ")
        context.meta["command"] = f"{head} --data {placeholder}"
    conventions.run_stage(import_features, files, data=data, **options)

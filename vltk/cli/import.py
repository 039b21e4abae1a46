"""`vltk import`."""

from typing import Any

import click

from vltk.cli import conventions


@click.command("import", short_help="Import feature files, or a published model.")
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--data",
    metavar="IN",
    help="The dataset of the files' images (default: stdin, or the workspace's last). "
    "For a model, features like those that it was trained on.",
)
@conventions.output_option
@conventions.workers_option
@conventions.dry_run_option
def command(files: tuple[str, ...], data: str | None, **options: Any) -> None:
    """Import region features, and join them to a dataset by its images' own ids.

    FILES are bottom-up TSV, LXMERT TSV, Oscar or VinVL TSV, UNITER npz or Room-to-Room TSV files, or folders.
    The format is told from the content. A transformers folder, a Hub name, or a checkpoint by the authors
    of UNITER, VILLA, LXMERT, Oscar or VinVL is imported as a model.
    """
    from vltk.stages.import_features import find_feature_files, import_features
    from vltk.stages.import_model import import_model, is_model, refuse_artifact

    for name in files:
        refuse_artifact(name)
    if len(files) == 1 and is_model(files[0]):
        del options["workers"]
        conventions.run_stage(import_model, files[0], data=data, **options)
        return
    if data is None:  # report a mistake before waiting on a pipe
        find_feature_files(files)
        data = conventions.find_input(None, "dataset")
        context = click.get_current_context()
        head, _, placeholder = context.meta["command"].rpartition(" ")
        context.meta["command"] = f"{head} --data {placeholder}"
    conventions.run_stage(import_features, files, data=data, **options)

"""What fine-tuning and evaluation share: finding a task's examples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples
from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.sources.row_files import RowFile
from vltk.sources.source import Request
from vltk.sources.tables import columns_of, table_for
from vltk.stages.adopt import is_foreign, open_data
from vltk.stages.fetch import fetch
from vltk.stages.own_data import own_subtitles
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import current_command
from vltk.tasks import find_task, task_columns

NOT_PROSE = ("group", "entailed", "subset", "question_type", "answer_type", "status")
PLACE_NAMES = ("scan", "path", "viewpoints")


def open_task_data(
    path: PathLike,
    task: str,
    workers: int | None,
    as_split: str | None = None,
    *,
    training: bool = False,
    model: Artifact | None = None,
) -> Artifact:
    """A dataset or its features.

    A file of rows is fetched: whole `as_split` unless it names its splits, with its other columns for --by,
    and with the subtitles that `model`'s own videos had.
    """
    if (file := Path(path).expanduser()).is_file() and not is_foreign(path):
        rows = RowFile(file, Request(), task_columns(task))
        if training:
            rows.require_targets()
        said: dict[str, Any] = {"subtitles": own_subtitles(model)} if model and rows.media == "video" else {}
        split, extra = None if rows.split else as_split, rows.spare_columns()
        command = current_command.set(None)
        try:
            path = fetch(file, task=task, split=split, save_additional_columns=extra, workers=workers, **said)
        finally:
            current_command.reset(command)
    return open_data(path, "features", "dataset")


def table_of(task: str, data: Artifact, required: bool = False) -> str | None:
    dataset, kind = dataset_of(data), find_task(task)
    names = dataset.table_names()
    if (table := table_for(task, kind.table, names)) in names:
        return table
    if required:
        raise UsageError(
            f"{task} reads a table {table}, and {dataset.path} has {', '.join(names) or 'none'}: give --data "
            f"a dataset that has one, or a file with the columns {task_columns(task).expected}."
        )
    return None


def examples_to_score(task: str, source: Artifact, ids: np.ndarray) -> Examples:
    """A task that reads nothing but an image also has the splits of which its table has no rows."""
    dataset, kind = dataset_of(source), find_task(task)
    table = table_of(task, source, required=bool(kind.inputs))
    found = [Examples.read_table(dataset, source, table, ids)] if table else []
    if kind.inputs:
        return found[0]
    bare = Examples.read_images(dataset, source, ids)
    bare = bare.where(~bare.are_in(found[0].splits() if found else ()))
    rows, offsets = bare.table.combine_chunks(), np.arange(len(bare) + 1, dtype=np.int32)
    columns = {"id": rows["id"], "split": rows["split"].cast(pa.string())}
    columns |= {name: pa.nulls(len(bare), type_) for name, type_ in columns_of(kind.table)}
    for several, one in (("media", "id"), ("samples", "sample"), ("images", "image")):
        columns |= {several: pa.ListArray.from_arrays(offsets, rows[one].combine_chunks()), one: rows[one]}
    tables = [*(one.table for one in found), pa.table(columns)]
    return Examples(pa.concat_tables(tables, promote_options="permissive"))


def labelled(task: str, examples: Examples) -> Examples:
    return examples.where(examples.have(find_task(task).targets))


def chosen(task: str, examples: Examples, settings: Any, training: bool) -> Examples:
    """The examples as the task wants them. One that it cannot read is left out of training only."""
    kind = find_task(task)
    images = pc.list_value_length(examples.table["samples"]).to_numpy()
    is_sound = examples.have(kind.inputs) & (images == kind.images if kind.images else np.True_)
    if not is_sound.all():
        needs = ", ".join([*kind.inputs, *[f"{kind.images} image(s)"] * bool(kind.images)])
        first = examples["id"][~is_sound][0]
        fault = f"{(~is_sound).sum():,} examples, such as {first}, lack what {task} reads ({needs})"
        if not (training and is_sound.any()):
            raise VltkError(f"{fault}: repair them, or choose another task.")
        say(f"{fault}, and are left out.")
    return Examples(kind.choose(examples.where(is_sound).table, settings, training).combine_chunks())


def texts_of(task: str, examples: Examples) -> Iterator[str]:
    """All the words that the task may meet or write."""
    for name, _ in columns_of(find_task(task).table):
        if name in examples.table.column_names and name not in (*NOT_PROSE, *PLACE_NAMES):
            values = examples.table[name]
            while pa.types.is_list(values.type):
                values = pc.list_flatten(values)
            if pa.types.is_string(values.type):
                yield from values.drop_null().to_pylist()

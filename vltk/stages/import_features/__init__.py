"""The import stage: published region features become a features artifact, shard for shard with a dataset."""

import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.jobs.local import report_progress, run_jobs, worker_count
from vltk.progress import ProgressBar, say, show_table
from vltk.sources.feature_files import FORMATS, BadRegions, Entry, entries, format_of, read_regions
from vltk.stages.adopt import Names, open_data
from vltk.stages.budget import announce
from vltk.stages.import_features.join import Join, Match, failure
from vltk.stages.tally import Tally
from vltk.store.artifact import Artifact, PathLike
from vltk.store.loans import stamp_of
from vltk.store.output import Output, stem
from vltk.store.paths import as_path, listed
from vltk.store.shards import SUCCESS, Shard

INDEX = pa.schema(
    [(name, pa.string()) for name in ("key", "sha256", "source_id", "status", "failure", "error_message")]
    + [("rows", pa.int32())]
)
ENTRIES_TO_LEARN_FROM = 20
MEMBER_OVERHEAD_BYTES = 900  # the tar's header and padding, and the array's header
BYTES_A_SECOND = 200e6  # on one core, for the estimate
BYTES_WORTH_A_PROCESS = 100_000_000
ROW_BYTES = 35_000  # that take as long as all else about a row


@dataclass(frozen=True)
class Job:
    source: Shard
    target: Shard
    matches: list[Match]
    format: str
    widths: dict[str, int]  # as stored


def import_features(
    files: Names,
    *,
    data: Names,
    output: PathLike | None = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> Path:
    """Join feature files to the dataset `data` by its images' own ids, and return the features' folder.

    Calling it again finishes an interrupted run, and imports only the shards that the dataset has gained.
    """
    format_name, paths = find_feature_files(files)
    cores, form = worker_count(workers), FORMATS[format_name]
    dataset = open_data(data, "dataset", workers=workers)
    options = {"features": "imported", "format": format_name, "files": _fingerprint(paths)}
    out = Output("features", f"{stem(dataset)}-{format_name}", options, [dataset], output)
    if out.is_complete:
        say(f"import: {out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    with ProgressBar("listing", None, "entries") as bar:
        join = Join(_listed(paths, format_name, bar), dataset)
    waiting = out.waiting(dataset.shards)
    found = [match.entry for matches in join.matches.values() for match in matches if match.entry]
    widths, growth = _learn(found, format_name)
    wanted = [match.entry for shard in waiting for match in join.matches[shard] if match.entry]
    size = sum(entry.size for entry in wanted)
    work = size + ROW_BYTES * len(wanted)
    processes = max(min(cores, len(waiting), work // BYTES_WORTH_A_PROCESS), 1)
    announce(
        f"import: {form.title} for {len(wanted):,} images",
        out.path,
        disk_bytes=size * growth,
        seconds=work / BYTES_A_SECOND / processes,
    )
    if dry_run:
        return out.path

    with out.writing():
        out.manifest.details = {
            "widths": widths | dict(form.labelled),
            "labelled": [name for name, _ in form.labelled],
            "classes": [],  # the files do not name them
            "attributes": [],
            "weights": f"imported:{format_name}",
        }
        out.save()
        jobs = (
            Job(shard, out.shard(shard.number), join.matches[shard], format_name, widths) for shard in waiting
        )
        with ProgressBar("import", len(wanted), "images") as bar:
            list(run_jobs(import_shard, jobs, processes, bar.advance))
        counts = _report(out.with_shards(len(dataset.shards)), dataset, join)
        return out.finish(counts, shards=len(dataset.shards))


def find_feature_files(files: Names) -> tuple[str, list[Path]]:
    """Their format, and the files. Labels, line indexes and the like that lie among them are passed over."""
    named = list(map(as_path, listed(files)))
    formats: dict[Path, str] = {}
    for path in named:
        if not path.exists():
            raise VltkError(f"{path} does not exist: check its name.")
        if not (path.is_dir() or path.is_file()):
            raise UsageError(f"{path} is not a regular file: save it as one, and name that.")
        inside = [*path.rglob("[!.]*.tsv"), *path.rglob("[!.]*.tsv.[0-9]*"), *path.rglob("[!.]*.npz")]
        formats |= {file: name for file in (inside if path.is_dir() else [path]) if (name := format_of(file))}
    titles = sorted({FORMATS[name].title for name in formats.values()})
    if not titles:
        raise UsageError(
            f"{named[0]} is in none of the formats that can be imported: give UNITER's npz files, or lines "
            "that end in a line feed and have 6 (bottom-up, Room-to-Room), 10 (LXMERT), 2 or 3 "
            "(Oscar, VinVL) tab-separated cells."
        )
    if len(titles) > 1:
        raise UsageError(f"These files mix {' and '.join(titles)}, whose features differ: import each apart.")
    for path in named:
        if path.is_file() and path not in formats:
            say(f"import: {path} holds no features, and is passed over.")
    return next(iter(formats.values())), sorted({path.absolute() for path in formats})


def _fingerprint(paths: list[Path]) -> str:
    stamps = sorted(f"{path.name}/{stamp_of(path)}" for path in paths)
    return hashlib.sha256(os.fsencode("/".join(stamps))).hexdigest()[:16]


def _listed(paths: list[Path], format_name: str, bar: ProgressBar) -> Iterator[Entry]:
    for path in paths:
        for entry in entries(path, format_name):
            bar.advance()
            yield entry


def _learn(found: list[Entry], format_name: str) -> tuple[dict[str, int], float]:
    """The members' widths, and the bytes stored for each byte read."""
    problem = "their ids are ambiguous"
    for entry in islice(found, ENTRIES_TO_LEARN_FROM):
        try:
            arrays = read_regions(entry, format_name)
        except BadRegions as error:
            problem = str(error)
        else:
            stored = sum(array.nbytes + MEMBER_OVERHEAD_BYTES for array in arrays.values())
            return {name: array.shape[1] for name, array in arrays.items()}, stored / entry.size
    raise VltkError(
        f"These files give no features, since {problem}: check that they are whole, and this dataset's."
    )


def import_shard(job: Job) -> None:
    with job.target.writer(INDEX, [f"{name}.npy" for name in job.widths], job.source) as writer:
        for match in job.matches:
            if not match.entry:
                writer.add(match.row)
        # In the order of the files, which a spinning disk reads fastest.
        for entry, row in sorted(
            ((m.entry, m.row) for m in job.matches if m.entry), key=lambda pair: pair[0][1:3]
        ):
            try:
                arrays = read_regions(entry, job.format)
                if (widths := {name: array.shape[1] for name, array in arrays.items()}) != job.widths:
                    raise BadRegions(
                        f"{entry.id} in {entry.file.name} has the widths {widths}, not {job.widths}"
                    )
            except BadRegions as error:
                writer.add(row | failure("bad_row", str(error)))
            else:
                members = {f"{name}.npy": _npy(array) for name, array in arrays.items()}
                writer.add(row | {"status": SUCCESS, "rows": len(arrays["boxes"])}, members)
            report_progress()


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array))  # readers take the data as rows
    return file.getvalue()


def _report(features: Artifact, dataset: Artifact, join: Join) -> dict[str, Any]:
    """Say how much of the dataset is covered, and give the manifest's counts."""
    tally, images = Tally(features), dataset.stored(["key", "split"])
    images = images.append_column("covered", pc.is_in(images["key"], features.stored(["key"])["key"]))
    by_split = images.group_by("split").aggregate([("covered", "sum"), ("covered", "count")]).sort_by("split")
    coverage = {row["split"]: [row["covered_sum"], row["covered_count"]] for row in by_split.to_pylist()}
    tally.summarise("Imported", "Left out for")
    show_table(
        ("Split", "With features", "Images", "Coverage"),
        [(split, f"{n:,}", f"{of:,}", f"{1000 * n // of / 10}%") for split, (n, of) in coverage.items()],
    )
    say(f"The files have {join.entries:,} entries: {join.unused:,} unused, {join.repeated:,} repeated.")
    entries = {"all": join.entries, "unused": join.unused, "repeated": join.repeated}
    return tally.counts | {"failed": tally.rows - tally.stored, "coverage": coverage, "entries": entries}

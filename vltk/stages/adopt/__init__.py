"""Foreign tars as a dataset: they are indexed once, and stay where they are."""

import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.jobs.local import run_jobs, worker_count
from vltk.progress import ProgressBar, say
from vltk.sources import tars
from vltk.sources.source import TRAIN
from vltk.sources.tar_samples import field_types
from vltk.stages.adopt.drafts import DRAFTS, TAKEN_BY, Draft, write_draft, write_shard
from vltk.stages.budget import announce
from vltk.stages.fetch.holdout import VAL, Holdout
from vltk.stages.tally import Tally
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike, describe_kinds
from vltk.store.files import remove_folder
from vltk.store.locks import Lock
from vltk.store.manifest import Kind
from vltk.store.output import Output
from vltk.store.paths import listed, locate, reference, store_of
from vltk.store.shards import SUCCESS, finished, survey
from vltk.store.splits import validation_split

Names = PathLike | Sequence[PathLike]

SAMPLES_TO_LEARN_FROM = 200
BYTES_WORTH_A_PROCESS = 30_000_000
BYTES_A_SECOND = 25_000_000  # on one core, for the estimate
INDEX_SHARE = 0.02  # of the tars' size


def open_data(path: Names, *kinds: Kind, workers: int | None = None) -> Artifact:
    """The artifact at `path`, as `Artifact.open` gives it, or else the dataset that foreign tars make."""
    names = _as_names(path)
    if len(names) == 1 and not is_foreign(names[0]):
        return Artifact.open(names[0], *kinds)
    if kinds and "dataset" not in kinds:
        raise UsageError(f"{names[0]} holds a dataset's tars, but this needs {describe_kinds(kinds)}.")
    return Artifact.open(adopt(names, workers=workers, quiet=True))


def is_foreign(path: PathLike) -> bool:
    """Whether it names WebDataset tars, or the output of img2dataset or video2dataset."""
    return tars.names_shards(os.fspath(path))


def refuse_held_out_tars(datasets: Iterable[Artifact], train_split: str) -> None:
    """People call a trial's folder `test`, and do not expect that to name a split."""
    for dataset in datasets if train_split == TRAIN else ():
        splits = (
            dataset.manifest.counts["splits"] if dataset.manifest.options.get("source") == "tars" else [TRAIN]
        )
        if TRAIN not in splits:
            found = "+".join(sorted(splits))
            raise UsageError(
                f"All the tars of {dataset.path} are held out as {found}, by their names, their folder's or "
                f"their JSON: rename them, or train on them as they are with --train-split {found}."
            )


def adopt(
    source: Names,
    *,
    output: PathLike | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Path:
    """Index foreign tars as a dataset, and return its folder. Calling it again follows a folder that grew."""
    names = _as_names(source)
    found = tars.find_shards(names)
    out = _destination(names, found, output)
    if _covers(out, found):
        say(f"Using the index of these tars in {out.path}" if quiet else f"{out.path} is already complete.")
        return out.path if dry_run else out.reuse()
    command = shlex.join(["vltk", "fetch", *names, *(["-o", str(output)] if output else [])])
    if dry_run or not quiet:
        return _index(out, found, command, workers, dry_run)
    # The ranks of one training run all come here at once. One indexes, and the others wait for it.
    with Lock(out.path.with_name(f".{out.path.name}.lock")).held(wait=True):
        out = _destination(names, found, output)
        return out.reuse() if _covers(out, found) else _index(out, found, command, workers, dry_run)


def _covers(out: Output, found: list[Path]) -> bool:
    return out.is_complete and _indexed(out).keys() >= set(found)


def _index(out: Output, found: list[Path], command: str, workers: int | None, dry_run: bool) -> Path:
    stamps = _indexed(out)
    if out.manifest.options["edition"] > 1 and not stamps:
        say("Some of these tars have changed or gone since they were indexed, so they get a new index.")
    for shard in [shard for shard in found if shard not in stamps]:
        tars.refuse_compressed(shard)
        stamps[shard] = tars.stamp(shard) or ""
    details: dict[str, Any] = (out.manifest.details or _learn(found)) | {
        "tars": [[reference(shard, out.path), stamp] for shard, stamp in stamps.items()]
    }
    drafts = [
        Draft(shard, stamp, out.shard(number), details["media"], details["fields"])
        for number, (shard, stamp) in enumerate(stamps.items())
    ]
    written = set(finished(draft.shard for draft in drafts))
    waiting = [draft for draft in drafts if draft.shard not in written]
    drafted = set((out.path / DRAFTS).glob("*"))
    unread = [draft for draft in waiting if draft.path not in drafted]
    size = sum(tars.size_of(draft.foreign) for draft in unread)
    processes = max(min(worker_count(workers), len(unread), size // BYTES_WORTH_A_PROCESS), 1)
    work = f"Indexing {len(waiting):,} shards where they lie"
    announce(work, out.path, disk_bytes=INDEX_SHARE * size, seconds=size / BYTES_A_SECOND / processes)
    if dry_run:
        return out.path

    with out.writing():
        out.manifest.details = details
        out.manifest.command = command
        out.save()
        with ProgressBar("Indexing", None, "samples") as bar:
            list(run_jobs(write_draft, unread, processes, bar.advance))
        survey(out.path)
        holdout = _holdout(out, drafts, waiting)
        for draft in waiting:
            write_shard(draft, holdout)
        remove_folder(out.path / DRAFTS)

        tally = Tally(out.with_shards(len(drafts)))
        if not tally.stored:
            raise VltkError(
                f"No sample in {found[0].parent} can be used ({tally.commonest}): check these tars."
            )
        tally.summarise("Indexed", "Failure")
        return out.finish(tally.counts, shards=len(drafts))


def _as_names(source: Names) -> list[str]:
    return list(map(os.fspath, listed(source)))


def _indexed(out: Output) -> dict[Path, str]:
    """The foreign shards in the order of the dataset's own, each with its stamp."""
    return {out.shard(0).tar_of(name): stamp for name, stamp in out.manifest.details.get("tars", [])}


def _destination(names: list[str], found: list[Path], output: PathLike | None) -> Output:
    """A folder's index grows with it. Once a tar has changed or gone, the tars get a new edition of it."""
    folders = sorted((locate(name) for name in names if locate(name).is_dir()), key=tars.by_path)
    named = folders if len(folders) == len(names) else found
    base = locate(output) if output is not None else workspace.home() / "any"
    paths = os.fsencode("\0".join(reference(path, base) for path in named))
    options = {"source": "tars", "tars": hashlib.sha256(paths).hexdigest()[:16]}
    is_scattered = len(set(map(store_of, named))) > 1
    name, edition = Path("tars" if is_scattered else os.path.commonpath(named)).name.removesuffix(".tar"), 1
    while changed := _first_changed(
        out := Output("dataset", name, options | {"edition": edition}, (), output)
    ):
        if output is not None:
            raise UsageError(
                f"{changed} has changed or gone since {out.path} indexed it: "
                "delete that, or choose another -o."
            )
        edition += 1
    return out


def _first_changed(out: Output) -> Path | None:
    if stamps := _indexed(out):
        survey(out.path)
    for number, (foreign, stamp) in enumerate(stamps.items()):
        shard = out.shard(number)
        if tars.stamp(foreign) != stamp or (shard.index_path.exists() and any(shard.broken_loans())):
            return foreign
    return None


def _learn(shards: list[Path]) -> dict[str, Any]:
    """What kind of media the tars hold, and which fields their JSON has, from the first that holds any."""
    endings: Counter[str] = Counter()
    damage = None
    for shard in shards:
        members, damage = tars.list_members(shard)
        endings.update(member.name.rpartition(".")[2] for member in members)
        images, videos = (sum(bool(kind.search(m.name)) for m in members) for kind in tars.MEDIA.values())
        if images or videos:
            media = "video" if 2 * videos >= images else "image"  # a video may come with a thumbnail
            samples = tars.group_samples(members, media)
            spread = samples[:: len(samples) // SAMPLES_TO_LEARN_FROM + 1]
            return {"media": media, "fields": field_types(spread, TAKEN_BY[media])}
    found = f"the members end in {', '.join(name for name, _ in endings.most_common(8))}"
    cause = found if endings else damage or "there is no member at all"
    raise VltkError(f"{shards[0]} holds no image or video ({cause}): name tars of WebDataset samples.")


def _holdout(out: Output, drafts: list[Draft], waiting: list[Draft]) -> Holdout:
    """As fetch holds out, unless the tars have a validation split of their own."""
    columns = ["status", "split", "group", "sha256"]
    numbers = {draft.shard.number for draft in waiting}
    new, old = [], []
    for draft in drafts:
        if draft.shard.number in numbers:
            new.append(draft.read(columns))
        else:
            old.append(draft.shard.index(columns))
    if validation_split({split for part in new for split in part["split"].unique().to_pylist()}):
        out.manifest.details["names_validation"] = True
        out.save()
    held = set(_identities(old, VAL))
    if out.manifest.details.get("names_validation"):
        return Holdout(also=frozenset(held))
    holdout = Holdout.for_rows(max(sum(map(len, new + old)), 1), held)
    if held:
        return holdout
    return replace(holdout, trained_on=frozenset(_identities(old, TRAIN))).with_one_of(
        _identities(new, TRAIN)
    )


def _identities(parts: list[pa.Table], split: str) -> Iterator[str]:
    for part in parts:
        rows = part.filter((pc.field("status") == SUCCESS) & (pc.field("split") == split))
        yield from pc.coalesce(rows["group"], rows["sha256"]).to_pylist()

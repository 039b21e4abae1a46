"""Checking every byte of an artifact against the checksums written with it."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from vltk.errors import VltkError
from vltk.progress import ProgressBar
from vltk.stages.adopt import is_foreign, open_data
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import sha256_of
from vltk.store.loans import stamp_of
from vltk.store.remote.service import StoreError
from vltk.store.shards import SUCCESS, Shard, survey_loans


def verify(path: PathLike) -> list[str]:
    """What is wrong with an artifact, a sentence each. A sound one gives an empty list."""
    artifact = open_data(path) if is_foreign(path) else Artifact.peek(path).afresh()
    survey_loans(artifact.shards)
    problems = [] if artifact.manifest.complete else [f"It is incomplete: {artifact.how_to_finish}"]
    for name in _unsound(artifact.path, artifact.manifest.files):
        problems.append(f"{name}: delete the folder and run its command again.")
    hash_of = cache(sha256_of)  # many shards may borrow from one tar
    with ProgressBar("verify", len(artifact.shards), "shards") as bar:
        for shard in artifact.shards:
            try:
                faults = list(_unsound(artifact.path, shard.checksums()))
                problems += _unsound_loans(shard, hash_of)
            except StoreError:
                raise
            except VltkError:
                faults = [f"{shard.index_path.name} is missing or damaged"]
            problems += [f"{fault}: {_cure(shard)}" for fault in faults]
            bar.advance()
    if not problems and artifact.shards:
        stored = len(artifact.stored(["key"]))
        if stored != (counted := artifact.manifest.counts.get(SUCCESS, stored)):
            problems.append(f"The shards hold {stored:,} samples, but the manifest counts {counted:,}.")
    for record in artifact.manifest.inputs:
        try:
            artifact.input(record)
        except StoreError:
            raise
        except VltkError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))


def _unsound(folder: Path, checksums: dict[str, str]) -> Iterator[str]:
    for name, checksum in checksums.items():
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif sha256_of(folder / name) != checksum:
            yield f"{name} has changed since it was written"


def _unsound_loans(shard: Shard, hash_of: Callable[[Path], str]) -> Iterator[str]:
    for tar, loan in shard.loans().items():
        if not tar.is_file():
            yield shard.loan_fault(tar, "is gone")
        elif stamp_of(tar) != loan.stamp:
            yield shard.loan_fault(tar, "has changed")
        elif hash_of(tar) != loan.sha256:
            yield shard.loan_fault(tar, "is damaged", "put it back, or delete it and")


def _cure(shard: Shard) -> str:
    return f"delete {shard.index_path.name} and run the artifact's command again."

"""Writing an artifact, and the one rule for resuming: the same options and inputs continue it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.store import workspace
from vltk.store.artifact import KIND_PHRASES, Artifact
from vltk.store.files import PARTIAL_SUFFIX, remove_folder, sha256_of
from vltk.store.locks import LOCK, Lock
from vltk.store.manifest import FORMAT_VERSION, MANIFEST, SHARDED_KINDS, Input, Kind, Manifest
from vltk.store.parts import PARTS, Part, part_at_work
from vltk.store.paths import PathLike, for_artifact, is_remote, locate, reference
from vltk.store.shards import Shard, finished

LEFTOVERS = (f".*{PARTIAL_SUFFIX}", ".tmp??????")  # of a killed writer; safetensors makes the second kind

# The shell command being run, if there is one. An incomplete artifact names it as the way to finish.
current_command: ContextVar[str | None] = ContextVar("current_command", default=None)


class Output:
    """The artifact that a stage is about to begin or continue. Nothing is written outside `writing()`.

    `options` are all that decides the result, as JSON values. `name` begins the default folder's name.
    """

    def __init__(
        self,
        kind: Kind,
        name: str,
        options: Mapping[str, Any],
        inputs: Sequence[Artifact] = (),
        folder: PathLike | None = None,
    ) -> None:
        self._kind, self._inputs = kind, inputs
        self.part: Part | None = None
        self._has_left = False  # whether that part has done its share
        self._other_part: Part | None = None  # one that was at work when this run last took its turn
        self._turn, self._share = ExitStack(), ExitStack()  # hold the artifact's lock, and this part's
        self._options = json.loads(json.dumps(options))  # as they will read back: tuples become lists
        path = locate(folder) if folder is not None else workspace.home() / self._default_name(name)
        self._lock = Lock(for_artifact(path) / LOCK)
        self.path = self._lock.guard(path)
        self.manifest = self._found_or_new()

    @classmethod
    def continuing(
        cls,
        kind: Kind,
        name: str,
        options: Mapping[str, Any],
        sources: list[Artifact],
        folder: PathLike | None,
    ) -> tuple["Output", list[Artifact]]:
        """The output and its inputs: at earlier revisions, if work on those was left unfinished."""
        revisions = [list(map(one.at, range(one.revision, 0, -1))) or [one] for one in sources]
        for earlier in islice(product(*revisions), 1, None):
            with suppress(UsageError):  # `folder` was made from some other revision
                out = cls(kind, name, options, earlier, folder)
                if out.manifest.inputs and not out.manifest.complete:
                    return out, list(earlier)
        return cls(kind, name, options, sources, folder), sources

    @property
    def is_complete(self) -> bool:
        """Whether an earlier run finished it, from these very inputs, and none of its shards has gone."""
        shards = list(map(self.shard, range(max(self.manifest.revisions, default=0))))
        return (
            self.manifest.complete
            and [record.revision for record in self.manifest.inputs] == [a.revision for a in self._inputs]
            and finished(shards) == shards
        )

    def shard(self, number: int) -> Shard:
        return Shard(self.path, number)

    def waiting(self, sources: Sequence[Shard]) -> list[Shard]:
        """Those of an input's shards from which this has yet to make its own."""
        made = {shard.number for shard in finished(self.shard(source.number) for source in sources)}
        return [source for source in sources if source.number not in made]

    def with_shards(self, count: int) -> Artifact:
        """The artifact as it will read once it is finished with this many shards."""
        return Artifact(self.path, replace(self.manifest, revisions=[count]), 1).afresh()

    def reuse(self, *needed_files: str) -> Path:
        """The path of an artifact that needs no more work. It becomes the workspace's last."""
        for name in needed_files:
            Artifact.open(self.path).file(name)
        workspace.remember(self.path)
        return self.path

    @contextmanager
    def writing(self, part: Part | None = None) -> Iterator[None]:
        """Hold the artifact, marked incomplete until `finish`. Parts take turns, but for `side_by_side`."""
        self.part, self._has_left = part, False
        with self._turn, self._share:
            self._take_turn()
            if (other := self._other_part) and not (part and part.of == other.of):
                raise VltkError(f"Part {other} is writing {self.path}: wait for it, or stop it.")
            if part:
                lock = Lock(part.folder(self.path) / LOCK)
                self._share.enter_context(lock.held())
                self.path = lock.guard(self.path)
            self.manifest.inputs = [self._record(artifact) for artifact in self._inputs]
            self.manifest.complete = False
            self.manifest.format_version = FORMAT_VERSION  # an older vltk may misread what is added
            self.manifest.command = current_command.get()
            self.save()
            workspace.remember(self.path)
            yield

    def _take_turn(self, is_leaving: bool = False) -> None:
        if self.part and self._lock.is_held():
            say(f"Part {self.part} is waiting for its turn at {self.path}.")
        self._turn.enter_context(self._lock.held(wait=self.part is not None))
        self.manifest = self._found_or_new()  # a writer may have come and gone since we looked
        self._other_part = part_at_work(self.path, but=self.part if is_leaving else None)
        if is_leaving:
            self._share.close()
            self._has_left = True
            self.path = self._lock.guard(self.path)
        if self.is_alone:
            if not is_remote(self.path):  # where the mark that ousts a sleeping part must stay
                remove_folder(self.path / PARTS)
            for leftover in [path for pattern in LEFTOVERS for path in self.path.rglob(pattern)]:
                leftover.unlink(missing_ok=True)

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """For work on what this run `owns`, and nothing else. Afterwards `manifest` is read afresh."""
        if self.part:
            self._turn.close()
        yield
        if self.part:
            self._take_turn(is_leaving=True)

    @property
    def is_alone(self) -> bool:
        """Whether no other part is at work."""
        return self._other_part is None

    @property
    def own_folder(self) -> Path:
        """For what only this run uses."""
        return self.part.folder(self.path) if self.part and not self._has_left else self.path

    def owns(self, shard_number: int) -> bool:
        return self.part is None or self.part.owns(shard_number)

    def leaves_to_others(self, left: int) -> bool:
        """Whether this is a part that is not the last, with `left` shards to do. If so, it says so."""
        if self.part is None or (self.is_alone and not left):
            return False
        say(
            f"Part {self.part} is done, with {left:,} shard{'s' * (left != 1)} of {self.path} left to other "
            "parts. The last to finish completes it, and so does the same command without --part."
        )
        return True

    def save(self) -> None:
        """Keep changes to `manifest.details` for a run that resumes this one."""
        self.manifest.write(self.path)

    def finish(self, counts: Mapping[str, Any], *, shards: int = 0, files: Sequence[str] = ()) -> Path:
        """Mark it complete. More `shards` than before make a new revision."""
        if shards > max(self.manifest.revisions, default=0):
            self.manifest.revisions.append(shards)
        self.manifest.files = {name: sha256_of(self.path / name) for name in files}
        self.manifest.counts = dict(counts)
        self.manifest.complete = True
        self.save()
        return self.path

    def _default_name(self, name: str) -> str:
        # Shards can be added as their input grows, so a sharded output is named after the first revision.
        inputs = [source.at(1) if self._kind in SHARDED_KINDS else source for source in self._inputs]
        identity = json.dumps([self._kind, self._options, [a.fingerprint for a in inputs]], sort_keys=True)
        return f"{readable(name) or self._kind}-{short_hash(identity)}"

    def _record(self, source: Artifact) -> Input:
        return Input(reference(source.path, self.path), source.kind, source.revision, source.fingerprint)

    def _found_or_new(self) -> Manifest:
        if (self.path / MANIFEST).is_file():
            found = Manifest.read(self.path)
            if difference := self._difference_from(found):
                raise UsageError(f"{self.path} {difference}: repeat what made it, or choose another -o.")
            return found
        if self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            if (self.path / MANIFEST).is_file():  # another part has only now begun it
                return self._found_or_new()
            raise UsageError(f"{self.path} holds files that vltk did not write: choose a new folder for -o.")
        return Manifest(self._kind, self._options)

    def _difference_from(self, found: Manifest) -> str | None:
        if found.kind != self._kind:
            return f"holds {KIND_PHRASES[found.kind]}"
        if changes := list(_changes(found.options, self._options)):
            return f"was made with {'; '.join(changes)}"
        same_inputs = len(found.inputs) == len(self._inputs) and all(
            source.is_or_grew_from(record)
            and (self._kind in SHARDED_KINDS or source.revision == record.revision)
            for source, record in zip(self._inputs, found.inputs, strict=True)
        )
        return None if same_inputs else "was made from other input, or from input that has since changed"


def _changes(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in sorted(before.keys() | now.keys()):
        old, new = before.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{prefix}{name}.")
        elif old != new:
            yield f"{prefix}{name} {old!r}, not {new!r}"


def readable(name: str) -> str:
    """What begins the name of a default folder."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60]


def short_hash(identity: str) -> str:
    """What ends it."""
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def stem(artifact: Artifact) -> str:
    """An artifact's folder name without its hash, to begin the names of those made from it."""
    return re.sub(r"-[0-9a-f]{8}$", "", artifact.path.name)

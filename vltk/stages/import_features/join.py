"""Finding each of a dataset's images among the entries of feature files."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vltk.errors import UsageError
from vltk.sources.feature_files import Entry
from vltk.sources.image_ids import number_of, plain_id, spellings
from vltk.store.artifact import Artifact
from vltk.store.shards import Shard

COLUMNS = ["key", "sha256", "source_id", "url", "origins", "original_width", "original_height"]
SHAPE_TOLERANCE = 0.03  # of the aspect ratio, which rounding a resized image's sides changes a little
MOST_OF_OTHER_SHAPE = 0.2  # beyond this share, the ids are another dataset's, and the rest fit by chance

Row = dict[str, Any]


@dataclass
class Match:
    """A dataset's image, with its entry or the reason why it has none."""

    row: Row  # for the index
    entry: Entry | None
    is_sure: bool = False  # both sides name the collection


class Join:
    def __init__(self, entries: Iterable[Entry], dataset: Artifact) -> None:
        self._by_id: dict[str, Entry] = {}
        self._by_number: dict[str, Entry | None] = {}  # None where two collections have the number
        self.entries = 0
        for entry in entries:
            self.entries += 1
            plain = plain_id(entry.id)
            if self._by_id.setdefault(plain, entry) is entry and (number := number_of(plain)):
                self._by_number[number] = None if number in self._by_number else entry
        self.repeated = self.entries - len(self._by_id)

        self.matches = {
            shard: list(map(self._match, shard.stored(COLUMNS).to_pylist())) for shard in dataset.shards
        }
        self._refuse_other_ids(dataset)
        self._drop_ambiguous(dataset)
        self.unused = len(self._by_id) - len({match.entry for match in self._all() if match.entry})

    def _all(self) -> list[Match]:
        return [match for matches in self.matches.values() for match in matches]

    def _match(self, image: Row) -> Match:
        names = list(spellings(image["source_id"], image["url"], image["origins"] or ()))
        found = [self._by_id.get(name) for name in names]
        if not any(map(number_of, names)):  # the dataset does not say whose numbers it has
            found += map(self._by_number.get, names)
        row = {name: image[name] for name in ("key", "sha256", "source_id")}
        if not (entry := next(filter(None, found), None)):
            return Match(row | failure("not_in_files", "the files have no such id"), None)
        width, height = image["original_width"], image["original_height"]
        if entry.aspect and width and height and abs(entry.aspect * height / width - 1) > SHAPE_TOLERANCE:
            message = f"it is {width} x {height}, but {entry.id} in {entry.file.name} has another shape"
            return Match(row | failure("other_shape", message), None)
        plain = plain_id(entry.id)
        return Match(row, entry, plain in names and bool(number_of(plain)))

    def _refuse_other_ids(self, dataset: Artifact) -> None:
        matches = self._all()
        misshapen = [match.row for match in matches if match.row.get("failure") == "other_shape"]
        found = len(misshapen) + sum(match.entry is not None for match in matches)
        if not found:
            theirs = ", ".join(
                repr(entry.id[:60]) for entry, _ in zip(self._by_id.values(), range(3), strict=False)
            )
            ours = ", ".join(repr(str(match.row["source_id"])[:60]) for match in matches[:3])
            raise UsageError(
                f"No id in these files ({theirs}) is that of an image in {dataset.path} ({ours}): "
                "give --data the dataset that they were extracted from, fetched with its own ids."
            )
        if len(misshapen) > MOST_OF_OTHER_SHAPE * found:
            raise UsageError(
                f"{len(misshapen):,} of the {found:,} ids shared with {dataset.path} name other "
                f"pictures ({misshapen[0]['source_id']}: {misshapen[0]['error_message']}): "
                "give --data the dataset that they were extracted from."
            )

    def _drop_ambiguous(self, dataset: Artifact) -> None:
        """`a/1.jpg` and `b/1.jpg` cannot both be the files' `1`."""
        claims = defaultdict(list)
        for shard, matches in self.matches.items():
            current = _current_keys(dataset, shard)
            for match in matches:
                if match.entry and not match.is_sure and match.row["key"] in current:
                    claims[match.entry].append(match)
        for entry, matches in claims.items():
            for match in matches if len({match.row["sha256"] for match in matches}) > 1 else ():
                match.entry = None
                match.row |= failure("ambiguous_id", f"{len(matches)} different images could be {entry.id}")


def _current_keys(dataset: Artifact, shard: Shard) -> set[str]:
    return set(dataset.stored_in(shard, ["key"])["key"].to_pylist())


def failure(name: str, message: str) -> Row:
    return {"status": "failed_to_import", "failure": name, "error_message": message, "rows": 0}

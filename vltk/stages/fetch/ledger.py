"""What has become of each row of a fetch, and how that is told to the user."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import pyarrow.compute as pc

from vltk.download.policy import PRIVATE_ADDRESS, REFUSED, TEMPORARY
from vltk.errors import VltkError
from vltk.progress import say, show_table
from vltk.stages.fetch.records import NOT_VIDEO, REMOVED
from vltk.store.artifact import Artifact
from vltk.store.shards import BORROWED, SUCCESS, Shard, finished, replaced_by

LEAST_SHARE_STORED = 0.02
STORED = 1  # a row's code: 0 is untried, and failure classes take those above


def stores_any(shard: Shard) -> bool:
    return SUCCESS in shard.index(["status"])["status"].to_pylist()


class Ledger:
    """Read from the finished shards, into a byte a row. A key's stored row counts, or else its last."""

    def __init__(self, shards: Iterable[Shard], rows: int) -> None:
        self.finished = {shard.number: shard for shard in finished(shards)}
        self.replaced = {int(key): number for key, number in replaced_by(self.finished.values()).items()}
        self._splits: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._classes = ["", SUCCESS]
        self._codes = bytearray(rows)
        for shard in reversed(self.finished.values()):
            self._read(shard)
        self.stored = self._splits.total()
        found = Counter({name: self._codes.count(self._classes.index(name)) for name in self._examples})
        self.removed = found.pop(REMOVED, 0)
        self.failures = dict((+found).most_common())
        self.tried = self.stored + found.total()

    def _read(self, shard: Shard) -> None:
        columns = shard.index(["key", "failure", "split", "url", "error_message"]).to_pydict()
        for key, failure, split, url, message in zip(*columns.values(), strict=True):
            if self.replaced and self.replaced.get(int(key), 0) > shard.number:
                continue
            if failure is None:
                self._splits[split] += 1
            elif self._codes[int(key)]:
                continue  # a later try has spoken
            elif failure not in self._classes:
                self._classes.append(failure)
                # A stranger's URL must not send escape codes to the terminal.
                text = f"{url[:100]}: {message[:200]}"
                self._examples[failure] = "".join(sign if sign.isprintable() else " " for sign in text)
            self._codes[int(key)] = self._classes.index(failure or SUCCESS)

    def identities(self, split: str) -> Iterator[str]:
        """Of the images that a split has ever had, as `Holdout` takes them."""
        for shard in self.finished.values():
            stored = shard.stored(["split", "group", "sha256"]).filter(pc.field("split") == split)
            yield from pc.coalesce(stored["group"], stored["sha256"]).to_pylist()

    def served_before_refusal(self) -> list[str]:
        """A URL that was stored, for each host that went on to refuse everything."""
        if REFUSED not in self.failures:
            return []
        hosts = {
            urlsplit(url).netloc
            for shard in self.finished.values()
            for url in shard.index(["url", "failure"])
            .filter(pc.field("failure") == REFUSED)["url"]
            .to_pylist()
        }
        served = {
            host: row["final_url"] or row["url"]
            for shard in self.finished.values()
            for row in shard.stored(["url", "final_url"]).to_pylist()
            if (host := urlsplit(row["url"]).netloc) in hosts
        }
        return list(served.values())

    @property
    def is_hopeless(self) -> bool:
        """Nearly all failed. A few images may come with a whole captions file, and a filter may be strict."""
        expected = self.failures.get("missing_file", 0) + self.failures.get("filtered", 0)
        return self.stored < LEAST_SHARE_STORED * (self.tried - expected)

    def unsettled(self, positions: range) -> Sequence[int]:
        """Those that no later shard has stored or replaced."""
        if STORED not in self._codes[positions.start : positions.stop] and not self.replaced:
            return positions
        return [at for at in positions if self._codes[at] != STORED and at not in self.replaced]

    def untried(self, positions: range) -> list[int]:
        codes = self._codes[positions.start : positions.stop]
        return [at for at in positions if not self._codes[at]] if 0 in codes else []

    def failed_with(self, classes: Collection[str], or_among: Iterable[int]) -> list[int]:
        codes = {code for code, name in enumerate(self._classes) if name in classes}
        found = {position for position, code in enumerate(self._codes) if code in codes} if codes else set()
        return sorted(found.union(position for position in or_among if self._codes[position] > STORED))

    def counts(self, dataset: Artifact) -> dict[str, Any]:
        """For the manifest."""
        lenders: Counter[str] = Counter()
        for shard in dataset.shards:
            if shard.loans():
                tars = dataset.stored_in(shard, [BORROWED])[BORROWED].drop_null().to_pylist()
                lenders.update(tar.rpartition("/")[0] for tar in tars)
        tables: Counter[str] = Counter()
        for shard in dataset.shards:
            tables.update(
                {name: len(dataset.table_in(shard, name, ["split"])) for name in shard.table_names()}
            )
        rare = {REMOVED: self.removed, "borrowed": dict(lenders)}
        return {
            "rows": self.tried,
            SUCCESS: self.stored,
            "splits": dict(self._splits.most_common()),
            "tables": dict(tables),
            "failures": self.failures,
        } | {name: value for name, value in rare.items() if value}

    def summarise(self, counts: Mapping[str, Any], noun: str) -> None:
        splits, tables = (
            ", ".join(f"{name} {count:,}" for name, count in Counter(counts[part]).most_common())
            for part in ("splits", "tables")
        )
        say(f"Stored {self.stored:,} of {self.tried:,} {noun} ({splits}). Tables: {tables or 'none'}.")
        for lender, count in counts.get("borrowed", {}).items():
            say(f"Borrowed {count:,} from {lender}, which must stay there. --self-contained makes a copy.")
        if self.removed:
            say(f"Gone from the source, and now in earlier revisions only: {self.removed:,}.")
        if self.failures:
            rows = [(name, f"{count:,}", self._examples[name]) for name, count in self.failures.items()]
            show_table(("Failure", "Rows", "Example"), rows)
        if temporary := sum(self.failures.get(name, 0) for name in TEMPORARY):
            say(f"{temporary:,} of these may be temporary: run the same command again to retry them.")
        if "tls" in self.failures:
            say("SSL_CERT_FILE names other authorities to trust; --ignore-ssl-certificate trusts any host.")
        if PRIVATE_ADDRESS in self.failures:
            say("If you trust the list, --allow-private fetches from private addresses too.")

    def error(self, noun: str, *, stopped_early: bool) -> VltkError:
        if not self.failures:
            return VltkError("No row is left: check that the source is the one you meant.")
        commonest, count = next(iter(self.failures.items()))
        if commonest == PRIVATE_ADDRESS:
            cure = "pass --allow-private if you trust the list"
        elif commonest == "filtered":
            cure = "loosen that filter"
        elif commonest == "tls":
            cure = "name its authority in SSL_CERT_FILE, or pass --ignore-ssl-certificate"
        elif commonest == NOT_VIDEO:
            cure = "if its URLs are pages that show a video, pass --engine yt-dlp"
        elif commonest == "not_image" and not stopped_early:
            cure = "check that the source is the one you meant, and pass --media video if it is of videos"
        elif stopped_early:
            cure = "put that right, or run the same command again to go on regardless"
        elif commonest in TEMPORARY:
            cure = "check the network and run the same command again"
        else:
            cure = "check that the source is the one you meant"
        outcome = (
            f"Stopped with {self.stored:,} usable {noun}"
            if stopped_early
            else f"There is no usable {noun[:-1]}"
        )
        cause = f"{count:,} failed as {commonest} ({self._examples[commonest]})"
        return VltkError(f"{outcome} in {self.tried:,} rows, of which {cause}: {cure}.")

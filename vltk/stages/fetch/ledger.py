"""What has become of each row of a fetch, and how that is told to the user."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import pyarrow.compute as pc

from vltk.download.policy import PRIVATE_ADDRESS, REFUSED, TEMPORARY
from vltk.errors import VltkError
from vltk.progress import say, show_table
from vltk.store.shards import SUCCESS, Shard

LEAST_SHARE_STORED = 0.02
STORED = 1  # a row's code: 0 is untried, and failure classes take those above


def stores_any(shard: Shard) -> bool:
    return SUCCESS in shard.index(["status"])["status"].to_pylist()


class Ledger:
    """Read from the finished shards, into a byte a row. A key's last row is the one that counts."""

    def __init__(self, shards: Iterable[Shard], rows: int) -> None:
        self.finished = {shard.number: shard for shard in shards if shard.is_finished()}
        self._splits: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._classes = ["", SUCCESS]
        self._codes = bytearray(rows)
        for shard in reversed(self.finished.values()):
            self._read(shard)
        self.stored = self._splits.total()
        found = Counter({name: self._codes.count(self._classes.index(name)) for name in self._examples})
        self.failures = dict((+found).most_common())
        self.tried = self.stored + found.total()

    def _read(self, shard: Shard) -> None:
        columns = shard.index(["key", "failure", "split", "url", "error_message"]).to_pydict()
        for key, failure, split, url, message in zip(*columns.values(), strict=True):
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

    def identities(self, split: str) -> set[str]:
        """Of the stored images of a split, as `Holdout` takes them."""
        found = set()
        for shard in self.finished.values():
            stored = shard.stored(["split", "group", "sha256"]).filter(pc.field("split") == split)
            found.update(pc.coalesce(stored["group"], stored["sha256"]).to_pylist())
        return found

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

    def not_stored(self, positions: range) -> Sequence[int]:
        if STORED not in self._codes[positions.start : positions.stop]:
            return positions
        return [position for position in positions if self._codes[position] != STORED]

    def failed_with(self, classes: Collection[str], or_among: Iterable[int]) -> list[int]:
        codes = {code for code, name in enumerate(self._classes) if name in classes}
        found = {position for position, code in enumerate(self._codes) if code in codes} if codes else set()
        return sorted(found.union(position for position in or_among if self._codes[position] > STORED))

    def counts(self) -> dict[str, Any]:
        """For the manifest."""
        return {
            "rows": self.tried,
            SUCCESS: self.stored,
            "splits": dict(self._splits.most_common()),
            "tables": dict(self._table_sizes),
            "failures": self.failures,
        }

    @cached_property
    def _table_sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for shard in self.finished.values():
            sizes.update({name: shard.table(name, ["split"]).num_rows for name in shard.table_names()})
        return sizes

    def summarise(self) -> None:
        splits, tables = (
            ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
            for counts in (self._splits, self._table_sizes)
        )
        say(f"Stored {self.stored:,} of {self.tried:,} images ({splits}). Tables: {tables or 'none'}.")
        if self.failures:
            rows = [(name, f"{count:,}", self._examples[name]) for name, count in self.failures.items()]
            show_table(("Failure", "Rows", "Example"), rows)
        if temporary := sum(self.failures.get(name, 0) for name in TEMPORARY):
            say(f"{temporary:,} of these may be temporary: run the same command again to retry them.")
        if "tls" in self.failures:
            say("SSL_CERT_FILE names other authorities to trust; --ignore-ssl-certificate trusts any host.")
        if PRIVATE_ADDRESS in self.failures:
            say("If you trust the list, --allow-private fetches from private addresses too.")

    def error(self, *, stopped_early: bool) -> VltkError:
        commonest, count = next(iter(self.failures.items()))
        if commonest == PRIVATE_ADDRESS:
            cure = "pass --allow-private if you trust the list"
        elif commonest == "filtered":
            cure = "loosen that filter"
        elif commonest == "tls":
            cure = "name its authority in SSL_CERT_FILE, or pass --ignore-ssl-certificate"
        elif stopped_early:
            cure = "put that right, or run the same command again to go on regardless"
        elif commonest in TEMPORARY:
            cure = "check the network and run the same command again"
        else:
            cure = "check that the source is the one you meant"
        outcome = (
            f"Stopped with {self.stored:,} usable images" if stopped_early else "There is no usable image"
        )
        cause = f"{count:,} failed as {commonest} ({self._examples[commonest]})"
        return VltkError(f"{outcome} in {self.tried:,} rows, of which {cause}: {cure}.")

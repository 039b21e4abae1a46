"""Other tools' shards: WebDataset tars, and the numbered folders of img2dataset's `files` format."""

import hashlib
import os
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vltk.errors import UsageError, VltkError
from vltk.sources.braces import expanded
from vltk.store.loans import stamp_of, survey_tars
from vltk.store.manifest import MANIFEST
from vltk.store.members import open_tar, read_range
from vltk.store.paths import WEB_URL, as_path, matching, names_in, store_of

MEDIA = {
    "image": re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m)$", re.IGNORECASE),
    "video": re.compile(r"\.(mp4|m4v|webm|mkv|mov|avi|flv|mpe?g|ogv)$", re.IGNORECASE),
}
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
TEXT_NAME = re.compile(r"\.(txt|text|caption|json)$", re.IGNORECASE)
UNPACKERS = {b"\x1f\x8b": "gunzip", b"BZh9": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
BLOCK_BYTES = 2**20
FIELD = re.compile(r"(\.[^\W\d]\w*)+")  # as in `7.input.jpg`, but not in `v2.0 cat.jpg`


class Member(NamedTuple):
    name: str
    file: Path  # the tar, or the loose file itself
    offset: int
    size: int

    def read(self) -> bytes:
        with open_tar(self.file) as file:
            return read_range(file, self.offset, self.size)

    def blocks(self) -> Iterator[bytes]:
        with open_tar(self.file) as file:
            for start in range(0, self.size, BLOCK_BYTES):
                yield read_range(file, self.offset + start, min(BLOCK_BYTES, self.size - start))


@dataclass
class Sample:
    name: str
    media: Member | None
    others: list[Member] = field(default_factory=list)
    is_cut: bool = False  # the tar breaks off in it, so members may be missing

    def extension(self, member: Member) -> str:
        own = member.name.startswith(f"{self.name}.")
        return (member.name[len(self.name) + 1 :] if own else member.name.rpartition(".")[2]).lower()


def names_shards(name: str) -> bool:
    """Whether this is a tar, a pattern of tars, or a folder of shards that is no artifact."""
    if WEB_URL.match(name) or ((path := as_path(name)) / MANIFEST).exists():
        return False
    return bool(_shards_in(path) if path.is_dir() else TAR_NAME.search(name))


def find_shards(names: Sequence[str]) -> list[Path]:
    """In the order of their paths, so that a pattern gives the same whether or not the shell expanded it."""
    paths = [path for name in names for path in _expand(as_path(name))]
    survey_tars(path for path in paths if TAR_NAME.search(path.name))
    if missing := [path for path in paths if not path.exists()]:
        raise VltkError(
            f"{missing[0]} does not exist ({len(missing):,} of the {len(paths):,} named do not): "
            "check the name or the pattern."
        )
    shards: set[Path] = set()
    for path in paths:
        if not (found := _shards_in(path) if path.is_dir() else [path]):
            raise UsageError(f"{path} holds no tars: name only tars, or folders of them.")
        # A link's own name may say `val`.
        shards.update(shard.parent.resolve() / shard.name for shard in found)
    survey_tars(shards.difference(paths))
    return sorted(shards, key=by_path)


def by_path(path: Path) -> tuple[str, Path]:
    """A key to sort by, since places on different stores do not compare."""
    return store_of(path) or "", path


def _expand(pattern: Path) -> list[Path]:
    if pattern.exists():
        return [pattern]
    return [path for word in expanded(str(pattern)) for path in matching(word) or [as_path(word)]]


def _shards_in(folder: Path) -> list[Path]:
    """Those in it, or else in its subfolders. Tars beside loose images are only those images' archives."""
    if own := _shards_directly_in(folder):
        return own
    if _holds_media(folder):
        return []
    subfolders = [path for path in _entries(folder) if path.is_dir() and not (path / MANIFEST).exists()]
    found = [shard for path in subfolders for shard in _shards_directly_in(path)]
    return [] if found and any(map(_holds_media, subfolders)) else found


def _shards_directly_in(folder: Path) -> list[Path]:
    if _holds_media(folder):
        return []
    entries = _entries(folder)
    if tars := [path for path in entries if TAR_NAME.search(path.name) and not path.is_dir()]:
        return [] if any(_holds_media(path) for path in entries if path.is_dir()) else tars
    return [
        path
        for path in entries
        if path.name.isdecimal() and path.is_dir() and path.with_suffix(".parquet").is_file()
    ]


def _holds_media(folder: Path) -> bool:
    return any(pattern.search(name) for name in names_in(folder) for pattern in MEDIA.values())


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith("."))


def refuse_compressed(shard: Path) -> None:
    if shard.is_dir():
        return
    with shard.open("rb") as file:
        start = file.read(8)
    for magic, unpacker in UNPACKERS.items():
        if start.startswith(magic):
            raise UsageError(
                f"{shard} is compressed, so its samples cannot be read where they lie: "
                f"unpack it to a plain tar with `{unpacker}`."
            )


def stamp(shard: Path) -> str | None:
    """What tells, at little cost, that a shard has been written again. None if it is gone."""
    if not shard.is_dir():
        return stamp_of(shard)
    listing = "".join(f"{path.name}/{path.stat().st_size}/" for path in _entries(shard))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]


def size_of(shard: Path) -> int:
    return sum(path.stat().st_size for path in (_entries(shard) if shard.is_dir() else [shard]))


def list_members(shard: Path) -> tuple[list[Member], str | None]:
    """The whole members, and what is wrong if the tar does not end as it should."""
    if shard.is_dir():
        return [Member(p.name, p, 0, p.stat().st_size) for p in _entries(shard) if p.is_file()], None
    members, by_name, end, size = [], {}, 0, shard.stat().st_size
    with shard.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for info in tar:
                    if info.offset_data + info.size > size:
                        break
                    end, name = tar.offset, info.name.removeprefix("./")
                    if info.isreg() and not info.issparse():
                        by_name[info.name] = Member(name, shard, info.offset_data, info.size)
                        members.append(by_name[info.name])
                    elif info.islnk() and info.linkname in by_name:
                        members.append(by_name[info.linkname]._replace(name=name))
        except tarfile.TarError:
            pass  # what follows the last whole member tells
        file.seek(end)
        rest = iter(lambda: file.read(BLOCK_BYTES), b"")
        is_whole = size - end >= tarfile.BLOCKSIZE and not any(block.strip(b"\0") for block in rest)
    # macOS adds a `._` twin to each file.
    members = [member for member in members if not member.name.rpartition("/")[2].startswith(".")]
    return members, None if is_whole else f"{shard.name} is cut short or damaged at byte {end:,} of {size:,}"


def group_samples(members: Sequence[Member], media: str, is_cut: bool = False) -> list[Sample]:
    """In the order of their names. A sample's members need not be adjacent, and a name may come again."""
    groups: dict[tuple[str, int], dict[str, Member]] = defaultdict(dict)
    repeats: Counter[str] = Counter()
    for member in members:
        folder, slash, base = member.name.rpartition("/")
        key = folder + slash + base.partition(".")[0]  # WebDataset's
        repeats[key] += member.name in groups[key, repeats[key]]
        groups[key, repeats[key]][member.name] = member
    samples = [
        sample
        for (key, _), group in sorted(groups.items())
        for sample in _split_group(key, list(group.values()), MEDIA[media])
    ]
    for sample in samples if is_cut and members else ():
        sample.is_cut = members[-1] in (sample.media, *sample.others)
    return samples


def _split_group(key: str, members: list[Member], media: re.Pattern[str]) -> Iterable[Sample]:
    """Names that agree up to their first dot are one sample, unless the dots are part of the names."""
    with_text = {_stem(member.name) for member in members if TEXT_NAME.search(member.name)}
    samples: dict[str, Sample] = {}

    def owner(member: Member) -> Sample | None:
        return next((samples[name] for name in _prefixes(member.name) if name in samples), None)

    # Shorter names come first, and JPEGs: `7.jpg` is the picture, and `7.png` or `7.depth.png` goes with it.
    for member in sorted(members, key=lambda m: (not media.search(m.name), m.name.count("."), m.name)):
        stem, found = _stem(member.name), owner(member)
        is_field = found and stem not in with_text and FIELD.fullmatch(member.name[len(found.name) :])
        if media.search(member.name) and stem not in samples and not is_field:
            samples[stem] = Sample(stem, member)
        elif found:
            found.others.append(member)
        elif len(samples) == 1 and FIELD.fullmatch(member.name[len(key) :]):
            next(iter(samples.values())).others.append(member)
        else:
            samples[stem] = Sample(stem, None, [member])
    return [samples[name] for name in sorted(samples)]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _prefixes(name: str) -> Iterator[str]:
    while name != (name := _stem(name)):
        yield name

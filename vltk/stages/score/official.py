"""A named dataset's annotation files, read by the catalogue's readers with no pictures at hand."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, cast

from vltk.errors import UsageError, VltkError, unknown
from vltk.metrics.scoring import scorer_of
from vltk.sources.catalogue.holdings import ARCHIVE, Entry, File, Holdings, OwnCopy
from vltk.sources.catalogue.named import NOT_AS_PUBLISHED, Named, Pick
from vltk.sources.cells import as_text
from vltk.sources.downloads import Download, Obtain
from vltk.sources.files import Folder
from vltk.sources.source import Row
from vltk.stages.score.files import Record, explaining

# The datasets whose files each task knows by their names.
DATASETS = {
    "gqa": "genome:GQA genome:GQA_ALL",
    "nlvr2": "reasoning:NLVR2",
    "entailment": "flickr30k:SNLI_VE television:VIOLIN",
    "choices": "television:TVQA genome:TELLING",
    "referring": "refcoco:REFCOCO refcoco:REFCOCOG",
    "grounding": "flickr30k:ENTITIES",
    "captioning": "coco:KARPATHY flickr30k:CAPTIONS open_images:TEXTCAPS msrvtt:OFFICIAL television:TVC "
    "instructional:YOUCOOK2",
    "dialogue": "dialogues:VISDIAL",
    "moments": "television:TVR",
    "corpus-moments": "television:TVR",
    "steps": "instructional:CROSSTASK",
    "segmentation": "instructional:COIN",
    "sentiment": "mosi:MOSI",
}
# Under any other name, a file is known by a key of its records.
SIGNS = {
    "imageId": "genome:GQA",
    "identifier": "reasoning:NLVR2",
    "gold_label": "flickr30k:SNLI_VE",
    "answer_idx": "television:TVQA",
    "descs": "television:TVC",
    "desc_id": "television:TVR",
    "dialogs": "dialogues:VISDIAL",
}


class _NoDownloads:
    def __call__(self, download: Download, *_: object) -> NoReturn:
        raise VltkError(f"The references lack a file of {download.path.name}: give it to --references too.")

    members = stream = __call__

    def decompressed(self, path: Path) -> NoReturn:
        raise VltkError(f"{path} is a compressed archive: unpack it, and give --references the folder.")


def by_name(task: str, paths: Sequence[Path], split: str | None) -> tuple[list[Record], Record] | None:
    files = _holdings(paths)
    for named in map(_named, DATASETS.get(task, "").split()):
        if owned := [name for name, each in named.splits.items() if files.owns(each.file)]:
            if split is None and len(owned) > 1:
                raise UsageError(
                    f"The references have the splits {', '.join(owned)}: choose one with --split."
                )
            if (split := split or owned[0]) not in owned:
                raise unknown("split", split, owned)
            pick = Pick(split, named.splits[split].file, None, None)
            return _examples(task, named, files, pick, paths[0]), {"split": split}
    return None


def by_sign(task: str, paths: Sequence[Path], sign: str) -> list[Record]:
    pick = Pick("val", File(paths[0].name.removesuffix(".gz")), None, None)
    return _examples(task, _named(SIGNS[sign]), _holdings(paths), pick, paths[0])


def _named(name: str) -> Named:
    return resolve_name(f"vltk.sources.catalogue.{name}")


def _holdings(paths: Sequence[Path]) -> Holdings:
    obtain = cast(Obtain, _NoDownloads())
    files = Holdings(None, obtain, is_limited=False)
    files.downloads_extras = False
    for path in map(Path.absolute, paths):
        if path.is_dir() or ARCHIVE.search(path.name):
            files.own_files += Holdings(OwnCopy(path, "video"), obtain, is_limited=False).own_files
        else:
            files.own_files.append(Entry("", Folder(path.parent), path.name))
    return files


def _examples(task: str, named: Named, files: Holdings, pick: Pick, path: Path) -> list[Record]:
    with explaining(path, f"annotations of {named.name}", NOT_AS_PUBLISHED):
        rows = (row for row in named.rows(files, pick) if pick.wants(row.location))
        return _captions(rows) if task == "captioning" else _records(rows, scorer_of(task).table)


def _captions(rows: Iterable[Row]) -> list[Record]:
    return [{"id": row.source_id, "caption": text} for row in rows for text in row.captions]


def _records(rows: Iterable[Row], wanted: str) -> list[Record]:
    found: list[dict[str, Any]] = []
    for row in rows:
        examples = (example for table, example in row.examples if table == wanted)
        found += (
            {"media": [row.location]} | example | {"id": as_text(example["id"])} for example in examples
        )
    return found

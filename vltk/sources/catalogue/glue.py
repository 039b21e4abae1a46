"""One of GLUE's tasks (Wang et al., 2019), from its folder of TSV files."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vltk.errors import VltkError
from vltk.metrics.labels import GLUE_TASKS
from vltk.sources.lists import explaining, open_text
from vltk.sources.source import Listing, Obtain, Request, Row, Source, checksum
from vltk.sources.text import lines_of

WANTED = "give --from the folder of one task under its own name, such as glue_data/SST-2"
SPLIT_FILE = re.compile(r"(train|dev|test)(_(mis)?matched)?\.tsv")
TEXTS = [
    ("sentence1", "sentence2"),
    ("#1 String", "#2 String"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("sentence",),
]
LABELS = ("gold_label", "label", "is_duplicate", "Quality", "score")
COLA_HEADER = ["source", "label", "notation", "sentence"]  # which its labelled files lack


def subset_of(folder: Path) -> str | None:
    name = re.sub(r"[\W_]", "", folder.name.lower())
    return name if name in GLUE_TASKS else None


def examples_in(rows: Iterable[list[str]]) -> Iterator[dict[str, Any]]:
    """From a file's cells. Raises `ValueError`."""
    rows = iter(rows)
    header = next(rows, [])
    if len(header) == len(COLA_HEADER) and header[1] in ("0", "1"):
        header, rows = COLA_HEADER, chain([header], rows)
    if not (texts := next((names for names in TEXTS if {*names} <= {*header}), None)):
        raise ValueError("its header names no sentence")
    places = dict(zip(("sentence1", "sentence2"), map(header.index, texts), strict=False))
    needed = 1 + max(places.values())
    if label := next((name for name in LABELS if name in header), None):
        # Some rows of MNLI have more cells than others.
        places["label"] = -1 if header[-1] == label else header.index(label)
        needed += header[-1] == label
    for number, cells in enumerate(rows):
        if len(cells) < needed:
            raise ValueError(f"row {number + 1} has too few cells")
        yield {"id": str(number)} | {name: cells[at] or None for name, at in places.items()}


def source(request: Request) -> Source:
    identity = request.identity("glue", "from_", "encoding")
    if request.from_ is None:
        raise VltkError(f"GLUE is not downloaded: get it from gluebenchmark.com, and {WANTED}.")
    files = {path.stem: path for path in sorted(request.from_.glob("*")) if SPLIT_FILE.fullmatch(path.name)}
    if not (files and (subset := subset_of(request.from_.resolve()))):
        raise VltkError(f"{request.from_} is not one of GLUE's tasks: {WANTED}.")

    def rows(split: str) -> Iterator[Row]:
        with explaining(path := files[split], request), open_text(path, request) as text:
            cells = (
                [cell.strip() for cell in line.split("\t")] for _, line in lines_of(text) if line.strip()
            )
            try:  # quotes are text
                for example in examples_in(cells):
                    yield Row(
                        f"{path.name}:{example['id']}", examples=[("glue", example | {"subset": subset})]
                    )
            except UnicodeError:
                raise
            except ValueError as error:
                raise VltkError(f"{path} is not as GLUE publishes it ({error}): get a whole copy.") from None

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        return Listing(
            Counter(split for split in files for _ in islice(rows(split), limit)), rows, media="text"
        )

    identity |= {"source": "glue", "subset": subset, "files": {name: checksum(files[name]) for name in files}}
    return Source(f"glue-{subset}", identity, open_)

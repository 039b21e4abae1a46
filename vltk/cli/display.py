"""Scores, laid out for reading."""

from collections.abc import Mapping
from typing import Any

from vltk.progress import say, show_table
from vltk.reports.wording import CAVEATS, caveats, label


def show_scores(report: Mapping[str, Any], *, stdout: bool = False, in_full: bool = False) -> None:
    """`in_full` adds the protocol, for scores that are kept nowhere else."""
    protocol, scores = report["protocol"], report["scores"]
    columns = {"score": {name: f"{score:,.{2 + (name == 'mae')}f}" for name, score in scores.items()}}
    columns["95% interval"] = {
        name: f"{low:,.2f} to {high:,.2f}" for name, (low, high) in protocol.get("intervals", {}).items()
    }
    columns["chance"] = {name: f"{score:,.2f}" for name, score in protocol.get("chance", {}).items()}
    widths = {
        title: max(9, len(title), *map(len, cells.values())) for title, cells in columns.items() if cells
    }
    rows = [
        [label(name), *(columns[title].get(name, "").rjust(width) for title, width in widths.items())]
        for name in scores
    ]
    if rows:
        first = f"split {protocol['split']}" if "split" in protocol else report["task"]
        show_table([first, *(title.rjust(width) for title, width in widths.items())], rows, stdout=stdout)
    for name, value in protocol.items() if in_full else ():
        if not isinstance(value, Mapping) and name not in CAVEATS:
            say(f"{name.replace('_', ' ')}: {f'{value:,}' if isinstance(value, int) else value}")
    if "gallery" in protocol:
        say(
            f"Retrieval: {protocol['captions']:,} captions of {protocol['images']:,} images, "
            f"gallery size {protocol['gallery']:,}, folds {protocol['folds']:,}."
        )
    for caveat in caveats(protocol):
        say(caveat)

"""A comparison as tables, a plot and a page."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vltk.reports.page import Facts, Note, Page, Plot, Plots, Section, Table
from vltk.reports.spreadsheets import write_csv
from vltk.store.artifact import Artifact
from vltk.store.files import write_text
from vltk.store.names import COMPARISON

VARIANTS, DIFFERENCES, PLOT, PAGE = "variants.csv", "differences.csv", "compute.svg", "comparison.html"
COSTS = ("parameters", "steps", "examples_seen", "seconds")
LEGEND = (
    "Intervals allow for the luck of the examples and, where there are several seeds, of training. Each p is "
    "corrected for the number of differences. 'noise' means that these runs cannot tell two variants apart, "
    "not that they are equal."
)

Summary = Mapping[str, Any]


def read_summary(comparison: Artifact) -> dict[str, Any]:
    return json.loads(comparison.file(COMPARISON).read_bytes())


def tables_of(summary: Summary) -> tuple[Table, Table]:
    """The variants, best first, and their differences."""
    variants = [
        [
            row["name"],
            f"{row['score']:,.2f}",
            _span(row["interval"]),
            ", ".join(f"{run['score']:,.2f}" for run in row["runs"]),
            "" if row["parameters"] is None else f"{row['parameters'] / 1e6:,.1f}M",
            "" if row["steps"] is None else f"{row['steps']:,.0f}",
            "" if row["seconds"] is None else f"{row['seconds']:,.1f}",
        ]
        for row in summary["variants"]
    ]
    differences = [
        [
            row["first"],
            row["second"],
            "" if row["difference"] is None else f"{row['difference']:+,.2f}",
            row["verdict"],
            _span(row["interval"]),
            "" if (p := row["adjusted_p"]) is None else f"{p:.3f}" if p >= 0.001 else "<0.001",
        ]
        for row in summary["differences"]
    ]
    measure = _measure(summary)
    return (
        Table(["variant", measure, "95% interval", "each seed", "parameters", "steps", "seconds"], variants),
        Table(["variant", "minus", "is", "verdict", "95% interval", "p"], differences),
    )


def comparison_page(comparison: Artifact) -> Page:
    summary = read_summary(comparison)
    return _page(summary, _plot(summary))


def variant_rows(summary: Summary) -> tuple[list[str], list[list[Any]]]:
    """A header and its rows, with numbers as numbers."""
    others = _other_measures(summary)
    return ["variant", summary["measure"], "low", "high", "seeds", *COSTS, *others], [
        [row["name"], row["score"], *_ends(row), len(row["runs"]), *map(row.get, COSTS)]
        + [row["scores"].get(name) for name in others]
        for row in summary["variants"]
    ]


def write_all(summary: Summary, folder: Path) -> list[str]:
    """It returns the files' names."""
    write_text(folder / COMPARISON, json.dumps(summary, indent=2) + "\n")
    write_csv(folder / VARIANTS, *variant_rows(summary))
    write_csv(
        folder / DIFFERENCES,
        ["first", "second", "difference", "low", "high", "p", "adjusted_p", "verdict"],
        (
            [row["first"], row["second"], row["difference"], *_ends(row)]
            + [row[name] for name in ("p", "adjusted_p", "verdict")]
            for row in summary["differences"]
        ),
    )
    if plot := _plot(summary):
        write_text(folder / PLOT, plot.svg)
    _page(summary, plot).write(folder / PAGE)
    return [COMPARISON, VARIANTS, DIFFERENCES, PAGE, *[PLOT] * bool(plot)]


def _plot(summary: Summary) -> Plot | None:
    """None if no variant's training is known, as with imported models."""
    from vltk.reports.plots import Point, score_against_cost  # matplotlib takes half a second

    rows = [row for row in summary["variants"] if row["seconds"]]
    if not rows:
        return None
    longest = max(row["seconds"] for row in rows)
    unit, size = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    points = [Point(row["name"], row["seconds"] / size, row["score"], row["interval"]) for row in rows]
    return score_against_cost("Score against compute", points, f"{unit} of training", _measure(summary))


def _page(summary: Summary, plot: Plot | None) -> Page:
    rows, (variants, differences) = summary["variants"], tables_of(summary)
    others = _other_measures(summary)
    means = Table(["variant", *others], [[row["name"], *map(row["scores"].get, others)] for row in rows])
    return Page(
        "comparison",
        f"{len(rows)} variants on {summary['protocol']['task']}",
        {f"best {summary['measure']}": rows[0]["score"], "runs": sum(len(row["runs"]) for row in rows)},
        [
            Section("Scores", [variants, *([Plots([plot])] if plot else [])]),
            Section("Differences", [differences, Note(LEGEND)]),
            Section("Other measures", [means] if others else []),
            Section("Protocol", [Facts(summary["protocol"])]),
        ],
        [Note(text, is_warning=True) for text in summary["notes"]],
    )


def _measure(summary: Summary) -> str:
    return summary["measure"] + " (lower is better)" * (not summary["higher_is_better"])


def _other_measures(summary: Summary) -> list[str]:
    names = (name for row in summary["variants"] for name in row["scores"])
    return [name for name in dict.fromkeys(names) if name != summary["measure"]]


def _ends(row: Mapping[str, Any]) -> Sequence[float | None]:
    return row["interval"] or (None, None)


def _span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:,.2f} to {interval[1]:,.2f}" if interval else ""

"""What a page is made of. Every string in it is shown as text, whatever it holds."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vltk import __version__
from vltk.store.files import write_text

COLOURS = ("#3b82f6", "#e8710a", "#10a372", "#d6409f", "#8e6cf0", "#0e9fb8", "#e5484d", "#a38a00")
LONGEST_TEXT = 400
SIGNATURE = b'<meta name="generator" content="vltk">'  # near the start of every page
UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
FIGURE = re.compile(r"([<+-]?\d[\d,.]*(e[+-]\d+)?M?)?|nan")

Corners = Sequence[float]  # x0, y0, x1, y1, in 0..1 of the upright image


@dataclass(frozen=True)
class Note:
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Facts:
    """Names and values, folded away under `title` if there is one."""

    values: Mapping[str, Any]
    title: str = ""


@dataclass(frozen=True)
class Bar:
    """A table's cell, drawn as a length. All but the text are in 0..1."""

    text: str
    length: float | None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Table:
    """The first column names the rows. Of the others, those of numbers are set to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    title: str = ""

    @property
    def kinds(self) -> list[str]:
        def kind(cells: Sequence[Any]) -> str:
            if all(not isinstance(cell, Bar) and FIGURE.fullmatch(shown(cell)) for cell in cells):
                return "number"
            return "bar" if isinstance(cells[0], Bar) else "text"

        kinds = [kind([row[at] for row in self.rows]) for at in range(len(self.header))]
        return ["text", *kinds[1:]]


@dataclass(frozen=True)
class Beside:
    """Narrow tables, side by side."""

    tables: Sequence[Table]


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str  # a whole file


@dataclass(frozen=True)
class Plots:
    """Side by side, as far as the width allows."""

    plots: Sequence[Plot]


@dataclass(frozen=True)
class Box:
    corners: Corners
    label: str = ""
    colour: str = COLOURS[0]
    fill: float = 0  # its opacity
    is_faint: bool = False

    @property
    def is_label_inside(self) -> bool:
        """Otherwise it stands on the box."""
        return self.corners[1] < 0.08

    @property
    def is_label_leftwards(self) -> bool:
        """Whether it ends at the box's right side, and does not begin at its left."""
        return self.corners[0] > 0.6


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    width: int
    height: int
    boxes: Sequence[Box] = ()
    label: str = ""


@dataclass(frozen=True)
class Timeline:
    seconds: float
    marks: Sequence[float] = ()
    spans: Sequence[
        tuple[float, float, str]
    ] = ()  # start, end and colour. Those unlike the first lie below it


@dataclass(frozen=True)
class Word:
    """While it is chosen, only these boxes of its card's picture are lit, each as brightly as its weight."""

    text: str
    boxes: Sequence[Corners]
    weights: Sequence[float]  # in 0..1
    remark: str = ""
    is_chosen: bool = False


@dataclass(frozen=True)
class Card:
    pictures: Sequence[Picture] = ()
    text: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)
    footer: str = ""
    timeline: Timeline | None = None
    words: Sequence[Word] = ()


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    card_width: int = 200  # the least, in pixels

    @property
    def shape(self) -> float:
        """Width over height, of the space that a card with one picture gives it."""
        shapes = [one.width / one.height for card in self.cards for one in card.pictures]
        return min(max(median(shapes or [1]), 0.8), 2)


Block = Note | Facts | Table | Beside | Plots | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    headlines: Mapping[str, Any]  # a few figures, set large
    sections: Sequence[Section]  # those with no blocks are left out
    notes: Sequence[Note] = ()

    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader("vltk.reports"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters |= {"shown": shown, "base64": _base64, "percent": "{:.2%}".format}
        return templates.get_template("page.html").render(page=self, version=__version__)

    def write(self, path: Path) -> None:
        write_text(path, self.html())


def shown(value: Any) -> str:
    """Any value, as a short text."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 1 else f"{value:.3g}"
    if isinstance(value, Mapping):
        value = [f"{name}: {shown(one)}" for name, one in value.items()]
    if isinstance(value, list | tuple):
        value = ", ".join(map(shown, value[:LONGEST_TEXT]))
    return shortened(str(value), LONGEST_TEXT)


def shortened(text: str, length: int) -> str:
    return UNPRINTABLE.sub("\ufffd", text if len(text) <= length else f"{text[: length - 1]}\u2026")


def _base64(data: bytes | str) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()

"""The start and end of a clip, as lists give them."""

import math
import re
from typing import Any

from vltk.sources.cells import DECIMAL_COMMA, BadCell, as_number, as_text

# 1:02:03.5 and 02:03, with SRT's comma or with the days that pandas writes.
CLOCK = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)", re.ASCII)
# 1m15s, and ISO 8601, in which P1M is a month.
UNITS = re.compile(
    r"(?:P(?!\d+M))?(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?) ?S)?", re.ASCII | re.I
)
SECONDS = re.compile(rf"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|(?!-){DECIMAL_COMMA.pattern}", re.ASCII | re.I)

Span = tuple[float, float]


def as_seconds(value: Any) -> float:
    text = as_text(value)[:50]
    if SECONDS.fullmatch(text) and math.isfinite(seconds := as_number(text)):
        return seconds
    if (found := CLOCK.fullmatch(text) or UNITS.fullmatch(text)) and any(found.groups()):
        days, hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in found.groups())
        return round(((days * 24 + hours) * 60 + minutes) * 60 + seconds, 9)
    raise BadCell(f"{text!r} is not a time: write seconds (75.5) or a clock time (1:15.5)")


def as_span(start: Any, end: Any) -> Span | None:
    """Two empty cells stand for the whole video."""
    if not (as_text(start) or as_text(end)):
        return None
    span = as_seconds(start), as_seconds(end)
    if span[1] <= span[0]:
        raise BadCell(f"the clip ends at {span[1]:g} s, which is not after its start at {span[0]:g} s")
    return span


def is_time(text: str) -> bool:
    return any(form.fullmatch(text) for form in (SECONDS, CLOCK))


def clip_name(video: str, span: Span) -> str:
    """As a media fragment, which browsers play."""
    return f"{video}#t={span[0]:.10g},{span[1]:.10g}"

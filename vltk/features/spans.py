"""What the extractors of videos share: opening one, and the seconds that each row stands for."""

import math
from typing import Any

import numpy as np

from vltk.errors import UsageError
from vltk.features.interface import Arrays, Sample
from vltk.media.containers import FileRange
from vltk.media.isolation import IsolatedVideo

RATES = 0.001, 120  # of --fps
SLIVER = 0.1  # of a row's span: a shorter remainder joins the row before it


def open_video(sample: Sample) -> IsolatedVideo:
    return IsolatedVideo(FileRange(sample.tar, sample.offset, sample.size))


def checked_rate(fps: float) -> float:
    if not RATES[0] <= fps <= RATES[1]:
        raise UsageError(f"--fps must be from {RATES[0]} to {RATES[1]}, not {fps:g}.")
    return float(fps)


def row_count(duration: float, row_seconds: float) -> int:
    return max(math.ceil(duration / row_seconds - SLIVER), 1)


def row_spans(duration: float, row_seconds: float) -> np.ndarray:
    """[rows, 2]: starts and ends that cover the video, however short it is."""
    starts = np.arange(row_count(duration, row_seconds)) * row_seconds
    return np.stack([starts, np.append(starts[1:], duration)], 1)


def timed_rows(features: np.ndarray, spans: np.ndarray) -> Arrays:
    """For rows that stand for no one part of the picture."""
    whole = np.tile(np.array([0, 0, 1, 1], np.float32), (len(features), 1))
    return {"features": features, "boxes": whole, "times": spans.astype(np.float32)}


def timed_details(details: dict[str, Any], row_seconds: float) -> dict[str, Any]:
    """A plan's `details`, for rows that also have `times`."""
    widths = details["widths"] | {"times": 2}
    return details | {"widths": widths, "dtypes": {"times": "float32"}, "row_seconds": row_seconds}


def details_of_timed_rows(width: int, row_seconds: float) -> dict[str, Any]:
    details = {"widths": {"features": width, "boxes": 4}, "classes": [], "attributes": []}
    return timed_details(details, row_seconds)

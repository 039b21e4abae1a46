"""How a column's values are spread."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from vltk.reports.page import Block, Facts, Plot, Plots, shown
from vltk.reports.plots import histogram

BINS, OUTLIERS = 32, 0.5  # the percentage at each end that does not stretch a histogram


def spreads(columns: Mapping[str, tuple[pa.ChunkedArray, str]]) -> Iterator[Block]:
    """Each is a title, with values and their unit. One that never varies needs no histogram."""
    constant, plots = {}, []
    for title, (values, unit) in columns.items():
        if len(numbers := values.drop_null().to_numpy()) and numbers.min() == numbers.max():
            constant[title] = f"always {shown(numbers[0].item())} {unit}"
        elif len(numbers):
            plots.append(_histogram(title, numbers, unit))
    if plots:
        yield Plots(plots)
    if constant:
        yield Facts(constant)


def _histogram(title: str, numbers: np.ndarray, unit: str) -> Plot:
    """The first and last bars take the outliers."""
    low, median, high = np.percentile(numbers, [OUTLIERS, 50, 100 - OUTLIERS], method="nearest")
    if numbers.dtype.kind == "i":
        step = (high - low) // BINS + 1
        edges = np.arange(low - step, high + 2 * step + 1, step) - 0.5
    else:
        edges = np.histogram_bin_edges([low, high], BINS)
    counts = np.histogram(numbers.clip(low, high), edges)[0]
    median, least, most = (shown(one.item()) for one in (median, numbers.min(), numbers.max()))
    return histogram(title, counts, edges, f"{unit}: median {median}, from {least} to {most}")

"""Patterns such as `part-{000..127}.tar`, which name files as they do in a shell."""

import math
import re

from braceexpand import braceexpand

from vltk.errors import UsageError

MOST_NAMES = 1_000_000


def expanded(pattern: str) -> list[str]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?0*([1-9]\d*))?\}", pattern)
    counts = (abs(int(last) - int(first)) // int(step or 1) + 1 for first, last, step in ranges)
    if math.prod(counts) > MOST_NAMES:
        raise UsageError(f"{pattern} names more than {MOST_NAMES:,} files: check its range, or use `*`.")
    try:
        return list(braceexpand(pattern))
    except ValueError:  # a lone brace
        return [pattern]

"""How a manifest tells of a model that was made smaller."""

from collections.abc import Iterator, Mapping
from typing import Any

from vltk.reports.wording import caveats

DISTILLED = "distilled"  # among a student's options
BESIDE = "beside_original"  # in the details of a student or an int8 model
SIDES = ("original", "smaller")  # in that


def measured_on(beside: Mapping[str, Any]) -> Iterator[str]:
    """A note for each task's figures."""
    for task, own in beside["tasks"].items():
        examples = f"{task}: {own['examples']:,} examples of {own['split']} in {own['dataset']}."
        yield " ".join([examples, *caveats(own)])

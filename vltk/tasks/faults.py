"""Examples that contradict themselves, found before any step is taken."""

from collections.abc import Callable
from operator import le
from typing import Any

import pyarrow as pa

from vltk.errors import VltkError


def require(rows: pa.Table, columns: list[str], holds: Callable[..., Any], rule: str) -> None:
    """`holds` is given the columns of each row that has them all."""
    for identifier, *values in zip(*(rows[name].to_pylist() for name in ["id", *columns]), strict=True):
        if None not in values and not holds(*values):
            raise VltkError(f"In the example {identifier!r}, {rule}: correct it, and fetch it again.")


def require_positions(rows: pa.Table, position: str, among: str) -> None:
    def fits(found: int | list[int], candidates: list[Any]) -> bool:
        return all(at in range(len(candidates)) for at in (found if isinstance(found, list) else [found]))

    require(rows, [position, among], fits, f"{position} must be a position in {among}, from 0")


def require_steps(rows: pa.Table) -> None:
    def fits(steps: list[int], starts: list[float], ends: list[float]) -> bool:
        return len(steps) == len(starts) == len(ends) and None not in [*steps, *starts, *ends]

    require(rows, ["steps", "starts", "ends"], fits, "each of the steps must have a start and an end")
    require(
        rows,
        ["starts", "ends"],
        lambda *times: all(map(le, *times)),
        "a step's start must not follow its end",
    )
    require_positions(rows, "steps", "labels")

"""A row of figures for each step of a run, which may have millions."""

import math

import pyarrow as pa
import pyarrow.compute as pc

Row = dict[str, float]
RECENT_ROWS = 1024  # as dictionaries, which take several times the memory of columns


class History:
    def __init__(self, saved: pa.Table | None = None) -> None:
        self._older = saved.slice(0, len(saved) - 1) if saved else pa.table({})
        self._recent = _rows(saved.slice(len(saved) - 1)) if saved else []

    def __len__(self) -> int:
        return len(self._older) + len(self._recent)

    @property
    def last(self) -> Row:
        """It may still be added to."""
        return self._recent[-1]

    def append(self, row: Row) -> None:
        if len(self._recent) >= RECENT_ROWS:
            self._older, self._recent = self.table(), []
        self._recent.append(row)

    def after(self, step: int) -> list[Row]:
        older = len(self._older)
        return self._recent[step - older :] if step >= older else _rows(self.table().slice(step))

    def lowest(self, name: str) -> float:
        table = self.table()
        found = pc.min(table[name]).as_py() if name in table.column_names else None
        return math.inf if found is None else found

    def table(self) -> pa.Table:
        names = dict.fromkeys(name for row in self._recent for name in row)
        recent = pa.table({name: [row.get(name) for row in self._recent] for name in names})
        return pa.concat_tables([self._older, recent], promote_options="default")


def _rows(table: pa.Table) -> list[Row]:
    return [{name: value for name, value in row.items() if value is not None} for row in table.to_pylist()]

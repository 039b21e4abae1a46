"""A row of figures for each step of a run, which may have millions."""

import pyarrow as pa
import pyarrow.compute as pc

from vltk.store.parquet import concat

Row = dict[str, float]
HELD_OUT = "val_"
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

    def validations(self) -> list[tuple[int, Row]]:
        """Each step that has held-out figures, with those."""
        table = self.table()
        if not (names := [name for name in table.column_names if name.startswith(HELD_OUT)]):
            return []
        rows = _rows(table.filter(pc.field(names[0]).is_valid()))
        return [
            (int(row["step"]), {name.removeprefix(HELD_OUT): row[name] for name in names if name in row})
            for row in rows
        ]

    def table(self) -> pa.Table:
        names = dict.fromkeys(name for row in self._recent for name in row)
        recent = pa.table({name: [row.get(name) for row in self._recent] for name in names})
        return concat([self._older, recent])


def _rows(table: pa.Table) -> list[Row]:
    return [{name: value for name, value in row.items() if value is not None} for row in table.to_pylist()]

"""What every task's scorer is given, and what it returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vltk.errors import VltkError
from vltk.metrics.measures import Measure

Findings = tuple[dict[str, Measure], dict[str, Any]]  # the measures, and what they add to the protocol


@dataclass(frozen=True)
class Paired:
    """The references, with a prediction for each row."""

    references: pa.Table
    predicted: list[Any]

    def __getitem__(self, name: str) -> list[Any]:
        """A column of the references. One that the table lacks is null."""
        if name not in self.references.column_names:
            return [None] * len(self.predicted)
        return self.references[name].to_pylist()

    def having(self, *names: str) -> Iterable[tuple[Any, ...]]:
        """Each prediction, followed by these columns of its reference."""
        return zip(self.predicted, *(self[name] for name in names), strict=True)

    def only(self, name: str) -> Any:
        """The value of a column that must be the same in every row."""
        if len(values := set(self[name])) > 1:
            found = ", ".join(sorted(map(str, values)))
            raise VltkError(f"The references have more than one {name} ({found}): score one at a time.")
        return values.pop()

    def require(self, are_fine: Iterable[Any], needs: str, what: str = "prediction") -> None:
        for at, is_fine in enumerate(are_fine):
            if not is_fine:
                raise VltkError(f"The {what} for {self['id'][at]!r} must {needs}.")


def score_name(text: str) -> str:
    return "_".join("".join(letter if letter.isalnum() else " " for letter in text.lower()).split())

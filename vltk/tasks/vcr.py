"""Visual Commonsense Reasoning (Zellers et al., 2019): choose an answer, and then the reason for it."""

import numpy as np
import pyarrow as pa

from vltk.objectives.losses import Loss
from vltk.tasks.choices import Asked, Choices
from vltk.tasks.faults import require_positions
from vltk.tasks.task import Row, Settings, TaskBatch


def _why(at: int, row: Row, answer: int) -> Asked:
    return at, f"{row['question']} {row['choices'][answer]}", row["rationales"]


class Vcr(Choices):
    inputs = ("question", "choices", "rationales")
    targets = ("answer", "rationale")
    defaults = Settings(max_tokens=128)
    validated = 512

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require_positions(rows, "rationale", "rationales")
        return super().choose(rows, settings, training)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        reasons = [_why(at, row, row["answer"]) for at, row in enumerate(batch.rows)]
        return super().forward(batch) | {"rationale": self.loss(batch, reasons, batch["rationale"])}

    def predict(self, batch: TaskBatch) -> list[Row]:
        """The rationales are scored under every answer, since the test's true one is secret."""
        asked = self.questions(batch)
        asked += [
            _why(at, row, answer)
            for at, row in enumerate(batch.rows)
            for answer in range(len(row["choices"]))
        ]
        found: list[list[np.ndarray]] = [[] for _ in range(len(batch))]
        for (at, *_), probabilities in zip(asked, self.probabilities(batch, asked), strict=True):
            found[at].append(probabilities)
        return [
            {
                "prediction": np.concatenate([answers, *reasons]).tolist(),
                "choice": row["choices"][answers.argmax()],
                "reason": row["rationales"][reasons[answers.argmax()].argmax()],
            }
            for row, (answers, *reasons) in zip(batch.rows, found, strict=True)
        ]


TASK = Vcr

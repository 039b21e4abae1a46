"""Multiple-choice questions. "[2]" in a text names the example's `boxes[2]`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from vltk.objectives.losses import Loss
from vltk.tasks.candidates import Matching, by_question, choice_loss, only
from vltk.tasks.faults import require_positions
from vltk.tasks.regions import NO_REGION, boxes_of_regions, nearest_regions
from vltk.tasks.spans import Spans
from vltk.tasks.task import Row, Settings, TaskBatch

MENTION = re.compile(r"\[(\d+)]")
Asked = tuple[int, str, Sequence[str]]  # an example's place in the batch, a question and its candidates


def spelled_out(text: str, row: Row) -> tuple[str, list[tuple[int, int, int]]]:
    """The text with a name for each mention, and the start, end and box of each name.

    The name is the box's label, with a number if several boxes have that label.
    """
    boxes, words, mentions, done = row.get("boxes") or (), "", [], 0
    labels = row.get("labels") or ["object"] * len(boxes)
    for found in MENTION.finditer(text):
        if (box := int(found[1])) < min(len(boxes), len(labels)):
            name = labels[box]
            name += f" {labels[:box].count(name) + 1}" * (labels.count(name) > 1)
            words += text[done : found.start()] + name
            mentions.append((len(words) - len(name), len(words), box))
            done = found.end()
    return words + text[done:], mentions


class Choices(Matching):
    table = "choices"
    inputs: ClassVar[tuple[str, ...]] = ("question", "choices")
    targets: ClassVar[tuple[str, ...]] = ("answer",)
    defaults = Settings(max_tokens=80)
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"visual7w": {"split": "test"}}

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require_positions(rows, "answer", "choices")
        return rows

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        return {"answer": self.loss(batch, self.questions(batch), batch["answer"])}

    def predict(self, batch: TaskBatch) -> list[Row]:
        found = []
        for one, choices in zip(
            self.probabilities(batch, self.questions(batch)), batch["choices"], strict=True
        ):
            # A tie goes by the text, since some tables always list the answer first.
            best = min(np.flatnonzero(one == one.max()).tolist(), key=choices.__getitem__)
            found.append({"prediction": best, "choice": choices[best], "probabilities": one.tolist()})
        return found

    def questions(self, batch: TaskBatch) -> list[Asked]:
        return [(at, row["question"], row["choices"]) for at, row in enumerate(batch.rows)]

    def loss(self, batch: TaskBatch, asked: Sequence[Asked], answers: Sequence[int]) -> Loss:
        weights = [only(answer, len(choices)) for answer, (*_, choices) in zip(answers, asked, strict=True)]
        return choice_loss(self._scores(batch, asked), weights)

    def probabilities(self, batch: TaskBatch, asked: Sequence[Asked]) -> list[np.ndarray]:
        scores = by_question(self._scores(batch, asked), [len(choices) for *_, choices in asked])
        return [np.exp(one - np.logaddexp.reduce(one)) for one in scores]

    def _scores(self, batch: TaskBatch, asked: Sequence[Asked]) -> Tensor:
        rows = batch.rows
        owners = np.array([at for at, _, choices in asked for _ in choices])
        sides = [
            (spelled_out(question, rows[at]), spelled_out(choice, rows[at]))
            for at, question, choices in asked
            for choice in choices
        ]
        texts = [self.joined(question, choice) for (question, _), (choice, _) in sides]
        tokens = self.tokens(texts)
        if self.system.fuses and any(mentions for pair in sides for _, mentions in pair):
            regions = [
                nearest_regions(row["boxes"], own) if row["boxes"] else np.empty(0)
                for row, own in zip(rows, boxes_of_regions(self.system, batch), strict=True)
            ]
            spans = Spans.of(texts, tokens, self.system.tokenizer)
            marks = np.full(len(tokens.values), NO_REGION)
            for at, ((_, first), (choice, second)) in enumerate(sides):
                after = len(texts[at][1]) - len(choice)
                for start, end, box in first:
                    marks[spans.rows(at, start, end)] = regions[owners[at]][box]
                for start, end, box in second:
                    marks[spans.rows(at, after + start, after + end, 1)] = regions[owners[at]][box]
            tokens = tokens.with_marks(mentions=marks)
        return self.match(batch, tokens, owners)


TASK = Choices

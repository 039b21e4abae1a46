"""Questions about the text in an image (Singh et al., 2019), whose OCR words and boxes are given.

An answer is written a word at a time, each from a vocabulary or copied from the OCR (Hu et al., 2020).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from vltk.batches.examples import Examples
from vltk.batches.streams import CAUSAL, Layout, Stream, filled, on_device_of, take
from vltk.errors import UsageError, VltkError
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import mask_tokens
from vltk.objectives.relations import RELATIONS, relations
from vltk.systems.specialised.tap import OcrEmbedder, Tap
from vltk.systems.system import System
from vltk.tasks.candidates import ABSENT
from vltk.tasks.faults import require
from vltk.tasks.ranker import finite
from vltk.tasks.regions import blend, boxes_of_regions
from vltk.tasks.task import Row, Settings, Task, TaskBatch

START, END, UNKNOWN = range(3)  # the first labels, which have spaces so that they are no words
MARKERS = ["the start", "the end", "an unknown word"]


@dataclass(frozen=True)
class SceneTextSettings(Settings):
    max_tokens: int = 128  # of the question and the OCR words together
    most_words: int = 100  # of an image's OCR words, the first
    most_answers: int = 5000  # words in the vocabulary
    longest_answer: int = 12  # in words
    answer_weight: float = 1.0
    # Of TAP's masked words, polluted text and relations of boxes. At 1 they drown the answers.
    text_aware_weight: float = 0.1

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "most_words")

    def __post_init__(self) -> None:
        if min(self.most_words, self.longest_answer) < 1:
            raise UsageError("most_words and longest_answer must be at least 1.")
        if not (self.answer_weight or self.text_aware_weight):
            raise UsageError("answer_weight and text_aware_weight are both 0: raise one.")


@dataclass(frozen=True)
class Scene:
    """What is known of some examples before their text is read."""

    images: Stream  # encoded
    ocr: Stream  # embedded
    boxes: np.ndarray  # [OCR words, 4]


def _ocr(row: Row, most: int) -> list[str]:
    return [word.strip().lower() for word in (row.get("words") or [])[:most]]


class SceneText(Task):
    """A step's choices are the labels, and then its example's OCR words."""

    table, inputs, targets = "scene_text", ("question",), ("answers",)
    defaults = SceneTextSettings()
    label_rows = ("vocabulary.",)
    settings: SceneTextSettings
    system: Tap

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        shape = self.shape(width := system.text_width)
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.ocr, self.vocabulary = OcrEmbedder(shape), Linear(width, len(labels))
        self.word_norm, self.copy_norm, self.step_norm = (shape.layer_norm() for _ in range(3))
        self.steps, self.origins = nn.Embedding(settings.longest_answer + 1, width), nn.Embedding(2, width)
        self.query, self.key = Linear(width, width), Linear(width, width)
        self.relation = nn.Sequential(Transform(self.shape(2 * width)), Linear(2 * width, RELATIONS))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None if isinstance(system, Tap) else "only tap reads OCR words"

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require(rows, ["words", "boxes"], lambda a, b: len(a) == len(b), "each OCR word needs a box")
        require(rows.filter(rows["boxes"].is_null()), ["words"], lambda own: not own, "words need boxes")
        if len(rows) and rows["words"].null_count == len(rows):
            raise VltkError("No example has OCR words: give them, and their boxes, as `words` and `boxes`.")
        return rows

    @classmethod
    def labels_of(cls, examples: Examples, settings: SceneTextSettings) -> list[str]:
        """The words that answers need most often and cannot copy."""
        counts: Counter[str] = Counter()
        for part in examples.table.select(["answers", "words"]).to_batches(1 << 14):
            for row in part.to_pylist():
                counts.update({*" ".join(row["answers"]).lower().split()} - {*_ocr(row, settings.most_words)})
        return MARKERS + sorted(counts, key=lambda word: (-counts[word], word))[: settings.most_answers]

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        scene, losses = self._scene(batch), {}
        for weight, find in (
            (self.settings.answer_weight, self._answer_losses),
            (self.settings.text_aware_weight, self._text_aware_losses),
        ):
            for name, loss in (find(batch, scene) if weight else {}).items():
                losses[name] = loss.weighted(weight)
        return losses

    def predict(self, batch: TaskBatch) -> list[Row]:
        """Greedily. An answer is empty only if there is no word to choose."""
        scene, texts = self._scene(batch), self.system.encode_text(self._text(batch.rows, batch.rows))
        written, going = [[START] for _ in batch.rows], np.arange(len(batch))
        for step in range(self.settings.longest_answer):
            sides = (one.select(going) for one in (texts, scene.images, scene.ocr))
            logits = finite(self._logits([written[at] for at in going], *sides)[step :: step + 1])
            logits[:, [START, UNKNOWN]] = ABSENT
            if not step:
                logits[:, END] = ABSENT / 2
            choices = logits.argmax(1).cpu().numpy()
            for at, choice in zip(going, choices, strict=True):
                written[at].append(int(choice))
            if not len(going := going[choices != END]):
                break
        spelled = (
            map([*self.labels, *self._words(row)].__getitem__, filter(END.__ne__, own[1:]))
            for row, own in zip(batch.rows, written, strict=True)
        )
        return [{"prediction": " ".join(words)} for words in spelled]

    def _words(self, row: Row) -> list[str]:
        return _ocr(row, self.settings.most_words)

    def _text(self, asking: Sequence[Row], reading: Sequence[Row]) -> Stream:
        return self.tokens(
            [(a["question"], " ".join(self._words(b))) for a, b in zip(asking, reading, strict=True)]
        )

    def _scene(self, batch: TaskBatch) -> Scene:
        """An OCR word looks like the regions that its box overlaps."""
        images, regions = self.encode_images(batch), boxes_of_regions(self.system, batch)
        each = list(map(self._words, batch.rows))
        boxes = [
            np.array((row.get("boxes") or [])[: len(own)], np.float32).reshape(-1, 4)
            for row, own in zip(batch.rows, each, strict=True)
        ]
        counts, words = list(map(len, regions)), list(chain.from_iterable(each))
        stored = torch.split(take(images.values, images.layout.tails(np.array(counts))), counts)
        tokens = self.system.tokenizer.encode(words, self.max_tokens).to(self.device)
        meanings = tokens.with_values(self.system.text_embedder.words(tokens.values)).mean()
        vectors = self.ocr(
            words, meanings, torch.cat(list(map(blend, boxes, regions, stored))), np.concatenate(boxes)
        )
        return Scene(images, Stream(vectors.float(), Layout(list(map(len, each)))), np.concatenate(boxes))

    def _logits(self, written: Sequence[Sequence[int]], texts: Stream, images: Stream, ocr: Stream) -> Tensor:
        """[steps, choices]: what follows each choice that was made."""
        layout, choices = Layout(list(map(len, written))), np.concatenate(written)
        is_copy = choices >= len(self.labels)
        table = torch.cat([self.word_norm(self.vocabulary.weight), self.copy_norm(ocr.values)]).float()
        made = take(table, choices + is_copy * ocr.layout.firsts[layout.owners])
        where = take(self.steps.weight, layout.positions) + take(
            self.origins.weight, is_copy.astype(np.int64)
        )
        steps = Stream(made + self.step_norm(where), layout).with_spans(np.full(len(choices), CAUSAL))
        *_, read, states = self.system.read(texts, images, ocr, steps)

        seen, rows = ocr.layout.select(layout.owners)
        keys, queries = take(self.key(read.values), rows), take(self.query(states.values), seen.owners)
        products = torch.linalg.vecdot(keys.float(), queries.float()) * keys.shape[1] ** -0.5
        pointing = filled(Stream(products, seen), ABSENT)
        return torch.cat([self.vocabulary(states.values).float(), pointing], 1)

    def _answer_losses(self, batch: TaskBatch, scene: Scene) -> dict[str, Loss]:
        """One annotator's answer. A word may have several right choices, and the first is fed back."""
        rights: list[list[list[int]]] = []  # by example and step
        for place, row in zip(batch.places, batch.rows, strict=True):
            answer = row["answers"][batch.draws.below(len(row["answers"]), "answer", place)[0]]
            words, offered = answer.lower().split()[: self.settings.longest_answer], self._words(row)
            copies = (
                [len(self.labels) + at for at, one in enumerate(offered) if one == word] for word in words
            )
            known = ([self.numbers[word]] if word in self.numbers else [] for word in words)
            rights.append([*(a + b or [UNKNOWN] for a, b in zip(copies, known, strict=True)), [END]])
        written = [[START, *(step[0] for step in own[:-1])] for own in rights]
        texts = self.system.encode_text(self._text(batch.rows, batch.rows))
        logits = self._logits(written, texts, scene.images, scene.ocr)
        is_wrong = np.ones(logits.shape, bool)
        for marks, right in zip(is_wrong, chain.from_iterable(rights), strict=True):
            marks[right] = False
        right_logits = logits.masked_fill(on_device_of(logits, is_wrong), ABSENT)
        return {
            "answer": Loss(
                (logits.logsumexp(1) - right_logits.logsumexp(1)).sum(), len(logits), logits=logits
            )
        }

    def _text_aware_losses(self, batch: TaskBatch, scene: Scene) -> dict[str, Loss]:
        """Half of the texts have another example's question or OCR words. The others have words masked."""
        system, draws, places = self.system, batch.draws, batch.places
        donors = [batch.all_rows[at] for at in draws.below(len(batch.all_rows), "donor", places)]
        fates = draws.below(4, "pollution", places)
        asking, reading = (
            [
                donor if fate == part else row
                for row, donor, fate in zip(batch.rows, donors, fates, strict=True)
            ]
            for part in (0, 1)
        )
        is_intact = np.array(
            [
                (a["question"], self._words(b)) == (row["question"], self._words(row))
                for row, a, b in zip(batch.rows, asking, reading, strict=True)
            ]
        )
        text = self._text(asking, reading)
        layout, framing = text.layout, [system.tokenizer.start_id, system.tokenizer.end_id]
        where = places[layout.owners], layout.positions
        chosen = (draws.uniform("word", *where) < system.preset.word_share) & is_intact[layout.owners]
        chosen &= ~np.isin(text.values.cpu().numpy(), framing)
        masked = mask_tokens(text, draws, where, system.tokenizer, chosen).stream
        words, regions, ocr = system.read(system.encode_text(masked), scene.images, scene.ocr)

        rows = np.flatnonzero(chosen)
        logits = system.word_head(take(words.values, rows), system.text_embedder.words)
        losses = {"mlm": classification(logits, take(text.values, rows))}
        if system.preset.matching_weight:
            pooled = system.match_head.pool(
                *(take(one.values, one.layout.firsts) for one in (words, regions))
            )
            losses["matching"] = classification(system.match_head(pooled), is_intact)
        return losses | {"relation": self._relation_loss(batch, scene.boxes, regions, ocr)}

    def _relation_loss(self, batch: TaskBatch, ocr_boxes: np.ndarray, regions: Stream, ocr: Stream) -> Loss:
        """Where each OCR word is from one object, drawn at random."""
        boxes, owners = self.system.region_boxes(batch.visual), ocr.layout.owners
        lots = batch.places[owners], ocr.layout.positions
        drawn = boxes.layout.firsts[owners] + batch.draws.below(boxes.layout.lengths[owners], "object", *lots)
        objects = take(regions.values, regions.layout.tails(boxes.layout.lengths)[drawn])
        targets = relations(ocr_boxes, boxes.values.float().cpu().numpy()[drawn])
        return classification(self.relation(torch.cat([ocr.values, objects], 1)), targets)


TASK = SceneText

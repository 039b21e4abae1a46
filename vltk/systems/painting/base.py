"""What the image generators share: next-token prediction over documents of words and codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.draws import Draws
from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, Layout, Stream, on_device_of, origins_of, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.errors import UsageError
from vltk.nn.decoding.generators import Guided, StackGenerator
from vltk.nn.decoding.search import Generator, Strategy, search
from vltk.nn.encoders import UNREAD, Stack
from vltk.nn.layers import Dropout, Linear, Shape, Vocabulary
from vltk.nn.packing import fixed_weights, linear
from vltk.objectives.losses import Loss, classification
from vltk.systems.designs import OWN, Design
from vltk.systems.painting.documents import Document, Parts
from vltk.systems.presets import SMALL, TINY, Preset, off
from vltk.systems.system import DataShape, Fused, System

CACHE_VALUES = 1 << 29  # of the keys and values of the pictures that are painted at once
MOST_AT_ONCE = 256
MOST_GUIDANCE = 100
LIKENESS_SCALE = 2  # at which its share of a new embedding is the larger


@dataclass(frozen=True)
class PainterPreset(Preset):
    layers: int = 12
    code_likeness: bool = False  # whether a code's embedding also comes from its vector in the codebook
    next_word_weight: float = 1 / 8  # marks count as words
    next_code_weight: float = 7 / 8
    guidance: float = off(1.0)  # with which it paints, unless it is told another

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(not self.towers, "an image generator takes no tower")
        self.require(not self.adversarial_steps, "an image generator takes no adversarial_steps")
        self.require(0 < self.guidance <= MOST_GUIDANCE, f"guidance must be in (0, {MOST_GUIDANCE}]")

    @property
    def unprompted_setting(self) -> str:
        """The one that gives the share of the pictures that it learns with no text before them."""
        raise NotImplementedError

    def guidance_for(self, asked: float | None) -> float:
        can_guide = getattr(self, self.unprompted_setting) > 0
        if asked is None:
            return self.guidance if can_guide else 1.0
        if not 0 < asked <= MOST_GUIDANCE:
            raise UsageError(f"guidance must be above 0 and at most {MOST_GUIDANCE}, not {asked}: 1 is none.")
        if asked != 1 and not can_guide:
            raise UsageError(
                "This model has not learned to paint with no text, which guidance needs: "
                f"train it with --set {self.unprompted_setting}=0.1."
            )
        return float(asked)

    @property
    def reads_questions(self) -> bool:
        return False


Sized = TypeVar("Sized", bound=PainterPreset)


def sizes(base: Sized, **laptop: Any) -> dict[str, Sized]:
    laptop |= {"code_likeness": True, "heads": 4}
    tiny, small = replace(base, **TINY | laptop), replace(base, **SMALL | laptop)
    return {
        "tiny": replace(tiny, layers=3, max_tokens=32, batch_size=32, guidance=3.0),
        "small": replace(small, layers=6, max_tokens=40),
        "base": base,
    }


class Likeness(nn.Module):
    """An embedding for each code from its vector, so that what is learned of one holds for those like it."""

    vectors: Tensor

    def __init__(self, codes: int, vector_width: int, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.randn(codes, vector_width))
        self.widen, self.project = Linear(vector_width, width), Linear(width, width)

    def fit(self, vectors: Tensor) -> None:
        centred = vectors - vectors.mean(0)
        self.vectors.copy_(LIKENESS_SCALE * centred / centred.std())

    def forward(self) -> Tensor:
        return self.project(self.widen(self.vectors, "gelu"))


class Painter(System):
    """Token ids count the words, then the codes, then the marks. An encoded text is still its ids."""

    preset: PainterPreset
    norm: ClassVar[Any] = "pre"

    def __init__(
        self, preset: PainterPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        if not data.grid:
            raise UsageError(
                "This system paints, and so reads codes that stand for pixels: give it the dataset, "
                "or what `vltk extract --features codes` makes of it."
            )
        self.cells, width = data.grid**2, preset.width
        self.image_width = self.pooled_width = self.text_width = self.region_width = width
        self.words = Vocabulary(tokenizer.size, width)
        self.codes = Vocabulary(data.codes, width)
        self.likeness = Likeness(data.codes, data.widths["features"], width) if preset.code_likeness else None
        self.marks = Vocabulary(self.mark_count, width)
        self.positions = nn.Embedding(self.position_count, width)  # of words and marks
        self.rows, self.columns = nn.Embedding(data.grid, width), nn.Embedding(data.grid, width)
        self.dropout = Dropout(preset.dropout)
        self.stack = self.new_stack(Shape(width, preset.heads, preset.dropout, self.norm, eps=1e-5))

    @property
    def mark_count(self) -> int:
        raise NotImplementedError

    @property
    def position_count(self) -> int:
        raise NotImplementedError

    def new_stack(self, shape: Shape) -> Stack:
        return Stack(shape, self.preset.layers)

    def document(self, parts: Parts, number: int) -> Document:
        """A text, and then its picture."""
        raise NotImplementedError

    def reading_order(self, parts: Parts, number: int) -> Document:
        """For the tasks that read both."""
        return self.document(parts, number)

    def training_document(self, parts: Parts, number: int, batch: Batch) -> Document:
        raise NotImplementedError

    def are_targets(self, parts: Parts, rows: Document) -> np.ndarray:
        raise NotImplementedError

    def token_loss(self, states: Tensor, targets: Tensor, are_codes: bool) -> Loss:
        """One softmax over words, codes and marks."""
        table = torch.cat([self.words.weight, self.code_table(), self.marks.weight])
        return classification(F.linear(states, table), targets)

    @property
    def infills(self) -> bool:
        return False

    def require_paintable(self, cells: range) -> None:
        if cells.stop < self.cells and not self.infills:
            raise UsageError("This system cannot see what lies below: redraw down to 1, or use cm3.")

    def prompt(self, parts: Parts, number: int, cells: range) -> Document:
        """What comes before these cells are painted."""
        self.require_paintable(cells)
        document = self.document(parts, number)
        return document[: np.flatnonzero(parts.are_codes(document))[cells.start]]

    def forward(self, batch: Batch) -> dict[str, Loss]:
        text, codes = batch.text.select(batch.places), batch.visual["codes"]
        parts = Parts(text.layout, codes.layout)
        documents = [self.training_document(parts, number, batch) for number in range(len(batch.places))]
        joined = self.embed(text, self.encode_images(batch.visual), documents)
        rows = np.concatenate(documents)
        is_target = self.are_targets(parts, rows) & (joined.layout.positions > 0)
        is_code = parts.are_codes(rows)
        chosen = {
            name: np.flatnonzero(is_target & is_own)
            for name, is_own in (("next_word", ~is_code), ("next_code", is_code))
            if self.wants(batch, name)
        }
        symbols = torch.cat([codes.values[:, 0].long(), self.data.codes + self._every_mark()])
        ids = torch.cat([text.values, self.tokenizer.size + symbols])
        states = self.stack(joined, np.concatenate(list(chosen.values())) - 1)
        return {
            name: self.token_loss(own, take(ids, rows[targets]), name == "next_code")
            for (name, targets), own in zip(
                chosen.items(), states.split(list(map(len, chosen.values()))), strict=True
            )
        }

    def encode_text(self, text: Stream) -> Stream:
        return text

    def encode_images(self, visual: Visual) -> Stream:
        codes = visual["codes"]
        return codes.with_values(self._code_vectors(codes.values[:, 0].long(), codes.layout.positions))

    def embed(self, text: Stream, images: Stream, documents: Sequence[Document]) -> Stream:
        """The stack's input."""
        rows = np.concatenate(documents)
        layout = Layout(
            list(map(len, documents)), np.full(len(rows), CAUSAL), origins_of([text, images], rows)
        )
        vectors = torch.cat([self.words(text.values), images.values, self.marks(self._every_mark())])
        is_code = Parts(text.layout, images.layout).are_codes(rows)
        positions = self.positions(on_device_of(vectors, layout.positions * ~is_code))
        placed = take(vectors, rows) + positions * on_device_of(vectors, ~is_code[:, None])
        return Stream(self.dropout(placed), layout)

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        """A pair's vector is the state of its last token, which alone has seen everything."""
        parts = Parts(texts.layout, images.layout)
        documents = [self.reading_order(parts, number) for number in range(len(texts.layout))]
        joined = self.embed(texts, images, documents)
        places = np.concatenate(documents).argsort()  # of each word, and then of each code
        kept = joined.layout.lasts, places[word_rows], places[parts.first_code + region_rows]
        return Fused(*self.stack(joined, np.concatenate(kept)).split(list(map(len, kept))))

    def fit_codebook(self, vectors: Tensor) -> None:
        if self.likeness:
            self.likeness.fit(vectors.float())

    def code_table(self) -> Tensor:
        return self.codes.weight + self.likeness() if self.likeness else self.codes.weight

    def code_logits(self, states: Tensor) -> Tensor:
        return linear(states, self.code_table(), None)

    def code_bits(self, text: Stream, visual: Visual) -> Tensor:
        """[pairs]: the mean cost of a picture's codes, given its text."""
        codes, parts = visual["codes"], Parts(text.layout, visual["codes"].layout)
        documents = [self.document(parts, number) for number in range(len(text.layout))]
        before = np.flatnonzero(parts.are_codes(np.concatenate(documents))) - 1
        states = self.stack(self.embed(text, self.encode_images(visual), documents), before)
        each = F.cross_entropy(self.code_logits(states).float(), codes.values[:, 0].long(), reduction="none")
        return each.view(-1, self.cells).mean(1) / np.log(2)

    def generator(self, text: Stream, known: Tensor, cells: range) -> Generator:
        """Of the codes of `cells`. The rest of each picture is as in `known`, [texts, cells]."""
        pictures = Stream(known.reshape(-1, 1), Layout(np.full(len(known), self.cells)))
        parts = Parts(text.layout, pictures.layout)
        prompts = [self.prompt(parts, number, cells) for number in range(len(known))]
        return StackGenerator(
            self.stack,
            self.embed(text, self.encode_images({"codes": pictures}), prompts),
            lambda codes, places, _: self._code_vectors(codes, cells.start + places),
            self.code_logits,
        )

    def paint(
        self,
        text: Stream,
        strategy: Strategy,
        draws: Draws,
        places: np.ndarray,
        known: Tensor | None = None,
        cells: range | None = None,
        guidance: float = 1.0,
    ) -> np.ndarray:
        """[texts, rows, columns] codes. With `known`, the codes of one picture, only `cells` are new."""
        cells, count = cells or range(self.cells), len(places)
        known = text.values.new_zeros(self.cells) if known is None else known.long()
        with fixed_weights():
            generator = self.generator(text, known.expand(count, -1), cells)
            if guidance != 1:
                no_text = Stream(text.values[:0], Layout(np.zeros(count)))
                generator = Guided(
                    generator, self.generator(no_text, known.expand(count, -1), cells), guidance
                )
            written = search(generator, len(cells), None, strategy, draws, places)
        codes = np.tile(known.cpu().numpy(), (count, 1))
        codes[:, cells.start : cells.stop] = [one.tokens for one in written]
        return codes.reshape(count, self.data.grid, self.data.grid)

    @property
    def painted_at_once(self) -> int:
        """With room for the second cache of guidance."""
        each = 4 * self.preset.layers * self.preset.width * (self.preset.max_tokens + self.cells)
        return min(max(CACHE_VALUES // each, 1), MOST_AT_ONCE)

    def _code_vectors(self, codes: Tensor, cells: np.ndarray) -> Tensor:
        rows, columns = on_device_of(codes, np.stack(np.divmod(cells, self.data.grid)))
        vectors = self.codes(codes) + self.rows(rows) + self.columns(columns)
        return vectors + F.embedding(codes, self.likeness().float()) if self.likeness else vectors

    def _every_mark(self) -> Tensor:
        return torch.arange(self.mark_count, device=self.positions.weight.device)

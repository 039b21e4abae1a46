"""What dual encoders share: a text tower, a cosine between the two sides, and queues of negatives."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.frames import SPAN, frames_in
from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, Layout, Stream, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.metrics.retrieval import blocks
from vltk.nn.encoders import Stack, Stage
from vltk.nn.heads import Projections
from vltk.nn.layers import Linear
from vltk.nn.library import LibraryText
from vltk.nn.momentum import MomentumCopy, Queue
from vltk.objectives.contrasts import queued_contrast
from vltk.objectives.losses import Loss, contrast
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.presets import SMALL, TINY, PixelPreset, Preset, Socket, off, same_names
from vltk.systems.system import DataShape, System

FRAMES_AT_ONCE = 128
TINY_DUAL: dict[str, Any] = TINY | {"text_width": 128, "text_heads": 2, "text_layers": 2}
SMALL_DUAL: dict[str, Any] = SMALL | {"text_width": 256, "text_heads": 4, "text_layers": 4}


@dataclass(frozen=True)
class DualPreset(Preset):
    text_width: int = 768
    text_heads: int = 12
    text_layers: int = 12
    contrastive_weight: float = 1.0
    queue: int = off(0)  # keys from a momentum copy, which take the place of the batch's own vectors
    momentum: float = off(0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("text_width", "text_heads")

    @property
    def sockets(self) -> dict[str, Socket]:
        parts = {"embedder": "text_embedder", "stack": "text_stack"}
        sizes = {"width": "text_width", "heads": "text_heads", "layers": "text_layers"}
        return {"text_tower": Socket(parts, sizes | same_names("tokenizer"), takes_any=True)}


class DualEncoder(System):
    """A system gives `own_text_design`, `build` and `encode_pictures`."""

    preset: DualPreset
    ranks_by = "contrastive logit"
    fuses = False
    has_vectors = True

    def __init__(
        self, preset: DualPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.text_design = text = design.text or self.own_text_design()
        self.text_shape = text.shape(preset.text_width, preset.text_heads, preset.dropout)
        self.text_stack: Stack | LibraryText
        if text.library:
            self.text_stack = LibraryText(text.library, preset.text_width, preset.dropout > 0)
        else:
            self.text_embedder = text.embedder(self.text_shape)
            self.text_stack = Stack(self.text_shape, preset.text_layers)
        self.contrast_head = self.build()
        self.text_width, self.image_width = self.contrast_head.input_widths
        if preset.queue:
            copy = type(self)(replace(preset, queue=0), tokenizer, data, design)
            self.momentum = MomentumCopy(self, copy, preset.momentum)
            self.image_queue = Queue(preset.queue, self.contrast_head.width)
            self.text_queue = Queue(preset.queue, self.contrast_head.width)

    def own_text_design(self) -> TextDesign:
        """The paper's text tower, which for most is BERT."""
        return TextDesign(vocabulary=self.tokenizer.size, positions=self.preset.max_tokens, pooling="first")

    def build(self) -> Projections:
        """Make all that follows the text tower."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        """Of the products. FSDP holds a stage's weights in that type only while it runs."""
        parts = (part for part in self.children() if not isinstance(part, Stage))
        return next(one for part in parts for one in part.modules() if isinstance(one, Linear)).weight.dtype

    def forward(self, batch: Batch) -> dict[str, Loss]:
        texts, images = self.encode_text(batch.text.select(batch.places)), self.encode_images(batch.visual)
        losses = self.further_losses(texts, images, batch)
        if self.wants(batch, "contrastive"):
            loss = self._queued_contrast if self.preset.queue and self.training else self.contrast
            losses["contrastive"] = loss(self.text_vectors(texts), self.image_vectors(images), batch)
        return losses

    def contrast(self, texts: Tensor, images: Tensor, batch: Batch) -> Loss:
        return contrast(texts, images, batch)

    def further_losses(self, texts: Stream, images: Stream, batch: Batch) -> dict[str, Loss]:
        return {}

    def _queued_contrast(self, texts: Tensor, images: Tensor, batch: Batch) -> Loss:
        copy = cast(DualEncoder, self.momentum.copy)
        with torch.no_grad():
            image_keys = copy.image_vectors(copy.encode_images(batch.visual))
            text_keys = F.normalize(copy.text_vectors(copy.encode_text(batch.text.select(batch.places))))
        queries = texts, self.contrast_head.scale * images
        return queued_contrast(queries, (image_keys, text_keys), (self.image_queue, self.text_queue), batch)

    def word_states(self, text: Stream, keep: np.ndarray | None = None) -> Tensor:
        """The text tower's final states of the tokens in `keep`, or of all."""
        if isinstance(self.text_stack, LibraryText):
            states = self.text_stack(text, self.dtype)
            return states if keep is None else take(states, keep)
        words = self.text_embedder(text)
        if self.text_design.pooling == "last":
            words = words.with_spans(np.full(len(text.values), CAUSAL))
        return self.text_stack(words, keep)

    def encode_text(self, text: Stream) -> Stream:
        if (pooling := self.text_design.pooling) == "mean":
            return one_each(text.with_values(self.word_states(text)).mean())
        return one_each(
            self.word_states(text, text.layout.firsts if pooling == "first" else text.layout.lasts)
        )

    def encode_pictures(self, visual: Visual) -> Stream:
        """A row for each."""
        raise NotImplementedError

    def encode_images(self, visual: Visual) -> Stream:
        """A video has a row for each of its frames, which are encoded apart."""
        reads_pixels = isinstance(self.preset, PixelPreset)
        layout = visual["patches" if reads_pixels else "features"].layout
        if not (SPAN in layout.marks if reads_pixels else "times" in visual):
            return self.encode_pictures(visual)
        frames, firsts = frames_in(layout)
        pictures, parts = Layout(np.diff(firsts, append=layout.offsets[-1])), []
        streams = {name: one.values for name, one in visual.items() if len(one.values) == layout.offsets[-1]}
        for block in blocks(len(pictures), FRAMES_AT_ONCE):
            own, rows = Layout(pictures.lengths[block]), slice(*pictures.offsets[[block.start, block.stop]])
            parts.append(
                self.encode_pictures({name: Stream(one[rows], own) for name, one in streams.items()})
            )
        return Stream(torch.cat([part.values for part in parts]), Layout(frames.lengths))

    def text_vectors(self, texts: Stream) -> Tensor:
        return self.contrast_head.text_vectors(texts.values)

    def image_vectors(self, images: Stream) -> Tensor:
        """A video's is the direction of the mean of its frames'."""
        vectors = self.contrast_head.image_vectors(images.values)
        return (
            vectors if len(vectors) == len(images.layout) else F.normalize(images.with_values(vectors).mean())
        )

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        return torch.linalg.vecdot(self.text_vectors(texts), self.image_vectors(images))

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        return self.text_vectors(texts) @ self.image_vectors(images).T

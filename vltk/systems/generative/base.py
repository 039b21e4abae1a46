"""What the systems share that are pretrained to write."""

from dataclasses import dataclass, fields, replace
from typing import cast

import numpy as np
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of
from vltk.batches.visuals import Visual
from vltk.nn.decoding.writers import Continuer
from vltk.nn.layers import Shape
from vltk.objectives.likelihood import log_likelihoods, next_tokens
from vltk.objectives.losses import Loss
from vltk.systems.designs import TextDesign
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.presets import off

LIKELIHOOD = "caption likelihood"
SHARED_LOSSES = {one.name[:-7] for one in fields(FusionPreset) if one.name.endswith("_weight")}


@dataclass(frozen=True)
class GenerativePreset(FusionPreset):
    pooler: str = off("first")
    caption_weight: float = off(0.0)

    @property
    def reads_questions(self) -> bool:
        """It would learn to describe an image by asking about it."""
        return False


class Generative(Fusion):
    """Its own losses run beside the shared ones. Unless it learns to match, it ranks by likelihood.

    An encoded text has the mark `token`, from which that is worked out.
    """

    preset: GenerativePreset
    captioning_losses: tuple[str, ...] = ("caption",)  # those that teach it to write from an image alone

    def build_heads(self, shape: Shape, text: TextDesign, region_shape: Shape | None = None) -> None:
        super().build_heads(shape, text, region_shape)
        self.describes = any(map(self.weight, self.captioning_losses))
        if self.describes and not self.ranks_by:
            self.ranks_by = LIKELIHOOD

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text).with_marks(token=text.values.cpu().numpy())

    @property
    def own_writer(self) -> Continuer:
        return cast(Continuer, self.writer())

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        if self.ranks_by != LIKELIHOOD:
            return super().pair_scores(texts, images)
        return self._likelihoods(texts, images, np.arange(len(images.layout)))

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        if self.ranks_by != LIKELIHOOD:
            return super().similarity(texts, images)
        rows, columns = np.indices((len(texts.layout), len(images.layout)))
        return self._likelihoods(texts.select(rows.ravel()), images, columns.ravel()).view(rows.shape)

    def _likelihoods(self, texts: Stream, images: Stream, shown: np.ndarray) -> Tensor:
        text = texts.with_values(on_device_of(texts.values, texts.layout.marks["token"]))
        return log_likelihoods(self.own_writer, self.caption_states(images, shown, text), text)

    def caption_states(self, images: Stream, shown: np.ndarray, text: Stream) -> Tensor:
        """As `Writer.states`, for texts that each describe image number `shown`."""
        return self.own_writer.states(images.select(shown), text)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        wanted = self.wanted(batch)
        shared, own = frozenset(wanted) & SHARED_LOSSES, [one for one in wanted if one not in SHARED_LOSSES]
        losses = super().forward(replace(batch, objectives=shared)) if shared else {}
        if own:
            visual = self.shown(batch)
            images = self.encode_regions(visual)
            losses |= {name: self.generative_loss(name, batch, visual, images) for name in own}
        return losses

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        """`visual` comes from `look`, and `images` are the same, encoded. A subclass adds to `caption`."""
        return next_tokens(self.own_writer, images, batch.text.select(batch.places))

    def infilled(self, batch: Batch, chosen: np.ndarray) -> Stream:
        """The part's texts, with one mask for each run of the global batch's `chosen` tokens."""
        text = batch.text
        masked = text.values.masked_fill(on_device_of(text.values, chosen), self.tokenizer.mask_id)
        return text.with_values(masked).only(~(chosen & np.roll(chosen, 1))).select(batch.places)


def emptied(stream: Stream, is_empty: np.ndarray, but_first: bool = False) -> Stream:
    """Without the tokens of these sequences. A text may keep its start token."""
    layout = stream.layout
    return stream.only(~is_empty[layout.owners] | (but_first & (layout.positions == 0)))

"""VIVO (Hu et al., 2021): Oscar's captioner, pretrained with no captions to name an image's set of tags."""

from dataclasses import dataclass

import numpy as np

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, Layout, Stream, join, on_device_of
from vltk.batches.tags import NO_CLASS
from vltk.batches.visuals import Visual
from vltk.objectives.losses import Loss
from vltk.objectives.masking import choose_regions
from vltk.objectives.sets import set_loss
from vltk.systems.generative.base import Generative, GenerativePreset
from vltk.systems.one_stream.base import sizes
from vltk.systems.one_stream.oscar import Oscar, OscarPreset


@dataclass(frozen=True)
class VivoPreset(GenerativePreset, OscarPreset):
    batch_size: int = 1024
    learning_rate: float = 5e-5
    max_tokens: int = 40
    region_norm: bool = True
    tag_swap_share: float = 0.0
    tag_share: float = 0.15  # of an image's tags, which are masked; at least one always is
    tag_set_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.tags or not self.tag_set_weight, "with no tags, tag_set_weight must be 0")

    @property
    def needs_captions(self) -> bool:
        return not self.tag_set_weight


PRESETS = sizes(VivoPreset(), tag_share=0.7)


class Vivo(Generative, Oscar):
    """Of the regions of one class, only the first has the mark `class`, so that the tags are a set."""

    preset: VivoPreset

    def encode_regions(self, visual: Visual) -> Stream:
        regions = super().encode_regions(visual)
        if not self.preset.tags:
            return regions
        classes, once = regions.layout.marks["class"], np.full(len(regions.values), NO_CLASS)
        firsts = np.unique(np.stack([regions.layout.owners, classes]), axis=1, return_index=True)[1]
        once[firsts] = classes[firsts]
        return regions.with_marks(**{"class": once})

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        if name != "tag_set":
            return super().generative_loss(name, batch, visual, images)
        tags = self.tags_of(images)
        each = Layout(np.maximum.reduceat(tags.layout.marks["tag"], tags.layout.firsts).clip(0) + 1)
        chosen = choose_regions(batch, each, self.preset.tag_share, at_least_one=True)
        numbers = tags.layout.marks["tag"]
        return self.tag_loss(images, tags, chosen[each.firsts[tags.layout.owners] + numbers] & (numbers >= 0))

    def tags_of(self, images: Stream) -> Stream:
        """On the host. The mark `tag` numbers an image's tags, and is -1 on the [SEP] after them."""
        classes, regions = images.layout.marks["class"], images.layout
        tags = self.tags(classes, regions)
        lengths = self.tags(classes, Layout(np.ones(len(classes)))).layout.lengths - 1
        named = Layout(np.bincount(regions.owners[lengths > 0], minlength=len(regions)))
        uncut = Layout(np.bincount(regions.owners, lengths, minlength=len(regions)))
        numbers, counts = np.full(len(tags.values), -1), tags.layout.lengths - 1
        numbers[tags.layout.heads(counts)] = named.positions.repeat(lengths[lengths > 0])[uncut.heads(counts)]
        return tags.with_marks(tag=numbers)

    def tag_loss(self, images: Stream, tags: Stream, is_masked: np.ndarray) -> Loss:
        """Any of an image's masks may name any of its masked tokens."""
        seen = tags.values.masked_fill(on_device_of(tags.values, is_masked), self.tokenizer.mask_id)
        # The tags stand where they will when a caption is written.
        captions = Layout(np.ones(len(tags.layout)), np.full(len(tags.layout), CAUSAL))
        joined = join(images, self.embed_tags(tags.with_values(seen).to(images.values.device), captions))
        states = self.stack(joined, joined.layout.tails(tags.layout.lengths)[is_masked])
        hidden = tags.only(is_masked)
        return set_loss(self.own_writer.logits(states), hidden.values.numpy(), hidden.layout)


SYSTEM = Vivo

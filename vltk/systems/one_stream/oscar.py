"""Oscar (Li et al., 2020): the detector's names for the regions follow the caption, as ordinary words."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, join, take
from vltk.batches.tags import NO_CLASS, Tagger, best_classes
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.objectives.losses import Loss
from vltk.objectives.masking import Masked, mask_tokens
from vltk.objectives.pairs import Pairs
from vltk.systems.designs import OWN, POSITIONS, Design
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.one_stream.base import MANY_MASKS, BertPreset, RegionBert, sizes
from vltk.systems.system import DataShape

OTHER_TAGS, INTACT, OTHER_CAPTION = range(3)  # with two classes, the first stands for either swap
TAG_SEGMENT = 1


@dataclass(frozen=True)
class OscarPreset(BertPreset):
    batch_size: int = 768
    learning_rate: float = 5e-5
    box_code: str = "box6"
    region_norm: bool = False
    predict_mismatched: bool = True
    tags: bool = True
    tag_tokens: int = 15  # the most, with their [SEP]
    tag_swap_share: float = 1.0  # of the negatives; the others have another caption

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.max_tokens + self.tag_tokens <= POSITIONS, "max_tokens and tag_tokens exceed 512")

    def controlled_settings(self) -> dict[str, Any]:
        return super().controlled_settings() | {"tag_swap_share": 0.0}


@dataclass(frozen=True)
class Swaps(Pairs):
    kinds: np.ndarray  # [pairs]

    @property
    def labels(self) -> np.ndarray:
        return self.kinds


class Oscar(RegionBert):
    """An encoded region has the mark `class`. Its tag is embedded once the text before it is known."""

    preset: OscarPreset
    writes_by_masks = True

    def __init__(
        self, preset: OscarPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        if preset.tags:
            self.tags = Tagger(tokenizer, data.classes, preset.tag_tokens)
        self.needs_spare_images = self.needs_spare_images or preset.tags
        # Swapped tags can be found without reading the caption.
        if preset.tags and preset.tag_swap_share == 1 and not self.has_vectors:
            self.ranks_by = None

    @property
    def merge(self) -> Literal["sum", "normed", "raw"]:
        return "sum" if self.preset.region_norm else "raw"

    def encode_regions(self, visual: Visual) -> Stream:
        regions = super().encode_regions(visual)
        if not self.preset.tags:
            return regions
        classes = self.each_region(best_classes(visual), visual["classes"].layout, of_global=NO_CLASS)
        return regions.with_marks(**{"class": classes})

    def embed(self, texts: Stream, images: Stream) -> Stream:
        if not self.preset.tags or "tagged" in texts.layout.marks:
            return super().embed(texts, images)
        tags = self.tags(images.layout.marks["class"], images.layout).to(texts.values.device)
        return join(images, self.embed_tags(tags, texts.layout), texts)

    def embed_tags(self, tags: Stream, texts: Layout) -> Stream:
        positions = self.positions_after(texts, tags.layout, tags.layout.positions)
        vectors = self.text_embedder.words(tags.values) + positions
        return tags.with_values(self.text_embedder.finish(vectors, torch.full_like(tags.values, TAG_SEGMENT)))

    def corrupt(self, batch: Batch, visual: Visual | None = None) -> Corrupted:
        """Each pair gets a text of its own, with the tags in it. These follow the batch's plain captions."""
        plain = super().corrupt(batch, visual)
        pairs, places = plain.pairs, batch.places[plain.pairs.images]
        kinds = np.where(pairs.matched, INTACT, OTHER_CAPTION % self.match_classes)
        if not self.preset.tags:
            return replace(plain, pairs=Swaps(pairs.texts, pairs.images, pairs.matched, kinds))
        tags, is_swapped = self._swap_tags(batch, plain)
        where = places[tags.layout.owners], POSITIONS + tags.layout.positions  # past any word's
        chosen = (batch.draws.uniform("word", *where) < self.preset.word_share) & self.wants(batch, "mlm")
        chosen[tags.layout.lasts] = False
        masked_tags = mask_tokens(
            tags.to(batch.text.values.device), batch.draws, where, self.tokenizer, chosen
        )
        words = _tagged(plain.words, np.where(is_swapped, places, pairs.texts), masked_tags)
        texts = len(batch.image_ids) + np.arange(len(places))
        swaps = Swaps(texts, pairs.images, pairs.matched, np.where(is_swapped, OTHER_TAGS, kinds))
        return replace(plain, words=words, pairs=swaps)

    def losses(
        self, batch: Batch, corrupted: Corrupted, unmasked: Callable[[], Stream] | None = None
    ) -> dict[str, Loss]:
        answers = np.append(batch.answers, batch.answers[batch.places[corrupted.pairs.images]])
        return super().losses(replace(batch, answers=answers), corrupted, unmasked)

    def _swap_tags(self, batch: Batch, plain: Corrupted) -> tuple[Stream, np.ndarray]:
        """Each pair's tags, and whether they are another image's, which must name other things."""
        pairs, places = plain.pairs, batch.places[plain.pairs.images]
        classes = np.where(plain.regions.chosen, NO_CLASS, best_classes(plain.visual))  # or a tag would tell
        own = self.tags(classes, plain.visual["classes"].layout).unpack()
        spare = self.tags(best_classes(batch.spare), batch.spare["classes"].layout).unpack()
        donors = [spare[number] for number in batch.draws.below(len(spare), "tag donor", places)]
        is_swapped = ~pairs.matched & (batch.draws.uniform("tag swap", places) < self.preset.tag_swap_share)
        is_swapped &= [
            sorted(own[image]) != sorted(one) for image, one in zip(pairs.images, donors, strict=True)
        ]
        tags = [donors[at] if is_swapped[at] else own[image] for at, image in enumerate(pairs.images)]
        return Stream.pack(tags), is_swapped


def _tagged(captions: Masked, texts: np.ndarray, tags: Masked) -> Masked:
    """All the captions, and then each of `texts` followed by its tags."""
    plain, count = captions.stream.layout, len(captions.chosen)
    layout, rows = plain.select(texts)
    tag_rows = tags.stream.with_values(count + torch.arange(len(tags.chosen)))
    both = join(Stream(torch.from_numpy(rows), layout), tag_rows)
    rows = np.append(np.arange(count), both.values.numpy())
    marks = {"segment": TAG_SEGMENT * (rows >= count), "tagged": rows >= count}
    seen, original = (
        take(torch.cat(pieces), rows)
        for pieces in ([captions.stream.values, tags.stream.values], [captions.original, tags.original])
    )
    layout = Layout(np.append(plain.lengths, both.layout.lengths), marks=marks)
    return Masked(Stream(seen, layout), np.append(captions.chosen, tags.chosen)[rows], original)


SHORT_RUN = MANY_MASKS | {"matching_weight": 0.5, "swap_half": True, "predict_mismatched": True}
PRESETS = sizes(OscarPreset(), **SHORT_RUN)
SYSTEM = Oscar

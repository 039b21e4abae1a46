"""Pretraining for every system in which words and pictures meet. Each objective is written once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from torch import Tensor

from vltk.batches.loader import NO_ANSWER, Batch
from vltk.batches.streams import Stream, take
from vltk.nn.encoders import UNREAD
from vltk.objectives.losses import Loss, classification, contrast, distribution, region_labels, regression
from vltk.objectives.transport import alignment
from vltk.systems.fusion_corruption import Corrupted, CorruptingEncoder
from vltk.systems.system import Fused

PUBLISHED_REGION_SHARE = 0.15  # a loss on every region is a mean over them all, divided by this


@dataclass(frozen=True)
class Pass:
    """What the encoders made of a corrupted batch, for losses of a system's own."""

    texts: Stream  # encoded, one for each pair
    images: Stream  # encoded, one for each image of the batch
    pooled: Tensor
    words: Tensor  # the final states of `own_rows`
    regions: Tensor


class Fusion(CorruptingEncoder):
    """A subclass calls `build_heads`, and has `encode_text`, `encode_regions` and `meet`."""

    def forward(self, batch: Batch) -> dict[str, Loss]:
        visual = self.shown(batch)
        unmasked = cache(lambda: self.encode_regions(visual))
        losses: dict[str, Loss] = {}
        for part in self.passes(batch):
            losses |= self.losses(part, self.corrupt(part, visual), unmasked)
        return losses

    def passes(self, batch: Batch) -> list[Batch]:
        if not self.preset.separate_passes:
            return [batch]
        wanted = set(self.wanted(batch))
        words, regions = wanted & {"mlm"}, set(self._region_objectives(batch))
        groups = filter(None, (words, regions, wanted - words - regions))
        return [replace(batch, objectives=frozenset(group)) for group in groups]

    def losses(
        self, batch: Batch, corrupted: Corrupted, unmasked: Callable[[], Stream] | None = None
    ) -> dict[str, Loss]:
        """`unmasked` gives the encoded images, where several passes share them."""
        words, pairs, visual = corrupted.words, corrupted.pairs, corrupted.visual
        contrasts, aligns = self.wants(batch, "contrastive"), self.wants(batch, "alignment")
        on_regions = self._region_objectives(batch)
        # A caption is encoded once, however many images it meets, and not at all if it meets none.
        needed = np.union1d(pairs.texts, batch.places) if contrasts else np.unique(pairs.texts)
        texts = self.encode_text(words.stream.select(needed))
        if unmasked and corrupted.regions.stream is visual[self.masked_stream]:
            images = unmasked()
        else:
            images = self.encode_regions(visual | {self.masked_stream: corrupted.regions.stream})
        text, vision = texts.select(needed.searchsorted(pairs.texts)), images.select(pairs.images)

        predicted = pairs.matched | (self.training and self.preset.predict_mismatched)
        word_layout, word_sources = words.stream.layout.select(pairs.texts)
        region_layout, region_sources = corrupted.regions.stream.layout.select(pairs.images)
        to_name = words.chosen[word_sources] & predicted[word_layout.owners]
        to_label = predicted[region_layout.owners] & bool(on_regions)
        if not self.preset.label_every_region:
            to_label &= corrupted.regions.chosen[region_sources]
        read_words, read_regions = to_name | aligns, to_label | aligns
        word_rows = text.layout.heads(word_layout.lengths)[read_words]
        region_rows = vision.layout.tails(region_layout.lengths)[read_regions]
        own_words, own_regions = self.own_rows(batch, text, vision)
        reads_regions = on_regions or aligns or own_regions is not UNREAD
        whole = self.fuse(
            text,
            vision,
            np.concatenate([word_rows, own_words]),
            np.concatenate([region_rows, own_regions]) if reads_regions else UNREAD,
        )
        fused = Fused(whole.pooled, whole.words[: len(word_rows)], whole.regions[: len(region_rows)])

        losses = {}
        if self.wants(batch, "mlm"):
            logits = self.word_head(_some(fused.words, to_name[read_words]), self.text_embedder.words)
            losses["mlm"] = classification(logits, take(words.original, word_sources[to_name]))
        if self.wants(batch, "matching"):
            losses["matching"] = classification(self.match_head(fused.pooled), pairs.labels)
        if aligns:
            sides = Stream(fused.words, word_layout), Stream(self.to_word_width(fused.regions), region_layout)
            losses["alignment"] = alignment(*sides, pairs.matched)
        if on_regions:
            hidden = self.region_transform(_some(fused.regions, to_label[read_regions]))
            for name in on_regions:
                losses[name] = self.region_loss(name, hidden, region_sources[to_label], corrupted)
        if self.answer_head and self.wants(batch, "qa"):
            answers = batch.answers[pairs.texts]
            asked = np.flatnonzero(pairs.matched & (answers != NO_ANSWER))
            losses["qa"] = classification(self.answer_head(take(fused.pooled, asked)), answers[asked])
        if contrasts:
            own = self.text_vectors(texts.select(needed.searchsorted(batch.places)))
            losses["contrastive"] = contrast(own, self.image_vectors(images), batch)
        done = Pass(
            text, images, fused.pooled, whole.words[len(word_rows) :], whole.regions[len(region_rows) :]
        )
        return losses | self.own_losses(batch, corrupted, done)

    def own_rows(self, batch: Batch, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        """Those of the pairs' encoded texts and images whose final states `own_losses` needs."""
        return UNREAD, UNREAD

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        return {}

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        """`sources` gives each state's region in the batch."""
        head, preset, count = self.region_heads[name], self.preset, float(len(sources))
        if preset.label_every_region:
            count *= PUBLISHED_REGION_SHARE
        if name == "region_feature":
            masked = corrupted.regions.chosen[sources]
            targets = take(corrupted.regions.original, sources[masked]).detach()
            return regression(head(_some(hidden, masked)), targets, count, preset.feature_loss)
        scores = take(corrupted.visual[self.region_targets[name]].values, sources)
        if name == "region_distribution":
            return distribution(head(hidden), scores, count)
        return region_labels(head(hidden), scores, count, by_confidence=preset.label_every_region)


def _some(states: Tensor, chosen: np.ndarray) -> Tensor:
    return states if chosen.all() else take(states, np.flatnonzero(chosen))

"""Pretraining for every system in which words and pictures meet. Each objective is written once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import NO_ANSWER, Batch
from vltk.batches.streams import Stream, take
from vltk.batches.visuals import Visual
from vltk.nn.embedders import Standardiser, TextEmbedder
from vltk.nn.encoders import UNREAD
from vltk.nn.heads import ContrastHead, MatchHead, Transform, WordHead
from vltk.nn.layers import Linear, Shape
from vltk.nn.perturbation import perturbing
from vltk.objectives import masking
from vltk.objectives.blocks import choose_blocks
from vltk.objectives.decisions import decision
from vltk.objectives.losses import Loss, classification, contrast, distribution, region_labels, regression
from vltk.objectives.masking import Masked
from vltk.objectives.nodes import with_nodes
from vltk.objectives.pairs import Pairs, swap_half, true_and_false, true_pairs
from vltk.objectives.similar import similar_scores
from vltk.objectives.transport import alignment
from vltk.systems.designs import TextDesign
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.system import Fused, System, every_pair

# The stream that each loss on regions predicts.
REGION_TARGETS = {
    "region_class": "classes",
    "region_distribution": "classes",
    "region_attribute": "attributes",
    "region_feature": "features",
}
PUBLISHED_REGION_SHARE = 0.15  # a loss on every region is a mean over them all, divided by this


@dataclass(frozen=True)
class Corrupted:
    words: Masked
    regions: Masked
    pairs: Pairs
    visual: Visual  # as `look` gave it


@dataclass(frozen=True)
class Pass:
    """What the encoders made of a corrupted batch, for losses of a system's own."""

    texts: Stream  # encoded, one for each pair
    images: Stream  # encoded, one for each image of the batch
    pooled: Tensor
    words: Tensor  # the final states of `own_rows`
    regions: Tensor


class Fusion(System):
    """A subclass calls `build_heads`, and has `encode_text`, `encode_regions` and `meet`."""

    preset: FusionPreset
    text_embedder: TextEmbedder
    standardise: Standardiser
    answer_rows = ("answer_head.1.",)
    masked_stream = "features"
    region_targets: Mapping[str, str] = REGION_TARGETS
    match_classes = 2  # of which 1 is a match

    def build_heads(self, shape: Shape, text: TextDesign, region_shape: Shape | None = None) -> None:
        preset, region_shape = self.preset, region_shape or shape
        self.text_width, self.region_width = shape.width, region_shape.width
        self.image_width = region_shape.width
        self.word_head = WordHead(shape, text.vocabulary, text.tied)
        self.match_head = MatchHead(
            shape.width,
            region_shape.width,
            preset.pooler,
            preset.pooler_width,
            self.match_classes,
            classifies=preset.matching_weight > 0,
        )
        self.pooled_width = self.match_head.width
        widths = {
            name: width
            for name, stream in self.region_targets.items()
            if self.weight(name) and (width := self.target_widths.get(stream))
        }
        self.region_transform, self.region_heads = self.build_region_heads(region_shape, widths)
        is_unequal = preset.alignment_weight and region_shape.width != shape.width
        self.to_word_width = Linear(region_shape.width, shape.width) if is_unequal else nn.Identity()
        self.answer_head = None
        if self.data.answers and preset.qa_weight:
            pooled = replace(shape, width=self.pooled_width)
            self.answer_head = nn.Sequential(
                Transform(pooled, widening=2), Linear(2 * pooled.width, len(self.data.answers))
            )
        self.contrast_head = None
        if preset.contrastive_weight:
            self.contrast_head = ContrastHead(shape.width, region_shape.width, shape.width)
        self.has_vectors = self.contrast_head is not None
        self.needs_spare_images = self.needs_spare_images or preset.region_replace_share > 0
        self.mines_negatives = "hard" in preset.negatives
        scorers = {"matching logit": preset.matching_weight, "contrastive logit": preset.contrastive_weight}
        self.ranks_by = " + ".join(name for name, weight in scorers.items() if weight) or None

    def build_region_heads(self, shape: Shape, widths: dict[str, int]) -> tuple[nn.Module, nn.ModuleDict]:
        """What the heads share, and a head for each loss."""
        heads = nn.ModuleDict({name: Linear(shape.width, width) for name, width in widths.items()})
        return Transform(shape) if widths else nn.Identity(), heads

    @property
    def target_widths(self) -> dict[str, int]:
        """Of the streams that `look` gives."""
        return self.data.widths

    @property
    def objectives(self) -> list[str]:
        headless = {*self.region_targets} - {*self.region_heads} | (set() if self.answer_head else {"qa"})
        return [name for name in super().objectives if name not in headless]

    # Encoding

    def look(self, visual: Visual) -> Visual:
        """The streams that are masked and predicted, with a row for each region."""
        features = visual["features"]
        standard = self.standardise(features.values, self.word_head.transform.dense.weight.dtype)
        return visual | {"features": features.with_values(standard)}

    def encode_regions(self, visual: Visual) -> Stream:
        """`visual` comes from `look`. A region that was blanked has the mark `masked`."""
        raise NotImplementedError

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        """The final states of these rows of the texts and of the images."""
        raise NotImplementedError

    def encode_images(self, visual: Visual) -> Stream:
        return self.encode_regions(self.look(visual))

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        pairs, leading = len(texts.layout), len(images.layout) * self.match_head.reads_images
        word_rows = np.concatenate([self.pooled_rows(texts), word_rows])
        if leading:
            region_rows = np.concatenate([images.layout.firsts, region_rows])
        words, regions = self.meet(texts, images, word_rows, region_rows)
        return Fused(self.match_head.pool(words[:pairs], regions[:leading]), words[pairs:], regions[leading:])

    def pooled_rows(self, texts: Stream) -> np.ndarray:
        """The row of each encoded text whose final state stands for its pair."""
        return texts.layout.firsts

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        """A vector for each sequence of one side, made without the other."""
        return encoded.mean()

    def text_vectors(self, texts: Stream) -> Tensor:
        assert self.contrast_head
        return self.contrast_head.text_vectors(self.summary(texts, is_text=True))

    def image_vectors(self, images: Stream) -> Tensor:
        assert self.contrast_head
        return self.contrast_head.image_vectors(self.summary(images, is_text=False))

    def match_scores(self, texts: Stream, images: Stream) -> Tensor:
        if not self.preset.matching_weight:
            return texts.values.new_zeros(len(texts.layout), dtype=torch.float32)
        return self.match_head.log_odds(self.fuse(texts, images).pooled)

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        scores = self.match_scores(texts, images)
        if self.contrast_head:
            return scores + torch.linalg.vecdot(self.text_vectors(texts), self.image_vectors(images))
        return scores

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        scores = every_pair(self.match_scores, texts, images)
        return (
            scores + self.text_vectors(texts) @ self.image_vectors(images).T if self.has_vectors else scores
        )

    # Corrupting

    def corrupt(self, batch: Batch, visual: Visual | None = None) -> Corrupted:
        visual = visual or self.look(batch.visual)
        always = self.preset.mask_unpredicted and not self.preset.separate_passes
        on_words, on_regions = always or self.wants(batch, "mlm"), always or self._region_objectives(batch)
        return Corrupted(
            self.mask_words(batch) if on_words else Masked.nowhere(batch.text),
            self.mask_regions(batch, visual) if on_regions else Masked.nowhere(visual[self.masked_stream]),
            self.choose_pairs(batch, visual),
            visual,
        )

    def choose_words(self, batch: Batch) -> np.ndarray:
        preset = self.preset
        span = preset.longest_span if preset.word_unit == "span" else 1
        chosen = masking.choose_words(
            batch,
            self.tokenizer,
            preset.word_share,
            preset.word_unit != "piece",
            span,
            preset.mask_at_least_one,
        )
        return with_nodes(batch, self.tokenizer, chosen, preset.node_share) if batch.graphs else chosen

    def mask_words(self, batch: Batch) -> Masked:
        return masking.mask_words(batch, self.tokenizer, self.choose_words(batch))

    def choose_regions(self, batch: Batch, visual: Visual) -> np.ndarray:
        preset = self.preset
        layout = visual[self.masked_stream].layout
        chosen = masking.choose_regions(batch, layout, preset.region_share, preset.mask_at_least_one)
        if preset.mask_blocks:
            chosen = choose_blocks(batch, self.region_boxes(visual), preset.region_share)
        if preset.overlap_share:
            return masking.with_overlapping(chosen, self.region_boxes(visual), preset.overlap_share)
        return chosen

    def mask_regions(self, batch: Batch, visual: Visual) -> Masked:
        preset, regions = self.preset, visual[self.masked_stream]
        spare = self.look(batch.spare)[self.masked_stream] if preset.region_replace_share else regions
        fates = preset.region_blank_share, preset.region_replace_share
        return masking.mask_regions(batch, regions, spare.values, self.choose_regions(batch, visual), *fates)

    def choose_pairs(self, batch: Batch, visual: Visual) -> Pairs:
        if not (self.wants(batch, "matching") or self.wants(batch, "alignment")):
            return true_pairs(batch)
        if not self.training:  # every model is validated on the same pairs
            return true_and_false(batch)
        pair = swap_half if self.preset.swap_half else true_and_false
        return pair(batch, self.negative_scores(batch, visual))

    @decision
    @torch.no_grad()
    @perturbing(None)  # the rounds of an adversarial step must all meet the same pairs
    def negative_scores(self, batch: Batch, visual: Visual) -> np.ndarray | None:
        """[images, texts of the global batch]: each image gets the wrong text that scores highest."""
        if self.preset.negatives == "random":
            return None
        if self.preset.negatives == "similar":
            return similar_scores(batch, self.preset.similar_share)
        texts = self.text_vectors(self.encode_text(batch.text))
        logits = (self.image_vectors(self.encode_regions(visual)) @ texts.T).cpu().numpy()
        if self.preset.negatives == "hardest":
            return logits
        # With Gumbel noise, the highest is a draw from the softmax.
        return logits + batch.draws.gumbel("hard negative", batch.places[:, None], np.arange(len(texts)))

    # Learning

    def shown(self, batch: Batch) -> Visual:
        """What pretraining sees of the batch's images."""
        visual, most = self.look(batch.visual), self.preset.most_regions
        return masking.sample_regions(batch, visual, most) if self.training and most else visual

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
        wanted = {name for name in self.objectives if self.wants(batch, name)}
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

    def _region_objectives(self, batch: Batch) -> list[str]:
        return [name for name in self.region_heads if self.wants(batch, name)]


def _some(states: Tensor, chosen: np.ndarray) -> Tensor:
    return states if chosen.all() else take(states, np.flatnonzero(chosen))

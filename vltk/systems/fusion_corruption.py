"""What a fusion encoder is shown in pretraining: masked words, masked regions and wrong captions."""

from dataclasses import dataclass

import numpy as np
import torch

from vltk.batches.loader import Batch
from vltk.batches.visuals import Visual
from vltk.nn.perturbation import perturbing
from vltk.objectives import masking
from vltk.objectives.blocks import choose_blocks
from vltk.objectives.decisions import decision
from vltk.objectives.masking import Masked
from vltk.objectives.nodes import with_nodes
from vltk.objectives.pairs import Pairs, swap_half, true_and_false, true_pairs
from vltk.objectives.similar import similar_scores
from vltk.systems.fusion_encoder import FusionEncoder


@dataclass(frozen=True)
class Corrupted:
    words: Masked
    regions: Masked
    pairs: Pairs
    visual: Visual  # as `look` gave it


class CorruptingEncoder(FusionEncoder):
    def shown(self, batch: Batch) -> Visual:
        """What pretraining sees of the batch's images."""
        visual, most = self.look(batch.visual), self.preset.most_regions
        return masking.sample_regions(batch, visual, most) if self.training and most else visual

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

    def _region_objectives(self, batch: Batch) -> list[str]:
        return [name for name in self.region_heads if self.wants(batch, name)]

"""Pretraining for every system that reads frames in time. Each objective is written once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.frames import frames_in
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, end_to_end, join, one_each, padded, take
from vltk.batches.subtitles import NARRATION, lines_in
from vltk.batches.visuals import Visual
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.writers import Writer
from vltk.nn.encoders import UNREAD
from vltk.nn.frames import MomentHead
from vltk.nn.heads import ContrastHead, Transform
from vltk.nn.layers import Linear, Shape
from vltk.objectives import masking, orders, video_matching
from vltk.objectives.lines import choose_lines
from vltk.objectives.losses import Loss, classification, contrast, distribution, regression
from vltk.objectives.pairs import Pairs
from vltk.systems.designs import TextDesign
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.video.encoder import VideoEncoder
from vltk.systems.video.rebuilder import Rebuilder, emptied

SPARE = "spare"  # the stream of other videos' frames, which are negatives for the masked ones
CHOSEN, UNCHOSEN = "chosen", -1  # the mark that numbers the masked parts of frames, among encoded rows
# These have passes of their own, since masks would spoil their inputs, or their shuffles the others'.
ON_VECTORS = {"contrastive", "mil"}
ON_MOMENTS = {"global", "local"}
ON_ORDER = {"frame_order", "sentence_order"}
COSINE_LOGITS = 20  # puts the best frame's cosine on the scale of the logits that it may be added to


class VideoFusion(VideoEncoder):
    """A subclass builds its inputs and heads, and has `encode_text`, `encode_regions` and `meet`."""

    def build_heads(self, shape: Shape, text: TextDesign, region_shape: Shape | None = None) -> None:
        super().build_heads(shape, text, region_shape)
        preset, frames = self.preset, region_shape or shape
        if preset.mil_weight and not self.contrast_head:
            self.contrast_head, self.has_vectors = ContrastHead(shape.width, frames.width, shape.width), True
            self.ranks_by = " + ".join(filter(None, [self.ranks_by, "contrastive logit"]))
        if preset.global_weight:
            self.ranks_by = " + ".join(filter(None, [self.ranks_by, "best frame's cosine"]))
        if preset.global_weight or preset.local_weight:
            self.moment_head = MomentHead(shape.width, frames.width, finds_spans=preset.local_weight > 0)
        if preset.frame_order_weight:
            self.frame_order_head = nn.Sequential(Transform(frames), Linear(frames.width, preset.max_frames))
        if preset.sentence_order_weight:
            self.sentence_order_head = Linear(self.pooled_width, len(orders.ORDERS))
        if preset.reconstruction_weight:
            preset.require(frames.width == shape.width, "reconstruction needs words and frames of one width")
            self.build_decoder(shape)
        self.needs_spare_images = self.needs_spare_images or "frame_contrast" in self.region_heads

    def build_decoder(self, shape: Shape) -> None:
        self.decoder = Decoder(shape, self.preset.decoder_layers)

    # Ranking and writing

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        scores = super().pair_scores(texts, images)
        if not self.preset.global_weight:
            return scores
        queries, frames = self._queries_and_frames(texts, images)
        return scores + COSINE_LOGITS * F.cosine_similarity(queries[:, None], frames.float(), dim=2).amax(1)

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        scores = super().similarity(texts, images)
        if not self.preset.global_weight:
            return scores
        return scores + COSINE_LOGITS * video_matching.best_frames(*self._queries_and_frames(texts, images))

    def _queries_and_frames(self, texts: Stream, videos: Stream) -> tuple[Tensor, Tensor]:
        return self.moment_head.queries(self.apart(texts, True)), padded(self.apart(videos, False))

    def rebuilder(self) -> Rebuilder | None:
        return Rebuilder(self, self.decoder) if self.preset.reconstruction_weight else None

    def writer(self) -> Writer | None:
        return self.rebuilder() or super().writer()

    # Learning

    def forward(self, batch: Batch) -> dict[str, Loss]:
        visual = self.look(batch.visual)
        if self.training:
            frames = visual[self.masked_stream].layout
            visual |= self.thinned(batch, {name: one for name, one in visual.items() if one.layout is frames})
        if "frame_contrast" in self.region_heads and self.wants(batch, "frame_contrast"):
            visual[SPARE] = self.look(batch.spare)["features"]
        return self.all_losses(batch, visual, set(self.wanted(batch)))

    def thinned(self, batch: Batch, frames: Visual) -> Visual:
        """The frames that a training step sees."""
        most = self.preset.most_regions
        return masking.sample_regions(batch, frames, most) if most else frames

    def all_losses(self, batch: Batch, visual: Visual, wanted: set[str]) -> dict[str, Loss]:
        unmasked = cache(lambda: self.encode_regions(visual))
        losses: dict[str, Loss] = {}
        if fused := wanted - ON_VECTORS - ON_MOMENTS - ON_ORDER:
            for part in self.passes(replace(batch, objectives=frozenset(fused))):
                losses |= self.losses(part, self.corrupt(part, visual), unmasked)
        if wanted & ON_VECTORS:
            losses |= self._vector_losses(batch, visual, unmasked(), wanted)
        if wanted & ON_MOMENTS:
            losses |= self._moment_losses(batch, visual, unmasked, wanted)
        if wanted & ON_ORDER:
            losses |= self.order_losses(batch, visual, wanted)
        return losses

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        head, visual = self.region_heads[name], corrupted.visual
        if name == "frame_regression":
            return regression(head(hidden), take(visual["features"].values, sources), len(sources))
        if name == "frame_contrast":
            return video_matching.frame_contrast(
                head(hidden), visual["features"], sources, visual[SPARE].values
            )
        if name == "frame_code":
            return classification(head(hidden), take(visual["codes"].values, sources))
        if name == "object":
            return distribution(
                head(hidden), take(visual[self.region_targets[name]].values, sources), len(sources)
            )
        return super().region_loss(name, hidden, sources, corrupted)

    def own_rows(self, batch: Batch, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        marks = images.layout.marks
        return UNREAD, np.flatnonzero(marks[CHOSEN] != UNCHOSEN) if CHOSEN in marks else UNREAD

    def chosen_states(self, pairs: Pairs, done: Pass) -> tuple[Tensor, np.ndarray]:
        """The final states of the `CHOSEN` rows in the pairs that are predicted, and their numbers."""
        layout = done.images.layout.select(pairs.images)[0]
        rows = np.flatnonzero(layout.marks[CHOSEN] != UNCHOSEN)
        is_predicted = pairs.matched | (self.training and self.preset.predict_mismatched)
        kept = np.flatnonzero(is_predicted[layout.owners[rows]])
        return take(done.regions, kept), layout.marks[CHOSEN][rows[kept]]

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        if not ((rebuilder := self.rebuilder()) and self.wants(batch, "reconstruction")):
            return {}
        text = batch.text.select(batch.places)
        return {"reconstruction": rebuilder.loss(self.to_rebuild(batch), done.images, text)}

    def to_rebuild(self, batch: Batch) -> Stream:
        """The part's texts, masked or dropped. A pass that predicts no words would have left them whole."""
        is_dropped = batch.draws.uniform("text drop", batch.places) < self.preset.text_drop_share
        return emptied(self.mask_words(batch).stream.select(batch.places), is_dropped)

    def contrast(self, texts: Tensor, videos: Tensor, batch: Batch, visual: Visual) -> Loss:
        return contrast(texts, videos, batch)

    def _vector_losses(
        self, batch: Batch, visual: Visual, videos: Stream, wanted: set[str]
    ) -> dict[str, Loss]:
        own, count = batch.text.select(batch.places), len(batch.places)
        lines, owners, _ = lines_in(visual.get(NARRATION) if "mil" in wanted else None, own.values.device)
        texts = self.text_vectors(self.encode_text(end_to_end(own, lines)))
        vectors = self.image_vectors(videos)
        losses = {}
        if "contrastive" in wanted:
            losses["contrastive"] = self.contrast(texts[:count], vectors, batch, visual)
        if "mil" in wanted:
            near = Stream(texts[count:], Layout(np.bincount(owners, minlength=count)))
            size = 1 + 2 * self.preset.neighbours
            losses["mil"] = video_matching.mil_nce(join(one_each(texts[:count]), near), size, vectors, batch)
        return losses

    def _moment_losses(
        self, batch: Batch, visual: Visual, unmasked: Callable[[], Stream], wanted: set[str]
    ) -> dict[str, Loss]:
        texts, count = batch.text.select(batch.places), len(batch.places)
        if "local" in wanted:
            asked, is_during, rest = choose_lines(
                batch, visual, frames_in(visual[self.masked_stream].layout)[0]
            )
            texts = end_to_end(texts, asked)
        hides_line = "local" in wanted and self.preset.reads_subtitles
        frames = self.apart(self.encode_regions(rest) if hides_line else unmasked(), is_text=False)
        queries, losses = self.moment_head.queries(self.apart(self.encode_text(texts), is_text=True)), {}
        if "global" in wanted:
            settings = self.preset.margin, self.preset.max_frames
            losses["global"] = video_matching.global_matching(queries[:count], frames, batch, *settings)
        if "local" in wanted:
            logits = self.moment_head.span_logits(queries[count:], frames)
            losses["local"] = video_matching.local_matching(logits, frames.layout, is_during)
        return losses

    def order_losses(self, batch: Batch, visual: Visual, wanted: set[str]) -> dict[str, Loss]:
        preset, text, rows = self.preset, batch.text.select(batch.places), visual[self.masked_stream]
        frames, losses = frames_in(rows.layout)[0], {}
        origins = np.full(frames.offsets[-1], orders.UNSHUFFLED)
        if "sentence_order" in wanted:
            text, permutations = orders.shuffle_sentences(batch, text, preset.sentence_order_share)
        if "frame_order" in wanted:
            rows, origins = orders.shuffle_frames(batch, rows, preset.frame_order_share)
        videos = self.encode_regions(visual | {self.masked_stream: rows})
        moved = np.flatnonzero(origins != orders.UNSHUFFLED)
        fused = self.fuse(self.encode_text(text), videos, region_rows=self.frame_rows(videos, frames)[moved])
        if "sentence_order" in wanted:
            cut = np.flatnonzero(permutations != orders.UNSHUFFLED)
            logits = self.sentence_order_head(take(fused.pooled, cut))
            losses["sentence_order"] = classification(logits, permutations[cut])
        if "frame_order" in wanted:
            logits, lengths = self.frame_order_head(fused.regions), frames.lengths[frames.owners[moved]]
            losses["frame_order"] = orders.frame_order(logits, origins[moved], lengths)
        return losses

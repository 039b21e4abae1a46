"""Pretraining for every system that reads frames in time. Each objective is written once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.frames import SPAN, frames_in, pooled, rows_during
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, end_to_end, join, one_each, take
from vltk.batches.subtitles import LINE, NARRATION, SUBTITLES, lines_in
from vltk.batches.videos import TOLD
from vltk.batches.visuals import Visual
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.writers import Writer
from vltk.nn.embedders import Standardiser
from vltk.nn.encoders import UNREAD
from vltk.nn.frames import FrameEmbedder, MomentHead, padded
from vltk.nn.heads import ContrastHead, Transform
from vltk.nn.layers import Linear, Shape
from vltk.objectives import masking, orders, video_matching
from vltk.objectives.losses import Loss, classification, contrast, distribution, regression
from vltk.objectives.pairs import Pairs
from vltk.systems.designs import TextDesign
from vltk.systems.fusion import REGION_TARGETS, Corrupted, Fusion, Pass
from vltk.systems.video.presets import VideoPreset
from vltk.systems.video.rebuilder import Rebuilder, emptied

POSITIONS = 512  # of a text
SPARE = "spare"  # the stream of other videos' frames, which are negatives for the masked ones
CODES = "codes.codes"  # where they are joined
CHOSEN, UNCHOSEN = "chosen", -1  # the mark that numbers the masked parts of frames, among encoded rows
# These have passes of their own, since masks would spoil their inputs, or their shuffles the others'.
ON_VECTORS, ON_MOMENTS, ON_ORDER = (
    {"contrastive", "mil"},
    {"global", "local"},
    {"frame_order", "sentence_order"},
)
COSINE_LOGITS = 20  # puts the best frame's cosine on the scale of the logits that it may be added to


class VideoFusion(Fusion):
    """A subclass calls `build_inputs` and `build_heads`, and has `encode_text`, `encode_regions` and `meet`.

    Its regions are frames: an encoded video ends with a row for each.
    """

    preset: VideoPreset
    region_targets: Mapping[str, str] = REGION_TARGETS | {
        "frame_regression": "features",
        "frame_contrast": "features",
        "frame_code": "codes",
        "action": "classes",
        "object": "region.classes",
    }

    def build_inputs(self) -> tuple[Shape, TextDesign]:
        preset = self.preset
        preset.require_unset("a frame is the whole picture", "overlap_share", "mask_blocks")
        self.text_design = text = self.design.text or TextDesign(
            vocabulary=self.tokenizer.size, positions=POSITIONS
        )
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = text.embedder(shape)
        self.standardise = Standardiser(self.feature_width, preset.root_features)
        self.frame_embedder = self.new_frame_embedder(shape)
        return shape, text

    def new_frame_embedder(self, shape: Shape) -> FrameEmbedder:
        return FrameEmbedder(shape, self.feature_width, self.preset.max_frames, self.preset.frame_changes)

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

    @property
    def feature_streams(self) -> list[str]:
        """Those that stand side by side in a frame's vector. Joined codes are only a target."""
        return [name for name in self.data.widths if name.endswith("features") and name != "codes.features"]

    @property
    def feature_width(self) -> int:
        return sum(self.data.widths[name] for name in self.feature_streams)

    @property
    def target_widths(self) -> dict[str, int]:
        return self.data.widths | {"features": self.feature_width, "codes": self.data.codes}

    # Encoding

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        self.standardise.fit(self._side_by_side(sample, frames_in(sample["features"].layout)[0]))

    def look(self, visual: Visual) -> Visual:
        """A row for each frame, into which all that overlaps it in time is averaged; and what is said."""
        frames = frames_in(visual["features"].layout)[0]
        dtype = self.word_head.transform.dense.weight.dtype
        rows = {"features": self.standardise(self._side_by_side(visual, frames), dtype)}
        rows["boxes"] = F.pad(rows["features"].new_ones(len(rows["features"]), 2), (2, 0))
        labels = {self.region_targets[name] for name in self.region_heads} - {"features", "codes"}
        rows |= {name: pooled(visual[name], frames) for name in labels}
        if "frame_code" in self.region_heads:  # of several, the one in the middle
            codes = visual.get(CODES) or visual["codes"]
            during, found = rows_during(codes.layout, frames)
            middles = np.append(found, 0)[np.where(during.lengths, during.firsts + during.lengths // 2, -1)]
            rows["codes"] = take(codes.values, middles)[:, 0].long()
        said = {name: visual[name] for name in (SUBTITLES, NARRATION) if name in visual}
        return {name: Stream(values, frames) for name, values in rows.items()} | said

    def _side_by_side(self, visual: Visual, frames: Layout) -> Tensor:
        parts = [pooled(visual[name], frames) for name in self.feature_streams]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def region_boxes(self, visual: Visual) -> Stream:
        frames = frames_in(visual["boxes"].layout)[0]
        return Stream(F.pad(visual["boxes"].values.new_ones(int(frames.offsets[-1]), 2), (2, 0)), frames)

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        """The final states of one side without the other. Of a video, there is one for each frame."""
        return encoded

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        return self.apart(encoded, is_text).mean()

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
        return self.all_losses(batch, visual, {name for name in self.objectives if self.wants(batch, name)})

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
        is_dropped = batch.draws.uniform("text drop", batch.places) < self.preset.text_drop_share
        seen = emptied(corrupted.words.stream.select(batch.places), is_dropped)
        return {"reconstruction": rebuilder.loss(seen, done.images, batch.text.select(batch.places))}

    def contrast(self, texts: Tensor, videos: Tensor, batch: Batch, visual: Visual) -> Loss:
        return contrast(texts, videos, batch)

    def _vector_losses(
        self, batch: Batch, visual: Visual, videos: Stream, wanted: set[str]
    ) -> dict[str, Loss]:
        own, count = batch.text.select(batch.places), len(batch.places)
        lines, owners, _ = lines_in(visual.get(NARRATION) if "mil" in wanted else None, own.values.device)
        texts, vectors = (
            self.text_vectors(self.encode_text(end_to_end(own, lines))),
            self.image_vectors(videos),
        )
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

    def frame_rows(self, videos: Stream, frames: Layout) -> np.ndarray:
        """The row of the encoded videos that stands for each frame."""
        return videos.layout.tails(frames.lengths)


def choose_lines(batch: Batch, visual: Visual, frames: Layout) -> tuple[Stream, np.ndarray, Visual]:
    """A line to find in each video, whether each frame is shown during it, and the video without that line.

    It is the example's own if that is narration, and otherwise one of the subtitles. A video with neither
    is asked its own text, which no frame answers.
    """
    own, count = batch.text.select(batch.places), len(frames)
    is_during = frames.marks.get(TOLD, np.zeros(frames.offsets[-1], bool))
    lines, owners, spans = lines_in(subtitles := visual.get(SUBTITLES), own.values.device)
    if not (subtitles and len(owners)):
        return own, is_during, visual
    videos = Layout(np.bincount(owners, minlength=count))
    is_asked = (videos.lengths > 0) & ~np.logical_or.reduceat(is_during, frames.firsts)
    numbers = batch.draws.below(videos.lengths, "asked line", batch.places)
    drawn = np.where(is_asked, videos.firsts + numbers, 0)
    (starts, ends), shown = spans[drawn][frames.owners].T, frames.marks[SPAN]
    is_during = is_during | (is_asked[frames.owners] & (shown[:, 0] < ends) & (shown[:, 1] > starts))

    said = subtitles.layout
    rest = subtitles.only(~is_asked[said.owners] | (said.marks[LINE] != numbers[said.owners]))
    asked = end_to_end(own, lines).select(np.where(is_asked, count + drawn, np.arange(count)))
    return asked, is_during, visual | {SUBTITLES: rest}

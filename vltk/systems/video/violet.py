"""VIOLET (Fu et al., 2021): a Video Swin on raw frames, and a BERT that names masked patches' codes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.frames import frames_in
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, end_to_end, join, on_device_of, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.features.kmeans import centres_of, nearest
from vltk.nn.encoders import Stack
from vltk.nn.layers import Dropout, Linear
from vltk.nn.perturbation import perturbed
from vltk.nn.swin import VideoSwin
from vltk.objectives import masking
from vltk.objectives.decisions import decision
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import Masked
from vltk.objectives.video_masks import attention_received, by_weight, first_blocks, lowest
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_presets import QUICK_MATCHING
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, off
from vltk.systems.system import DataShape
from vltk.systems.video.base import CHOSEN, UNCHOSEN, VideoFusion
from vltk.systems.video.one_stack import OneStackPreset

CODED_SIDE = 8  # pixels, to which a patch is reduced before it is given a code
FRAME_POSITIONS = 6  # at least, so that fine-tuning can have more frames than pretraining
PATCHES_AT_ONCE = 4096


@dataclass(frozen=True)
class VioletPreset(OneStackPreset):
    image_size: int = 224
    patch_size: int = 32  # what one of the Swin's last tokens covers
    swin_width: int = 96  # of its first stage
    swin_depths: str = "2,2,18,2"
    pixel_changes: bool = off(False)  # whether the Swin gets each next frame as its difference from this one
    codes: int = 8192
    patch_share: float = 0.15
    attended_share: float = 0.5  # of the videos; the rest are masked in blocks
    max_frames: int = 4
    max_tokens: int = 32
    learning_rate: float = 2e-5
    weight_decay: float = 1e-3
    swap_half: bool = False
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    visual_token_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        is_list = re.fullmatch(r" *[1-9]\d?( *, *[1-9]\d?)+ *", self.swin_depths)
        self.require(bool(is_list), "swin_depths must be two or more depths, such as 2,2,6,2")
        step = 1 << len(self.depths) - 1
        self.require(
            self.patch_size % step == 0, f"with these swin_depths, patch_size must be a multiple of {step}"
        )
        self.require(self.image_size % self.patch_size == 0, "image_size must be a multiple of patch_size")
        self.require(self.swin_width % 32 == 0, "swin_width must be a multiple of 32")

    @property
    def depths(self) -> list[int]:
        return list(map(int, self.swin_depths.split(",")))

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


QUICK: dict[str, Any] = QUICK_MATCHING | {"max_frames": 8, "batch_size": 32, "swin_width": 64}
QUICK |= {"visual_token_weight": 0.1, "contrastive_weight": 1.0, "patch_size": 16, "pixel_changes": True}
PRESETS = {
    "tiny": VioletPreset(**TINY | QUICK, layers=2, swin_depths="2,1", image_size=32, codes=64),
    "small": VioletPreset(**SMALL | QUICK, layers=4, swin_depths="2,2,2", image_size=64, codes=1024),
    "base": VioletPreset(),
}


class Violet(VideoFusion, OneStream):
    """An encoded video has a row for each patch of each frame, and then a class vector for each frame."""

    preset: VioletPreset
    masked_stream = "patches"  # which `look` gives a row for each frame
    region_targets = {**VideoFusion.region_targets, "region_feature": "none"}  # noqa: RUF012
    codebook: Tensor  # [codes, a reduced patch]; zeros until it is fitted

    def __init__(
        self, preset: VioletPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        (shape, text), self.area = self.build_text(), preset.grid**2
        self.swin = VideoSwin(
            preset.swin_width,
            preset.depths,
            preset.patch_size,
            preset.grid,
            preset.dropout,
            preset.pixel_changes,
        )
        self.projection = (
            nn.Identity() if self.swin.width == shape.width else Linear(self.swin.width, shape.width)
        )
        self.patch_positions = nn.Embedding(self.area + 1, shape.width)  # the last is the class vector
        self.frame_positions = nn.Embedding(max(preset.max_frames, FRAME_POSITIONS), shape.width)
        self.video_norm, self.dropout = shape.layer_norm(), Dropout(shape.dropout)
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, text)
        self.register_buffer(
            "codebook", torch.zeros(preset.codes, 3 * min(CODED_SIDE, preset.patch_size) ** 2)
        )
        if preset.visual_token_weight:
            wide = 2 * shape.width
            self.token_head = nn.Sequential(Linear(shape.width, wide), nn.ReLU(), Linear(wide, preset.codes))

    # Pixels

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        """The whole picture, in the middle of a black square."""
        side = self.preset.image_size
        height, width = (max(round(side * one / max(pixels.shape[:2])), 1) for one in pixels.shape[:2])
        square, top, left = np.zeros((side, side, 3), np.uint8), (side - height) // 2, (side - width) // 2
        is_fitted = pixels.shape[:2] == (height, width)
        square[top : top + height, left : left + width] = (
            pixels if is_fitted else resize(pixels, width, height)
        )
        return square

    def fit_pixels(self, sample: Callable[[], Visual]) -> None:
        if not self.codebook.any():
            parts = sample()["patches"].values.split(PATCHES_AT_ONCE)
            self.codebook.copy_(centres_of(torch.cat([*map(self._reduced, parts)]), self.preset.codes))

    def codes(self, patches: Tensor) -> Tensor:
        return nearest(self._reduced(patches), self.codebook)

    def _reduced(self, patches: Tensor, side: int = CODED_SIDE) -> Tensor:
        size = self.preset.patch_size
        pictures = patches.view(-1, size, size, 3).permute(0, 3, 1, 2).float()
        return F.adaptive_avg_pool2d(pictures, min(side, size)).flatten(1)

    # Encoding

    @property
    def target_widths(self) -> dict[str, int]:
        """Where a masked frame is predicted, its features are the colours of its patches."""
        return {"features": 3 * self.area}

    def look(self, visual: Visual) -> Visual:
        patches = visual["patches"]
        (frames, firsts), pixels = frames_in(patches.layout), patches.values
        if len(pixels) != len(firsts) * self.area:  # the blank that stands beside a text
            pixels = take(pixels, firsts.repeat(self.area))
        rows = {"patches": pixels.view(len(firsts), -1)}
        if self.region_heads:
            rows["features"] = self._reduced(pixels, 1).view(len(firsts), -1) / 64 - 2
        return self.as_frames(rows, frames, visual)

    def encode_regions(self, visual: Visual) -> Stream:
        frames, layout = visual["patches"].layout, self._patches_of(visual["patches"].layout)
        states = self.projection(self.swin(visual["patches"]))
        states = perturbed("images", states.flatten(0, 1), layout).view_as(states)
        places = frames.positions.clip(max=self.frame_positions.num_embeddings - 1)
        # A class vector that began empty would have to learn which patches are its frame's.
        vectors = torch.cat([states, states.mean(1, keepdim=True)], 1) + self.patch_positions.weight
        vectors = self.dropout(
            self.video_norm(vectors + self.frame_positions(on_device_of(states, places))[:, None])
        )
        encoded = join(Stream(vectors[:, :-1].flatten(0, 1), layout), Stream(vectors[:, -1], frames))
        chosen = np.full(len(encoded.values), UNCHOSEN)
        chosen[encoded.layout.heads(layout.lengths)] = np.ravel(frames.marks.get(CHOSEN, UNCHOSEN))
        return encoded.with_marks(**{CHOSEN: chosen})

    def _patches_of(self, frames: Layout) -> Layout:
        return Layout(frames.lengths * self.area)

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        if is_text:
            return encoded
        frames = Layout(encoded.layout.lengths // (self.area + 1))
        patches = take(encoded.values, encoded.layout.heads(frames.lengths * self.area))
        return Stream(patches.unflatten(0, (-1, self.area)).mean(1), frames)

    # Learning

    def losses(
        self, batch: Batch, corrupted: Corrupted, unmasked: Callable[[], Stream] | None = None
    ) -> dict[str, Loss]:
        if not self.wants(batch, "visual_token"):
            return super().losses(batch, corrupted, unmasked)
        # Each pair has masks of its own, and so a copy of its text, which stands after the batch's.
        words, pairs = corrupted.words, corrupted.pairs
        chosen_words, chosen_patches = self.choose_masks(batch, corrupted)
        texts = batch.text.select(pairs.texts)
        where = pairs.texts[texts.layout.owners], texts.layout.positions
        copies = masking.mask_tokens(texts, batch.draws, where, self.tokenizer, chosen_words)
        words = Masked(
            end_to_end(words.stream, copies.stream),
            np.concatenate([words.chosen, chosen_words]),
            torch.cat([words.original, copies.original]),
        )
        frames = replace(corrupted.regions, stream=self.blackened(corrupted.regions.stream, chosen_patches))
        answers = np.concatenate([batch.answers, batch.answers[pairs.texts]])
        pairs = replace(pairs, texts=len(batch.answers) + np.arange(len(pairs.texts)))
        return super().losses(
            replace(batch, answers=answers), Corrupted(words, frames, pairs, corrupted.visual)
        )

    def blackened(self, frames: Stream, chosen: np.ndarray) -> Stream:
        pixels = frames.values.view(len(chosen), -1).masked_fill(
            on_device_of(frames.values, chosen[:, None]), 0
        )
        numbers = np.where(chosen, np.arange(len(chosen)), UNCHOSEN).reshape(-1, self.area)
        return frames.with_values(pixels.view_as(frames.values)).with_marks(**{CHOSEN: numbers})

    @decision
    @torch.no_grad()
    def choose_masks(self, batch: Batch, corrupted: Corrupted) -> tuple[np.ndarray, np.ndarray]:
        """Among the words of the pairs' texts, and among the videos' patches.

        Attention decides which are chosen but not how many, so a loss's count does not depend on the weights.
        """
        pairs, frames, preset = corrupted.pairs, corrupted.visual["patches"], self.preset
        (words, sources), patches = batch.text.layout.select(pairs.texts), self._patches_of(frames.layout)
        chosen = corrupted.words.chosen[sources]
        keys = first_blocks(batch, frames.layout, preset.grid).astype(float)
        is_attended = batch.draws.uniform("attended", batch.places) < preset.attended_share * self.training
        if is_attended.any():
            videos, attended = np.flatnonzero(is_attended), np.flatnonzero(is_attended[pairs.images])
            texts = self.encode_text(batch.text.select(pairs.texts[attended]))
            encoded = self.encode_regions({"patches": frames.select(videos)})
            joined = self.embed(texts, encoded.select(videos.searchsorted(pairs.images[attended])))
            paid = attention_received(self.stack, joined)

            # The first pairs have each video in turn.
            rows, own = patches.select(videos)[1], np.zeros(len(attended), int)
            own[: len(videos)] = patches.lengths[videos]
            keys[rows] = by_weight(
                paid[joined.layout.heads(own)], masking.region_lots(batch, patches, "paid")[rows]
            )

            layout, rows = words.select(attended)
            lots = batch.draws.uniform("paid word", pairs.texts[attended][layout.owners], layout.positions)
            word_keys = by_weight(paid[joined.layout.tails(layout.lengths)], lots)
            word_keys[layout.firsts] = word_keys[layout.lasts] = np.inf
            chosen[rows] = lowest(layout, word_keys, np.bincount(layout.owners, chosen[rows]))
        elif self.training and preset.attended_share:  # under FSDP, every rank must run the layers as often
            attention_received(self.stack, self.encode_text(batch.text.select(batch.places[:1])))
        return chosen, lowest(patches, keys, np.ceil(preset.patch_share * patches.lengths))

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        losses = super().own_losses(batch, corrupted, done)
        if self.wants(batch, "visual_token"):
            states, patches = self.chosen_states(corrupted.pairs, done)
            pixels = take(corrupted.regions.original.view(-1, 3 * self.preset.patch_size**2), patches)
            losses["visual_token"] = classification(self.token_head(states), self.codes(pixels))
        return losses


SYSTEM = Violet

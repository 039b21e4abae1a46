"""MVPTR (Li et al., 2022): words with phrases and regions with tags, first apart and then joined."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, join, on_device_of, one_each, take
from vltk.batches.tags import NO_CLASS, Tagger, best_classes
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.encoders import UNREAD, Stack
from vltk.nn.heads import WordHead
from vltk.objectives.grounding import grounding
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import mask_tokens
from vltk.objectives.nodes import PhraseFinder
from vltk.objectives.pairs import Pairs
from vltk.systems.designs import OWN, POSITIONS, Design
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_presets import RegionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.two_streams.laptop import SMALL_REGIONS, TINY_REGIONS


@dataclass(frozen=True)
class MvptrPreset(RegionPreset):
    text_layers: int = 6
    region_layers: int = 6
    layers: int = 6  # the joint ones
    max_tokens: int = 35
    box_code: str = "box6"
    tags: bool = True
    tag_tokens: int = 20  # the most, with their [SEP]
    phrases: bool = True
    most_phrases: int = 5  # of a caption
    phrase_captions: int = 50  # the fewest that have a phrase, for it to get a row
    parsed_captions: int = 200_000  # the most that are parsed to estimate that
    swap_half: bool = False
    negatives: str = "hardest"
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    contrastive_weight: float = 1.0
    tag_weight: float = 1.0
    grounding_weight: float = 1.0
    qa_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.tag_tokens < POSITIONS, f"tag_tokens must be below {POSITIONS}")
        self.require(
            not (self.swap_half and self.grounding_weight),
            "grounding compares an image's true pair with its false one, so it needs swap_half=false",
        )

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")


QUICK: dict[str, Any] = {
    "region_distribution_weight": 0.0,
    "tag_weight": 0.1,
    "parsed_captions": 2000,
    "contrastive_weight": 4.0,
}
PRESETS = {
    "tiny": MvptrPreset(**TINY_REGIONS | QUICK, text_layers=1, region_layers=1, layers=2),
    "small": MvptrPreset(**SMALL_REGIONS | QUICK, text_layers=2, region_layers=2, layers=3),
    "base": MvptrPreset(),
}


class Mvptr(OneStream):
    """An encoded text is its words and then its phrases; an encoded image, a summary and its regions."""

    preset: MvptrPreset

    def __init__(
        self, preset: MvptrPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, features = self.build_text_embedder(), data.widths["features"]
        self.standardise, self.region_embedder = preset.region_input(shape, features)
        self.text_stack = Stack(shape, preset.text_layers)
        self.region_stack = Stack(shape, preset.region_layers)
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, self.text_design)
        self.tagger = Tagger(tokenizer, data.classes, preset.tag_tokens) if preset.tags else None
        has_tag_head = preset.tags and preset.tag_weight
        self.tag_head = WordHead(shape, self.text_design.vocabulary) if has_tag_head else None
        self.phrase_finder = PhraseFinder(list(map(tuple, data.phrases)), tokenizer)
        self.phrase_table = (
            nn.Embedding(len(data.phrases), shape.width) if preset.phrases and data.phrases else None
        )
        self.idle |= {
            name for name, part in (("tag", self.tag_head), ("grounding", self.phrase_table)) if not part
        }

    def encode_text(self, text: Stream) -> Stream:
        vectors, embedder = self.text_embedder(text), self.text_embedder
        if self.phrase_table:
            phrases = self.phrases_of(text)
            rows = embedder.finish(self.phrase_table(phrases.values), torch.zeros_like(phrases.values))
            vectors = join(vectors, phrases.with_values(rows))
            vectors = vectors.with_marks(
                phrase=vectors.layout.positions >= text.layout.lengths[vectors.layout.owners]
            )
        return vectors.with_values(self.text_stack(vectors))

    def phrases_of(self, text: Stream) -> Stream:
        """They are looked for in the tokens as they stand, so none gives a masked word away."""
        ids = text.values.cpu().numpy()
        tokens, begins = ids.tolist(), (~self.tokenizer.continues(ids)).tolist()
        bounds, most = pairwise(text.layout.offsets.tolist()), self.preset.most_phrases
        found = (self.phrase_finder.find(tokens[start:stop], begins[start:stop]) for start, stop in bounds)
        return Stream.pack([np.array(own[:most], np.int64) for own in found]).to(text.values.device)

    def encode_regions(self, visual: Visual) -> Stream:
        """The tags inform the regions, and go no further."""
        tagged, lengths = self._with_tags(self.tags_of(visual), visual)
        kept = np.union1d(tagged.layout.firsts, tagged.layout.tails(lengths))
        return Stream(self.region_stack(tagged, kept), Layout(1 + lengths))

    def tags_of(self, visual: Visual) -> Stream:
        features = visual["features"]
        tags = one_each(torch.full((len(features.layout),), self.tokenizer.start_id))
        if self.tagger:
            classes = np.where(features.layout.marks.get("chosen", False), NO_CLASS, best_classes(visual))
            tags = join(tags, self.tagger(classes, features.layout))
        return tags.to(features.values.device)

    def _with_tags(self, tags: Stream, visual: Visual) -> tuple[Stream, np.ndarray]:
        """The region stack's input, and how many rows of each image are regions."""
        embedder, regions = self.text_embedder, self.region_embedder(visual["features"], visual["boxes"])
        vectors = embedder.words(tags.values) + embedder.positions(
            on_device_of(tags.values, tags.layout.positions)
        )
        segments = embedder.segments_of(tags.with_marks(segment=np.ones(len(tags.values))))
        return join(tags.with_values(embedder.finish(vectors, segments)), regions), regions.layout.lengths

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        return take(encoded.values, encoded.layout.firsts)

    def writer(self) -> None:
        """The joint stack does not read plain embeddings, so it cannot write alone."""

    def choose_pairs(self, batch: Batch, visual: Visual) -> Pairs:
        if self.wants(batch, "grounding"):
            batch = replace(batch, objectives=frozenset(["matching"]))
        return super().choose_pairs(batch, visual)

    def own_rows(self, batch: Batch, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        if not self.wants(batch, "grounding"):
            return UNREAD, UNREAD
        return np.flatnonzero(texts.layout.marks["phrase"]), np.flatnonzero(images.layout.positions)

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        losses, pairs, texts = {}, corrupted.pairs, done.texts.layout
        if self.wants(batch, "grounding"):
            phrases = Stream(done.words, Layout(np.bincount(texts.owners, texts.marks["phrase"])))
            regions = Stream(done.regions, Layout(done.images.layout.lengths[pairs.images] - 1))
            losses["grounding"] = grounding(batch, phrases, regions, pairs)
        if self.tag_head and self.wants(batch, "tag"):
            tags = self.tags_of(corrupted.visual)
            where = batch.places[tags.layout.owners], POSITIONS + tags.layout.positions  # past any word's
            chosen = batch.draws.uniform("word", *where) < self.preset.word_share
            chosen[tags.layout.firsts] = chosen[tags.layout.lasts] = False
            masked = mask_tokens(tags, batch.draws, where, self.tokenizer, chosen)
            tagged, _ = self._with_tags(masked.stream, corrupted.visual)
            states = self.region_stack(tagged, tagged.layout.heads(tags.layout.lengths)[chosen])
            logits = self.tag_head(states, self.text_embedder.words)
            losses["tag"] = classification(logits, take(tags.values, np.flatnonzero(chosen)))
        return losses


SYSTEM = Mvptr

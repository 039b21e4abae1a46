"""OPT (Liu et al., 2021): words, regions and sound in one encoder, with decoders of text and of codes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join, on_device_of, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.writers import following, preceding
from vltk.nn.embedders import Standardiser
from vltk.nn.encoders import UNREAD
from vltk.nn.layers import Linear, Shape
from vltk.nn.places import sines
from vltk.objectives.losses import Loss, classification, regression
from vltk.objectives.masking import region_lots
from vltk.objectives.pairs import wrong_texts
from vltk.systems.designs import OWN, Design
from vltk.systems.generative.base import GenerativePreset, emptied
from vltk.systems.generative.decoders import EncoderDecoder
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes
from vltk.systems.system import DataShape

AUDIO, CODES = "audio.features", "codes.codes"
TEXT, IMAGE, SOUND = range(3)
# The five cases of a sample, as which of its text, image and sound are another's.
SWAPPED = np.array([[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1]], bool)
ALL_MATCH, OTHER_TEXT, NONE_MATCH = 0, 2, 4
AUDIO_TEMPERATURE = 0.1


@dataclass(frozen=True)
class OptPreset(GenerativePreset, BertPreset):
    decoder_layers: int = 6
    max_tokens: int = 60
    learning_rate: float = 5e-5
    box_code: str = "box7"
    audio_share: float = 0.15  # of the rows of sound, which are masked
    drop_share: float = 0.3  # the chance that a whole modality is left out
    mlm_weight: float = 1.0
    region_feature_weight: float = 1.0
    region_class_weight: float = 1.0
    audio_feature_weight: float = 1.0
    audio_contrast_weight: float = 1.0
    text_rebuilding_weight: float = 1.0
    image_rebuilding_weight: float = 1.0
    sample_matching_weight: float = 1.0


ODDS = "sample_matching:20,text_rebuilding:6,image_rebuilding:6,audio_feature:3,audio_contrast:3"
SHORT_RUN: dict[str, Any] = {"one_objective": True, "objective_odds": ODDS}
PRESETS = sizes(OptPreset(), **SHORT_RUN, decoder_layers=2) | {"base": OptPreset()}


class CodeDecoder(nn.Module):
    def __init__(self, shape: Shape, depth: int, codes: int) -> None:
        super().__init__()
        self.codes, self.norm = nn.Embedding(codes + 1, shape.width), shape.layer_norm()  # and a start
        self.decoder, self.head = Decoder(shape, depth), Linear(shape.width, codes)

    def forward(self, memory: Stream, codes: Stream) -> Loss:
        starts = codes.values.new_full((len(codes.layout), 1), self.head.out_features)
        framed = join(one_each(starts), codes)
        framed = framed.with_values(framed.values[:, 0].long())
        read = preceding(framed)
        vectors = self.norm(self.codes(read.values) + _positions(read, self.codes.embedding_dim))
        return classification(self.head(self.decoder(read.with_values(vectors), memory)), following(framed))


class Opt(EncoderDecoder, RegionBert):
    """An encoded image begins with the rows of its sound, if it has any. They have the mark `sound`."""

    preset: OptPreset
    segments = 3
    captioning_losses = ("caption", "text_rebuilding")

    def __init__(
        self, preset: OptPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape = self.text_design.shape(preset.width, preset.heads, preset.dropout)
        self.decoder, self.audio_heads = Decoder(shape, preset.decoder_layers), nn.ModuleDict()
        if width := data.widths.get(AUDIO):
            self.standardise_audio, self.audio_norm = Standardiser(width, root=False), shape.layer_norm()
            self.audio = Linear(width, preset.width)
            for name in filter(self.weight, ("audio_feature", "audio_contrast")):
                self.audio_heads[name] = Linear(preset.width, width)
        self.idle |= {"audio_feature", "audio_contrast"} - {*self.audio_heads}
        if CODES in data.widths and preset.image_rebuilding_weight:
            self.code_decoder = CodeDecoder(shape, preset.decoder_layers, data.codes)
        else:
            self.idle.add("image_rebuilding")
        self.judges_samples = preset.sample_matching_weight > 0
        if self.judges_samples:
            self.case_head, self.needs_spare_images = Linear(preset.width, len(SWAPPED)), True
            self.ranks_by = "logit that all match" + " + contrastive logit" * self.has_vectors

    def fit_features(self, sample: Tensor) -> None:
        self.standardise.fit(sample)

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        super().fit_videos(sample, code_vectors)
        if AUDIO in sample and len(heard := _heard(sample[AUDIO]).values):
            self.standardise_audio.fit(heard)

    def look(self, visual: Visual) -> Visual:
        seen = {name: stream for name, stream in super().look(visual).items() if name != AUDIO}
        if AUDIO in visual and AUDIO in self.data.widths:
            audio = _heard(visual[AUDIO])
            seen[AUDIO] = audio.with_values(self.standardise_audio(audio.values, self.audio.weight.dtype))
        return seen

    def encode_regions(self, visual: Visual) -> Stream:
        images = self.region_embedder(*self.regions(visual), self.segment(IMAGE))
        sounds = np.zeros(len(images.layout), np.int64)
        if audio := visual.get(AUDIO):
            vectors = self.audio(audio.values) + _positions(audio, self.preset.width) + self.segment(SOUND)
            images, sounds = join(audio.with_values(self.audio_norm(vectors)), images), audio.layout.lengths
        return images.with_marks(sound=images.layout.positions < sounds[images.layout.owners])

    def mentions(self, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        words, regions = super().mentions(texts, images)
        return words, regions + _sounds(images)[texts.layout.owners[words]]

    def match_scores(self, texts: Stream, images: Stream) -> Tensor:
        if not self.judges_samples:
            return super().match_scores(texts, images)
        return self._case_logits(texts, images)[:, ALL_MATCH]

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        if name == "sample_matching":
            return self._sample_matching(batch, images)
        if name in self.audio_heads:
            return self._masked_audio(name, batch, visual)
        if name == "text_rebuilding":
            text = batch.text.select(batch.places)
            states = self.decode(self.remainder(batch, images), text)
            return classification(self.own_writer.logits(states), following(text))
        if name == "image_rebuilding" and CODES in visual:
            return self.code_decoder(self.remainder(batch, images), visual[CODES])
        if name == "image_rebuilding":  # in data that the model is only scored on
            return Loss(images.values.new_zeros(()), 0)
        return super().generative_loss(name, batch, visual, images)

    def dropped(self, batch: Batch, images: Stream) -> np.ndarray:
        """[part, modalities]. One of those that a sample has is always kept."""
        lots = batch.draws.uniform("modality", batch.places[:, None], np.arange(3))
        lots[_sounds(images) == 0, SOUND] = -1
        return (lots < self.preset.drop_share) & (lots < lots.max(1, keepdims=True))

    def remainder(self, batch: Batch, images: Stream) -> Stream:
        """The encoder's states for the modalities that are not dropped. A text that stays has its masks."""
        dropped, layout = self.dropped(batch, images), images.layout
        text = emptied(self.mask_words(batch).stream.select(batch.places), dropped[:, TEXT], but_first=True)
        is_dropped = dropped[layout.owners, np.where(layout.marks["sound"], SOUND, IMAGE)]
        return self.memory(images.only(~is_dropped), text)

    def samples(self, batch: Batch, images: Stream) -> tuple[Stream, Stream, np.ndarray]:
        """The tokens, encoded images and cases of each true sample, then of each with a part swapped."""
        count, (wrong, has_wrong) = len(batch.places), wrong_texts(batch)
        cases = 1 + batch.draws.below(len(SWAPPED) - 1, "case", batch.places)
        spare = self.encode_images(batch.spare) if _sounds(images).any() else images
        # Silence in place of a sound would look like a true sample that has none.
        heard = np.flatnonzero(_sounds(spare))
        cases = np.where(_sounds(images) == 0, NONE_MATCH, cases if len(heard) else OTHER_TEXT)
        owners = np.append(np.arange(count), np.flatnonzero(has_wrong))
        cases = np.append(np.full(count, ALL_MATCH), cases[has_wrong])
        text = batch.text.select(np.where(SWAPPED[cases, TEXT], wrong[owners], batch.places[owners]))
        if not len(heard):
            return text, images.select(owners), cases
        donors = heard[batch.draws.below(len(heard), "donor", batch.places[owners])]
        # A silent sample stays silent, or the sound's presence would tell.
        swapped = SWAPPED[cases] & (_sounds(images)[owners] > 0)[:, None]
        parts = []
        for modality in (SOUND, IMAGE):
            for source, is_other in ((images.select(owners), False), (spare.select(donors), True)):
                is_wanted = (swapped[:, modality] == is_other)[source.layout.owners]
                parts.append(source.only(is_wanted & (source.layout.marks["sound"] == (modality == SOUND))))
        return text, join(*parts), cases

    def _sample_matching(self, batch: Batch, images: Stream) -> Loss:
        text, shown, cases = self.samples(batch, images)
        logits = self._case_logits(self.text_embedder(text), shown)
        targets = on_device_of(logits, np.eye(len(SWAPPED), dtype=np.float32)[cases])
        return Loss(F.binary_cross_entropy_with_logits(logits, targets, reduction="sum"), len(cases))

    def _case_logits(self, texts: Stream, images: Stream) -> Tensor:
        """In fp32, where a ranking is not full of ties."""
        first = self.meet(texts, images, texts.layout.firsts, UNREAD)[0]
        return F.linear(first.float(), self.case_head.weight.float(), self.case_head.bias.float())

    def _masked_audio(self, name: str, batch: Batch, visual: Visual) -> Loss:
        """A masked row's features are regressed, or told from the other rows of its own sound."""
        if not (audio := visual.get(AUDIO)):  # in data that the model is only scored on
            return Loss(self.audio.weight.new_zeros(()), 0)
        chosen = region_lots(batch, audio.layout, "sound") < self.preset.audio_share
        blanked = audio.values.masked_fill(on_device_of(audio.values, chosen[:, None]), 0)
        images = self.encode_regions(visual | {AUDIO: audio.with_values(blanked)})
        texts, rows = self.text_embedder(batch.text.select(batch.places)), np.flatnonzero(chosen)
        states = self.meet(texts, images, UNREAD, np.flatnonzero(images.layout.marks["sound"])[rows])[1]
        predicted = self.audio_heads[name](states)
        if name == "audio_feature":
            return regression(predicted, take(audio.values, rows), len(rows), "squared")
        cosines = F.normalize(predicted.float()) @ F.normalize(audio.values.float()).T
        is_foreign = on_device_of(cosines, audio.layout.owners[rows, None] != audio.layout.owners)
        logits = (cosines / AUDIO_TEMPERATURE).masked_fill(is_foreign, -torch.inf)
        return Loss(F.cross_entropy(logits, on_device_of(logits, rows), reduction="sum"), len(rows))


def _heard(audio: Stream) -> Stream:
    """Without the row of zeros that stands for a missing sound."""
    return audio.only(audio.values.any(1).cpu().numpy())


def _sounds(images: Stream) -> np.ndarray:
    """How many rows of sound each encoded image has."""
    return np.bincount(images.layout.owners[images.layout.marks["sound"]], minlength=len(images.layout))


def _positions(stream: Stream, width: int) -> Tensor:
    return sines(on_device_of(stream.values, stream.layout.positions[:, None]), width)


SYSTEM = Opt

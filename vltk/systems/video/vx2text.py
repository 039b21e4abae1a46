"""VX2TEXT (Lin et al., 2021): each stream becomes the names of classes, from which T5 writes the answer.

Its one loss is `reconstruction`, of a text that is dropped whole: it captions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.frames import pooled
from vltk.batches.loader import Batch
from vltk.batches.spelling import writable
from vltk.batches.streams import Layout, Stream, join, on_device_of, origins_of, take
from vltk.batches.subtitles import SUBTITLES
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.embedders import Standardiser
from vltk.nn.encoders import UNREAD
from vltk.nn.layers import Shape
from vltk.nn.perturbation import perturbed
from vltk.nn.t5 import T5, T5Shape, WordEmbedder
from vltk.nn.tokenising import ClassTokeniser
from vltk.objectives.likelihood import log_likelihoods, next_tokens
from vltk.objectives.losses import Loss
from vltk.systems.designs import OWN, POSITIONS, Design, TextDesign
from vltk.systems.presets import Socket, off, same_names
from vltk.systems.system import DataShape, Fused
from vltk.systems.video.base import VideoFusion
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO, VideoPreset
from vltk.systems.video.t5_writer import T5Writer

NAME_TOKENS = 16  # the most in a class's name
WORD_SCALE = 0.15  # of a random T5's embeddings. No norm follows them, and the layers would drown BERT's
FIRST_GAIN = 0.25  # of a random classifier, whose first choices should be easy to overturn
TOKEN = "token"  # the mark with an encoded text's ids
ORDER, IS_FRAME = "order", "is_frame"  # the marks of an encoded video, which T5 reads in the order of time


@dataclass(frozen=True)
class Vx2textPreset(VideoPreset):
    layers: int = 12  # of the encoder, and of the decoder
    classes: int = 400  # of a stream whose classes are not stored
    frame_tokens: int = 12
    learned_tokens: int = off(0)  # of those after one, how many are of learned classes beside stored ones
    joined_tokens: int = 6  # for each frame, of each stream that is joined
    noise: float = 1.0
    temperature: float = 1.0  # of the relaxation; 0 is none
    subtitles: bool = True
    max_frames: int = 16
    batch_size: int = 48
    pooler: str = "first"
    text_drop_share: float = 1.0
    reconstruction_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.pooler == "first", "VX2TEXT pools its decoder's first state, so pooler must be first"
        )

    @property
    def reads_subtitles(self) -> bool:
        return self.subtitles

    @property
    def reads_class_names(self) -> bool:
        return True

    @property
    def sockets(self) -> dict[str, Socket]:
        sizes = same_names("width", "heads", "layers", "tokenizer")
        return {"text_tower": Socket({"embedder": "text_embedder", "t5": "t5"}, sizes)}


# The classes of a backbone for images say nothing of motion, so most tokens here are of learned ones.
FEW: dict[str, Any] = {"classes": 128, "frame_tokens": 4, "learned_tokens": 3, "joined_tokens": 1}
FEW |= {"noise": 0.05, "temperature": 0.5}
PRESETS = {
    "tiny": Vx2textPreset(**TINY_VIDEO | FEW, layers=2),
    "small": Vx2textPreset(**SMALL_VIDEO | FEW, layers=4),
    "base": Vx2textPreset(),
}


class Source(NamedTuple):
    """What one tokeniser reads, and what it makes of each frame."""

    stream: str
    tokens: int
    changes: bool
    is_named: bool = False


class Vx2text(VideoFusion):
    """An encoded video has its subtitles and its tokens, and last the likeliest token of each frame."""

    preset: Vx2textPreset
    text_embedder: WordEmbedder  # type: ignore[assignment]

    def __init__(
        self, preset: Vx2textPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        own = TextDesign(
            norm="pre", eps=1e-6, activation="relu", vocabulary=tokenizer.size, positions=POSITIONS
        )
        self.text_design = text = design.text or own
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = WordEmbedder(shape.width, text.vocabulary)
        self.t5 = T5(T5Shape(**vars(shape)), preset.layers)
        self.standardise = Standardiser(self.feature_width, preset.root_features)
        self.names = None
        if data.classes and data.widths.get("classes") == len(data.classes):
            self.names = tokenizer.encode(data.classes, NAME_TOKENS + 2)
        self.tokenisers, self.unnamed, self.sources = nn.ModuleList(), nn.ModuleDict(), self._sources()
        for at, source in enumerate(self.sources):
            width = data.widths[source.stream] * (1 + source.changes)
            classes = len(data.classes) if source.is_named else preset.classes
            self.tokenisers.append(
                ClassTokeniser(width, classes, source.tokens, preset.noise, preset.temperature)
            )
            if not source.is_named:
                self.unnamed[str(at)] = nn.Embedding(classes, shape.width)
        self.build_heads(shape, text)
        self.ranks_by = " + ".join(filter(None, ["likelihood", self.ranks_by]))
        self.describes = bool(preset.reconstruction_weight)

    def _sources(self) -> list[Source]:
        preset, changes = self.preset, self.preset.frame_changes
        own = [Source("features", preset.frame_tokens, changes, is_named=bool(self.names))]
        if self.names and (learned := min(preset.learned_tokens, preset.frame_tokens - 1)):
            named = Source("features", preset.frame_tokens - learned, changes=False, is_named=True)
            own = [Source("features", learned, changes), named]
        joined = (name for name in self.feature_streams if name != "features")
        return own + [Source(name, preset.joined_tokens, changes) for name in joined]

    def build_decoder(self, shape: Shape) -> None:
        """T5 has its own."""

    @torch.no_grad()
    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        super().fit_videos(sample, code_vectors)
        words, features = self.text_embedder.words.weight, self.look(sample)["features"]
        if not self.design.text:
            words.normal_(std=WORD_SCALE)
            self.t5.encoder_distances.favour_neighbours()
        for at, source in enumerate(self.sources):
            tokeniser = cast(ClassTokeniser, self.tokenisers[at])
            if source.is_named:
                scores = pooled(sample["classes"], features.layout)
                tokeniser.fit(self._by_stream(features.values)["features"], scores)
                continue
            tokeniser.classifier.weight.mul_(FIRST_GAIN)
            table = self.class_embeddings(at)
            if self.design.text:  # so that they are on T5's scale
                table.copy_(take(words, np.resize(np.array(writable(self.tokenizer)), len(table))))
            else:
                table.normal_(std=WORD_SCALE)

    def _by_stream(self, features: Tensor) -> dict[str, Tensor]:
        names = self.feature_streams
        return dict(zip(names, features.split([self.data.widths[name] for name in names], 1), strict=True))

    # Encoding

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text).with_marks(**{TOKEN: text.values.cpu().numpy()})

    def class_embeddings(self, source: int) -> Tensor:
        """A class is the mean of the language model's embeddings of its name."""
        if str(source) in self.unnamed or not self.names:
            return cast(nn.Embedding, self.unnamed[str(source)]).weight
        layout, words = self.names.layout, self.text_embedder.words
        is_inside = (layout.positions > 0) & (layout.positions < (layout.lengths - 1).clip(2)[layout.owners])
        pieces = self.names.only(is_inside).to(words.weight.device)
        return pieces.with_values(words(pieces.values)).mean()

    def encode_regions(self, visual: Visual) -> Stream:
        frames = visual["features"].layout
        streams, each = self._by_stream(perturbed("images", visual["features"].values, frames)), []
        for at, source in enumerate(self.sources):
            part = streams[source.stream]
            if source.changes:
                before = take(part, np.arange(len(part)) - (frames.positions > 0))
                part = torch.cat([part, part - before], 1)
            each.append(self.tokenisers[at](part, self.class_embeddings(at)))
        tokens = torch.cat(each, 1)  # [frames, count, width]
        count = tokens.shape[1]
        parts = [Stream(tokens[:, rank], frames) for rank in reversed(range(count))]
        order = [frames.positions * count + rank for rank in reversed(range(count))]
        if self.preset.subtitles and (said := visual.get(SUBTITLES)):
            parts.insert(0, said.with_values(self.text_embedder.words(said.values)))
            order.insert(0, said.layout.positions - len(said.values))
        places = join(
            *(part.with_values(torch.from_numpy(own)) for part, own in zip(parts, order, strict=True))
        )
        marks = places.values.numpy()
        return join(*parts).with_marks(**{ORDER: marks, IS_FRAME: (marks >= 0) & (marks % count == 0)})

    def read(self, texts: Stream, videos: Stream) -> tuple[Stream, np.ndarray]:
        """The encoder's states of each text and then its video, and where each row of the videos is."""
        order = np.lexsort((videos.layout.marks[ORDER], videos.layout.owners))
        in_order = videos.with_values(take(videos.values, order)).with_marks(**origins_of([videos], order))
        memory = self.t5.encode(join(texts, in_order))
        return memory, memory.layout.tails(videos.layout.lengths)[order.argsort()]

    def tokens_for(self, like: Stream, *ids: int) -> Stream:
        """The same text for each sequence."""
        count = len(like.layout)
        return Stream(on_device_of(like.values, np.tile(ids, count)), Layout([len(ids)] * count))

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        memory, video_rows = self.read(texts, images)
        first = self.t5.decode(self.text_embedder(self.tokens_for(texts, self.tokenizer.start_id)), memory)
        words = memory.layout.heads(texts.layout.lengths)[word_rows]
        return Fused(first, take(memory.values, words), take(memory.values, video_rows[region_rows]))

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        if is_text:
            return self.t5.encode(encoded)
        memory, rows = self.read(encoded.only(np.zeros(len(encoded.values), bool)), encoded)
        return encoded.with_values(take(memory.values, rows)).only(encoded.layout.marks[IS_FRAME])

    # Writing

    def rebuilder(self) -> None:
        return None

    def writer(self) -> T5Writer:
        return T5Writer(self)

    def match_scores(self, texts: Stream, images: Stream) -> Tensor:
        """How likely a text is or, of a pair of texts, the second as the answer to the first."""
        layout, writer = texts.layout, self.writer()
        tokens = texts.with_values(on_device_of(texts.values, layout.marks[TOKEN]))
        if "segment" in layout.marks and (is_answer := layout.marks["segment"] == 1).any():
            memory = writer.after(tokens.only(~is_answer)).memory(images)
            tokens = join(self.tokens_for(texts, self.tokenizer.start_id), tokens.only(is_answer))
        else:  # a video that is in many pairs is read once
            numbers = (
                images.copies_of[1][images.layout.firsts] if images.copies_of else np.arange(len(layout))
            )
            _, distinct, places = np.unique(numbers, return_index=True, return_inverse=True)
            memory = writer.memory(images.select(distinct)).select(places)
        return log_likelihoods(writer, writer.decode(memory, tokens), tokens) + super().match_scores(
            texts, images
        )

    def all_losses(self, batch: Batch, visual: Visual, wanted: set[str]) -> dict[str, Loss]:
        losses = super().all_losses(batch, visual, wanted - {"reconstruction"})
        if "reconstruction" in wanted:
            writer = self.writer().after(self.to_rebuild(batch))
            losses["reconstruction"] = next_tokens(
                writer, self.encode_regions(visual), batch.text.select(batch.places)
            )
        return losses


SYSTEM = Vx2text

"""M3P (Ni et al., 2021): regions, and then words in any language, along one run of positions.

Its code-switching is the setting `dictionary`, which any system can take.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vltk.batches.streams import Stream, join, on_device_of
from vltk.batches.visuals import Visual
from vltk.nn.perturbation import perturbed
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes
from vltk.systems.specialised.laptop import EVERY_WORD


@dataclass(frozen=True)
class M3pPreset(BertPreset):
    tokenizer: str = "FacebookAI/xlm-roberta-base"
    max_tokens: int = 128
    batch_size: int = 1024
    box_code: str = "box5"
    region_class_weight: float = 1.0
    region_feature_weight: float = 1.0


class M3p(RegionBert):
    preset: M3pPreset

    def encode_text(self, text: Stream) -> Stream:
        """Only the words, since their positions follow the regions'."""
        return text.with_values(perturbed("text", self.text_embedder.words(text.values), text.layout))

    def encode_regions(self, visual: Visual) -> Stream:
        features, boxes = self.regions(visual)
        return self.region_embedder(features, boxes, self._positions(features.layout.positions))

    def embed(self, texts: Stream, images: Stream) -> Stream:
        return join(images, self._placed(texts, images.layout.lengths[texts.layout.owners]))

    def alone(self, encoded: Stream, is_text: bool) -> Stream:
        return self._placed(encoded, 0) if is_text else encoded

    def _placed(self, texts: Stream, before: np.ndarray | int) -> Stream:
        embedder, vectors = self.text_embedder, texts.values + self._positions(before + texts.layout.places)
        return texts.with_values(embedder.finish(vectors, embedder.segments_of(texts)))

    def _positions(self, places: np.ndarray) -> Tensor:
        table = self.text_embedder.positions
        return table(on_device_of(table.weight, places.clip(max=table.num_embeddings - 1)))


PRESETS = sizes(M3pPreset(), **EVERY_WORD, region_class_weight=0.1, region_feature_weight=0.1)
SYSTEM = M3p

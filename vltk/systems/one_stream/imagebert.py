"""ImageBERT (Qi et al., 2020): regions share a segment and a position, and the corpora come in stages."""

from dataclasses import dataclass

from vltk.batches.streams import Stream
from vltk.batches.visuals import Visual
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes


@dataclass(frozen=True)
class ImageBertPreset(BertPreset):
    max_tokens: int = 44
    epochs: int = 17
    box_code: str = "box5"
    region_class_weight: float = 1.0
    region_feature_weight: float = 1.0


class ImageBert(RegionBert):
    def encode_regions(self, visual: Visual) -> Stream:
        position = self.text_embedder.positions.weight[-1]  # the one that a word is least likely to have
        return self.region_embedder(*self.regions(visual), self.segment(1) + position)


PRESETS = sizes(ImageBertPreset(), region_class_weight=0.1, region_feature_weight=0.1)
SYSTEM = ImageBert

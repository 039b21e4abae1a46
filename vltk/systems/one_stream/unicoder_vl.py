"""Unicoder-VL (Li et al., 2020): the plain case, whose masked losses count only where the pair matches."""

from dataclasses import dataclass

from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes


@dataclass(frozen=True)
class UnicoderPreset(BertPreset):
    max_tokens: int = 44
    batch_size: int = 192
    warmup: float = 0.1
    box_code: str = "box5"
    region_class_weight: float = 1.0


class Unicoder(RegionBert):
    segments = 1


PRESETS = sizes(UnicoderPreset(), region_class_weight=0.1)
SYSTEM = Unicoder

"""CogView (Ding et al., 2021): a norm at both ends of every sublayer keeps a deep stack's values small."""

from dataclasses import dataclass

from vltk.systems.painting.base import sizes
from vltk.systems.painting.both_ways import BothWays, BothWaysPreset


@dataclass(frozen=True)
class CogViewPreset(BothWaysPreset):
    width: int = 2560
    heads: int = 40
    layers: int = 48
    max_tokens: int = 64
    batch_size: int = 6144
    learning_rate: float = 3e-4
    beta2: float = 0.95
    weight_decay: float = 0.04
    warmup: float = 0.02


class CogView(BothWays):
    norm = "sandwich"


PRESETS = sizes(CogViewPreset(), next_word_weight=0.25, next_code_weight=0.75)
SYSTEM = CogView

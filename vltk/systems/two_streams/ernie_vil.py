"""ERNIE-ViL (Yu et al., 2021): ViLBERT, taught to recover a caption's objects, attributes and relations."""

from dataclasses import dataclass, replace

from vltk.systems.two_streams.vilbert import SIZES, Vilbert, VilbertPreset


@dataclass(frozen=True)
class ErnieVilPreset(VilbertPreset):
    node_share: float = 0.3
    predict_mismatched: bool = False


PRESETS = {size: ErnieVilPreset(**settings) for size, settings in SIZES.items()}
PRESETS["large"] = replace(PRESETS["base"].enlarged(), region_heads=16, region_widening=4)
SYSTEM = Vilbert

"""VinVL's Oscar+ (Zhang et al., 2021): it must tell swapped tags from a swapped caption."""

from vltk.systems.one_stream.base import sizes
from vltk.systems.one_stream.oscar import Oscar, OscarPreset


class OscarPlus(Oscar):
    match_classes = 3


PRESETS = sizes(
    OscarPreset(batch_size=1024, warmup=0.0, clip_norm=10.0, region_norm=True, tag_swap_share=0.5)
)
SYSTEM = OscarPlus

"""VILLA (Gan et al., 2020): UNITER under the adversarial training of `vltk.train.adversarial`."""

from vltk.systems.one_stream.base import sizes
from vltk.systems.one_stream.uniter import SHORT_RUN, Uniter, UniterPreset

# The published step is lost in the rounding of a small model's larger vectors.
PRESETS = sizes(
    UniterPreset(adversarial_steps=3),
    **SHORT_RUN,
    adversarial_steps=2,
    adversarial_text=0.02,
    adversarial_images=0.2,
)
SYSTEM = Uniter

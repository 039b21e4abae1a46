from hypothesis import example, given
from hypothesis import strategies as st
from transformers.image_transforms import get_size_with_aspect_ratio

from vltk.features.preprocessing import Preprocessing

PUBLISHED = Preprocessing(800, 1333, (0.5,) * 3, (0.5,) * 3)


@given(st.integers(20, 3000), st.integers(20, 3000), st.sampled_from([(800, 1333), (320, 533), (128, 213)]))
@example(800, 1333, (800, 1333))
@example(799, 1334, (800, 1333))
@example(500, 500, (800, 1333))
def test_sizes_are_those_of_transformers(height, width, limits):
    expected = get_size_with_aspect_ratio((height, width), *limits)
    assert PUBLISHED.with_short_side(limits[0]).resized((height, width)) == expected


def test_a_sliver_keeps_one_line_of_pixels():
    assert PUBLISHED.resized((2, 8000)) == (1, 1333)

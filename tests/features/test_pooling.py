import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from vltk.features.pooling import pool_boxes


@given(st.integers(1, 42), st.integers(1, 42), st.integers(0, 1000))
def test_pooling_is_the_mean_of_roi_align(height, width, seed):
    generator = torch.Generator().manual_seed(seed)
    maps = torch.randn(2, height, width, 5, generator=generator)
    corners = torch.rand(2, 9, 2, 2, generator=generator).sort(dim=2).values
    corners[:, 0] = torch.tensor([[0, 0], [1, 1]])
    boxes = (corners * torch.tensor([width, height])).flatten(2)

    expected = roi_align(maps.permute(0, 3, 1, 2), list(boxes), output_size=7, aligned=True).mean((2, 3))

    torch.testing.assert_close(pool_boxes(maps, boxes).flatten(0, 1), expected, atol=1e-5, rtol=0)


def test_a_box_without_area_takes_the_cell_it_lies_in():
    maps = torch.arange(6.0).view(2, 3, 1)
    torch.testing.assert_close(pool_boxes(maps, torch.tensor([[2.5, 1.5, 2.5, 1.5]])), torch.tensor([[5.0]]))

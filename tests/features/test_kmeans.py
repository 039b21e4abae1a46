import torch
from hypothesis import given
from hypothesis import strategies as st

from vltk.features.kmeans import Tree


def test_the_tree_finds_clusters_within_clusters():
    generator = torch.Generator().manual_seed(0)
    coarse, fine = (
        scale * torch.randn(shape, generator=generator) for scale, shape in ((100, (3, 1, 8)), (5, (3, 3, 8)))
    )
    centres, truth = (coarse + fine).flatten(0, 1), torch.arange(900) % 9
    rows = centres[truth] + 0.05 * torch.randn(900, 8, generator=generator)

    tree = Tree.restored(Tree.fitted(rows, branches=3, levels=2, seed=0, cores=2).tensors())

    codes = tree.codes(rows)
    assert len(set(zip(codes.tolist(), truth.tolist(), strict=True))) == len(codes.unique()) == 9
    assert len(set(zip((codes // 3).tolist(), (truth // 3).tolist(), strict=True))) == 3
    torch.testing.assert_close(
        torch.tensor(tree.tensors()["vectors"])[codes], centres[truth], atol=0.05, rtol=0
    )


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 100))
def test_fewer_distinct_rows_than_branches_each_get_their_own_vector(distinct, levels, seed):
    rows = torch.randn(distinct, 4, generator=torch.Generator().manual_seed(seed)).repeat(2, 1)
    tensors = Tree.fitted(rows, branches=6, levels=levels, seed=seed, cores=1).tensors()
    assert tensors["vectors"].shape == (6**levels, 4)
    torch.testing.assert_close(torch.tensor(tensors["vectors"])[Tree.restored(tensors).codes(rows)], rows)

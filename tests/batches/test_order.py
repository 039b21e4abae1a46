import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vltk.batches.order import BLOCK, WINDOW, Order, batch_examples, steps_per_epoch


def epoch(examples, batch_size, seed=0, number=0):
    steps = steps_per_epoch(examples, batch_size)
    return np.concatenate(
        [batch_examples(examples, batch_size, seed, number * steps + s) for s in range(steps)]
    )


@given(st.integers(2, 3 * WINDOW), st.floats(0.01, 1), st.integers(0, 9))
def test_an_epoch_repeats_nothing_and_leaves_out_less_than_a_batch(examples, share, seed):
    batch_size = max(int(share * examples), 2)
    seen = epoch(examples, batch_size, seed)
    assert len(np.unique(seen)) == len(seen) > examples - batch_size
    assert 0 <= seen.min() <= seen.max() < examples


def test_order_changes_with_the_seed_and_the_epoch_but_not_the_batch_size():
    first = epoch(1000, 10)
    assert np.array_equal(first, epoch(1000, 50))
    assert not np.array_equal(first, epoch(1000, 10, seed=1))
    assert not np.array_equal(first, epoch(1000, 10, number=1))


def test_a_window_reads_runs_of_neighbours_from_all_over_a_large_dataset():
    window = np.sort(batch_examples(10_000_000, WINDOW, 0, 3))
    assert (np.diff(window) > 1).sum() <= WINDOW // BLOCK
    assert np.histogram(window, 10, (0, 10_000_000))[0].min() > WINDOW / 20


@given(
    st.lists(
        st.tuples(st.integers(2, 200), st.floats(0.1, 10), st.sampled_from(["pairs", "texts"])),
        min_size=2,
        max_size=4,
    ),
    st.integers(2, 40),
)
def test_a_mixture_keeps_its_proportions_and_each_input_its_epochs(inputs, batch_size):
    sizes, weights, modalities = zip(*inputs, strict=True)
    order, firsts = Order(sizes, weights, modalities, batch_size, 0), np.cumsum([0, *sizes])
    batches = np.stack([order.batch(step) for step in range(100)])
    owners = firsts.searchsorted(batches, "right") - 1
    assert all(len({modalities[at] for at in batch}) == 1 for batch in owners)
    for at, size in enumerate(sizes):
        drawn = batches[owners == at]
        assert abs(len(drawn) - batches.size * weights[at] / sum(weights)) <= batch_size + len(sizes)
        assert all(len(set(own)) == len(own) for own in np.split(drawn, range(size, len(drawn), size)))


@given(
    st.lists(
        st.tuples(st.integers(1, 150), st.integers(1, 9), st.sampled_from("ab")), min_size=2, max_size=4
    ),
    st.integers(1, 40),
    st.integers(0, 2**63 - 1),
)
def test_any_mixture_has_full_batches_of_one_modality_and_repeats_nothing_early(inputs, batch_size, seed):
    sizes, weights, modalities = zip(*inputs, strict=True)
    order, starts = Order(sizes, weights, modalities, batch_size, seed), np.cumsum([0, *sizes])
    batches = [order.batch(step) for step in reversed(range(30))][::-1]  # a step needs none before it
    for batch in batches:
        assert len(batch) == batch_size
        assert len({modalities[at] for at in starts.searchsorted(batch, "right") - 1}) == 1
    drawn = np.concatenate(batches)
    for start, size, weight in zip(starts, sizes, weights, strict=False):
        own = drawn[(drawn >= start) & (drawn < start + size)]
        assert abs(len(own) - len(drawn) * weight / sum(weights)) <= batch_size + len(inputs)
        assert all(len(set(epoch)) == len(epoch) for epoch in np.split(own, range(size, len(own), size)))

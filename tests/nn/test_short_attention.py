"""The Triton kernel against the padded path: on a GPU, and everywhere in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from vltk.batches.streams import Layout
from vltk.nn.attention import Attention, Grid, Projected, round_rows
from vltk.nn.layers import Shape

HEADS, SIZE = 2, 16


def stream(rng, longest, device, causal=False):
    layout = Layout([1, longest, *rng.integers(1, longest, 3)])
    layout.spans = (layout.positions >= rng.integers(0, 9, 5)[layout.owners]) * causal
    values = round_rows(torch.randn(len(layout.spans), 3 * HEADS * SIZE)).bfloat16()
    return values, Grid(layout, HEADS, torch.device("cpu")), Grid(layout, HEADS, torch.device(device))


def check_against_the_padded_path(device, dtype, tolerance):
    from vltk.nn.short_attention import ShortAttention

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for lengths, causal in [((20,), False), ((64,), True), ((20, 36), False), ((33, 7), False)]:
        values, on_host, on_device = zip(*(stream(rng, n, device, causal) for n in lengths), strict=True)
        exact = [one.float().requires_grad_() for one in values]
        projected = list(map(Projected, exact, on_host))
        expected = Attention(Shape(HEADS * SIZE, HEADS)).mix(projected[0], projected[-1])
        given = [one.to(device, dtype).requires_grad_() for one in values]
        sides = on_device[0].side, on_device[-1].side
        found = ShortAttention.apply(given[0], given[1] if given[1:] else None, *sides, HEADS, 0.0)
        upstream = torch.randn_like(expected).bfloat16()
        ours = [found, *torch.autograd.grad(found, given, upstream.to(found))]
        for one, other in zip(
            ours, [expected, *torch.autograd.grad(expected, exact, upstream.float())], strict=True
        ):
            assert (one.float().cpu() - other).norm() < tolerance * other.norm()


def check_dropout(device, dtype):
    """With equal scores and each key's value a one in its own column, the output is the mask itself."""
    from vltk.nn.short_attention import ShortAttention

    side = Grid(Layout(32 * [SIZE]), HEADS, torch.device(device)).side
    values = torch.zeros(32 * SIZE, 3, HEADS, SIZE)
    values[:, 2] = torch.eye(SIZE).repeat(32, 1)[:, None]
    values = values.flatten(1).to(device, dtype).requires_grad_()
    torch.manual_seed(0)
    first, second = (ShortAttention.apply(values, None, side, side, HEADS, 0.25) for _ in range(2))
    assert SIZE * first.float().mean().item() == pytest.approx(1, abs=0.02)
    lost = first == 0
    assert lost.float().mean().item() == pytest.approx(0.25, abs=0.015)
    for other in (second == 0, lost.roll(1, 0), lost.roll(1, 1), lost.roll(SIZE, 0), lost.roll(SIZE, 1)):
        assert (lost & other).float().mean().item() == pytest.approx(0.25**2, abs=0.008)
    (gradient,) = torch.autograd.grad(first.sum(), values)
    by_key = first.float().view(32, SIZE, HEADS, SIZE).sum(1).mT
    torch.testing.assert_close(
        gradient.float().view(32, SIZE, 3, HEADS, SIZE)[:, :, 2, :, 0], by_key, atol=0.02, rtol=0
    )


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
def test_the_kernel_in_the_interpreter():
    checks = "t.check_against_the_padded_path(*on, 1e-5); t.check_dropout(*on)"
    program = f"import tests.nn.test_short_attention as t; on = 'cpu', t.torch.float32; {checks}"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_the_kernel_on_a_gpu():
    check_against_the_padded_path("cuda", torch.bfloat16, 1e-2)
    check_dropout("cuda", torch.bfloat16)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
@pytest.mark.parametrize(
    "absent", [("asking_gradient", "read_gradient", "causal"), ()], ids=["forward", "back"]
)
def test_the_kernel_compiles_for_an_h100(absent):
    import triton

    from vltk.nn.short_attention import _attend

    constants = dict.fromkeys(absent) | {"RATE": 0.1, "HEADS": 12, "SIZE": 64, "QUERIES": 32, "KEYS": 64}
    types = {"asking_offsets": "*i64", "read_offsets": "*i64", "causal": "*i1", "seed": "i32"}
    signature = {
        name: "constexpr" if name in constants else types.get(name, "*bf16") for name in _attend.arg_names
    }
    source = triton.compiler.ASTSource(_attend, signature, constants)
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert "mma" in kernel.asm["ptx"]
    assert kernel.metadata.shared < 99_000  # what the smallest Ampere card allows

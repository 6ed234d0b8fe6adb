"""Derived kernels get tiles of their own, and do not repeat the loops whose results the launch has saved."""

import functools
import math

import pytest
import torch
from fuzz.derivatives import retiling_small_tiles
from gradients import agree, backward_kernels, filled, launched, randn, text_of
from support.arrays import each
from support.sources import load
from test_yardstick_derivatives import attention_by_torch, kernel
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright import ir
from tilewright.autodiff.placement import grouping, shrinking


def dots_of(kernels):
    """The rows, columns and depth of each, by kernel."""
    dots = ([op for op in each.src.fn.kernel.walk() if isinstance(op, ir.Dot)] for each in kernels)
    return [[(*op.acc.shape, op.a.shape[1]) for op in each] for each in dots]


@pytest.fixture
def on(target, monkeypatch):
    """How to make inputs and launch on the target. It is taken for a GPU that a few programs fill."""
    if target in ("interpreter", "sim:sm_80"):
        pytest.skip("the other targets show as much")
    monkeypatch.setattr(grouping, "BUSY_SHARE", 0)
    monkeypatch.setattr(shrinking, "WITHOUT_PIPELINES", ())
    device, options = ("cuda", {}) if target == "cuda" else ("cpu", {"target": target})
    return functools.partial(randn, dtype=torch.bfloat16, device=device), options | {"num_warps": 8}


def test_a_matmuls_gradients_have_the_tiles_of_its_result(on):
    random, options = on

    def ours(a, b):
        numbers = 200, 272, 240, 240, 1, 272, 1, 272, 1
        return filled(kernel("matmul"), (4,), (200, 272), a, b, numbers=numbers, TM=128, TN=256, TK=64, **options)

    inputs = random(200, 240), random(240, 272)
    agree(ours, torch.matmul, *inputs, tolerance=1e-2)
    assert dots_of(backward_kernels(ours, *inputs)) == [[(128, 256, 64)]] * 2


@each("causal", [False, True])
def test_attention_takes_seven_products_and_transposes_none_of_their_results(on, causal):
    random, options = on

    def ours(q, k, v):
        numbers = 256, math.log2(math.e) / 128**0.5, 128, causal, 128, 128
        return filled(kernel("attention"), (2, 1), q.shape, q, k, v, numbers=numbers, **options)

    inputs = [random(1, 256, 128, seed=at) for at in range(3)]
    agree(ours, functools.partial(attention_by_torch, causal=causal), *inputs, tolerance=2e-2)
    _, of_keys = kernels = backward_kernels(ours, *inputs)
    assert [len(each) for each in dots_of(kernels)] == [3 * (1 + causal), 4 * (1 + causal)]
    assert all(64 in dot for each in dots_of(kernels) for dot in each)
    assert all(isinstance(op.x.op, ir.Load) for op in of_keys.src.fn.kernel.walk() if isinstance(op, ir.Permute))


PRODUCT = """
@tw.differentiable
@tw.jit
def kernel(a, b, out, K):
    i, j, k = tl.arange(0, 8)[:, None], tl.program_id(0) * 8 + tl.arange(0, 8)[None, :], tl.arange(0, 2)
    total = tl.zeros((8, 8), tl.float64)
    for done in range(0, K, 2):
        if {condition}:
            total += tl.dot(tl.load(a + i * 16 + done + k[None, :]), {right})
    tl.store(out + i * 16 + j, total)
"""
RIGHT = "tl.load(b + (done + k)[:, None] * 16 + j)"


@each(
    "right,condition,depth,columns",
    [
        (RIGHT, "True", 8, 8),
        (RIGHT, "True", 12, 4),
        (RIGHT, "True", 6, 2),
        (f"{RIGHT} * (done + k)[:, None]", "True", 8, 8),
        (f"{RIGHT} * k[:, None]", "True", 8, 2),
        (f"{RIGHT} * done", "True", 8, 2),
        (f"tl.where(k[:, None] < done, {RIGHT}, 0)", "True", 8, 2),
        (f"tl.cumsum({RIGHT}, 0)", "True", 8, 2),
        ("tl.load(b + (2 * done + k)[:, None] * 16 + j)", "True", 8, 2),
        (RIGHT, "done % 4 == 0", 16, 2),
        (RIGHT, "(done >= 2 * tl.program_id(0)) & (done < 8 + 2 * tl.program_id(0))", 16, 2),
    ],
)
@retiling_small_tiles()
def test_boxes_are_joined_only_if_a_wider_tile_gives_the_same(right, condition, depth, columns):
    product, b = load(PRODUCT.format(right=right, condition=condition))["kernel"], randn(16, 16)

    def ours(a):
        return filled(product, (2,), (8, 16), a, b, numbers=[depth], target="interpreter")

    assert torch.autograd.gradcheck(ours, randn(8, 16).requires_grad_(), fast_mode=True)
    assert dots_of(backward_kernels(ours, randn(8, 16)))[0][0][:2] == (8, columns)


LOOPED = """
@tw.differentiable
@tw.jit
def kernel(x, out, n):
    x, j, squares = x + tl.program_id(0) * n, tl.arange(0, 4), tl.zeros((4,), tl.float64)
    if {condition}:
        for start in range(0, n, 4):
            piece = tl.load(x + start + j)
            squares += piece * piece
        {statement}
        tl.store(out + tl.program_id(0), tl.sqrt(tl.sum(squares)))
"""
PLAIN = {"condition": "n > 0", "statement": "pass"}


def norms(x, **options):
    return filled(load(LOOPED.format(**PLAIN))["kernel"], (len(x),), len(x), x, numbers=[8], **options)


@each(
    "changes,options,saves",
    [
        ({}, {}, True),
        ({"condition": "tl.load(x) < 100"}, {}, False),
        ({"statement": "tl.device_assert(n > 0)"}, {"debug": True}, False),
        ({}, {"check_bounds": True}, False),
        ({}, {"schedule": "warps=2"}, False),
    ],
)
def test_a_launch_saves_a_loops_results_unless_it_would_lose_something(changes, options, saves):
    looped, x = load(LOOPED.format(**PLAIN | changes))["kernel"], randn(3, 8)
    ours = functools.partial(filled, looped, (3,), 3, numbers=[8], **options)
    agree(ours, lambda x: x.norm(dim=1), x)
    assert text_of(backward_kernels(ours, x)).count(" for ") == 2 - saves
    with launched() as kernels:
        ours(x), ours(x.requires_grad_())
    assert [each.name for each in kernels] == ["kernel", "kernel_saving" if saves else "kernel"]


def test_a_recorded_launch_still_checks_its_assertions():
    looped = load(LOOPED.format(**PLAIN | {"statement": "tl.device_assert(n < 8, 'too long')"}))["kernel"]
    with pytest.raises(tw.KernelError, match="too long"):
        filled(looped, (3,), 3, randn(3, 8).requires_grad_(), numbers=[8], debug=True)


def test_what_is_saved_is_small_and_goes_through_autograds_hooks():
    x, sizes = randn(3, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.clone(), lambda x: x):
        out = norms(x)
    assert sizes == [24, 3]
    for result in out.mul_(1), checkpoint(norms, x, use_reentrant=False):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x / x.norm(dim=1, keepdim=True))
    assert norms(x[:0]).shape == (0,)

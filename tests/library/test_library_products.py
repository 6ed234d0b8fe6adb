from functools import partial

import pytest
from library_checks import assert_near, bf16, compare, f16, f32, f64, random, scattered, torch

from tilewright import kernels
from tilewright.kernels.dense_matmul import multiply
from tilewright.kernels.support.tiling import Machine, Plan, product_plan

F = torch.nn.functional
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize(
    "left, right",
    [
        ((37, 131), (131, 53)),
        ((1, 1), (1, 1)),
        ((0, 5), (5, 3)),
        ((3, 0), (0, 5)),
        ((2, 1, 7, 5), (3, 5, 11)),
        ((2, 7, 5), (5, 3)),
        ((5,), (2, 5, 3)),
        ((7,), (7,)),
    ],
)
def test_matmul_on_awkward_shapes(device, left, right):
    compare(kernels.matmul, torch.matmul, scattered(random(device, *left)), random(device, *right))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bias_and_activation(device, name):
    inputs = random(device, 7, 5), random(device, 5, 11), scattered(random(device, 11))
    compare(partial(kernels.matmul, activation=name), lambda a, b, bias: ACTIVATIONS[name](a @ b + bias), *inputs)


def test_half_precision_matmul_on_every_target(anywhere):
    inputs = (
        random(anywhere, 136, 72, dtype=f16),
        random(anywhere, 88, 72, dtype=f16).T,
        random(anywhere, 88, dtype=f16),
    )
    compare(
        partial(kernels.matmul, activation="silu"), lambda a, b, bias: F.silu(a @ b + bias), *inputs, gradients=False
    )


@pytest.mark.parametrize(
    "left, right, result",
    [(f16, bf16, f32), (torch.float8_e4m3fn, f16, f16), (torch.float8_e4m3fn, torch.float8_e5m2, bf16)],
)
def test_mixed_precision(device, left, right, result):
    a, b, scale = random(device, 40, 160, dtype=left), random(device, 24, 160, dtype=right).T, random(device, dtype=f32)
    got = kernels.matmul(a, b, scale=scale)
    assert got.dtype == result
    assert_near(got, a.double() @ b.double() * scale.double())
    assert kernels.matmul(a, b, out_dtype=f32).dtype == f32


def test_a_split_reduction_applies_the_epilogue_once(anywhere):
    a, b, bias = (
        random(anywhere, 2, 19, 200, dtype=f16),
        random(anywhere, 2, 200, 40, dtype=f16),
        random(anywhere, 40, dtype=f16),
    )
    out = a.new_empty(2, 19, 40)
    multiply(out, a, b, bias, activation="relu", plan=Plan(64, 32, 64, splits=3))
    assert_near(out, F.relu(a.double() @ b.double() + bias.double()))


@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_of_odd_widths(anywhere, transposed):
    a, b = random(anywhere, 1, 72, 64, dtype=f16), random(anywhere, 1, 64, 200, dtype=f16)
    out = a.new_empty(1, 72, 200)
    multiply(out, a, b.mT.contiguous().mT if transposed else b, plan=Plan(128, 144, 64, num_warps=8))
    assert_near(out, a.double() @ b.double())


def test_unaligned_operands_are_padded(anywhere, monkeypatch):
    monkeypatch.setattr("tilewright.kernels.dense_matmul.WORTH_PADDING", 0)
    a, b = random(anywhere, 2, 37, 67, dtype=f16).mT, scattered(random(anywhere, 1, 37, 21, dtype=f16))
    compare(kernels.matmul, torch.matmul, a, b, gradients=False)
    compare(kernels.matmul, torch.matmul, a[0].contiguous(), b[0].contiguous(), gradients=False)


def test_only_small_deep_products_are_split():
    hopper = Machine(True, 132, 232448, True)
    assert product_plan(hopper, 1, 64, 64, 100_000, 2, True).splits > 16
    assert product_plan(hopper, 1, 4096, 4096, 4096, 2, True)[:4] == (128, 256, 64, 1)


@pytest.mark.parametrize("sizes", [[5, 0, 131, 1], [0, 0], [3]])
def test_grouped_matmul(device, sizes):
    def one_by_one(x, w):
        return torch.cat([rows @ weights for rows, weights in zip(x.split(sizes), w, strict=True)])

    x, w = scattered(random(device, sum(sizes), 13)), random(device, len(sizes), 13, 7)
    compare(partial(kernels.grouped_matmul, group_sizes=torch.tensor(sizes, device=device)), one_by_one, x, w)


def test_half_precision_grouped_matmul_on_every_target(anywhere):
    x, w = random(anywhere, 100, 72, dtype=f16), random(anywhere, 2, 72, 40, dtype=f16)
    ours = partial(kernels.grouped_matmul, group_sizes=torch.tensor([29, 71], device=anywhere))
    compare(ours, lambda x, w: torch.cat([x[:29] @ w[0], x[29:] @ w[1]]), x, w)


LAYOUTS = {
    "plain": lambda x: x,
    "channels last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "batch last": lambda x: x.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2),
    "scattered": scattered,
}


@pytest.mark.parametrize(
    "image, weights, layout, options",
    [
        ((2, 3, 13, 11), (5, 3, 7, 7), "plain", {"stride": 2, "padding": 3}),
        ((2, 17, 7, 9), (5, 17, 3, 2), "scattered", {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}),
        ((3, 18, 5, 5), (7, 18, 3, 3), "channels last", {"padding": 1}),
        ((1, 1, 1, 1), (1, 1, 1, 1), "plain", {}),
        ((0, 3, 5, 5), (2, 3, 3, 3), "plain", {}),
        *[((2, 5, 3, 7), (3, 5, 1, 1), layout, {}) for layout in LAYOUTS],
    ],
)
def test_conv2d(device, image, weights, layout, options):
    inputs = LAYOUTS[layout](random(device, *image)), random(device, *weights), random(device, weights[0])
    compare(partial(kernels.conv2d, **options), partial(F.conv2d, **options), *inputs, gradients=layout != "batch last")


@pytest.mark.parametrize("channels, layout", [(3, "plain"), (72, "channels last")])
def test_half_precision_conv2d_on_every_target(anywhere, channels, layout):
    x, w = (LAYOUTS[layout](random(anywhere, n, channels, side, side, dtype=f16)) for n, side in ((2, 7), (24, 3)))
    compare(partial(kernels.conv2d, padding=1), partial(F.conv2d, padding=1), x, w, gradients=False)
    assert kernels.conv2d(x, w, padding=1).is_contiguous() == (layout == "plain")


def shifted_formula(x, w, shifts):
    (H, W), frame = x.shape[2:], F.pad(x, (2, 2, 2, 2))
    moved = [frame[:, c, 2 + down :, 2 + right :][:, :H, :W] for c, (down, right) in enumerate(shifts)]
    return torch.einsum("cnhw,fc->nfhw", torch.stack(moved), w)


@pytest.mark.parametrize(
    "layout, run, dtype",
    [
        ("plain", 1, f64),
        ("scattered", 1, f64),
        ("batch last", 1, f16),
        ("channels last", 8, f16),
        ("channels last", 32, f16),
    ],
)
def test_shift_conv(anywhere, layout, run, dtype):
    batch, channels = (24, 40) if layout == "batch last" else (2, 3 * run + 4 * (run == 1))
    shifts = torch.randint(-2, 3, (channels // run, 2)).repeat_interleave(run, 0).tolist()
    x, w = (
        LAYOUTS[layout](random(anywhere, batch, channels, 3, 5, dtype=dtype)),
        random(anywhere, 24, channels, dtype=dtype),
    )
    compare(partial(kernels.shift_conv, shifts=shifts), partial(shifted_formula, shifts=shifts), x, w, gradients=False)

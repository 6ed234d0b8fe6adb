from functools import partial

import pytest
from library_checks import assert_near, bf16, compare, f32, random, scattered, torch

from tilewright import kernels

F = torch.nn.functional
SHAPES = [(3, 5, 13), (1, 1), (0, 7), (3, 0), (3, 4999)]  # the last is too long for registers


def layer_norm_formula(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-3)


def rms_norm_formula(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


@pytest.mark.parametrize("shape", SHAPES)
def test_softmax(device, shape):
    compare(kernels.softmax, partial(torch.softmax, dim=-1), scattered(random(device, *shape) * 5))


def test_softmax_along_another_axis(device):
    compare(partial(kernels.softmax, dim=0), partial(torch.softmax, dim=0), random(device, 7, 3, 5))


def test_softmax_with_long_stretches_of_minus_infinity(device):
    x = scattered(random(device, 3, 4999) - 1000)
    x[0, :4500] = x[1, 10:] = x[2] = -torch.inf
    assert_near(kernels.softmax(x), x.softmax(-1))


@pytest.mark.parametrize("shape", [*SHAPES, (1031, 13)])
def test_norms(device, shape):
    x, weight, bias = scattered(random(device, *shape) + 3), random(device, shape[-1]), random(device, shape[-1])
    compare(partial(kernels.layer_norm, eps=1e-3), layer_norm_formula, x, scattered(weight), bias)
    compare(kernels.rms_norm, rms_norm_formula, x, weight)


def test_layer_norm_keeps_its_accuracy_far_from_zero(device):
    x = random(device, 4, 300, dtype=f32) + 3000
    assert (kernels.layer_norm(x).double() - F.layer_norm(x.double(), (300,))).abs().max() < 2e-3


@pytest.mark.parametrize(
    "shape, options",
    [
        ((11, 13), {}),
        ((11, 13), {"reduction": "sum", "label_smoothing": 0.1, "ignore_index": 2}),
        ((2, 3, 4999), {"reduction": "none"}),
        ((1, 1), {}),
        ((0, 13), {"reduction": "none"}),
    ],
)
def test_cross_entropy(device, shape, options):
    labels = torch.randint(shape[-1], shape[:-1], device=device)
    labels.view(-1)[1::4] = options.get("ignore_index", -100)

    def formula(logits):
        return F.cross_entropy(logits.movedim(-1, 1), labels, **options)

    compare(partial(kernels.cross_entropy, labels=labels, **options), formula, scattered(random(device, *shape) * 4))


def test_half_precision_rows_on_every_target(anywhere):
    x, weight, bias = (random(anywhere, *shape, dtype=bf16) for shape in ((5, 200), (200,), (200,)))
    labels = torch.randint(200, (5,), device=anywhere)
    compare(kernels.softmax, partial(torch.softmax, dim=-1), x)
    compare(partial(kernels.layer_norm, eps=1e-3), layer_norm_formula, x, weight, bias)
    compare(partial(kernels.cross_entropy, labels=labels), partial(F.cross_entropy, target=labels), x)


def test_dropout_follows_its_seed_alone(device):
    x = random(device, 211, 97)
    kept = kernels.dropout(torch.ones_like(x), 0.3, 7) != 0
    assert abs(kept.double().mean() - 0.7) < 0.01
    assert abs((kept & (kernels.dropout(x, 0.3, 8) != 0)).double().mean() - 0.49) < 0.015
    compare(partial(kernels.dropout, p=0.3, seed=7), lambda x: x * kept / 0.7, scattered(x))
    assert_near(kernels.dropout(x, 0.3, torch.tensor(7, device=device)), x * kept / 0.7)


def test_dropout_at_its_limits(device):
    x = random(device, 211, 97)
    assert torch.equal(kernels.dropout(x, 0, 1), x)
    assert not kernels.dropout(x * torch.inf, 1, 1).any()
    assert kernels.dropout(x[:0], 0.5, 1).shape == (0, 97)

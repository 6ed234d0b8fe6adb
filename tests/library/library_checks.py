"""Compares the library's functions, and their gradients, with PyTorch's formulas in float64."""

import pytest

torch = pytest.importorskip("torch")

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TOLERANCE = {f64: 1e-11, f32: 2e-5, f16: 4e-3, bf16: 3e-2}  # of the largest element


def random(device, *shape, dtype=f64):
    return torch.randn(shape, dtype=f64).to(dtype).to(device)


def scattered(x):
    """The same values with reversed axes in memory, gaps of NaN between them, and an odd start."""
    frame = torch.full([2 * n + 1 for n in reversed(x.shape)], torch.nan, dtype=x.dtype, device=x.device)
    return frame[(slice(1, None, 2),) * x.ndim].permute(list(reversed(range(x.ndim)))).copy_(x)


def assert_near(got, expected, dtype=None, what="the result"):
    assert got.shape == expected.shape, what
    bound = TOLERANCE[dtype or got.dtype] * max(
        expected.nan_to_num(0, 0, 0).abs().max().item() if got.numel() else 0, 0.1
    )
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=bound, equal_nan=True, msg=lambda m: f"{what}: {m}")


def compare(ours, reference, *inputs, gradients=True):
    inputs = [x.detach().requires_grad_(gradients) for x in inputs]
    exact_inputs = [x.detach().double().requires_grad_(gradients) for x in inputs]
    got, expected = ours(*inputs), reference(*exact_inputs)
    assert_near(got.detach(), expected.detach())
    if gradients:
        upstream = random(got.device, *got.shape, dtype=got.dtype)
        found = torch.autograd.grad(got, inputs, upstream)
        wanted = torch.autograd.grad(expected, exact_inputs, upstream.double())
        for k, (mine, theirs) in enumerate(zip(found, wanted, strict=True)):
            assert_near(mine, theirs, max(mine.dtype, got.dtype, key=TOLERANCE.get), f"gradient {k}")


def attention_formula(
    q, k, v, causal=False, window=None, scale=None, alibi_slopes=None, rope=None, block_mask=None, block_size=128
):
    (q_len, dim), k_len = q.shape[2:], k.shape[2]
    i, j = torch.arange(k_len - q_len, k_len, device=q.device), torch.arange(k_len, device=q.device)

    def turn(x, places):
        low, high, (cos, sin) = x[..., : dim // 2], x[..., dim // 2 :], (table[places].double() for table in rope)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    if rope:
        q, k = turn(q, i), turn(k, j)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, back = q @ k.mT * (dim**-0.5 if scale is None else scale), i[:, None] - j
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * back.abs()
    seen = ((back >= 0) | (not causal and window is None)) & (back < (window or k_len + 1))
    if block_mask is not None:
        seen = seen & block_mask[..., (i - (k_len - q_len))[:, None] // block_size, j // block_size]
    return (scores.masked_fill(~seen, -1e300).softmax(-1) * seen) @ v

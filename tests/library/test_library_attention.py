from functools import partial

import pytest
from library_checks import assert_near, attention_formula, compare, f16, f64, random, scattered, torch

from tilewright import kernels


def heads(device, q_len, k_len, dim, dtype=f64, batch=2, group=2, key_heads=2):
    q = random(device, batch, q_len, key_heads * group, dim, dtype=dtype).transpose(1, 2)
    return q, *(random(device, batch, key_heads, k_len, dim, dtype=dtype) for _ in range(2))


def check(q, k, v, **options):
    compare(partial(kernels.attention, **options), partial(attention_formula, **options), q, k, v)


@pytest.mark.parametrize("q_len, k_len", [(131, 131), (67, 211), (211, 67)])
def test_causal_attention_on_prime_lengths(device, q_len, k_len):
    check(*heads(device, q_len, k_len, 6), causal=True)


@pytest.mark.parametrize("q_len, k_len", [(1, 1), (0, 3), (3, 0)])
def test_attention_on_lengths_of_one_and_none(device, q_len, k_len):
    check(*heads(device, q_len, k_len, 6, batch=1))


def test_scattered_inputs_and_a_negative_scale(device):
    check(*map(scattered, heads(device, 37, 71, 5, group=1)), scale=-0.7)


@pytest.mark.parametrize("window", [3, 66, 195, 10**12])
def test_sliding_window(device, window):
    check(*heads(device, 331, 397, 6), window=window)


def test_a_window_of_one_gives_the_values(device):
    q, k, v = heads(device, 131, 131, 6, group=1)
    assert_near(kernels.attention(q, k, v, window=1), v)


@pytest.mark.parametrize("q_len", [13, 149])
def test_rope_and_alibi(device, q_len):
    angles = random(device, 200, 3)
    check(*heads(device, q_len, 149, 6), rope=(angles.cos(), angles.sin()), alibi_slopes=random(device, 4).abs())


@pytest.mark.parametrize("leading, causal", [((), False), ((2, 4), True)])
def test_block_mask(device, leading, causal):
    mask = torch.rand(*leading, 4, 5, device=device) < 0.5
    mask[..., 1, :] = False
    check(*heads(device, 101, 149, 6), causal=causal, block_mask=mask, block_size=32)


def test_blocks_that_are_masked_out_are_never_read(device):
    q, k, v = heads(device, 101, 149, 6)
    mask = torch.ones(4, 5, dtype=torch.bool, device=device)
    mask[:, 2] = False
    expected = attention_formula(q, k, v, block_mask=mask, block_size=32)
    k[:, :, 64:96] = v[:, :, 64:96] = torch.nan
    assert_near(kernels.attention(q, k, v, block_mask=mask, block_size=32), expected)


def test_half_precision_rope_on_every_target(anywhere):
    angles = random(anywhere, 40, 12)
    options = {"rope": (angles.cos().float(), angles.sin().float())}
    inputs = heads(anywhere, 9, 40, 24, f16, batch=1, group=1, key_heads=1)
    compare(partial(kernels.attention, **options), partial(attention_formula, **options), *inputs, gradients=False)


def test_half_precision_attention_on_every_target(anywhere):
    check(*heads(anywhere, 136, 200, 64, f16, batch=1, group=1, key_heads=1), causal=True)


def check_decoding(device, capacity, dim, dtype):
    q, k, v = heads(device, 1, capacity, dim, dtype, batch=3, group=3, key_heads=1)
    assert_near(kernels.decode_attention(q, k, v), attention_formula(q.double(), k.double(), v.double()))
    lengths = [capacity, 0, capacity // 3]
    expected = []
    for b, length in enumerate(lengths):
        expected.append(attention_formula(q[b, None].double(), *(x[b, None, :, :length].double() for x in (k, v))))
        k[b, :, length:] = v[b, :, length:] = torch.nan
    got = kernels.decode_attention(q[:, :, 0], k, v, torch.tensor(lengths, device=device))
    assert_near(got, torch.cat(expected)[:, :, 0])


@pytest.mark.parametrize("capacity", [2003, 0])
def test_decode_attention(device, capacity):
    check_decoding(device, capacity, 6, f64)


def test_half_precision_decoding_on_every_target(anywhere):
    check_decoding(anywhere, 300, 64, f16)

"""More kernels in the styles that libraries use, in the format of `kernels.py`: `run.py --kernels further_kernels.py`.

The file is loaded once per compiler and stands alone, so it repeats two small helpers.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

Tile = tl.tensor  # what a kernel gets at run time: a pointer, a number or a tile
Config = dict[str, int]
Case = tuple[Callable[[Config], torch.Tensor], Callable[[], object], Callable[[], torch.Tensor], int]
Cases = dict[str, tuple[str, list[Config], Callable[..., Case], tuple[object, ...]]]

LOG2_E = 1.4426950408889634
ROUTE_BLOCK = 128  # each expert's rows are padded to a multiple of this


# ---- Attention backward: one kernel for the keys' and values' gradients, and one for the queries' or atomic sums


@triton.jit
def row_products(out: Tile, d_out: Tile, delta: Tile, D: tl.constexpr, TM: tl.constexpr) -> None:
    m = tl.program_id(0) * TM + tl.arange(0, TM)
    at = m[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(delta + m, tl.sum(tl.load(out + at).to(tl.float32) * tl.load(d_out + at).to(tl.float32), axis=1))


@triton.jit
def key_gradients(
    q: Tile, k: Tile, v: Tile, d_out: Tile, lse: Tile, delta: Tile, dk: Tile, dv: Tile, length: Tile, scale: Tile,
    D: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, dq_sums: Tile = None,
) -> None:  # fmt: skip
    head = tl.program_id(1) * length
    n = tl.program_id(0) * OWN + tl.arange(0, OWN)
    d = tl.arange(0, D)
    own = (head + n)[:, None] * D + d[None, :]
    keys, values = tl.load(k + own), tl.load(v + own)
    d_keys, d_values = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for start in range(tl.program_id(0) * OWN if CAUSAL else 0, length, STEP):
        m = start + tl.arange(0, STEP)
        at = (head + m)[:, None] * D + d[None, :]
        queries, upstream = tl.load(q + at), tl.load(d_out + at)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * (scale * 1.44269504) - tl.load(lse + head + m)[None, :])
        if CAUSAL:
            weights = tl.where(m[None, :] >= n[:, None], weights, 0.0)
        d_values = tl.dot(weights.to(upstream.dtype), upstream, d_values)
        d_scores = weights * (tl.dot(values, tl.trans(upstream)) - tl.load(delta + head + m)[None, :])
        d_scores = d_scores.to(queries.dtype)
        d_keys = tl.dot(d_scores, queries, d_keys)
        if dq_sums is not None:
            tl.atomic_add(dq_sums + at, tl.dot(tl.trans(d_scores), keys) * scale, sem="relaxed")
    tl.store(dk + own, d_keys * scale)
    tl.store(dv + own, d_values)


@triton.jit
def query_gradients(
    q: Tile, k: Tile, v: Tile, d_out: Tile, lse: Tile, delta: Tile, dq: Tile, length: Tile, scale: Tile,
    D: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1) * length
    m = tl.program_id(0) * OWN + tl.arange(0, OWN)
    d = tl.arange(0, D)
    own = (head + m)[:, None] * D + d[None, :]
    queries, upstream = tl.load(q + own), tl.load(d_out + own)
    row_lse, row_delta = tl.load(lse + head + m), tl.load(delta + head + m)
    d_queries = tl.zeros((OWN, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * OWN if CAUSAL else length, STEP):
        n = start + tl.arange(0, STEP)
        at = (head + n)[:, None] * D + d[None, :]
        keys, values = tl.load(k + at), tl.load(v + at)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * 1.44269504) - row_lse[:, None])
        if CAUSAL:
            weights = tl.where(m[:, None] >= n[None, :], weights, 0.0)
        d_scores = weights * (tl.dot(upstream, tl.trans(values)) - row_delta[:, None])
        d_queries = tl.dot(d_scores.to(keys.dtype), keys, d_queries)
    tl.store(dq + own, d_queries * scale)


def attention_backward_case(
    device: str, dtype: torch.dtype, heads: int, length: int, D: int, causal: bool, one_pass: bool = False
) -> Case:
    q, k, v = inputs = [random(device, dtype, 1, heads, length, D).requires_grad_() for _ in range(3)]
    d_out, grads = random(device, dtype, 1, heads, length, D), random(device, dtype, 3, 1, heads, length, D)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(backends.CUDNN_ATTENTION if q.is_cuda else backends.FLASH_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    hidden = torch.full((length, length), -torch.inf if causal else 0.0, device=device).triu(1)
    with torch.no_grad():
        scores = (a.float() @ b.float().T * D**-0.5 + hidden for a, b in zip(q[0], k[0], strict=True))
        lse = torch.stack([head.logsumexp(1) for head in scores]) * LOG2_E
        saved, delta = out.contiguous(), torch.empty_like(lse)

    def launch(config: Config) -> torch.Tensor:
        grid, shared = (length // config["OWN"], heads), (q, k, v, d_out, lse, delta)
        row_products[(heads * length // 64,)](saved, d_out, delta, D, 64)
        sums = torch.zeros(q.shape, device=device) if one_pass else None
        key_gradients[grid](*shared, grads[1], grads[2], length, D**-0.5, D, causal, dq_sums=sums, **config)
        if sums is None:
            query_gradients[grid](*shared, grads[0], length, D**-0.5, D, causal, **config)
        else:
            grads[0].copy_(sums)
        return grads

    def exact() -> torch.Tensor:
        wide = [x.detach().float().requires_grad_() for x in inputs]
        return torch.stack(
            torch.autograd.grad(F.scaled_dot_product_attention(*wide, is_causal=causal), wide, d_out.float())
        )

    work = 10 * heads * length * length * D // (2 if causal else 1)
    return launch, lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True), exact, work


# ---- Causal attention over sequences of different lengths, packed as [tokens, heads, dim]


@triton.jit
def packed_attention(
    q: Tile, k: Tile, v: Tile, out: Tile, starts: Tile, token_stride: Tile, scale: Tile, D: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.load(starts + tl.program_id(2))
    length = tl.load(starts + tl.program_id(2) + 1) - first
    top = tl.program_id(0) * TM
    if top >= length:
        return
    base = first.to(tl.int64) * token_stride + tl.program_id(1) * D
    m, d = top + tl.arange(0, TM), tl.arange(0, D)
    queries = tl.load(q + base + m[:, None] * token_stride + d[None, :], mask=m[:, None] < length, other=0.0)
    total = tl.zeros((TM, D), tl.float32)
    peak = tl.full((TM,), -float("inf"), tl.float32)
    norm = tl.zeros((TM,), tl.float32)
    for start in range(0, tl.minimum(top + TM, length), TN):
        n = start + tl.arange(0, TN)
        keys = tl.load(k + base + n[None, :] * token_stride + d[:, None], mask=n[None, :] < length, other=0.0)
        scores = tl.where(m[:, None] >= n[None, :], tl.dot(queries, keys) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + base + n[:, None] * token_stride + d[None, :], mask=n[:, None] < length, other=0.0)
        total = total * shrink[:, None] + tl.dot(weights.to(values.dtype), values)
        norm, peak = norm * shrink + tl.sum(weights, axis=1), higher
    tl.store(out + base + m[:, None] * token_stride + d[None, :], total / norm[:, None], mask=m[:, None] < length)


def packed_attention_case(device: str, dtype: torch.dtype, sequences: int, longest: int, heads: int, D: int) -> Case:
    lengths = torch.randint(longest // 8, longest, (sequences,)).tolist()
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    q, k, v, out = (random(device, dtype, sum(lengths), heads, D) for _ in range(4))

    def launch(config: Config) -> torch.Tensor:
        grid = (triton.cdiv(max(lengths), config["TM"]), heads, sequences)
        packed_attention[grid](q, k, v, out, starts, heads * D, D**-0.5, D, **config)
        return out

    def one_by_one(*packed: torch.Tensor) -> list[torch.Tensor]:
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in packed), strict=True)
        return [F.scaled_dot_product_attention(*piece, is_causal=True) for piece in pieces]

    def exact() -> torch.Tensor:
        return torch.cat(one_by_one(q.float(), k.float(), v.float()), 2)[0].transpose(0, 1)

    return launch, lambda: one_by_one(q, k, v), exact, 2 * heads * D * sum(n * n for n in lengths)


# ---- A linear layer with bias and GELU. Rows and columns wrap around instead of being masked.


@triton.jit
def linear_gelu(
    x: Tile, w: Tile, bias: Tile, out: Tile, M: Tile, N: Tile, K: Tile, x_m: Tile, w_n: Tile, out_m: Tile,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    per_band = 8 * tl.cdiv(N, TN)
    first = tl.program_id(0) // per_band * 8
    height = min(tl.cdiv(M, TM) - first, 8)
    m = (first + tl.program_id(0) % per_band % height) * TM + tl.arange(0, TM)
    n = (tl.program_id(0) % per_band // height) * TN + tl.arange(0, TN)
    k = tl.arange(0, TK)
    px = x + (m % M)[:, None] * x_m + k[None, :]
    pw = w + (n % N)[None, :] * w_n + k[:, None]
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(K, TK)):
        left = tl.load(px, mask=k[None, :] < K - step * TK, other=0.0)
        total += tl.dot(left, tl.load(pw, mask=k[:, None] < K - step * TK, other=0.0))
        px += TK
        pw += TK
    total += tl.load(bias + n % N)[None, :]
    total *= tl.sigmoid(1.5957691216 * (total + 0.044715 * total * total * total))
    tl.store(out + m[:, None] * out_m + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


def linear_gelu_case(device: str, dtype: torch.dtype, M: int, N: int, K: int) -> Case:
    x, w = random(device, dtype, M, K), random(device, dtype, N, K) * K**-0.5
    bias, out = random(device, dtype, N), random(device, dtype, M, N)

    def launch(config: Config) -> torch.Tensor:
        linear_gelu[(triton.cdiv(M, config["TM"]) * triton.cdiv(N, config["TN"]),)](
            x, w, bias, out, M, N, K, K, K, N, **config
        )
        return out

    def layer(*operands: torch.Tensor) -> torch.Tensor:
        return F.gelu(F.linear(*operands), approximate="tanh")

    return launch, lambda: layer(x, w, bias), lambda: layer(x.float(), w.float(), bias.float()), 2 * M * N * K


# ---- A mixture of experts: each block gathers the tokens that were routed to one expert, and scatters its results


@triton.jit
def routed_matmul(
    x: Tile, w: Tile, out: Tile, gates: Tile, slots: Tile, experts: Tile, n_slots: Tile, N: Tile, K: Tile,
    CHOICES: tl.constexpr, ROUTE: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) // tl.cdiv(N, TN) * TM
    n = tl.program_id(0) % tl.cdiv(N, TN) * TN + tl.arange(0, TN)
    slot = tl.load(slots + top + tl.arange(0, TM))
    real = slot < n_slots
    k = tl.arange(0, TK)
    px = x + (slot // CHOICES)[:, None] * K + k[None, :]
    pw = w + tl.load(experts + top // ROUTE).to(tl.int64) * N * K + n[None, :] * K + k[:, None]
    total = tl.zeros((TM, TN), tl.float32)
    for done in range(0, K, TK):
        left = tl.load(px, mask=real[:, None] & (k[None, :] < K - done), other=0.0)
        total = tl.dot(left, tl.load(pw, mask=(k[:, None] < K - done) & (n[None, :] < N), other=0.0), total)
        px += TK
        pw += TK
    total *= tl.load(gates + slot, mask=real, other=0.0)[:, None]
    tl.store(out + slot[:, None] * N + n[None, :], total, mask=real[:, None] & (n[None, :] < N))


def routed_case(device: str, dtype: torch.dtype, tokens: int, n_experts: int, choices: int, N: int, K: int) -> Case:
    x, w = random(device, dtype, tokens, K), random(device, dtype, n_experts, N, K)
    gates, chosen = (part.flatten() for part in torch.rand(tokens, n_experts, device=device).topk(choices))
    n_slots = tokens * choices
    out = random(device, dtype, n_slots, N)
    routes = [(chosen == expert).nonzero()[:, 0] for expert in range(n_experts)]
    padded = [F.pad(route, (0, -len(route) % ROUTE_BLOCK), value=n_slots) for route in routes]
    owners = [expert for expert, route in enumerate(padded) for _ in range(len(route) // ROUTE_BLOCK)]
    slots, experts = torch.cat(padded).int(), torch.tensor(owners, device=device).int()

    def launch(config: Config) -> torch.Tensor:
        grid = (len(slots) // config["TM"] * triton.cdiv(N, config["TN"]),)
        routed_matmul[grid](x, w, out, gates, slots, experts, n_slots, N, K, choices, ROUTE_BLOCK, **config)
        return out

    def one_by_one(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        result = x.new_empty(out.shape)
        for route, weights in zip(routes, w, strict=True):
            result[route] = F.linear(x[route // choices], weights) * gates[route, None].to(x.dtype)
        return result

    return launch, lambda: one_by_one(x, w), lambda: one_by_one(x.float(), w.float()), 2 * n_slots * N * K


# ---- Weights of four bits, eight to a word along K, with a scale for each group of rows


@triton.jit
def int4_matmul(
    x: Tile, packed: Tile, scales: Tile, out: Tile, M: Tile, N: Tile, K: Tile, GROUP: tl.constexpr, TM: tl.constexpr,
    TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * TM + tl.arange(0, TM)
    n = tl.program_id(1) * TN + tl.arange(0, TN)
    k = tl.arange(0, TK)
    total = tl.zeros((TM, TN), tl.float32)
    for done in range(0, K, TK):
        left = tl.load(x + m[:, None] * K + (done + k)[None, :], mask=m[:, None] < M, other=0.0)
        words = tl.load(packed + ((done + k) // 8)[:, None] * N + n[None, :])
        levels = ((words >> (k % 8 * 4)[:, None]) & 15) - 8
        total = tl.dot(left, levels.to(left.dtype) * tl.load(scales + done // GROUP * N + n)[None, :], total)
    tl.store(out + m[:, None] * N + n[None, :], total, mask=m[:, None] < M)


def int4_case(device: str, dtype: torch.dtype, M: int, N: int, K: int) -> Case:
    x, scales, out = random(device, dtype, M, K), random(device, dtype, K // 128, N) / 8, random(device, dtype, M, N)
    packed = torch.randint(-(2**31), 2**31, (K // 8, N), device=device, dtype=torch.int32)
    levels = torch.stack([(packed >> shift) & 15 for shift in range(0, 32, 4)], 1).reshape(K, N) - 8
    w = levels.to(dtype) * scales.repeat_interleave(128, 0)

    def launch(config: Config) -> torch.Tensor:
        int4_matmul[(triton.cdiv(M, config["TM"]), N // config["TN"])](x, packed, scales, out, M, N, K, 128, **config)
        return out

    return launch, lambda: x @ w, lambda: x.float() @ w.float(), 2 * M * N * K


# ---- A batched product with block pointers, and a persistent one with descriptors


@triton.jit
def block_bmm(
    a: Tile, b: Tile, c: Tile, M: Tile, N: Tile, K: Tile, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    top, left, batch = tl.program_id(0) * TM, tl.program_id(1) * TN, tl.program_id(2).to(tl.int64)
    pa = tl.make_block_ptr(a + batch * M * K, (M, K), (K, 1), (top, 0), (TM, TK), (1, 0))
    pb = tl.make_block_ptr(b + batch * K * N, (K, N), (N, 1), (0, left), (TK, TN), (1, 0))
    total = tl.zeros((TM, TN), tl.float32)
    for _ in range(0, K, TK):
        rows = tl.load(pa, boundary_check=(0, 1), padding_option="zero")
        total += tl.dot(rows, tl.load(pb, boundary_check=(0, 1), padding_option="zero"))
        pa, pb = tl.advance(pa, (0, TK)), tl.advance(pb, (TK, 0))
    pc = tl.make_block_ptr(c + batch * M * N, (M, N), (N, 1), (top, left), (TM, TN), (1, 0))
    tl.store(pc, total.to(c.dtype.element_ty), boundary_check=(0, 1))


def block_bmm_case(device: str, dtype: torch.dtype, batch: int, M: int, N: int, K: int) -> Case:
    a, b, c = (random(device, dtype, batch, *shape) for shape in ((M, K), (K, N), (M, N)))

    def launch(config: Config) -> torch.Tensor:
        block_bmm[(triton.cdiv(M, config["TM"]), triton.cdiv(N, config["TN"]), batch)](a, b, c, M, N, K, **config)
        return c

    return launch, lambda: torch.bmm(a, b), lambda: a.float() @ b.float(), 2 * batch * M * N * K


@triton.jit
def descriptor_matmul(
    a: Tile, b: Tile, c: Tile, M: Tile, N: Tile, K: Tile, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [TM, TK])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [TN, TK])
    result = tl.make_tensor_descriptor(c, [M, N], [N, 1], [TM, TN])
    down = tl.cdiv(M, TM)
    for tile in range(tl.program_id(0), down * tl.cdiv(N, TN), tl.num_programs(0)):
        m, n = tile % down * TM, tile // down * TN
        total = tl.zeros((TM, TN), tl.float32)
        for k in range(0, K, TK):
            total = tl.dot(left.load([m, k]), right.load([n, k]).T, total)
        result.store([m, n], total.to(c.dtype.element_ty))


def descriptor_case(device: str, dtype: torch.dtype, M: int, N: int, K: int) -> Case:
    a, b, c = random(device, dtype, M, K), random(device, dtype, N, K), random(device, dtype, M, N)
    programs = torch.cuda.get_device_properties(0).multi_processor_count if a.is_cuda else torch.get_num_threads()
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))

    def launch(config: Config) -> torch.Tensor:
        descriptor_matmul[(programs,)](a, b, c, M, N, K, **config)
        return c

    return launch, lambda: a @ b.T, lambda: a.float() @ b.float().T, 2 * M * N * K


# ---- Memory-bound: rows walked in a loop, a transposition, and an activation


@triton.jit
def looped_rms_norm(x: Tile, gain: Tile, out: Tile, cols: Tile, eps: Tile, BLOCK: tl.constexpr) -> None:
    x += tl.program_id(0) * cols
    out += tl.program_id(0) * cols
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        j = start + tl.arange(0, BLOCK)
        piece = tl.load(x + j, mask=j < cols, other=0.0, eviction_policy="evict_last").to(tl.float32)
        squares += piece * piece
    factor = 1 / tl.sqrt(tl.sum(squares) / cols + eps)
    for start in range(0, cols, BLOCK):
        j = start + tl.arange(0, BLOCK)
        piece = tl.load(x + j, mask=j < cols, other=0.0, eviction_policy="evict_first").to(tl.float32)
        tl.store(out + j, piece * factor * tl.load(gain + j, mask=j < cols), mask=j < cols)


def rms_norm_case(device: str, dtype: torch.dtype, rows: int, cols: int) -> Case:
    x, out, gain = random(device, dtype, rows, cols), random(device, dtype, rows, cols), random(device, dtype, cols)

    def launch(config: Config) -> torch.Tensor:
        looped_rms_norm[(rows,)](x, gain, out, cols, 1e-6, **config)
        return out

    def exact() -> torch.Tensor:
        return F.rms_norm(x.float(), (cols,), gain.float(), 1e-6)

    return launch, lambda: F.rms_norm(x, (cols,), gain, 1e-6), exact, 2 * x.nbytes


@triton.jit
def cross_entropy(logits: Tile, labels: Tile, losses: Tile, classes: Tile, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * classes
    peak, norm = -float("inf"), 0.0
    for start in range(0, classes, BLOCK):
        j = start + tl.arange(0, BLOCK)
        piece = tl.load(row + j, mask=j < classes, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(piece))
        norm = norm * tl.exp(peak - higher) + tl.sum(tl.exp(piece - higher))
        peak = higher
    chosen = tl.load(row + tl.load(labels + tl.program_id(0))).to(tl.float32)
    tl.store(losses + tl.program_id(0), peak + tl.log(norm) - chosen)


def cross_entropy_case(device: str, dtype: torch.dtype, rows: int, classes: int) -> Case:
    logits, losses = random(device, dtype, rows, classes), random(device, torch.float32, rows)
    labels = torch.randint(classes, (rows,), device=device)

    def launch(config: Config) -> torch.Tensor:
        cross_entropy[(rows,)](logits, labels, losses, classes, **config)
        return losses

    def exact() -> torch.Tensor:
        return F.cross_entropy(logits.float(), labels, reduction="none")

    return launch, lambda: F.cross_entropy(logits, labels, reduction="none"), exact, logits.nbytes


@triton.jit
def transpose(x: Tile, out: Tile, rows: Tile, cols: Tile, TM: tl.constexpr, TN: tl.constexpr) -> None:
    m = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    n = tl.program_id(1) * TN + tl.arange(0, TN)[None, :]
    inside = (m < rows) & (n < cols)
    tl.store(out + n * rows + m, tl.load(x + m * cols + n, mask=inside), mask=inside)


def transpose_case(device: str, dtype: torch.dtype, rows: int, cols: int) -> Case:
    x, out = random(device, dtype, rows, cols), random(device, dtype, cols, rows)

    def launch(config: Config) -> torch.Tensor:
        transpose[(triton.cdiv(rows, config["TM"]), triton.cdiv(cols, config["TN"]))](x, out, rows, cols, **config)
        return out

    return launch, lambda: x.T.contiguous(), lambda: x.T.float(), 2 * x.nbytes


@triton.jit
def geglu(gate: Tile, up: Tile, out: Tile, n: Tile, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + i, mask=i < n).to(tl.float32)
    tl.store(out + i, 0.5 * g * (1 + tl.erf(g * 0.70710678)) * tl.load(up + i, mask=i < n), mask=i < n)


def geglu_case(device: str, dtype: torch.dtype, n: int) -> Case:
    gate, up, out = (random(device, dtype, n) for _ in range(3))

    def launch(config: Config) -> torch.Tensor:
        geglu[(triton.cdiv(n, config["BLOCK"]),)](gate, up, out, n, **config)
        return out

    return launch, lambda: F.gelu(gate) * up, lambda: F.gelu(gate.float()) * up.float(), 3 * out.nbytes


# ---- The cases


def tiles(names: str, *rows: tuple[int, ...]) -> list[Config]:
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]


def random(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device).to(dtype)


BIG = tiles("TM TN TK", (128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 64, 8, 4))
THIN = tiles("TM TN TK", (16, 64, 128, 4, 4), (16, 32, 128, 2, 4), (16, 128, 128, 4, 3))
BACKWARD = tiles("OWN STEP", (128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2))
HEADS = tiles("TM TN", (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3))
ROWS = tiles("BLOCK", (1024, 4, 1), (4096, 8, 1), (8192, 16, 1))
SQUARES = tiles("TM TN", (64, 64, 4, 1), (128, 64, 8, 1), (32, 32, 4, 1))
HOST = tiles("TM TN TK", (64, 64, 64, 4, 2), (128, 128, 64, 4, 2), (128, 256, 128, 4, 2))


def cases(device: str) -> Cases:
    """name -> (unit of work, configurations to try, builder, its arguments)"""
    f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
    if device == "cpu":
        return {
            "backward f32 d64 causal": ("FLOP", BACKWARD[::2], attention_backward_case, (f32, 8, 1024, 64, True)),
            "packed attention f32 d64": ("FLOP", HEADS[1:], packed_attention_case, (f32, 8, 1024, 4, 64)),
            "linear gelu f32 1000x1000x768": ("FLOP", HOST, linear_gelu_case, (f32, 1000, 1000, 768)),
            "experts f32 8x512x512": ("FLOP", HOST, routed_case, (f32, 2048, 8, 2, 512, 512)),
            "int4 f32 512x1024x1024": ("FLOP", HOST, int4_case, (f32, 512, 1024, 1024)),
            "block bmm f32 8x500x512x504": ("FLOP", HOST, block_bmm_case, (f32, 8, 500, 512, 504)),
            "descriptors f32 1024": ("FLOP", HOST, descriptor_case, (f32, 1024, 1024, 1024)),
            "looped rms_norm 1024x5000": ("B", ROWS[:2], rms_norm_case, (f32, 1024, 5000)),
            "cross_entropy 256x32003": ("B", ROWS[:2], cross_entropy_case, (f32, 256, 32003)),
            "transpose 2000x3000": ("B", SQUARES[::2], transpose_case, (f32, 2000, 3000)),
            "geglu 8M": ("B", ROWS[:2], geglu_case, (f32, 1 << 23)),
        }
    return {
        "backward bf16 d128": ("FLOP", BACKWARD, attention_backward_case, (bf16, 32, 4096, 128, False)),
        "backward bf16 d64 causal": ("FLOP", BACKWARD, attention_backward_case, (bf16, 64, 4096, 64, True)),
        "atomic backward bf16 d128": (
            "FLOP",
            BACKWARD[:1],
            attention_backward_case,
            (bf16, 32, 4096, 128, False, True),
        ),
        "packed attention bf16 d128": ("FLOP", HEADS, packed_attention_case, (bf16, 16, 4096, 16, 128)),
        "linear gelu f16 8200x4096x2048": ("FLOP", BIG, linear_gelu_case, (f16, 8200, 4096, 2048)),
        "experts bf16 8x4096x2048": ("FLOP", BIG, routed_case, (bf16, 8192, 8, 2, 4096, 2048)),
        "int4 f16 16x8192x8192": ("FLOP", THIN, int4_case, (f16, 16, 8192, 8192)),
        "int4 f16 16x28672x8192": ("FLOP", THIN, int4_case, (f16, 16, 28672, 8192)),
        "int4 f16 2048x4096x4096": ("FLOP", BIG, int4_case, (f16, 2048, 4096, 4096)),
        "block bmm f16 32x1000x1024x1000": ("FLOP", BIG, block_bmm_case, (f16, 32, 1000, 1024, 1000)),
        "descriptors bf16 4096": ("FLOP", BIG, descriptor_case, (bf16, 4096, 4096, 4096)),
        "looped rms_norm bf16 16384x7168": ("B", ROWS, rms_norm_case, (bf16, 16384, 7168)),
        "cross_entropy bf16 4096x128256": ("B", ROWS, cross_entropy_case, (bf16, 4096, 128256)),
        "transpose f16 8000x12000": ("B", SQUARES, transpose_case, (f16, 8000, 12000)),
        "geglu bf16 64M": ("B", ROWS[:2], geglu_case, (bf16, 1 << 26)),
    }

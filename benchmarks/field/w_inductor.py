"""Kernels that torch.compile writes for real models and for flex attention. Needs: transformers, timm"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from inputs import Step
from torch import Tensor

HEAD_START = 3_000_000  # cycles that the GPU idles while the host queues the launches


def least_time(launch: Callable[[], object], **_: Any) -> float:
    """Inductor's own timer also counts the host's delays, so on a shared machine it picks configurations at random."""
    flush = torch.empty(64 << 20, dtype=torch.int8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
    launch()
    torch.cuda._sleep(HEAD_START)
    for start, end in pairs:
        flush.zero_()
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in pairs)


def compile_with_steady_tuning(fn: Callable, **options: Any) -> Callable:
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark_gpu = least_time
    return torch.compile(fn, **options)


def training(model: torch.nn.Module, loss_of: Callable, **options: Any) -> Step:
    compiled = compile_with_steady_tuning(loss_of, **options)

    def step() -> tuple[Tensor, ...]:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            out, loss = compiled()
        loss.backward()
        return (out,)

    return step


def language_model(family: str, settings: dict[str, Any], device: str, small: bool) -> Step:
    import transformers

    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(config.vocab_size, (2, 16 if small else 1024), device=device)

    def loss_of() -> tuple[Tensor, ...]:
        logits = model(tokens, use_cache=False).logits
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())

    return training(model, loss_of)


def vision_model(name: str, settings: dict[str, Any], device: str, small: bool) -> Step:
    import timm

    model = timm.create_model(name, **settings).to(device, memory_format=torch.channels_last)
    images = torch.randn(2 if small else 64, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
    return training(model, lambda: (out := model(images), out.float().square().mean()))


def flex(kind: str, device: str, small: bool) -> Step:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, dim = 256 if small else 4096, 64 if kind == "softcap" else 128
    queries = 1 if kind == "decode" else length
    q = torch.randn(4, 16, queries, dim, device=device, dtype=torch.bfloat16, requires_grad=kind != "decode")
    k, v = (
        torch.randn(4, 4, length, dim, device=device, dtype=torch.bfloat16, requires_grad=kind != "decode")
        for _ in "kv"
    )
    document = torch.arange(length, device=device) // 700
    masks = {
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
        "decode": lambda b, h, i, j: j < length - 50,
    }
    mask = create_block_mask(masks.get(kind, lambda b, h, i, j: i >= j), None, None, queries, length, device=device)
    score = (lambda s, b, h, i, j: 30 * torch.tanh(s / 30)) if kind == "softcap" else None
    compiled, upstream = compile_with_steady_tuning(flex_attention), torch.randn_like(q)

    def step() -> tuple[Tensor, ...]:
        out = compiled(q, k, v, score_mod=score, block_mask=mask, enable_gqa=True)
        return (out,) if kind == "decode" else (out, *torch.autograd.grad(out, (q, k, v), upstream))

    return step


def optimiser(device: str, small: bool) -> Step:
    weights = [torch.randn(side, side, device=device) for side in (64, 100, 512, 1000, 2048, 4096)[: 2 if small else 6]]
    moments = [torch.rand_like(w) for w in weights]

    def update() -> tuple[Tensor, ...]:
        squares = torch._foreach_addcmul(torch._foreach_mul(moments, 0.99), weights, weights, value=0.01)
        return torch._foreach_addcdiv(weights, moments, torch._foreach_sqrt(squares), value=-1e-3)

    return compile_with_steady_tuning(update)


def scans_and_scatters(device: str, small: bool) -> Step:
    x = torch.randn(64 if small else 8192, 4096, device=device)
    index = torch.randint(1000, x.shape[:1], device=device)
    return compile_with_steady_tuning(
        lambda: (
            x.cumsum(1),
            x.argmax(0),
            x.var(0),
            x[:, :256].sort(1)[0],
            x.new_zeros(1000, 4096).index_add(0, index, x),
        )
    )


CASES = {
    "convnext": partial(vision_model, "convnext_tiny", {"depths": (1, 1, 1, 1)}),
    "resnet": partial(vision_model, "resnet10t", {}),
    "vit": partial(vision_model, "vit_base_patch16_224", {"depth": 1}),
    "qwen3": partial(
        language_model, "qwen3", {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 8}
    ),
    "gemma2": partial(language_model, "gemma2", {"vocab_size": 64000}),
    **{f"flex_{kind}": partial(flex, kind) for kind in ("causal", "documents", "softcap", "decode")},
    "optimiser": optimiser,
    "scans_and_scatters": scans_and_scatters,
}

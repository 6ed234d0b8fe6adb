"""Checks and times training steps of a model under torch.compile. Its last line is the results, as JSON.

    python benchmarks/torch_compile.py gpt2               # through Triton
    tilewright run benchmarks/torch_compile.py gpt2       # through Tilewright
    tilewright run benchmarks/torch_compile.py resnet18 --device cpu --pretrained

It needs `transformers` for gpt2 and `timm` for resnet18. Caches start empty. `compare_training.py` runs both in turn.
"""

import argparse
import copy
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable

os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch._inductor import config  # noqa: E402

Loss = Callable[..., tuple[Tensor, Tensor]]  # from a model and its inputs to its output and its loss
ROUNDS, STEPS = 12, 10


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        half = q.shape[-1] // 2
        frequencies = 1e4 ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies

        def rotated(t: Tensor) -> Tensor:
            a, b = t.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(v.dtype)

        x = x + self.out(
            F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True).transpose(1, 2).flatten(2)
        )
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def make(name: str, pretrained: bool, small: bool) -> tuple[nn.Module, list[Tensor], Loss]:
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        load = GPT2LMHeadModel.from_pretrained
        model = (
            load("distilbert/distilgpt2", use_kernels=False) if pretrained else GPT2LMHeadModel(GPT2Config(n_layer=6))
        )

        def language_loss(model: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor]:
            logits = model(tokens, use_cache=False).logits
            return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())

        return model.eval(), [torch.randint(50257, (2, 32) if small else (8, 512))], language_loss  # no dropout
    if name == "resnet18":
        import timm

        batch, side = (4, 96) if small else (64, 224)
        inputs = [torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))]
        model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, zero_init_last=False)
        return model, inputs, lambda model, x, labels: (out := model(x), F.cross_entropy(out, labels))
    width, tokens = (256, (2, 32)) if small else (2048, (4, 1024))
    return LlamaBlock(width, 16), [torch.randn(*tokens, width)], lambda model, x: (out := model(x), out.square().mean())


def distance(got: list[Tensor], expected: list[Tensor]) -> float:
    """The norm of the difference, over the norm of what was expected."""
    ours, exact = (torch.cat([t.detach().flatten().double() for t in tensors]) for tensors in (got, expected))
    return float((ours - exact).norm() / exact.norm())


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=["gpt2", "resnet18", "llama"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--paced", action="store_true", help="wait for a line of input before each measurement")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    torch.manual_seed(0)
    config.cpu_backend = "triton"
    model, inputs, loss_of = make(args.model, args.pretrained, small=not on_gpu)
    model, inputs = model.to(args.device), [tensor.to(args.device) for tensor in inputs]

    def step(function: Loss, model: nn.Module, mixed: bool = on_gpu) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        model.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=mixed):
            out, loss = function(model, *inputs)
        loss.backward()
        return loss, [out], [parameter.grad for parameter in model.parameters()]

    def wait_for_turn() -> None:
        if args.paced:
            input("waiting\n")

    _, *exact = step(loss_of, copy.deepcopy(model), mixed=False)
    _, *eager = step(loss_of, copy.deepcopy(model))
    wait_for_turn()
    compiled, began = torch.compile(loss_of), time.perf_counter()
    _, *ours = step(compiled, model)
    row = {"case": args.model, "cold_s": time.perf_counter() - began}
    row["output_and_gradient_error"] = [distance(*pair) for pair in zip(ours, exact, strict=True)]
    row["eager_mixed_precision_error"] = [distance(*pair) for pair in zip(eager, exact, strict=True)]
    if on_gpu:
        row["step_ms"] = []
        for _ in range(ROUNDS):
            wait_for_turn()
            row["step_ms"].append(milliseconds(lambda: step(compiled, model)))
        wait_for_turn()
        row["kernels_ms"] = generated_kernels(lambda: step(compiled, model))
    optimizer, row["losses"] = torch.optim.AdamW(model.parameters(), 1e-4), []
    for _ in range(4):
        row["losses"].append(round(step(compiled, model)[0].item(), 4))
        optimizer.step()
    print(json.dumps(row))
    return 0 if row["losses"][-1] < row["losses"][0] else 1


def milliseconds(step: Callable[[], object]) -> float:
    step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3 / STEPS


def generated_kernels(step: Callable[[], object]) -> float:
    """The milliseconds of one step that the GPU spends in Inductor's own kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if event.key.startswith("triton_")]
    return sum(event.device_time_total for event in events) / 1e3 / STEPS


if __name__ == "__main__":
    sys.exit(main())

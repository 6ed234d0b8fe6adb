#!/usr/bin/env python3
"""Trains a small Qwen3-Next from `transformers` through flash-linear-attention and Liger, and generates from it.

    python benchmarks/qwen3_next.py                 under Triton
    tilewright run benchmarks/qwen3_next.py         under Tilewright
    python benchmarks/qwen3_next.py --plain         with PyTorch's own operations

The weights and tokens are random, from a fixed seed. Compile caches start empty, so the first step compiles and tunes.
"""

import argparse
import os
import sys
import tempfile
import time
from typing import Any

import torch

SIZES = {
    "vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 4, "intermediate_size": 1024,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
}  # fmt: skip


def build(is_plain: bool) -> Any:
    if is_plain:
        sys.modules["fla"] = None  # `transformers` uses it wherever it imports
    else:
        from fla.ops.common import chunk_o
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_next

        chunk_o.TRITON_ABOVE_3_7_1 = True  # it refuses Triton 3.6 on Hopper; `--plain` shows whether that matters here
        apply_liger_kernel_to_qwen3_next()
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    config = Qwen3NextConfig(**SIZES, experts_implementation="eager")
    model, seeded = Qwen3NextForCausalLM(config), torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters(), key=lambda pair: pair[0]):  # alike, whichever class holds them
        if weight.dim() > 1:
            weight.data.normal_(0, 0.02, generator=seeded)
    for layer in model.model.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.A_log.data.uniform_(-4, 0, generator=seeded)
    return model.to("cuda", torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRITON_CACHE_DIR=scratch, TILEWRIGHT_CACHE_DIR=scratch, CUDA_CACHE_DISABLE="1")
        model, seeded = build(args.plain), torch.Generator().manual_seed(1)
        tokens = torch.randint(SIZES["vocab_size"], (2, args.length), generator=seeded).cuda()
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
        print("built on", torch.cuda.get_device_name(), flush=True)
        for step in range(args.steps):
            start = time.perf_counter()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            optimiser.step()
            optimiser.zero_grad()
            print(
                f"step {step}: loss {loss.item():.4f}, gradient {norm:.4f}, {time.perf_counter() - start:.2f} s",
                flush=True,
            )
        generated = model.eval().generate(tokens[:1, :32], max_new_tokens=16, do_sample=False)[0, 32:]
        print("generated", generated.tolist(), f"with {(generated == tokens[0, 32:48]).sum().item()} of 16 as trained")


if __name__ == "__main__":
    main()

"""Trains under DistributedDataParallel with torch.compile, as one of the ranks that torchrun starts.

Each rank writes down the kernels that it compiled, and those that it used.
"""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from torch._inductor import config

from tilewright.runtime import compiler, hooks

compiled, used, lower = [], [], compiler.lower
compiler.lower = lambda kernel, *rest: compiled.append(kernel.name) or lower(kernel, *rest)
hooks.compiled_hook = lambda kernel: used.append(kernel.hash)
config.cpu_backend, config.compile_threads = "triton", 1

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(12, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
alone, batches = copy.deepcopy(model), torch.randn(3, 2, 5, 12)
together = torch.nn.parallel.DistributedDataParallel(torch.compile(model))
for network, inputs in (together, batches[:, rank]), (alone, batches):
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for x in inputs:
        optimizer.zero_grad()
        network(x).sin().mean().backward()
        optimizer.step()
torch.testing.assert_close(model.state_dict(), alone.state_dict())
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps({"compiled": compiled, "used": used}))
distributed.destroy_process_group()

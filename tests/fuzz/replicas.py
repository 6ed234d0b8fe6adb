"""Runs a case under load: so many copies of its grid and its buffers that they fill a GPU and overflow its L2 cache.

An idle memory system answers in order, and hides races. Each replica must give the same bits, in every repeat.
"""

import functools
import math
import re

import numpy as np
from support.sources import load
from support.targets import Launcher

from fuzz.cases import Buffer, allocate
from fuzz.schedules import launch_scheduled

PROGRAMS, BYTES, MOST_BYTES = 132 * 32, 128 << 20, 1 << 30
MOST_PROGRAMS, REPEATS = 1 << 18, 4
ALIGNMENT = 256  # elements between replicas


def replicated(text, module, pitches):
    """The source of a kernel in which the first axis of the grid also counts replicas."""
    width, lines = module["GRID"][0], []
    for name, spec in module["ARGUMENTS"].items():
        if isinstance(spec, Buffer):
            lines.append(f"    {name} += replica * {pitches[spec.storage or name]}\n")
    text = text.replace("tl.program_id(0)", f"(tl.program_id(0) % {width})")
    text = text.replace("tl.num_programs(0)", str(width))
    opening = f"    replica = (tl.program_id(0) // {width}).to(tl.int64)\n{''.join(lines)}"
    return re.sub(r"def kernel\(.*\):\n", lambda header: header[0] + opening, text)


def execute_under_load(text, target, replicas=None):
    """The buffers of the first replica, once all others have been found equal to them."""
    module = load(f"from fuzz.cases import Buffer\n{text}")
    values, storages = allocate(module["ARGUMENTS"])
    pitches = {name: -(-len(storage) // ALIGNMENT) * ALIGNMENT for name, storage in storages.items()}
    size, programs = sum(pitches[name] * storages[name].itemsize for name in storages) or 1, math.prod(module["GRID"])
    wanted = max(PROGRAMS // programs, min(BYTES // size, MOST_PROGRAMS // programs))
    replicas = replicas or min(wanted, MOST_BYTES // size)
    kernel = load(f"from fuzz.cases import Buffer\n{replicated(text, module, pitches)}")["kernel"]
    grid = (module["GRID"][0] * replicas, *module["GRID"][1:])
    memory = (_OnCard if target.startswith("cuda") else _OnHost)(target)

    first = scheduled = None
    for _ in range(REPEATS):
        copies = {name: memory.tiled(np.resize(x, pitches[name]), replicas) for name, x in storages.items()}
        for name, spec in module["ARGUMENTS"].items():
            if isinstance(spec, Buffer):
                key = spec.storage or name
                values[name] = memory.typed(copies[key], storages[key].dtype)[spec.offset :]
        launch = functools.partial(memory.launch, kernel, grid, *values.values(), **module["OPTIONS"])
        if scheduled is None:
            scheduled = launch_scheduled(launch, module["SCHEDULE"], text)
        else:
            launch(**scheduled)
        first = first or {name: copy[0] + 0 for name, copy in copies.items()}
        for name, copy in copies.items():
            assert not (differing := int((copy != first[name]).any(1).sum())), f"unsteady: {differing} copies of {name}"
    return {name: memory.download(first[name]).view(x.dtype)[: len(x)] for name, x in storages.items()}


class _OnHost:
    def __init__(self, target):
        self.launch = Launcher(target)

    def tiled(self, array, replicas):
        return np.tile(array.view(np.uint8), (replicas, 1))

    def typed(self, copies, dtype):
        return copies.reshape(-1).view(dtype)

    def download(self, row):
        return row


class _OnCard:
    def __init__(self, target):
        import torch

        self.torch, self.options = torch, {"target": target.partition(":")[2]} if ":" in target else {}

    def launch(self, kernel, grid, *args, **options):
        kernel[grid](*args, **options, **self.options)

    def tiled(self, array, replicas):
        return self.torch.from_numpy(array.view(np.uint8)).cuda().repeat(replicas, 1)

    def typed(self, copies, dtype):
        return copies.view(-1).view(getattr(self.torch, dtype.name))

    def download(self, row):
        return row.cpu().numpy()

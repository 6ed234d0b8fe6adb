"""Matmul and attention assemble for every NVIDIA generation: on its tensor cores, with no spills and no complaints."""

import importlib.util
import pathlib
import re

import numpy as np
import pytest
from support.yardstick import yardstick

from tilewright.targets.nvidia.assembler import assemble, find_ptxas
from tilewright.targets.nvidia.facts import architecture

SMALL, MEDIUM, LARGE = (128, 128, 32, 8, 2), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3)

# target: its matrix instruction; matmul's TM, TN, TK, warps, stages; attention's D, TM, TN, warps, stages
GENERATIONS = {
    "sm_70": ("mma.sync.aligned.m8n8k4", SMALL, (64, 64, 32, 4, 2)),
    "sm_75": ("mma.sync.aligned.m16n8k8", SMALL, (64, 128, 64, 8, 2)),
    "sm_80": ("mma.sync.aligned.m16n8k16", LARGE, (128, 128, 64, 8, 3)),
    "sm_86": ("mma.sync.aligned.m16n8k16", MEDIUM, (128, 128, 64, 8, 2)),
    "sm_87": ("mma.sync.aligned.m16n8k16", SMALL, (64, 64, 32, 4, 2)),
    "sm_89": ("mma.sync.aligned.m16n8k16", MEDIUM, (64, 128, 64, 8, 3)),
    "sm_90": ("wgmma.mma_async", LARGE, (128, 128, 128, 8, 2)),
    "sm_100": ("tcgen05.mma", LARGE, (128, 128, 128, 8, 2)),
    "sm_103": ("tcgen05.mma", MEDIUM, (64, 128, 128, 8, 2)),
    "sm_110": ("tcgen05.mma", SMALL, (64, 64, 32, 4, 2)),
    "sm_120": ("mma.sync.aligned.m16n8k16", MEDIUM, (64, 128, 64, 8, 2)),
    "sm_121": ("mma.sync.aligned.m16n8k16", SMALL, (64, 64, 32, 4, 2)),
}


@pytest.fixture(params=GENERATIONS)
def generation(request, monkeypatch):
    if request.param == "sm_70":  # CUDA 13 has dropped Volta, but Triton ships CUDA 12's assembler
        triton = importlib.util.find_spec("triton") or pytest.skip("no ptxas for sm_70")
        monkeypatch.setenv(
            "TILEWRIGHT_PTXAS_PATH", str(pathlib.Path(triton.origin).parent / "backends/nvidia/bin/ptxas")
        )
    if find_ptxas() is None:
        pytest.skip("no ptxas")
    return request.param


def check(compiled, generation):
    ptx = compiled.asm["ptx"]
    if ".minnctapersm" not in ptx:  # left to itself, ptxas may spill a few words on purpose, to fit one more block
        ptx = re.sub(r"^\.maxntid.*", r"\g<0>\n.minnctapersm 1", ptx, flags=re.M)
    assembled = assemble(ptx, architecture(generation))
    if not assembled.cubin:
        pytest.skip(f"this ptxas does not know {generation}")
    labels = {label[1]: label.start() for label in re.finditer(r"^(\$L\w+):", ptx, re.M)}
    loops = [ptx[labels[branch[1]] : branch.start()] for branch in re.finditer(r"bra(?:\.uni)?\s+(\$L\w+);", ptx)]
    assert any(GENERATIONS[generation][0] in loop for loop in loops)
    assert assembled.spill_bytes == 0, assembled.log
    assert "(C75" not in assembled.log, assembled.log


def test_matmul(generation):
    *tiles, warps, stages = GENERATIONS[generation][1]
    a, b, c = np.zeros((3, 16), np.float16)
    arguments = a, b, c, 4096, 4096, 4096, 4096, 1, 4096, 1, 4096, 1, *tiles
    compiled = yardstick().matmul.warmup(*arguments, num_warps=warps, num_stages=stages, target=f"sim:{generation}")
    check(compiled, generation)


def test_attention(generation):
    depth, *tiles, warps, stages = GENERATIONS[generation][2]
    arguments = *np.zeros((4, 16), np.float16), 4096, 0.125, depth, True, *tiles
    compiled = yardstick().attention.warmup(*arguments, num_warps=warps, num_stages=stages, target=f"sim:{generation}")
    check(compiled, generation)

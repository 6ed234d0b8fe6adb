"""Run under `tilewright run --pretend-cuda` by test_pretend_cuda.py: what programs do with a GPU."""

import io
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tilewright import kernels

CARD = torch.device("cuda", 0)


@triton.jit
def square(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(tl.target_info.cuda_capability_geq(9))
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n)
    squares = tl.inline_asm_elementwise("mul.f32 $0, $1, $1;", "=f,f", [values], tl.float32, True, 1)
    tl.store(out + i, squares, i < n)


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        assert x.is_cuda and x.dtype == torch.float32
        out = torch.empty(x.shape, device=x.device)
        with torch.cuda.device(x.device.index):
            square[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        assert grad.is_cuda
        return grad * ctx.saved_tensors[0] * torch.full((), 2.0, device="cuda")


def test_every_way_onto_the_card():
    host = torch.ones(3)
    made = [torch.ones(3, device="cuda"), torch.tensor([1.0] * 3, device=0), torch.ones_like(host, device=CARD)]
    moved = [host.cuda(), host.cuda(0), host.to("cuda"), host.to(made[0]), host.type_as(made[0])]
    moved += [host.to(device="cuda:0", non_blocking=True), torch.as_tensor(host.numpy(), device="cuda")]
    derived = [made[0] * 1, made[0][:], made[0].new_ones(3), made[0].to(torch.float16), torch.cat([made[0]])]
    with torch.device("cuda"):
        made.append(torch.ones(3))
    for x in made + moved + derived:
        assert (x.device, x.is_cuda, x.is_cpu, x.tolist()) == (CARD, True, False, [1, 1, 1])
    assert all(x.data_ptr() != host.data_ptr() for x in moved)
    assert host.device.type == torch.from_numpy(np.ones(3)).device.type == host.pin_memory().device.type == "cpu"
    with pytest.raises(RuntimeError, match="no cuda:1"):
        host.to("cuda:1")


def test_only_a_move_between_devices_copies():
    x = torch.full((5,), 3.0, device="cuda")
    before = x.cpu()
    assert x.cuda() is x and x.to("cuda") is x and before.cpu() is before and not before.is_cuda
    square[(1,)](x, x, 5, 8)
    assert before.tolist() == [3] * 5 and x.tolist() == [9] * 5


def test_experts_are_counted_as_on_a_card():
    counts = torch.histc(torch.tensor([3, 0, 3, 1], device="cuda", dtype=torch.int32), bins=4, min=0, max=3)
    assert (counts.tolist(), counts.dtype, counts.device) == ([1, 1, 0, 2], torch.int32, CARD)
    assert torch.cuda.device(counts.device).idx == 0


def test_a_model_trains():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=0.05), torch.amp.GradScaler("cuda", init_scale=4)
    x, losses = torch.randn(16, 8, device="cuda", generator=torch.Generator("cuda").manual_seed(1)), []
    for _ in range(20):
        with torch.autocast("cuda", torch.bfloat16):
            hidden = torch.compile(model)(x)
            losses.append(Square.apply(hidden).mean())
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert hidden.dtype == torch.bfloat16 and model.weight.grad.is_cuda and losses[-1] < losses[0] / 10


def test_checkpoints_keep_their_device():
    file = io.BytesIO()
    torch.save([torch.ones(2, device="cuda"), torch.ones(2)], file)
    for place, expected in [(None, [True, False]), ("cpu", [False, False]), ("cuda", [True, True])]:
        assert [x.is_cuda for x in torch.load(io.BytesIO(file.getvalue()), map_location=place)] == expected


def test_the_card_is_described_and_timed():
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().backend, driver.get_active_torch_device()) == ("cuda", CARD)
    assert torch.cuda.get_device_capability() == (9, 0) and torch.cuda.get_device_properties(0).multi_processor_count
    x, (start, end) = torch.ones(64, device="cuda"), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        assert triton.testing.do_bench(lambda: square[(1,)](x, x, 64, 64), warmup=1, rep=2) > 0
        end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 1
    with pytest.raises(triton.TritonError, match="CUDA graphs need a real GPU"):
        torch.cuda.CUDAGraph()
    assert isinstance(None, torch.cuda.CUDAGraph | None)


def test_the_kernel_library():
    x = torch.randn(4, 20, device="cuda")
    torch.testing.assert_close(kernels.softmax(x), x.softmax(-1))


def test_threads_and_children():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda").is_cuda))
    thread.start()
    thread.join()
    assert seen == [True]
    subprocess.run([sys.executable, "-c", "import torch, triton; assert torch.ones(1).cuda().is_cuda"], check=True)

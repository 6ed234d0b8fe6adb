"""The library as PyTorch custom ops."""

import pytest
from library_checks import assert_near, f16, random, torch

from tilewright import kernels
from tilewright.errors import UnsupportedError
from tilewright.kernels.support.tiling import machine_of
from tilewright.runtime import devices
from tilewright.runtime.arrays import HOST, Place


def block(x, w, gain, labels):
    h = kernels.matmul(kernels.rms_norm(x, gain), w, gain, "gelu")[None, None]
    h = kernels.dropout(kernels.attention(h, h, h, causal=True), 0.25, 3)[0, 0]
    return kernels.cross_entropy(kernels.softmax(h), labels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_graph_gives_the_eager_gradients(device, dynamic):
    inputs = [random(device, *shape).requires_grad_() for shape in ((7, 6), (6, 6), (6,))]
    labels = torch.randint(6, (7,), device=device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    got, expected = (torch.autograd.grad(fn(*inputs, labels), inputs) for fn in (compiled, block))
    for mine, theirs in zip(got, expected, strict=True):
        assert theirs.any()
        assert_near(mine, theirs)


def test_the_other_functions_compile_too(device):
    def forward(x, w, sizes):
        y = kernels.shift_conv(kernels.conv2d(x, w, padding=1), w[:, :, 0, 0], [(0, 1), (-1, 0), (0, 0)])
        return kernels.grouped_matmul(kernels.decode_attention(y[:, :, 0], y, y)[0, :, :3], w[0], sizes)

    inputs = random(device, 2, 3, 5, 5), random(device, 3, 3, 3, 3), torch.tensor([1, 0, 2], device=device)
    assert_near(torch.compile(forward, fullgraph=True, backend="aot_eager")(*inputs), forward(*inputs))


def test_meta_tensors_give_shapes():
    assert kernels.matmul(torch.empty(2, 3, 4, device="meta"), torch.empty(4, 5, device="meta")).shape == (2, 3, 5)


def test_a_missing_gradient_is_an_error(device):
    out = kernels.shift_conv(random(device, 1, 1, 1, 1).requires_grad_(), random(device, 1, 1), [(0, 0)])
    with pytest.raises(UnsupportedError, match="no gradient of shift_conv"):
        out.sum().backward()


def test_tiles_are_chosen_for_the_amd_gpu_that_pytorch_calls_cuda(monkeypatch):
    class OnAGpu(torch.Tensor):
        is_cpu, device = False, torch.device("cuda:1")

    asked, cpu = [], devices.open_device(HOST, "cpu")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(devices, "device_for", lambda place: asked.append(place) or cpu)
    machine_of(OnAGpu())
    assert asked == [Place("hip", 1)]


def test_mixing_arrays_and_tensors_is_refused():
    with pytest.raises(kernels.InputError, match="a is a tensor on cpu, but b is a NumPy array"):
        kernels.matmul(torch.ones(2, 2), torch.ones(2, 2).numpy())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_with_new_data():
    x, w, seed = random("cuda", 128, 64, dtype=f16), random("cuda", 64, 64, dtype=f16), torch.tensor(1, device="cuda")

    def forward():
        h = kernels.matmul(kernels.layer_norm(x), w)[None, None]
        return kernels.dropout(kernels.attention(h, h, h, causal=True), 0.5, seed)

    before, graph = forward(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward()
    x.neg_()
    seed.add_(1)
    graph.replay()
    assert torch.equal(out, forward()) and not torch.equal(out, before)

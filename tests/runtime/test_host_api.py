"""What libraries written for Triton do with a kernel, besides launching it."""

import collections
import json

import numpy as np
import pytest
from runtime_fixtures import announced, cache_dir, compilations, python_launches  # noqa: F401
from runtime_kernels import aligned, copy_block, fresh, increment, put, scale

import tilewright as tw
import tilewright.language as tl
from tilewright.compat import knobs
from tilewright.runtime.jit import compute_cache_key

each = pytest.mark.parametrize
Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.fixture(autouse=True)
def on_the_host(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "0")


@each("target", ["sim:sm_90", "sim:gfx942"])
def test_a_grid_can_be_sized_by_registers_on_a_simulator(target):
    x = aligned(64)
    compiled = fresh(scale).warmup(x, x, 24, 1, grid=(1,), target=target)
    compiled._init_handles()
    assert 0 < compiled.n_regs <= 256 and compiled.n_spills == 0


def test_the_binder_finds_what_a_launch_compiled():
    kernel, x = fresh(scale), aligned(64)
    compiled = kernel[(1,)](x[1:], x, 24, 1, num_warps=4)
    kernels, keys, target, _, binder = kernel.device_caches[0]

    def found(*args, **kwargs):
        return kernels.get(compute_cache_key(keys, *binder(*args, **kwargs)[1:]))

    arguments, specialization, options = binder(x[1:], x, factor=1, n=32, debug=False)
    assert list(arguments) == kernel.arg_names and options == {"debug": False} and target.backend == "cpu"
    assert specialization == [("*fp32", ""), ("*fp32", "D"), ("i32", "D"), ("constexpr", 1), ("constexpr", 32)]
    assert list(kernels.values()) == [compiled] == [found(x[3:], aligned(4), -7, 1, instrumentation_mode="")]
    assert [found(x, x, 24, 1), found(x[1:], x, 24, 1.0), found(x[1:], x, 24, 1, num_warps=2)] == [None] * 3


@each("edit", ["clear all", "clear one device", "delete one", "replace"])
def test_variants_that_are_dropped_are_made_again(edit, announced, python_launches):
    kernel, x = fresh(increment), np.zeros(8, np.float32)
    first = kernel[(1,)](x, 8, 8)
    assert kernel[(1,)](x, 8, 8) is first is kernel.run(x, 8, 8, grid=(1,), warmup=False)
    if edit == "clear all":
        kernel.device_caches.clear()
    elif edit == "clear one device":
        kernel.device_caches[0][0].clear()
    elif edit == "delete one":
        del kernel.device_caches[0][0][announced[0]["key"]]
    else:
        kernel.device_caches = collections.defaultdict(kernel.create_binder)
    second = kernel[(1,)](x, 8, 8)
    assert second is not first and list(kernel.device_caches[0][0].values()) == [second]
    assert len(announced) == 2 and (x == 4).all()


def test_a_launch_can_be_compiled_in_steps_ahead_of_time(compilations):
    kernel, args, kwargs = fresh(scale), (aligned(32), aligned(32), 24, 1), {"BLOCK": 64, "num_warps": 2}
    kernels, keys, target, backend, binder = kernel.device_caches["any key"]
    arguments, specialization, given = binder(*args, **kwargs)
    options, *described = kernel._pack_args(backend, kwargs, arguments, specialization, given)
    compiled = kernel.compile(kernel.ASTSource(kernel, *described), target=target, options=vars(options))
    kernels[compute_cache_key(keys, specialization, given)] = compiled
    assert kernel[(1,)](*args, **kwargs).hash == compiled.hash and len(compilations) == 1


def test_hooks_before_and_after_get_the_same_true_data(announced, monkeypatch):
    kernel, before = fresh(scale), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **what: before.append((what, len(announced))))
    kernel[(1,)](aligned(32), aligned(32), 32, 1, num_warps=2)
    assert before == [(announced[0], 0)]
    what, details = announced[0], announced[0]["compile"]
    assert (what["fn"].name, what["fn"].module, what["fn"].jit_function) == ("scale", "runtime_kernels", kernel)
    assert list(details["signature"].values()) == ["*fp32", "*fp32", "i32", "constexpr", "constexpr"]
    assert details["constants"] == {(3,): 1, (4,): 32} and ["tt.divisibility", 16] in details["configs"][0][2,]
    assert (details["num_warps"], details["device"], what["is_manual_warmup"]) == (2, 0, False)
    assert what["repr"].startswith("scale[num_warps=2") and what["key"] in kernel.device_caches[0][0]


def test_tuning_announces_each_configuration_once(announced, monkeypatch):
    before = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **what: before.append(what))
    tw.autotune([tw.Config({"BLOCK": size}) for size in (8, 16)], key=[])(fresh(increment))[(1,)](aligned(8), 8)
    assert before == announced and [what["is_manual_warmup"] for what in before] == [False] * 2


def test_a_relaunch_that_compiles_is_announced(announced):
    x = aligned(32)
    fresh(scale)[(1,)](x, aligned(32), 32)[(1,)](x, x, 32, 2, 32)
    assert len(announced) == 2


def test_the_hook_before_can_forbid_it_all(monkeypatch, compilations):
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: True)
    kernel, x = fresh(increment), np.zeros(8, np.float32)
    tuned = tw.autotune([tw.Config({"BLOCK": size}) for size in (8, 16)], key=[])(kernel)
    assert [kernel[(1,)](x, 8, 8), kernel.warmup(x, 8, 8, grid=(1,)), tuned[(1,)](x, 8)] == [None] * 3
    assert not x.any() and not compilations and not tuned.cache


@tw.jit
def twice(x):
    return 2 * x


@tw.jit
def of_every_kind(source, out, pair, one, nothing, TYPE: tl.constexpr, FUNCTION: tl.constexpr, SIZES: tl.constexpr):
    total = tl.sum(source.load([0, 0])) + pair.first + pair.second + one + SIZES[1]
    tl.store(out, FUNCTION(total.to(TYPE)))


def test_preloading_makes_the_very_variant(announced):
    source, out = tw.TensorDescriptor(aligned(8), [2, 4], [4, 1], [2, 4], padding="nan"), aligned(1)
    args = source, out, Pair(2, 0.5), 1, None, tl.float16, twice, (3, 4)
    first = fresh(of_every_kind)[(1,)](*args, num_warps=2)
    data, kernel = announced[0]["compile"]["specialization_data"], fresh(of_every_kind)
    preloaded = kernel.preload(data)
    assert preloaded.hash == first.hash and kernel[(1,)](*args, num_warps=2) is preloaded and out == 71
    assert [what["is_manual_warmup"] for what in announced] == [False, True]
    with pytest.raises(RuntimeError, match="is for test_host_api.of_every_kind, not runtime_kernels.put"):
        put.preload(data)
    for damaged in data[:-5], "[]", json.dumps(json.loads(data) | {"constant_vals": []}), None:
        with pytest.raises(tw.LaunchError, match="not specialization data"):
            kernel.preload(damaged)


def test_a_constant_with_no_name_has_no_specialization_data(announced):
    source = tw.TensorDescriptor.from_tensor(aligned(8).reshape(2, 4), [2, 4])
    fresh(of_every_kind)[(1,)](source, aligned(1), Pair(2, 3), 1, None, tl.float16, fresh(twice), (3, 4))
    assert announced[0]["compile"]["specialization_data"] is None


def test_chains_of_launch_hooks(python_launches):
    kernel, x, heard = fresh(increment), np.zeros(8, np.float32), []
    compiled = kernel[(1,)](x, 8, 8)
    chains = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    added = [lambda launch, mark=mark: heard.append(mark + launch.get()["name"][0]) for mark in "ab"]

    def launch_both_ways():
        kernel[(1,)](x, 8, 8)
        compiled.run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, *chains, x, 8, 8)

    launch_both_ways(), launch_both_ways()
    assert len(python_launches) == 2 and all(isinstance(chain, knobs.HookChain) for chain in chains)
    try:
        for chain in chains:
            chain.add(added[0]), chain.add(added[1]), chain.add(added[0])
        launch_both_ways()
    finally:
        for chain in chains:
            chain.remove(added[0]), chain.remove(added[1]), chain.remove(added[0])
    launch_both_ways()
    assert heard == ["ai", "bi", "bi", "ai"] * 2 and len(python_launches) == 4 and (x == 9).all()


def test_the_listener_and_the_hooks_around_loading(monkeypatch):
    heard, loads = [], []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **what: heard.append(what))
    for name in "kernel_load_start_hook", "kernel_load_end_hook":
        monkeypatch.setattr(
            knobs.runtime, name, lambda module, function, name, *_: loads.append((name, bool(function)))
        )
    for _ in range(2):
        fresh(put)[(1,)](aligned(1), 5)
    assert [(what["src"].name, what["cache_hit"], what["times"].total > 100) for what in heard] == [
        ("put", False, True),
        ("put", True, False),
    ]
    assert loads == [("put", False), ("put", True)] * 2


def test_kernels_are_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "1")
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path / "dump"))
    compiled = fresh(put)[(1,)](aligned(1), 5, target="sim:sm_90")
    dumped = {path.name: path.read_text() for path in (tmp_path / "dump" / compiled.hash).iterdir()}
    assert dumped["put.ptx"] == compiled.asm["ptx"] and dumped["put.ttir"] == compiled.asm["ttir"]


def test_a_kernel_describes_its_source():
    kernel = fresh(put)
    key = kernel.cache_key
    assert kernel.raw_src[0] == "@tw.jit\n" and "".join(kernel.raw_src[1:]) == kernel.src
    assert kernel.starting_line_number == kernel.span.line - 1 and kernel.module == "runtime_kernels"
    assert kernel.parse().body[0].name == "put" and kernel.hash == key == kernel.cache_key
    kernel.raw_src, kernel.starting_line_number = [], 1
    assert (kernel.raw_src, kernel.starting_line_number) == ([], 1)


@each("target", ["cpu", "sim:sm_90"])
@each("grid", [(0, 3), (3, 0, 2), (-1,), (4, -2), (0, 70000), (2, 1, 1, 1)], ids=str)
def test_grids_that_triton_takes(grid, target):
    out = np.zeros(1, np.int32)
    put[grid](out, 5, target=target)[grid](out, 6)
    assert out == 6 * (len(grid) == 4)


def test_launch_errors_are_the_classes_that_callers_catch():
    out = np.zeros(1, np.int32)
    for expected, launch in [
        (RuntimeError, lambda: put[1, 65536](out, 5, target="sim:sm_90")),
        (TypeError, lambda: put[(1,)](out)),
        (KeyError, lambda: put[(1,)](out, 5, unknown=1)),
        (OverflowError, lambda: put[(1,)](out, 2**64)),
    ]:
        with pytest.raises(expected) as caught:
            launch()
        assert isinstance(caught.value, tw.LaunchError)


@tw.jit
def add_bias(out, bias, extra, has_bias, one, VALUE: tl.constexpr):
    value = VALUE * one
    if has_bias:
        value += tl.load(bias)
    tl.store(out, value)


def test_relaunches_with_none(compilations, python_launches):
    out, bias = np.zeros(1, np.int32), np.int32([100])
    compiled = fresh(add_bias)[(1,)](out, bias, None, True, 1, 5)
    for args, expected in [
        ((bias, None, True, 1, 5), 105),
        ((None, None, False, 1, 5), 5),
        ((bias, None, True, None, None), 105),  # placeholders for the constants
        ((None, None, False, 1), 5),  # without the constexprs
        ((bias, True, 1), 105),  # without any constant
    ]:
        for _ in range(2):
            out[0] = 0
            compiled[(1,)](out, *args)
            assert out == expected
    assert len(compilations) == 1 and len(python_launches) == 6
    with pytest.raises(TypeError, match="takes 6 arguments, not 1"):
        compiled[(1,)](out)


def test_a_relaunch_with_another_padding_gets_its_own_code():
    x, out = aligned(4).reshape(1, 4), np.zeros((2, 4), np.float32)
    compiled = fresh(copy_block).warmup(tw.TensorDescriptor.from_tensor(x, [2, 4]), out, 2, 4, grid=(1,))
    compiled[(1,)](tw.TensorDescriptor.from_tensor(x, [2, 4], padding="nan"), out, 2, 4)
    assert np.isnan(out[1]).all()

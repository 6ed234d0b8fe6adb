"""Records a launch in PyTorch's autograd graph, as an in-place operation on the tensors that it writes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from tilewright.autodiff import forward, reverse
from tilewright.autodiff.derivatives import Saving, derivatives_of
from tilewright.autodiff.layouts import whole_storage
from tilewright.autodiff.recording import Named, Recording, Tensors, group, record, tensors_of, written_by
from tilewright.autodiff.transform.memory import Question
from tilewright.errors import DerivativeError, OutOfResources
from tilewright.runtime import descriptions
from tilewright.runtime.compiled import Prepared
from tilewright.runtime.hooks import diverted
from tilewright.schedule import Schedule
from tilewright.targets.binary import Options

if TYPE_CHECKING:
    from tilewright.autodiff.decorator import Differentiable

T = TypeVar("T")


class _Launched(NamedTuple):
    """Lives only until autograd has the tensors, which must not be kept from it."""

    recording: Recording
    tensors: list[torch.Tensor]  # of each buffer, as the user has them
    kept: dict[int, torch.Tensor]  # what the derivatives read: the tensor, or a copy of its storage if it is written
    saved: Named  # the results of its loops


@dataclasses.dataclass(frozen=True)
class _Keys:
    """Those of a `_Launched`, for the tensors that autograd keeps."""

    kept: list[int]
    saved: list[str]


def untraced(function: Callable[..., T]) -> Callable[..., T]:
    """After a graph break, Dynamo traces whatever is called. It would take the launch for one without a derivative."""
    disabled: list[Callable[..., T]] = []

    @functools.wraps(function)
    def call(*args: Any) -> T:
        if not disabled and "torch._dynamo" in sys.modules:  # importing it is slow
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args)

    return call


@untraced
def launch(kernel: Differentiable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(_tensors_in((*args, *kwargs.values())))
    if not any(map(_is_tracked, tensors)):
        compiled = kernel.fn.run(*args, grid=grid, warmup=False, **kwargs)
        if compiled and tensors:
            named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            _bump_versions(_tensors_in(tuple(named.get(name) for name in compiled.writes)))
        return compiled
    users = {id(_unwrapped(tensor)): tensor for tensor in tensors}
    launches: list[_Launched] = []

    def note(function: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees the launch once tuners and heuristics have had their say."""
        if function is not kernel.function or warmup:
            return None
        prepared = function.prepare(args, kwargs)
        extents = prepared.extents(grid)
        launched, saving = _before_launch(prepared, extents, users)
        saved = _launch_saving(saving, launched.recording, prepared) if saving else {}
        compiled = prepared.kernel if saved else function.launch_undiverted(extents, args, kwargs)
        launches.append(launched._replace(saved=saved))
        return compiled

    args, keywords = descriptions.map_leaves(_unwrapped, (args, tuple(kwargs.values())))
    with diverted(note), torch._C._DisableFuncTorch():
        compiled = kernel.fn.run(*args, grid=grid, warmup=False, **dict(zip(kwargs, keywords, strict=True)))
    for recording, buffers, kept, saved in launches:
        _bump_versions(buffers[at] for at in recording.written.difference(recording.outputs))
        if recording.outputs and all(recording.grid):
            copies = [tensor for at, tensor in kept.items() if at in recording.written]
            _Launch.apply(recording, _Keys(sorted(kept), list(saved)), *buffers, *copies, *saved.values())
    return compiled


def _tensors_in(arguments: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for _, leaf in descriptions.walk(arguments):
        if isinstance(tensor := leaf if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None), torch.Tensor):
            yield tensor


def _bump_versions(tensors: Any) -> None:
    """So that autograd notices if it had saved them."""
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])


def _wants_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _may_have_tangent(tensor: torch.Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def _is_tracked(tensor: torch.Tensor) -> bool:
    return _wants_gradient(tensor) or _may_have_tangent(tensor)


def _unwrapped(value: Any) -> Any:
    """`torch.func` tracks tensors by wrapping them."""
    while isinstance(value, torch.Tensor) and _functorch.is_gradtrackingtensor(value):
        value = _functorch.get_unwrapped(value)
    return value


def _before_launch(prepared: Prepared, grid: Any, users: dict[int, torch.Tensor]) -> tuple[_Launched, Saving | None]:
    plain, kernel = tensors_of(prepared), prepared.kernel
    numbers = {leaf.name: value for leaf, value in zip(prepared.call.leaves, prepared.call.values, strict=True)}
    derivatives = derivatives_of(kernel, grid, numbers)  # first, since it may refuse the kernel
    given = {name: users.get(id(tensor), tensor) for name, tensor in plain.items()}
    tensors, buffer_of = group(given, written_by(prepared), kernel.src.fn.span)
    recording = record(prepared, grid, [_unwrapped(tensor) for tensor in tensors], buffer_of)
    inputs = frozenset(at for at, tensor in enumerate(tensors) if _is_tracked(tensor))
    question = Question(recording.buffer_of, inputs, frozenset(recording.outputs))
    needed = recording.read if any(map(_may_have_tangent, tensors)) else derivatives.needed(question)
    kept = {at: tensors[at] for at in sorted(needed)}
    kept |= {at: whole_storage(_unwrapped(tensors[at]).detach()).clone() for at in needed & recording.written}
    return _Launched(recording, tensors, kept, {}), derivatives.saving(question) if _may_save(kernel.options) else None


def _may_save(options: Options) -> bool:
    """Whoever asks for one of these means the kernel itself."""
    is_special = options.check_bounds or options.launch_pdl or options.launch_cooperative_grid or options.maxnreg
    return not is_special and options.schedule == Schedule()


def _launch_saving(saving: Saving, recording: Recording, prepared: Prepared) -> Named:
    """Gives nothing if it has not run."""
    numbers, preferred = recording.numbers(), prepared.kernel.options.preferred_schedule
    saved = recording.allocate(saving.results, numbers)
    try:
        values = numbers | tensors_of(prepared) | saved
        saving.function.launch(recording.grid, values, preferred_schedule=preferred, **recording.options)
    except OutOfResources:
        return {}
    return saved


class _Launch(torch.autograd.Function):
    """The kernel has run. The inputs are each buffer, the old contents of those it overwrote, and what it saved."""

    @staticmethod
    def forward(recording: Recording, keys: _Keys, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensors[at] for at in recording.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        recording, keys, *tensors = inputs
        ctx.recording, ctx.keys = recording, keys
        copies = iter(tensors[len(recording.layouts) :])
        saved = [next(copies) if at in recording.written else tensors[at] for at in keys.kept]
        saved += copies
        ctx.mark_dirty(*(tensors[at] for at in recording.outputs))
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        recording = ctx.recording
        given = {at: grad for at, grad in zip(recording.outputs, grads, strict=True) if grad is not None}
        inputs = frozenset(at for at, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed)
        found = _derive(ctx, given, functools.partial(reverse.gradients, recording, inputs=inputs)) if given else {}
        return None, None, *(found.get(at) for at in range(len(ctx.needs_input_grad) - 2))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        recording = ctx.recording
        given = {at: tangent for at, tangent in enumerate(tangents[: len(recording.layouts)]) if tangent is not None}
        found = _derive(ctx, given, functools.partial(forward.tangents, recording))
        return tuple(given[at].copy_(found[at]) if at in given else found[at] for at in recording.outputs)


@untraced
def _derive(ctx: Any, given: Tensors, compute: Callable[[Tensors, Named, Tensors], Tensors]) -> Tensors:
    recording: Recording = ctx.recording
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        error.add_note(f"{recording.kernel.src.fn.span}: the derivative of {recording.kernel.name} needs what it read")
        raise

    def on_plain_tensors(*tensors: torch.Tensor) -> list[torch.Tensor | None]:
        kept = dict(zip(ctx.keys.kept, tensors, strict=False))
        results = dict(zip(ctx.keys.saved, tensors[len(kept) :], strict=False))
        storages = {at: x if at in recording.written else recording.layouts[at].storage_of(x) for at, x in kept.items()}
        found = compute(storages, results, dict(zip(given, tensors[len(saved) :], strict=True)))
        return [found.get(at) for at in range(len(recording.layouts))]

    results = _Final.apply(on_plain_tensors, recording, *saved, *given.values())
    return {at: result for at, result in enumerate(results) if result is not None}


class _Final(torch.autograd.Function):
    """Unwraps tensors for a derivative, and refuses to be differentiated again."""

    @staticmethod
    def forward(compute: Callable[..., Any], recording: Recording, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return tuple(result if result is None else result.detach() for result in compute(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.span = inputs[1].kernel.src.fn.span

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise DerivativeError("a kernel's derivative cannot be differentiated again", ctx.span)

    jvp = backward


for _function in _Launch, _Final:  # `apply` asks for this at every call
    _function.forward.__signature__ = inspect.signature(_function.forward)  # type: ignore[union-attr]

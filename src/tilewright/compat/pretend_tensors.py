"""PyTorch tensors that live on the host and say that they are on cuda:0.

Each storage is marked as the card's or the host's when it is first seen. A result takes the mark of the device that the
call names, or else is the card's if any argument is. A move between the two copies, as a real one does:

    x = torch.ones(4, device="cuda")    # made on the host, and marked as the card's
    before = x.cpu()                    # a copy, which a kernel's writes to x leave alone
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
_ON_CARD = {"device": CARD, "is_cuda": True, "is_cpu": False, "get_device": 0}
_MAY_SHARE_MEMORY = (torch.as_tensor, torch.asarray)
_MARK = "_is_on_pretended_card"
_thread = threading.local()


def is_card(device: Any) -> bool:
    """PyTorch takes a bare number for a GPU."""
    if isinstance(device, int):
        kind, index = "cuda", device
    else:
        kind, index = torch.device(device).type, torch.device(device).index
    if kind == "cuda" and index:
        raise RuntimeError(f"there is no cuda:{index}: --pretend-cuda offers one device")
    return kind == "cuda"


def mark(storage: Any, on_card: bool) -> bool:
    """Marks it, unless that has been done, and tells whether it is the card's."""
    return vars(storage).setdefault(_MARK, on_card)


def _marks(values: Any, on_card: bool) -> list[bool]:
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    with torch._C.DisableTorchFunction():
        return [mark(x.untyped_storage(), on_card) for x in tensors if x.is_cpu and _has_storage(x)]


def _has_storage(x: Any) -> bool:
    return torch._C._has_storage(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def _any_on_card(values: Any) -> bool:
    """What autograd makes is not seen being made. Everything else that is unmarked comes from the host."""
    return any(_marks(values, getattr(_thread, "differentiates_on_card", False)))


class Pretence(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _ON_CARD:
            is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tilewright.")  # we need the truth
            return _ON_CARD[name] if not is_ours and _any_on_card(args[0]) else func(*args, **kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0].clone() if name == "pin_memory" else None
        if func in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.type_as):
            args, kwargs = args[:1], _keywords_of_to(name, args[1:], kwargs)
            func = torch.Tensor.to
        if name == "histc" and _any_on_card(args) and not args[0].is_floating_point():  # the host counts only floats
            return _call(lambda x, *rest, **named: func(x.double(), *rest, **named).to(x.dtype), args, kwargs)
        if func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE  # of `torch.set_default_device`, or None
        kwargs.pop("pin_memory", None)
        return _call(func, args, kwargs)


def _keywords_of_to(method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every way to move a tensor, spelled as `to(device=, ...)`."""
    if method == "cpu":
        return kwargs | {"device": HOST}
    if method == "cuda":
        named = dict(zip(("device", "non_blocking"), args, strict=False)) | kwargs
        return named | {"device": named.get("device") or CARD}
    first = args[0] if args else kwargs.pop("other", None)
    if isinstance(first, torch.Tensor):
        args = CARD if _any_on_card(first) else first.device, first.dtype, *args[1:]
    elif isinstance(first, torch.dtype):
        args = None, *args
    return dict(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False)) | kwargs


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    on_card, device = _any_on_card((args, kwargs)), kwargs.get("device")
    if device is None:
        result = func(*args, **kwargs)
        _marks(result, on_card)
        return result
    on_card = is_card(device)
    result = func(*args, **kwargs | {"device": HOST if on_card else device})
    if _marks(result, on_card and func not in _MAY_SHARE_MEMORY) == [not on_card]:
        result = result.clone()
        _marks(result, on_card)
    return result


@contextlib.contextmanager
def _differentiating(on_card: bool) -> Iterator[None]:
    outer, _thread.differentiates_on_card = getattr(_thread, "differentiates_on_card", False), on_card
    try:
        with Pretence():
            yield
    finally:
        _thread.differentiates_on_card = outer


def _pretending(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """A mode is off during the calls that it handles, and `backward` is one that runs the program's own code."""

    @functools.wraps(run_backward)
    def pretending(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with _differentiating(_any_on_card(outputs)):
            return run_backward(outputs, *args, **kwargs)

    return pretending


def _saved_location(storage: Any) -> str | None:
    return str(CARD) if mark(storage, False) else None


def _restored(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    setattr(storage, _MARK, True)  # it was read as the host's
    return storage


def install() -> None:
    Pretence().__enter__()
    torch.autograd._engine_run_backward = _pretending(torch.autograd._engine_run_backward)
    torch.serialization.register_package(0, _saved_location, _restored)

    start_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_pretending(thread: threading.Thread) -> None:
        with Pretence():  # each thread has its own modes
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_pretending  # type: ignore[attr-defined]

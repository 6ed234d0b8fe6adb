"""Gives `tensor` its operators, and the builtins that can also be written as methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.language import operators
from tilewright.language.block_pointers import BlockPointer
from tilewright.language.builtin import Builtin
from tilewright.language.constants import unwrap
from tilewright.language.indexing import get_item
from tilewright.language.tensor import tensor

_METHODS = """
    abs argmax argmin associative_scan atomic_add atomic_and atomic_cas atomic_max atomic_min atomic_or atomic_xchg
    atomic_xor broadcast_to cast cdiv ceil clamp cos cumprod cumsum erf exp exp2 expand_dims flip floor gather histogram
    item log log2 max min permute ravel reduce reduce_or reshape rsqrt sigmoid sin softmax sort split sqrt sqrt_rn
    advance atomic_load atomic_poll atomic_store squeeze store sum topk trans unsqueeze view xor_sum
"""


def _operator(apply: Callable[..., tensor], reflected: bool = False) -> Callable[..., tensor]:
    if reflected:
        return lambda self, other, _semantic=None: apply(self.context, unwrap(other), self)
    return lambda self, other, _semantic=None: apply(self.context, self, unwrap(other))


def attach(builtins: Mapping[str, Any]) -> None:
    members = {name: builtins[name] for name in _METHODS.split()}
    for name, apply in operators.BINARY.items():
        members |= {f"__{name}__": _operator(apply), f"__r{name}__": _operator(apply, reflected=True)}
    members |= {f"__{name}__": _operator(apply) for name, apply in operators.COMPARISONS.items()}
    members |= {
        "__neg__": Builtin(operators.negate),
        "__pos__": lambda self: self,
        "__invert__": Builtin(operators.invert),
        "__abs__": builtins["abs"],
        "__matmul__": builtins["dot"],
        "__getitem__": lambda self, index, _semantic=None: get_item(self, unwrap(index)),
        "logical_and": Builtin(operators.logical_and),
        "logical_or": Builtin(operators.logical_or),
        "to": builtins["cast"],
        "T": property(builtins["trans"]),
    }
    for name, member in members.items():
        setattr(tensor, name, member)
    for name in ("advance", "load", "store"):
        setattr(BlockPointer, name, builtins[name])

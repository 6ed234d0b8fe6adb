"""Users' own record types."""

from __future__ import annotations

import inspect
from typing import Any

from tilewright.errors import CompilationError
from tilewright.language.builtin import builtin, find_context
from tilewright.language.constants import constexpr, unwrap
from tilewright.language.context import Context
from tilewright.language.conversion import to_tensor
from tilewright.language.function import annotation_text
from tilewright.language.tensor import Composite, describe, is_run_time, tensor

_BUILDING = "<building>"


class Aggregate(Composite):
    """The base of every class that `aggregate` makes. Its fields can be set only while `__init__` runs."""

    __triton_aggregate__ = True
    __aggregate_fields__: dict[str, str] = {}  # each field's annotation

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cls, fields = type(self), list(self.__aggregate_fields__)
        if len(args) > len(fields) or not set(kwargs) <= set(fields[len(args) :]):
            raise CompilationError(f"{cls.__name__}() takes the fields {', '.join(fields)}, each once")
        for name, value in (dict(zip(fields, args, strict=False)) | kwargs).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if _BUILDING not in vars(self):
            raise CompilationError(
                f"an instance of {type(self).__name__} cannot be changed once it is made",
                hint=f"tl.aggregate_replace(value, {name}=...) gives a changed copy",
            )
        vars(self)[name] = self._checked(vars(self)[_BUILDING], name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={part}' for name, part in self.parts().items())})"

    @classmethod
    def _checked(cls, build: Context, name: str, value: Any) -> Any:
        annotation, value = cls.__aggregate_fields__.get(name), unwrap(value)
        if annotation is None:
            raise CompilationError(f"{cls.__name__} has no field `{name}`")
        if annotation == "constexpr":
            known = value.known if isinstance(value, tensor) else None
            if known is None and is_run_time(value):
                raise CompilationError(f"the field `{name}` is a constexpr, but was given {describe(value)}")
            return constexpr(value if known is None else known)
        return to_tensor(build, value) if annotation == "tensor" and isinstance(value, int | float) else value

    @classmethod
    def create(cls, build: Context, args: Any, kwargs: dict[str, Any]) -> Aggregate:
        self = object.__new__(cls)
        vars(self)[_BUILDING] = build
        initialize = inspect.getattr_static(cls, "__init__")
        if inspect.isfunction(initialize) and not hasattr(initialize, "__triton_builtin__"):
            initialize(self, *args, **kwargs)
        else:
            build.call(initialize, self, *args, **kwargs)
        for name in cls.__aggregate_fields__:
            if name not in vars(self):
                if not hasattr(cls, name):
                    raise CompilationError(f"the field `{name}` of {cls.__name__} was given no value")
                setattr(self, name, getattr(cls, name))
        return self.with_parts({name: vars(self)[name] for name in cls.__aggregate_fields__})


class _AggregateType(type):
    def __call__(cls, *args: Any, _semantic: Context | None = None, **kwargs: Any) -> Any:
        return cls.create(_semantic or find_context([*args, *kwargs.values()]), args, kwargs)  # type: ignore[attr-defined]


def aggregate(cls: type) -> type:
    """Makes a class into an immutable record that kernels can build, pass around and carry through loops.

    Its annotations are its fields, and its methods are tile functions.
    """
    own = {name: annotation_text(annotation) for name, annotation in inspect.get_annotations(cls).items()}
    members = {name: member for name, member in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    members |= {
        "__aggregate_fields__": getattr(cls, "__aggregate_fields__", {}) | own,
        "__qualname__": cls.__qualname__,
    }
    bases = tuple(base for base in cls.__bases__ if base is not object)
    return _AggregateType(cls.__name__, bases if issubclass(cls, Aggregate) else (*bases, Aggregate), members)


@builtin
def aggregate_replace(build: Context, instance: Any, **changes: Any) -> Aggregate:
    """A copy of an aggregate with some fields changed."""
    if not isinstance(instance, Aggregate):
        raise CompilationError(f"aggregate_replace() takes an aggregate, not {describe(instance)}")
    return instance.with_parts(
        instance.parts() | {name: instance._checked(build, name, x) for name, x in changes.items()}
    )

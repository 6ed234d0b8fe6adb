"""Calls a function on a module as soon as the module has been imported, without importing it."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], None]] = {}

    def serve(self, finished: str = "") -> None:
        for name in list(self.waiting):
            module = sys.modules.get(name)
            is_ready = module is not None and (name == finished or not getattr(module.__spec__, "_initializing", False))
            if module is not None and is_ready and (callback := self.waiting.pop(name, None)):
                callback(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        self.serve()  # a module that was half imported when the watch began is served at the next chance
        if name not in self.waiting:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Announcing(spec.loader)  # type: ignore[assignment]
        return spec


class _Announcing:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _WATCHER.serve(module.__name__)


_WATCHER = _Watcher()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.waiting[name] = callback
    _WATCHER.serve()

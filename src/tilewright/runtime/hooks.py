"""Functions that tools install to watch compilations and launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Hooks:
    def __init__(self) -> None:
        # These two are given a `LaunchMetadata`.
        self.launch_enter_hook: Callable[[Any], object] | None = None
        self.launch_exit_hook: Callable[[Any], object] | None = None
        # Given each `CompiledKernel` when it is made, whether by compiling or from the disk cache.
        self.compiled_hook: Callable[[Any], object] | None = None


hooks = Hooks()


class LaunchMetadata:
    """What is known about a launch. The kernel's own `launch_metadata` function runs only if somebody asks."""

    def __init__(self, data: dict[str, Any], more: Callable[[], dict[str, Any]] | None = None) -> None:
        self.data, self._more = data, more

    def get(self) -> dict[str, Any]:
        if self._more is not None:
            self.data, self._more = self.data | self._more(), None
        return self.data

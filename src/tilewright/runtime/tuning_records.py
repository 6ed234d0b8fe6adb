"""Tuning results on disk: one JSON file for each kernel, device, key and set of configurations.

A record's name and contents leave out the compiler's version, so that results outlive an upgrade and travel between
machines with the same device. Both are fixed for format 1.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.runtime import cache, environment

FORMAT = 1


class Question(NamedTuple):
    kernel: str
    source: str
    device: str
    target: str
    key: list[str]
    configs: list[str]  # sorted

    def path(self) -> Path:
        name = hashlib.sha256(json.dumps(list(self)).encode()).hexdigest()
        return environment.cache_directory() / cache.TUNING / f"{name}.json"


def save(question: Question, best: str, milliseconds: Mapping[str, float]) -> None:
    """A configuration that could not run has null for its time."""
    record = {
        "format": FORMAT,
        **{name: value for name, value in question._asdict().items() if name not in ("source", "configs")},
        "best": best,
        "milliseconds": {config: taken if math.isfinite(taken) else None for config, taken in milliseconds.items()},
    }
    cache.store(question.path(), json.dumps(record, indent=1).encode())


def parse(content: bytes) -> dict[str, Any] | None:
    """The record, or None if it is damaged or from a later release."""
    try:
        record = json.loads(content)
        times = record["milliseconds"]
        sound = record["best"] in times and all(isinstance(taken, int | float | None) for taken in times.values())
        return record if sound and record["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def load(question: Question) -> tuple[str, dict[str, float]] | None:
    try:
        record = parse(question.path().read_bytes())
    except OSError:
        return None
    if record is None or record["best"] not in question.configs:
        return None
    times = record["milliseconds"]
    return record["best"], {config: math.inf if taken is None else taken for config, taken in times.items()}

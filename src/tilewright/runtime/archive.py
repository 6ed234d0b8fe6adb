"""Lists and clears the cache, and carries it to other machines.

An export is a ZIP file that holds `manifest.json` and the cache's own files. Every release reads every earlier format.
Tuning results serve any release. Compiled kernels serve only the release that made them, and others skip them.
"""

from __future__ import annotations

import contextlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tilewright
from tilewright.errors import TilewrightError
from tilewright.runtime import cache, environment, tuning_records

FORMAT = 1
MANIFEST = "manifest.json"
LARGEST_ENTRY = 1 << 30
_OURS = re.compile(r"\.?[0-9a-f]{64}(\.json)?(\.[0-9a-f]{16})?")  # entries, locks, and drafts that a crash left
_MEMBER = re.compile(rf"{cache.KERNELS}/[0-9a-f]{{64}}|{cache.TUNING}/[0-9a-f]{{64}}\.json")
# RuntimeError is zipfile's word for a member that is encrypted, or compressed by an unknown method.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError, RuntimeError)


class Counts(NamedTuple):
    kernels: int
    tunings: int
    skipped: int = 0


def files(folder: str) -> list[Path]:
    """Only what Tilewright wrote there: the cache may have been put in a folder that holds other things."""
    return sorted(path for path in (environment.cache_directory() / folder).glob("*") if _OURS.fullmatch(path.name))


def clear(folders: Sequence[str]) -> int:
    """Deletes the entries in these folders, and says how many there were."""
    paths = [path for folder in folders for path in files(folder)]
    for path in (*paths, *files(cache.LOCKS)):
        path.unlink(missing_ok=True)
    return len(paths)


def _is_sound(name: str, content: bytes) -> bool:
    check = cache.unseal if name.startswith(cache.KERNELS) else tuning_records.parse
    return bool(_MEMBER.fullmatch(name) and check(content))


def _count(names: Sequence[str], skipped: int) -> Counts:
    kernels = sum(name.startswith(cache.KERNELS) for name in names)
    return Counts(kernels, len(names) - kernels, skipped)


def export_cache(destination: Path, folders: Sequence[str] = (cache.KERNELS, cache.TUNING)) -> Counts:
    manifest = {"format": FORMAT, "tilewright": tilewright.__version__, "compiler": cache.compiler_fingerprint()}
    paths, buffer = [path for folder in folders for path in files(folder)], io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # somebody cleared it meanwhile
                name, content = f"{path.parent.name}/{path.name}", path.read_bytes()
                if _is_sound(name, content):
                    archive.writestr(name, content)
        names = archive.namelist()[1:]
    cache.write_atomically(destination, buffer.getvalue())
    return _count(names, len(paths) - len(names))


def import_cache(source: Path) -> Counts:
    """Adds an export to the cache. Compiled kernels are programs, so import only what you would run."""
    try:
        with zipfile.ZipFile(source) as archive:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT:
                raise TilewrightError(f"{source} is from a later Tilewright ({manifest.get('tilewright')})")
            same_compiler = manifest["compiler"] == cache.compiler_fingerprint()
            members = [member for member in archive.infolist() if member.filename != MANIFEST]
            usable = [member for member in members if same_compiler or member.filename.startswith(cache.TUNING)]
            contents = {member.filename: archive.read(member) for member in usable if member.file_size < LARGEST_ENTRY}
    except _UNREADABLE as error:
        raise TilewrightError(f"{source} is not an export of Tilewright's cache, or is damaged: {error}") from None
    names = [name for name, content in contents.items() if _is_sound(name, content)]
    for name in names:
        cache.write_atomically(environment.cache_directory() / name, contents[name])
    return _count(names, len(members) - len(names))

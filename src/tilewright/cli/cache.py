"""`tilewright cache`: shows, clears, exports and imports the cache."""

from __future__ import annotations

import argparse
from pathlib import Path

from tilewright.errors import TilewrightError
from tilewright.runtime import archive, cache, environment, tuning_records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action="show")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("show", help="say where the cache is and what it holds (the default)")
    clear = actions.add_parser("clear", help="delete the compiled kernels")
    clear.add_argument("--all", action="store_true", help="and the tuning results")
    export = actions.add_parser("export", help="write the cache to one file, for other machines")
    export.add_argument("file", type=Path)
    export.add_argument("--tuning-only", action="store_true", help="leave the compiled kernels out")
    actions.add_parser("import", help="add an exported file to the cache").add_argument("file", type=Path)


def run(args: argparse.Namespace) -> int:
    try:
        if args.action == "clear":
            deleted = archive.clear([cache.KERNELS, cache.TUNING] if args.all else [cache.KERNELS])
            print(f"Deleted {deleted} entries from {environment.cache_directory()}")
        elif args.action == "export":
            folders = [cache.TUNING] if args.tuning_only else [cache.KERNELS, cache.TUNING]
            _report("Exported", archive.export_cache(args.file, folders), "damaged")
        elif args.action == "import":
            _report("Imported", archive.import_cache(args.file), "damaged or compiled by another release")
        else:
            _show()
    except OSError as error:
        raise TilewrightError(f"{getattr(args, 'file', error.filename)}: {error.strerror}") from None
    return 0


def _report(verb: str, counts: archive.Counts, reason: str) -> None:
    skipped = f"; skipped {counts.skipped} that were {reason}" if counts.skipped else ""
    print(f"{verb} {counts.kernels} compiled entries and {counts.tunings} tuning results{skipped}")


def _show() -> None:
    kernels, tunings = archive.files(cache.KERNELS), archive.files(cache.TUNING)
    megabytes = sum(path.stat().st_size for path in kernels + tunings) / 1e6
    print(environment.cache_directory())
    print(f"{len(kernels)} compiled entries and {len(tunings)} tuning results, {megabytes:.1f} MB")
    records = filter(None, (tuning_records.parse(path.read_bytes()) for path in tunings))
    for line in sorted(f"  {r.get('kernel')} {r.get('key')} on {r.get('device')}: {r['best']}" for r in records):
        print(line)

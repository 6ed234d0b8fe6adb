"""The disk cache: what misses it, and what it survives."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
from runtime_fixtures import cache_dir, compilations, output_of, start_python  # noqa: F401
from runtime_kernels import aligned, fresh, put, put_constant

from tilewright.cli import main
from tilewright.errors import TilewrightError
from tilewright.runtime import archive, cache, compiler, eviction

pytestmark = pytest.mark.usefixtures("cache_dir")

COUNTING = """
from tilewright.runtime import compiler
lower, compiled = compiler.lower, []
compiler.lower = lambda *job: compiled.append(1) or lower(*job)
"""


def stored(kernel, *args, **options):
    out = aligned(4)
    kernel[(1,)](out, *args, **options)
    return out[0]


def test_importing_the_package_is_light():
    code = "import sys, tilewright; print(sorted({'torch', 'llvmlite', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
    code = code.replace("tilewright;", "tilewright.language; tilewright.jit;").replace(", 'numpy'", "")
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_processes_that_share_a_cache_compile_a_kernel_once(tmp_path):
    script = (
        COUNTING
        + "out = aligned(4)\nput[(1,)](out, 5)\nprint(len(compiled), out[0], 'tilewright.passes' in sys.modules)"
    )
    ranks = [start_python(tmp_path, "import sys" + script) for _ in range(3)]
    assert sorted(map(output_of, ranks)) == ["0 5.0 False", "0 5.0 False", "1 5.0 True"]


def test_a_process_killed_while_compiling_blocks_nobody(tmp_path):
    stalling = """
        import time
        from tilewright.runtime import compiler
        compiler.lower = lambda *job: print("compiling", flush=True) or time.sleep(600)
        put[(1,)](aligned(4), 5)
    """
    victim, results = start_python(tmp_path, stalling), []
    try:
        assert victim.stdout.readline() == "compiling\n"
        waiter = threading.Thread(target=lambda: results.append(stored(fresh(put), 5)), daemon=True)
        waiter.start()
        waiter.join(0.5)
        assert not results
    finally:
        victim.kill()
        victim.communicate()
    waiter.join(30)
    assert results == [5]


def test_the_key_covers_what_affects_the_code(compilations, monkeypatch):
    def misses(*args, **options):
        before = len(compilations)
        assert stored(fresh(put_constant), *args, **options) == args[0]
        return len(compilations) > before

    assert misses(1) and not misses(1) and not misses(1, num_stages=5)  # stages mean nothing to a CPU
    assert misses(True) and misses(1.0) and misses(1, debug=True) and misses(1, enable_fp_fusion=False)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
    assert misses(1)
    monkeypatch.setattr(compiler.targets, "toolchain", lambda target: "another processor")
    assert misses(1)
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: "another release")
    assert misses(1) and not misses(1)


def test_the_fingerprint_follows_the_compilers_source(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    (tmp_path / "passes").mkdir()
    fingerprints = set()
    for text in "x = 1", "x = 2":
        (tmp_path / "passes" / "fold.py").write_text(text)
        fingerprints.add(cache.compiler_fingerprint.__wrapped__())
    assert len(fingerprints) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"?" + b[-8:]])
def test_a_damaged_entry_is_rebuilt(cache_dir, compilations, damage):
    entry = cache_dir / "kernels" / fresh(put)[(1,)](aligned(4), 5).hash
    entry.write_bytes(damage(entry.read_bytes()))
    assert [stored(fresh(put), 5) for _ in range(2)] == [5, 5]
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_made_costs_a_warning(cache_dir):
    cache_dir.write_text("a file, where the folder should be")
    with pytest.warns(RuntimeWarning, match="cannot write to its cache"):
        assert stored(fresh(put), 5) == 5


@pytest.mark.skipif(os.name == "nt", reason="no limits on the size of files")
def test_a_full_disk_leaves_no_partial_entry(tmp_path, cache_dir):
    script = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        out = aligned(4)
        put[(1,)](out, 5)
        print(out[0])
    """
    assert output_of(start_python(tmp_path, script, PYTHONDONTWRITEBYTECODE="1")) == "5.0"
    assert not list((cache_dir / "kernels").iterdir())


def test_threads_compile_a_kernel_once(compilations):
    kernel, results = fresh(put), []
    threads = [threading.Thread(target=lambda: results.append(stored(kernel, 5))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [5] * 8 and len(compilations) == 1


def test_ctrl_c_while_compiling_loses_nothing(monkeypatch):
    kernel = fresh(put)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compiler, "lower", lambda *job: signal.default_int_handler(signal.SIGINT, None))
        stored(kernel, 5)
    monkeypatch.setattr(cache, "LONGEST_WAIT", -1)  # were the lock still held, this would wait for ever
    assert stored(kernel, 5) == 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_forking_while_another_thread_compiles(tmp_path):
    script = """
        import os, signal, threading
        def compile_more():
            for value in range(8):
                put_constant[(1,)](aligned(4), value)
        thread = threading.Thread(target=compile_more)
        thread.start()
        statuses = []
        for value in range(100, 104):
            if not (child := os.fork()):
                signal.alarm(60)
                out = aligned(4)
                put_constant[(1,)](out, value)
                os._exit(int(out[0]))
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        thread.join()
        print(statuses)
    """
    assert output_of(start_python(tmp_path, script)) == "[100, 101, 102, 103]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_forking_while_another_thread_is_in_its_first_launch(tmp_path):
    script = """
        import os, signal, threading
        from tilewright.targets import binary
        write_recipe, is_inside, has_forked = binary.write_recipe, threading.Event(), threading.Event()
        def slowly(own):
            if threading.current_thread() is thread:
                is_inside.set()
                has_forked.wait()
            return write_recipe(own)
        binary.write_recipe = slowly
        thread = threading.Thread(target=lambda: binary.Binary("cpu", "other", b"", {}).recipe)
        thread.start()
        is_inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            out = aligned(4)
            put_constant[(1,)](out, 100)
            os._exit(int(out[0]))
        has_forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(start_python(tmp_path, script)) == "100"


def test_tritons_variable_names_a_subfolder_and_wins_under_the_alias(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("TILEWRIGHT_ALIAS", raising=False)
    assert cache.environment.cache_directory() == cache_dir
    monkeypatch.setenv("TILEWRIGHT_ALIAS", "1")
    assert cache.environment.cache_directory() == tmp_path / "triton" / "tilewright"


def test_an_export_serves_another_machine(tmp_path, compilations, monkeypatch, capsys):
    stored(fresh(put), 5)
    assert main(["cache", "export", str(tmp_path / "shipped.zip")]) == 0
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert main(["cache", "import", str(tmp_path / "shipped.zip")]) == 0
    assert stored(fresh(put), 5) == 5 and len(compilations) == 1
    (tmp_path / "elsewhere" / "kernels" / "notes.txt").write_text("not Tilewright's")
    assert main(["cache", "clear"]) == main(["cache"]) == 0
    assert "0 compiled entries" in capsys.readouterr().out.splitlines()[-1]
    assert os.listdir(tmp_path / "elsewhere" / "kernels") == ["notes.txt"]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_export_with_any_byte_damaged_is_refused_or_whole(method, tmp_path, cache_dir):
    cache.get_or_build("a" * 64, lambda: "code")
    archive.export_cache(path := tmp_path / "export.zip")
    with zipfile.ZipFile(path) as export, zipfile.ZipFile(repacked := io.BytesIO(), "w", method) as copy:
        for name in sorted(export.namelist(), reverse=True):
            copy.writestr(name, export.read(name))
    whole, refusals = repacked.getvalue(), 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :])
        try:
            assert sum(archive.import_cache(path)) == 1
        except TilewrightError:
            refusals += 1
    assert refusals > len(whole) // 2 and cache.get_or_build("a" * 64, None) == "code"


def test_the_cache_keeps_to_its_limit_and_to_what_is_in_use(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MEGABYTES", "0.1")
    kept = [cache_dir / "tuning" / f"{'0' * 64}.json", cache_dir / "kernels" / "notes.txt"]
    abandoned = [cache_dir / "kernels" / f".{'0' * 64}.{'0' * 16}", cache_dir / "locks" / ("0" * 64)]
    for path in kept + abandoned:
        cache.write_atomically(path, bytes(200_000))
        os.utime(path, (0, time.time() - 2 * eviction.ABANDONED_SECONDS))
    builds = []
    for number in range(300):
        cache.get_or_build(cache.digest("in use"), lambda: builds.append(1))
        cache.get_or_build(cache.digest(number), lambda: bytes(1000))
    assert 80_000 < sum(status.st_size for status in eviction.listing(cache_dir / "kernels").values()) < 115_000
    assert len(builds) == 1 and cache.has(cache.digest(299)) and not cache.has(cache.digest(0))
    assert [path.exists() for path in kept + abandoned] == [True, True, False, False]
    monkeypatch.setenv("TILEWRIGHT_CACHE_MEGABYTES", "lots")
    with pytest.raises(TilewrightError, match="must be a number"):
        cache.trim()


def test_processes_may_evict_each_others_entries(tmp_path):
    script = """
        from tilewright.runtime import cache
        entry = lambda number: cache.get_or_build(cache.digest(number), lambda: bytes([number]) * 1000)
        print(all(entry(number) == bytes([number]) * 1000 for number in list(range(10)) * 30))
    """
    ranks = [start_python(tmp_path, script, TILEWRIGHT_CACHE_MEGABYTES="0.005", PYTHONWARNINGS="error") for _ in "ab"]
    assert list(map(output_of, ranks)) == ["True", "True"]


def test_an_export_of_format_1_still_opens(cache_dir):
    counts = archive.import_cache(Path(__file__).parent / "samples" / "export-1.zip")
    assert (counts.kernels, counts.tunings, counts.skipped) == (0, 1, 1)


def test_bad_exports_are_refused(tmp_path, cache_dir, capsys):
    def imported(manifest, **members):
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as file:
            for name, content in ({"manifest.json": manifest} | members).items():
                file.writestr(name, content)
        return main(["cache", "import", str(tmp_path / "bad.zip")])

    assert imported('{"format": 2, "tilewright": "9.0"}') == imported("[]") == 1
    assert main(["cache", "import", __file__]) == main(["cache", "import", str(tmp_path / "absent")]) == 1
    errors = capsys.readouterr().err
    assert "from a later Tilewright (9.0)" in errors and "is damaged" in errors and "No such file" in errors
    manifest = f'{{"format": 1, "compiler": "{cache.compiler_fingerprint()}"}}'
    assert imported(manifest, **{"kernels/../../stray": cache.seal(b"x"), f"kernels/{'0' * 64}": b"damaged"}) == 0
    assert "skipped 2" in capsys.readouterr().out
    assert [path.name for path in tmp_path.rglob("*")] == ["bad.zip"]

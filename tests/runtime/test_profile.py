"""`tilewright profile`, and what the tools do on a GPU's driver."""

import html.parser
import json
import sys

import numpy as np
import pytest
from runtime_fixtures import cuda, mock_library  # noqa: F401

import tilewright as tw
import tilewright.language as tl
from tilewright.cli import main
from tilewright.costs import costs_of
from tilewright.errors import KernelError
from tilewright.profiling import Recorder, roofline, summarise
from tilewright.profiling.report import report_of
from tilewright.runtime import CompiledKernel
from tilewright.runtime.hooks import watching_launches
from tilewright.runtime.options import parse_options

SCRIPT = """import sys, time
import numpy as np
import tilewright as tw
import tilewright.language as tl

@tw.jit
def waves(x, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + i)  # <script>alert("[bold]")</script>
    for _ in range(n):
        value = tl.sin(value * 3)
        value += 1
    tl.store(x + i, value)

x = np.ones(1024, np.float32)
waves[(4,)](x, 20_000)
start = time.process_time()
while time.process_time() < start + 0.5:
    waves[(4,)](x, 20_000)
sys.exit(3)
"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        if self.rows and data.strip():
            self.rows[-1].append(data.strip())


@pytest.fixture(autouse=True)
def _small_roofs(monkeypatch):
    monkeypatch.setattr(roofline, "PRODUCT_SIDES", {"cpu": 256, "gpu": 256})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is sampled")
def test_the_slow_line_is_found_in_the_table_and_the_report(tmp_path, monkeypatch, capsys):
    (tmp_path / "wavés.py").write_text(SCRIPT)
    for name, value in ("tilewright.cli.run.alias_triton", int), ("sys.argv", sys.argv), ("sys.path", list(sys.path)):
        monkeypatch.setattr(name, value)
    assert main(["profile", "--out", str(tmp_path), str(tmp_path / "wavés.py")]) == 3
    first = capsys.readouterr().out.partition(" samples\n")[2].splitlines()[0].split()
    assert int(first[0].rstrip("%")) > 70 and first[1] == "wavés.py:11"

    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert not page.tags & {"script", "link", "img"}
    assert [first[0], "11", "value = tl.sin(value * 3)"] in page.rows
    assert any(row[-1:] == [SCRIPT.splitlines()[8].strip()] for row in page.rows)
    launches = [
        event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert str(len(launches)) in page.rows[1] and launches[0]["args"]["bytes"] == 2 * 4096
    assert launches[0]["ts"] + launches[0]["dur"] <= launches[1]["ts"] + 1e-3


@tw.jit
def lower_product(a, b, c, lengths, n):
    """Each program multiplies as many columns as its entry of `lengths` says."""
    i, k = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 16)
    total, length = tl.zeros((16, 16), tl.float32), tl.load(lengths + tl.program_id(0))
    for start in range(0, length, 16):
        left = tl.load(a + i * n + start + k[None, :], mask=start + k[None, :] < length)
        total = tl.dot(left, tl.load(b + (start + k[:, None]) * 16 + k[None, :]), total)
    tl.store(c + i * 16 + k[None, :], total)


def arguments(programs, n):
    shapes = (16 * programs, n), (n, 16), (16 * programs, 16)
    return *(np.ones(shape, np.float32) for shape in shapes), np.arange(programs, dtype=np.int32) * 7 % n, n


def test_work_is_counted_from_the_arguments():
    with Recorder().recording() as recorder:
        lower_product[(5,)](*arguments(5, 64))
    lengths, (record,) = np.arange(5) * 7, recorder.records
    trips = int((-(-lengths // 16)).sum())
    assert sum(record.workload.flops.values()) == trips * 2 * 16**3
    assert record.workload.requested == 4 * (16 * lengths.sum() + trips * 256 + 5 * 256 + 5)
    assert record.workload.distinct == record.workload.requested - 4 * trips * 256 + 4 * 64 * 16


def test_a_prediction_follows_the_true_length_of_loops():
    def predicted(n):
        seen = []
        with watching_launches(lambda metadata: seen.append(metadata.launched), lambda _: None):
            kernel = lower_product[(264,)](*arguments(264, n))
        twin = CompiledKernel(kernel.src, "sm_90", *parse_options({"assemble": False}, "sm_90"))
        return costs_of(twin, seen[0]).prediction.seconds

    assert 3 < predicted(1024) / predicted(64) < 17


def on_the_gpu(cuda, programs, n):
    return [cuda.array(each) if isinstance(each, np.ndarray) else each for each in arguments(programs, n)]


def test_a_gpus_launches_are_timed_by_events_against_measured_roofs(cuda, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.devices.cuda.CudaDevice.flush_bytes", 4096)
    monkeypatch.setenv("TILEWRIGHT_PTXAS_PATH", "none")
    cuda.simulates = False
    with Recorder().recording() as recorder:
        lower_product[(5,)](*on_the_gpu(cuda, 5, 64))
    assert len(cuda.launches) == 1 and not cuda.events
    profile = summarise(recorder)
    assert {"_copy", "_product"} <= {launch.name for launch in cuda.launches}
    assert profile.kernels[0].seconds > 0 and profile.kernels[0].roofline.flops == 6 * 2 * 16**3
    page = Page(report_of(profile, "a mock"))
    assert "circle" in page.tags and any("sectors" in row for row in page.rows)


def test_bounds_are_checked_through_the_driver(cuda, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_PTXAS_PATH", "none")
    given = on_the_gpu(cuda, 5, 64)
    lower_product[(5,)](*given, check_bounds=True)
    assert (given[2].host == np.arange(5).repeat(16)[:, None] * 7).all()
    with pytest.raises(KernelError, match=r"load of lengths\[5\], where only 0 to 4 exist"):
        lower_product[(6,)](*given, check_bounds=True)
    lower_product[(5,)](*given, check_bounds=True)  # the fault does not stay in the report

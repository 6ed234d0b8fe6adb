import json

import pytest
from library_checks import torch

from tilewright import cli
from tilewright.bench import experiments, measuring


def test_a_run_writes_its_report_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert cli.main(["bench", "--device", "cpu", "--only", "1760x16x", "--rounds", "1", "--out", str(tmp_path)]) == 0
    [row] = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert row["operations"] == 2 * 1760 * 16 * 1760 and row["seconds"] > 0
    assert f"{row['baseline_seconds'] / row['seconds']:.2f}x PyTorch" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {"matmul.png", "roofline.png"}


def test_a_wrong_result_is_reported_and_not_timed():
    contest = experiments.Contest(lambda: torch.full((4,), 1.001), lambda: torch.ones(4), 1, 1)
    row = measuring.measure(experiments.Case("matmul", "wrong", "PyTorch", lambda: contest), "cpu", 1)
    assert "wrong result" in row["error"] and "seconds" not in row


def test_a_pattern_that_matches_nothing(capsys):
    assert cli.main(["bench", "--only", "no such case"]) == 1
    assert "no case matches" in capsys.readouterr().err

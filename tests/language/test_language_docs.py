"""The tutorial runs, and the reference is complete."""

import pathlib
import re
import runpy

import tilewright.language as tl
from tilewright.language import limits

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def test_the_tutorial_runs(tmp_path, capsys):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "tutorial.py").write_text("\n\n".join(examples))
    runpy.run_path(str(tmp_path / "tutorial.py"))
    assert capsys.readouterr().out.splitlines() == re.findall(r"# prints: (.*)", "".join(examples)) != []


def test_the_reference_has_every_name_and_limit():
    text = (DOCS / "language.md").read_text("utf-8")
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", text))))
    assert [name for name in tl.__all__ if name not in quoted] == []
    assert all(f"| {value:,} |" in text for name, value in vars(limits).items() if name.startswith("MAX_"))

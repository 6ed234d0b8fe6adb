"""Kernels whose source is made while the tests run."""

import hashlib
import linecache
import textwrap

HEADER = "import tilewright as tw\nimport tilewright.language as tl\n\n\n"


def load(source):
    """Runs the text as a module that has imported `tw` and `tl`, and gives its globals."""
    source = HEADER + textwrap.dedent(source)
    file = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"__name__": "generated"}
    exec(compile(source, file, "exec"), namespace)
    return namespace

"""`pytest -p tilewright.compat.pytest_plugin` runs a suite that was written for Triton."""

import tilewright

tilewright.alias_triton()  # on import, which comes before any conftest.py


def pytest_report_header() -> str:
    return f"triton: an alias of Tilewright {tilewright.__version__}"

import pytest
from support.targets import Launcher


@pytest.fixture
def hopper(request):
    """As `launch`, on a Hopper alone: the card if --targets names it, and otherwise a simulated one."""
    return Launcher("cuda" if "cuda" in request.config.getoption("targets").split(",") else "sim:sm_90")

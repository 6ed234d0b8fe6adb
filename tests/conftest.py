"""Settings for every test, and the fixtures through which one test runs on every target."""

import os

import pytest
from support.targets import DEFAULT_TARGETS, Launcher, missing_for

os.environ["TILEWRIGHT_VERIFY"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        default=",".join(DEFAULT_TARGETS),
        help="where kernels run, separated by commas: cpu, interpreter, sim:sm_90, cuda (the card), cuda:sm_80, ...",
    )


def pytest_generate_tests(metafunc):
    names_its_own = any("target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" in metafunc.fixturenames and not names_its_own:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","), indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("TILEWRIGHT_TARGET", "TRITON_CACHE_DIR", "TRITON_INTERPRET"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def target(request):
    """Each name given to --targets. Asking for one that this machine lacks is a failure, not a quiet skip."""
    if lacking := missing_for(request.param):
        pytest.fail(f"the target {request.param} needs {lacking}", pytrace=False)
    return request.param


@pytest.fixture
def launch(target):
    """`launch(kernel, grid, *args, **options)` runs on each target, with NumPy arrays as the arguments."""
    return Launcher(target)

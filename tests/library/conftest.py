import pytest


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        targets = metafunc.config.getoption("targets").split(",")
        metafunc.parametrize("device", [name for name in targets if name.startswith(("cpu", "cuda"))], indirect=True)


def choose(target, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    if target.startswith("cuda"):
        monkeypatch.setenv("TILEWRIGHT_GPU_TARGET", target.partition(":")[2])
        return "cuda"
    monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    return "cpu"


@pytest.fixture
def anywhere(target, monkeypatch):
    """The PyTorch device whose tensors the library runs on each target."""
    return choose(target, monkeypatch)


@pytest.fixture
def device(request, monkeypatch):
    """The same for real hardware only: for sweeps that would take the interpreter and the simulators too long."""
    return choose(request.param, monkeypatch)

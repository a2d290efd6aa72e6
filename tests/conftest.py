import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker, needed in (("gpu", 1), ("two_gpus", 2)):
        if item.get_closest_marker(marker) and torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device{'s' * (needed > 1)}")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["start_copy", "prefetcher", "worker"])
def way(request):
    """A way for a batch to travel. See `support.send`."""
    return request.param


@pytest.fixture
def take_away(monkeypatch):
    """Makes a name of another library look absent to us, while that library goes on using it."""
    from mtc_loader._compat import probes

    names, asked, read = set(), set(), probes.attribute

    def attribute(owner, name):
        asked.add(name)
        return probes.MISSING if name in names else read(owner, name)

    monkeypatch.setattr(probes, "attribute", attribute)
    yield names.add
    assert names <= asked, "the name was never looked up"


@pytest.fixture
def _new_accelerator():
    """Accelerate keeps its device for the life of the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]

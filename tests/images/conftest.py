import pytest


@pytest.fixture
def engine(device, monkeypatch):
    """A target for which our kernels make the pixels. On the CPU, they run as host code."""
    monkeypatch.setattr("mtc_loader._images.demand.RENDERING_DEVICES", {"cuda", "cpu"})
    return device

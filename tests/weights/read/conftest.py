import pytest

from tests.weights.read.stand_in import install_gpu


@pytest.fixture
def backend(backend, monkeypatch):
    """A GPU backend that runs on the host is fed by the pipeline, as it would be on a card."""
    if backend.variant in ("cuda-host", "triton-interpreted"):
        install_gpu(monkeypatch)
    return backend

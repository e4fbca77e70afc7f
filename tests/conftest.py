import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import backends

# Triton reads this as it is imported. With a GPU, its kernels run for real instead.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
backends.install_sanitized_build_if_asked()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Forces each backend in turn. Make tensors on `backend.device`.

    The test fails if another backend ran in its place. `with backend.must_run():` asserts a launch.
    """
    with backends.force(request.param) as forced:
        yield forced


@pytest.fixture(params=backends.ON_GPU)
def gpu_backend(request):
    """As `backend`, for the two backends that run on a real GPU."""
    with backends.force(request.param) as forced:
        yield forced

import multiprocessing.process
import os
import subprocess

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


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="no compilers, downloads or subprocesses; fewer draws"
    )


def pytest_configure(config):
    backends.QUICK = config.getoption("quick")


def is_quick(item):
    return not {"slow", "gpu", "hub", "install"} & {mark.name for mark in item.iter_markers()}


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = [item for item in items if is_quick(item)]


@pytest.fixture(autouse=True, scope="session")
def quick_tests_stay_quick(pytestconfig):
    def refuse(*args, **kwargs):
        pytest.fail("A test that compiles or starts a process must have @pytest.mark.slow.")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", refuse)
            patch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
            patch.setattr(torch, "compile", refuse)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=backends.ALL)
def backend(request):
    """Forces each backend in turn. Make tensors on `backend.device`.

    The test fails if another backend ran in its place, outside `with backend.falls_back():`.
    `with backend.must_run():` asserts a launch.
    """
    with backends.force(request.param) as forced:
        yield forced


@pytest.fixture(params=backends.ON_GPU)
def gpu_backend(request):
    """As `backend`, for the two backends that run on a real GPU."""
    with backends.force(request.param) as forced:
        yield forced

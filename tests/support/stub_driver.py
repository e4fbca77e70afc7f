"""Lets Triton compile and launch for a card that is not there.

All of Triton runs, its launcher in C too. Only libcuda is a stub, whose functions do nothing.
Call `install` first in a new process that does not have TRITON_INTERPRET=1.
"""

import ctypes
import functools
import itertools
import os
import re
import tempfile
from pathlib import Path

from tests.support.host_build import run

# cuLaunchKernelEx's configuration starts with the grid's three sizes, then the block's.
OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)
_LAUNCH = """
void (*stub_on_launch)(void*, void*, void*);
int cuLaunchKernelEx(void* config, void* function, void* arguments, void* extra) {
  if (stub_on_launch) stub_on_launch(config, function, arguments);
  return 0;
}
"""


@functools.cache
def install():
    """The driver. Set its `architecture`; its `loaded` holds each kernel under its handle."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia import driver as nvidia

    class StubDriver(nvidia.CudaDriver):
        architecture = 90

        def __init__(self):
            self.folder = tempfile.TemporaryDirectory()
            self.library = _load_stub(Path(self.folder.name), Path(nvidia.__file__))
            super().__init__()
            self.loaded, handles = [None], itertools.count(1)
            self.get_current_device = lambda: self.architecture  # Triton has a cache for each.
            self.get_current_stream = lambda device: 0
            self.utils.get_device_properties = lambda device: {"max_shared_mem": 48 << 10}
            self.utils.load_binary = lambda *given: (1, next(handles), 0, 0, 1024)
            self.utils.unload_module = lambda module: None

        def get_current_target(self):
            return GPUTarget("cuda", self.architecture, 32)

    driver, load = StubDriver(), triton.compiler.CompiledKernel._init_handles

    def load_and_keep(kernel):
        if kernel.module is None:
            load(kernel)
            driver.loaded.append(kernel)

    triton.compiler.CompiledKernel._init_handles = load_and_keep
    triton.runtime.driver.set_active(driver)

    from shapesafe._runtime import triton_launch

    triton_launch.raw_stream = driver.get_current_stream
    return driver


def _load_stub(folder, driver):
    source = driver.read_text() + driver.with_suffix(".c").read_text()
    names = set(re.findall(r"\b(cu[A-Z]\w+)\(", source)) - {"cuLaunchKernelEx"}
    empty = [f"int {name}{version}() {{ return 0; }}" for name in names for version in ("", "_v2")]
    (folder / "stub.c").write_text("\n".join([_LAUNCH, *empty]))
    name = "libcuda.so.1"
    run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "stub.c", "-o", name], cwd=folder)
    (folder / "libcuda.so").symlink_to(name)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(str(folder / name))
    assert hasattr(ctypes.CDLL(name), "stub_on_launch"), "the real driver is loaded already"
    return library

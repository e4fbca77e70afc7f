"""Finds the C functions through which the kernels use torch's own threads."""

import ctypes
import os

import torch

# As `ThreadEntries` in csrc/runtime/parallel.h. Torch has had the first since 2.10. The others
# belong to the OpenMP that torch loaded, and serve older versions.
_NAMES = "torch_parallel_for", "GOMP_parallel", "omp_get_num_threads", "omp_get_thread_num"


def thread_entries() -> list[int]:
    """Return the address of each function, or 0 for one that this torch lacks."""
    # On Windows a name is looked up in one library. Elsewhere its dependencies are searched too.
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in _NAMES]

"""The align kernel in C++ and CUDA: hands a plan and addresses to the extension."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime import extension
from ..._runtime.kernel import current_stream
from ..plan import FLOATS, Plan

# In the order of the enums in csrc/align/geometry.h.
_OPS = ("copy", "add", "fold")
_MODES = ("constant", "replicate", "reflect", "nearest")


def run_cpu(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    native = plan.prepared.get(extension.module) or _prepare(plan)
    extension.module.align_cpu(native, out, tensors, extension.cpu_threads())


def run_cuda(plan: Plan, out: Tensor, tensors: Sequence[Tensor]) -> None:
    native = plan.prepared.get(extension.module) or _prepare(plan)
    extension.module.align_cuda(native, out, tensors, current_stream(out))


def _prepare(plan: Plan) -> Any:
    fill = plan.fill_bytes().ljust(16, b"\0")
    native = plan.prepared[extension.module] = extension.module.AlignPlan(
        _OPS.index(plan.op),
        _MODES.index(plan.rule.mode),
        0 if plan.op == "copy" else FLOATS.index(plan.dtype),
        plan.dtype.itemsize,
        plan.total,
        plan.period,
        [int.from_bytes(half, sys.byteorder) for half in (fill[:8], fill[8:])],
        plan.sources,
    )
    return native

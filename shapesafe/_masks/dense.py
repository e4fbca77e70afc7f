"""Takes a request for a dense mask to a kernel, or to plain PyTorch where none may run."""

import torch
from torch import Tensor

from .._runtime.kernel import new_output
from .kernels import KERNEL, reference
from .plan import ListedRows, Request, Rows, plan_spans, with_tensors


def build_dense(
    request: tuple,
    rows: Rows | ListedRows,
    device: torch.device,
    plain: bool,
    aligned: bool = False,
) -> Tensor:
    """`request` holds a `Request`'s fields. `plain` says that a kernel may take the rows."""
    if plain and (plan := plan_spans(request, aligned)):
        out = new_output(plan.storage_shape, plan.storage_strides, plan.dtype, device)
        KERNEL.run(device, plan, rows, out)
        return out[..., : plan.layout.keys] if plan.padded else out
    request, rows = Request(*request), with_tensors(rows)
    if plain:  # Other rows had their check when they were admitted.
        reference.assert_rows_fit(rows, request.shape[-1], device)
    return reference.dense(request, rows, device)

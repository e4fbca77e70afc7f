"""PyTorch's own cases for `cat`. Importing them freezes `torch.backends`, so they get a process."""

import re
import sys

import pytest
import torch

import shapesafe
from tests.support.host_build import run

pytestmark = pytest.mark.slow


def test_pytorchs_own_cases_for_cat():
    pytest.importorskip("expecttest", reason="PyTorch's cases import it")
    report = run([sys.executable, "-m", "tests.align.test_opinfo"])
    results, errors = map(int, re.search(r"(\d+) results, (\d+) errors", report).groups())
    assert results > 50 and errors > 5


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    def ours(sample):
        return shapesafe.cat(sample.input, *sample.args, **sample.kwargs)

    op = next(op for op in op_db if op.name == "cat")
    results = errors = 0
    for dtype in (torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool):
        for sample in op.reference_inputs("cpu", dtype, requires_grad=dtype.is_floating_point):
            got, want = ours(sample), torch.cat(sample.input, *sample.args, **sample.kwargs)
            torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
            assert type(got.grad_fn) is type(want.grad_fn)
            results += 1
    for case in op.error_inputs("cpu"):
        with pytest.raises(case.error_type, match=case.error_regex):
            ours(case.sample_input)
        errors += 1
    print(f"{results} results, {errors} errors")


if __name__ == "__main__":
    main()

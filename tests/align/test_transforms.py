"""Gradients, and everything that traces or transforms a call."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from shapesafe import add, cat, fit
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical

RULES = pytest.mark.parametrize(
    "rule",
    [{"fill": 2}, {"fill": "replicate"}, {"fill": "reflect"}, {"resize": "nearest"}],
    ids=str,
)


def operands(**options):
    return rand(1, 2, 4, 2, **options), rand(1, 2, 3, 3, **options)


def oracle(up, skip, rule):
    return torch.cat([fitted(up, skip.shape, **rule), skip], 1)


@RULES
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_to_second_order(backend, rule, dtype):
    if dtype.is_complex and backend.name != "cpu":
        pytest.skip("complex sums take the reference on every backend, so one will do")
    inputs = [x.requires_grad_() for x in operands(dtype=dtype, device=backend.device)]

    def joins(up, skip):
        return cat([up, add(up, skip, **rule)], 1, **rule) ** 2

    # Duals and batched gradients never reach a kernel, so one backend will do for them.
    more = backend.variant == "cpu"
    quick = {"fast_mode": True, "check_undefined_grad": more, "check_batched_grad": more}
    with backend.must_run(), backend.falls_back(dtype.is_complex or rule == {"fill": "reflect"}):
        assert gradcheck(joins, inputs, check_forward_ad=more, **quick)
        assert gradgradcheck(joins, inputs, check_fwd_over_rev=more, **quick)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "rule", [{"fill": "replicate"}, {"fill": "reflect"}, {"resize": "nearest"}], ids=str
)
def test_repeated_elements_are_summed_in_float32(backend, rule, traced):
    x = torch.ones(1, 1, 1, dtype=torch.bfloat16, device=backend.device)

    def total(x):
        return fit(x, 1024, **rule).sum()

    if traced:
        gradient = torch.func.grad(total)(x)
    else:
        with backend.falls_back(rule == {"fill": "reflect"} or backend.name == "triton"):
            (gradient,) = torch.autograd.grad(total(x.requires_grad_()), x)
    assert gradient.item() == 1024  # In bfloat16, the sum would stop at 256.


def test_a_constant_pads_gradient_is_a_view():
    inputs = [rand(1, 2, 4, 4).requires_grad_(), rand(1, 2, 5, 5).requires_grad_()]
    weights = rand(1, 4, 5, 5)
    for gradient in torch.autograd.grad(cat(inputs, 1, fill=0), inputs, weights):
        assert gradient.untyped_storage().data_ptr() == weights.untyped_storage().data_ptr()


@RULES
def test_torch_func(rule):
    up, skip = operands()

    def ours(up):
        return cat([up, skip], 1, **rule)

    batch = torch.stack([up, up * 2])
    expected = torch.stack([oracle(x, skip, rule) for x in batch])
    assert_identical(torch.func.vmap(ours)(batch), expected)
    jacobian = torch.autograd.functional.jacobian(lambda x: oracle(x, skip, rule), up)
    assert torch.equal(torch.func.jacrev(ours)(up), jacobian)
    assert torch.equal(torch.func.jacfwd(ours)(up), jacobian)
    assert torch.equal(torch.autograd.functional.jacobian(ours, up, vectorize=True), jacobian)
    assert_identical(torch.func.functionalize(ours)(up), expected[0])


@pytest.mark.parametrize(
    ("rule", "dynamic"),
    [({"fill": 2}, True), ({"fill": 2}, False), ({}, False), ({"fill": "reflect"}, False)],
    ids=str,
)
@pytest.mark.slow
def test_compiles_as_one_graph(rule, dynamic):
    def joins(up, skip):
        padded = fit(up, multiple=4, **rule)
        return cat([up, skip], 1, **rule), add(up, skip, like=skip, **rule), padded

    torch.compiler.reset()
    inputs = [rand(2, 3, 8, 4).requires_grad_(), rand(2, 3, 7, 5).requires_grad_()]
    compiled = torch.compile(joins, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    got, want = compiled(*inputs), joins(*inputs)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(ys, inputs, want) for ys in (got, want)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_inductor_picks_the_same_nearest_elements(dynamic):
    def resize(x, like):
        return fit(x, like=like, resize="nearest")

    torch.compiler.reset()
    x, like = rand(1, 2, 26, 26).to(memory_format=torch.channels_last), rand(1, 2, 22, 44)
    result = torch.compile(resize, fullgraph=True, dynamic=dynamic)(x, like)
    assert_identical(result, torch.nn.functional.interpolate(x, size=(22, 44)))
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str
)
@pytest.mark.slow
def test_make_fx_records_the_whole_call(options):
    up, skip = operands()
    graph = make_fx(lambda up, skip: cat([up, skip], 1), **options)(up, skip)
    assert_identical(graph(up * 2, skip * 3), oracle(up * 2, skip * 3, {}))


def test_fake_tensors_and_subclasses_get_plain_pytorch():
    class Tagged(torch.Tensor):
        pass

    up, skip = operands()
    result = cat([up.as_subclass(Tagged), skip], 1)
    assert type(result) is Tagged
    assert_identical(result.as_subclass(torch.Tensor), oracle(up, skip, {}))
    with FakeTensorMode() as mode:
        assert cat([mode.from_tensor(up), mode.from_tensor(skip)], 1).shape == (1, 4, 3, 3)


def test_a_zero_tensor_has_no_pointer_to_read():
    skip = rand(1, 2, 3, 3)
    result = cat([torch._efficientzerotensor((1, 2, 4, 4)), skip], 1)
    assert_identical(result, torch.cat([torch.zeros_like(skip), skip], 1))


@RULES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_the_dtype(backend, rule, dtype):
    up, skip = operands(dtype=dtype, device=backend.device)
    expected = oracle(up, skip, rule)
    reflects = rule == {"fill": "reflect"}
    with torch.autocast(backend.device.type, torch.bfloat16), backend.falls_back(reflects):
        result = cat([up.requires_grad_(), skip], 1, **rule)
        result.sum().backward()
    assert_identical(result, expected)
    assert up.grad.dtype == dtype

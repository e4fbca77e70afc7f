"""What only a real GPU can show."""

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from subprocess import run

import pytest
import torch
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import shapesafe
from shapesafe import Packing, attention_mask, conv_lengths, document_mask, length_mask
from shapesafe._runtime import launch
from shapesafe._runtime.kernel import launches
from tests.masks.oracle import random_spec
from tests.support.host_build import ROOT
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.gpu


def causal(lengths, width=70):
    return attention_mask(lengths, width, causal=True).sdpa()


def expected(lengths, width=70):
    key = torch.arange(width)
    return (key <= key[:, None]) & (key < torch.tensor(lengths)[:, None, None, None])


@contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_runs_on_the_callers_stream(gpu_backend):
    lengths, later = (torch.tensor(x, device="cuda") for x in ([1, 1], [70, 9]))
    causal(lengths)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), gpu_backend.must_run():
        torch.cuda._sleep(200_000_000)  # On any other stream the kernel would read the old lengths.
        lengths.copy_(later)
        mask = causal(lengths)
    torch.cuda.synchronize()
    assert_identical(mask, expected([70, 9]))


def test_a_graph_replays_with_new_lengths(gpu_backend):
    lengths, graph = torch.tensor([1, 1], device="cuda"), torch.cuda.CUDAGraph()
    causal(lengths)
    with gpu_backend.must_run(), torch.cuda.graph(graph):
        mask = causal(lengths)
    for values in [70, 9], [0, 33]:
        lengths.copy_(torch.tensor(values))
        graph.replay()
        assert_identical(mask, expected(values))


@pytest.mark.parametrize("given", [list, torch.tensor], ids=["list", "cpu tensor"])
def test_lengths_on_the_host_are_refused_while_a_graph_is_captured(gpu_backend, given):
    x, lengths = torch.ones(2, 70, device="cuda"), torch.tensor([70, 9], device="cuda")
    wanted, graph = length_mask(given([70, 9]), like=x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="in a GPU tensor before the capture"):
            length_mask(given([70, 9]), like=x)
        mask = length_mask(lengths, like=x)  # The fix, in a capture that the error did not spoil.
    graph.replay()
    assert_identical(mask, wanted)


def test_runs_on_a_second_device(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with gpu_backend.must_run():
        mask = causal(torch.tensor([70, 9], device="cuda:1"))
    assert (mask.device.index, torch.cuda.current_device()) == (1, 0)
    assert_identical(mask, expected([70, 9]))


def test_threads_each_on_their_own_stream(gpu_backend):
    def check(seed):
        spec, device = random_spec(seed), seed % torch.cuda.device_count()
        with shapesafe.use_backend(gpu_backend.name), torch.cuda.stream(torch.cuda.Stream(device)):
            mask = spec.build(torch.device("cuda", device)).mha(1)
            assert_identical(mask, ~spec.rescued(spec.dense()))

    with gpu_backend.must_run(), ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(32)))


@pytest.mark.parametrize(
    "call",
    [
        "length_mask(gpu([2, 9]), 8)",
        "attention_mask(gpu([2, 2]), 8, start=gpu([0, -1]), causal=True).sdpa()",
        "document_mask(gpu([[4, 5]]), 8).additive()",
    ],
)
def test_a_bad_length_is_a_device_side_assert(gpu_backend, call):
    script = f"""
import torch
from shapesafe import *
gpu = lambda values: torch.tensor(values, device="cuda")
with use_backend({gpu_backend.name!r}):
    length_mask(gpu([2, 8]), 8).cpu()
    print("good lengths passed", flush=True)
    {call}
    torch.cuda.synchronize()
"""
    done = run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode != 0
    assert "good lengths passed" in done.stdout
    assert "device-side assert" in done.stderr
    assert "does not fit the mask's width" in done.stdout + done.stderr


def test_no_call_waits_for_the_gpu(gpu_backend):
    lengths, x = torch.tensor([5, 2], device="cuda"), torch.ones(2, 8, 4, device="cuda")
    packing = Packing([5, 2], 8)

    def every_call():
        keep = length_mask([5, 2], like=x, dtype=torch.int64)
        for mask in (
            attention_mask(lengths, like=x, start=[1, 0], causal=True),
            attention_mask(keep=keep),
            document_mask(lengths[None], 8),
            packing.mask.to("cuda"),
        ):
            mask.sdpa(), mask.additive(), mask.mha(2), mask.flex(), mask.varlen()
            mask.position_ids()
        packing.unpack(packing.pack(x))
        return conv_lengths(lengths, (3, 2, 0))

    every_call()  # The first use runs the self-check, which does wait.
    with waiting_forbidden():
        shortened = every_call()
    assert shortened.tolist() == [2, 0]


def test_a_self_check_that_may_not_wait_is_tried_again_later(gpu_backend, monkeypatch):
    monkeypatch.setattr(launch, "_chosen", {})
    monkeypatch.setattr(launch, "_verdicts", defaultdict(launch._SelfCheck))
    lengths, before = torch.tensor([70, 9], device="cuda"), launches()
    with gpu_backend.falls_back(), waiting_forbidden():
        masks = [causal(lengths) for _ in range(5)]  # More than a backend that raises is tried.
    assert launches() == {**before, "torch": before["torch"] + 5}
    with gpu_backend.must_run():
        masks.append(causal(lengths))
    for mask in masks:
        assert_identical(mask, expected([70, 9]))


def test_efficient_attention_takes_a_bias_of_700_keys_as_it_is(gpu_backend):
    x = torch.randn(2, 2, 700, 32, dtype=torch.bfloat16, device="cuda")
    bias = attention_mask([700, 130], like=x, dim=2, causal=True).additive()
    assert (bias.stride(2), bias.data_ptr() % 16) == (704, 0)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = sdpa(x, x, x, bias)
    alone = sdpa(*[x[1:, :, :130]] * 3, is_causal=True)
    torch.testing.assert_close(out[1:, :, :130], alone, rtol=0, atol=6e-2)


@pytest.mark.parametrize("method", ["additive", "sdpa"])
def test_cudnns_backward_with_a_query_that_has_no_real_key(method):
    # At a width of 128k + 64, cuDNN's last tile of keys is half empty.
    generator = torch.Generator().manual_seed(0)
    q, k, v, weights = torch.randn(4, 2, 2, 192, 64, generator=generator).bfloat16().cuda()
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    mask = attention_mask([192, 100], like=q, dim=2, side="left", causal=True)
    given = getattr(mask, method)()
    if not can_use_cudnn_attention(SDPAParams(*inputs, given, 0.0, False, False)):
        pytest.skip("cuDNN's attention does not run on this card")
    weights[1, :, :92] = 0  # No loss reads the padding.
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        gradients = torch.autograd.grad(sdpa(*inputs, given), inputs, weights)
    assert all(x.isfinite().all() for x in gradients)
    alone = [x[1:, :, 92:].float().requires_grad_() for x in (q, k, v)]
    wanted = torch.autograd.grad(sdpa(*alone, is_causal=True), alone, weights[1:, :, 92:].float())
    for gradient, each in zip(gradients, wanted, strict=True):
        torch.testing.assert_close(gradient[1:, :, 92:].float(), each, rtol=5e-2, atol=5e-2)


def test_compiled_flex_attention_has_sdpas_gradients():
    x = torch.randn(2, 2, 400, 32, device="cuda", requires_grad=True)
    mask = document_mask([[100, 300], [257, 0]], like=x, dim=2, causal=True)
    ours = torch.compile(flex_attention)(x, x, x, block_mask=mask.flex())
    outputs = ours, sdpa(x, x, x, mask.sdpa())
    gradients = [torch.autograd.grad(out[:, :, :257].sum(), x) for out in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def test_a_mask_keeps_the_lengths_that_it_was_made_with():
    lengths = torch.tensor([70, 9], device="cuda")
    mask = attention_mask(lengths, 70, causal=True)
    lengths -= 1
    assert_identical(mask.sdpa(), expected([70, 9]))

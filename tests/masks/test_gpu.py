"""What only a real GPU can show."""

import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import run

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import shapesafe
from shapesafe import Packing, attention_mask, conv_lengths, document_mask, length_mask
from tests.masks.oracle import random_spec
from tests.support.host_build import ROOT
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.gpu


def causal(lengths, width=70):
    return attention_mask(lengths, width, causal=True).sdpa()


def expected(lengths, width=70):
    key = torch.arange(width)
    return (key <= key[:, None]) & (key < torch.tensor(lengths)[:, None, None, None])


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
    torch.cuda.set_sync_debug_mode("error")
    try:
        shortened = every_call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert shortened.tolist() == [2, 0]


def test_efficient_attention_takes_a_bias_of_700_keys_as_it_is(gpu_backend):
    x = torch.randn(2, 2, 700, 32, dtype=torch.bfloat16, device="cuda")
    bias = attention_mask([700, 130], like=x, dim=2, causal=True).additive()
    assert (bias.stride(2), bias.data_ptr() % 16) == (704, 0)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = sdpa(x, x, x, bias)
    alone = sdpa(*[x[1:, :, :130]] * 3, is_causal=True)
    torch.testing.assert_close(out[1:, :, :130], alone, rtol=0, atol=6e-2)


def test_compiled_flex_attention_has_sdpas_gradients():
    x = torch.randn(2, 2, 400, 32, device="cuda", requires_grad=True)
    mask = document_mask([[100, 300], [257, 0]], like=x, dim=2, causal=True)
    ours = torch.compile(flex_attention)(x, x, x, block_mask=mask.flex())
    outputs = ours, sdpa(x, x, x, mask.sdpa())
    gradients = [torch.autograd.grad(out[:, :, :257].sum(), x) for out in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def test_lengths_changed_in_place_never_give_another_mask():
    lengths = torch.tensor([70, 9], device="cuda")
    mask = attention_mask(lengths, 70, causal=True)
    lengths -= 1
    with pytest.raises(RuntimeError, match="changed in place"):
        mask.sdpa()
    with torch.inference_mode():
        lengths = torch.tensor([70, 9], device="cuda")
        mask = attention_mask(lengths, 70, causal=True)
        lengths -= 1
        assert_identical(mask.sdpa(), expected([70, 9]))

"""`resize="linear"` as users call it. tests/kernels/resize holds the kernel to `F.interpolate`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from shapesafe import add, align, cat, fit
from shapesafe._cli.bench.harness import peak_bytes
from shapesafe._runtime.kernel import launches
from tests.align.oracle import interpolated, rand

LOW, SKIP = rand(2, 3, 4, 6), rand(2, 3, 9, 11)


def ours(low, skip=SKIP):
    return cat([low, skip], 1, like=skip, resize="linear")


def by_hand(low, skip=SKIP):
    return torch.cat([F.interpolate(low, skip.shape[2:], mode="bilinear"), skip], 1)


@pytest.mark.parametrize("corners", [False, True])
def test_every_function_takes_it(backend, corners):
    low, skip = LOW.to(backend.device), SKIP.to(backend.device)
    options = {"like": skip, "resize": "linear", "align_corners": corners}
    expected = F.interpolate(low, (9, 11), mode="bilinear", align_corners=corners)
    assert_close(fit(low, **options), expected)
    assert_close(align(low, skip, **options), (expected, skip))
    assert_close(cat([skip, low, low], 1, **options), torch.cat([skip, expected, expected], 1))
    for a, b in (low, skip), (skip, low), (low, low):
        assert_close(add(a, b, **options), expected + (expected if a is b else skip))
    assert_close(add(low[:1], skip, **options), expected[:1] + skip)
    assert torch.equal(skip.cpu(), SKIP)


def test_dtypes_promote_and_channels_last_stays():
    low, skip = (x.contiguous(memory_format=torch.channels_last) for x in (LOW.half(), SKIP))
    assert_close(ours(low, skip), by_hand(low.float(), skip), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_does_not_change_the_dtype(backend, dtype):
    low, skip = LOW.to(backend.device, dtype), SKIP.to(backend.device, dtype)
    with torch.autocast(backend.device.type, torch.bfloat16):
        results = [ours(low, skip), torch.func.vmap(lambda x: ours(x, skip))(low[None])[0]]
    assert_close(results, [ours(low, skip)] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [(2, 1), (3, 9), (24, 5), (700, 8)], ids=str)
@pytest.mark.parametrize("sizes", [[(4, 5), (9, 7)], [(20, 67), (41, 67)], [(2, 3, 4), (5, 3, 7)]])
def test_a_channels_last_skip_is_copied_by_the_resize(dtype, channels, sizes):
    low, skip = (
        rand(2, *size, count, dtype=dtype).movedim(-1, 1)
        for count, size in zip(channels, sizes, strict=True)
    )
    resized = fit(low, sizes[1], resize="linear")
    with_gaps = torch.cat([skip.movedim(1, -1)] * 2, -1).movedim(-1, 1)[:, : channels[1]]
    for given, order in itertools.product([skip, with_gaps], [1, -1]):
        before = launches("align")["cpu"]
        joined = cat([low, given][::order], 1, like=skip, resize="linear")
        assert torch.equal(joined, torch.cat([resized, skip][::order], 1))
        assert launches("align")["cpu"] - before == (given is with_gaps)


def test_it_allocates_the_output_alone():
    assert peak_bytes(lambda: ours(LOW), LOW.device) == 2 * SKIP.nbytes
    assert peak_bytes(lambda: add(SKIP, LOW, like=SKIP, resize="linear"), LOW.device) == SKIP.nbytes


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool, torch.complex64], ids=str)
def test_only_floats_are_interpolated(dtype):
    for skip in SKIP, SKIP.to(dtype):
        with pytest.raises(TypeError, match='pass resize="nearest"'):
            ours(LOW.to(dtype), skip)
    labels = SKIP.to(dtype)
    assert align(LOW, labels, like=labels, resize="linear")[1] is labels


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"resize": "bilinear"}, ValueError, 'Pass "linear".*every axis that changes'),
        ({"resize": "bicubic"}, ValueError, "interpolate first"),
        ({"align_corners": True}, ValueError, 'needs resize="linear"'),
        ({"resize": "nearest", "align_corners": True}, ValueError, 'needs resize="linear"'),
        ({"resize": "linear", "align_corners": "no"}, TypeError, "True or False"),
        ({"resize": "linear", "dims": (0, 1, 2, 3)}, ValueError, "up to three axes"),
    ],
)
def test_a_bad_option_is_explained(options, error, words):
    with pytest.raises(error, match=words):
        fit(LOW, 5, **options)


@pytest.mark.parametrize("dims", [(2, 3), (1,), (0, 3), (0, 1, 2)], ids=str)
def test_torch_func_on_any_axes(dims):
    def resize(x):
        return fit(x, 5, dims=dims, resize="linear")

    def oracle(x):
        return interpolated(x, dict.fromkeys(dims, 5))

    assert_close(torch.func.vmap(resize)(LOW[None])[0], oracle(LOW))
    expected = torch.autograd.functional.jacobian(oracle, LOW)
    assert_close(torch.func.jacrev(resize)(LOW), expected)
    assert_close(torch.func.jacfwd(resize)(LOW), expected)
    assert_close(torch.autograd.functional.jacobian(resize, LOW, vectorize=True), expected)


class Join(torch.nn.Module):
    def forward(self, low, skip):
        return ours(low, skip)


def export(example):
    free = [{2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}] * 2
    return torch.export.export(Join(), example, dynamic_shapes=free)


def onnx(example):
    if torch.__version__ < "2.7":
        pytest.skip("this torch cannot put its own F.interpolate in ONNX with dynamic sizes")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = torch.onnx.export(export(example), dynamo=True).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return lambda low, skip: torch.from_numpy(
        session.run(None, {"low": low.numpy(), "skip": skip.numpy()})[0]
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda example: torch.jit.trace(Join(), example),
        lambda example: make_fx(Join(), tracing_mode="symbolic")(*example),
        lambda example: export(example).module(),
        onnx,
        lambda example: torch.compile(Join(), dynamic=True, fullgraph=True, backend="aot_eager"),
    ],
    ids=["jit", "make_fx", "export", "onnx", "compile"],
)
def test_one_graph_serves_other_sizes(trace):
    torch.compiler.reset()
    graph = trace((LOW, SKIP))
    for low, skip in (LOW, SKIP), (rand(2, 3, 17, 5), rand(2, 3, 7, 12)):
        assert_close(graph(low, skip), by_hand(low, skip))

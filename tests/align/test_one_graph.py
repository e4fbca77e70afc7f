"""A four-level U-Net, traced once, runs right at other sizes, odd and even."""

import pytest
import torch
from torch.export import Dim

import shapesafe
from shapesafe._cli.bench.networks import UNet, plain_join
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:shapesafe mended", "ignore::torch.jit.TracerWarning"),
]

SIZES = [(64, 64), (60, 80), (67, 67), (49, 94)]
FREE = ({2: Dim.AUTO, 3: Dim.AUTO},)
MODELS = pytest.mark.parametrize(
    ("kind", "traced_at"), [("cat", 64), ("like", 67), ("patched", 64), ("patched", 67)]
)


class Halve(torch.nn.Module):
    def forward(self, x):
        channels = int(x.shape[1])
        return torch.conv2d(x, torch.ones(channels, 1, 2, 2) / 4, stride=2, groups=channels)


def build(kind):
    torch.manual_seed(0)
    joins = {
        "cat": lambda up, skip: shapesafe.cat([up, skip], 1),
        "like": lambda up, skip: shapesafe.cat([up, skip], 1, like=skip),
    }
    model = UNet(joins.get(kind, plain_join), width=2, levels=4).eval()
    if torch.__version__ < "2.14":  # There pooling itself guards on whether a size is odd.
        model.pool = Halve()
    return shapesafe.patch(model) if kind == "patched" else model


def example(side):
    return rand(2, 3, side, side + 16)  # At batch 1, torch's own convolution guards on size.


@torch.no_grad()
def assert_runs_at_every_size(graph, model):
    for size in SIZES:
        x = rand(2, 3, *size)
        result = graph(x)
        assert result.shape == x.shape
        torch.testing.assert_close(result, model(x))


@MODELS
def test_export(kind, traced_at):
    model = build(kind)
    exported = torch.export.export(model, (example(traced_at),), dynamic_shapes=FREE)
    assert_runs_at_every_size(exported.module(), model)


@MODELS
def test_compile_makes_one_graph(kind, traced_at):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = build(kind)
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend=count)
    with torch.no_grad():
        compiled(example(traced_at))
    assert_runs_at_every_size(compiled, model)
    assert len(graphs) == 1


@pytest.mark.parametrize(("kind", "traced_at"), [("like", 64), ("patched", 67)])
def test_onnx(kind, traced_at, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = build(kind), str(tmp_path / "unet.onnx")
    torch.onnx.export(model, (example(traced_at),), path, dynamic_shapes=FREE, dynamo=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    assert_runs_at_every_size(
        lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0]), model
    )


@MODELS
def test_jit_trace(kind, traced_at):
    model = build(kind)
    assert_runs_at_every_size(torch.jit.trace(model, example(traced_at), check_trace=False), model)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("fill", [False, True])
def test_jit_trace_fills_with_a_bool(dtype, fill):
    packing = shapesafe.Packing([2, 3], 6)

    def filled(x):
        return (
            shapesafe.fit(x[None], size=(5,), fill=fill),
            shapesafe.pad(x, 4, dims=-1, fill=fill)[0],
            shapesafe.collate([x, x[:, :2]], dims=-1, fill=fill)[0],
            packing.unpack(packing.pack(x, fill=fill), 4, fill=fill),
        )

    x = torch.full((2, 3), not fill, dtype=dtype)
    torch.testing.assert_close(torch.jit.trace(filled, x)(x), filled(x), rtol=0, atol=0)


class Pair(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, a, b):
        return shapesafe.cat([a, b], 1, **self.options)


def export_pair(**options):
    inputs = rand(1, 2, 8), rand(1, 2, 8)
    return torch.export.export(Pair(**options), inputs, dynamic_shapes=[{2: Dim.AUTO}] * 2).module()


def test_the_odd_size_wins_in_a_graph_and_the_tolerance_holds():
    graph = export_pair()
    for a, b, size in [(6, 7, 7), (7, 6, 7), (8, 7, 7), (7, 8, 7), (6, 6, 6)]:
        assert graph(rand(1, 2, a), rand(1, 2, b)).shape == (1, 4, size)
    with pytest.raises(RuntimeError, match="past the tolerance"):
        graph(rand(1, 2, 8), rand(1, 2, 16))


def traced_pair(how, model, inputs):
    if how == "jit":
        return torch.jit.trace(model, inputs)
    exported = torch.export.export(model, inputs, dynamic_shapes=[FREE[0]] * 2)
    if how == "export":
        return exported.module()
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(exported, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda a, b: torch.from_numpy(session.run(None, {"a": a.numpy(), "b": b.numpy()})[0])


@pytest.mark.parametrize("how", ["jit", "export", "onnx"])
@pytest.mark.parametrize("size", [None, "min"])
def test_every_kind_of_graph_fails_past_the_tolerance(how, size):
    def pair(a, b):
        return rand(1, 2, *a), rand(1, 2, *b)

    model = Pair(size=size).eval()
    graph = traced_pair(how, model, pair((16, 20), (15, 19)))
    for sizes in [((31, 8), (32, 7)), *([((40, 50), (32, 44))] if size else [])]:
        assert_identical(graph(*pair(*sizes)), model(*pair(*sizes)))
    for sizes in ((32, 32), (64, 64)), ((48, 64), (64, 48)), ((30, 30), (30, 24)):
        with pytest.raises(Exception, match=r"past the tolerance|out of range|out of data bounds"):
            graph(*pair(*sizes))


def test_a_traced_sum_fails_where_it_would_have_to_broadcast():
    graph = torch.jit.trace(lambda a, b: shapesafe.add(a, b), (rand(1, 1, 4, 4), rand(1, 1, 4, 4)))
    assert graph(rand(1, 1, 4, 2), rand(1, 1, 3, 3)).shape == (1, 1, 3, 3)
    with pytest.raises(RuntimeError, match=r"past the tolerance|out of range"):
        graph(rand(1, 1, 4, 2), rand(1, 1, 4, 1))


@pytest.mark.parametrize("size", ["min", "max"])
@pytest.mark.parametrize(
    "rule",
    [{"fill": 3, "anchor": "end"}, {"fill": "reflect"}, {"anchor": "start"}, {"resize": "nearest"}],
    ids=str,
)
def test_every_rule_is_right_at_sizes_that_the_graph_never_saw(size, rule):
    graph = export_pair(size=size, tolerance=4, **rule)
    for n, m in [(26, 22), (9, 12), (5, 5)]:
        a, b = rand(1, 2, n), rand(1, 2, m)
        shape = (1, 2, {"min": min, "max": max}[size](n, m))
        assert_identical(graph(a, b), torch.cat([fitted(x, shape, **rule) for x in (a, b)], 1))


def test_inductor_takes_a_constant_in_front_with_dynamic_sizes():
    rule = {"fill": 7, "anchor": "end"}
    torch.compiler.reset()
    graph = torch.compile(Pair(size="max", tolerance=3, **rule), dynamic=True, fullgraph=True)
    for n, m in [(20, 17), (9, 12)]:
        a, b = rand(1, 2, n), rand(1, 2, m)
        expected = torch.cat([fitted(x, (1, 2, max(n, m)), **rule) for x in (a, b)], 1)
        assert_identical(graph(a, b), expected)

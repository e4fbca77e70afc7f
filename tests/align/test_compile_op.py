"""Under torch.compile a large CPU call keeps the kernels. An export never does."""

import pytest
import torch
from torch.testing import assert_close

from shapesafe import add, cat, fit
from shapesafe._runtime.kernel import launches
from tests.align.oracle import rand
from tests.support.compiling import needs_operators

pytestmark = [pytest.mark.slow, needs_operators]

RULES = [{"fill": 3}, {"anchor": "end"}, {"fill": "reflect"}, {"resize": "nearest"}]
RULES += [{"resize": "linear", "align_corners": True}]


def operands(up=(64, 62), skip=(63, 63), last=False):
    form = torch.channels_last if last else torch.contiguous_format
    return [rand(2, 16, *s).contiguous(memory_format=form).requires_grad_() for s in (up, skip)]


def assert_as_eager(compiled, function, inputs):
    before = launches()["cpu"]
    results = compiled(*inputs)
    assert launches()["cpu"] > before
    expected = function(*inputs)
    assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert_close(*(torch.autograd.grad(y, inputs, expected) for y in (results, expected)))


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_one_dynamic_graph_crops_pads_and_leaves_alone(rule):
    def join(up, skip):
        return cat([up, skip], 1, like=skip, **rule)

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(join, dynamic=True, fullgraph=True, backend=backend)
    for up, skip in [
        ((64, 68), (63, 69)),
        ((40, 41), (39, 39)),
        ((20, 20), (21, 21)),
        ((9, 9), (9, 9)),
    ]:
        assert_as_eager(compiled, join, operands(up, skip))
    assert len(graphs) == 1


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_each_function_in_either_memory_format(backend, last):
    def joins(up, skip):
        return (
            cat([up, skip.double()], 1),
            add(up, skip, fill=0.5),
            fit(up, (90, 70), resize="linear"),
        )

    assert_as_eager(
        torch.compile(joins, fullgraph=True, backend=backend), joins, operands(last=last)
    )


def test_inductor_may_make_the_operands_channels_last():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = (
                torch.nn.Conv2d(16, 16, 3, padding=1),
                torch.nn.Conv2d(32, 8, 3),
            )

        def forward(self, up, skip):
            joined = cat([self.before(up), self.before(skip).relu()], 1)
            return self.after(joined), joined.view(2, -1)

    net, inputs = Net(), operands()
    with torch.no_grad():
        assert_close(torch.compile(net, fullgraph=True)(*inputs), net(*inputs))


@pytest.mark.parametrize(("up", "fill"), [((64, 64), "replicate"), ((62, 64), 0)])
def test_a_static_crop_or_constant_pad_is_left_for_inductor_to_fuse(up, fill):
    def join(up, skip):
        return cat([up, skip], 1, fill=fill)

    inputs = operands(up)
    expected, before = join(*inputs), launches()
    assert_close(torch.compile(join, backend="aot_eager", fullgraph=True)(*inputs), expected)
    assert launches() == before


def test_small_calls_transforms_and_exports_stay_plain_pytorch():
    class Join(torch.nn.Module):
        def forward(self, up, skip):
            return cat([up, skip], 1)

    up, skip = (x.detach() for x in operands())
    expected, before = Join()(up, skip), launches()
    small = torch.compile(Join(), backend="aot_eager", fullgraph=True)(up[:, :1], skip[:, :1])
    assert_close(small, expected[:, ::16])
    mapped = torch.compile(torch.vmap(Join()), backend="aot_eager", fullgraph=True)
    assert_close(mapped(up[None], skip[None])[0], expected)
    for strict in False, True:
        graph = torch.export.export(Join(), (up, skip), strict=strict)
        assert not any("shapesafe" in str(node.target) for node in graph.graph.nodes)
        assert_close(graph.module()(up, skip), expected)
    assert launches() == before

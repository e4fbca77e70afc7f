"""Under torch.compile a large CPU call keeps the kernels. An export never does."""

import pytest
import torch
from torch.testing import assert_close

from shapesafe import ShapeError, add, cat, fit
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


@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamo_guards_none_of_the_planner_for_the_usual_cat(dynamic):
    def join(up, skip, dim=1, fill=0):
        return cat([up, skip], dim, fill=fill)

    inputs = operands()
    guards = [guard.name for guard in torch._dynamo.explain(join)(*inputs).out_guards]
    assert any("compile_cat" in x for x in guards) and not any("dot_plans" in x for x in guards)
    compiled = torch.compile(join, dynamic=dynamic, backend="aot_eager", fullgraph=True)
    for fill in 0, 3, 4:
        assert_close(compiled(*inputs, 1, fill), join(*inputs, 1, fill), rtol=0, atol=0)


def test_a_compiled_cat_takes_an_integer_fill_past_64_bits():
    def join(up, skip):
        return cat([up, skip], 1, like=up, fill=10**20)

    inputs = operands((4, 4), (3, 4))
    assert_close(torch.compile(join, backend="aot_eager", fullgraph=True)(*inputs), join(*inputs))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_cat_raises_its_own_errors(backend):
    compiled = torch.compile(lambda *x, **options: cat(x, 1, **options), backend=backend)
    with pytest.raises(ShapeError, match="32 against 64"):
        compiled(*operands((32, 32), (64, 64)))
    with pytest.raises(ValueError, match="anchor must be"):
        compiled(*operands(), anchor="middle")
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: cat(x, 1), dynamic=True, backend=backend)
    compiled(*operands())
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        compiled(*operands((32, 30), (64, 64)))

"""One graph serves every width: under export, compile, jit.trace and ONNX, and on meta tensors."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.flop_counter import FlopCounterMode

from shapesafe import Packing, attention_mask, conv_lengths, document_mask, length_mask
from shapesafe._runtime.kernel import launches
from tests.support.compiling import needs_operators
from tests.support.tensors import assert_identical

WIDTHS = (5, 6, 9, 12)
# In older torch any slice, as `x[:, None]`, needs a size to have some bound.
MOST = 2**20 if torch.__version__ < "2.9" else None
DYNAMIC = {0: Dim("batch", min=2, max=MOST), 1: Dim("width", min=3, max=MOST)}
traced_at = pytest.mark.parametrize("traced_width", [5, 6])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torch.jit.TracerWarning")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(width):
    generator = torch.Generator().manual_seed(width)
    lengths = torch.tensor([width, 2, 0, width - 1][: 3 + width % 2])
    return torch.randn(len(lengths), width, 8, generator=generator), lengths


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample, self.project = nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 24)

    def forward(self, x, lengths):
        x = self.subsample((x * length_mask(lengths, like=x, keepdim=True)).mT).mT
        lengths = conv_lengths(lengths, self.subsample)
        for options in {}, {"causal": True, "window": (3, 0)}:
            mask = attention_mask(lengths, like=x, **options)
            x = x + mask.position_ids()[..., None].float().cos()
            x = x + sdpa(*self.project(x)[:, None].chunk(3, -1), mask.additive())[:, 0]
        return x


class EveryForm(nn.Module):
    def forward(self, x, lengths):
        width, keep = x.shape[1], length_mask(lengths, like=x, side="left", dtype=torch.int64)
        documents = torch.stack([lengths // 2, lengths * 0, lengths - lengths // 2], 1)
        masks = [
            attention_mask(lengths, width, side="left"),
            attention_mask(keep=keep * (x[..., 0] > -0.5)),
            attention_mask(like=x, causal=True, prefix_length=2),
            attention_mask(keep=keep, chunk=2, left_chunks=1),
            attention_mask(lengths // 2, like=x, start=lengths // 3, window=(1, 2)),
            attention_mask(lengths, like=x, causal=True, q_size=2, q_start=width - 2),
            document_mask(documents, like=x, causal=True).to(x.device),
        ]
        forms = [keep, masks[-1].varlen()[0]]
        for mask in masks[:2]:
            forms += [mask.key_padding(), mask.varlen()[0]]
        for mask in masks:
            forms += [mask.sdpa(), mask.additive(), mask.mha(2), mask.position_ids(1)]
        return (*forms, conv_lengths(lengths, (3, 2, 0)))


def export(model, example, **options):
    shapes = DYNAMIC, {0: DYNAMIC[0]}
    return torch.export.export(model, example, dynamic_shapes=shapes, **options)


def assert_serves_every_width(graph, model):
    for width in WIDTHS:
        torch.testing.assert_close(graph(*inputs(width)), model(*inputs(width)))


@traced_at
def test_an_exported_encoder(traced_width):
    model = Encoder()
    assert_serves_every_width(export(model, inputs(traced_width)).module(), model)


@pytest.mark.parametrize("strict", [False, True])
def test_every_form_exports_and_keeps_its_check(strict):
    graph = export(EveryForm(), inputs(5), strict=strict).module()
    assert_serves_every_width(graph, EveryForm())
    with pytest.raises(RuntimeError, match="does not fit the mask's width"):
        graph(torch.ones(2, 4, 8), torch.tensor([5, 1]))


@pytest.mark.parametrize(
    ("model", "compiler", "traced_width"),
    [(Encoder, "inductor", 5), (Encoder, "aot_eager", 6), (EveryForm, "eager", 5)],
)
@torch.no_grad()
def test_compiles_once_for_every_width(model, compiler, traced_width):
    model, counter = model(), CompileCounterWithBackend(compiler)
    graph = torch.compile(model, backend=counter, dynamic=True, fullgraph=True)
    graph(*inputs(traced_width))
    assert_serves_every_width(graph, model)
    assert counter.frame_count == 1
    if compiler == "inductor" and torch.__version__ < "2.9":
        return  # It drops every assertion on a tensor.
    with pytest.raises(RuntimeError, match="does not fit the mask's width"):
        graph(torch.ones(3, 5, 8), torch.tensor([6, 1, 1]))


@traced_at
@pytest.mark.parametrize("model", [Encoder, EveryForm])
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace(model, traced_width):
    model = model()
    graph = torch.jit.trace(model, inputs(traced_width))
    assert_serves_every_width(graph, model)
    with pytest.raises(RuntimeError, match=r"out of range|does not fit"):
        graph(torch.ones(3, 5, 8), torch.tensor([6, 1, 1]))


@pytest.mark.parametrize(("model", "traced_width"), [(Encoder, 5), (Encoder, 6), (EveryForm, 5)])
def test_onnx_in_onnxruntime(model, traced_width):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = model().eval()
    exported = export(model, inputs(traced_width))
    # The optimizer takes minutes over a graph of thirty masks.
    optimize = isinstance(model, Encoder)
    program = torch.onnx.export(exported, dynamo=True, verbose=False, optimize=optimize)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def graph(x, lengths):
        outputs = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
        outputs = tuple(map(torch.from_numpy, outputs))
        return outputs if len(outputs) > 1 else outputs[0]

    assert_serves_every_width(graph, model)
    with pytest.raises(Exception, match="out of data bounds"):
        graph(torch.ones(3, 5, 8), torch.tensor([6, 1, 1]))


def test_make_fx_records_the_mask_and_not_its_first_value():
    def mask(x, lengths):
        return attention_mask(lengths, like=x, causal=True).sdpa()

    assert_serves_every_width(make_fx(mask, tracing_mode="symbolic")(*inputs(5)), mask)


def test_under_torch_func():
    x, lengths = inputs(5)
    expected = (torch.arange(5) < lengths[:, None])[..., None].expand_as(x).float()

    def total(x, lengths):
        return (x * length_mask(lengths, like=x, keepdim=True)).sum()

    assert_identical(torch.func.grad(total)(x, lengths), expected)
    each = torch.func.vmap(torch.func.grad(total))(x[:, None], lengths[:, None])
    assert_identical(each[:, 0], expected)
    with pytest.raises(RuntimeError, match="does not fit"):
        torch.func.vmap(total)(x[:, None], lengths[:, None] + 1)


def test_meta_tensors_get_the_right_shapes_and_dtypes():
    x, lengths = inputs(5)
    on_meta = EveryForm()(x.to("meta"), lengths.to("meta"))
    for ours, expected in zip(on_meta, EveryForm()(x, lengths), strict=True):
        assert (ours.shape, ours.dtype, ours.is_meta) == (expected.shape, expected.dtype, True)
    mask = attention_mask(lengths, like=x.to("meta"), causal=True)
    assert mask.flex().kv_indices.is_meta
    assert repr(mask) == "AttentionMask(batch=4, queries=5, keys=5, causal, device=meta)"
    packing = Packing(lengths, 7)
    assert packing.unpack(packing.pack(x.to("meta"))).shape == x.shape


def test_a_mask_made_outside_is_an_input_of_the_graph():
    counter = CompileCounterWithBackend("eager")
    graph = torch.compile(lambda m: m.additive(), backend=counter, dynamic=True, fullgraph=True)
    for width in WIDTHS:
        mask = attention_mask(inputs(width)[1], width, causal=True)
        assert_identical(graph(mask), mask.additive())
    assert counter.frame_count == 1


def test_lists_and_flex_compile_whole():
    def tables(x):
        blocks = attention_mask([200, 3], like=x, start=[1, 2], causal=True).flex()
        return blocks.kv_num_blocks, blocks.full_q_indices

    graph = torch.compile(tables, backend="eager", dynamic=True, fullgraph=True)
    for width in 300, 515:
        torch.testing.assert_close(graph(torch.ones(2, width)), tables(torch.ones(2, width)))


def test_a_graph_checks_what_it_could_not_know_when_traced():
    class Cross(nn.Module):
        def forward(self, keep, query):
            return attention_mask(keep=keep, causal=True, q_size=query.shape[0]).sdpa()

    shapes = {1: Dim("keys", max=MOST)}, {0: Dim("queries", max=MOST)}
    example = torch.ones(1, 4), torch.ones(4)
    graph = torch.export.export(Cross(), example, dynamic_shapes=shapes).module()
    assert graph(torch.ones(1, 3), torch.ones(3)).sum() == 6
    with pytest.raises(RuntimeError, match="pass q_start"):
        graph(torch.ones(1, 3), torch.ones(2))
    holed = torch.tensor([[1.0, 0, 1]]), torch.ones(3)
    assert torch.equal(graph(*holed), Cross()(*holed)) and not graph(*holed)[..., 1].any()


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.packing = Packing([3, 1, 2], 4, side="left")

    def forward(self, x):
        packed = self.packing.pack(x)[:, None]
        return self.packing.unpack(sdpa(packed, packed, packed, self.packing.mask.sdpa())[:, 0])


def test_a_packing_is_traced_with_a_dynamic_padded_width():
    model, example = Packed(), torch.randn(3, 5, 2)
    exported = torch.export.export(model, (example,), dynamic_shapes=[{1: Dim("width", min=3)}])
    compiled = torch.compile(Packed(), backend="eager", dynamic=True, fullgraph=True)
    for width in WIDTHS:
        x = torch.randn(3, width, 2)
        for graph in exported.module(), compiled:
            torch.testing.assert_close(graph(x), model(x))


def test_a_packing_made_in_compiled_code_follows_the_lengths():
    graph = torch.compile(lambda x, lengths: Packing(lengths, 4).pack(x + 1), backend="eager")
    x = torch.arange(6).view(2, 3)
    assert graph(x, torch.tensor([1, 3])).tolist() == [[4, 5, 6, 1]]
    assert graph(x, torch.tensor([3, 2])).tolist() == [[1, 2, 3, 0], [4, 5, 0, 0]]


def test_a_packing_is_exported_from_a_list_but_never_from_a_tensors_first_values():
    class PacksInside(nn.Module):
        def forward(self, x, lengths=(1, 3)):
            return Packing(lengths, 4).pack(x)

    x, lengths = torch.arange(6).view(2, 3), torch.tensor([1, 3])
    assert torch.export.export(PacksInside(), (x,)).module()(x + 1).tolist() == [[4, 5, 6, 1]]
    for trace in partial(torch.export.export, strict=False), torch.jit.trace:
        with pytest.raises(TypeError, match="outside the traced code"):
            trace(PacksInside(), (x, lengths))
    with FlopCounterMode(display=False):  # It watches, but records no graph.
        assert PacksInside()(x, lengths).tolist() == [[3, 4, 5, 0]]


def test_a_packing_of_constant_lengths_compiles_whole():
    def pack(x):
        packing = Packing([1, 3, 2], 4)
        return packing.pack(x, fill=-1), packing.mask.position_ids()

    graph = torch.compile(pack, backend="eager", fullgraph=True)
    for w in 3, 5:
        packed, positions = graph(torch.arange(3 * w).view(3, w))
        assert packed.tolist() == [[w, w + 1, w + 2, 0], [2 * w, 2 * w + 1, -1, -1]]
        assert positions.tolist() == [[0, 1, 2, 0], [0, 1, 0, 0]]


def test_a_packing_of_changing_lists_stops_recompiling():
    def pack(x, lengths):
        return Packing(lengths, 5).pack(x + 1)

    counter, x = CompileCounterWithBackend("eager"), torch.arange(10).view(2, 5)
    graph, counts = torch.compile(pack, backend=counter), []
    for lengths in [2, 3], [3, 2], [2, 2], [1, 3], [3, 1], [1, 4], [4, 1]:
        assert_identical(graph(x, lengths), pack(x, lengths))
        counts.append(counter.frame_count)
    assert counts[3] == counts[-1]


def test_a_mask_keeps_its_lengths_under_a_mode_or_a_transform():
    lengths = torch.tensor([2, 1])
    mask, expected = attention_mask(lengths, 3), [[1, 1, 0], [1, 0, 0]]
    lengths += 1
    with FlopCounterMode(display=False):
        assert mask.sdpa().view(2, 3).tolist() == expected
        assert mask.varlen()[0].tolist() == [0, 2, 3]
        assert mask.position_ids(1).tolist() == [[1, 2, 1], [1, 1, 1]]
    gradient = torch.func.grad(lambda x: (x * ~mask.key_padding()).sum())(torch.ones(2, 3))
    assert gradient.tolist() == expected


@needs_operators
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_compiled_mask_keeps_the_kernel(dynamic):
    def masks(lengths, like):
        mask = attention_mask(lengths, like=like, start=lengths // 4, window=(9, None))
        documents = document_mask(torch.stack([lengths, lengths // 4], 1), like=like, causal=True)
        return mask.sdpa(), mask.additive(torch.bfloat16), documents.mha(2)

    torch.compiler.reset()
    compiled = torch.compile(masks, dynamic=dynamic, fullgraph=True, backend="aot_eager")
    inputs, before = (torch.tensor([300, 0, 17]), torch.empty(3, 400)), launches("span")["cpu"]
    results = compiled(*inputs)
    assert launches("span")["cpu"] == before + 3
    torch.testing.assert_close(results, masks(*inputs), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="does not fit"):
        compiled(torch.tensor([400, 0, 17]), inputs[1])

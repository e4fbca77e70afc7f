"""patch and unpatch, on models of our own."""

import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

import shapesafe
from shapesafe import ShapeError, patch, unpatch
from shapesafe._cli.bench.networks import UNet
from tests.align.oracle import fitted, rand
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, up, skip):
        return (torch.cat([up, skip], 1) * self.scale).sin()


def no_mode_is_active():
    return not has_torch_function((torch.ones(1),))


def small_unet():
    torch.manual_seed(0)
    return UNet(width=2, levels=2)


UP, SKIP = rand(2, 3, 6, 4), rand(2, 3, 5, 5)
FITTED = fitted(UP, SKIP.shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: torch.cat(tensors=(a, b), dim=-3),
        lambda a, b: torch.concat([a, b], axis=1),
        lambda a, b: torch.concatenate([a, b], 1),
        lambda a, b: torch.stack([a, b]),
        lambda a, b: torch.stack([a, b], dim=4),
        lambda a, b: a + b,
        lambda a, b: sum([a, b]),
        lambda a, b: a.add(other=b),
        lambda a, b: torch.add(a, b, alpha=3),
        lambda a, b: b.clone().add_(a, alpha=2),
    ],
)
def test_fixes_each_way_to_concatenate_or_add(call):
    assert_identical(patch(Calls(call))(UP, SKIP), call(FITTED, SKIP))


def test_takes_cats_options():
    model = patch(
        Calls(lambda a, b: torch.cat([a, b], -1)), dims=1, size="max", fill=7, tolerance=2
    )
    a, b = rand(2, 9, 3), rand(2, 7, 1)
    assert_identical(model(a, b), torch.cat([a, fitted(b, (2, 9, 1), fill=7)], -1))
    assert model(rand(4), rand(5)).shape == (9,)


@pytest.mark.parametrize("options", [{}, {"like": UP}, {"fill": 0}, {"resize": "nearest"}])
def test_our_own_cat_keeps_its_options_in_a_patched_model(options):
    def join(a, b):
        few, many = (shapesafe.cat([a, b] * n, 1, **options) for n in (1, 20))
        return torch.cat([few, many], 1)

    assert_identical(patch(Calls(join), size="min", fill=7)(UP, SKIP), join(UP, SKIP))


def test_an_in_place_sum_keeps_its_destination():
    def accumulate(a, b):
        a += b
        return a

    destination = UP.clone()
    assert patch(Calls(accumulate))(destination, SKIP) is destination
    assert_identical(destination, UP + fitted(SKIP, UP.shape))
    with pytest.raises(ShapeError):
        patch(Calls(accumulate))(rand(2, 3, 7, 5), SKIP)


@pytest.mark.parametrize(
    ("call", "a", "b"),
    [
        (torch.add, (2, 4, 9, 9), (2, 1, 1, 8)),
        (torch.add, (2, 1, 9, 9), (2, 1, 1, 8)),
        (torch.add, (2, 4, 9, 9), (1, 4, 9, 8)),
        (torch.add, (2, 9, 9), (2, 9, 8)),
        (torch.add, (2, 4, 8, 8), (2, 4, 16, 16)),
        (torch.sub, (2, 4, 9, 9), (2, 4, 8, 8)),
        (lambda a, b: torch.cat([a, b]), (2, 4, 9, 9), (2, 4, 8, 8)),
    ],
)
def test_real_bugs_still_fail(call, a, b):
    with pytest.raises(RuntimeError, match="must match"):
        patch(Calls(call))(rand(*a), rand(*b))


def test_an_expanded_mask_of_the_wrong_width_still_fails():
    with pytest.raises(RuntimeError, match="must match"):
        patch(Calls(torch.add))(rand(2, 8, 9, 9), rand(2, 1, 1, 8).expand(2, 8, 9, 8))


class WithTable(nn.Module):
    def __init__(self, kind, read, join):
        super().__init__()
        self.inner, self.read, self.join = nn.Module(), read, join
        self.inner.table = kind(torch.rand(1, 4, 8, 8))

    def forward(self, x):
        return self.join(x, self.read(self.inner.table))


READS = {
    "itself": lambda table: table,
    "a view": lambda table: table[:, :, :20].permute(0, 1, 3, 2),
    "a copy": lambda table: 0.5 * table.double().to(torch.float32).repeat(1, 1, 1, 1),
    "reshaped": lambda table: table.flatten(2).view(1, 4, 8, 8).flip(2),
    "a piece": lambda table: table.data.mT.chunk(1)[0],
    "a piece of a copy": lambda table: (2 * table).mT.tensor_split(1)[0],
    "a copy of a piece": lambda table: -table.data.unbind()[0].mH[None].clone(),
    "rows and columns": lambda table: torch.cat([table[..., :1] + (1 - table[:, :, :1])], 1),
}


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("join", [torch.add, lambda *x: torch.cat(x, 1)], ids=["add", "cat"])
@pytest.mark.parametrize("size", [7, 9])
def test_a_position_table_of_another_size_gets_torchs_error(kind, read, join, size):
    with pytest.raises(RuntimeError, match="must match") as caught:
        patch(WithTable(kind, READS[read], join))(torch.rand(1, 4, size, size))
    assert type(caught.value) is RuntimeError


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("read", [name for name in READS if name not in ("a view", "reshaped")])
def test_a_compiled_model_leaves_its_table_alone_too(kind, read):
    torch.compiler.reset()
    model = patch(WithTable(kind, READS[read], torch.add))
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), torch.rand(1, 4, 8, 8)
    assert torch.equal(compiled(x), model(x))
    with pytest.raises(RuntimeError, match=r"must match|broadcast"):
        compiled(torch.rand(1, 4, 9, 9))


@pytest.mark.slow
def test_a_compiled_model_keeps_sight_of_a_table_over_a_graph_break():
    def join(x, table):
        torch._dynamo.graph_break()
        return x + table.mT

    torch.compiler.reset()
    model = torch.compile(patch(WithTable(nn.Buffer, lambda t: t.data, join)), backend="eager")
    with pytest.raises(RuntimeError, match=r"must match|broadcast"):
        model(torch.rand(1, 4, 9, 9))


@pytest.mark.slow
def test_a_compiled_model_still_fixes_a_view_of_a_feature_map():
    def read(table):
        return table.clone().add_(torch.ones(1, 4, 8, 8)).data.mT.chunk(1)[0]

    torch.compiler.reset()
    model, x = patch(WithTable(nn.Parameter, read, torch.add)), torch.rand(1, 4, 9, 9)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.slow
def test_each_use_of_a_table_compiles_as_one_graph():
    def read(table):
        copies = [each(table) for each in READS.values()]
        resized = nn.functional.interpolate(nn.functional.dropout(table, 0), (8, 8))
        return torch.stack(copies).sum(0) + resized.clone().add_(torch.ones(1, 4, 8, 8))

    torch.compiler.reset()
    model, x = patch(WithTable(nn.Parameter, read, torch.add)), torch.rand(1, 4, 8, 8)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.slow
def test_attention_in_a_checkpoint_compiles_and_exports():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.rand(4, 8, 8))

        def attend(self, x):
            return (x @ x.transpose(-1, -2) / 2 + self.bias[None]).softmax(-1) @ x

        def forward(self, x):
            return (
                checkpoint(self.attend, x, use_reentrant=False) if self.training else self.attend(x)
            )

    torch.compiler.reset()
    model, x = patch(Attending()), torch.rand(1, 4, 8, 16)
    torch.testing.assert_close(
        torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    )
    for strict in False, True:
        graph = torch.export.export(model.eval(), (x,), strict=strict).module()
        torch.testing.assert_close(graph(x), model(x))


def test_a_buffer_that_the_call_makes_or_is_passed_gets_torchs_error():
    class Caching(nn.Module):
        def forward(self, x, table=None):
            if table is None:
                self.register_buffer("table", torch.rand(1, 4, 8, 8))
            return x + (self.table if table is None else table).mT

    model, x = patch(Caching()), torch.rand(1, 4, 9, 9)
    for call in lambda: model(x), lambda: model(x, model.table):
        with pytest.raises(RuntimeError, match="must match"):
            call()


@pytest.mark.slow
def test_a_compiled_submodule_of_an_eager_model_is_fixed():
    torch.compiler.reset()
    model = patch(Calls(Join()))
    model.function.compile(backend="eager", fullgraph=True)
    assert_identical(model(UP, SKIP), Join()(FITTED, SKIP))


def test_an_input_that_is_a_parameter_is_still_fixed():
    class Sum(nn.Module):
        def forward(self, a, b):
            return a + b

    image = nn.Parameter(torch.rand(1, 4, 9, 9))
    assert patch(Sum())(torch.rand(1, 4, 8, 8), image).shape == image.shape


@pytest.mark.parametrize("combine", [torch.mul, torch.add, lambda a, b: a.clone().add_(b)])
def test_features_that_are_combined_with_a_parameter_are_still_fixed(combine):
    model = patch(WithTable(nn.Parameter, lambda t: combine(t, torch.ones(1, 4, 8, 8)), torch.add))
    assert model(torch.rand(1, 4, 9, 9)).shape == (1, 4, 9, 9)


@pytest.mark.parametrize("masked", [-torch.inf, -1e4, torch.finfo(torch.float32).min, True])
def test_a_mask_for_each_head_gets_torchs_error(masked):
    class Masking(nn.Module):
        def forward(self, scores, mask):
            return scores + mask

    model, mask = patch(Masking()), torch.full((2, 4, 8, 8), masked).triu(1)
    model(torch.rand(2, 4, 9, 9), torch.zeros(2, 4, 8, 8))  # Zeros do not show what they are.
    with pytest.raises(RuntimeError, match="must match") as caught:
        model(torch.rand(2, 4, 9, 9), mask)
    assert type(caught.value) is RuntimeError


@pytest.mark.parametrize(
    "product",
    [lambda x: x @ x.transpose(-1, -2), lambda x: torch.einsum("bhqd, bhkd -> bhqk", x, x)],
    ids=["matmul", "einsum"],
)
def test_nothing_that_is_added_to_attention_scores_is_padded(product):
    with pytest.raises(RuntimeError, match="must match"):
        patch(Calls(lambda x, bias: product(x) / 4 + bias))(rand(2, 4, 9, 16), rand(2, 4, 8, 8))


CAUSAL = torch.full((2, 4, 8, 8), -torch.inf).triu(1)
MASKINGS = {
    "a view of a given mask": lambda x, mask: x + mask.data.mT.chunk(1)[0],
    "a copy of a given mask": lambda x, mask: x + mask.double().mT.float(),
    "a full mask": lambda x, mask: x + torch.full(mask.shape, fill_value=-1e9).triu(1).mT,
    "a filled mask": lambda x, mask: x + torch.zeros_like(mask).masked_fill_(mask < 0, -torch.inf),
    "a scaled mask": lambda x, mask: x + (mask < 0).float() * torch.finfo(x.dtype).min,
    "a view of scores": lambda x, mask: (x @ x.mT).data.chunk(1)[0] + torch.rand(mask.shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKINGS)
def test_a_compiled_model_leaves_its_mask_alone_too(name):
    torch.compiler.reset()
    model = patch(Calls(MASKINGS[name]))
    for call in model, torch.compile(model, backend="eager", fullgraph=True):
        with pytest.raises(RuntimeError, match=r"must match|broadcast"):
            call(rand(2, 4, 9, 9), CAUSAL)


def test_a_table_that_is_passed_by_keyword_is_followed():
    model = patch(WithTable(nn.Buffer, lambda table: torch.clone(input=table), torch.add))
    with pytest.raises(RuntimeError, match="must match"):
        model(rand(1, 4, 9, 9))


def test_an_error_names_a_fix_that_a_patched_model_can_take():
    model, wide = Join(), rand(2, 3, 7, 7)
    with pytest.raises(ShapeError, match=r'patch\(\), with size="min"'):
        patch(model)(wide, SKIP)
    assert patch(model, size="min")(wide, SKIP).shape == (2, 6, 5, 5)


def test_fx_can_still_trace_it():
    traced = torch.fx.symbolic_trace(patch(Join()))
    assert_identical(traced(SKIP, SKIP), Join()(SKIP, SKIP))


def test_a_call_that_torch_accepts_is_left_alone():
    a, b = rand(2, 3, 2, 2), rand(2, 3, 1, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_identical(patch(Calls(torch.add), size="min")(a, b), a + b)


def test_torchs_fused_attention_gives_the_same_bits():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Calls(nn.TransformerEncoder(layer, 2)).eval()
    x, padding = rand(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Nested tensors are a prototype, says torch.
        expected = model(x, None, padding)
        assert_identical(patch(model)(x, None, padding), expected)


def test_each_call_site_warns_once_and_names_its_line():
    def twice(a, b):
        torch.cat([a, b], 1)
        return a + b

    model = patch(Calls(twice))
    with pytest.warns(UserWarning, match="mended") as caught:
        model(UP, SKIP)
        model(SKIP, UP)
    first = twice.__code__.co_firstlineno
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, first + 1),
        (__file__, first + 2),
    ]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_acts_only_during_a_call(error):
    def fail():
        assert not no_mode_is_active()
        raise error

    with pytest.raises(error):
        patch(Calls(Calls(fail)))()
    assert no_mode_is_active()
    assert torch.cat is torch._C._VariableFunctions.cat


def test_unpatch_restores_the_model_and_the_keys_never_change():
    model = small_unet()
    before = list(model.state_dict()), repr(model), set(vars(model))
    assert patch(patch(model), fill=0) is model
    assert (list(model.state_dict()), repr(model)) == before[:2]
    for size in (64, 60, 67):
        assert model(rand(1, 3, size, size)).shape == (1, 3, size, size)
    assert unpatch(model) is model
    assert type(model) is UNet and set(vars(model)) == before[2]
    with pytest.raises(RuntimeError, match="Expected size"):
        model(rand(1, 3, 67, 67))


def test_bad_options_leave_the_model_unpatched():
    model = Join()
    for options, error in [
        ({"fil": 0}, TypeError),
        ({"tolerance": 2}, ValueError),
        ({"size": 9}, ValueError),
    ]:
        with pytest.raises(error):
            patch(model, **options)
    assert type(model) is Join


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(model):
    made = model._replicate_for_data_parallel()
    made.scale = model.scale.detach().clone()
    return made


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, replica])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate):
    model = patch(Join(), fill=0)
    other = duplicate(model)
    other.scale.data.fill_(3)
    expected = (torch.cat([fitted(UP, SKIP.shape, fill=0), SKIP], 1) * 3).sin()
    unpatch(model)
    assert_identical(other(UP, SKIP), expected)


def test_a_forward_that_another_library_has_wrapped():
    model = Join()
    inner = model.forward
    model.forward = lambda *args: inner(*args)
    assert patch(model)(UP, SKIP).shape == (2, 6, 5, 5)


def test_threads_do_not_share_the_mode():
    model = patch(small_unet())

    def work(size):
        return model(rand(1, 3, size, size)).shape[-1] == size and no_mode_is_active()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8, 40)))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, *args):
        return checkpoint(self.inner, *args, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_is_fixed_again_in_backward(reentrant):
    ups = [UP.clone().requires_grad_() for _ in range(2)]
    patch(Checkpointed(Join(), reentrant))(ups[0], SKIP).sum().backward()
    Join()(fitted(ups[1], SKIP.shape), SKIP).sum().backward()
    torch.testing.assert_close(ups[0].grad, ups[1].grad)


def test_a_checkpointed_plain_function_fails_loudly_and_cat_fixes_it():
    def loss(cat):
        model = patch(Checkpointed(lambda a, b: cat([a, b], 1).sin(), reentrant=False))
        return model(UP.clone().requires_grad_(), SKIP).sum()

    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        loss(torch.cat).backward()
    loss(shapesafe.cat).backward()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.join = Checkpointed(Join(), reentrant=False)

    def forward(self, up, skip):
        total = skip.clone()
        total += up
        return self.join(up + skip, torch.stack([up, total]).sum(0)), self.join(up, skip)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_compiles_as_one_graph(dynamic):
    torch.compiler.reset()
    model = patch(Mixed())
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for up, skip in [(UP, SKIP), (rand(2, 3, 8, 8), rand(2, 3, 8, 8))]:
        torch.testing.assert_close(compiled(up, skip), model(up, skip))
    compiled(UP, SKIP)[1].sum().backward()
    assert model.join.inner.scale.grad is not None


class Sums(nn.Module):
    def forward(self, up, skip):
        total = skip * 2
        total += up
        return total, up + skip


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_sums_are_fixed_in_an_export_made_at_equal_sizes(strict):
    model, free = patch(Sums()), [{2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}] * 2
    example = rand(2, 3, 8, 10), rand(2, 3, 8, 10)
    graph = torch.export.export(model, example, dynamic_shapes=free, strict=strict).module()
    torch.testing.assert_close(graph(UP, SKIP), model(UP, SKIP))

"""Each rule gives what the padded operator gives on real tokens, and keeps them packed."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from shapesafe._models.skip_padding.layout import Layout, leading_places
from shapesafe._models.skip_padding.packed_tensor import Packed, as_tensor
from shapesafe._models.skip_padding.tokens import Batch, Tokens
from tests.models.skip_padding.proof import close, real_tokens

W = torch.randn(8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def bias(real):
    return (~real[:, None, None]).double() * torch.finfo(torch.float64).min


def attend(x, *args, **kwargs):
    return merged(
        F.scaled_dot_product_attention(heads(x), heads(x.sin()), heads(x.cos()), *args, **kwargs)
    )


def by_bmm(x, real):
    q = heads(x).flatten(0, 1)
    scores = torch.baddbmm(bias(real).expand(-1, 2, -1, -1).flatten(0, 1), q, q.mT, alpha=0.5)
    return merged(torch.bmm(scores.softmax(-1), q).unflatten(0, (-1, 2)))


def by_einsum(x, real):
    q = x.unflatten(-1, (2, 4))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, q) + bias(real)
    return torch.einsum("...khd,...hqk->...qhd", q, scores.softmax(-1)).flatten(2)


def written(x, real):
    x = x * 1
    x[..., :2] *= 3
    x[:, 0] = 1
    x.view(-1, 8)[:, 5:].add_(1)
    x[~real] = 0
    return F.relu(x, inplace=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def positions(x):
    return torch.arange(x.shape[1])


OPERATORS = {
    "broadcasts": lambda x, real: (
        x * real[..., None] + positions(x)[:, None] - W[0] + real.sum(1)[:, None, None]
    ),
    "reflected": lambda x, real: 1 - 2 / (2**x + 1),
    "where": lambda x, real: torch.where(x > 0, x, 0.1 * x).clamp(max=1),
    "reductions": lambda x, real: x - x.amax(-1, True) + heads(x).sum(1).mean(dim=2)[..., None],
    "norms": lambda x, real: (
        F.layer_norm(F.normalize(x, dim=-1), [8], W[0]) + x.norm(dim=-1, keepdim=True)
    ),
    "topk": lambda x, real: x.topk(3).values * x.max(-1).values.unsqueeze(2),
    "halves": lambda x, real: torch.cat([-x[..., 4:], x[:, :, :4], real[..., None].double()], 2),
    "stack": lambda x, real: torch.stack(x.chunk(2, -1)).unbind()[1],
    "flat": lambda x, real: torch.addmm(W[0], x.view(-1, 8), W).view(x.shape),
    "time first, flat": lambda x, real: (
        (x.transpose(0, 1).reshape(-1, 8) @ W).view(x.shape[1], -1, 8).transpose(0, 1)
    ),
    "flat, with a padded operand": lambda x, real: (x.flatten() * torch.arange(x.numel())).view_as(
        x
    ),
    "repeated heads": lambda x, real: merged(
        heads(x)[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
    ),
    "channels first": lambda x, real: (x.permute(0, 2, 1).softmax(1) * positions(x)).mT,
    "conversions": lambda x, real: (
        x.float().type_as(x).contiguous().clone() + x.detach() + x.new_ones(8)
    ),
    "in place": written,
    "attention": lambda x, real: attend(x, real[:, None, None]),
    "attention with a bias": lambda x, real: attend(x, bias(real) + 0.1 * positions(x), scale=0.3),
    "attention in a window": lambda x, real: attend(
        x, real[:, None, None] & ((positions(x) - positions(x)[:, None]).abs() < 3)
    ),
    "attention by matmul": lambda x, real: merged(
        (heads(x) @ heads(x).mT + bias(real)).softmax(-1) @ heads(x)
    ),
    "attention by bmm": by_bmm,
    "attention by einsum": by_einsum,
    "a custom function": lambda x, real: Cube.apply(x) + x,
    "one that saves its output": lambda x, real: Exp.apply(x) * 2,
    "one that returns a view": lambda x, real: Reversal.apply(x) * 2,
    "reentrant checkpoint": lambda x, real: checkpoint(
        lambda y: y.sin() @ W + y, x, use_reentrant=True
    ),
    "checkpoint": lambda x, real: checkpoint(attend, x, real[:, None, None], use_reentrant=False),
}


def compare(operator, real, by_sequence=True):
    source = torch.randn(*real.shape, 8, dtype=torch.float64, requires_grad=True)
    layout = Layout(real, source.device)
    layout.by_sequence = by_sequence
    places = leading_places(source.shape, time_first=False)
    result = operator(as_tensor(Tokens(Batch(layout), layout.pack(source, places), places)), real)
    assert type(result) is Packed and not (by_sequence and result.tokens.is_still_padded)
    sides = []
    for side in result[real], operator(source, real)[real]:
        source.grad = None
        side.sin().sum().backward()
        sides.append(torch.cat([side.flatten(), source.grad.flatten()]))
    close(*sides, tolerance=1e-10)


@pytest.mark.parametrize("kind", ["right", "left", "holes", "square", "single"])
@pytest.mark.parametrize("name", OPERATORS)
def test_matches_the_padded_operator(name, kind):
    torch.manual_seed(0)
    compare(OPERATORS[name], real_tokens(kind))


def test_causal_attention_needs_no_mask_under_right_padding():
    compare(lambda x, real: attend(x, is_causal=True), real_tokens("right"))


@pytest.mark.parametrize("name", [name for name in OPERATORS if "attention" in name])
def test_attention_in_one_call_as_on_a_gpu(name):
    compare(OPERATORS[name], real_tokens("holes"), by_sequence=False)


def test_each_step_of_eager_attention_runs_once_as_on_a_gpu():
    real, x = real_tokens("right"), torch.randn(6, 40, 8)
    layout = Layout(real, x.device)
    layout.by_sequence, places = False, leading_places(x.shape, time_first=False)
    tokens = as_tensor(Tokens(Batch(layout), layout.pack(x, places), places))
    with torch.profiler.profile() as profile:
        OPERATORS["attention by matmul"](tokens.double(), real)
    assert [event.name for event in profile.events()].count("aten::softmax") == 1


def test_keeps_column_0_each_pad_before_a_token_empty_rows_and_a_stand_in_a_row():
    rows = ["..1..11.", "11......", "........"]
    layout = Layout(torch.tensor([[c == "1" for c in row] for row in rows]), torch.device("cpu"))
    assert ["".join(".k"[x] for x in row) for row in layout.kept.tolist()] == [
        "kkkkkkk.",
        "kkk.....",
        "kkkkkkkk",
    ]
    assert layout.positions[layout.stand_ins].tolist() == [3, 10]

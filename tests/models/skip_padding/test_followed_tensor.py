"""What the caller does with a checked call's outputs is right, or it raises."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from shapesafe import skip_padding
from tests.models.skip_padding.nets import Tagger, over_time
from tests.models.skip_padding.proof import close, ids_for, real_tokens, work_of

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS, LENGTHS, MASK = ids_for(REAL), REAL.sum(1), REAL[..., None]
LABELS = (IDS % 5).masked_fill(~REAL, -100)
QUERIES = torch.randn(6, 7, 5, generator=torch.Generator().manual_seed(0))


def frozen():
    return Tagger().eval().requires_grad_(False)


def layer(kind, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


def by_hand(queries, h, seen=None):
    scores = queries @ h.mT
    return (scores if seen is None else scores.masked_fill(~seen[:, None], -1e9)).softmax(-1) @ h


def zeroed_through_views(h):
    for row, length in zip(h, LENGTHS, strict=True):
        row[length:].zero_()
    return h.sum(1)


def stepped(h, masks):
    cell, state = layer(nn.GRUCell, 5, 4), torch.zeros(6, 4)
    for t in range(h.shape[1]):
        new = cell(h[:, t].relu(), state)
        state = torch.where(MASK[:, t], new, state) if masks else new
    return torch.tensor(state.tolist())


def crf(h):
    model = layer(pytest.importorskip("torchcrf").CRF, 5, batch_first=True)
    tags = [tag for path in model.decode(h, REAL) for tag in path]
    return torch.tensor([*tags, model(h, IDS % 5, REAL).item()])


def softmax_by_hand(scores, shift):
    weights = (scores - shift).exp() * MASK
    return weights / weights.sum(1, keepdim=True)


MISUSES = {
    "max that keeps its axis": lambda h: h.max(1, keepdim=True).values.squeeze(1),
    "max, subtracted": lambda h: (h - h.amax(1, keepdim=True))[REAL],
    "max, printed": lambda h: f"{h[2].max()} {h.amax(1, keepdim=True)}",
    "softmax, saved": lambda h: torch.save(h.softmax(1), io.BytesIO()),
    "mean of a copy": lambda h: copy.deepcopy(h).mean(1),
    "inverted mask": lambda h: (h * ~MASK).sum(1),
    "any over time": lambda h: (h > h[:, :1] + 1).any(1),
    "last position, row by row": lambda h: torch.stack([row[-1] for row in h]),
    "mean": lambda h: h.mean(1),
    "max": lambda h: layer(nn.Linear, 5, 3)(h.max(1).values),
    "max, exported": lambda h: h.max(1)[0].numpy(),
    "max, indexed": lambda h: h.max(1)[0][:, :2],
    "max, masked too late": lambda h: (h.max(1)[0][:, None] * MASK).sum(1),
    "max under a trained weight": lambda h: (
        (h.amax(1) * torch.ones(5, requires_grad=True)).sum().backward()
    ),
    "diff": lambda h: h.diff(dim=1).square().mean(1),
    "diff, exported": lambda h: h.diff(dim=1).numpy(),
    "diff, masked one step late": lambda h: (h.diff(dim=1) * MASK[:, :-1]).sum(1),
    "diff, selected one step late": lambda h: h.diff(dim=1)[REAL[:, :-1]],
    "mean of one row": lambda h: h[1].mean(0),
    "mean of a slice": lambda h: h[:, 1:-1].mean(1),
    "mean after a head and dropout": lambda h: F.dropout(layer(nn.Linear, 5, 3)(h)).mean(1),
    "sum over lengths": lambda h: h.transpose(1, 2).sum(-1) / LENGTHS[:, None],
    "last position": lambda h: h[:, -1],
    "last slice": lambda h: h[:, -1:, :],
    "one past the end": lambda h: h[range(6), LENGTHS.clamp(max=39)].argmax(-1).tolist(),
    "denoiser": lambda h: F.scaled_dot_product_attention(QUERIES, h, h),
    "denoiser by hand": lambda h: by_hand(QUERIES, h),
    "softmax over time": lambda h: (h[..., :1].softmax(1) * MASK * h).sum(1),
    "convolution": lambda h: over_time(layer(nn.Conv1d, 5, 5, 3, padding=1), h),
    "backward LSTM": lambda h: layer(nn.LSTM, 5, 4, batch_first=True, bidirectional=True)(h),
    "LSTM's last state": lambda h: layer(nn.LSTM, 5, 4, batch_first=True)(h)[1][0][-1],
    "loop over time": lambda h: stepped(h, masks=False),
    "flat head": lambda h: layer(nn.Linear, 200, 2)(h.flatten(1)),
    "loss": lambda h: F.cross_entropy(h.flatten(0, 1), IDS.flatten() % 5),
    "accuracy": lambda h: (h.argmax(-1) == IDS % 5).float().mean(),
}
USES = {
    "masked mean": lambda h: (h * MASK).sum(1) / MASK.sum(1),
    "norm, then mask": lambda h: (h / h.norm(dim=-1, keepdim=True) * MASK).sum(1),
    "masked max": lambda h: h.masked_fill(~MASK, -torch.inf).amax(1),
    "first position": lambda h: h[:, 0],
    "last real token": lambda h: h[range(6), LENGTHS - 1],
    "selection": lambda h: h[REAL],
    "rows": lambda h: torch.stack([h[i][:n].mean(0) for i, n in enumerate(LENGTHS)]),
    "export": lambda h: torch.tensor(h.softmax(-1).numpy()[REAL.numpy()]),
    "export of rows": lambda h: torch.tensor([row.relu().softmax(-1).tolist() for row in h])[REAL],
    "pickle": lambda h: pickle.loads(pickle.dumps(copy.deepcopy(h)))[REAL],
    "writes": zeroed_through_views,
    "packed LSTM": lambda h: layer(nn.LSTM, 5, 4, bidirectional=True)(
        pack_padded_sequence(h, LENGTHS, batch_first=True, enforce_sorted=False)
    )[1][0],
    "forward LSTM": lambda h: layer(nn.LSTM, 5, 4, batch_first=True)(h)[0][REAL],
    "loop over time": lambda h: stepped(h, masks=True),
    "CRF": crf,
    "sums for each word": lambda h: torch.zeros(6, 21, 5).scatter_add(
        1, ((torch.arange(40) // 2 + 1) * REAL)[..., None].expand_as(h), h.relu()
    )[:, 1:],
    "softmax, masked and normalised": lambda h: (w := h.softmax(1) * MASK) / w.sum(1, True),
    "softmax that subtracts each max": lambda h: softmax_by_hand(h, h.max(1, keepdim=True)[0]),
    "softmax that subtracts one max": lambda h: softmax_by_hand(h, h.max()),
    "max subtracted before the mask": lambda h: (
        (h - h.amax(1, keepdim=True).detach()).masked_fill(~MASK, -1e9).softmax(1)
    ),
    "softmax whose max lost its axis": lambda h: softmax_by_hand(h, h.max(1)[0][:, None]),
    "softmax whose max is expanded": lambda h: softmax_by_hand(
        h, h.amax(1).unsqueeze(1).expand_as(h)
    ),
    "diff, then mask": lambda h: (h.diff(dim=1).square().sum(-1) * REAL[:, 1:]).sum(1),
    "diff, then selection": lambda h: torch.diff(h, 2, 1).abs()[REAL[:, 2:]],
    "last feature, row by row": lambda h: torch.stack([row[:, -1] for row in h])[REAL],
    "pairs of rows": lambda h: (
        torch.einsum("qid,pjd->qipj", h, h).masked_fill(~REAL, -99).amax(-1)[REAL]
    ),
    "masked denoiser": lambda h: by_hand(QUERIES, h, REAL),
    "attention on a slice": lambda h: by_hand(h[:, 1:], h[:, 1:], REAL[:, 1:])[REAL[:, 1:]],
    "encoder with dropout": lambda h: layer(nn.TransformerEncoderLayer, 5, 1, 8, batch_first=True)(
        h, src_key_padding_mask=~REAL
    )[REAL],
    "shifted loss": lambda h: F.cross_entropy(h[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten()),
}


def called(model, check):
    """Call a model so that it gets the short check, or the full one."""
    with torch.set_grad_enabled(check == "full"):
        return model(IDS, REAL)


@pytest.mark.parametrize("check", ["short", "full"])
@pytest.mark.parametrize("name", MISUSES)
def test_reading_the_padding_raises_each_time(name, check):
    model = skip_padding(frozen())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"depends on the padding.*test_followed|/nets"):
            MISUSES[name](called(model, check))


@pytest.mark.parametrize("check", ["short", "full"])
@pytest.mark.parametrize("name", USES)
def test_masking_the_padding_gives_the_padded_result(name, check):
    hidden = called(skip_padding(frozen()), check)
    assert type(hidden) is not torch.Tensor
    close(USES[name](hidden), USES[name](frozen()(IDS, REAL)))


@pytest.mark.parametrize("name", [name for name in USES if name.startswith("softmax")])
def test_a_softmax_that_is_masked_afterwards_gives_the_padded_gradients(name):
    def gradients(model):
        hidden = model(IDS, REAL)
        (USES[name](hidden) * hidden).sum(1).square().sum().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    close(gradients(skip_padding(Tagger().eval())), gradients(Tagger().eval()))


def pooled(hidden):
    weights = hidden[..., :1].bfloat16().softmax(1) * MASK
    return (weights / weights.sum(1, keepdim=True) * hidden).sum(1)


class Pooled(Tagger):
    def forward(self, ids, attention_mask):
        return pooled(super().forward(ids, attention_mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_backward_through_a_renormalised_softmax_in_bfloat16(dtype):
    def gradient(model, pool):
        model.zero_grad()
        pool(model(IDS, REAL)).float().square().sum().backward()
        return model.mix.weight.grad.float()

    cases = [(Tagger, pooled), (Pooled, lambda x: x)]
    for kind, pool in cases if dtype == torch.bfloat16 else cases[:1]:
        ours, padded = skip_padding(kind().to(dtype)), kind().to(dtype)
        for _ in range(2):
            close(gradient(ours, pool), gradient(padded, pool), 3e-2)
    ours = skip_padding(Tagger().to(dtype))
    gradient(ours, pooled)
    with pytest.raises(RuntimeError, match="loss depends on the padding"):
        gradient(ours, lambda hidden: hidden.mean(1))


@torch.inference_mode()
def test_it_follows_in_inference_mode():
    hidden = skip_padding(Tagger())(IDS, REAL)
    close(USES["masked mean"](hidden), USES["masked mean"](Tagger()(IDS, REAL)))
    with pytest.raises(RuntimeError, match="with mean"):
        hidden.mean(1)


def test_following_leaves_the_callers_state_and_random_numbers_alone():
    def after(model):
        hidden, norm = model(IDS, REAL), layer(nn.BatchNorm1d, 5)
        norm(F.dropout(hidden)[REAL])
        return torch.cat([norm.running_mean, torch.rand(3)])

    close(after(skip_padding(frozen())), after(frozen()))


def test_later_calls_and_unchecked_ones_give_ordinary_tensors():
    model = skip_padding(frozen())
    model(IDS, REAL)
    for each in model, skip_padding(frozen(), check=False):
        assert type(each(IDS, REAL)) is torch.Tensor


def test_pads_that_the_model_sets_to_zero_may_be_read():
    class Masking(Tagger):
        def forward(self, ids, attention_mask):
            return super().forward(ids, attention_mask) * attention_mask[..., None]

    close(skip_padding(Masking())(IDS, REAL).mean(1), Masking()(IDS, REAL).mean(1))


class Pooling(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x, lengths):
        return self.encoder(x * 2, src_key_padding_mask=~REAL).sum(1) / lengths[:, None]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("final_norm", [False, True])
@torch.no_grad()
def test_torchs_fast_path_keeps_its_zeros(final_norm):
    norm = nn.LayerNorm(16) if final_norm else None
    padded = nn.TransformerEncoder(
        layer(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True), 2, norm
    ).eval()
    for weight in padded.parameters():
        weight += 0.1 * torch.randn_like(weight)
    ours, x = skip_padding(copy.deepcopy(padded)), torch.randn(*REAL.shape, 16)
    pooling = skip_padding(Pooling(copy.deepcopy(padded)))
    for _ in range(2):
        found, expected = (m(x, src_key_padding_mask=~REAL).sum(1) for m in (ours, padded))
        close(found, expected)
        close(pooling(x, LENGTHS), Pooling(padded)(x, LENGTHS))
    work = work_of(lambda: ours(x, src_key_padding_mask=~REAL))
    assert 0 < work < 0.7 * work_of(lambda: padded.train()(x, src_key_padding_mask=~REAL))

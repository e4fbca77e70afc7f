"""A model that reads its padding is never silently wrong."""

import copy
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shapesafe import skip_padding
from tests.models.skip_padding.nets import Tagger, over_time, tagging
from tests.models.skip_padding.proof import (
    KINDS,
    assert_same_step,
    assert_skips,
    close,
    ids_for,
    real_tokens,
    step,
    work_of,
)

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS = ids_for(REAL)


def moving_average(model, x, real):
    with torch.no_grad():
        model.codes.lerp_(x.mean((0, 1)), 1e-7)
    return x


def stored_loss(model, x, real):
    model.auxiliary = x.square().mean()
    return x


def stored_number(model, x, real):
    model.spread = x.detach().std().item()
    return x


def stored_tokens(model, x, real):
    model.last = x
    return x


def forces(model, x, real):
    if not x.requires_grad:
        return x
    return x + torch.autograd.grad(x[real].square().sum(), x, create_graph=True)[0]


def lost_write(model, x, real):
    x = x * 1
    x[:, 1:3].zero_()
    return x


def convolution():
    return nn.Conv1d(16, 16, 3, padding=1)


READERS = {
    "mean": (lambda: Tagger(lambda m, x, real: x + x.mean(1, True)), "in Tagger, with mean"),
    "weak mean": (lambda: Tagger(lambda m, x, real: x + 1e-3 * x.mean(1, True)), "with mean"),
    "convolution": (
        lambda: Tagger(lambda m, x, real: over_time(m.conv, x), conv=convolution()),
        r"in `conv` \(Conv1d\), with conv1d",
    ),
    "gated convolution": (
        lambda: Tagger(
            lambda m, x, real: x + m.gate * over_time(m.conv, x),
            conv=convolution(),
            gate=nn.Parameter(torch.zeros(())),
        ),
        "in `conv`",
    ),
    "attention with no mask": (
        lambda: Tagger(lambda m, x, real: m.attend(x, None)),
        "with scaled_dot",
    ),
    "backward LSTM": (
        lambda: Tagger(
            lambda m, x, real: m.lstm(x)[0],
            lstm=nn.LSTM(16, 8, batch_first=True, bidirectional=True),
        ),
        "in `lstm`",
    ),
    "batch norm": (
        lambda: Tagger(lambda m, x, real: over_time(m.norm, x), norm=nn.BatchNorm1d(16)),
        "in `norm`",
    ),
    "codebook": (
        lambda: Tagger(moving_average, codes=nn.Buffer(torch.ones(16))),
        "tokens in `codes`",
    ),
    "stored loss": (lambda: Tagger(stored_loss), "tokens in `auxiliary`"),
    "stored number": (lambda: Tagger(stored_number), "its attribute `spread`"),
    "stored tokens": (lambda: Tagger(stored_tokens), "tokens in `last`"),
    "autograd.grad": (lambda: Tagger(forces), "takes gradients"),
    "write through a view": (lambda: Tagger(lost_write), "changes its output"),
    "pointer": (lambda: Tagger(lambda m, x, real: x * (x.data_ptr() > 0)), "uses data_ptr"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_model_that_reads_its_padding_runs_padded_with_one_warning(name):
    build, cause = READERS[name]
    padded = build()
    ours = skip_padding(copy.deepcopy(padded))
    with pytest.warns(UserWarning, match=cause) as caught:
        for kind in "right", "right", "holes":
            assert_same_step(ours, padded, tagging(real_tokens(kind)), tolerance=0)
    assert len(caught) == 1
    torch.testing.assert_close(ours.state_dict(), padded.state_dict(), rtol=0, atol=0)


def at_width(extra):
    """Have `extra` run on the real batch, and not on the short rows of a check."""
    return lambda model, x, real: extra(model, x, real) if x.shape[1] > 30 else x


def cleared_first_column(model, x, real):
    x = x * 1
    x[:, 0].zero_()
    return x


@pytest.mark.parametrize("name", sorted(READERS.keys() - {"autograd.grad", "gated convolution"}))
@torch.no_grad()
def test_a_call_with_no_backward_finds_the_same_leaks(name):
    build, cause = READERS[name]
    padded, ours = build(), skip_padding(build())
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(ours(IDS, REAL), padded(IDS, REAL))
    torch.testing.assert_close(ours.state_dict(), padded.state_dict(), rtol=0, atol=0)


WIDE_READERS = {
    "mean": lambda m, x, real: x + 1e-3 * x.mean(1, True),
    "attention": lambda m, x, real: m.attend(x, None),
    "one row": lambda m, x, real: x + x[5, -1],
    "lost write": lost_write,
    "lost write to column 0": cleared_first_column,
    "pointer": lambda m, x, real: x * (x.data_ptr() > 0),
    "error": lambda m, x, real: x if type(x) is torch.Tensor else 1 / 0,
}


@pytest.mark.parametrize("name", WIDE_READERS)
@pytest.mark.parametrize("after_a_narrow_call", [False, True])
@torch.inference_mode()
def test_a_leak_that_short_rows_do_not_show_is_found(name, after_a_narrow_call):
    with torch.inference_mode(False):
        padded = Tagger(at_width(WIDE_READERS[name]))
        ours = skip_padding(copy.deepcopy(padded))
    if after_a_narrow_call:
        narrow = real_tokens("right", [20, 3, 4, 2, 5, 6], 20)
        close(ours(ids_for(narrow), narrow)[narrow], padded(ids_for(narrow), narrow)[narrow])
    with pytest.warns(UserWarning, match="run padded"):
        assert torch.equal(ours(IDS, REAL), padded(IDS, REAL))


@torch.no_grad()
def test_a_leak_into_state_that_short_rows_do_not_show_raises():
    with pytest.raises(RuntimeError, match=r"tokens in `auxiliary`.*cannot start again"):
        skip_padding(Tagger(at_width(stored_loss)))(IDS, REAL)


@torch.no_grad()
def test_a_sound_step_that_short_rows_do_not_show_runs_once():
    def counted(model, x, real):
        model.calls += 1
        return x + (x * real[..., None]).sum(1, True)

    ours, padded = skip_padding(Tagger(at_width(counted), calls=0)), Tagger(counted, calls=0)
    close(ours(IDS, REAL)[REAL], padded(IDS, REAL)[REAL])
    assert ours.calls == 1


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_first_call_that_unpacks_nothing_costs_less_than_a_padded_one(kind):
    def pooling(model, x, real):
        return x + x[:, 0][:, None]

    real, padded = real_tokens(kind), Tagger(pooling)
    ours, results = skip_padding(Tagger(pooling)), []
    work = work_of(lambda: results.append(ours(ids_for(real), real)))
    assert work < 0.8 * work_of(lambda: results.append(padded(ids_for(real), real)))
    close(results[0][real], results[1][real])


def test_a_leak_of_3_percent_is_found_in_bfloat16_beside_a_large_feature():
    def build(share):
        model = Tagger(lambda m, x, real: x + share * x[:, -1:])
        model.head = nn.Sequential(nn.Linear(16, 512), nn.LayerNorm(512))
        model.head[1].bias.data[0] = 60
        return skip_padding(model.bfloat16())

    build(0.0)(IDS, REAL)
    with pytest.warns(UserWarning, match="reads its padding"):
        build(0.03)(IDS, REAL)


@pytest.mark.parametrize("flips", [1, 6])
def test_one_flipped_argmax_passes_the_check_in_bfloat16(flips):
    class Rounding(Tagger):
        def forward(self, ids, attention_mask):
            logits = super().forward(ids, attention_mask)
            # Another device's rounding, which differs for packed tokens.
            is_flipped = torch.zeros_like(REAL)
            is_flipped[:flips, 1] = type(logits) is not torch.Tensor
            return logits.argmax(-1) + is_flipped

    with nullcontext() if flips == 1 else pytest.warns(UserWarning, match="changes its output"):
        skip_padding(Rounding().bfloat16())(IDS, REAL)


class LikeCudnn(TorchFunctionMode):
    """Gives an LSTM with dropout draws that no generator of a trial's controls."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.lstm and args[5]:
            return result[0] * random.SystemRandom().random(), *result[1:]
        return result


def test_the_check_turns_off_an_rnns_own_dropout():
    lstm = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.5)
    model = skip_padding(Tagger(lambda m, x, real: m.lstm(x)[0], lstm=lstm))
    with LikeCudnn():
        assert type(model(IDS, REAL)) is not torch.Tensor  # It was checked, and is followed.


def packed_lstm(model, x, real):
    packed = nn.utils.rnn.pack_padded_sequence(x, real.sum(1), True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(model.lstm(packed)[0], True, total_length=x.shape[1])[0]


def cached_table(model, x, real):
    model.table, model.calls = x.new_ones(x.shape[1], 1).cumsum(0), model.calls + 1
    return x * model.table


SOUND = {
    "masked mean": lambda: Tagger(lambda m, x, real: x + (x * real[..., None]).sum(1, True)),
    "masked convolution": lambda: Tagger(
        lambda m, x, real: x + over_time(m.conv, x.masked_fill(~real[..., None], 0)),
        conv=convolution(),
    ),
    "forward LSTM": lambda: Tagger(
        lambda m, x, real: m.lstm(x)[0], lstm=nn.LSTM(16, 16, batch_first=True)
    ),
    "packed LSTM": lambda: Tagger(
        packed_lstm, lstm=nn.LSTM(16, 8, batch_first=True, bidirectional=True)
    ),
    "a cache that holds no tokens": lambda: Tagger(cached_table, calls=0),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_model_that_masks_its_padding_is_left_to_skip_it(name):
    assert_skips(SOUND[name](), tagging())


def gated():
    return Tagger(
        lambda m, x, real: x + m.gate.relu() * over_time(m.conv, x),
        conv=convolution(),
        gate=nn.Parameter(-torch.ones(())),
    )


def test_backward_raises_once_a_gate_has_opened():
    model = assert_skips(gated(), tagging())
    model.gate.data.fill_(0.01)
    with pytest.raises(RuntimeError, match="loss depends on the padding"):
        step(model, tagging())


def test_the_first_eval_call_after_the_weights_changed_is_checked():
    padded = gated().eval()
    ours = skip_padding(copy.deepcopy(padded))
    with torch.no_grad():
        ours(IDS, REAL)
        ours.gate.fill_(1), padded.gate.fill_(1)
        with pytest.warns(UserWarning, match="in `conv`"):
            assert torch.equal(ours(IDS, REAL), padded(IDS, REAL))


def test_a_loss_with_no_mask_raises_in_backward_unless_the_guards_are_off():
    model = skip_padding(Tagger())
    model(IDS, REAL)  # The outputs of a checked call would raise earlier.
    with pytest.raises(RuntimeError, match="loss is not masked"):
        model(IDS, REAL).sum().backward()
    skip_padding(Tagger(), check=False)(IDS, REAL).sum().backward()


def test_an_overflow_under_loss_scaling_is_no_alarm():
    model = skip_padding(Tagger())
    ((model(IDS, REAL) * REAL[..., None]).sum() * torch.inf).backward()
    assert not model.head.weight.grad.isfinite().any()


class WithLoss(Tagger):
    def forward(self, ids, attention_mask, labels, shift=False):
        logits = super().forward(ids, attention_mask)
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
        return F.cross_entropy(logits.transpose(1, 2), labels)


@pytest.mark.parametrize("shift", [False, True])
def test_labels_on_padding_that_come_late_give_the_padded_loss(shift):
    padded, ours = WithLoss().eval(), skip_padding(WithLoss().eval())
    labels = IDS % 5
    with torch.no_grad():
        masked = labels.masked_fill(~REAL, -100)
        close(ours(IDS, REAL, masked, shift), padded(IDS, REAL, masked, shift))
        with pytest.warns(UserWarning, match="its padding"):
            assert ours(IDS, REAL, labels, shift) == padded(IDS, REAL, labels, shift)


PASSES = []  # A trial would copy a list that the model held.


def counting():
    PASSES.clear()
    return skip_padding(Tagger(lambda m, x, real: PASSES.append(1) or x)), PASSES


def test_the_check_repeats_only_for_a_new_kind_of_call():
    model, passes = counting()

    def passes_in(real):
        passes.clear()
        model(ids_for(real), real)
        return len(passes)

    assert [passes_in(REAL), passes_in(REAL.flip(0)), passes_in(REAL.flip(1))] == [4, 1, 4]
    assert [passes_in(real_tokens("right", width=n)) for n in (79, 80, 40)] == [1, 4, 1]
    model.eval()
    assert [passes_in(REAL), passes_in(REAL)] == [4, 1]
    assert passes_in(torch.ones_like(REAL)) == passes_in(REAL[:2]) == 1


def test_training_in_eval_mode_is_not_checked_at_every_step():
    model, passes = counting()
    optimizer = torch.optim.SGD(model.eval().parameters(), 0.01)
    for _ in range(3):
        step(model, tagging())
        optimizer.step()
    assert len(passes) == 4 + 2


def test_a_flag_that_reads_padding_is_checked_when_it_first_comes():
    class Pooling(Tagger):
        def forward(self, ids, attention_mask, pool):
            logits = super().forward(ids, attention_mask)
            return logits.mean(1) if pool else logits

    model = skip_padding(Pooling())
    model(IDS, REAL, pool=False)
    with pytest.warns(UserWarning, match="with mean"):
        assert torch.equal(model(IDS, REAL, pool=True), Pooling()(IDS, REAL, pool=True))


def test_the_check_covers_what_the_model_does_after_its_masked_part():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Tagger()

        def forward(self, ids):
            return self.inner(ids, ids != 1).mean(1)

    with pytest.warns(UserWarning, match="reads its padding in Outer"):
        assert torch.equal(skip_padding(Outer())(IDS), Outer()(IDS))


def test_the_check_leaves_no_trace():
    def restless(model, x, real):
        model.steps += 1
        model.large[0] += 1
        model.draws.append(torch.rand(()).item())
        return x

    def after_a_call(prepare):
        members = {"steps": nn.Buffer(torch.zeros(())), "large": nn.Buffer(torch.zeros(1 << 17))}
        model = prepare(Tagger(restless, draws=[], **members))
        model(IDS, REAL)
        return model.draws, model.steps.item(), model.large.sum().item(), torch.rand(()).item()

    assert after_a_call(skip_padding) == after_a_call(lambda model: model)


def test_a_check_that_compares_nothing_fails():
    class Silent(Tagger):
        def forward(self, ids, attention_mask):
            return str(super().forward(ids, attention_mask).mean().item())

    with pytest.warns(UserWarning, match="nothing to check"):
        assert skip_padding(Silent())(IDS, REAL) == Silent()(IDS, REAL)


def test_tokens_that_would_outlive_the_call_are_refused():
    kept = []
    model = skip_padding(Tagger(lambda m, x, real: kept.append(x) or x))
    with pytest.warns(UserWarning, match="keeps its tokens"):
        model(IDS, REAL)
    assert type(kept[-1]) is torch.Tensor


def test_a_call_with_bad_arguments_raises_its_own_error_and_is_forgotten():
    model, passes = counting()
    with pytest.raises(IndexError):
        model(IDS + 100, REAL)
    model(IDS, REAL)
    assert len(passes) == 4


class Cross(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def attend(self, x, context, seen):
        context = self.project(context)
        return nn.functional.scaled_dot_product_attention(
            self.project(x), context, context, seen[:, None]
        )


class CrossByKeys(Cross):
    def forward(self, q, k, key_padding_mask):
        return self.attend(q, k, ~key_padding_mask)


class CrossByPlace(Cross):
    def forward(self, hidden_states, encoder_hidden_states, attention_mask):
        return self.attend(hidden_states, encoder_hidden_states, attention_mask)


@pytest.mark.parametrize("kind", [CrossByKeys, CrossByPlace])
def test_the_keys_mask_is_not_applied_to_queries_of_the_same_width(kind):
    real, model = real_tokens("right"), kind()
    arguments = *torch.randn(2, *real.shape, 16), ~real if kind is CrossByKeys else real
    expected = model(*arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(skip_padding(model)(*arguments), expected)
    assert len(caught) == (kind is CrossByPlace)


def test_a_mask_of_the_other_polarity_runs_padded():
    class Inverted(nn.Linear):
        def forward(self, x, padding_mask):
            return super().forward(x) * padding_mask[..., None]

    real, model = real_tokens("right"), Inverted(16, 4)
    x = torch.randn(*real.shape, 16)
    expected = model(x, real)
    with pytest.warns(UserWarning, match="other polarity"):
        assert torch.equal(skip_padding(model)(x, real), expected)


def test_backward_is_guarded_where_only_the_last_step_is_trained():
    real, norm = real_tokens("right"), nn.LayerNorm(5)
    model = Tagger().requires_grad_(False)
    model.head = nn.Sequential(model.head, norm)
    skip_padding(model)(ids_for(real), real.long())
    with pytest.raises(RuntimeError, match="loss depends on the padding"):
        model(ids_for(real), real.long()).square().mean().backward()


def test_backward_is_guarded_where_frozen_tokens_meet_a_trained_convolution():
    def gated(model, x, real):
        return x + model.gate.sigmoid() * over_time(model.conv, x)

    real, model = real_tokens("right"), Tagger(gated).requires_grad_(False).train()
    model.gate, model.conv = nn.Parameter(torch.tensor(-80.0)), nn.Conv1d(16, 16, 3, padding=1)
    tagging(real)(skip_padding(model))[1].backward()
    model.gate.data.zero_()
    with pytest.raises(RuntimeError, match="depends on the padding"):
        tagging(real)(model)[1].backward()


@pytest.mark.parametrize(("off", "on"), [("cls", "mean"), (0.0, 0.5)])
def test_a_switch_on_a_module_repeats_the_check(off, on):
    def pooled(model, x, real):
        return x if model.switch == off else x + x.mean(1, keepdim=True)

    model = skip_padding(Tagger(pooled, switch=off))
    tagging()(model)
    model.switch = on
    with pytest.warns(UserWarning, match="reads its padding"):
        tagging()(model)


def test_a_models_own_generator_is_left_alone():
    def noisy(model, x, real):
        return x + torch.randn(x.shape, generator=model.generator)

    padded, ours = (Tagger(noisy, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "skip_padding")
        torch.testing.assert_close(tagging()(skip_padding(ours))[0], tagging()(padded)[0])

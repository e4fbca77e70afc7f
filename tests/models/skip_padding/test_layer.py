"""Which calls skip, what a refusal holds for, and the warning about calls that save nothing."""

import copy
import types
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shapesafe import skip_padding
from tests.models.skip_padding.nets import Tagger, over_time, tagging
from tests.models.skip_padding.proof import (
    WORDS,
    assert_same_step,
    close,
    ids_for,
    real_tokens,
    work_of,
)

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS = ids_for(REAL)


def skips(model, real=REAL):
    run = tagging(real)
    run(model)
    return work_of(lambda: run(model)) < 0.7 * work_of(lambda: run(Tagger()))


def directly(function, *args):
    return function(*args)


def dropping(model, x, real):
    return F.dropout(x, 0.3, model.training)


class Outer(nn.Module):
    """It starts to pack inside `around`."""

    def __init__(self, around=directly):
        super().__init__()
        self.inner, self.around = Tagger(dropping), around
        self.anchor = torch.zeros((), requires_grad=True)  # A reentrant checkpoint needs one.

    def forward(self, ids, real):
        return self.around(lambda _, *args: self.inner(*args), self.anchor, ids, real)

    def encode(self, ids, real):
        return Outer.forward(self, ids, real).mean(1)


def test_another_method_gets_the_padded_result():
    ours, padded = skip_padding(Outer().eval()), Outer().eval()
    assert skips(ours)
    assert torch.equal(ours.encode(IDS, REAL), padded.encode(IDS, REAL))


def test_a_submodule_that_was_given_too_skips_by_itself():
    model = Outer()
    skip_padding(model.inner)
    assert skips(skip_padding(model).inner)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_repeats_the_packed_pass_and_the_padded_one(reentrant):
    def run(model):
        torch.manual_seed(0)
        logits, loss = tagging()(model)
        return logits, loss + model.encode(IDS, REAL.long()).square().mean()

    ours = skip_padding(Outer(partial(checkpoint, use_reentrant=reentrant)))
    assert_same_step(ours, skip_padding(Outer()), run)


def in_a_checkpoint(reentrant, hooks):
    def extra(model, x, real):
        return checkpoint(lambda y: model.mix(dropping(model, y, real)), x, use_reentrant=reentrant)

    def run(model):
        torch.manual_seed(0)
        with model.hooks():
            return tagging()(model)

    return skip_padding(Tagger(extra, hooks=hooks)), run


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("pins", [True, False])
def test_offloading_keeps_a_checkpoints_gradients(reentrant, pins):
    ours, run = in_a_checkpoint(reentrant, partial(save_on_cpu, pin_memory=pins))
    assert_same_step(ours, in_a_checkpoint(reentrant, nullcontext)[0], run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_an_offload_that_loses_the_packing_raises(reentrant):
    hooks = partial(saved_tensors_hooks, lambda x: x.detach().numpy(), torch.from_numpy)
    model, run = in_a_checkpoint(reentrant, hooks)
    with pytest.raises(RuntimeError, match=r"dropout differently|torch\.utils\.checkpoint"):
        run(model)[1].backward()


def test_a_refusal_holds_for_its_kind_of_call_alone():
    def causal(model, x, real):
        return over_time(model.conv, F.pad(x, (0, 0, 3, 0)))

    padded, left = Tagger(causal, conv=nn.Conv1d(16, 16, 4)), real_tokens("left")
    ours = skip_padding(copy.deepcopy(padded))
    with pytest.warns(UserWarning, match="reads its padding"):
        assert_same_step(ours, padded, tagging(left), tolerance=0)
    assert_same_step(ours, padded, tagging())
    assert skips(ours) and not skips(ours, left)


def test_a_refusal_for_a_hook_ends_with_the_hook():
    model = skip_padding(Tagger())
    with model.mix.register_forward_hook(lambda m, a, x: x + 1), pytest.warns(match="hook on its"):
        assert not skips(model)
    assert skips(model)


class Caching(Tagger):
    def forward(self, ids, attention_mask, cache):
        cache.calls += 1
        return super().forward(ids, attention_mask)


def test_a_hook_that_changes_tokens_does_not_fill_a_cache_twice():
    ours, padded, cache = skip_padding(Caching()), Caching(), types.SimpleNamespace(calls=0)
    for model in ours, padded:
        model.mix.register_forward_hook(lambda m, a, x: x - x.mean(1, True))
    close(ours(IDS, REAL, cache), padded(IDS, REAL, cache))
    assert cache.calls == 2


class Doubling(nn.Sequential):
    def forward(self, x, attention_mask, in_place):
        return super().forward(x.mul_(2) if in_place else x * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_starts_again_only_if_its_arguments_are_unchanged(mode):
    padded = Doubling(nn.Linear(8, 8), nn.Linear(8, 8))
    padded[0].register_forward_hook(lambda m, a, x: x + 1)
    ours = skip_padding(copy.deepcopy(padded))
    with mode():
        x = torch.randn(*REAL.shape, 8)
        with pytest.warns(UserWarning, match="hook on its"):
            close(ours(x, REAL, False), padded(x, REAL, False))
        with pytest.raises(RuntimeError, match="cannot start again"):
            ours(x, REAL, True)


def test_attention_sees_a_mask_change_in_place_in_inference_mode():
    def global_then_local(model, x, real):
        seen = real[:, None, None].repeat(1, 1, real.shape[1], 1)
        x = x + model.attend(x, seen)
        return x + model.attend(x, seen.tril_(4))

    ours, padded = skip_padding(Tagger(global_then_local)), Tagger(global_then_local)
    for mode in torch.no_grad, torch.inference_mode:  # The first call is the one that is checked.
        with mode():
            close(ours(IDS, REAL)[REAL], padded(IDS, REAL)[REAL])


def test_a_call_that_cannot_start_again_raises_and_then_runs_padded():
    model = skip_padding(Caching(lambda m, x, real: x * (x.data_ptr() > 0)), check=False)
    with pytest.raises(RuntimeError, match="cannot start again"):
        model(IDS, REAL, types.SimpleNamespace(calls=0))
    with pytest.warns(UserWarning, match="uses data_ptr"):
        found = model(IDS, REAL, types.SimpleNamespace(calls=0))
    assert torch.equal(found, Tagger()(IDS, REAL))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(WORDS, 8), nn.LSTM(8, 8, batch_first=True)

    def forward(self, ids, attention_mask):
        return self.lstm(self.words(ids))[0]


IDLE = {
    "too little padding": (Tagger, lambda m: m(IDS, torch.ones_like(REAL))),
    "do not mark padding": (Tagger, lambda m: m(IDS, REAL * 2)),
    "operators that mix tokens": (Recurrent, lambda m: m(IDS, REAL)),
    "called from another method": (Outer, lambda m: m.encode(IDS, REAL)),
}


@pytest.mark.parametrize("reason", IDLE)
def test_it_warns_once_if_it_keeps_saving_nothing(reason):
    build, call = IDLE[reason]
    call(model := skip_padding(build()))
    with pytest.warns(UserWarning, match=f"saved nothing.*{reason}") as caught:
        for _ in range(25):
            call(model)
    assert len(caught) == 1


def test_some_batches_without_padding_are_no_reason_to_warn():
    model = skip_padding(Tagger())
    for real in [REAL, *[torch.ones_like(REAL)] * 15]:
        model(IDS, real)
    assert skips(model)

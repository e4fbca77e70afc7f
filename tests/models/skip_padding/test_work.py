"""`work_skipped` says what a call saves, and leaves the model as it was."""

import re

import pytest
import torch
from torch import nn

from shapesafe import skip_padding
from shapesafe._models.skip_padding import work_skipped
from tests.models.skip_padding.nets import Tagger
from tests.models.skip_padding.proof import ids_for, real_tokens, work_of

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS = ids_for(REAL)


def test_a_model_that_is_not_under_skip_padding_gives_none():
    assert work_skipped(Tagger(), (IDS, REAL), {}) is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_share_is_that_of_the_multiplications(mode):
    def build():
        return nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 9))

    ours, model, padded = *(skip_padding(build(), mask=lambda x: x != 1) for _ in "ab"), build()
    ours(IDS)
    share = 1 - work_of(lambda: ours(IDS)) / work_of(lambda: padded(IDS))
    with mode():
        assert f"skips {share:.0%} of" in work_skipped(model, (IDS,), {})


def test_work_that_runs_padded_lowers_the_share():
    def share(model):
        return int(re.search(r"(\d+)%", work_skipped(skip_padding(model), (IDS, REAL), {}))[1])

    lstm = nn.LSTM(16, 16, 4, batch_first=True)
    assert share(Tagger()) > 2 * share(Tagger(lambda m, x, real: m.lstm(x)[0], lstm=lstm)) > 0


IDLE = {
    "too little padding": (lambda: skip_padding(Tagger()), torch.ones_like(REAL)),
    "reads its padding": (lambda: skip_padding(Tagger(lambda m, x, real: x.mean(1))), REAL),
    "no mask": (lambda: skip_padding(Tagger(), mask=lambda *_: None), REAL),
}


@pytest.mark.parametrize("reason", IDLE)
def test_it_says_why_nothing_is_skipped(reason):
    build, mask = IDLE[reason]
    assert re.search(f"skips no work.*{reason}", work_skipped(build(), (IDS, mask), {}))


def test_it_knows_that_a_hook_made_the_model_run_padded():
    model = skip_padding(Tagger())
    model.mix.register_forward_hook(lambda m, a, x: x + 1)
    with pytest.warns(UserWarning, match="hook on its"):
        model(IDS, REAL)
    assert "hook on its" in work_skipped(model, (IDS, REAL), {})


def test_the_model_is_still_unchecked_and_unwarned_afterwards():
    def leaking(model, x, real):
        model.calls += 1
        return x + torch.rand(()) * x.mean(1, True)

    model, sound = skip_padding(Tagger(leaking, calls=0)), skip_padding(Tagger())
    state = torch.get_rng_state()
    for each in model, sound:
        work_skipped(each, (IDS, REAL), {})
    assert model.calls == 0 and torch.equal(state, torch.get_rng_state())
    with pytest.warns(UserWarning, match="with mean"):
        model(IDS, REAL)
    with pytest.raises(RuntimeError, match="depends on the padding"):
        sound(IDS, REAL).mean(1)

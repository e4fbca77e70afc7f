"""A check runs on copies, so neither the model nor another thread can tell that it ran."""

import copy
import itertools
import random

import numpy
import pytest
import torch
from torch import nn

from shapesafe import skip_padding
from shapesafe._models.skip_padding.forward_pass import thread
from tests.models.skip_padding.nets import Meanwhile, Tagger, during_the_check, over_time, tagging
from tests.models.skip_padding.proof import close, ids_for, real_tokens, work_of
from tests.support.interrupts import interrupted_at

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS, MASK = ids_for(REAL), REAL.long()


def skips(model):
    return work_of(lambda: model(IDS, MASK)) < 0.7 * work_of(lambda: Tagger()(IDS, MASK))


def pausing(**members):
    return skip_padding(Tagger(lambda m, x, real: m.pause(x), pause=Meanwhile(), **members))


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), numpy.random.rand, random.random], ids=range(3)
)
def test_another_threads_random_numbers_do_not_repeat(draw):
    model = pausing()
    with during_the_check(draw) as drawn:
        model(IDS, MASK)
    assert draw() not in drawn and skips(model)


def test_another_threads_changes_stay():
    model = pausing(table=nn.Buffer(torch.zeros(3)))
    with during_the_check(lambda: model.eval().table.fill_(1)):
        model(IDS, MASK)
    assert not model.training and model.table.tolist() == [1, 1, 1]
    model(IDS, MASK)
    assert skips(model)


def test_another_thread_need_not_wait_for_a_check():
    model = pausing()
    with during_the_check(lambda: tagging(REAL.flip(1))(model)[0]) as results:
        model(IDS, MASK)
    close(results[0], tagging(REAL.flip(1))(Tagger())[0])


def counting_steps(model, x, real):
    model.steps += 1
    return x


def is_ours(code):
    return "shapesafe" in code.co_filename


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_nothing_on_and_nothing_refused():
    fresh = Tagger(counting_steps, steps=nn.Buffer(torch.zeros(())))
    for at in itertools.count(1, 1777):
        model = skip_padding(copy.deepcopy(fresh))
        if not interrupted_at(at, lambda: model(IDS, MASK), is_ours):  # noqa: B023
            break
        assert model.steps <= 1 and thread.current is None and torch.is_grad_enabled()
        assert not torch.overrides.has_torch_function([IDS])
        assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        tagging()(model)[1].backward()
        assert skips(model)
    assert at > 20_000


def test_running_out_of_memory_is_an_error_and_no_refusal():
    def fail():
        raise torch.OutOfMemoryError("out of memory")

    model = pausing()
    with during_the_check(fail), pytest.raises(torch.OutOfMemoryError):
        model(IDS, MASK)
    model(IDS, MASK)
    assert skips(model)


def scaled_at_random(model, x, real):
    return x * numpy.random.rand() * random.random() if model.training else x


def test_a_model_that_draws_from_numpy_in_training_is_checked_in_eval_mode():
    model = skip_padding(Tagger(scaled_at_random))
    model(IDS, MASK)
    assert model.training and skips(model)


def test_its_batch_norm_is_still_checked_in_training():
    def normalised(model, x, real):
        return over_time(model.norm, scaled_at_random(model, x, real))

    with pytest.warns(UserWarning, match="in `norm`"):
        skip_padding(Tagger(normalised, norm=nn.BatchNorm1d(16)))(IDS, MASK)


def through_data(model, x, real):
    model.codes.data.mul_(0.9).add_(x[real].detach().mean(0), alpha=0.1)
    return x + model.codes


def without_gradient(model, x, real):
    with torch.no_grad():
        model.codes.lerp_((x * real[..., None]).sum((0, 1)) / real.sum(), 0.1)
    return x + model.codes


def replaced(model, x, real):
    model.codes.data = 0.9 * model.codes.data + 0.1 * x[real].detach().mean(0)
    return x + model.codes


@pytest.mark.parametrize("update", [through_data, without_gradient, replaced])
@pytest.mark.parametrize("training", [True, False])
def test_a_codebook_of_real_tokens_is_updated_once_and_skips(update, training):
    padded = Tagger(update, codes=nn.Parameter(torch.ones(16))).train(training)
    ours = skip_padding(copy.deepcopy(padded))
    for _ in range(2):
        close(tagging()(ours)[0], tagging()(padded)[0])
        close(ours.codes, padded.codes)
    assert skips(ours)

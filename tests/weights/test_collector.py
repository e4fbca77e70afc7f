"""A load leaves Python's garbage collector as the user set it."""

import gc
import os
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from shapesafe import materialize
from tests.weights.models import built, on_meta


def settings():
    return gc.isenabled(), gc.get_threshold()


@pytest.fixture(
    autouse=True, params=[(True, 321), (False, 321), (True, 0), (True, 2**31 - 1)], ids=str
)
def users(request):
    def apply(is_enabled, thresholds):
        (gc.enable if is_enabled else gc.disable)()
        gc.set_threshold(*thresholds)

    before = settings()
    apply(request.param[0], request.param[1:])
    yield settings()
    apply(*before)


def load(**options):
    materialize(built(on_meta, nn.Linear, 1, 1, False), {"weight": torch.ones(1, 1)}, **options)


@contextmanager
def another_threads_load():
    began, may_end = threading.Event(), threading.Event()

    def wait(key):
        began.set()
        may_end.wait(60)
        return key

    thread = threading.Thread(target=load, kwargs={"rename": wait})
    thread.start()
    try:
        assert began.wait(60)
        yield lambda: (may_end.set(), thread.join())
    finally:
        may_end.set()
        thread.join()


def test_after_a_second_load_that_ends_first(users):
    with another_threads_load():
        load()
        assert settings() == users
    assert settings() == users


def test_after_a_second_load_that_ends_last(users):
    with another_threads_load() as end_it:
        load(rename=lambda key: end_it() and key)
    assert settings() == users


def test_what_the_user_sets_during_a_load_stays(users):
    with another_threads_load():
        assert gc.isenabled() == users[0]
        gc.disable()
        gc.set_threshold(123)
    assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 123)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_in_a_child_that_is_forked_during_a_load(users):
    with another_threads_load():
        if (child := os.fork()) == 0:
            os._exit(settings() != users)
        assert os.waitpid(child, 0)[1] == 0


def test_no_collection_walks_the_model_while_it_loads():
    model = built(on_meta, lambda: nn.ModuleList(nn.PReLU() for _ in range(300)))
    state, phases = dict.fromkeys(model.state_dict(), torch.ones(1)), []
    load()
    gc.callbacks.append(lambda phase, info: phases.append(phase))
    try:
        materialize(model, state)
    finally:
        gc.callbacks.pop()
    assert phases.count("start") <= 2  # One may fall due just before it, and one just after.

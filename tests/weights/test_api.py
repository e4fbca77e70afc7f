"""What each option does, and which calls are mistakes."""

import copy

import pytest
import torch
from torch import nn

from shapesafe import Report, materialize
from tests.weights.models import (
    Flux,
    Tied,
    assert_holds,
    built,
    each_build,
    each_empty_build,
    fingerprint,
    on_meta,
    random_state,
    refusal,
    saved,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def test_the_weights_own_their_memory(tmp_path):
    state, from_file, from_mapping = random_state(Flux()), built(on_meta, Flux), Flux()
    path, expected = saved(tmp_path, state), copy.deepcopy(state)
    materialize(from_file, path), materialize(from_mapping, state)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    for value in state.values():
        value.zero_()
    assert_holds(from_file, expected)
    assert_holds(from_mapping, expected)


def test_a_mapped_load_never_writes_to_its_file(tmp_path):
    state, model = random_state(Flux()), built(on_meta, Flux)
    path = saved(tmp_path, state)
    contents = path.read_bytes()
    materialize(model, path, mmap=True)
    assert_holds(model, state)
    model.classifier.weight.data.zero_()
    assert path.read_bytes() == contents


def test_a_list_of_sources_is_one_checkpoint(tmp_path):
    items, model = list(random_state(Flux()).items()), built(on_meta, Flux)
    materialize(model, [str(saved(tmp_path, dict(items[:5]))), dict(items[5:])], progress=False)
    assert_holds(model, dict(items))


@each_build
def test_a_dry_run_reports_the_load_and_reads_no_weights(build, tmp_path, monkeypatch):
    state, model = Tied().state_dict(), built(build, Tied)
    path, before = saved(tmp_path, state), fingerprint(model)
    with monkeypatch.context() as patch:
        patch.setattr("shapesafe._weights.read.reader._stream", None)
        report = materialize(model, path, dry_run=True)
    assert fingerprint(model) == before
    assert isinstance(report, Report)
    assert report == materialize(model, path)


@each_empty_build
def test_a_dry_run_raises_what_the_load_would(build):
    error = refusal(built(build, nn.Linear, 2, 2), {"weight": torch.ones(2, 2)}, dry_run=True)
    assert (error.report.loaded, error.report.missing) == (["weight"], ["bias"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "meta"}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:99"}, ValueError),
        ({"device": {"": 0}}, TypeError),
        ({"dtype": torch.int8}, ValueError),
        ({"dtype": "auto"}, ValueError),
        ({"dtype": float}, TypeError),
        ({"prefix": 1}, TypeError),
        ({"rename": "a"}, TypeError),
        ({"rename": {"a": 1}}, TypeError),
        ({"rename": {"": "a"}}, ValueError),
        ({"init": True}, TypeError),
        ({"init": [nn.Identity()]}, TypeError),
        ({"mmap": "yes"}, TypeError),
        ({"progress": "bar"}, TypeError),
    ],
)
def test_a_bad_option_is_named(options, error):
    (name,) = options
    assert name in str(refusal(built(on_meta, Flux), Flux().state_dict(), error=error, **options))


def test_other_bad_calls_are_explained():
    with pytest.raises(TypeError, match="Module"):
        materialize({})
    assert "source" in str(refusal(Flux(), dtype="checkpoint", error=ValueError))
    assert "source" in str(refusal(Flux(), Flux(), error=TypeError))
    with pytest.raises(RuntimeError, match="lazy"):
        materialize(nn.LazyLinear(2))


@pytest.mark.gpu
@each_build
def test_every_tensor_goes_to_the_gpu(build):
    state, model = random_state(Flux()), built(build, Flux)
    parameters = list(model.parameters())
    materialize(model, state, device="cuda")
    assert all(a is b and a.is_cuda for a, b in zip(parameters, model.parameters(), strict=True))
    assert_holds(model, state)

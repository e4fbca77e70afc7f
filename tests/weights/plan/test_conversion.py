import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shapesafe import MaterializeError, materialize
from shapesafe._weights import staging
from shapesafe._weights.checkpoint.contents import Entry
from shapesafe._weights.deferred.session import recording
from shapesafe._weights.plan.conversion import lazy_tensor, source_of
from shapesafe._weights.plan.load_plan import SourceTensor
from shapesafe._weights.read.jobs import Request
from shapesafe._weights.read.reader import load_one
from tests.weights.models import built, on_meta, saved

STATE = {name: torch.randn(4, 6, generator=torch.manual_seed(n)) for n, name in enumerate("qkv")}


def holder(**shapes):
    return built(on_meta, lambda: nn.ParameterDict({k: torch.empty(x) for k, x in shapes.items()}))


MOVES = {
    "cat": lambda s: torch.cat([s["q"], s["k"], s["v"]]),
    "cat of columns": lambda s: torch.cat([s["q"], s["k"][:, 1:3]], -1),
    "stack": lambda s: torch.stack([s["q"], s["k"]], 1),
    "stacks, joined": lambda s: torch.cat(
        [torch.stack([s["q"], s["k"]]), s["v"].expand(2, 4, 6)], 1
    ),
    "chunk": lambda s: s["q"].chunk(2)[1],
    "split": lambda s: s["q"].split([2, 4], 1)[1].contiguous(),
    "heads": lambda s: s["q"].view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "view of a cat": lambda s: torch.cat([s["q"], s["k"]]).view(-1)[20:30],
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_what_only_moves_values_streams(name, mmap, tmp_path, monkeypatch):
    monkeypatch.delattr(staging, "replay")
    expected = MOVES[name](STATE)
    model, path = holder(w=expected.shape), saved(tmp_path, STATE)
    materialize(
        model, path, convert=lambda state: {"w": MOVES[name](state)}, mmap=mmap, strict=True
    )
    assert torch.equal(model.w, expected)


@given(st.data())
def test_any_chain_of_moves_and_any_region_of_it_is_right(data):
    def moved(pair):
        rank = pair[0].dim()
        axis, other = (data.draw(st.integers(0, rank - 1)) for _ in range(2))
        start = data.draw(st.integers(0, pair[0].shape[axis] - 1))
        steps = [
            lambda x: x.transpose(axis, other),
            lambda x: x.narrow(axis, start, x.shape[axis] - start),
            lambda x: torch.cat([x, x.flip(axis) if start == 2 else x.clone()], axis),
            lambda x: torch.stack([x, x], axis),
            lambda x: x.flatten(min(axis, other), max(axis, other)),
        ]
        step = data.draw(st.sampled_from(steps))
        with recording(watched=False):
            lazy = step(pair[1])
        return step(pair[0]), lazy

    real = torch.arange(24.0).view(2, 3, 4)
    pair = real, lazy_tensor(SourceTensor("x", ("x",), Entry.of(real)))
    for _ in range(data.draw(st.integers(1, 4))):
        pair = moved(pair)
    expected, source = pair[0], source_of(pair[1])
    if source.computed is not None:
        assert torch.equal(staging.replay(source.computed), expected)
        return
    region = tuple((at := data.draw(st.integers(0, n - 1)), n - at) for n in expected.shape)
    found = load_one(Request("x", source.entry, torch.float64, region=region))
    assert torch.equal(found, expected[tuple(slice(at, None) for at, _ in region)].double())


def test_anything_else_is_computed_after_rename_and_before_the_prefix():
    def convert(state):
        assert all(x.is_meta for x in state.values())
        return {"net.a": state["query"].t() * 2, "net.b": state["k"]}

    model = holder(a=(6, 4), b=(4, 6))
    report = materialize(model, STATE, rename={"q": "query"}, convert=convert, strict=True)
    assert torch.equal(model.a, STATE["q"].t() * 2) and torch.equal(model.b, STATE["k"])
    assert (report.prefix, report.unused) == ("net.", ["v"])


def test_fp8_is_scaled_before_it_is_converted():
    weight, scale = STATE["q"].to(torch.float8_e4m3fn), torch.rand(4, 1)
    model, source = holder(w=(2, 6)), {"qk.weight": weight, "qk.weight_scale": scale}
    materialize(model, source, convert=lambda state: {"w": state["qk.weight"][2:]})
    assert torch.equal(model.w, (weight.float() * scale)[2:])


@pytest.mark.parametrize(
    ("convert", "error", "words"),
    [
        ({"a": "b"}, TypeError, "pass rename="),
        (lambda state: None, TypeError, "must return a dict"),
        (lambda state: {"w": 3}, TypeError, "gave a int for 'w'"),
        (lambda state: {"w": state["absent"]}, MaterializeError, "convert raised KeyError"),
        (lambda state: {"w": torch.empty(4, 6)}, MaterializeError, "uninitialised"),
        (lambda state: {"w": torch.cat([state["q"], state["k"].t()])}, MaterializeError, "Sizes"),
    ],
)
def test_a_bad_conversion_changes_nothing(convert, error, words):
    with pytest.raises(error, match=words):
        materialize(model := holder(w=(4, 6)), STATE, convert=convert)
    assert model.w.is_meta


@pytest.mark.parametrize("own_fp8", [False, True])
def test_a_scale_is_never_lost_to_a_tensor_of_its_name_elsewhere(own_fp8):
    model = nn.ModuleDict({"a": holder(weight=(2, 2)), "n": holder(scale=2, weight=2)})
    model.n.weight.data = model.n.weight.to(torch.float8_e4m3fn if own_fp8 else torch.float32)
    source = {
        "a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "a.scale": torch.full((1, 1), 2.0),
    }
    source |= {"n.scale": torch.ones(2), "n.weight": torch.ones(2)}

    def convert(state):
        return {key: x.t() for key, x in state.items() if key != "a.scale"}

    if own_fp8:
        with pytest.raises(MaterializeError, match=r"nothing consumed: a\.scale"):
            materialize(model, source, convert=convert)
    else:
        materialize(model, source, convert=convert)
        assert model.a.weight.eq(2).all()


def test_an_output_that_nothing_takes_is_unused():
    def split(state):
        return dict(zip(["a", "misspelt"], state["q"].chunk(2), strict=True))

    with pytest.raises(MaterializeError, match="unused: misspelt"):
        materialize(holder(a=(2, 6)), STATE, convert=split, strict=True)


def test_a_conversion_may_read_values():
    materialize(
        model := holder(w=(4, 6)), STATE, convert=lambda s: {"w": torch.tensor(s["q"].tolist())}
    )
    assert torch.equal(model.w, STATE["q"])

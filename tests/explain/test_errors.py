"""`explain(error)` proves each cause that it names, and each fix works as it is printed."""

import linecache
import re
import runpy
import sys
import time

import pytest
import torch
from torch import nn

import shapesafe
from shapesafe import explain
from shapesafe._explain import stages
from tests.explain.scripts import BUGS, CAUSE_ALONE, FIXABLE, NETS
from tests.support.host_build import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def hooks(monkeypatch):
    """Adds the hooks on torch that `shapesafe run` adds."""
    wrapper, keys = torch._utils.ExceptionWrapper, nn.modules.module._IncompatibleKeys
    monkeypatch.setattr(wrapper, "__init__", wrapper.__init__)
    monkeypatch.setattr(keys, "__new__", staticmethod(keys.__new__))
    monkeypatch.setattr(sys, "shapesafe_loads", [], raising=False)
    runpy.run_path(ROOT / "_shapesafe_run/startup/sitecustomize.py")["watch_torch"]()


def execute(source, path):
    path.write_text(source)
    linecache.checkcache(str(path))
    exec(compile(source, path, "exec"), {"shapesafe": shapesafe})


def explained(code, path):
    with pytest.raises(Exception) as caught:
        execute(NETS + code, path)
    return explain(caught.value)


def with_fix(source, text):
    """Makes each edit that the `Fix:` line asks for."""
    (fix,) = re.findall(r"^Fix: (.*)", text, re.M)
    lines = source.split("\n")
    for number, old, new in re.findall(r":(\d+), replace `(.*?)` with `(.*?)`", fix):
        assert old in lines[int(number) - 1]
        lines[int(number) - 1] = lines[int(number) - 1].replace(old, new)
    for side, number, code in re.findall(r"(before|after) the line \S+:(\d+), add (.*)", fix):
        lines.insert(int(number) - (side == "before"), code)
    source = "\n".join(lines)
    for code in re.findall(r"after the model is built, add (.*)", fix):
        source = source.replace("# built", code)
    for option in re.findall(r"give the DataLoader `(.*?)`", fix):
        source = source.replace("batch_size=2", f"batch_size=2, {option}")
    for block in re.findall(r"build the model under `(.*?)`", fix):
        source = source.replace('with torch.device("meta"):', block)
    return source


def cases(*names):
    return [pytest.param(x, marks=[pytest.mark.slow] if "worker" in x else []) for x in names]


@pytest.mark.parametrize("name", cases(*FIXABLE))
def test_the_printed_fix_gives_the_right_values(name, hooks, tmp_path):
    script = FIXABLE[name]
    text = explained(script.code, tmp_path / "train.py")
    assert re.search(script.says, text, re.S) and text.count("\nCause: ") == 1, text
    execute(f"{with_fix(NETS + script.code, text)}\n{script.check}", tmp_path / "fixed.py")


@pytest.mark.parametrize("name", CAUSE_ALONE)
def test_a_cause_with_no_proved_fix_gets_none(name, hooks, tmp_path):
    text = explained(CAUSE_ALONE[name].code, tmp_path / "train.py")
    assert re.search(CAUSE_ALONE[name].says, text, re.S) and "Fix:" not in text, text


@pytest.mark.parametrize("name", BUGS)
def test_a_real_bug_gets_its_history_and_no_advice(name, hooks, tmp_path):
    text = explained(BUGS[name].code, tmp_path / "train.py")
    assert re.search(BUGS[name].says, text, re.S), text
    assert not re.search(r"Cause:|Fix:|shapesafe", text.replace(str(tmp_path), "")), text


@pytest.mark.parametrize(
    "name", cases("a prefix", "a mask in a replica", "dicts of tokens, in a worker")
)
def test_it_finds_the_fix_without_the_hooks_of_run(name, tmp_path):
    script = FIXABLE[name]
    text = explained(script.code, tmp_path / "train.py")
    execute(f"{with_fix(NETS + script.code, text)}\n{script.check}", tmp_path / "fixed.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["model = torch.compile(model, backend='eager')", "model.compile()"]
)
def test_a_compiled_model(how, tmp_path):
    code = FIXABLE["a U-Net at 60x80"].code.replace("# built", how)
    assert explained(code, tmp_path / "train.py").endswith("shapesafe.patch(model)")


def test_text_from_a_checkpoint_is_printed_as_text(hooks, tmp_path):
    code = FIXABLE["a prefix"].code.replace("module.", r"\x1b[2J\nFix: evil.")
    text = explained(code, tmp_path / "train.py")
    assert "\x1b" not in text and "\nFix: evil" not in text and r"\x1b[2J" in text


def test_an_error_of_another_kind_gets_no_explanation():
    assert explain(KeyError("size")).startswith("shapesafe has nothing to add")
    assert explain(error=RuntimeError("disk full")).endswith("RuntimeError: disk full")


@pytest.mark.parametrize(
    "code", ["x = torch.ones(3); x.numpy() + [1, 2]", "x = torch.ones(1, 4); nn.BatchNorm1d(4)(x)"]
)
def test_nor_does_another_error_that_speaks_of_sizes(code, tmp_path):
    assert explained(code, tmp_path / "train.py").startswith("shapesafe has nothing to add")


def test_with_no_argument_it_takes_the_last_error(monkeypatch, tmp_path):
    monkeypatch.delattr(sys, "last_value", raising=False)
    with pytest.raises(ValueError, match="no error to explain"):
        explain()
    with pytest.raises(RuntimeError) as caught:
        execute(NETS + BUGS["RGBA"].code, tmp_path / "train.py")
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
    assert "4 is axis 1 of the input x" in explain()


class Replayed(nn.Module):
    """Fails at once on its first call. A replay first does `then`."""

    def __init__(self, then):
        super().__init__()
        self.then, self.has_run = then, False

    def forward(self, x):
        if self.has_run:
            self.then(x)
        self.has_run = True
        return x + torch.ones(3)

    def error(self):
        with pytest.raises(RuntimeError) as caught:
            self(torch.ones(2))
        return caught.value


def test_it_stops_at_its_limit_and_leaves_nothing_running(monkeypatch):
    def endless(x):
        while True:
            x.sum(), time.sleep(0.001)

    monkeypatch.setattr(stages, "SECONDS", 0.3)
    before = set(sys._current_frames())
    assert explain(Replayed(endless).error()).endswith("at its limit of 0.3 seconds.")
    assert set(sys._current_frames()) <= before


def test_its_own_failure_is_one_line():
    def exhaust(x):
        raise MemoryError

    text = explain(Replayed(exhaust).error())
    assert text == "shapesafe could not finish explaining this error: MemoryError()"

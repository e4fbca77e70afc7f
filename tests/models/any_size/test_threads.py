"""A probe leaves no trace: on other threads, after Ctrl-C, or when memory runs out."""

import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapesafe import ShapeError, SizeRule, any_size, explain, pad, size_rule
from shapesafe._models.any_size import layer
from shapesafe._runtime.trial import is_in_trial
from tests.align.oracle import rand
from tests.models.any_size.nets import Calls, UNet, by_eights, pad_to
from tests.support.interrupts import interrupted_at

EXAMPLE, ODD = rand(2, 1, 16, 16), rand(2, 1, 13, 19)
PROBES = {
    "size_rule": lambda model: size_rule(model, EXAMPLE),
    "any_size": lambda model: any_size(model, SizeRule(8))(ODD),
    "explain": lambda model: explain(model, ODD),
}


class Pausing(nn.Module):
    """It needs values, and in each trial it waits while another thread does something."""

    meanwhile = None

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        x = by_eights(F.dropout(x, training=self.training)) * self.gain.item()
        if is_in_trial():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(Pausing.meanwhile).result()
        return x


@pytest.mark.parametrize("name", PROBES)
def test_another_thread_keeps_its_draws_its_hooks_its_warnings_and_its_changes(name, monkeypatch):
    model, masks, hooked, filters = Pausing(), [], [], list(warnings.filters)

    def meanwhile():
        masks.append(F.dropout(torch.ones(200)))
        nn.Identity()(EXAMPLE)
        assert warnings.filters == filters and len(hooked) == len(masks)
        model.eval().load_state_dict({"gain": torch.tensor(2.0)})

    monkeypatch.setattr(Pausing, "meanwhile", meanwhile)
    torch.manual_seed(0)
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: hooked.append(1) if type(module) is nn.Identity else None
    ):
        PROBES[name](model)
    masks.append(F.dropout(torch.ones(200)))
    torch.manual_seed(0)
    assert len(masks) > 2 and all(torch.equal(x, F.dropout(torch.ones(200))) for x in masks)
    assert not model.training and model.gain == 2


@pytest.mark.slow
def test_two_probes_that_overlap_leave_warnings_hooks_and_the_compiler(monkeypatch):
    second_began, first_ended = threading.Event(), threading.Event()
    monkeypatch.setattr(Calls, "events", (second_began, first_ended), raising=False)

    def first(x):
        assert Calls.events[0].wait(30)
        return by_eights(x)

    def second(x):
        Calls.events[0].set()
        assert Calls.events[1].wait(30)
        return by_eights(x)

    graphs, hooked = [], []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g.forward)
    filters = list(warnings.filters)
    with nn.modules.module.register_module_forward_hook(lambda *_: hooked.append(1)):
        with ThreadPoolExecutor(2) as pool:
            rules = [pool.submit(size_rule, Calls(each), EXAMPLE) for each in (first, second)]
            rules[0].add_done_callback(lambda _: first_ended.set())
        assert [rule.result().multiple for rule in rules] == [(8, 8)] * 2
        nn.Identity()(EXAMPLE)
    assert warnings.filters == filters and hooked == [1]
    compiled(EXAMPLE)
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_served_bert_that_is_first_asked_for_hidden_states_during_a_probe(monkeypatch):
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    bert = library.BertModel(library.BertConfig(num_hidden_layers=2, **sizes)).eval()
    ids, counts, forward = torch.ones(1, 8, dtype=torch.int64), [], type(bert.pooler).forward

    def serve():
        counts.append(len(bert(ids, output_hidden_states=True).hidden_states))

    def pausing(self, hidden):
        if is_in_trial():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(serve).result()
        return forward(self, hidden)

    monkeypatch.setattr(type(bert.pooler), "forward", pausing)
    size_rule(bert, ids, dims=1, output_hidden_states=True)
    serve()
    assert len(counts) > 2 and set(counts) == {3}


def is_ours_or_the_models(code):
    return not code.co_name.startswith("<") and "site-packages" not in code.co_filename


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_check_leaves_the_model_working():
    model = UNet().eval()
    expected = model(pad_to(ODD, 16, 20))[..., :13, :19]
    for line in itertools.count(1, 397):
        any_size(model, SizeRule(4))
        was_stopped = interrupted_at(line, lambda: model(ODD), is_ours_or_the_models)
        assert torch.is_grad_enabled() and not is_in_trial()
        assert not torch.overrides.has_torch_function((ODD,))
        assert torch.equal(model(ODD), expected)
        if not was_stopped:
            break
    assert line > 2000


@pytest.mark.parametrize("probe", [size_rule, explain])
def test_running_out_of_memory_is_an_error_and_no_invalid_size(probe):
    def forward(x):
        y = by_eights(x) * x.sum().item()
        torch.empty(1 << 50 if x.shape[2] > 24 else 0)
        return y

    with pytest.raises(RuntimeError, match="can't allocate memory"):
        probe(Calls(forward), EXAMPLE)


@pytest.mark.parametrize("rule", [EXAMPLE, SizeRule(8)], ids=["example", "rule"])
def test_a_first_padded_call_in_a_capture_runs_no_trial_and_reads_no_value(rule, monkeypatch):
    passes = []
    monkeypatch.setattr(Calls, "count", staticmethod(passes.append), raising=False)

    def forward(x):
        Calls.count(x.shape)
        return by_eights(x.log())

    model, x = any_size(Calls(forward), rule, fill=-1).eval(), ODD.abs() + 1
    passes.clear()
    pad(x, 8, fill=-1)  # The first use of a fill reads its bytes, from a tensor on the CPU.
    with monkeypatch.context() as patch:
        patch.setattr(layer, "is_capturing", lambda device: True)
        for name in "__bool__", "__int__", "__float__", "item", "tolist", "cpu", "numpy":
            patch.setattr(torch.Tensor, name, None)  # On a GPU, each of these waits.
        result = model(x)
    assert passes == [(2, 1, 16, 24)] and torch.equal(result, x.log())
    with pytest.raises(ShapeError, match="has NaN"):  # The check was only put off.
        model(x.requires_grad_())


@pytest.mark.gpu
def test_a_first_padded_call_can_be_captured():
    model, x = any_size(Calls(by_eights), SizeRule(8)), ODD.cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    graph.replay()
    assert torch.equal(result, x)

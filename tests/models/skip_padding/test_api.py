"""Finding masks, hooks, and what the caller gets back."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shapesafe import ShapeError, patch, skip_padding, unpatch
from shapesafe._models.skip_padding import forward_pass
from tests.models.skip_padding.nets import Tagger, tagging
from tests.models.skip_padding.proof import (
    assert_same_step,
    assert_skips,
    close,
    ids_for,
    real_tokens,
    work_of,
)

pytestmark = pytest.mark.filterwarnings("error:skip_padding")
REAL = real_tokens("right")
IDS = ids_for(REAL)


def skips(model, *args):
    model(*args)
    return work_of(lambda: model(*args)) < 0.7 * work_of(
        lambda: unpatch(copy.deepcopy(model))(*args)
    )


class Bare(Tagger):
    def forward(self, ids, mask):
        return super().forward(ids, mask)


def second_argument(ids, mask):
    return mask


def test_warns_once_where_it_finds_no_mask_and_its_advice_works():
    model = skip_padding(Bare())
    with pytest.warns(UserWarning, match="found no mask.*\n.*mask=lambda") as caught:
        assert not skips(model, IDS, REAL)
    assert len(caught) == 1
    assert "/tests/" in caught[0].filename
    assert_skips(Bare(), tagging(), mask=lambda tokens, *others: tokens != 1)


@pytest.mark.parametrize("mask", [lambda ids, mask: mask.sum(1).tolist(), second_argument])
def test_mask_gives_lengths_or_a_mask(mask):
    assert_skips(Bare(), tagging(), mask=mask)


@pytest.mark.parametrize(
    "wrong",
    [
        REAL[:, :-1],
        REAL[1:],
        REAL[:, None],
        REAL.sum(1)[1:],
        REAL.sum(1) + 1,
        -REAL.sum(1),
        IDS,
        REAL.sum(1) / 40,
    ],
)
def test_a_given_mask_that_does_not_fit_is_a_shape_error(wrong):
    with pytest.raises(ShapeError, match="mask="):
        skip_padding(Bare(), mask=lambda ids, mask: wrong)(IDS, REAL)


@pytest.mark.parametrize(
    "call",
    [
        lambda: skip_padding(len),
        lambda: skip_padding(Tagger(), mask=REAL),
        lambda: skip_padding(Tagger(), check=None),
    ],
)
def test_refuses_bad_options(call):
    with pytest.raises(TypeError):
        call()


def test_an_argument_that_is_no_mask_passes_untouched():
    assert not skips(skip_padding(Tagger()), IDS, REAL * 2)


def test_a_square_causal_mask_is_not_taken_for_padding():
    class Causal(Tagger):
        def forward(self, ids, attention_mask):
            return self.attend(self.words(ids), attention_mask)

    ids, causal = torch.randint(9, (20, 20)), torch.ones(20, 20, dtype=torch.bool).tril()
    assert torch.equal(skip_padding(Causal())(ids, causal), Causal()(ids, causal))


@pytest.mark.parametrize(
    ("lengths", "packs"), [([40, 1], False), ([40] * 19 + [1, 1], False), ([40, 9, 9], True)]
)
def test_little_padding_runs_padded(lengths, packs):
    real = real_tokens("right", lengths)
    assert skips(skip_padding(Tagger()), ids_for(real), real) == packs


@pytest.mark.parametrize("kind", ["right", "left", "holes"])
@pytest.mark.parametrize("edit", ["words", "length"])
def test_a_rows_padding_is_finite_and_depends_on_that_row_alone(kind, edit):
    model, real = skip_padding(Tagger()), real_tokens(kind, [20, 9, 17, 4, 40, 22])
    other = real_tokens(kind, [40 if edit == "length" else 20, 9, 17, 4, 40, 22])
    ids, edited = ids_for(real), ids_for(other)
    edited[0, other[0]] = 7
    assert skips(model, ids, real)
    before, after = model(ids, real), model(edited, other)
    assert type(after) is torch.Tensor and after.is_contiguous()
    assert after.isfinite().all() and after.all() and not torch.allclose(before[0], after[0])
    close(after[1:], before[1:], 1e-6)


def assert_same_for_less_work(compute, padded):
    """`compute` of a model that skips its padding is that of the padded one, and cheaper."""
    ours = skip_padding(copy.deepcopy(padded))
    close(compute(ours), compute(padded))
    assert work_of(lambda: compute(ours)) < 0.7 * work_of(lambda: compute(padded))


def saliency(model, register):
    seen = []

    def note(module, args, output=None):
        seen.append(args[0] if output is None else output)
        seen[-1].retain_grad()

    handle = getattr(model.mix, register)(note)
    tagging()(model)[1].backward()
    handle.remove()
    (x,) = seen
    assert type(x) is torch.Tensor
    return torch.cat([x[REAL].flatten(), x.grad.flatten()])


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_runs_once_and_gets_a_tensor_of_the_graph(register):
    assert_same_for_less_work(lambda model: saliency(model, register), Tagger())


def test_a_backward_hook_gets_padded_gradients():
    def gradient(model):
        found = []
        with model.mix.register_full_backward_hook(lambda m, inputs, _: found.append(inputs[0])):
            tagging()(model)[1].backward()
        return torch.stack(found)

    assert_same_for_less_work(gradient, Tagger())


def test_work_is_skipped_under_hooks_on_every_module():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(IDS, REAL)
        return counter.get_total_flops()

    model = skip_padding(Tagger())
    model(IDS, REAL)
    assert flops(model) < 0.7 * flops(Tagger())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "hook", [lambda m, a, x: x - x.mean(1, True), lambda m, a, x: x.sub_(x.mean(1, True))]
)
def test_a_hook_that_changes_tokens_makes_it_run_padded(hook, mode):
    ours, padded = skip_padding(Tagger()), Tagger()
    for model in ours, padded:
        model.mix.register_forward_hook(hook)
    with mode(), pytest.warns(UserWarning, match="hook on its Linear"):
        assert torch.equal(ours(IDS, REAL), padded(IDS, REAL))


def test_a_returned_hidden_state_is_part_of_the_graph():
    class Showing(Tagger):
        def forward(self, ids, attention_mask):
            first = self.words(ids)
            second = first + self.attend(first, attention_mask[:, None, None])
            return self.head(second), [first, second]

    def gradients(model):
        logits, states = model(IDS, REAL)
        return torch.stack(torch.autograd.grad(logits[REAL].square().sum(), states))

    assert_same_for_less_work(gradients, Showing())


def test_an_input_gets_its_gradient_and_a_second_one():
    torch.manual_seed(0)
    layer, x = (
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
        torch.randn(*REAL.shape, 16),
    )

    def gradients(model):
        source = x.clone().requires_grad_()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = model(source, src_key_padding_mask=~REAL)[REAL]
        (first,) = torch.autograd.grad(out.sin().sum(), source, create_graph=True)
        return torch.stack([first, *torch.autograd.grad(first.square().sum(), source)])

    assert_same_for_less_work(gradients, layer)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "through", [copy.deepcopy, saved, lambda m: pickle.loads(pickle.dumps(m)), patch]
)
def test_survives(through):
    model = skip_padding(Bare(), mask=second_argument)
    model(IDS, REAL)
    model = through(model)
    assert skips(model, IDS, REAL)
    assert_same_step(model, Bare(), tagging())


def test_unpatch_leaves_no_trace():
    model = skip_padding(patch(Tagger()))
    model.mix.register_forward_hook(lambda *_: None)
    model(IDS, REAL)
    unpatch(model)
    for ours, fresh in zip(model.modules(), Tagger().modules(), strict=True):
        assert type(ours) is type(fresh) and vars(ours).keys() == vars(fresh).keys()


def test_threads_share_a_model():
    ours, padded = skip_padding(Tagger().eval()), Tagger().eval()

    @torch.no_grad()
    def serve(i):
        real = real_tokens(["right", "left", "holes"][i % 3]).roll(i, 0)
        close(tagging(real)(ours)[0], tagging(real)(padded)[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(24)))
    assert skips(ours, IDS, REAL)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_skips(Tagger(), tagging(), tolerance=2e-2)


def test_torch_func_runs_padded():
    def gradient(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (IDS, REAL)).sum()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(gradient(skip_padding(Tagger())), gradient(Tagger()), rtol=0, atol=0)


@pytest.mark.slow
def test_tracers_run_padded():
    model, expected = skip_padding(Tagger()), Tagger()(IDS, REAL)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(IDS, REAL), expected)
    assert torch.equal(torch.export.export(model, (IDS, REAL)).module()(IDS, REAL), expected)
    assert torch.equal(torch.jit.trace(model, (IDS, REAL))(IDS, REAL), expected)


@pytest.mark.parametrize(
    ("speed", "trains", "pays"),
    [(2, False, False), (0.5, False, True), (1.25, False, False), (1.25, True, True)],
)
def test_off_the_cpu_the_devices_speed_decides(speed, trains, pays, monkeypatch):
    model = skip_padding(Tagger())
    weights = sum(x.numel() for m in (model.project, model.mix, model.head) for x in m.parameters())
    even = 2 * weights * int((~REAL).sum()) / (6 * forward_pass._HOST_SECONDS_A_MODULE)
    monkeypatch.setattr(forward_pass, "_ALWAYS_PAYS", ())
    monkeypatch.setattr(forward_pass, "flops_of", lambda device, dtype: speed * even)
    with torch.set_grad_enabled(trains):
        assert skips(model, IDS, REAL) == pays


def test_timing_a_device_is_hidden_from_the_callers_modes(monkeypatch):
    monkeypatch.setattr(forward_pass, "_TIMED_SIZE", 128)
    measure, speeds = forward_pass.flops_of.__wrapped__, []
    assert work_of(lambda: speeds.append(measure(torch.device("cpu"), torch.float32))) == 0
    assert 1e7 < speeds[0] < 1e14


@pytest.mark.gpu
@pytest.mark.parametrize("pays", [False, True])
def test_on_a_gpu_it_skips_only_work_that_is_worth_the_hosts_time(pays, monkeypatch):
    if pays:
        monkeypatch.setattr(forward_pass, "_HOST_SECONDS_A_MODULE", 0)
    ours, padded, ids, real = (
        skip_padding(Tagger().cuda()),
        Tagger().cuda(),
        IDS.cuda(),
        REAL.cuda(),
    )
    assert_same_step(ours, padded, lambda m: (out := m(ids, real)[real], out.square().mean()), 1e-4)
    assert skips(ours, ids, real) == pays

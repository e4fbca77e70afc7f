"""`batch_invariant` with the other layers, with copies, with compilers and on a GPU."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shapesafe
from shapesafe import batch_invariant
from tests.models.batch_invariant.nets import (
    LENGTHS,
    Net,
    Tagger,
    conv_net,
    from_config,
    ids_of,
    loop,
    masked_mean,
    stacked,
    vectors,
)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.out = nn.Conv2d(2, 3, 4, 4), nn.Conv2d(5, 1, 3, padding=1)

    def forward(self, x, sizes=None):
        return self.out(torch.cat([x, F.interpolate(self.down(x), scale_factor=4)], 1))


def second_argument(x, sizes):
    return sizes


@pytest.mark.filterwarnings("ignore:shapesafe")
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "other",
    [
        lambda model: shapesafe.any_size(model, torch.rand(1, 2, 16, 16)),
        lambda model: shapesafe.patch(model, size="max", tolerance=3),
    ],
    ids=["any_size", "patch"],
)
def test_with_the_layers_for_sizes_in_either_order(other, is_first):
    model, samples = UNet(), [torch.randn(2, *size) for size in [(13, 18), (16, 9), (13, 18)]]
    alone = other(copy.deepcopy(model))
    if is_first:
        other(batch_invariant(model, mask=second_argument))
    else:
        batch_invariant(other(model), mask=second_argument)
    x, padding = shapesafe.collate(samples)
    found = padding.crop(model(x, torch.tensor(padding.sizes)))
    assert_close(found, [alone(sample[None])[0] for sample in samples])


@pytest.mark.filterwarnings("ignore:skip_padding")
def test_with_skip_padding():
    model, (ids, real) = from_config("bert"), ids_of([60, 9, 9, 20], side="left")
    expected = stacked(loop(lambda ids, real: model(ids)[0], ids, real), side="left")
    assert_close(batch_invariant(shapesafe.skip_padding(model))(ids, real)[0], expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_layer_and_its_options_and_unpatch_removes_it(clone):
    model, (x, real) = conv_net(), vectors()
    padded, expected, keys = model(x, real), stacked(loop(model, x, real)), [*model.state_dict()]
    batch_invariant(model, mask=second_argument, dims=1)(x, real)
    cloned = clone(model)
    cloned.load_state_dict(model.state_dict())
    assert [*cloned.state_dict()] == keys
    assert_close(cloned(x, real.sum(1)), expected)
    assert_close(shapesafe.unpatch(cloned)(x, real), padded)
    assert type(cloned) is Net


def test_an_inner_encoder_trains_under_a_loss():
    model = from_config("gpt2", "AutoModelForTokenClassification", num_labels=3)
    ids, real = ids_of(side="left")
    labels = (ids % 3).masked_fill(real == 0, -100)
    losses = loop(lambda ids, _: model(ids, labels=ids % 3).loss * ids.numel(), ids, real)
    expected = torch.autograd.grad(sum(losses) / real.sum(), [*model.parameters()])
    batch_invariant(model.transformer)
    loss = model(ids, attention_mask=real, labels=labels).loss
    assert_close(torch.autograd.grad(loss, [*model.parameters()]), expected)


def test_generate_needs_use_cache_false():
    model, (ids, real) = from_config("gpt2", "AutoModelForCausalLM"), ids_of(side="left")
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    rows = loop(lambda ids, real: model.generate(ids, attention_mask=real, **options), ids, real)
    with pytest.raises(shapesafe.ShapeError, match="use_cache=False"):
        batch_invariant(model).generate(ids, attention_mask=real, **options)
    found = model.generate(ids, attention_mask=real, use_cache=False, **options)
    assert_close(found, stacked(rows, side="left"))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_repeats_the_call_with_the_same_dropout(use_reentrant):
    model = batch_invariant(Net(lambda net, x, real: F.dropout(x.square())))
    x, real = vectors()
    y = checkpoint(model, x.requires_grad_(), real, use_reentrant=use_reentrant)
    y.sum().backward()
    assert_close(x.grad, 4 * x * (y != 0))


def test_threads_share_one_model():
    model, batches = conv_net(), [vectors([n, 3, 3, 9]) for n in range(2, 10)]
    expected = [stacked(loop(model, *batch)) for batch in batches]
    batch_invariant(model)
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(lambda batch: model(*batch), batches)], expected)


def test_in_inference_mode_and_under_autocast():
    model = conv_net()
    with torch.inference_mode(), torch.autocast("cpu"):
        x, real = vectors()
        expected = stacked(loop(model, x, real))
        assert_close(batch_invariant(model)(x, real), expected)


@pytest.mark.slow
@pytest.mark.parametrize("compiles_first", [True, False])
def test_a_compiled_model_is_right_for_each_new_mask(compiles_first):
    torch.compiler.reset()
    model = conv_net()
    ours = copy.deepcopy(model) if compiles_first else batch_invariant(copy.deepcopy(model))
    ours = torch.compile(ours, backend="aot_eager")
    ours = batch_invariant(ours) if compiles_first else ours
    for lengths in LENGTHS, [3, 12, 3, 5, 8]:
        x, real = vectors(lengths)
        assert_close(ours(x, real), stacked(loop(model, x, real)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda model, batch: torch.export.export(model, batch, strict=False), "be exported"),
        (lambda model, batch: torch.export.export(model, batch, strict=True), "disable"),
        (lambda model, batch: torch.compile(model, fullgraph=True)(*batch), "disable"),
        (torch.jit.trace, "be exported"),
        (lambda model, batch: torch.jit.script(model), "cannot compile"),
    ],
)
def test_one_graph_would_fix_the_lengths_so_it_is_an_error(record, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        record(batch_invariant(conv_net()), vectors())


class OnDevice(torch.Tensor):
    """A tensor that claims to be on a device, and logs each read that would wait for one."""

    READS = ("cpu", "tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__float__")
    reads = None
    is_cpu = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ in (*cls.READS, "__index__", "__array__", "equal", "allclose"):
            cls.reads.append(func.__name__)
        return result.as_subclass(torch.Tensor) if func.__name__ == "cpu" else result


@pytest.mark.parametrize("mixes", [False, True])
def test_each_call_reads_from_the_device_once_the_first_too(mixes):
    def body(net, x, real, decoder_x, decoder_attention_mask):
        return over_cumsum(net.first(x)) + decoder_x.mean(1, True) + (x.mean(0) if mixes else 0)

    def over_cumsum(x):
        return x.flip(1).cumsum(1)

    model, (x, real), (other, kept) = Net(body, first=nn.Identity()), vectors(), vectors([3] * 5, 4)
    rows = [
        body(model, x[i : i + 1, :n], None, other[i : i + 1, :3], None)
        for i, n in enumerate(LENGTHS)
    ]
    sizes = []
    batch_invariant(model).first.register_forward_hook(lambda _, args, y: sizes.append(len(y)))
    x, real, other, kept = (each.as_subclass(OnDevice) for each in (x, real.long(), other, kept))
    for _ in range(3):
        OnDevice.reads = []
        sizes.clear()
        with torch.no_grad():
            found = model(x, real, decoder_x=other, decoder_attention_mask=kept)
        assert OnDevice.reads == ["cpu"]
        assert_close(found.as_subclass(torch.Tensor), stacked(rows))
    assert max(sizes) == (1 if mixes else 2)


def _sliced(net, x, real, other, lengths=None):
    return net.first(x).mean(1) + other[:, : x.shape[1]].mean(1)


def _pooled(net, x, real, other, lengths=None):
    return net.first(x).mean(1) + other.mean(1)


def _unused(net, x, real, other, names, each, lengths=None):
    return (net.first(x) + other).mean(1)


@torch.no_grad()
@pytest.mark.parametrize("lengths", [LENGTHS, [4, 2, 3, 1]])
@pytest.mark.parametrize(
    ("body", "form"),
    [
        *((body, form) for body in (_sliced, _pooled, _unused) for form in ("right", "lengths")),
        (_pooled, "left"),
        (_pooled, "lengths on the host"),
    ],
)
def test_an_argument_that_works_both_cut_and_whole_costs_no_second_read(body, form, lengths):
    model = batch_invariant(Net(body, first=nn.Linear(6, 6)))
    for index, width in enumerate([max(lengths), 15, 15]):
        x, real = vectors(lengths, width, "left" if form == "left" else "right")
        other = torch.randn_like(x) * real[..., None]
        call = {"x": x, "other": other}
        call |= {"lengths": real.sum(1)} if "lengths" in form else {"attention_mask": real}
        call |= {"each": torch.randn(len(x))} if body is _unused else {}
        call = {name: value.as_subclass(OnDevice) for name, value in call.items()}
        call |= {"names": [*map(str, lengths)]} if body is _unused else {}
        call |= {"lengths": lengths} if "host" in form else {}
        OnDevice.reads = []
        found = model(**call)
        assert OnDevice.reads == ["cpu"] or (OnDevice.reads == [] and index and "host" in form)
        assert_close(found.as_subclass(torch.Tensor), masked_mean(model.first(x) + other, real))


def test_a_doubt_about_an_argument_on_a_device_is_raised_after_one_read():
    x, real, other = (each.as_subclass(OnDevice) for each in (*vectors(), torch.randn(5, 12, 6)))
    OnDevice.reads = []
    with pytest.raises(shapesafe.ShapeError, match="`other` is as wide"):
        batch_invariant(Net(_pooled, first=nn.Identity()))(x, real, other=other)
    assert OnDevice.reads == ["cpu"]


@pytest.mark.gpu
def test_on_a_gpu_it_equals_the_loop_and_waits_once():
    model, (ids, real) = Tagger().cuda().eval(), (x.cuda() for x in ids_of())
    lengths = real.sum(1)
    with torch.no_grad():
        expected = stacked(loop(model, ids, real))
        batch_invariant(model)
        for _ in range(3):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                with pytest.warns(UserWarning, match="synchroniz") as caught:
                    found = model(ids, lengths)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(w.message) for w in caught) == 1
            assert_close(found, expected, atol=2e-3, rtol=2e-3)

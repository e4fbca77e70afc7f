"""A deferred model, once filled, is the model that eager construction gives."""

import copy
import io
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shapesafe import deferred_init, materialize
from tests.support.tensors import assert_identical
from tests.weights.models import Flux, Rotary, built, refusal

pytestmark = pytest.mark.usefixtures("poisoned_memory")


class SeedEachStep(TorchDispatchMode):
    """The oracle: ordinary eager construction, with a new seed before each random operator."""

    def __init__(self):
        super().__init__()
        self.seeds = torch.Generator().manual_seed(0)
        self.is_inside_step = False

    @contextmanager
    def step(self):
        outer, self.is_inside_step = self.is_inside_step, True
        if not outer:
            seed = torch.empty((), dtype=torch.int64).random_(generator=self.seeds)
            torch.default_generator.manual_seed(int(seed))
        yield
        self.is_inside_step = outer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        with self.step():
            return func(*args, **(kwargs or {}))


def tensors_of(model):
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, torch.Tensor):
                found[f"{prefix}.{name}"] = value
    return found


def assert_same_as_eager(make, monkeypatch, then=lambda model: model):
    torch.manual_seed(0)
    model = then(built(deferred_init, make))
    assert all(parameter.is_meta for parameter in model.parameters())
    materialize(model)
    oracle, truncated = SeedEachStep(), nn.init._no_grad_trunc_normal_

    def in_one_step(*args, **kwargs):
        with oracle.step():
            return truncated(*args, **kwargs)

    monkeypatch.setattr(nn.init, "_no_grad_trunc_normal_", in_one_step)
    with oracle:
        expected = tensors_of(then(make()))
    actual = tensors_of(model)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_identical(actual[name], value)
        assert (type(actual[name]), actual[name].requires_grad) == (
            type(value),
            value.requires_grad,
        )


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 30}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, pad_token_id=0)
    return lambda: transformers.LlamaForCausalLM(config)


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=30, n_positions=9)
    return lambda: transformers.GPT2LMHeadModel(config)


def swin():
    from timm.models import SwinTransformer

    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
    return lambda: SwinTransformer(img_size=32, patch_size=2, num_classes=3, **sizes)


def vit():
    from torchvision.models import VisionTransformer

    return lambda: VisionTransformer(16, 4, 2, 2, 8, 16, num_classes=3)


def layers():
    norms = nn.utils.parametrizations
    return lambda: nn.ModuleList(
        [
            nn.LSTM(3, 4, 2, bidirectional=True),
            nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
            nn.Embedding(5, 3, padding_idx=1),
            nn.PReLU(),
            norms.weight_norm(nn.Conv1d(2, 3, 3)),
            norms.spectral_norm(nn.Linear(3, 4)),
            norms.orthogonal(nn.Linear(3, 3)),
            Rotary(),
        ]
    )


LIBRARIES = [pytest.param(each, marks=pytest.mark.slow) for each in (llama, gpt2, swin, vit)]


@pytest.mark.parametrize("family", [*LIBRARIES, layers])
def test_library_models_match_eager_construction(family, monkeypatch):
    assert_same_as_eager(family(), monkeypatch)


def set_data(m):
    m.weight.data = torch.rand(3, 4) * 2


def set_data_from_numpy(m):
    m.weight.data = torch.from_numpy(np.arange(12, dtype=np.float32).reshape(3, 4))


def edit_data(m):
    m.weight.data.mul_(3).add_(1)
    m.bias.data[1:] = 7


def edit_through_an_earlier_view(m):
    row = m.weight.data[1]
    m.weight.data.normal_()
    m.before = m.weight.data.clone()
    row.zero_()


def index_with_lists(m):
    m.weight.data[[0, 2], np.array([1, 3])] = 5
    m.bias.data[[True, False, True]] = -1


def index_with_a_mask(m):
    m.weight.data[m.weight > 0] = 1


def cast(m):
    m.half().double()


def change_layout(m):
    m.conv = nn.Conv2d(2, 3, 3).to(m.weight.dtype, memory_format=torch.channels_last)
    m.conv.weight.data.normal_()


def deep_copy(m):
    m.twin = copy.deepcopy(m)
    m.twin.weight.data += 1


def truncate(m):
    nn.init.trunc_normal_(m.weight, std=1, a=-0.1, b=0.3)


def use_other_initialisers(m):
    nn.init.eye_(m.weight)
    nn.init.constant_(m.bias, 0.25)


def write_to_out(m):
    with torch.no_grad():
        torch.add(m.bias, 1, out=m.bias)


def copy_a_real_tensor_that_then_changes(m):
    array = np.ones(3, dtype=np.float32)
    m.bias.data.copy_(torch.from_numpy(array))
    array += 1


def make_from_data(m):
    m.new = m.weight.new_tensor([1.0, 2.0])
    m.same = torch.tensor([3, 4], device=m.weight.device)


def reshape_in_place(m):
    m.turned = m.weight.data.clone().t_().unsqueeze_(0)


EDITS = [
    set_data,
    set_data_from_numpy,
    edit_data,
    edit_through_an_earlier_view,
    index_with_lists,
    index_with_a_mask,
    cast,
    change_layout,
    deep_copy,
    truncate,
    use_other_initialisers,
    write_to_out,
    copy_a_real_tensor_that_then_changes,
    make_from_data,
    reshape_in_place,
]


def read_items(m):
    m.rates = torch.tensor([x.item() for x in torch.linspace(0, 0.5, 4)])
    m.bias.data.fill_(float(m.weight.detach().std()) + m.weight.tolist()[1][2])
    m.listed = torch.tensor([m.bias.data[0], m.bias.data[1]])


def branch_on_a_value(m):
    m.sign = torch.ones(1) if (m.weight.sum() > 0) else -torch.ones(2)


def use_shapes_that_depend_on_values(m):
    m.found = (m.weight > 0).nonzero()
    m.chosen = m.weight.data[m.weight > 0]
    m.unique = torch.tensor([3, 1, 3]).unique()


def write_through_numpy(m):
    array = m.weight.detach().numpy()
    array[0] = 2
    m.between = m.weight.data * 1
    m.weight.data.add_(1)
    array[1] *= 3
    m.sines = torch.from_numpy(np.sin(np.asarray(m.bias.data)))


def skip_on_meta(m):
    if not m.weight.is_meta and m.bias.device.type != "meta":
        nn.init.ones_(m.weight)


def fill_piece_by_piece(m):
    m.table, m.flags = torch.empty(3, 4), torch.empty(4, dtype=torch.uint8)
    m.table[:, 0::2], m.table[:, 1::2] = 1.0, float("nan")
    m.flags[:2], m.flags[2:] = 255, 0


def use_legacy_constructors(m):
    m.old = nn.Parameter(torch.Tensor(3).uniform_())
    m.register_buffer("ids", torch.LongTensor([1, 2]))


def draw_in_other_ways(m):
    m.draws = torch.cat([torch.randperm(4), torch.randint(9, (3,)), torch.randn_like(m.bias)])
    m.coins = torch.bernoulli(torch.full((9,), 0.5))


def probe_a_size(m):
    m.features = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten())
    m.head = nn.Linear(m.features(torch.ones(2, 1, 7)).shape[1], 2)


def size_a_lazy_layer(m):
    m.lazy = nn.LazyLinear(2)
    m.lazy(torch.zeros(1, 5))


def load_a_file(m):
    file = io.BytesIO()
    torch.save({"bias": torch.from_numpy(np.float32([1, 2, 3]))}, file)
    file.seek(0)
    m.load_state_dict(torch.load(file, weights_only=True), strict=False)


def use_complex_numbers(m):
    m.turns = torch.polar(torch.ones(3), torch.arange(3.0)).conj()


def change_the_default_dtype(m):
    torch.set_default_dtype(torch.float64)
    try:
        m.fine = torch.arange(1, 5) / 7 + torch.ones(4)
    finally:
        torch.set_default_dtype(torch.float32)


ONLY_WHILE_BUILDING = [
    read_items,
    branch_on_a_value,
    use_shapes_that_depend_on_values,
    write_through_numpy,
    skip_on_meta,
    fill_piece_by_piece,
    use_legacy_constructors,
    draw_in_other_ways,
    probe_a_size,
    size_a_lazy_layer,
    load_a_file,
    use_complex_numbers,
    change_the_default_dtype,
]


@pytest.mark.parametrize("edit", EDITS + ONLY_WHILE_BUILDING)
def test_a_constructor_may(edit, monkeypatch):
    class Edited(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            edit(self)

    assert_same_as_eager(Edited, monkeypatch)


@pytest.mark.parametrize("edit", [e for e in EDITS if e not in (make_from_data, change_layout)])
def test_after_the_block_one_may_still(edit, monkeypatch):
    def then(model):
        with monkeypatch.context() as patch:
            # A real random tensor would move the generator that gives the seeds.
            patch.setattr(torch, "rand", torch.ones)
            edit(model)
        return model

    assert_same_as_eager(lambda: nn.Linear(4, 3), monkeypatch, then)


def test_a_model_built_in_inference_mode_is_recorded():
    with torch.inference_mode():
        model = built(deferred_init, lambda: Rotary().double())
    materialize(model.half())
    assert_identical(model.inv_freq, Rotary().inv_freq.half())
    assert not model.proj.weight.is_inference()


def test_layers_that_a_constructor_deep_copied_can_be_cast_afterwards(monkeypatch):
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)

    assert_same_as_eager(make, monkeypatch, lambda model: copy.deepcopy(model.bfloat16()))


@pytest.mark.parametrize("inside", [True, False])
def test_initialisers_that_skip_meta_tensors_are_recorded(inside):
    def initialise(model):
        nn.init.orthogonal_(model[0].weight, gain=2)
        nn.init.dirac_(model[1].weight)
        nn.init.sparse_(model[2].weight, 0.5)

    with deferred_init():
        model = nn.Sequential(nn.Linear(6, 6), nn.Conv1d(2, 2, 3), nn.Linear(6, 6))
        if inside:
            initialise(model)
    if not inside:
        initialise(model)
    twin = copy.deepcopy(model)
    materialize(model), materialize(twin)
    torch.testing.assert_close(model[0].weight @ model[0].weight.T, 4 * torch.eye(6))
    assert_identical(model[1].weight, nn.init.dirac_(torch.ones(2, 2, 3)))
    assert (model[2].weight == 0).sum(0).tolist() == [3] * 6
    assert_identical(model[2].weight, twin[2].weight)


def test_a_generator_of_ones_own_gives_its_exact_values():
    def make():
        generator, module = torch.Generator().manual_seed(5), nn.Module()
        module.a = torch.randn(40, generator=generator)
        module.b = nn.init.trunc_normal_(torch.empty(9), generator=generator)
        module.c = nn.init.uniform_(torch.empty(9), generator=generator)
        return module

    model, expected = built(deferred_init, make), make()
    materialize(model)
    for name in "abc":
        assert_identical(getattr(model, name), getattr(expected, name))


def test_values_follow_the_seed_at_building_and_not_what_else_is_loaded():
    def head(seed, source=None):
        torch.manual_seed(seed)
        model = built(deferred_init, Flux)
        torch.rand(seed + len(source or ()))
        state = torch.get_rng_state()
        materialize(model, source, init="classifier")
        assert torch.equal(torch.get_rng_state(), state)
        assert not torch.equal(model.blocks[0][1].weight, model.blocks[1][1].weight)
        return model.classifier.weight

    assert_identical(head(1), head(1, Flux().state_dict()))
    assert not torch.equal(head(1), head(2))


class Scaled(nn.Parameter):
    def __new__(cls, data, requires_grad=True, scale=1):
        return super().__new__(cls, data, requires_grad)

    def __init__(self, data, requires_grad=True, scale=1):
        self.scale = scale


def test_parameter_subclasses_survive():
    with deferred_init():
        model = nn.Module()
        model.weight = Scaled(torch.ones(3), scale=4)
    twin = copy.deepcopy(model.half())
    assert isinstance(model.weight, Scaled)
    for each in (model, twin):
        materialize(each)
        assert type(each.weight) is Scaled
        assert_identical(each.weight, torch.ones(3, dtype=torch.half))
    assert model.weight.scale == 4


def test_it_behaves_as_a_meta_model_until_filled():
    model, meta = built(deferred_init, Flux), built(lambda: torch.device("meta"), Flux)
    assert repr(model) == repr(meta)
    assert repr(model.classifier.weight) == repr(meta.classifier.weight)
    assert model(torch.empty(2, 4, device="meta")).shape == (2, 5)
    model.time_in.requires_grad_(False)
    model.guidance_in.in_layer.weight = model.time_in.in_layer.weight
    model.classifier.bias = nn.Parameter(model.classifier.bias * 0 + 2)
    model.extra = type(model.classifier.bias)(model.classifier.bias.clone(), False)
    materialize(model)
    assert model.guidance_in.in_layer.weight is model.time_in.in_layer.weight
    assert not model.time_in.in_layer.bias.requires_grad
    assert model.classifier.bias.tolist() == model.extra.tolist() == [2] * 5
    assert all(type(p) is nn.Parameter and not vars(p) for p in model.parameters())


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.to("cpu"),
        lambda model: model.weight.sum().item(),
        lambda model: model.weight.tolist(),
        lambda model: model(torch.ones(1, 2)),
        lambda model: torch.ones(2, 2).copy_(model.weight),
    ],
)
def test_using_an_unfilled_model_names_the_cure(use):
    with pytest.raises(RuntimeError, match=r"shapesafe\.materialize"):
        use(built(deferred_init, nn.Linear, 2, 2, bias=False))


def test_a_pickled_deferred_model_is_an_ordinary_meta_one():
    file = io.BytesIO()
    torch.save(built(deferred_init, nn.Linear, 2, 2), file)
    file.seek(0)
    model = torch.load(file, weights_only=False)
    assert type(model.weight) is nn.Parameter
    assert refusal(model).report.missing == ["weight", "bias"]


@pytest.mark.parametrize(
    "make",
    [
        lambda foreign: torch.empty(4),
        lambda foreign: torch.empty(4).half() * 0,
        lambda foreign: torch.empty(4, dtype=torch.bool).index_fill_(0, torch.tensor([1]), True),
        lambda foreign: torch.empty(4).index_fill_(0, torch.tensor([0, 1, 2]), 0),
        lambda foreign: torch.ones(2).resize_(4),
        lambda foreign: (foreign > 0).float(),
    ],
)
def test_what_the_constructor_left_uninitialised_is_refused(make):
    foreign = torch.ones(4, device="meta")
    with deferred_init():
        model = nn.Module()
        model.register_buffer("junk", make(foreign))
    error = refusal(model)
    assert error.report.missing == ["junk"]
    assert "uninitialised" in str(error)


def test_other_threads_build_real_modules():
    entered, done, made = threading.Event(), threading.Event(), {}

    def build_deferred():
        with deferred_init():
            entered.set()
            done.wait(30)
            made["deferred"] = nn.Linear(2, 2)

    thread = threading.Thread(target=build_deferred)
    thread.start()
    entered.wait(30)
    real = nn.Linear(2, 2)
    done.set()
    thread.join()
    assert (type(real.weight), real.weight.is_meta) == (nn.Parameter, False)
    assert made["deferred"].weight.is_meta


def test_blocks_nest_and_end_on_an_error():
    with pytest.raises(RuntimeError, match="size"), deferred_init():
        with deferred_init():
            inner = nn.Linear(2, 2)
        assert inner.weight.is_meta and nn.Linear(2, 2).weight.is_meta
        materialize(inner)
        assert not inner.weight.is_meta and torch.ones(1).is_meta
        torch.ones(2) + torch.ones(3)
    assert not torch.ones(1).is_meta
    assert inner.weight.abs().max() < 1


SEVEN_BILLION = """
import sys, torch, shapesafe
from torch import nn

def peak():
    lines = open("/proc/self/status")
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

before = peak()
with shapesafe.deferred_init():
    layer = nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True)
    model = nn.Sequential(nn.Embedding(128000, 4096), nn.TransformerEncoder(layer, 33))
    nn.init.trunc_normal_(model[0].weight)
    model.inv_freq = 1 / 10000 ** (torch.arange(0, 128, 2).float() / 128)
    model.mask = torch.ones(65536, 65536).tril()
model.bfloat16()
grown = peak() - before
with shapesafe.deferred_init():
    small = nn.Sequential(nn.Embedding(4, 4, padding_idx=0), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1))
shapesafe.materialize(small)
heavy = {"sympy", "torch._dynamo"} & set(sys.modules)
print(sum(p.numel() for p in model.parameters()), grown, heavy)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_seven_billion_parameters_need_no_memory_and_no_compiler(pytestconfig):
    command = [sys.executable, "-c", SEVEN_BILLION]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    count, megabytes, imported = output.split(maxsplit=2)
    assert int(count) > 7e9
    assert float(megabytes) < 100
    assert imported.strip() == "set()"


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(3.0).apply_(lambda x: x + 1) * 2,
        lambda: torch.arange(3.0).map_(torch.ones(3), max),
        lambda: torch.arange(6).tensor_split(torch.tensor([2]))[1],
        lambda: torch.tensor_split(torch.arange(6), tensor_indices_or_sections=torch.tensor(3))[1],
        lambda: torch.tensor(float(f"{torch.ones(()) / 3:.2f}")),
    ],
    ids=["apply_", "map_", "tensor_split", "tensor_split by keyword", "format"],
)
def test_calls_that_read_values_above_the_dispatcher_get_them(make):
    with deferred_init():
        model = nn.Module()
        model.table = make()
    materialize(model)
    assert_identical(model.table, make())

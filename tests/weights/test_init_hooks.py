"""The model's own initialisation hooks, which run on a copy."""

import pytest
import torch
from torch import nn

from shapesafe import materialize
from tests.support.tensors import assert_identical
from tests.weights.models import (
    assert_holds,
    built,
    each_empty_build,
    on_meta,
    random_state,
    refusal,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def with_hook(hook, dtype=torch.float32):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("table", torch.zeros(4, dtype=dtype), persistent=False)

        def init_non_persistent_buffers(self):
            hook(self)

    return built(on_meta, Model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8, torch.bool])
@pytest.mark.parametrize(
    "hook",
    [
        lambda m: None,
        lambda m: m.table[:3].fill_(1),
        lambda m: m.table.mul_(m.table),
        lambda m: m.table.copy_(m.weight.flatten() > 0),
        lambda m: setattr(m, "table", torch.ones(5)),
    ],
)
def test_a_hook_is_trusted_only_if_it_writes_the_whole_tensor(hook, dtype):
    assert refusal(with_hook(hook, dtype), random_state(nn.Linear(2, 2))).report.missing == [
        "table"
    ]


@pytest.mark.parametrize(
    "hook",
    [
        lambda m: m.table.fill_(-1),
        lambda m: (m.table[:1].fill_(-1), m.table[1:].fill_(-1)),
        lambda m: setattr(m, "table", torch.full((4,), -1, device=m.table.device)),
        lambda m: m.register_buffer("table", torch.tensor([-1] * 4), persistent=False),
    ],
)
def test_a_hook_may_write_the_sentinels_own_value_but_not_the_loaded_weights(hook):
    state = random_state(nn.Linear(2, 2))
    model = with_hook(lambda m: (hook(m), nn.init.zeros_(m.weight)), torch.int8)
    assert materialize(model, state).initialized == ["table"]
    assert_identical(model.table, torch.full((4,), -1, dtype=torch.int8))
    assert_holds(model, state)


def tiny_llama(**options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 30}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, pad_token_id=0, **options)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.slow
@each_empty_build
def test_transformers_rotary_tables_come_back(build):
    eager = tiny_llama()
    model, tokens = built(build, tiny_llama), torch.arange(9)[None]
    random = torch.get_rng_state()
    materialize(model, eager.state_dict())
    assert torch.equal(torch.get_rng_state(), random)
    assert_identical(model(tokens).logits, eager(tokens).logits)


@pytest.mark.slow
def test_transformers_hook_initialises_a_meta_model_as_its_constructor_would():
    def filled(seed):
        model = built(on_meta, tiny_llama, tie_word_embeddings=True, initializer_range=0.6)
        torch.manual_seed(seed)
        assert "reset_parameters" not in str(materialize(model))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return model.lm_head.weight

    weight = filled(1)
    assert not weight[0].any() and 0.5 < weight[1:].std() < 0.7
    assert_identical(filled(1), weight)
    assert not torch.equal(filled(2), weight)


def test_two_heads_initialised_in_a_row_differ():
    heads = [built(on_meta, nn.Linear, 3, 3) for _ in range(2)]
    for head in heads:
        materialize(head, init="*")
    assert not torch.equal(heads[0].weight, heads[1].weight)


@pytest.mark.slow
@each_empty_build
def test_timms_position_tables_come_back(build):
    from timm.models import SwinTransformer

    def make():
        sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
        return SwinTransformer(img_size=32, patch_size=2, num_classes=3, **sizes).eval()

    eager, model, image = make(), built(build, make), torch.randn(1, 3, 32, 32)
    materialize(model, eager.state_dict())
    assert_identical(model(image), eager(image))


def test_a_reset_parameters_that_misses_a_tensor_is_not_trusted():
    model = built(on_meta, nn.Linear, 2, 2)
    model.gate = nn.Parameter(torch.ones(2, device="meta"))
    assert refusal(model, init="*").report.missing == ["gate"]

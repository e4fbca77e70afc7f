"""Builds any class of transformers small, and compares `materialize` with `from_pretrained`."""

import copy
import warnings

import torch

import shapesafe

# Sizes by the names that configs give them. One that a config lacks is left out.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embed_dim", "n_embd", "dim", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys([f"{part}_attention_heads" for part in ("num", "encoder", "decoder")], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "num_key_value_heads", "moe_k"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"], 24),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "head_dim", "d_kv"], 8),
    "expert_ffn_hidden_size": 8, "n_heads": 4, "n_head": 4,
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"], 99),
}  # fmt: skip
DEPTHS = ["num_hidden_layers", "encoder_layers", "decoder_layers", "num_layers", "depth", "n_layer"]
MOST_VALUES = 40_000_000
BUILDS = {"deferred": shapesafe.deferred_init, "meta": lambda: torch.device("meta")}


def shrink(config, sizes):
    layers = getattr(config, "num_hidden_layers", None) if "layers" in sizes else None
    for name, value in list(vars(config).items()):
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            shrink(value, sizes)
        elif type(value) is int and name in sizes:
            setattr(config, name, min(value, sizes[name]))
        elif type(value) is int and name in DEPTHS and "layers" in sizes:
            setattr(config, name, min(value, sizes["layers"]))
        elif type(value) is int and name.endswith("_token_id") and "vocab_size" in sizes:
            setattr(config, name, value % sizes["vocab_size"])
        elif type(value) is list and name.endswith("_types") and len(value) == layers:
            setattr(config, name, value[: sizes["layers"]])
    return config


def small_config(kind):
    """None if no way of shrinking its default gives a small model that can be built."""
    for sizes in SMALL | {"layers": 2}, SMALL, {"layers": 1, "vocab_size": 99}, {}:
        try:
            config = shrink(kind.config_class(), sizes)
            config = kind.config_class.from_dict(config.to_dict())
            with torch.device("meta"):
                state = kind(copy.deepcopy(config)).state_dict()
        except Exception:
            continue
        if sum(x.numel() for x in state.values()) <= MOST_VALUES:
            return config
    return None


def save_random(kind, config, folder):
    """In the layout that the library publishes, with a value of its own in each place."""
    torch.manual_seed(0)
    model = kind(copy.deepcopy(config))
    for x in model.state_dict().values():
        if x.is_floating_point():
            x.uniform_(-1, 1)
    model.save_pretrained(folder)


def tensors_of(model):
    every = {"remove_duplicate": False}
    return dict([*model.named_parameters(**every), *model.named_buffers(**every)])


def ties_of(model):
    groups = {}
    for name, x in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(x), []).append(name)
    return sorted(map(sorted, groups.values()))


def differences(model, reference):
    ours, theirs = tensors_of(model), tensors_of(reference)
    found = [f"{name}: absent" for name in ours.keys() ^ theirs.keys()]
    for name in ours.keys() & theirs.keys():
        a, b = ours[name], theirs[name]
        if a.dtype != b.dtype:
            found.append(f"{name}: {a.dtype} for {b.dtype}")
        elif a.shape != b.shape or not torch.equal(a, b):
            found.append(f"{name}: other values")
    return sorted(found) + ["ties"] * (ties_of(model) != ties_of(reference))


def loaded(kind, folder, build, dtype, source=None, **options):
    config = kind.config_class.from_pretrained(folder)
    with BUILDS[build]():
        model = kind(config)
    with warnings.catch_warnings():
        warnings.simplefilter("error", shapesafe.LoadWarning)
        shapesafe.materialize(model, folder if source is None else source, dtype=dtype, **options)
    return model


def compare(kind, folder):
    """Every difference, for a deferred and a meta model in two dtypes."""
    found = []
    for dtype in torch.float32, torch.float16:
        reference = kind.from_pretrained(folder, dtype=dtype)
        for build in BUILDS:
            each = differences(loaded(kind, folder, build, dtype), reference)
            found += [f"{build}, {dtype}: {difference}" for difference in each]
    return found

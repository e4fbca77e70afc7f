"""The public names and signatures. A release may add to them, but never change or drop one."""

import inspect
import operator
import re
from pathlib import Path

import pytest
import torch

import shapesafe

SIGNATURES = {
    "AttentionMask.sdpa": ("(self)"),
    "AttentionMask.additive": ("(self, dtype=None)"),
    "AttentionMask.mha": ("(self, num_heads)"),
    "AttentionMask.key_padding": ("(self)"),
    "AttentionMask.flex": ("(self)"),
    "AttentionMask.varlen": ("(self)"),
    "AttentionMask.position_ids": ("(self, offset=0)"),
    "AttentionMask.to": ("(self, device)"),
    "Packing": ("(lengths, size, *, side='right')"),
    "Packing.pack": ("(self, padded_or_list, fill=0)"),
    "Packing.unpack": ("(self, packed, size=None, fill=0)"),
    "add": (
        "(a, b, *, like=None, size=None, dims=None, anchor='center', fill='replicate', "
        "resize=None, tolerance=None)"
    ),
    "align": (
        "(*tensors, like=None, size=None, dims=None, anchor='center', fill='replicate', "
        "resize=None, tolerance=None)"
    ),
    "attention_mask": (
        "(lengths=None, size=None, *, like=None, dim=1, side='right', start=None, "
        "keep=None, causal=False, window=None, chunk=None, left_chunks=None, "
        "prefix_length=None, q_size=None, q_start=None)"
    ),
    "available_backends": ("(device='cpu')"),
    "cat": (
        "(tensors, dim=0, *, like=None, size=None, dims=None, anchor='center', "
        "fill='replicate', resize=None, tolerance=None, out=None, axis=None)"
    ),
    "conv_lengths": ("(lengths, *layers, dim=None)"),
    "deferred_init": ("()"),
    "document_mask": ("(doc_lengths, size=None, *, like=None, dim=1, causal=False, window=None)"),
    "fit": (
        "(x, size=None, *, like=None, multiple=None, dims=None, anchor='center', fill=0, "
        "resize=None)"
    ),
    "length_mask": (
        "(lengths, size=None, *, like=None, dim=1, side='right', start=None, "
        "dtype=torch.bool, invert=False, keepdim=False)"
    ),
    "materialize": (
        "(model, source=None, *, device='cpu', dtype=None, prefix=None, rename=None, "
        "init=(), mmap=False, dry_run=False, progress=None, convert=None, ignore=(), strict=None)"
    ),
    "patch": ("(model, **options)"),
    "unpatch": ("(model)"),
    "use_backend": ("(name)"),
    "SizeRule": "(multiple, remainder=0, *, minimum=1, scale=1, offset=0, dims=None)",
    "SizeRule.next": "(self, sizes)",
    "Padding.crop": "(self, y, scale=1, offset=0, dims=None)",
    "Padding.mask": "(self, scale=1, offset=0)",
    "any_size": "(fn, rule=None, *args, dims=None, follow=(), fill=None, uncropped=(), **kwargs)",
    "batch_invariant": "(model, *, mask=None, dims=None)",
    "collate": "(tensors, rule=1, *, dims=None, fill=0)",
    "explain": "(fn=None, /, *args, dims=None, follow=(), **kwargs)",
    "pad": "(x, rule, *, dims=None, fill=0)",
    "skip_padding": "(model, *, mask=None, check=True)",
    "Packing.pack_labels": "(self, labels)",
    "Packing.inputs": "(self, model, /, **padded)",
    "size_rule": "(fn, /, *args, dims=None, follow=(), **kwargs)",
}
# Keywords that later versions added, with their defaults.
ADDED = {name: {"align_corners": False} for name in ("add", "align", "cat", "fit")}
ADDED["Packing"] = {"keep": None, "causal": False, "window": None}
# Arguments that later versions made optional.
OPTIONAL = {"Packing": ("lengths", "size")}
# Users catch these or get them back, and do not construct them.
OTHERS = {"AttentionMask", "LoadWarning", "MaterializeError", "Report", "ShapeError"}
OTHERS |= {"FallbackWarning", "Padding", "Padding.sizes", "Packing.doc_lengths"}
OTHERS |= {f"SizeRule.{x}" for x in ("multiple", "remainder", "minimum", "scale", "offset", "dims")}


def public(names):
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    found = inspect.signature(operator.attrgetter(name)(shapesafe))
    released = dict(found.parameters)
    for keyword, default in ADDED.get(name, {}).items():
        added = released.pop(keyword)
        assert (added.kind, added.default) == (added.KEYWORD_ONLY, default)
    for argument in OPTIONAL.get(name, ()):
        assert released[argument].default is None
        released[argument] = released[argument].replace(default=inspect.Parameter.empty)
    found = found.replace(parameters=released.values())
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()
    ]
    assert str(found.replace(parameters=bare, return_annotation=found.empty)) == SIGNATURES[name]


def test_nothing_else_is_public():
    assert public(vars(shapesafe)) == set(shapesafe.__all__)
    mask, packing = shapesafe.attention_mask([1], 2), shapesafe.Packing([1], 2)
    made = mask, packing, shapesafe.SizeRule(2), shapesafe.collate([torch.ones(1)])[1]
    members = {f"{type(x).__name__}.{name}" for x in made for name in public(dir(x))}
    assert {*shapesafe.__all__, *members} == {*SIGNATURES, *OTHERS, "Packing.mask"}
    fields = {"loaded", "tied", "kept", "initialized", "missing", "unused", "prefix"}
    assert public(dir(shapesafe.Report())) == fields


def test_the_errors_are_runtime_errors_and_the_package_is_typed():
    assert issubclass(shapesafe.ShapeError, RuntimeError)
    assert issubclass(shapesafe.MaterializeError, RuntimeError)
    assert Path(shapesafe.__file__).with_name("py.typed").exists()


def test_the_version_and_the_fallback_warning():
    assert re.fullmatch(r"\d+\.\d+\.\d+", shapesafe.__version__)
    assert issubclass(shapesafe.FallbackWarning, RuntimeWarning)


@pytest.mark.parametrize("name", [name for name in shapesafe.__all__ if name.islower()])
def test_the_source_of_every_public_function_can_be_found(name):
    assert re.search(rf"^def {name}\b", inspect.getsource(getattr(shapesafe, name)), re.M)

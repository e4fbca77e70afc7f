"""Raises for a quantised weight that would load wrong: an unused scale, or an unknown format."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..._runtime.text import printable, some
from ..checkpoint.contents import Entry
from ..checkpoint.quantisation import is_fp8, scaled_key
from ..errors import MaterializeError
from ..read.jobs import Request
from ..read.reader import load_one
from .load_plan import LoadPlan

# Of the part of a key after its module. The first pattern is for any weight, and the second for
# fp8.
_BESIDE = {
    "a Hadamard transform or a rotation": ("hadamard", r"transform|rotation|_(in|out)put\.weight$"),
    "AWQ's or SmoothQuant's pre_quant_scale": ("pre_quant_scale", "smooth"),
}
_ZERO_POINT = re.compile(r"(weight_)?(zero_?point|zeros?|zp)|weight_offset")
_COMFY, _LONGEST_NOTE = "comfy_quant", 1 << 16
_PLAIN_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_HARMLESS_SETTINGS = ("format", "full_precision_matrix_mult")

# Whole words: `inv_scale`, `block_scale` and `scale_factor` hold "v", "k" and "act" by chance.
_OF_ACTIVATIONS = frozenset(
    {"act", "activation", "input", "inputs", "k", "kv", "output", "outputs", "prob", "q", "v"}
)


def refuse_other_formats(plan: LoadPlan) -> None:
    """Raise if the keys beside a weight show that its values and its scale are not all of it."""
    if not plan.checkpoint.scales and plan.sources.keys() <= plan.names.keys():
        return
    for what, key in _signs_of_other_formats(plan):
        raise MaterializeError(
            f"The checkpoint is quantised with {what}, as '{printable(key)}' shows. Its weights "
            "would be wrong without that. Dequantise it with the library that wrote it."
        )


def _values_of(key: str, entry: Entry) -> torch.Tensor:
    return load_one(Request(key, entry, torch.float64))


def _signs_of_other_formats(plan: LoadPlan) -> Iterator[tuple[str, str]]:
    entries, names = plan.checkpoint.entries, plan.names
    used = {key for name, source in plan.sources.items() if name in names for key in source.keys}
    unused = entries.keys() - used
    offered = {key for source in plan.renamed.values() for key in source.keys} if unused else ()
    for key in sorted(unused.intersection(offered)):
        # A quantiser's tensors may lie one level further down.
        for cut in (last := key.rfind(".")) + 1, key.rfind(".", 0, max(last, 0)) + 1:
            weight, rest = f"{key[:cut]}weight", key[cut:].lower()
            if weight not in entries or weight in unused:
                continue
            is_8_bit = entries[weight].dtype.itemsize == 1
            for what, (always, in_8_bits) in _BESIDE.items():
                if always in rest or (is_8_bit and re.search(in_8_bits, rest)):
                    yield what, key
            if is_8_bit and _ZERO_POINT.fullmatch(rest) and _values_of(key, entries[key]).any():
                yield "a zero point that is not 0", key
            if rest == _COMFY and entries[key].nbytes <= _LONGEST_NOTE:
                text = _values_of(key, entries[key]).to(torch.uint8).numpy().tobytes()
                yield from _unless_plain(_parsed(text), key)
    layers = _parsed(plan.checkpoint.notes.get("_quantization_metadata", "{}")).get("layers")
    for name, settings in layers.items() if isinstance(layers, dict) else ():
        yield from _unless_plain(settings, f"_quantization_metadata: {name}")


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return {"format": "a format that cannot be read"}


def _unless_plain(settings: object, key: str) -> Iterator[tuple[str, str]]:
    settings = settings if isinstance(settings, dict) else {"format": settings}
    if settings.get("format") not in _PLAIN_FORMATS:
        yield printable(settings.get("format"), 40), key
    for name in [name for name in settings if name not in _HARMLESS_SETTINGS and settings[name]]:
        yield f"the setting {printable(name, 40)}", key


def refuse_stray_scales(plan: LoadPlan) -> None:
    """Raise for an unused scale, whose weight would load thousands of times too large."""
    suspects = [key for key in plan.unused if "scal" in key.lower()]
    if not suspects:
        return
    entries, pairs = plan.checkpoint.entries, plan.checkpoint.scales
    used = entries.keys() - plan.unused
    offered = {key for source in plan.renamed.values() for key in source.keys}
    fp8 = [key for key in used if is_fp8(entries[key].dtype)]
    scaled = {key.rpartition(".")[0] for key in fp8 if key in pairs}
    unscaled = {key.rpartition(".")[0] for key in fp8 if key not in pairs}
    stray = [
        key
        for key in filter(offered.__contains__, suspects)
        if scaled_key(key) in used
        or _may_scale_one_of(unscaled, key)
        # A second factor, such as `weight_scale_2` or `weight_global_scale`.
        or (_may_scale_one_of(scaled, key) and "weight" in key.rpartition(".")[2])
    ]
    # Dropping a scale in `convert` does not make its weight right.
    dropped = [scale for key, scale in pairs.items() if key in used and scale not in used]
    if stray := list(dict.fromkeys(stray + dropped)):
        raise MaterializeError(
            f"The checkpoint has scales that nothing consumed: {some(stray)}. Their weights "
            "would load unscaled, and so wrong. Dequantise the checkpoint with the library "
            "that wrote it; or, if the scales are stale, drop them with a rename= function "
            "that returns None for them."
        )


def _may_scale_one_of(modules: set[str], key: str) -> bool:
    """Return True if `key` looks like the scale of an fp8 weight in one of these modules."""
    module, _, leaf = key.rpartition(".")
    words = set(re.findall("[a-z]+", leaf.lower()))
    is_scale = any(word.endswith(("scale", "scales", "scaler", "scaling")) for word in words)
    if module not in modules:  # Perhaps under a quantiser: `proj.input_quantizer._scale`.
        module, _, owner = module.rpartition(".")
        words.update(owner.split("_") if owner.endswith("quantizer") else ())
    return module in modules and is_scale and not words & _OF_ACTIVATIONS

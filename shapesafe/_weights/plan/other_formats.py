"""Refuses a weight whose neighbours show that its values and its scale do not make it up alone."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._runtime.text import printable
from ..checkpoint.contents import Checkpoint, Entry
from ..errors import MaterializeError
from .plan import Plan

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


Read = Callable[[str, Entry], torch.Tensor]  # The values of a key, as float64.


def refuse_other_formats(read: Read, plan: Plan) -> Plan:
    assert plan.checkpoint is not None
    for what, key in _found(read, plan, plan.checkpoint):
        raise MaterializeError(
            f"The checkpoint is quantised with {what}, as '{printable(key)}' shows. Its weights "
            "would be wrong without that. Dequantise it with the library that wrote it."
        )
    return plan


def _found(read: Read, plan: Plan, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    entries, names = checkpoint.entries, plan.inventory.saved_names()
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
            if is_8_bit and _ZERO_POINT.fullmatch(rest) and read(key, entries[key]).any():
                yield "a zero point that is not 0", key
            if rest == _COMFY and entries[key].nbytes <= _LONGEST_NOTE:
                text = read(key, entries[key]).to(torch.uint8).numpy().tobytes()
                yield from _unless_plain(_parsed(text), key)
    layers = _parsed(checkpoint.notes.get("_quantization_metadata", "{}")).get("layers")
    for name, settings in layers.items() if isinstance(layers, dict) else ():
        yield from _unless_plain(settings, f"_quantization_metadata: {name}")


def _parsed(text: str | bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return {"format": "a format that cannot be read"}


def _unless_plain(settings: Any, key: str) -> Iterator[tuple[str, str]]:
    settings = settings if isinstance(settings, dict) else {"format": settings}
    if settings.get("format") not in _PLAIN_FORMATS:
        yield printable(settings.get("format"), 40), key
    for name in [name for name in settings if name not in _HARMLESS_SETTINGS and settings[name]]:
        yield f"the setting {printable(name, 40)}", key

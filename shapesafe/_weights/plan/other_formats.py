"""Refuses a weight whose neighbours show that its values and its scale do not make it up alone."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoint.contents import Checkpoint
from ..checkpoint.text import printable
from ..errors import MaterializeError
from ..stream.loading import load_one
from ..stream.request import Request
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


def refuse_other_formats(plan: Plan) -> None:
    if plan.checkpoint is None:
        return
    for what, key in _found(plan, plan.checkpoint):
        raise MaterializeError(
            f"The checkpoint is quantised with {what}, as '{printable(key)}' shows. Its weights "
            "would be wrong without that. Dequantise it with the library that wrote it."
        )


def _found(plan: Plan, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    entries, unused = checkpoint.entries, set(plan.unused)
    offered = {key for source in plan.renamed.values() for key in source.keys} if unused else ()
    for key in filter(offered.__contains__, plan.unused):
        # A quantiser's tensors may lie one level further down.
        for cut in (last := key.rfind(".")) + 1, key.rfind(".", 0, max(last, 0)) + 1:
            weight, rest = f"{key[:cut]}weight", key[cut:].lower()
            if weight not in entries or weight in unused:
                continue
            is_8_bit = entries[weight].dtype.itemsize == 1
            for what, (always, in_8_bits) in _BESIDE.items():
                if always in rest or (is_8_bit and re.search(in_8_bits, rest)):
                    yield what, key
            if is_8_bit and _ZERO_POINT.fullmatch(rest) and _values(checkpoint, key).any():
                yield "a zero point that is not 0", key
            if rest == _COMFY and entries[key].nbytes <= _LONGEST_NOTE:
                text = _values(checkpoint, key).to(torch.uint8).numpy().tobytes()
                yield from _unless_plain(_parsed(text), key)
    layers = _parsed(checkpoint.notes.get("_quantization_metadata", "{}")).get("layers")
    for name, settings in layers.items() if isinstance(layers, dict) else ():
        yield from _unless_plain(settings, f"_quantization_metadata: {name}")


def _values(checkpoint: Checkpoint, key: str) -> torch.Tensor:
    return load_one(Request(key, checkpoint.entries[key], torch.float64))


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

"""Recognises quantised checkpoints from their keys."""

from collections import Counter

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Checkpoint
from .scales import scale_layout

# The ending of a key -> (the scheme, the ending of a second key that must stand beside it).
_MARKS = {
    ".quant_state.bitsandbytes__nf4": ("bitsandbytes 4-bit (nf4)", ""),
    ".quant_state.bitsandbytes__fp4": ("bitsandbytes 4-bit (fp4)", ""),
    ".absmax": ("bitsandbytes 4-bit", ".quant_map"),
    ".SCB": ("bitsandbytes 8-bit", ".weight"),
    "._data._data": ("quanto", "._scale"),
    "._data": ("quanto", "._scale"),
    ".qweight": ("GPTQ or AWQ", ".scales"),
    ".weight_packed": ("compressed-tensors", ".weight_scale"),
}
# The others keep ordinary buffers, which load into a model that was built for them.
_REFUSED = ("bitsandbytes", "quanto")


def _schemes(checkpoint: Checkpoint) -> dict[str, str]:
    """Each scheme in use, with one key that shows it."""
    endings = tuple(ending[1:] for ending in _MARKS)
    found: dict[str, str] = {}
    for key in [key for key in checkpoint.entries if key.endswith(endings)]:
        for ending, (scheme, partner) in _MARKS.items():
            if f".{key}".endswith(ending):
                beside = (f".{key}".removesuffix(ending) + partner)[1:]
                if not partner or beside in checkpoint.entries:
                    found.setdefault(scheme, key)
    return {s: key for s, key in found.items() if not any(o.startswith(f"{s} ") for o in found)}


def refuse_quantised(checkpoint: Checkpoint) -> None:
    """Refuse weights whose stored numbers mean nothing without their library."""
    schemes = {s: key for s, key in _schemes(checkpoint).items() if s.startswith(_REFUSED)}
    schemes.update({f"packed {packed.format}": key for key, packed in checkpoint.packed.items()})
    for scheme, key in schemes.items():
        raise MaterializeError(
            f"{checkpoint.name} is a {scheme} checkpoint (it has '{printable(key)}'): its "
            "numbers are codes, not weights. Load it with the library that wrote it, or use the "
            "model's unquantised or fp8 release."
        )


def describe_quantisation(checkpoint: Checkpoint) -> list[str]:
    """One phrase for each kind of quantisation in `checkpoint`."""
    entries = checkpoint.entries
    kinds = Counter(packed.format for packed in checkpoint.packed.values())
    scale_keys = set(checkpoint.scales.values())
    for key, entry in entries.items():
        if entry.dtype.itemsize != 1 or key in scale_keys or key in checkpoint.packed:
            continue
        if key in checkpoint.scales:
            try:
                layout = scale_layout(key, entry, entries[checkpoint.scales[key]]).describe()
            except MaterializeError:
                layout = "unrecognised"
            kinds[f"fp8 with {layout} scales"] += 1
        elif entry.dtype.is_floating_point:
            kinds["fp8 with no scale"] += 1
        elif f"{key}_scale" in entries:
            kinds["8-bit integers with scales"] += 1
    counted = [f"{kind} ({n:,} tensor{'s' * (n != 1)})" for kind, n in kinds.most_common()]
    return [*_schemes(checkpoint), *counted]

"""Refuses a scale that nothing consumed: its weight would be thousands of times too large."""

import re

from ..._runtime.text import some
from ..checkpoint.scales import scaled_key
from ..errors import MaterializeError
from .plan import Plan

# Whole words: `inv_scale`, `block_scale` and `scale_factor` hold "v", "k" and "act" by chance.
_OF_ACTIVATIONS = frozenset(
    {"act", "activation", "input", "inputs", "k", "kv", "output", "outputs", "prob", "q", "v"}
)


def refuse_stray_scales(plan: Plan) -> None:
    suspects = [key for key in plan.unused if "scal" in key.lower()]
    if not suspects or plan.checkpoint is None:
        return
    entries = plan.checkpoint.entries
    used = entries.keys() - plan.unused
    offered = {key for source in plan.renamed.values() for key in source.keys}
    scaled: set[str] = set()
    unscaled: set[str] = set()
    for key in used:
        if entries[key].dtype.itemsize == 1 and entries[key].dtype.is_floating_point:
            (scaled if key in plan.checkpoint.scales else unscaled).add(key.rpartition(".")[0])
    stray = [
        key
        for key in filter(offered.__contains__, suspects)
        if scaled_key(key) in used
        or _may_scale_one_of(unscaled, key)
        # A second factor, such as `weight_scale_2` or `weight_global_scale`.
        or (_may_scale_one_of(scaled, key) and "weight" in key.rpartition(".")[2])
    ]
    # Dropping a scale in `convert` does not make its weight right.
    pairs = plan.checkpoint.scales.items()
    stray += [
        scale for key, scale in pairs if key in used and scale not in used and scale not in stray
    ]
    if stray:
        raise MaterializeError(
            f"The checkpoint has scales that nothing consumed: {some(stray)}. Their weights "
            "would load unscaled, and so wrong. Dequantise the checkpoint with the library "
            "that wrote it; or, if the scales are stale, drop them with a rename= function "
            "that returns None for them."
        )


def _may_scale_one_of(modules: set[str], key: str) -> bool:
    """Whether `key` is a scale, in an unknown spelling, beside an fp8 weight of these modules."""
    module, _, leaf = key.rpartition(".")
    words = set(re.findall("[a-z]+", leaf.lower()))
    is_scale = any(word.endswith(("scale", "scales", "scaler", "scaling")) for word in words)
    if module not in modules:  # Perhaps under a quantiser: `proj.input_quantizer._scale`.
        module, _, owner = module.rpartition(".")
        words.update(owner.split("_") if owner.endswith("quantizer") else ())
    return module in modules and is_scale and not words & _OF_ACTIVATIONS

"""Replaces the check with a far cheaper one, for a call that provably reads no padding.

Every rule keeps the stand-ins away from the real tokens. So padding can leak only where tokens are
unpacked, and a call that unpacks nothing but its outputs has no leak, whatever its values. The real
pass shows that about itself. A trial on two short rows first shows that this is likely, that the
model keeps no state, and that its code treats packed tensors as it does others.

Any doubt leads to the full check: before the real pass if the rows raise it, and else after it.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from ..._runtime.trees import map_values, tensors_of
from ..._runtime.trial import is_out_of_memory
from ..find_mask import Found
from .compare import changes, differences, outputs_of, skipped_pads, state_of
from .forward_pass import ForwardPass, ModelCall
from .history import has_cache
from .layout import Layout
from .verify import Check, Pads, TrialPass

_REAL_COLUMNS, _PAD_COLUMNS = 3, 5


def may_be_short(call: ModelCall, layout: Layout) -> bool:
    """Return True for a call with no backward, hook or cache, whose attention can stay packed."""
    return layout.by_sequence and not (
        call.has_backward or call.survey.hooked or has_cache(call.args, call.kwargs)
    )


def try_short_rows(check: Check, found: Found, layout: Layout) -> frozenset[str] | None:
    """Return the outputs whose pads are not the padded model's, or None if the rows raise doubt."""
    try:
        call = _short_call(check.call, found, layout)
        packed = TrialPass(check, packs=True, short=call)
        if packed.state or not packed.has_kept_padding_apart():
            return None
        plain = TrialPass(check, packs=False, short=call)
        if plain.state or not check.agree(plain, packed):
            return None
    except Exception as error:  # The model may not run on these rows at all.
        if is_out_of_memory(error):
            raise
        return None
    differing = set()
    for path, (x, where) in packed.outputs.items():
        if where is None:
            continue
        pads = skipped_pads(x.shape, *where)
        if not x.is_floating_point():  # Its pads may agree by chance.
            return None
        if differences(x, plain.outputs[path].value, check.loose).any():
            differing.add(path)
        elif x[pads].any():
            return None
    return frozenset(differing)


def has_changed(check: Check) -> bool:
    """Return True if the model or the arguments differ from the check's copies of them."""
    call = check.call
    arguments = tensors_of(check.arguments), tensors_of((call.args, call.kwargs))
    return bool(changes(check.state, state_of(call.module)) or changes(*arguments))


def pads_of(real: ForwardPass, result: Any, differing: frozenset[str]) -> dict[str, Pads]:
    """Return the pads of each output of the real pass, with real tokens as their other values."""
    found = {}
    for path, (x, where) in outputs_of(result, real.unpacked).items():
        if where is not None:
            other = where[0].with_real_tokens_on_pads(x, where[1])
            found[path] = Pads(skipped_pads(x.shape, *where), other, path not in differing)
    return found


def _short_call(call: ModelCall, found: Found, layout: Layout) -> ModelCall:
    """Cut a call to its most padded row and its longest, at a few real and padded columns."""
    rows = torch.stack([layout.skipped.sum(1).argmax(), layout.real.sum(1).argmax()])
    real, pads = (mask[rows[0]].nonzero()[:, 0] for mask in (layout.real, layout.skipped))
    columns = torch.cat([real[:_REAL_COLUMNS], pads[:_PAD_COLUMNS]]).sort().values

    def cut(path: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x is found.mask and x.ndim == 1:
            return layout.real[rows][:, columns].sum(1).to(x.dtype)
        if found.time_first and x is not found.mask and x.shape[:2] == found.tokens.shape[:2]:
            return x[columns][:, rows]
        x = x[rows] if x.shape[:1] == (layout.batch,) else x
        return x[:, columns] if x.shape[1:2] == (layout.width,) else x

    args, kwargs = map_values(cut, (call.args, call.kwargs))
    # The layer learns from the shapes that it sees, so these go to a copy.
    short = ModelCall(copy.copy(call.layer), call.history, call.module, args, kwargs)
    short.fewest_pads = 0
    return short

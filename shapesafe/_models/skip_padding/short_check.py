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
from torch import Tensor, nn

from ..._runtime.model_copy import has_storage
from ..._runtime.trees import map_values, tensors_of
from ..._runtime.trial import Trial, is_out_of_memory
from ..find_mask import MaskedTokens
from ..wrap import drop_layers
from .compare import changes, differences, first_difference, has_values, outputs_of, state_of
from .forward_pass import ForwardPass, ModelCall
from .history import has_cache
from .layout import Layout, spread
from .verify import Check, Pads, TrialPass, is_inverted, packing_tolerance, rounding_of

_REAL_COLUMNS, _PAD_COLUMNS = 3, 5


def may_be_short(call: ModelCall, layout: Layout) -> bool:
    """Return True for a call with no backward, hook or cache, whose attention can stay packed."""
    return layout.by_sequence and not (
        call.has_backward or call.survey.hooked or has_cache(call.args, call.kwargs)
    )


class ShortCheck:
    """Notes the model's state and the arguments before a real pass, which it judges afterwards."""

    def __init__(self, call: ModelCall, device: torch.device) -> None:
        self._call, self._device = call, device
        self._state = {path: _copied(path, x) for path, x in state_of(call.module).items()}
        self._arguments = map_values(_copied, (call.args, call.kwargs))

    def try_short_rows(self, found: MaskedTokens, layout: Layout) -> frozenset[str] | None:
        """Return the outputs whose pads are not the padded model's, or None in case of doubt."""
        try:
            call, trial = _short_call(self._call, found, layout), Trial(self._call.module)
            drop_layers(trial.model)  # The call is inside the model's own layers already.
            packed, plain = TrialPass(call, packs=True), TrialPass(call, packs=False)
            packed.run_in(trial, (call.args, call.kwargs))
            if not packed.has_kept_padding_apart():
                return None
            plain.run_in(trial, (call.args, call.kwargs))
            if changes(self._state, state_of(trial.model)):
                return None
            tolerance = packing_tolerance(rounding_of(self._call.survey.weights, self._device))
            return _differing_pads(plain, packed, tolerance)
        except Exception as error:  # The model may not run on these rows at all.
            if is_out_of_memory(error):
                raise
            return None

    def has_changed(self) -> bool:
        """Return True if the real pass has changed the model's state, or an argument."""
        call = self._call
        arguments = tensors_of(self._arguments), tensors_of((call.args, call.kwargs))
        return bool(changes(self._state, state_of(call.module)) or changes(*arguments))

    def full_check(self) -> Check:
        """Return the full check of the call, with its arguments as they were."""
        return Check(self._call, self._arguments, self._device)


def pads_of(real: ForwardPass, result: object, differing: frozenset[str]) -> dict[str, Pads]:
    """Return the pads of each output of the real pass, with real tokens as their other values."""
    pads = {}
    for path, (x, where) in outputs_of(result, real.unpacked).items():
        if where is not None:
            layout, places = where
            other = layout.with_real_tokens_on_pads(x, places)
            pads[path] = Pads(spread(layout.skipped, places, x.shape), other, path not in differing)
    return pads


def _copied(path: str, x: Any) -> object:
    is_data = has_storage(x) and not isinstance(x, nn.Parameter)
    return x.detach().clone() if is_data else x


def _differing_pads(plain: TrialPass, packed: TrialPass, tolerance: float) -> frozenset[str] | None:
    """Return the outputs that differ on their pads alone. Each other must have zeros there."""
    if first_difference(plain.outputs, packed.outputs, packed.layouts, tolerance) is not None:
        return None
    if not has_values(plain.outputs) or is_inverted(plain, packed):
        return None
    differing = set()
    for path, (x, where) in packed.outputs.items():
        if where is None:
            continue
        if not x.is_floating_point():  # Its pads may agree by chance.
            return None
        if differences(x, plain.outputs[path].value, tolerance).any():
            differing.add(path)
        elif x[spread(where[0].skipped, where[1], x.shape)].any():
            return None
    return frozenset(differing)


def _short_call(call: ModelCall, found: MaskedTokens, layout: Layout) -> ModelCall:
    """Cut a call to its most padded row and its longest, at a few real and padded columns."""
    rows = torch.stack([layout.skipped.sum(1).argmax(), layout.real.sum(1).argmax()])
    real, pads = (mask[rows[0]].nonzero()[:, 0] for mask in (layout.real, layout.skipped))
    columns = torch.cat([real[:_REAL_COLUMNS], pads[:_PAD_COLUMNS]]).sort().values

    def cut(path: str, x: object) -> object:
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

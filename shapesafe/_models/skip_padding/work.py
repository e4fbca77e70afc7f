"""Measures how much of one call's work `skip_padding` skips, for `explain`."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private import dispatch
from ..._runtime.torch_private.modules import compiled_original, is_compiled
from ..._runtime.trees import Args, Kwargs, nested
from ..._runtime.trial import Trial
from .history import History, Survey
from .layer import skip_layers
from .verify import NoDropout, no_collectives

# By name: the argument whose last axis is summed over.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")


def work_skipped(model: nn.Module, args: Args, kwargs: Kwargs) -> str | None:
    """Say what share of this call's work `skip_padding` skips, or why it skips none.

    It returns None if the model is not under `skip_padding`. It runs only copies of the model.
    """
    if not skip_layers(model.modules()):
        return None
    if any(skip_layers(compiled_original(m).modules()) for m in model.modules() if is_compiled(m)):
        return "skip_padding skips no work in this call: compiled code runs padded."
    trial = Trial(model)
    histories = _give_own_histories(trial.model, model)

    def multiplications(*modes: NoDropout) -> int:
        given, named = trial.copy((args, kwargs))
        count = _Multiplications()
        trial.run(lambda: trial.model(*given, **named), no_collectives(), count, *modes)
        return count.total

    multiplications()  # This call is checked, so its count is too high.
    outcomes = [outcome for history in histories for outcome in history.outcomes or ()]
    if None not in outcomes:
        why = outcomes[0] if outcomes else "it does not reach a module that was given to it"
        return f"skip_padding skips no work in this call: {why}."
    for history in histories:
        history.check = False
    packed = multiplications()
    for history in histories:
        history.outcomes = None  # Like any other trial, it now runs padded.
    padded = multiplications(NoDropout())  # A mode keeps torch off its fused layers.
    share = 1 - packed / max(padded, packed, 1)
    return f"skip_padding skips {share:.0%} of the multiplications in this call."


def _give_own_histories(copy: nn.Module, model: nn.Module) -> list[History]:
    """Give the copy's layers histories that record outcomes, and know only the model's refusals."""
    hooks = Survey(model).kind_of_hooks()  # The copy has none of these.
    histories: dict[History, History] = {}
    for layer in skip_layers(copy.modules()):
        old = layer.owner
        if old not in histories:
            new = histories[old] = History(old.mask, old.check, old.weights, old.modules)
            new.outcomes, refusals = [], [*old.refused.items()]
            new.refused = {(kind, None): why for (kind, of), why in refusals if of in (None, hooks)}
        layer.owner = histories[old]
    return list(histories.values())


class _Multiplications(dispatch.QuietMode):
    """Counts the multiplications of matrix products, attention, convolutions and RNNs."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:
        if torch.is_inference_mode_enabled() and dispatch.is_composite(func):
            with self:  # Autograd has not taken it apart.
                return func.decompose(*args, **kwargs)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if name in _PRODUCTS:
            self.total += result.numel() * args[_PRODUCTS[name]].shape[-1]
        elif name.startswith("_scaled_dot_product"):
            self.total += 2 * args[0].numel() * args[1].shape[-2]
        elif name == "convolution":
            self.total += result.numel() * args[1][0].numel()
        elif name in _RNNS:
            weights = sum(x.numel() for x in nested(Tensor, args[1:3]) if x.ndim == 2)
            self.total += args[0].numel() // args[0].shape[-1] * weights
        return result

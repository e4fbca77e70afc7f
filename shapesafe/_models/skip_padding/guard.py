"""Raises in backward if a stand-in gets a gradient, since the loss then depends on the padding."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..._runtime.torch_private.autograd import after_backward, base_of
from .history import History, Passed
from .layout import Layout, Places, Shape

# A softmax over a bias of -100 leaves less than this, and means to leave nothing.
_NOTHING = 1e-30
# A softmax that is masked and normalised again leaves about 1e-7 of the largest gradient.
_ROUNDING = 1e-5
# In half precision it leaves up to this many units of rounding, summed over a row's pads.
_HALF_UNITS = 32

LEFT_PADDING = (
    "Under left padding, a causal loss predicts each row's first real token from a pad: set that "
    "label to -100 too"
)


class BackwardGuard:
    """Watches one batch. It decides at the end of backward, and waits for a GPU only there."""

    def __init__(self, history: History, passed: dict[Hashable, Passed]) -> None:
        self._history, self._passed = history, passed
        self._shares: list[Tensor] = []  # Of each tensor's largest gradient, on its stand-ins.
        self._has_gradients, self._precision = False, 0.0
        # The check has just shown that no value depends on the padding. So what little gradient
        # reaches it now is rounding, and a model that shows none is held to none from then on.
        self._follows_check = history.backward_passes == history.checked_after

    def watch(self, layout: Layout, data: Tensor, places: Places, shape: Shape) -> None:
        """Have backward note the largest gradient on the stand-ins of this packed data."""

        def note(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            self._has_gradients = True
            after_backward(self._decide)
            gradient = gradient.detach()
            if gradient.itemsize == 2:
                self._precision = torch.finfo(gradient.dtype).eps
            rows = layout.at_stand_ins(gradient, places, shape)
            if rows.is_cpu and not rows.any():  # Elsewhere, to ask would wait for the device.
                return
            # An overflow under loss scaling spreads NaN everywhere, and is no sign of this.
            largest = rows.nan_to_num_(0, 0, 0).abs_().max().float()
            scale = gradient.amax().abs().float().clamp_min(_NOTHING)
            self._shares.append((largest - _NOTHING) / scale)

        # A hook on a view is lost when the view is changed in place.
        base = base_of(data)
        is_all = data.is_contiguous() and base.is_contiguous() and base.numel() == data.numel()
        (base if is_all else data).register_hook(note)

    def _decide(self) -> None:
        history, shares, self._shares = self._history, self._shares, []
        if not self._has_gradients:
            return
        self._has_gradients = False
        history.backward_passes += 1
        for passed in self._passed.values():
            passed.is_trained = True
        if not shares:
            return
        share = float(torch.stack([x.to(shares[0].device) for x in shares]).max())
        if self._follows_check and _ROUNDING < share <= _HALF_UNITS * self._precision:
            history.rounding = max(history.rounding, self._precision)
        if share > max(_ROUNDING, _HALF_UNITS * history.rounding):
            raise RuntimeError(
                "skip_padding: the loss depends on the padding, which was not computed, so this "
                "backward pass gave wrong gradients. Do not step with them.\n"
                "Usually the loss is not masked, or labels on padding are not -100. Otherwise a "
                "layer has begun to read its padding, as a convolution or a mean with no mask "
                "does. Mask scores before a softmax, not after it.\n"
                f"{LEFT_PADDING}.\n"
                "Mask those positions, or run the model padded with shapesafe.unpatch(model)."
            )

"""Tracks the forward pass that a thread is in, and reads each of its masks into a layout.

A model's own code calls its submodules, so their layers find the pass through the thread.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.autograd import is_in_custom_forward
from ..._runtime.torch_private.tracing import function_mode_is_active, is_recording
from ..find_mask import Found, may_be_a_pattern, real_tokens
from ..wrap import Layer
from .history import History, Survey
from .layout import Layout
from .packed_tensor import ordinary
from .rules import Args, Kwargs
from .tokens import Batch, Tokens

_FEWEST_PADS, _LEAST_PADDING = 50, 0.1
# Estimates for a fast GPU, which no card has confirmed. The saved work must be twice the host's
# cost.
_FLOPS_BY_ITEMSIZE = {2: 400e12, 4: 50e12}
_HOST_SECONDS_A_MODULE = 2 * 60e-6
_LITTLE_PADDING = (
    f"its batches have too little padding: under {_LEAST_PADDING:.0%}, or under {_FEWEST_PADS} pads"
)


class ModelCall:
    """Holds one call of a model, which the real pass and those of its check share.

    In `generate()`, or in a checkpoint's second pass, the module may be a submodule.
    """

    def __init__(
        self, layer: Layer, history: History, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        self.layer, self.history = layer, history
        self.module, self.args, self.kwargs = module, args, kwargs
        self.needs_grad = torch.is_grad_enabled()
        self.has_backward = self.needs_grad or is_in_custom_forward()
        self.allows_fast_path = not function_mode_is_active()  # Torch's own fused layers.
        self.returned: set[Hashable] = set()  # See `Batch.returned`.
        self.why_not: str | None = None  # Why a mask that was found saved nothing.
        self._layouts: dict[Hashable, tuple[Layout | None, Tensor]] = {}

    @functools.cached_property
    def survey(self) -> Survey:
        return Survey(self.module)

    def layout_for(self, found: Found, may_be_square: bool) -> Layout | None:
        """Return a mask's layout, or None where packing would not pay. Each is read once."""
        batch, width = found.sizes
        if found.tokens.is_meta or is_recording():
            return self.decline("its tokens have no values, or are being traced")
        if batch * width <= _FEWEST_PADS:
            return self.decline(_LITTLE_PADDING)
        key = id(found.mask), found.name, batch, width
        if key not in self._layouts:
            self._layouts[key] = self._new_layout(found, may_be_square), found.mask
        return self._layouts[key][0]

    def decline(self, why: str) -> Any:
        """Note why some tokens stay padded, and return None."""
        self.why_not = self.why_not or why
        return None

    def _new_layout(self, found: Found, may_be_square: bool) -> Layout | None:
        device, slots = found.tokens.device, found.sizes[0] * found.sizes[1]
        too_fast = f"on {device.type}, its padding takes less time than skipping it would"
        if not self._pays(slots, device):
            return self.decline(too_fast)
        if (real := real_tokens(found._replace(mask=ordinary(found.mask)))) is None:
            return self.decline(f"the values of its `{found.name}` do not mark padding")
        pads = slots - int(real.count_nonzero())
        if pads < max(_FEWEST_PADS, _LEAST_PADDING * slots):
            return self.decline(_LITTLE_PADDING)
        if not self._pays(pads, device):
            return self.decline(too_fast)
        if not may_be_square and may_be_a_pattern(found, real):
            return self.decline(f"its `{found.name}` is square, and may be a causal mask")
        layout = Layout(real, device)
        return layout if layout.count < slots else self.decline(_LITTLE_PADDING)

    def _pays(self, pads: int, device: torch.device) -> bool:
        if device.type == "cpu":
            return True
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        is_half = torch.is_autocast_enabled(device.type) or any(
            x.itemsize < 4 for x in self.survey.weights[:1]
        )
        saved = 2 * self.history.weights * pads / _FLOPS_BY_ITEMSIZE[2 if is_half else 4]
        return saved > self.history.modules * _HOST_SECONDS_A_MODULE


class ForwardPass:
    """Runs a call once. `layer.RealPass` does it for the caller, and `verify._Pass` for a check."""

    is_trial = False

    def __init__(self, call: ModelCall) -> None:
        self.call = call

    def run(
        self, module: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Make this the thread's pass, and enter the call's layer, which then runs its stages."""
        outer = thread.current
        try:
            try:
                thread.current = self
                return self.call.layer.run(module, forward, args, kwargs)
            finally:
                thread.current = outer
        finally:
            thread.current = outer  # Ctrl-C may have stopped the first.

    def batch_for(self, site: str, found: Found, layout: Layout) -> Batch | None:
        """Return the batch to pack these tokens in, at the module named `site`, or None."""
        raise NotImplementedError

    def unpack(self, site: str, tokens: Tokens) -> Tensor:
        """Return the ordinary tensor that the module named `site` gives its caller."""
        if tokens.was_read and tokens.data.requires_grad:
            self.call.returned.add(tokens.origin)
        return tokens.padded()


class _Thread(threading.local):
    current: ForwardPass | None = None


thread = _Thread()

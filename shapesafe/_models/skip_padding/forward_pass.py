"""Tracks the forward pass that a thread is in, and reads each of its masks into a layout.

A model's own code calls its submodules, so their layers find the pass through the thread.
"""

import functools
import math
import threading
import time
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private.autograd import is_in_custom_forward
from ..._runtime.torch_private.dispatch import modes_lifted
from ..._runtime.torch_private.tracing import function_mode_is_active, is_recording
from ..._runtime.trees import Args, Function, Kwargs
from ..find_mask import MaskedTokens, may_be_a_pattern, real_tokens
from ..wrap import Layer, call_with
from .history import History, Survey
from .layout import Layout, Places
from .packed_tensor import ordinary
from .tokens import Batch, Tokens

_FEWEST_PADS, _LEAST_PADDING = 50, 0.1
_ALWAYS_PAYS = ("cpu",)  # There, the host and the device are one.
# Elsewhere the saved time must be twice the host's cost. That is an estimate: no GPU has shown it.
_HOST_SECONDS_A_MODULE = 2 * 60e-6
_TIMED_SIZE, _TIMED_SECONDS = 2048, 0.005
_LITTLE_PADDING = (
    f"its batches have too little padding: under {_LEAST_PADDING:.0%}, or under {_FEWEST_PADS} pads"
)


class ModelCall:
    """Holds one call of a model, which the real pass and those of its check share.

    In `generate()`, or in a checkpoint's second pass, the module may be a submodule.
    """

    fewest_pads = _FEWEST_PADS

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
        self.is_too_small = False  # Whether the device is too fast to gain on any of its padding.
        self._layouts: dict[Hashable, tuple[Layout | None, Tensor]] = {}

    @functools.cached_property
    def survey(self) -> Survey:
        return Survey(self.module)

    def layout_for(self, found: MaskedTokens, may_be_square: bool) -> Layout | None:
        """Return a mask's layout, or None where packing would not pay. Each is read once."""
        batch, width = found.sizes
        if found.tokens.is_meta or is_recording():
            return self.decline("its tokens have no values, or are being traced")
        if batch * width <= self.fewest_pads:
            return self.decline(_LITTLE_PADDING)
        key = id(found.mask), found.name, batch, width
        if key not in self._layouts:
            self._layouts[key] = self._new_layout(found, may_be_square), found.mask
        return self._layouts[key][0]

    def decline(self, why: str) -> Any:
        """Note why some tokens stay padded, and return None."""
        self.why_not = self.why_not or why
        return None

    def _new_layout(self, found: MaskedTokens, may_be_square: bool) -> Layout | None:
        device, slots = found.tokens.device, found.sizes[0] * found.sizes[1]
        too_fast = f"on {device.type}, its padding takes less time than skipping it would"
        if not self._pays(slots, device):
            is_whole_call = any(x is found.tokens for x in (*self.args, *self.kwargs.values()))
            # A checkpoint's second pass needs each module's own decision.
            self.is_too_small = is_whole_call and not self.has_backward
            return self.decline(too_fast)
        if (real := real_tokens(found._replace(mask=ordinary(found.mask)))) is None:
            return self.decline(f"the values of its `{found.name}` do not mark padding")
        pads = slots - int(real.count_nonzero())
        if pads < max(self.fewest_pads, _LEAST_PADDING * slots):
            return self.decline(_LITTLE_PADDING)
        if not self._pays(pads, device):
            return self.decline(too_fast)
        if not may_be_square and may_be_a_pattern(found, real):
            return self.decline(f"its `{found.name}` is square, and may be a causal mask")
        layout = Layout(real, device)
        return layout if layout.count < slots else self.decline(_LITTLE_PADDING)

    def _pays(self, pads: int, device: torch.device) -> bool:
        """Return True if skipping this many pads saves the device more than it costs the host."""
        if device.type in _ALWAYS_PAYS:
            return True
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        weights = (x.dtype for x in self.module.parameters() if x.is_floating_point())
        dtype = next((each for each in weights if each.itemsize > 1), torch.float32)
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        # Backward does twice the arithmetic of forward, in about as many operators.
        on_device, on_host = (3, 2) if self.has_backward else (1, 1)
        saved = on_device * 2 * self.history.weights * pads / flops_of(device, dtype)
        return saved > on_host * self.history.modules * _HOST_SECONDS_A_MODULE


@functools.cache
def flops_of(device: torch.device, dtype: torch.dtype) -> float:
    """Time matrix products on a device, once, and return its operations a second.

    The result is a power of two, so that one run of a program seldom decides unlike the next.
    """

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.mm(x, x, out=product)
        product[0, 0].item()  # It waits for the device.
        return time.perf_counter() - start

    with modes_lifted(object):
        x = torch.full((_TIMED_SIZE, _TIMED_SIZE), 0.1, dtype=dtype, device=device)
        product, count = torch.empty_like(x), 1
        seconds_for(1)  # It waits for earlier work, and loads the kernel.
        while (seconds := seconds_for(count)) < _TIMED_SECONDS:
            count *= 4
    return 2.0 ** round(math.log2(2 * _TIMED_SIZE**3 * count / seconds))


class ForwardPass:
    """Runs a call once: as a `layer.RealPass` for the caller, or as a `verify.TrialPass`."""

    is_trial = False

    def __init__(self, call: ModelCall) -> None:
        self.call = call
        self.batches: list[Batch] = []
        # In a check: where the batch and the time are in each tensor that was unpacked, by its id.
        self.unpacked: dict[int, tuple[Layout, Places]] = {}
        self.held: list[Tensor] = []  # So that no other tensor gets one of those ids.

    def run(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> object:
        """Make this the thread's pass, and enter the call's layer, which then runs its stages."""
        return call_with(thread, self, self.call.layer.run, module, forward, args, kwargs)

    def batch_for(self, site: str, found: MaskedTokens, layout: Layout) -> Batch | None:
        """Return the batch to pack these tokens in, at the module named `site`, or None."""
        raise NotImplementedError

    def unpack(self, layer: Layer, tokens: Tokens) -> Tensor:
        """Return the ordinary tensor that the module under `layer` gives its caller."""
        if tokens.was_read and tokens.data.requires_grad:
            self.call.returned.add(tokens.origin)
        # What leaves a submodule goes on through the model's code.
        padded = tokens.padded_cached() if layer is self.call.layer else tokens.padded()
        if tokens.batch.alive is not None:
            self.held.append(padded)
            self.unpacked[id(padded)] = tokens.batch.layout, tokens.places
        return padded

    def has_kept_padding_apart(self) -> bool:
        """Return True if this pass packed one batch, whose stand-ins only rules have seen."""
        if len(self.batches) != 1 or (batch := self.batches[0]).is_exposed:
            return False
        return not any(ref() is not None for ref in batch.alive or ()) and all(
            writes == batch.layout.writes and torch.equal(view, values)
            for view, values, writes in batch.first_columns
        )


class _Thread(threading.local):
    current: ForwardPass | None = None


thread = _Thread()

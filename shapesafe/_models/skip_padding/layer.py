"""The layer that `skip_padding` puts on a model, and on each submodule that takes a mask."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._runtime.torch_private.autograd import is_in_backward, is_in_custom_forward
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import map_values
from ..._runtime.trial import is_in_trial
from ..find_mask import Found, by_function, by_name, misfit
from ..wrap import Order
from . import passes
from .call import Call, Skipping
from .fast_path import with_zeros, zeroed_padding
from .packed import Packed, as_tensor, tokens_of
from .places import leading_places
from .tokens import Tokens

_OUTSIDE = (
    "its submodules are called from another method, and it skips only inside a call of the model "
    "that it was given.\nCall the model itself, or pass that submodule to skip_padding"
)


@dataclass(eq=False)
class Skipper:
    """Packs the tokens that enter one module. Pickles name this class, and its fields."""

    owner: Skipping
    site: str  # The module's name. The model's own is empty.
    parameters: tuple[str, ...]
    # How to read a batch that is as large as its width: as the last one that was not.
    time_first: bool = False
    has_seen_rectangle: bool = False
    was_given: bool = False  # Whether this submodule was itself passed to `skip_padding` before.
    order = Order.SKIP_PADDING
    is_optional = True

    @property
    def is_model(self) -> bool:
        return self.was_given or not self.site

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_compiling():
            return inner(*args, **kwargs)
        owner, current = self.owner, passes.thread.current
        if current is not None and current.owner is owner:
            return self._enter(module, inner, args, kwargs)
        if is_in_trial() or is_recording():
            return inner(*args, **kwargs)
        if not (self.is_model or is_in_backward() or _is_in_generate()):
            return self._run_padded(module, inner, args, kwargs)
        call = Call(owner, module, self._enter, args, kwargs)
        result = call.run(inner)
        if not is_in_backward():
            self._report(call)
        return result

    def _run_padded(
        self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run a submodule that was entered from outside the model, where no check would see it."""
        owner = self.owner
        if self.site in owner.decisions.sites and (
            torch.is_grad_enabled() or is_in_custom_forward()
        ):
            call = Call(owner, module, self._enter, args, kwargs)
            for found in self._find(args, kwargs):
                call.note_padded(self.site, found, self.has_seen_rectangle)
        result = inner(*args, **kwargs)
        owner.outside_site = owner.outside_site or self.site
        if self.site == owner.outside_site:  # One call of a method may enter many modules.
            owner.saved_nothing(module, _OUTSIDE)
        return result

    def _report(self, call: Call) -> None:
        """Warn, once, if the model keeps saving nothing."""
        owner = self.owner
        if call.has_saved:
            owner.idle_calls, owner.has_saved = 0, True
        elif owner.has_warned:
            return
        elif call.why_not is not None:
            owner.saved_nothing(call.module, call.why_not, is_lasting=call.has_packed)
        elif not owner.has_found_mask and self.is_model:
            owner.warn_of_no_mask(call.module)
        elif not _is_in_generate():  # There, each step after the prompt has one token a row.
            owner.saved_nothing(call.module, "its calls have no mask that fits their tokens")

    def _enter(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        current, packed = passes.thread.current, {}
        assert current is not None
        for found in self._find(args, kwargs):
            if id(found.tokens) not in packed and (
                batch := current.batch_for(self.site, found, self.has_seen_rectangle)
            ):
                places = leading_places(found.tokens.shape, found.time_first)
                packed[id(found.tokens)] = as_tensor(
                    Tokens(batch, found.tokens, places, is_whole=True)
                )
        if packed:
            args, kwargs = map_values(
                lambda _, x: packed.get(id(x), x) if isinstance(x, Tensor) else x, (args, kwargs)
            )
        result = inner(*args, **kwargs)
        if isinstance(module, nn.TransformerEncoder) and current.allows_fast_path:
            has_left_path = current.is_trial or Packed in map(type, (*args, *kwargs.values()))
            if has_left_path and (padding := zeroed_padding(module, args, kwargs)) is not None:
                result = with_zeros(module, result, padding)
        if not packed:
            return result
        batches = [x.tokens.batch for x in packed.values()]

        def ordinary(path: str, x: Any) -> Any:
            is_ours = type(x) is Packed and x.tokens.batch in batches
            return current.leaving(tokens_of(x)) if is_ours else x

        return map_values(ordinary, result)

    def _find(self, args: Any, kwargs: Any) -> list[Found]:
        owner = self.owner
        if owner.mask is None or self.site:
            masks = by_name(self.parameters, args, kwargs, self.time_first)
        else:
            owner.has_found_mask = True
            masks = by_function(owner.mask, self.parameters, args, kwargs, self.time_first)
        for found in masks:
            owner.has_found_mask = True
            if found.sizes[0] != found.sizes[1]:
                self.time_first, self.has_seen_rectangle = found.time_first, True
        if not (owner.has_found_mask or owner.has_warned or owner.misfit):
            owner.misfit = misfit(self.parameters, args, kwargs)
        return masks


def _is_in_generate() -> bool:
    """True inside `generate()` of transformers, which calls an encoder by itself."""
    return any(
        frame.f_code.co_name == "generate"
        and frame.f_globals.get("__name__", "").startswith("transformers.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )

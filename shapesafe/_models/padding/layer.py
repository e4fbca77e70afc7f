"""The layer that `skip_padding` puts on a model, and on each submodule that takes a mask."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import map_values
from ..folders import users_line
from . import passes
from .call import Call, Skipping
from .finding import Found, by_function, by_name
from .packed import Packed, as_tensor, tokens_of
from .places import leading_places
from .tokens import Tokens


@dataclass(eq=False)
class Skipper:
    """Pickles name it, and its fields."""

    owner: Skipping
    site: str  # The module's name. The model's own is empty.
    parameters: tuple[str, ...]
    # How to read a batch that is as large as its width: as the last one that was not.
    time_first: bool = False
    has_seen_rectangle: bool = False
    order = 5

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_compiling():
            return inner(*args, **kwargs)
        owner, current = self.owner, passes.thread.current
        if current is not None and current.owner is owner:
            return self._enter(inner, *args, **kwargs)
        result = Call(owner, module, functools.partial(self._enter, inner), args, kwargs).run()
        if not (owner.has_found_mask or owner.has_warned or self.site or is_recording()):
            owner.has_warned = True
            warnings.warn(
                f"skip_padding found no mask in this call of {type(module).__name__}, so it ran "
                "padded. It looks for an attention_mask, lengths or a *padding_mask that fits the "
                "tokens, in the arguments of the model and its submodules. Such a mask must fit "
                "the first two axes of one argument alone.\nPass the mask, or say "
                "where it is: skip_padding(model, mask=lambda tokens, *others: tokens != 0).",
                stacklevel=users_line()[1],
            )
        return result

    def _enter(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
        if not packed:
            return inner(*args, **kwargs)
        batches = [x.tokens.batch for x in packed.values()]

        def ordinary(path: str, x: Any) -> Any:
            is_ours = type(x) is Packed and x.tokens.batch in batches
            return current.leaving(tokens_of(x)) if is_ours else x

        args, kwargs = map_values(
            lambda _, x: packed.get(id(x), x) if isinstance(x, Tensor) else x, (args, kwargs)
        )
        return map_values(ordinary, inner(*args, **kwargs))

    def _find(self, args: Any, kwargs: Any) -> list[Found]:
        owner = self.owner
        if owner.mask is None or self.site:
            masks = by_name(self.parameters, args, kwargs, self.time_first)
        elif is_recording():
            return []
        else:
            owner.has_found_mask = True
            masks = by_function(owner.mask, self.parameters, args, kwargs, self.time_first)
        for found in masks:
            owner.has_found_mask = True
            if found.sizes[0] != found.sizes[1]:
                self.time_first, self.has_seen_rectangle = found.time_first, True
        return masks

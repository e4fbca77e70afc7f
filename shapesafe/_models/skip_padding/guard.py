"""The guard of every backward pass: the stand-ins must get no gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime.torch_private.autograd import after_backward, base_of
from .tokens import Tokens

# A softmax over a bias of -100 leaves less than this, and means to leave nothing.
_NOTHING = 1e-30
# A softmax that is masked and normalised again leaves about 1e-7 of the largest gradient.
_ROUNDING = 1e-5

LEFT_PADDING = (
    "Under left padding, a causal loss predicts each row's first real token from a pad: set that "
    "label to -100 too"
)


class Guard:
    """It decides once, at the end of backward, so that a GPU is waited for only there."""

    def __init__(self, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        self._largest: list[Tensor] = []

    def watch(self, tokens: Tokens) -> None:
        if not tokens.data.requires_grad:
            return
        layout, form = tokens.batch.layout, (tokens.places, tokens.shape)
        # A hook on a view is lost when the view is changed in place.
        watched = base_of(tokens.data) if tokens.data.is_contiguous() else tokens.data

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                rows = layout.at_stand_ins(gradient.detach(), *form)
                # An overflow under loss scaling spreads NaN everywhere, and is no sign of this.
                largest = rows.nan_to_num_(0, 0, 0).abs_().max().float()
                self._largest.append(largest - _ROUNDING * gradient.detach().amax().abs().float())
                after_backward(self._decide)

        (
            watched
            if watched.is_contiguous() and watched.numel() == tokens.data.numel()
            else tokens.data
        ).register_hook(note)

    def _decide(self) -> None:
        largest, self._largest = self._largest, []
        if not largest:
            return
        self._on_backward()
        if torch.stack([x.to(largest[0].device) for x in largest]).max() > _NOTHING:
            raise RuntimeError(
                "skip_padding: the loss depends on the padding, which was not computed, so this "
                "backward pass gave wrong gradients. Do not step with them.\n"
                "Usually the loss is not masked, or labels on padding are not -100. Otherwise a "
                "layer has begun to read its padding, as a convolution or a mean with no mask "
                "does. Mask scores before a softmax, not after it.\n"
                f"{LEFT_PADDING}.\n"
                "Mask those positions, or run the model padded with shapesafe.unpatch(model)."
            )

"""Finds a call's masks by their names, and the tokens that each one describes."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.errors import ShapeError
from .._runtime.trees import Args, Function, Kwargs, tensors_of

Names = tuple[str, ...]  # Of the parameters of `forward`.

_EMBEDDED = "inputs_embeds"  # It takes the place of a first argument that is None.
_GIVEN = "mask="


class MaskedTokens(NamedTuple):
    """Pairs one of a call's masks with the tokens that it describes."""

    name: str  # Of the mask's argument.
    mask: Tensor  # Lengths, or `(batch, time)`.
    tokens: Tensor
    time_first: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the batch size and the width."""
        first, second = self.tokens.shape[:2]
        return (second, first) if self.time_first else (first, second)


def is_mask_name(name: str) -> bool:
    return name in ("attention_mask", "lengths") or name.endswith("padding_mask")


@functools.cache
def masks_among(parameters: Names) -> tuple[tuple[str, list[str]], ...]:
    """Return each mask's name, with the names that its tokens may have.

    `src_key_padding_mask` names `src`, and `key_padding_mask` names `key` or `k`.
    """
    others = [name for name in parameters if "mask" not in name and name != "lengths"]
    pairs = []
    for name in filter(is_mask_name, parameters if others else ()):
        subject = name.partition("_")[0] if name.endswith("_padding_mask") else ""
        named = [other for other in others if other.partition("_")[0] in (subject, subject[:1])]
        pairs.append((name, named[:1] if subject and named else others))
    return tuple(pairs)


def by_name(parameters: Names, args: Args, kwargs: Kwargs, time_first: bool) -> list[MaskedTokens]:
    """Find a call's masks by name. `time_first` settles a batch that is as large as its width."""
    given, found = dict(zip(parameters, args, strict=False), **kwargs), []
    for name, candidates in masks_among(parameters):
        mask = given.get(name)
        if type(mask) is list and name == "lengths":
            mask = torch.tensor(mask, device="cpu") if all(type(n) is int for n in mask) else None
        if not isinstance(mask, Tensor) or mask.ndim != (1 if name == "lengths" else 2):
            continue
        tokens = given.get(candidates[0])
        if tokens is None:
            tokens, candidates = given.get(_EMBEDDED), []
        if isinstance(tokens, Tensor) and _are_tokens(tokens):
            orders = [o for o in (time_first, not time_first) if _fits(mask, tokens, o)]
            if orders and not any(_is_rival(given.get(other), tokens) for other in candidates[1:]):
                found.append(MaskedTokens(name, mask, tokens, orders[0]))
    return found


def misfit(parameters: Names, args: Args, kwargs: Kwargs) -> str | None:
    """Say why `by_name` found nothing in a call that does have a mask."""
    given = dict(zip(parameters, args, strict=False), **kwargs)
    for name, candidates in masks_among(parameters):
        subject = candidates[0] if given.get(_EMBEDDED) is None else _EMBEDDED
        mask, tokens = given.get(name), given.get(subject)
        if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor)) or tokens.is_nested:
            continue
        if _are_tokens(tokens) and (_fits(mask, tokens, False) or _fits(mask, tokens, True)):
            return f"its `{name}` fits another argument as well as `{subject}`"
        return (
            f"its `{name}`, of shape {tuple(mask.shape)}, does not fit the first two axes of its "
            f"tokens `{subject}`, of shape {tuple(tokens.shape)}"
        )
    return None


def _is_rival(other: object, tokens: Tensor) -> bool:
    """Return True for other vectors that the mask may describe, as in cross-attention."""
    if other is tokens or not (isinstance(other, Tensor) and tokens.is_floating_point()):
        return False
    return other.is_floating_point() and other.ndim > 2 and other.shape[:2] == tokens.shape[:2]


def by_function(
    function: Function, parameters: Names, args: Args, kwargs: Kwargs, time_first: bool
) -> list[MaskedTokens]:
    """Call the user's `mask=` function, and match its result to the first tensor argument."""
    given = function(*args, **kwargs)
    if given is None:
        return []
    try:
        mask = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"mask= must give lengths or a (batch, time) mask, not {given!r}."
        ) from error
    in_order = [*args, *(kwargs[name] for name in parameters if name in kwargs), *kwargs.values()]
    tokens = next((x for x in tensors_of(in_order).values() if x.ndim > 1 and x is not mask), None)
    for order in time_first, not time_first:
        if tokens is not None and _fits(mask, tokens, order):
            found = MaskedTokens(_GIVEN, mask, tokens, order)
            if mask.ndim == 2 or not len(mask) or int(mask.max()) <= found.sizes[1]:
                return [found]
    seen = (
        f"lengths of up to {int(mask.max())} for a batch of {len(mask)}"
        if mask.ndim == 1 and len(mask)
        else f"shape {tuple(mask.shape)}"
    )
    subject = "there is none" if tokens is None else f"it has shape {tuple(tokens.shape)}"
    raise ShapeError(
        f"mask= gave {seen}, which does not fit the tokens. Those are forward's first tensor with "
        f"two axes or more, and {subject}.\nGive one length for each sequence, or a (batch, time) "
        "mask that is True on real tokens. The batch and the time must be the tokens' first two "
        "axes. If they are not, call skip_padding on the submodule where they are."
    )


def real_tokens(found: MaskedTokens) -> Tensor | None:
    """Return a bool `(batch, time)` on the host, or None if the values are not those of a mask."""
    mask, width = found.mask.detach().cpu(), found.sizes[1]
    if mask.ndim == 1:
        is_valid = not mask.is_floating_point() and mask.dtype != torch.bool
        is_valid = is_valid and int(mask.min()) >= 0 and int(mask.max()) <= width
        real = torch.arange(width, device="cpu") < mask[:, None]
    elif mask.dtype == torch.bool:
        is_valid, real = True, ~mask if found.name.endswith("padding_mask") else mask
    elif found.name.endswith("padding_mask"):  # Torch's layers hand it on as 0 and -inf.
        real = mask == 0
        is_valid = bool((real | (mask == 1) | (mask.float() < -1000)).all())
    else:
        real = mask != 0
        is_valid = torch.equal(real.to(mask.dtype), mask)
    if not is_valid and found.name == _GIVEN:
        raise ShapeError(
            "mask= must give whole lengths from 0 to the width, or a mask of 0 and 1 in which 1 is "
            f"a real token. It gave {mask.dtype} values from {mask.min().item()} to "
            f"{mask.max().item()}. For token ids, give ids != pad_id."
        )
    return real if is_valid else None


def may_be_a_pattern(found: MaskedTokens, real: Tensor) -> bool:
    """Return True for a square `attention_mask` with a full diagonal, which may be causal."""
    is_square = len(real) == real.shape[1]
    return found.name == "attention_mask" and is_square and bool(real.diagonal().all())


def _are_tokens(x: Tensor) -> bool:
    """Return True for ids or vectors. Raw samples are neither: their frames get their own mask."""
    return x.layout == torch.strided and not x.is_nested and x.ndim > 1 + x.is_floating_point()


def _fits(mask: Tensor, tokens: Tensor, time_first: bool) -> bool:
    first, second = tokens.shape[:2]
    batch, width = (second, first) if time_first else (first, second)
    return mask.shape in ((batch,), (batch, width))

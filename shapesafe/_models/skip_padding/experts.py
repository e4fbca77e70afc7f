"""Runs the experts of a mixture on the kept tokens alone.

They sort and gather their tokens, which no rule could follow. But each row of their result depends
on that row of their arguments alone, so they can be given fewer rows. The check confirms it.
"""

from torch import Tensor

from ..._runtime.trees import Args, Function, Kwargs
from .layout import RunPadded
from .packed_tensor import Packed, as_tensor, tokens_of
from .rules import projected

# The parameters of `forward` that the mixtures of transformers share. Each has a row for a token.
EXPERTS_PARAMETERS = ("hidden_states", "top_k_index", "top_k_weights")


def run_experts(forward: Function, args: Args, kwargs: Kwargs) -> object:
    """Call the experts with ordinary tensors of packed rows, if all their arguments are packed."""
    given = [*args, *kwargs.values()]
    if not given or any(type(x) is not Packed for x in given):
        return forward(*args, **kwargs)
    tokens = [tokens_of(x) for x in given]
    lead, count = tokens[0], tokens[0].batch.layout.count
    for x in tokens:
        are_rows = x.data.shape[:-1] == (count,) and x.places[0].axis == -2
        is_like_lead = x.batch is lead.batch and x.places == lead.places
        if x.is_still_padded or not (are_rows and is_like_lead):
            return forward(*args, **kwargs)
    lead.batch.is_exposed = True
    rows = [x.packed() for x in tokens]
    result = forward(*rows[: len(args)], **dict(zip(kwargs, rows[len(args) :], strict=True)))
    if not isinstance(result, Tensor) or result.shape[:-1] != (count,):
        raise RunPadded("has experts that do not return one row for each token")
    return as_tensor(projected(lead, result))

"""Traces the conversions of a checkpoint's tensors: the user's own, and the model's library's."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.text import printable, some
from ..deferred.session import recording
from ..errors import MaterializeError
from ..options import Convert
from ..plan.keys import scales_of, with_scales
from ..plan.plan import Plan, Source
from ..plan.routing import find_routes
from .lazy import lazy_tensor, source_of


def trace_users_conversion(seeds: torch.Generator, plan: Plan, convert: Convert) -> Plan:
    # The prefix is not yet known. So a scale stays apart if an fp8 layer of the model has its like.
    names = plan.inventory.saved_names()
    fp8 = {name.rpartition(".")[0] for name, slot in names.items() if slot.dtype.itemsize == 1}
    leaves = {name.rpartition(".")[2] for name in names if name.rpartition(".")[0] in fp8}
    apart = {name for name in plan.renamed if name.rpartition(".")[2] in leaves}
    sources = with_scales(plan.renamed, scales_of(plan), apart)
    return plan._replace(renamed=MappingProxyType(_traced("convert", convert, sources, seeds)))


def trace_library_conversions(seeds: torch.Generator, plan: Plan, filled: int) -> Plan:
    """Only where that gives more tensors a value than the `filled` that the plain keys do."""
    routes = find_routes(plan, filled)
    if routes is None:
        return plan
    sources = dict(routes.others)
    for route in routes.routes:
        if route.convert is None:
            new = {route.target: route.inputs[0]}
        else:
            inputs = {source.name: source for source in route.inputs}
            new = _traced(
                f"The conversion of {some(list(inputs), 2)}", route.convert, inputs, seeds
            )
        sources |= {name: source._replace(name=name) for name, source in new.items()}
    return plan._replace(prefix=routes.prefix, sources=MappingProxyType(sources))


def _traced(
    what: str, convert: Callable[..., Any], sources: Mapping[str, Source], seeds: torch.Generator
) -> dict[str, Source]:
    tensors = {name: lazy_tensor(source) for name, source in sources.items()}
    try:
        with recording(seeds, watched=False):
            result = convert(tensors)
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        raise MaterializeError(f"{what} raised {type(error).__name__}: {error}") from error
    if not isinstance(result, Mapping):
        raise TypeError(f"{what} must return a dict of tensors, not {type(result).__name__}.")
    converted = {}
    for name, tensor in result.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise TypeError(
                f"{what} must return tensors by name, but gave a {type(tensor).__name__} for "
                f"{printable(repr(name))}. To drop a key, leave it out."
            )
        if (source := source_of(tensor)) is None:
            raise MaterializeError(
                f"{what} left '{printable(name)}' wholly or partly uninitialised, as torch.empty "
                "does. Write all of it."
            )
        converted[name] = source._replace(name=name)
    return converted

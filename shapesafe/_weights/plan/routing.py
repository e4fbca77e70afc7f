"""Finds the prefix under which the model's libraries would load the most of a checkpoint."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import MaterializeError
from ..model.slots import Slot
from .keys import apply_prefix, count_filled, scales_of, with_scales
from .plan import Plan, Prefix, Source
from .prefixes import RIVAL_SHARE, refuse_rivals
from .spellings import unwrapped

_DEEPEST_PREFIX, _MOST_PREFIXES = 4, 12


class Route(NamedTuple):
    target: str
    inputs: list[Source]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None


class Routes(NamedTuple):
    prefix: Prefix
    routes: list[Route]
    others: dict[str, Source]  # What no rule took.
    filled: int  # How many slots get a value.


def find_routes(plan: Plan, filled: int) -> Routes | None:
    """None unless they fill more slots than the keys do as they are, which is `filled`."""
    saved = [slot for slot in plan.inventory.slots if slot.is_saved]
    names = {unwrapped(name): slot for name, slot in plan.inventory.saved_names().items()}
    found = []
    for prefix in _candidates(plan, len(saved)):
        found.append(_routes_under(plan, prefix, names))
        if not prefix.text and found[-1].filled >= len(saved):
            break
    best = max(found, key=lambda routes: routes.filled)
    if best.filled <= filled:
        return None
    rivals = [x for x in found if x.filled >= RIVAL_SHARE * best.filled and _are_apart(x, best)]
    if best.prefix.text and rivals:
        refuse_rivals({x.prefix: x.filled for x in (best, *rivals)}, best.prefix, len(saved))
    return best


def apply_prefix_or_rules(plan: Plan) -> Plan:
    """Apply the prefix. Where two fit, as CLIP's towers do, the library's own rules may choose."""
    try:
        return apply_prefix(plan)
    except MaterializeError:
        bare = plan._replace(options=plan.options._replace(prefix=""))
        routes = find_routes(bare, 0)
        if routes is None or routes.filled < sum(x.is_saved for x in plan.inventory.slots):
            raise
        rest = set(routes.others)
        for library in plan.libraries:
            rest -= library.other_tasks(unwrapped(library.prefix), rest, ())
            rest -= library.may_be_unused(rest)
        if rest:  # It is a second copy of the model, and not another tower.
            raise
        return apply_prefix(bare)


def _are_apart(a: Routes, b: Routes) -> bool:
    keys = [{key for route in x.routes for key in route.inputs[0].keys} for x in (a, b)]
    targets = [{route.target for route in x.routes} for x in (a, b)]
    return keys[0].isdisjoint(keys[1]) or targets[0].isdisjoint(targets[1])


def _candidates(plan: Plan, slots: int) -> Iterator[Prefix]:
    """The shortest first."""
    if (given := plan.options.prefix) is not None:
        text = given.removesuffix(".") + "." * bool(given)
        yield Prefix(text, bool(text) and not any(key.startswith(text) for key in plan.renamed))
        return
    counts: Counter[str] = Counter()
    for key in plan.renamed:
        segments = key.split(".", _DEEPEST_PREFIX)[:-1]
        counts.update(".".join(segments[: n + 1]) + "." for n in range(len(segments)))
    least = min(slots, len(plan.renamed)) / 2
    stripped = [text for text, count in counts.items() if count >= least]
    stripped = sorted(stripped, key=lambda text: text.count("."))[:_MOST_PREFIXES]
    added = [unwrapped(library.prefix) for library in plan.libraries]
    prefixes = [
        Prefix(),
        *map(Prefix, stripped),
        *(Prefix(x, True) for x in added if x),
        plan.prefix,
    ]
    yield from dict.fromkeys(prefixes)


def _routes_under(plan: Plan, prefix: Prefix, names: dict[str, Slot]) -> Routes:
    named = ((prefix.apply(key), source) for key, source in plan.renamed.items())
    others = {name: source._replace(name=name) for name, source in named if name is not None}
    others = with_scales(others, scales_of(plan), names)
    routes, expected, further = [], {}, 0
    for library in plan.libraries:
        scope = unwrapped(library.prefix)
        keys = [key[len(scope) :] for key in others if key.startswith(scope)]
        own = {name[len(scope) :]: slot for name, slot in names.items() if name.startswith(scope)}
        for name, rule in library.rules(keys, own).items():
            inputs = [others.pop(scope + key) for key in rule.keys]
            convert = rule.convert and partial(_scoped, scope, rule.convert)
            routes.append(Route(scope + name, inputs, convert))
            entry = inputs[0].entry._replace(shape=own[name].shape) if convert else inputs[0].entry
            expected[scope + name], further = (
                inputs[0]._replace(entry=entry),
                further + rule.targets - 1,
            )
    return Routes(
        prefix, routes, others, count_filled(plan._replace(sources=others | expected)) + further
    )


def _scoped(scope: str, convert: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {scope + name: tensor for name, tensor in convert(list(tensors.values())).items()}

"""Finds what `forward` stores on the model from its samples, to put it together like an output.

A trial follows each value from the inputs. What does not come from them, such as a table of
positions or a weight, is the same for any samples, and is left alone.
"""

import collections
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime.errors import ShapeError
from ..._runtime.model_copy import has_storage
from ..._runtime.torch_private import dispatch
from ..._runtime.trees import map_values, nested, slots_of, tensors_of, values_of
from ..._runtime.trial import written_by
from .arguments import NamedArguments
from .batch import PaddedBatch
from .outputs import OutputLayout
from .trials import unless_it_fails

Path = tuple[Any, ...]  # The keys that lead from the model to a value.
Values = dict[Path, object]

_INPUT: Path = ()
_TABLES = ("_modules", "_buffers", "_parameters")
_MOST_OBJECTS = 2  # In a row. An attribute such as `trainer` leads to the whole program.


class Flow(dispatch.QuietMode):
    """Records for each tensor's memory whether it comes from the inputs, or from a stored value."""

    def __init__(self, inputs: list[str]) -> None:
        super().__init__()
        self._inputs, self._sources = inputs, WeakIdKeyDictionary()
        self._from_host = WeakIdKeyDictionary()

    def start(self, tensors: dict[str, Tensor]) -> None:
        """Mark the inputs among a trial's own arguments."""
        self.mark([tensors.get(path) for path in self._inputs], {_INPUT})

    def mark(self, tree: object, sources: set[Path]) -> None:
        self._sources.update({_memory(x): sources for x in tensors_of(tree).values()})

    def sources(self, tree: object) -> set[Path]:
        return {s for x in tensors_of(tree).values() for s in self._sources.get(_memory(x), ())}

    def is_from_host(self, x: Tensor) -> bool:
        """Return True if `x` was made from a list or an array, whose source cannot be followed."""
        return _memory(x) in self._from_host

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, dispatch.schema_of(func).name.removeprefix("aten::")
        overwrites = name in ("copy_", "fill_", "zero_")
        read = nested(Tensor, (args[1:] if overwrites else args, kwargs))
        sources = self.sources(read)
        result = func(*args, **kwargs)
        # These take only a shape from their input, or the rows to bring to their `max_norm`.
        is_blind = name.startswith("new_") or name.endswith("_like") or name == "embedding_renorm_"
        written = [] if is_blind else [*nested(Tensor, result), *written_by(func, args, kwargs)]
        if sources:
            self.mark(written, sources)
        if name == "lift_fresh" or any(map(self.is_from_host, read)):
            self._from_host.update({_memory(x): True for x in written})
        return result


class StoredAttributes(NamedTuple):
    """Lists the attributes that one kind of call sets from its samples."""

    paths: dict[str, Path]  # By name. Each value has a batch axis.
    layout: OutputLayout
    has_running_total: bool  # It equals a loop's only if the samples run singly.

    def take(self, model: nn.Module) -> dict[str, object]:
        """Return the values that the model holds now."""
        return {name: _table_at(model, path)[path[-1]] for name, path in self.paths.items()}

    def put(self, model: nn.Module, values: dict[str, object]) -> None:
        for name, path in self.paths.items():
            _table_at(model, path)[path[-1]] = values[name]


def find_stored(
    model: nn.Module, batch: PaddedBatch, row: int, run: Callable[[NamedArguments, Flow], object]
) -> tuple[object, object, StoredAttributes]:
    """Run a sample alone and doubled on a copy. Return both results, and what the copy stores."""
    inputs = [path for path, cut in batch.cuts.items() if cut.batch_axis is not None]

    def step(arguments: NamedArguments, marked: Values) -> tuple[object, Flow, Values]:
        before, flow = dict(_walk(model, {})), Flow(inputs)
        for path, value in marked.items():
            flow.mark(value, {path})
        result = run(arguments, flow)
        changed = {
            path: x
            for path, x in _walk(model, before)
            if x is not before.get(path) or (isinstance(x, Tensor) and _INPUT in flow.sources(x))
        }
        return result, flow, changed

    alone = batch.select([row])
    one, flow, first = step(alone, {})
    stored = {path: x for path, x in first.items() if flow.sources(x)}
    totals: list[Path] = []
    numbers = {path: _numbers(x, flow) for path, x in first.items() if path not in stored}
    if stored or any(numbers.values()):
        again, flow, second = step(alone, stored)
        if carried := flow.sources(again) - {_INPUT}:
            raise _carried_error(min(map(_name, carried)))
        totals = [path for path, x in second.items() if path in flow.sources(x)]
        stored |= {path: x for path, x in second.items() if _INPUT in flow.sources(x)}
        # No operator leads to a number or an array. It is a sample's if it follows the values.
        if varied := unless_it_fails(lambda x: step(x, {}), _with_other_values(batch, alone)):
            _, other_flow, other = varied
            for path, own in numbers.items():
                if own == _numbers(second.get(path), flow) != _numbers(other.get(path), other_flow):
                    stored[path] = first[path]
    has_total = any(
        x.is_floating_point() for p in totals for x in tensors_of(stored.get(p)).values()
    )
    two, _, doubled = step(batch.select([row, row]), {})
    for path, x in first.items():  # A list with an item for each sample, such as their lengths.
        if [len(y) for y in (x, doubled.get(path)) if isinstance(y, list)] == [1, 2]:
            stored[path] = x
    paths = {_name(path): path for path in stored if path not in totals}
    trees = ({name: each.get(path) for name, path in paths.items()} for each in (stored, doubled))
    layout = OutputLayout.of(next(trees), next(trees), batch.lengths(row), is_stored=True)
    return one, two, StoredAttributes(paths, layout, has_total)


def _walk(
    holder: object, before: Values, path: Path = (), above: tuple[object, ...] = ()
) -> Iterator[tuple[Path, object]]:
    """Yield all that the model holds, with its path, but not the inside of what is new."""
    table = _table_of(holder)
    objects = sum(not isinstance(x, (nn.Module, dict, list, tuple)) for x in above)
    for key, x in [*table.items()] if isinstance(table, dict) else [*enumerate(table)]:
        yield (own := (*path, key)), x
        is_new = before and x is not before.get(own)
        is_open = isinstance(x, nn.Module) or not (callable(x) or isinstance(x, Tensor))
        if is_open and not is_new and objects < _MOST_OBJECTS and all(x is not y for y in above):
            yield from _walk(x, before, own, (*above, x))


def _table_of(holder: object) -> Any:
    is_table = isinstance(holder, (dict, list, tuple, collections.deque))
    if is_table:
        return holder
    return _Attributes(holder) if slots_of(holder) else getattr(holder, "__dict__", {})


class _Attributes(dict[str, object]):
    """Shows an object's slots and attributes as a dict, which writes through to the object."""

    def __init__(self, holder: object) -> None:
        super().__init__(getattr(holder, "__dict__", {}) | slots_of(holder))
        self._holder = holder

    def __setitem__(self, name: str, value: object) -> None:
        object.__setattr__(self._holder, name, value)


def _table_at(model: nn.Module, path: Path) -> Any:
    table = vars(model)
    for key in path[:-1]:
        table = _table_of(table[key])
    return table


def _memory(x: Tensor) -> Hashable:
    return x.untyped_storage() if has_storage(x) else x


def _name(path: Path) -> str:
    return ".".join(str(key) for key in path if key not in _TABLES)


def _numbers(tree: object, flow: Flow) -> list[str]:
    """Return the values in a tree that `flow` cannot follow, as text, in which NaN equals NaN."""
    values = [x for x in values_of(tree).values() if not isinstance(x, Tensor)]
    tensors = [x for x in tensors_of(tree).values() if has_storage(x) and flow.is_from_host(x)]
    values += [x.tolist() for x in tensors]
    return [repr(x.tobytes() if hasattr(x, "tobytes") else x) for x in values]


def _with_other_values(batch: PaddedBatch, arguments: NamedArguments) -> NamedArguments:
    """Return the arguments with other values of the same range in the tensors that are masked."""

    def changed(path: str, x: Any) -> Any:
        is_changed = path in batch.subjects and not x.is_complex()
        return torch.minimum(x, x.flatten().flip(0).view_as(x)) if is_changed else x

    return arguments._replace(named=map_values(changed, arguments.named))


def _carried_error(name: str) -> ShapeError:
    return ShapeError(
        f"The model stores `{name}` from its samples, and reads it in its next call. So a sample's "
        "result would depend on those that ran before it.\nPass that state as an argument, and "
        "return it. If only training or a first call updates it, call eval(), or make that call "
        "before batch_invariant."
    )

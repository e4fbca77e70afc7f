"""Keeps the history of the local part of a tensor that `fully_shard` has cut up.

DTensor calls operators on its local part straight from the dispatcher, where a
`__torch_function__` is not asked. So that part gets a class which the dispatcher does ask.
"""

import copy
import functools
import sys
from typing import Any

from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import (
    modes_lifted,
    no_function_override,
    no_subclass_function,
    no_torch_function,
)
from ..._runtime.torch_private.dtensor import local_shard
from ..._runtime.torch_private.tensor_objects import make_subclass
from ..._runtime.trees import map_nested
from .history import Args, Function, Kwargs, Ref, Step, has_record, record_of
from .operators import traits_of
from .recorder import Recorder

IS_META = Tensor.is_meta.__get__  # type: ignore[attr-defined]


def drawn_in_parts() -> None:
    """Mark random values drawn on a shard, where ranks with one seed would all draw the same."""


class DeferredShard(Tensor):
    """Holds one rank's part of a deferred tensor."""

    __torch_function__ = no_function_override

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        shards: dict[int, tuple[Tensor, Tensor]] = {}

        def unwrap(shard: Tensor) -> Tensor:
            inner = Ref(record_of(shard), shard).view(shard.untyped_storage())
            shards[id(inner)] = (inner, shard)
            return inner

        def wrap(tensor: Tensor) -> Tensor:
            if traits_of(func).is_random and tensor.is_meta:
                record_of(tensor).writes.append((Step(drawn_in_parts), 0))
            return shards[id(tensor)][1] if id(tensor) in shards else as_shard(tensor)

        with no_torch_function(), modes_lifted(Recorder):
            args, kwargs = map_nested(unwrap, cls, (args, kwargs))
            result = Recorder(building=False).__torch_dispatch__(func, (), args, kwargs)
            return map_nested(wrap, Tensor, result)


def watch_sharded(tensor: Tensor) -> None:
    """Give a DTensor of deferred shards a class that notices when an initialiser skips it."""
    if not isinstance(tensor, WatchedShards) and isinstance(local_shard(tensor), DeferredShard):
        tensor.__class__ = _watched_class(type(tensor))


class WatchedShards:
    """Notices when an initialiser skips a DTensor of deferred shards.

    `trunc_normal_` and its like ask `is_meta` and return, so no operator shows them.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_function():
            if sys._getframe(1).f_globals is vars(nn.init) and func == IS_META:
                with no_torch_function():
                    record_of(local_shard(args[0])).writes.append((Step(drawn_in_parts), 0))
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and type(result) is cls.__bases__[1]:
                watch_sharded(result)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        plain = _unwatched(self)
        memo.setdefault(id(memo), []).append(plain)  # Its id must not be used again.
        watch_sharded(result := copy.deepcopy(plain, memo))
        return result

    def __reduce_ex__(self, protocol: object) -> Any:
        return _unwatched(self).__reduce_ex__(protocol)


def _unwatched(tensor: Any) -> Tensor:
    with no_subclass_function():
        plain = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(plain).update(vars(tensor))
    return plain


@functools.cache
def _watched_class(kind: type) -> type:
    return type(kind)(kind.__name__, (WatchedShards, kind), {"__slots__": ()})


def as_shard(tensor: Tensor) -> Tensor:
    """Return a deferred tensor as a `DeferredShard`, and any other tensor as it is."""
    return make_subclass(DeferredShard, tensor) if has_record(tensor) else tensor

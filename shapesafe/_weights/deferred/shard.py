"""Keeps the history of the local part of a tensor that `fully_shard` has cut up.

DTensor calls operators on its local part straight from the dispatcher, where a
`__torch_function__` is not asked. So that part gets a class which the dispatcher does ask.
"""

from typing import Any

from torch import Tensor

from ..._runtime.torch_private.dispatch import modes_lifted, no_function_override, no_torch_function
from ..._runtime.torch_private.tensor_objects import make_subclass
from .history import Ref, Step, has_record, map_arguments, record_of
from .operators import traits_of
from .recorder import Recorder


def drawn_in_parts() -> None:
    """Marks random values drawn on a shard: ranks with one seed would all draw the same."""


class DeferredShard(Tensor):
    """One rank's part of a deferred tensor."""

    __torch_function__ = no_function_override

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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
            args, kwargs = map_arguments(unwrap, cls, (args, kwargs))
            result = Recorder(building=False).__torch_dispatch__(func, (), args, kwargs)
            return map_arguments(wrap, Tensor, result)


def as_shard(tensor: Tensor) -> Tensor:
    return make_subclass(DeferredShard, tensor) if has_record(tensor) else tensor

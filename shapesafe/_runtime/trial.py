"""Runs a model only to learn something, and leaves no trace on it or on any other thread.

A trial works on a copy, so nothing needs restoring afterwards. All else that it changes belongs to
the calling thread: torch's stacks of modes, and whether gradients are on.
"""

import functools
import traceback
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .model_copy import Copier, has_storage, view_on
from .torch_private import dispatch
from .torch_private.tensor_objects import storage_identity
from .trees import Args, Function, Kwargs, argument, map_nested, nested

Result = TypeVar("Result")

_aten = torch.ops.aten
# Fused attention and RNNs take no generator, so in a trial their dropout is off.
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class Trial:
    """Makes a copy of a model, and runs it.

    The copy has its own modules, attributes and buffers, and runs neither the user's hooks nor the
    compiler. It shares the parameters' memory until it writes to them. With `device`, all of its
    tensors are there instead, which costs nothing for "meta".
    """

    def __init__(self, model: nn.Module, device: torch.device | str | None = None) -> None:
        self._copier = Copier(None if device is None else torch.device(device))
        self.model = _contained(lambda: self._copier.model(model))
        self._isolation = _Isolation(self._copier.real_storages, list(self.model.parameters()))

    def copy(self, arguments: Any) -> Any:
        """Return a new copy of a call's arguments, which the model may then change."""
        return _contained(lambda: self._copier.arguments(arguments))

    def run(self, call: Callable[[], Result], *scopes: AbstractContextManager[object]) -> Result:
        """Return `call()`, made inside `scopes`. Each run draws the same random numbers.

        A scope that is one of torch's modes is ended without a call of its `__exit__`.
        """

        def isolated() -> Result:
            self._isolation.generators.clear()
            with ExitStack() as stack:
                for scope in self._isolation, *scopes:
                    if isinstance(scope, (TorchFunctionMode, dispatch.QuietMode)):
                        scope.__enter__()  # Its own exit fails after a Ctrl-C inside torch.
                    else:
                        stack.enter_context(scope)
                return call()

        return _contained(isolated)


def own_draws(generator: torch.Generator) -> AbstractContextManager[object]:
    """Return a block in which this thread's random draws come from `generator`."""
    isolation = _Isolation(set(), [])
    isolation.generators[generator.device] = generator
    return isolation


class NoCollectives(dispatch.QuietMode):
    """Stops a trial from waiting for other ranks, which may not be running one."""

    def __init__(self, error: Exception | None = None) -> None:
        super().__init__()
        self._error = error

    def __torch_dispatch__(self, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:
        if "c10d" in func.namespace:
            raise self._error or RuntimeError(f"A probe cannot run the collective {func}.")
        return func(*args, **kwargs)


def is_in_trial() -> bool:
    """Return True if this thread is running a trial."""
    return any(isinstance(mode, _Isolation) for mode in dispatch.dispatch_modes())


def is_out_of_memory(error: BaseException) -> bool:
    """Return True if `error` means that memory ran out, which says nothing about the model."""
    return (
        isinstance(error, (MemoryError, torch.OutOfMemoryError))
        or any(x in str(error) for x in ("can't allocate memory", "bad_alloc", "out of memory"))
        or str(error) in ("could not create a primitive", "could not execute a primitive")  # oneDNN
        or (error.__cause__ is not None and is_out_of_memory(error.__cause__))
    )


def _contained(call: Callable[[], Result]) -> Result:
    """Return `call()`. No mode stays on, wherever Ctrl-C falls."""
    restore = dispatch.thread_state_restorer()
    try:
        try:
            return call()
        except KeyboardInterrupt as interrupt:
            # A stopped generator of torch's would put its mode back when it was freed.
            traceback.clear_frames(interrupt.__traceback__)
            for frame, _ in traceback.walk_tb(interrupt.__traceback__):
                frame.f_locals  # noqa: B018 (it renews a tracer's copy, in Python 3.10)
            raise
        finally:
            restore()
    finally:
        restore()  # Ctrl-C may have stopped the first.


class _Isolation(dispatch.QuietMode):
    """Sends writes to real memory to a copy of it, and random draws to its own generators."""

    def __init__(self, real_storages: Container[int], parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self._real, self._parameters = real_storages, parameters
        self._moved: dict[int, torch.UntypedStorage] = {}
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:
        for x in filter(has_storage, written_by(func, args, kwargs)):
            if (key := storage_identity(x)) in self._real and key not in self._moved:
                self._move(x)
        if self._moved and torch.Tag.inplace_view not in func.tags:
            args, kwargs = map_nested(self._current, Tensor, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, args, kwargs)
        return func(*args, **kwargs)

    def _move(self, x: Tensor) -> None:
        """Copy the memory of `x`, and point the trial's parameters at the copy."""
        self._moved[storage_identity(x)] = x.untyped_storage().clone()
        for parameter in self._parameters:
            if (current := self._current(parameter)) is not parameter:
                parameter.data = current

    def _current(self, x: Tensor) -> Tensor:
        """Return `x` in the copied memory. A view from before the copy points at the real one."""
        moved = self._moved.get(storage_identity(x)) if has_storage(x) else None
        return x if moved is None else view_on(moved, x)

    def _draw(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        """Run a random operator with the trial's own generator."""
        tensors = nested(Tensor, args)
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(0)
        if func in _WITHOUT_GENERATOR:
            return _WITHOUT_GENERATOR[func](self.generators[device], *args, **kwargs)
        func = dispatch.overload_with_generator(func) or func
        names = [each.name for each in dispatch.schema_of(func).arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {name: 0.0 for name in _DROPOUT_ARGUMENTS if name in given}
        if "generator" in names:  # Even the model's own may be a global one.
            given["generator"] = self.generators[device]
        positional = [given.pop(name) for name in names[: len(args)]]
        return func(*positional, **given)


def written_by(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the tensors whose values this call of an operator changes."""
    places = _written_places(func)
    return nested(Tensor, [argument(args, kwargs, *place) for place in places]) if places else []


@functools.cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument whose values an operator writes."""
    if torch.Tag.inplace_view in func.tags:
        return []
    arguments = enumerate(dispatch.schema_of(func).arguments)
    return [(at, x.name) for at, x in arguments if x.alias_info and x.alias_info.is_write]


def _dropout(generator: torch.Generator, x: Tensor, p: float, train: bool | None) -> object:
    share = 1.0 if train is False else 1 - p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(share, generator=generator)
    return x * kept * (1 / share if share else 0), kept


def _integers_like(generator: torch.Generator, x: Tensor, *bounds: int, **options: Any) -> Tensor:
    return torch.empty_like(x, **options).random_(*bounds, generator=generator)


def _filled_by(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda generator, x, **options: fill(torch.empty_like(x, **options), generator=generator)


# Torch has no form of these that takes a generator, or has had one only since 2.10.
_WITHOUT_GENERATOR: dict[object, Function] = {
    _aten.native_dropout.default: _dropout,
    _aten.rand_like.default: _filled_by(Tensor.uniform_),
    _aten.randn_like.default: _filled_by(Tensor.normal_),
    _aten.randint_like.default: _integers_like,
    _aten.randint_like.low_dtype: _integers_like,
}

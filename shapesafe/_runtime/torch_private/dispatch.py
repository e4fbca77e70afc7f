"""Reaches torch's stacks of modes, and what its dispatcher knows of an operator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from .lookup import private
from .tracing import dispatch_mode_count

with suppress(ImportError):  # Torch itself may wait until a default device is set.
    import torch.utils._device


def _as_class(found: Any) -> Any:
    """Return the class that torch has, or one that raises `private`'s error when it is used."""

    class Lost(type):
        __call__ = __instancecheck__ = found

    return found if isinstance(found, type) else Lost("Lost", (), {})


DispatchMode = _as_class(private("utils._python_dispatch.TorchDispatchMode"))
no_torch_function = private("_C.DisableTorchFunction")
no_subclass_function = private("_C.DisableTorchFunctionSubclass")
no_function_override = private("_C._disabled_torch_function_impl")
# Unlike `with mode:`, this sets no process-wide flag, so other threads see nothing.
push_dispatch_mode = private("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = functools.partial(private("_C._pop_torch_dispatch_stack"), None)

_DefaultDevice = _as_class(private("utils._device.DeviceContext"))
_dispatch_mode_at = private("_C._get_dispatch_stack_at")
_function_mode_count = private("_C._len_torch_function_stack")
_function_mode_at = private("_C._get_function_stack_at")
_push_function_mode = private("_C._push_on_torch_function_stack")
_pop_function_mode = private("_C._pop_torch_function_stack")
# Torch 2.6 cannot say which hooks for saved tensors are on.
_saving_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda always: None)
_pop_saving_hooks = private("_C._autograd._pop_saved_tensors_default_hooks")
_has_kernel = private("_C._dispatch_has_kernel_for_dispatch_key")


class QuietMode(DispatchMode):  # type: ignore[misc, valid-type]
    """Enters a dispatch mode that other threads do not see, without importing the compiler."""

    def __enter__(self) -> Any:
        push_dispatch_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        pop_dispatch_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def dispatch_modes() -> list[Any]:
    """Return this thread's dispatch modes, outermost first."""
    return [_dispatch_mode_at(place) for place in range(dispatch_mode_count())]


def thread_state_restorer() -> Callable[[], None]:
    """Return a function that ends the modes entered from now on, and resets the gradient mode."""
    functions, operators = _function_mode_count(), dispatch_mode_count()
    needs_grad, hooks = torch.is_grad_enabled(), _saving_hooks(True)

    def restore() -> None:
        while _function_mode_count() > functions:
            _pop_function_mode()
        while dispatch_mode_count() > operators:
            pop_dispatch_mode()
        while _saving_hooks(True) not in (hooks, None):
            _pop_saving_hooks()
        torch.set_grad_enabled(needs_grad)

    return restore


@contextmanager
def modes_lifted(*kinds: type) -> Iterator[None]:
    """Take this thread's modes of these kinds, and any default device, off torch's stacks."""
    stacks = (
        (_function_mode_count, _function_mode_at, _pop_function_mode, _push_function_mode),
        (dispatch_mode_count, _dispatch_mode_at, pop_dispatch_mode, push_dispatch_mode),
    )
    with ExitStack() as undo:
        for count, at, pop, push in stacks:
            # Torch's own tracing modes, which carry a key, lie below all others and stay there.
            modes = [m for m in map(at, range(count())) if getattr(m, "_mode_key", None) is None]
            staying = [mode for mode in modes if not isinstance(mode, (*kinds, _DefaultDevice))]
            if len(staying) < len(modes):
                _restack(modes, staying, pop, push)
                undo.callback(_restack, staying, modes, pop, push)
        yield


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Make this thread's new tensors on meta. `torch.device("meta")` also sets a global."""
    _push_function_mode(_DefaultDevice("meta"))
    try:
        yield
    finally:
        _pop_function_mode()


def _restack(
    old: list[Any], new: list[Any], pop: Callable[[], Any], push: Callable[[Any], None]
) -> None:
    for _ in old:
        pop()
    for mode in new:
        push(mode)


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Return True if `operator` only calls other operators."""
    return _has_kernel(operator.name(), "CompositeImplicitAutograd")


@functools.lru_cache(maxsize=256)
def overload_with_generator(operator: Any) -> Any:
    """Return the overload that is `operator` with a `generator` keyword, or None."""

    def arguments(overload: Any) -> list[tuple[str, str, bool]]:
        schema = schema_of(overload)
        return [(item.name, str(item.type), item.kwarg_only) for item in schema.arguments]

    wanted = [item for item in arguments(operator) if item[0] != "generator"]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        offered = arguments(overload)
        rest = [item for item in offered if item[0] != "generator"]
        if rest == wanted and len(offered) > len(rest):
            return overload
    return None

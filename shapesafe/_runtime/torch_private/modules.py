"""Reaches a module's tables and hooks, and its own step of `load_state_dict`."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Container
from operator import attrgetter
from typing import Any

from torch import nn

from .lookup import private

MODULE_FIELDS = frozenset(vars(nn.Module()))
# An RNN's second list of its own parameters, which it keeps up to date itself.
RNN_CACHES = frozenset(
    {"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"}
)

# Each of these takes a module. The first returns its own parameters, buffers and children.
tables_of = attrgetter("_parameters", "_buffers", "_modules")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
pre_load_hooks = attrgetter("_load_state_dict_pre_hooks")
post_load_hooks = attrgetter("_load_state_dict_post_hooks")
pre_forward_hooks = attrgetter("_forward_pre_hooks")
forward_hooks_of = attrgetter("_forward_pre_hooks", "_forward_hooks")
_OTHER_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
)
# The name of the tensor that a pruning hook computes.
pruned_name = attrgetter("_tensor_name")

_Norms = private("nn.modules.batchnorm._NormBase", (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d))
_IncompatibleKeys = private("nn.modules.module._IncompatibleKeys")
# Batch norm has its own step, but that only supplies a missing count of batches.
_USUAL_LOADING = (
    private("nn.Module._load_from_state_dict"),
    private("nn.BatchNorm1d._load_from_state_dict"),
)


def global_forward_hooks() -> tuple[dict[int, Any], ...]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def has_hooks(module: nn.Module, apart_from: Container[Any] = ()) -> bool:
    """Return True if a call of `module` runs a hook, its own or a global one."""
    shared = nn.modules.module
    before, after = module._forward_pre_hooks, module._forward_hooks
    return bool(
        (
            (before or after)
            and any(x not in apart_from for x in (*before.values(), *after.values()))
        )
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def call_with_only(hooks: Container[Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call a module as if it had no hooks but these."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook in hooks and key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif hook in hooks and (new := hook(module, args)) is not None:
            args = new if isinstance(new, tuple) else (new,)
    result = module.forward(*args, **kwargs)
    for key, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if hook in hooks and (new := hook(module, *given, result)) is not None:
            result = new
    return result


def fields_for_copy(module: nn.Module, own_hooks: Container[Any]) -> dict[str, Any]:
    """Return a module's attributes without the user's hooks, and with nothing compiled."""
    fields = vars(module).copy()
    for name in "_forward_pre_hooks", "_forward_hooks":
        # One that does nothing stays in each place, since torch's fast paths look for hooks.
        hooks = list(fields[name].items())
        fields[name] = OrderedDict((k, x if x in own_hooks else _no_hook) for k, x in hooks)
    fields |= {name: OrderedDict() for name in _OTHER_HOOKS}
    fields.pop("_compiled_call_impl", None)
    if (original := compiled_original(module)) is not module:
        fields.pop("_forward", None)
        return fields | {"forward": original, "dynamo_ctx": None}
    for name in _compiled_methods(type(module)):
        fields.setdefault(name, uncompiled(getattr(type(module), name)).__get__(module))
    return fields


def _no_hook(*args: Any) -> None:
    return None


def _compiled_methods(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if base not in (nn.Module, object)]
    return [
        name
        for base in classes
        for name, value in list(vars(base).items())
        if inspect.isfunction(value) and uncompiled(value) is not value
        if getattr(kind, name) is value
    ]


def uncompiled(function: Any) -> Any:
    """Return the function that `torch.compile` was given, if it made this one."""
    original = getattr(function, "_torchdynamo_orig_callable", None)
    # A decorator round a compiled function copies its attributes.
    is_direct = original is not None and getattr(function, "__wrapped__", None) is original
    return original if is_direct else function


def call_without_global_hooks(module: nn.Module) -> None:
    """Make each later call of `module` run only the forward hooks that are registered on it."""
    vars(module)["_compiled_call_impl"] = _OwnHooksCall(module)


class _OwnHooksCall:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # Or only the collector would free the module.

    def __contains__(self, hook: Any) -> bool:
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_with_only(self, self._module(), args, kwargs)  # type: ignore[arg-type]


def compiled_original(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped to make this one, or `module` itself."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original


def is_compiled(module: nn.Module) -> bool:
    call = module._compiled_call_impl
    return "_orig_mod" in module._modules or not (call is None or isinstance(call, _OwnHooksCall))


def is_sharded(module: nn.Module) -> bool:
    """Return True if FSDP manages the module."""
    return "_is_fsdp_managed_module" in module.__dict__


def overrides_loading(kind: type[nn.Module]) -> bool:
    """Return True if the class has its own step of `load_state_dict`."""
    return kind._load_from_state_dict not in _USUAL_LOADING


def is_counter(module: nn.Module, leaf: str) -> bool:
    """Return True for a norm's count of batches, which old checkpoints lack."""
    return leaf == "num_batches_tracked" and isinstance(module, _Norms)


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> list[str]:
    """Run the module's step of `load_state_dict`, and return the errors that it reports."""
    errors: list[str] = []
    module._load_from_state_dict(state, prefix, metadata, True, [], [], errors)
    return errors


def load_result(unexpected: list[str]) -> Any:
    """Return the result of `load_state_dict` that a post-load hook is given."""
    return _IncompatibleKeys([], unexpected)

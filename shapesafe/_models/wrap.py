"""Wraps a module's methods in place. Each change to a whole model, such as `patch`, is a layer.

A wrapped module gets a subclass of its own class, of the same name. A wrapper module would lose the
state dict's keys and every attribute. A hook would not end a mode on Ctrl-C. A bound method in the
instance would tie every replica to the original.
"""

import abc
import enum
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from torch import nn
from torch.compiler import is_compiling

from .._runtime.torch_private.modules import compiled_original
from .._runtime.trees import Args, Function, Kwargs

Model = TypeVar("Model", bound=nn.Module)


class Order(enum.IntEnum):
    """Fixes the place of each kind of layer around a method, from the outside in."""

    BATCH_INVARIANT = enum.auto()  # It trims each sample, and `any_size` may then pad it.
    ANY_SIZE = enum.auto()
    PATCH = enum.auto()
    INSIDE_HOOKS = enum.auto()
    OUTSIDE_HOOKS = enum.auto()
    SKIP_PADDING = enum.auto()


class Layer(Protocol):
    """Runs around one method of a module.

    A layer is pickled with its module and shared with its replicas, so it must not hold a module.

    TorchScript runs no layer. A layer may set `is_optional = True` if a call without it is still
    right or raises. A module with any other layer cannot be scripted.
    """

    order: Order  # A new layer replaces the method's layer of the same order.

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        """Run in place of `inner(*args, **kwargs)`. The layer may be running further out too."""


Layers = dict[str, tuple[Layer, ...]]  # By method, outermost first. It is replaced, never changed.

_LAYERS = "_shapesafe_layers"  # In the instance.
_ORIGINAL, _METHODS = "_shapesafe_original", "_shapesafe_methods"  # In the subclass.

_subclasses: "weakref.WeakValueDictionary[object, type]" = weakref.WeakValueDictionary()


def wrap(additions: Iterable[tuple[nn.Module, str, Layer]]) -> None:
    """Add each layer to that method of that module: all of them, or none."""
    wanted: dict[int, tuple[nn.Module, Layers]] = {}
    for module, method, layer in additions:
        layers = wanted.setdefault(id(module), (module, dict(layers_of(module))))[1]
        others = [other for other in layers.get(method, ()) if other.order != layer.order]
        layers[method] = tuple(sorted([*others, layer], key=lambda each: each.order))
    changes = [(m, _class_for(type(m), layers), layers) for m, layers in wanted.values()]
    before = [(module, type(module), layers_of(module)) for module, _, _ in changes]
    try:
        for change in changes:
            _set(*change)
    except BaseException:
        for change in before:
            _set(*change)
        raise


def layers_of(module: nn.Module) -> Layers:
    """Return the layers on the module's own methods."""
    return module.__dict__.get(_LAYERS, {})


def original_class(kind: type) -> type:
    """Return the class that a module had before it was wrapped.

    If another library has subclassed our subclass since, `kind` is returned: ours stays below it,
    and does nothing without layers.
    """
    return vars(kind).get(_ORIGINAL, kind)


def unpatch(model: Model) -> Model:
    """Undo `patch`, `any_size`, `skip_padding` and `batch_invariant`, in place.

    A model that was never changed is left as it is.

    Args:
        model: A `torch.nn.Module`. Its submodules are restored too.

    Examples:
        >>> model = patch(torch.nn.Upsample(scale_factor=2), fast_resize=True)
        >>> type(unpatch(model)) is torch.nn.Upsample
        True
    """
    check_module("unpatch", model)
    for module in model.modules():
        unwrap(module)
    return model


def unwrap(module: nn.Module) -> None:
    """Remove the layers of one module, and give it its own class back."""
    _set(module, original_class(type(module)), {})


def drop_layers(module: nn.Module, keeping: Order | None = None) -> None:
    """Remove the module's layers, except those of the order `keeping`."""
    layers = layers_of(module).items()
    _set(module, type(module), {k: tuple(x for x in v if x.order == keeping) for k, v in layers})


def parameter_names(method: Function) -> tuple[str, ...]:
    """Return the names of a method's positional parameters."""
    try:
        parameters = inspect.signature(method).parameters.values()
    except ValueError:  # One that is written in C++ may have no signature.
        return ()
    return tuple([p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD])


def inner_model(value: Any) -> Any:
    """Return the module inside `torch.compile`, `DataParallel` and DDP, or `value` itself."""
    if not issubclass(type(value), nn.Module):
        return value
    is_parallel = isinstance(value, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    inner = value.module if is_parallel else compiled_original(value)
    return value if inner is value else inner_model(inner)


def check_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}() takes a torch.nn.Module, not {type(model).__name__}.")


def check_mask_function(mask: object, example: str) -> None:
    if mask is not None and (not callable(mask) or isinstance(mask, nn.Module)):
        raise TypeError(
            f"mask must be a function of forward's arguments, not {type(mask).__name__}. "
            f"For example: mask={example}."
        )


def call_with(thread: Any, current: object, function: Function, *args: object) -> Any:
    """Call `function` while a thread-local's `current` has this value, wherever Ctrl-C falls."""
    outer = thread.current
    try:
        try:
            thread.current = current
            return function(*args)
        finally:
            thread.current = outer
    finally:
        thread.current = outer  # Ctrl-C may have stopped the first.


def _set(module: nn.Module, kind: type, layers: Layers) -> None:
    """Set a module's class and layers, without its `__setattr__`, which may raise."""
    if type(module) is not kind:
        object.__setattr__(module, "__class__", kind)
    if layers:
        module.__dict__[_LAYERS] = layers
    else:
        module.__dict__.pop(_LAYERS, None)


def _class_for(current: type, methods: Iterable[str]) -> type:
    """Return the subclass that runs layers around these methods, making it if it is new."""
    original = original_class(current)
    lacking = frozenset(methods) - getattr(original, _METHODS, frozenset())
    if not lacking:
        return original
    kind = _subclasses.get((original, lacking))
    if kind is None:
        kind = _subclasses[original, lacking] = subclass(original, lacking)
    return kind


def subclass(original: Any, methods: frozenset[str]) -> Any:
    """Make a subclass of `original`, of the same name, that runs layers around `methods`."""
    # `super(type(self), self)` in the original now starts from the subclass. So the subclass has
    # each such method itself, and the relay, which comes next, has what the original's base has.
    climbing = {
        name: value
        for name, value in vars(original).items()
        if inspect.isfunction(value) and _climbs(inspect.unwrap(value))
    }
    relay = _relay_for(original, {name: _from_above(original, name) for name in climbing})
    members = {
        **climbing,
        **{name: _layered(original, relay, name) for name in methods},
        _ORIGINAL: original,
        _METHODS: methods | getattr(original, _METHODS, frozenset()),
        "__reduce_ex__": _reduce,
        "__prepare_scriptable__": _scriptable(original, relay),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    if "forward" in methods:
        members["__call__"] = _covering(
            members.get("__call__") or _below(original, relay, "__call__")
        )
    make: Any = abc.ABCMeta if isinstance(original, abc.ABCMeta) else type
    kind = make.__new__(type(original), original.__name__, (relay, original), members)
    if "forward" in methods and (rewrap := _library_wrapper(original)):
        rewrap(kind)
        if "__call__" in methods:
            kind.__getattribute__ = _layers_outside_too(kind)
    return kind


def _library_wrapper(original: type) -> Callable[[type], None] | None:
    """Return the `__init_subclass__` that wrapped `forward`, if it must wrap our subclass's too.

    transformers checkpoints a layer in such a wrapper, and only if that is `type(self).forward`.
    Our layers then lie inside the checkpoint, so backward repeats them.
    """
    code = getattr(inspect.getattr_static(original, "forward", None), "__code__", None)
    if code is None or not {"type", "__class__"} & {*code.co_names}:
        return None
    for base in original.__mro__:
        hook: Any = getattr(vars(base).get("__init_subclass__"), "__func__", None)
        if inspect.isfunction(hook) and code in hook.__code__.co_consts:
            return hook
    return None


def _layers_outside_too(kind: Any) -> Function:
    """Make a `__getattribute__` whose `forward` has our layers round the library's wrapper too.

    Layers that go round a module's hooks must end where the hooks do, outside any checkpoint. A
    descriptor would do the same, but Dynamo cannot guard one that it finds on the class.
    """
    wrapper = kind.forward

    @functools.wraps(wrapper)
    def layered(self: nn.Module, *args: object, **kwargs: object) -> object:
        layers = layers_of(self).get("forward", ())
        return _through(layers, self, functools.partial(wrapper, self), args, kwargs)

    def attribute(self: nn.Module, name: str) -> object:
        value = super(kind, self).__getattribute__(name)
        if name != "forward" or is_compiling() or getattr(value, "__func__", None) is not wrapper:
            return value
        return types.MethodType(layered, self)

    return attribute


def _scriptable(original: type, relay: type) -> Callable[[nn.Module], nn.Module]:
    """Make the method that `torch.jit.script` calls on each module before it reads the source."""

    def prepare(self: nn.Module) -> nn.Module:
        layers = [layer for layers in layers_of(self).values() for layer in layers]
        if not all(getattr(layer, "is_optional", False) for layer in layers):
            raise RuntimeError(
                f"torch.jit.script cannot compile this {original.__name__}: it reads the class's "
                "own source, so it would leave out what shapesafe added, such as the padding of "
                "any_size.\nUse torch.export or torch.jit.trace. Or script "
                "shapesafe.unpatch(model), and pad its input with shapesafe.pad."
            )
        name = "__prepare_scriptable__"
        return _inner(original, relay, self, name)() if hasattr(original, name) else self

    return prepare


def _relay_for(original: Any, members: dict[str, object]) -> type:
    """Make a base class that stops the original's `__init_subclass__` from running.

    That might register our subclass, or want keywords from it.
    """
    # Python lets an instance change its class only if both add their dict to the same base.
    base = original
    while base.__dictoffset__:
        base = base.__base__
    members = members | {
        "__init_subclass__": lambda cls: None,
        "__orig_bases__": (),  # Generic refuses a subclass without them.
        "__qualname__": original.__qualname__,  # torch.fx finds its own classes by this.
    }
    return type(base)("Relay", (base,), members)


def _climbs(function: Function) -> bool:
    """Return True if the function may call `super(type(self), self)`."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return "super" in names and ("type" in names or "__class__" in names)


def _from_above(original: type, name: str) -> property:
    return property(lambda self: getattr(super(original, self), name))


def _inner(original: type, relay: type, module: nn.Module, name: str) -> Function:
    """Return the original class's method, bound to `module`.

    It is looked up on each call, since it may be static or a property, or be replaced later.
    """
    if relay in type(module).__mro__:
        return getattr(super(relay, module), name)
    # The method was bound before the module was unpatched, or became another class.
    found = inspect.getattr_static(original, name)
    return found.__get__(module, original) if hasattr(found, "__get__") else found


def _below(original: type, relay: type, name: str) -> Function:
    """Make a method that only calls the original class's method."""

    def below(self: nn.Module, *args: object, **kwargs: object) -> object:
        return _inner(original, relay, self, name)(*args, **kwargs)

    return below


def _layered(original: type, relay: type, name: str) -> Function:
    """Make a method that runs the module's layers around the original class's method."""

    def layered(self: nn.Module, *args: object, **kwargs: object) -> object:
        inner = _inner(original, relay, self, name)
        return _through(layers_of(self).get(name, ()), self, inner, args, kwargs)

    # Libraries read the signature, to learn which arguments a model takes.
    method = inspect.getattr_static(original, name, None)
    return functools.wraps(method)(layered) if inspect.isfunction(method) else layered


def _covering(call: Function) -> Function:
    """Make a `__call__` that runs the layers where an attribute hides the class's `forward`.

    The hooks of accelerate set such an attribute.
    """

    def covering(self: nn.Module, *args: object, **kwargs: object) -> object:
        if "forward" not in self.__dict__:
            return call(self, *args, **kwargs)
        layers = layers_of(self).get("forward", ())
        return _through(layers, self, functools.partial(call, self), args, kwargs)

    return covering


def _through(
    layers: tuple[Layer, ...], module: nn.Module, inner: Function, args: Args, kwargs: Kwargs
) -> object:
    """Call `inner` through each of the layers, outermost first."""
    if not layers:
        return inner(*args, **kwargs)
    if len(layers) == 1:
        return layers[0].run(module, inner, args, kwargs)
    return layers[0].run(
        module,
        lambda *args, **kwargs: _through(layers[1:], module, inner, args, kwargs),
        args,
        kwargs,
    )


def _reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
    """Pickle or copy a wrapped module as its original class would, and add its layers."""
    ours: Any = next(kind for kind in type(self).__mro__ if _ORIGINAL in vars(kind))
    original = original_class(type(self))
    make, arguments, *rest = super(ours, self).__reduce_ex__(protocol)
    make, *arguments = (original if x is type(self) else x for x in (make, *arguments))
    layers = layers_of(self)
    return wrapped_module, (make, tuple(arguments), layers, tuple(layers)), *rest


def wrapped_module(
    make: Callable[..., nn.Module], arguments: Args, layers: Layers, methods: tuple[str, ...] = ()
) -> nn.Module:
    """Make an empty module with these layers. Pickles name this function, through `_stored.py`.

    If a layer holds a method of this module, pickle fills `layers` only later. `methods` has its
    keys from the start.
    """
    # The class's own `__new__` may want more arguments.
    is_bare = getattr(make, "__name__", None) == "__newobj__" and len(arguments) == 1
    module = (object.__new__ if is_bare else make)(*arguments)
    _set(module, _class_for(type(module), methods or layers), layers)
    return module

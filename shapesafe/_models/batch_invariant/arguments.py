"""Holds a call's arguments by name, so that they can be cut and then passed as they were."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Run = Callable[["NamedArguments"], Any]  # Gives a trial's result for arguments that are cut.


class NamedArguments(NamedTuple):
    """Holds the arguments of one call, by name."""

    named: dict[str, Any]  # In the signature's order. One of `*args` is named by its position.
    positional: tuple[str, ...]

    @classmethod
    def of(cls, parameters: Sequence[str], args: Args, kwargs: Kwargs) -> "NamedArguments":
        """Name the arguments of a call of a function that has these parameters."""
        names = (*parameters[: len(args)], *map(str, range(len(parameters), len(args))))
        if repeated := [name for name in names if name in kwargs]:
            raise TypeError(f"forward() got multiple values for argument '{repeated[0]}'")
        in_order = {name: kwargs[name] for name in parameters if name in kwargs}
        return cls({**dict(zip(names, args, strict=True)), **in_order, **kwargs}, names)

    def pass_to(self, function: Callable[..., Any]) -> Any:
        """Call `function` with these arguments."""
        keywords = dict(self.named)
        return function(*[keywords.pop(name) for name in self.positional], **keywords)

    def kind(self) -> Hashable:
        """Return what decides which way the call takes: the arguments' types, and its switches."""
        return tuple([(name, _kind_of(value)) for name, value in self.named.items()])


def _kind_of(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.ndim, value.dtype
    if isinstance(value, Mapping):
        return tuple([(key, _kind_of(item)) for key, item in value.items()])
    is_switch = isinstance(value, bool) or (isinstance(value, str) and value.isidentifier())
    return value if is_switch else type(value)

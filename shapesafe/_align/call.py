"""One call of an align function, without its data."""

from typing import Any, NamedTuple

from .options import Options

# Under a tracer the sizes may be symbolic.
Sizes = tuple[Any, ...]


class Call(NamedTuple):
    function: str  # "cat", "add", "align" or "fit"
    shapes: tuple[Sizes, ...]
    dim: int | None  # The axis of a cat, not negative.
    like: Sizes | None
    options: Options
    margins: list[Any]  # Symbolic numbers that must not be negative when the graph runs.
    places: tuple[int, ...] = ()  # In the caller's list, where a cat has passed over some.

    def has_target(self) -> bool:
        options = self.options
        return self.like is not None or options.size is not None or options.multiple is not None

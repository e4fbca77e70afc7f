"""Names a call's arguments, and finds its input and the others that are padded with it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor, nn

from ..._align import fit
from ..._align.size_rule import Scale, matching_axes
from ..._runtime.errors import ShapeError
from ..._runtime.fills import Number
from ..._runtime.symbolic import known
from ..._runtime.trees import Args, Kwargs, is_within, map_values, tensors_of

Follow = str | Sequence[str] | Mapping[str, Number | str | None]
Fill = Number | str | None  # None stands for the default.
Sizes = tuple[int, ...]  # Of the input's axes in `dims`. An index into them is called a place.
# The paths of a call's tensors and its switches, which decide its way through the model.
CallKind = tuple[str | tuple[str, bool | str], ...]


class Arguments(NamedTuple):
    """Holds the arguments of one call of a model's method."""

    names: tuple[str, ...]  # Of the parameters, in the signature's order, up to any `*args`.
    args: Args
    kwargs: Kwargs

    def _name(self, place: int) -> str:
        return self.names[place] if place < len(self.names) else f"{place}"

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors by path, in the signature's order. The first is the input."""
        bound = {self._name(place): x for place, x in enumerate(self.args)}
        bound.update({name: self.kwargs[name] for name in self.names if name in self.kwargs})
        return tensors_of({**bound, **self.kwargs})

    def input(self) -> Tensor:
        """Return the call's first tensor."""
        if self.args and isinstance(self.args[0], Tensor):
            return self.args[0]
        for x in self.tensors().values():
            return x
        raise TypeError("The call has no tensor. Pass the model's input, as a tensor.")

    def kind(self, paths: Iterable[str]) -> CallKind:
        """Return the paths of the call's tensors, and the switches that it sets."""
        given = [(self._name(place), x) for place, x in enumerate(self.args)]
        switches = [
            (name, x)
            for name, x in (*given, *self.kwargs.items())
            if type(x) is bool or (type(x) is str and x.isidentifier())
        ]
        return *paths, *switches

    def with_tensors(self, new: Mapping[str, Tensor]) -> "Arguments":
        """Return the same arguments, with other tensors at these paths."""

        def visit(path: str, value: object) -> object:
            return new.get(path, value)

        args = [map_values(visit, x, self._name(place)) for place, x in enumerate(self.args)]
        return Arguments(self.names, tuple(args), map_values(visit, self.kwargs))

    def with_input(self, x: Tensor) -> "Arguments":
        """Return the same arguments, with another input."""
        return self.with_tensors({next(iter(self.tensors())): x})


class Follower(NamedTuple):
    """Describes a further argument that is padded with the input."""

    axes: tuple[int, ...]
    scales: tuple[Scale, ...]
    fill: Fill  # None for the input's.
    is_square: bool = False  # Whether its last two axes both follow one, as a full mask's do.

    def at(self, x: Tensor, sizes: Sizes, fill: Fill) -> Tensor:
        """Return `x`, padded or cropped to suit an input of these sizes."""
        own = [scale.at(size) for scale, size in zip(self.scales, sizes, strict=True)]
        fill = fill_or_default(x, len(sizes), fill if self.fill is None else self.fill)
        if self.is_square:
            return fit(x, own * 2, dims=(-2, -1), anchor="start", fill=fill)
        return fit(x, own, dims=self.axes, anchor="start", fill=fill)

    def check(self, path: str, x: Tensor, sizes: Sizes) -> None:
        """Raise unless `x` is in proportion to an input of these sizes, but for rounding."""
        for axis, scale, size in zip(self.axes, self.scales, sizes, strict=True):
            gap = x.shape[axis] * scale.over - size * scale.times if axis < x.dim() else None
            unit = max(scale.times, scale.over)
            if gap is None or known(gap >= scale.over) or known(gap <= -unit):
                raise ShapeError(
                    f"The argument {path} has shape {tuple(x.shape)}, but it follows an input of "
                    f"sizes {tuple(sizes)}, so axis {axis} should be {scale.at(size)}. Resize it, "
                    "or find the rule from an example with these proportions."
                )


def fill_or_default(x: Tensor, axis_count: int, fill: Fill) -> Number | str:
    """Return `fill`, or its default. Zeros cost a denoiser 4 to 5 dB at an image's edge."""
    if fill is not None:
        return fill
    is_empty = known(x.numel() == 0)  # It has nothing to reflect.
    return "reflect" if axis_count > 1 and x.is_floating_point() and not is_empty else 0


def method_of(function: str, fn: object) -> tuple[nn.Module, str]:
    """Return the module that `fn` belongs to, and the name of the method."""
    if isinstance(fn, nn.Module):
        return fn, "forward"
    module = getattr(fn, "__self__", None)
    if isinstance(module, nn.Module):
        # Its own name may be a decorator's.
        for kind in type(module).__mro__:
            for name, value in vars(kind).items():
                if value is getattr(fn, "__func__", None):
                    return module, "forward" if kind is nn.Module else name
    raise TypeError(
        f"{function}() takes a torch.nn.Module or one of its methods, as in vae.encode, not a "
        f"{type(fn).__name__}. Put a plain function in a module's forward."
    )


def find_followers(call: Arguments, axes: tuple[int, ...], follow: Follow) -> dict[str, Follower]:
    """Return the arguments that `follow` names by path, with their scales in this call."""
    names = [follow] if isinstance(follow, str) else follow
    fills = names if isinstance(names, Mapping) else dict.fromkeys(names)
    (_, first), *others = call.tensors().items()
    found = {}
    for name, fill in fills.items():
        named = [(path, x) for path, x in others if is_within(path, name)]
        if not named:
            raise ValueError(
                f"follow names {name!r}, but the call has no such tensor beside the input. Pass it "
                f"in the example, or name one of {[path for path, _ in others]}."
            )
        for path, x in named:
            own = _axes_with_sizes(x, first, axes) or matching_axes(axes, first.dim(), x.dim())
            if own is None or not x.numel():
                raise ShapeError(
                    f"follow names {path}, but its shape {tuple(x.shape)} does not have the axes "
                    f"{axes} of the input's {tuple(first.shape)}. Leave it out of follow."
                )
            is_square = len(axes) == 1 and x.dim() > 1 and {*x.shape[-2:]} == {first.shape[axes[0]]}
            is_square = is_square and (x.dim() > 2 or len(x) != len(first))
            scales = [_ratio(x.shape[a], first.shape[b]) for a, b in zip(own, axes, strict=True)]
            found[path] = Follower(own, tuple(scales), fill, is_square)
    return found


def follow_hint(others: Collection[str]) -> str:
    """Return the sentence that offers `follow=` for these arguments, if there are any."""
    if not others:
        return ""
    return f" If {' or '.join(others)} must grow with the input, name it in follow=."


def _ratio(size: int, input_size: int) -> Scale:
    """Return the scale from `input_size` to `size`, such as a half from 101 to 51."""
    shrink = Scale.of(Fraction(1, max(round(input_size / size), 1)))
    return shrink if shrink.at(input_size) == size else Scale.of(Fraction(size, input_size))


def has_sizes_of(x: Tensor, first: Tensor, axes: tuple[int, ...]) -> bool:
    """Return True if `x` has the input's sizes, as a mask or labels would."""
    if len(axes) == 1 and x.dim() < min(first.dim(), 2):  # One value for each sample.
        return False
    return _axes_with_sizes(x, first, axes) is not None


def _axes_with_sizes(x: Tensor, first: Tensor, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    places = [matching_axes(axes, first.dim(), x.dim())]
    if len(axes) > 1:
        places += [tuple(range(i, i + len(axes))) for i in range(1, x.dim() - len(axes) + 1)]
    for own in filter(None, places):
        if all(known(x.shape[a] == first.shape[b]) for a, b in zip(own, axes, strict=True)):
            return own
    return None

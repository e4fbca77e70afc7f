"""Defines `SizeRule`: the sizes that a model takes, and the size of its output."""

import math
import numbers
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .._runtime.errors import ShapeError
from .._runtime.symbolic import known, larger
from .options import Axes, parse_integers

Ratio = int | float | Fraction


class Scale(NamedTuple):
    """Computes an output's size, `ceil(scale * n + offset)`, in integers that a tracer follows."""

    times: int
    plus: int
    over: int

    @classmethod
    def of(cls, scale: Ratio, offset: Ratio = 0) -> "Scale":
        if type(scale) is int and type(offset) is int:
            return cls(scale, offset, 1)
        scale, offset = Fraction(scale), Fraction(offset)
        over = math.lcm(scale.denominator, offset.denominator)
        return cls(int(scale * over), int(offset * over), over)

    def at(self, size: Any) -> Any:
        return (size * self.times + (self.plus + self.over - 1)) // self.over

    def __str__(self) -> str:
        scale, offset = Fraction(self.times, self.over), Fraction(self.plus, self.over)
        term = "n" if scale.numerator == 1 else f"{scale.numerator}n"
        if scale.denominator > 1:
            term += f"/{scale.denominator}"
        return term + (f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else "")


class SizeRule:
    """Describes the valid sizes of a model's input, and the size of its output.

    Valid sizes are `multiple * k + remainder`, from `minimum` up. For an input of size `n`, the
    output's is `ceil(scale * n + offset)`. Each argument is one value, or one for each axis.
    `size_rule` finds the rule of a model. A rule can be pickled.

    Args:
        multiple: The step between valid sizes.
        remainder: What is left of a valid size after dividing by `multiple`.
        minimum: No valid size is smaller.
        scale: The output's size over the input's. A float is rounded to a nearby fraction.
        offset: A constant that is added to the output's size.
        dims: The input's axes. The default is axis 2 and up, from rank 4.

    Raises:
        TypeError: A value is not a number of the right kind.
        ValueError: A value is out of range, or two arguments differ in their number of axes.

    Examples:
        >>> SizeRule(8, 4, minimum=92, offset=-88).next((50, 135))
        (92, 140)
        >>> print(SizeRule(4, 1))
        Valid sizes: 4k+1.
    """

    # A rule that was probed may have these. Both hold places among the axes.
    _fixed: tuple[int, ...] = ()  # Their only size is their minimum.
    _tied: tuple[int, ...] = ()  # They must be equal.
    _minimum_alone: tuple[int, ...] = ()  # Of each axis, while another has its own minimum.

    def __init__(
        self,
        multiple: int | Sequence[int],
        remainder: int | Sequence[int] = 0,
        *,
        minimum: int | Sequence[int] = 1,
        scale: Ratio | Sequence[Ratio] = 1,
        offset: Ratio | Sequence[Ratio] = 0,
        dims: Axes | None = None,
    ) -> None:
        self.multiple = parse_integers("multiple", multiple, least=1)
        self.remainder = parse_integers("remainder", remainder, least=0)
        self.minimum = parse_integers("minimum", minimum, least=1)
        self.scale, self.offset = parse_ratios("scale", scale), parse_ratios("offset", offset)
        self.dims = parse_dims(dims)
        counts = {len(value) for value in self._fields().values() if isinstance(value, tuple)}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(
                f"Give one value, or one for each axis: {self!r} has {sorted(counts)} of them."
            )
        self._count = counts.pop() if counts else None
        for multiple, remainder, _ in self._classes(self._count or 1):
            if remainder >= multiple:
                raise ValueError(
                    f"remainder must be less than multiple, but {remainder} is not less than "
                    f"{multiple}. For a least size, pass minimum=."
                )
        self._scales = scales_for(self.scale, self.offset, self._count or 1)

    def next(self, sizes: Any) -> Any:
        """Return the smallest valid sizes that are no smaller than `sizes`: one, or one per axis.

        Raises:
            ShapeError: The rule has another number of axes, or a fixed size that is smaller.
        """
        if not isinstance(sizes, (tuple, list)):
            return self.next((sizes,))[0]
        if self._count is not None and self._count != len(sizes):
            raise ShapeError(
                f"The rule is for {self._count} axes, but got the sizes {tuple(sizes)}. Pass one "
                "size for each of its axes, or name as many axes with dims=."
            )
        wanted = list(sizes)
        for place in self._tied:
            for other in self._tied:
                wanted[place] = larger(wanted[place], sizes[other])
        valid, classes = [], self._classes(len(sizes))
        is_large = (known(size >= each[2]) for size, each in zip(wanted, classes, strict=True))
        alone = (
            self._minimum_alone
            if self._minimum_alone not in ((), self.minimum) and any(is_large)
            else ()
        )
        for place, (multiple, remainder, minimum) in enumerate(classes):
            size, minimum = wanted[place], alone[place] if alone else minimum
            if place in self._fixed:
                if known(size > minimum):
                    raise ShapeError(
                        f"The sizes {tuple(sizes)} are too large: the model has a fixed size of "
                        f"{minimum} there. Resize the input, or run it in sliding windows."
                    )
                valid.append(minimum)
                continue
            steps = (size + (multiple - 1 - remainder)) // multiple
            if type(size) is int or minimum > (remainder or multiple):
                steps = larger(steps, -((remainder - minimum) // multiple))
            valid.append(steps * multiple + remainder)
        return tuple(valid)

    def _classes(self, count: int) -> list[tuple[int, int, int]]:
        """Return the multiple, remainder and minimum of each axis."""
        fields = self.multiple, self.remainder, self.minimum
        return list(zip(*[for_each(value, count) for value in fields], strict=True))

    def _groups(self, count: int) -> list[tuple[int, ...]]:
        """Return the places that may change, with those that must be equal in one group."""
        free = [(place,) for place in range(count) if place not in (*self._fixed, *self._tied)]
        return [*free, self._tied] if self._tied else [*free]

    def _fields(self) -> dict[str, Any]:
        names = "multiple", "remainder", "minimum", "scale", "offset", "dims"
        return {name: getattr(self, name) for name in names}

    def _sizes_in_words(self) -> str:
        words = []
        for place, (multiple, remainder, minimum) in enumerate(self._classes(self._count or 1)):
            form = "any" if multiple == 1 else f"{multiple}k"
            if remainder:
                form += f"+{remainder}"
            if minimum > (remainder or multiple):
                form += f" from {minimum}"
            words.append(f"only {minimum}" if place in self._fixed else form)
        axes = (
            f" on {'axes' if len(self.dims) > 1 else 'axis'} {_listed(self.dims)}"
            if self.dims
            else ""
        )
        square = " They must be square." if self._tied else ""
        return f"Valid sizes{axes}: {in_words(words)}.{square}"

    def __str__(self) -> str:
        output = in_words([str(scale) for scale in self._scales])
        sizes = self._sizes_in_words()
        return sizes if output == "n" else f"{sizes}\nThe output has size {output}."

    def __repr__(self) -> str:
        usual = {"remainder": 0, "minimum": 1, "scale": 1, "offset": 0, "dims": None}
        given = [f"{k}={v!r}" for k, v in self._fields().items() if k not in usual or v != usual[k]]
        return f"SizeRule({', '.join(given)})"

    def _key(self) -> tuple[Any, ...]:
        return *self._fields().values(), self._fixed, self._tied

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SizeRule) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def in_words(each: Sequence[str]) -> str:
    """Join the words for each axis, or give them once where all axes agree."""
    return each[0] if len(set(each)) == 1 else " by ".join(each)


def _listed(axes: Sequence[int]) -> str:
    return ", ".join(map(str, axes))


def for_each(value: Any, count: int) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * count


def scales_for(
    scale: Ratio | tuple[Ratio, ...], offset: Ratio | tuple[Ratio, ...], count: int
) -> tuple[Scale, ...]:
    """Return a `Scale` for each axis, from a parsed scale and offset."""
    scales, offsets = for_each(scale, count), for_each(offset, count)
    if len(scales) != count or len(offsets) != count:
        raise ValueError(f"scale and offset take one value, or one for each of the {count} axes.")
    if any(each <= 0 for each in scales):
        raise ValueError(f"scale must be more than 0, not {scale}.")
    return tuple([Scale.of(*pair) for pair in zip(scales, offsets, strict=True)])


def parse_ratios(name: str, given: Ratio | Sequence[Ratio]) -> Ratio | tuple[Ratio, ...]:
    """Return an int or a fraction, or a tuple of them."""
    if isinstance(given, (list, tuple)):
        return tuple([_parse_ratio(name, item) for item in given])
    return _parse_ratio(name, given)


def _parse_ratio(name: str, given: Any) -> int | Fraction:
    if type(given) is int:
        return given
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not math.isfinite(given):
        raise TypeError(f"{name} takes finite numbers or fractions, not {given!r}.")
    exact = given if isinstance(given, Fraction) else Fraction(float(given)).limit_denominator()
    return operator.index(exact.numerator) if exact.denominator == 1 else exact


def parse_dims(dims: Axes | None) -> tuple[int, ...] | None:
    return None if dims is None else for_each(parse_integers("dims", dims), 1)


def axes_of(shape: Sequence[Any], dims: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the axes that follow a rule, none of them negative."""
    rank = len(shape)
    if dims is None:
        if rank < 4:
            raise ShapeError(
                f"The input has shape {tuple(shape)}, which does not show the axes that may "
                "change. Name them: dims=-1 for (B, C, T), dims=1 for (B, T, C), or dims=(-2, -1) "
                "for an image with no batch axis."
            )
        return tuple(range(2, rank))
    axes = tuple([axis % rank for axis in dims if -rank <= axis < rank])
    if not axes or len(set(axes)) != len(dims):
        raise ShapeError(
            f"dims={dims} does not name distinct axes of a tensor of shape {tuple(shape)}. Pass "
            "other dims, or add the batch axis if it is missing."
        )
    return axes


def matching_axes(axes: Sequence[int], rank: int, other_rank: int) -> tuple[int, ...] | None:
    """Return the same axes in a tensor of another rank, or None if it has no such axes.

    The last axes stay last, and others keep their place.
    """
    shift = other_rank - rank if rank - 1 in axes else 0
    found = tuple([axis + shift for axis in axes])
    return found if all(0 <= axis < other_rank for axis in found) else None

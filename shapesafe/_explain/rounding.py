"""Proves that a model only needs its input to be a multiple, and finds the line that fixes it.

The proof is that the same call runs at another size, and that the sizes at which it runs are plain
multiples. Each fix is tried on a copy before it is offered.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._align.options import Axes
from .._align.size_rule import axes_of, for_each, matching_axes, parse_dims
from .._models.any_size import (
    Arguments,
    Follow,
    ProbedRule,
    Prober,
    Sizes,
    any_size,
    find_followers,
)
from .._models.patch import patch
from .._runtime.errors import ShapeError
from .._runtime.trees import tensors_of
from .history import Clash
from .replay import ReplayableCall

_USUAL_MULTIPLES = 8, 32, 64, 128, 256, 14, 56, 224, 12, 48, 96, 160, 320
_MOST_REMAINDERS = 16  # That are tried on each set of axes.
_MOST_REAL_POSITIONS = 1 << 18  # Of a guess that needs real passes, unless the input is as large.
_NEEDS_MULTIPLE = re.compile(r"divi[ds]|invalid for input|multiple|shape mismatch", re.IGNORECASE)


class Sizing(NamedTuple):
    """Holds a call's input, and the rule for its sizes. A place counts among the rule's axes."""

    call: ReplayableCall
    prober: Prober
    rule: ProbedRule
    follow: Follow

    @property
    def valid(self) -> Sizes:
        """Return the next valid sizes."""
        return self.rule.next(self.prober.sizes)

    @property
    def multiples(self) -> Sizes:
        """Return the step between valid sizes, at each place."""
        return for_each(self.rule.multiple, len(self.prober.sizes))

    def off_places(self) -> list[int]:
        """Return the places where the input's size is not of the rule's form."""
        steps = zip(self.prober.sizes, self.valid, self.multiples, strict=True)
        return [place for place, (size, valid, step) in enumerate(steps) if (valid - size) % step]

    def needs_plain_multiples(self) -> bool:
        """Return True if the rule has no remainder at those places."""
        return all(self.valid[place] % self.multiples[place] == 0 for place in self.off_places())

    def moved(self, steps: int) -> Sizes:
        """Return the valid sizes that lie this many steps further at those places."""
        return tuple(
            size + steps * self.multiples[place] if place in self.off_places() else size
            for place, size in enumerate(self.valid)
        )


class Fix(NamedTuple):
    """Holds a line of code that was seen to fix the call. `{}` in it stands for the model."""

    code: str
    apply: Callable[[nn.Module], object]  # Does what the code does.
    outputs: dict[str, Tensor]
    note: str | None = None


def find_rule(
    call: ReplayableCall, clash: Clash, message: str, dims: Axes | None = None, follow: Follow = ()
) -> Sizing | None:
    """Return the rule of a call that fails, if the same call runs at a size that the rule has."""
    strided = [x.chain() for x in clash.origins if any(step.stride > 1 for step in x.chain())]
    roots = [chain[-1].argument for chain in strided if chain[-1].argument]
    if any(step.is_cut for origin in clash.origins for step in origin.chain()):
        return None  # A stray slice may go unnoticed at some sizes.
    # With no stride to show it, an axis of a sequence may as well hold features as time.
    has_evident_axes = dims is not None or call.arguments.input().ndim >= 4
    if not roots and (clash.axes or not (has_evident_axes and _NEEDS_MULTIPLE.search(message))):
        return None
    path = roots[0][0] if roots else next(iter(call.arguments.tensors()))
    failing = sorted({axis for root, axis in roots if root == path})
    stride = max((math.prod(step.stride for step in chain) for chain in strided), default=1)
    found = _prober_for(call, path, failing, dims, follow)
    if found is None:
        return None
    prober, follow = found
    places = [prober.axes.index(axis) for axis in failing if axis in prober.axes]
    for sizes in dict.fromkeys(_guesses(prober.sizes, places, stride)):
        is_huge = math.prod(sizes) > max(4 * math.prod(prober.sizes), _MOST_REAL_POSITIONS)
        if (prober.is_cheap or not is_huge) and prober.shapes_at(sizes) is not None:
            if (sizing := rule_at(call, prober, sizes, follow)) and _keeps_batch(sizing):
                return sizing
            return None
    return None


def rule_at(call: ReplayableCall, prober: Prober, sizes: Sizes, follow: Follow) -> Sizing | None:
    """Return the rule round `sizes`, if the input's own sizes break it and padding would do."""
    _, error, trace = prober.trace_at(sizes)
    if error is not None:
        return None
    sizing = Sizing(call, prober, ProbedRule(prober, sizes, trace), follow)
    with suppress(ShapeError):  # The input is larger than a fixed size.
        if sizing.off_places() and prober.shapes_at(sizing.valid) is not None:
            return sizing
    return None


def tell_cause(sizing: Sizing) -> Iterator[str]:
    """Yield the `Cause:` line, or the two readings of a rule that has a remainder."""
    sizes = "x".join(map(str, sizing.prober.sizes))
    if not sizing.needs_plain_multiples():
        yield f"The input is {sizes}, and the same call runs at {'x'.join(map(str, sizing.valid))}."
        yield str(sizing.rule).partition("\n")[0]
        yield (
            "Those are not plain multiples. Either a convolution or a pool lacks its padding, or "
            "the model is built for such sizes, as a causal video model is."
        )
        return
    multiples, axes = sizing.multiples, sizing.prober.axes
    if all(
        step == multiples[0] and n % step == 0
        for n, step in zip(sizing.valid, multiples, strict=True)
    ):
        needs = f"multiples of {multiples[0]}"
    else:
        off = sizing.off_places()
        needs = " and ".join(f"a multiple of {multiples[i]} on axis {axes[i]}" for i in off)
    if sizing.rule._tied:
        needs = f"a square input, with {needs}"
    yield f"Cause: the input is {sizes}, and this model needs {needs}."


def best_fix(sizing: Sizing, clash: Clash | None, prefers_patch: bool) -> Fix | None:
    """Return the fix that runs and changes the values least, or None if no fix runs."""
    if not sizing.needs_plain_multiples():
        return None
    searches = [lambda: _padding_fix(sizing), lambda: clash and _patching_fix(sizing, clash)]
    fixes = (fix for search in (searches[::-1] if prefers_patch else searches) if (fix := search()))
    first = next(fixes, None)
    if first is None or not (first.note or sizing.rule._mixing):
        return first
    # Through instance norm or the like, each fix changes every value by some amount.
    second = next(fixes, None)
    if second is None or second.note:
        return first
    return second if first.note else min(first, second, key=_distance_from_unfixed(sizing))


def _prober_for(
    call: ReplayableCall, path: str, failing: list[int], dims: Axes | None, follow: Follow
) -> tuple[Prober, Follow] | None:
    """Return a prober that resizes the tensor at `path`, and the arguments that follow it."""
    arguments, x = call.arguments, call.arguments.tensors()[path]
    if x is not arguments.input():
        if path not in arguments.names or len(arguments.args) > len(arguments.names):
            return None
        named = dict(zip(arguments.names, arguments.args, strict=False)) | arguments.kwargs
        arguments = Arguments((path,), (), named)
    weights = next((w for w in call.module.parameters() if w.is_floating_point()), None)
    if call.autocast and weights is not None:  # It casts nothing on the meta device.
        floats = {k: y for k, y in arguments.tensors().items() if y.is_floating_point()}
        arguments = arguments.with_tensors({k: y.to(weights.dtype) for k, y in floats.items()})
        x = arguments.input()
    if dims is not None:
        axes = axes_of(x.shape, parse_dims(dims))
    elif x.ndim >= 4:
        is_channels_last = 1 in failing and x.ndim == 4
        axes = (1, 2) if is_channels_last else tuple(sorted({*failing, *range(2, x.ndim)}))
    else:
        axes = tuple(failing) or (x.ndim - 1,)
    if 0 in axes and x.ndim > 2:
        return None
    others = {name: y for name, y in arguments.tensors().items() if y is not x}
    follow = follow or [name for name, y in others.items() if _grows_with(y, x, axes)]
    followers = find_followers(arguments, axes, follow)
    return Prober(call.module, call.method, arguments, axes, followers, is_alone=True), follow


def _grows_with(other: Tensor, x: Tensor, axes: tuple[int, ...]) -> bool:
    """Return True if `other` has the sizes of `x`, or the same fraction of each."""
    own = matching_axes(axes, x.ndim, other.ndim) if other.ndim > len(axes) else None
    pairs = [(other.shape[a], x.shape[b]) for a, b in zip(own or (), axes, strict=False)]
    strides = (1, 2, 4, 8, 16, 32, 64) if len(axes) > 1 and other.ndim == x.ndim else (1,)
    return bool(pairs) and any(
        all(1 < size == -(-whole // stride) for size, whole in pairs[-2:]) for stride in strides
    )


def _guesses(sizes: Sizes, failing: list[int], stride: int) -> Iterator[Sizes]:
    """Yield sizes that may be valid. Plain multiples come first, on few axes and then on all."""
    every = list(range(len(sizes)))
    groups = [group for group in (every[-2:], failing, every) if group and {*failing} <= {*group}]

    def rounded(group: Sequence[int], multiple: int, remainder: int = 0) -> Sizes:
        return tuple(
            size + (remainder - size) % multiple if place in group else size
            for place, size in enumerate(sizes)
        )

    for multiple in (stride, 2 * stride, *_USUAL_MULTIPLES):
        yield from (rounded(group, multiple) for group in groups)
        if len(sizes) == 2:  # Some models take only squares.
            yield (max(rounded(every, multiple)),) * 2
    step = 2 * stride
    for remainder in range(1, min(step, _MOST_REMAINDERS)):
        yield from (rounded(group, step, remainder) for group in groups[:2])
        yield from (rounded(group, step, -remainder) for group in groups[:1])


def _keeps_batch(sizing: Sizing) -> bool:
    """Return False if a larger input gives more samples, as a wrong `view(-1, n)` does."""
    here, there = (sizing.prober.shapes_at(sizes) for sizes in (sizing.valid, sizing.moved(1)))
    if 0 in sizing.prober.axes or here is None or there is None:
        return True
    return all((shape or ())[:1] == (there.get(path) or ())[:1] for path, shape in here.items())


def keeps_size(sizing: Sizing) -> bool:
    """Return True if, at valid sizes, some output has the sizes of the input."""
    shapes = (sizing.prober.shapes_at(sizing.valid) or {}).values()
    return any(shape and shape[-len(sizing.valid) :] == sizing.valid for shape in shapes)


def _patching_fix(sizing: Sizing, clash: Clash) -> Fix | None:
    """Return the call of `patch` that runs, and gives outputs of the input's size."""
    rank = len(clash.shapes[0]) if clash.axes else 0
    spatial = (1, 2) if rank == 4 and -3 in clash.axes else tuple(a + rank for a in clash.axes)
    choices: list[dict[str, Any]] = [{}, {"dims": spatial}]
    for options in choices if clash.axes else ():
        apply: Callable[[nn.Module], object] = partial(patch, **options)
        result, error = sizing.call.replay_after(apply)
        if error is None and _has_input_sizes(sizing, tensors_of(result)):
            spelt = "".join(f", {name}={value}" for name, value in options.items())
            return Fix(f"shapesafe.patch({{}}{spelt})", apply, tensors_of(result))
    return None


def _has_input_sizes(sizing: Sizing, outputs: dict[str, Tensor]) -> bool:
    """Return True if each output that has the input's sizes at valid ones has them here too."""
    prober = sizing.prober
    for path, shape in (prober.shapes_at(sizing.valid) or {}).items():
        axes = matching_axes(prober.axes, prober.call.input().ndim, len(shape or ())) or ()
        for axis, valid, given in zip(axes, sizing.valid, prober.sizes, strict=False):
            if shape and shape[axis] == valid and outputs[path].shape[axis] != given:
                return False
    return True


def _padding_fix(sizing: Sizing) -> Fix | None:
    """Return the call of `any_size` that runs."""
    call, prober = sizing.call, sizing.prober
    if prober.call.names != call.arguments.names:  # It would pad the first tensor, not the input.
        return None

    def apply(model: nn.Module, **options: Any) -> None:
        any_size(call.function_of(model), sizing.rule, **options)

    def attempt(**options: Any) -> tuple[dict[str, Tensor], Exception | None]:
        result, error = call.replay_after(partial(apply, **options))
        return tensors_of(result), error

    options: dict[str, Any] = {}
    outputs, error = attempt()
    if "NaN" in str(error):
        options["fill"] = "replicate"
    elif "uncropped=" in str(error):
        outputs, padded = attempt(uncropped=True)[0], prober.shapes_at(sizing.valid) or {}
        whole = [path for path, y in outputs.items() if y.shape == padded.get(path)]
        if 0 < len(whole) < len(outputs):
            options["uncropped"] = whole
    if options:
        outputs, error = attempt(**options)
    if error is not None or (code := _spell_any_size(sizing, options)) is None:
        return None
    note = "The outputs in uncropped= will be those of the padded input."
    return Fix(code, partial(apply, **options), outputs, note if "uncropped" in options else None)


def _distance_from_unfixed(sizing: Sizing) -> Callable[[Fix], float]:
    """Return a function that says how far a fix is from the unfixed model on a cropped input."""
    prober, below = sizing.prober, sizing.moved(-1)
    unfixed = None
    if prober.shapes_at(below) is not None:
        cropped = prober.call_at(below, prober.call)
        unfixed = sizing.call._replace(arguments=cropped).replay()[0]

    def distance(fix: Fix) -> float:
        for path, expected in tensors_of(unfixed).items():
            found = fix.outputs[path]
            if expected.is_floating_point() and not expected.is_meta:
                # The half that is far from the padded edge.
                kept = [
                    slice(n if n == m else max(min(n, m) // 2, 1))
                    for n, m in zip(expected.shape, found.shape, strict=True)
                ]
                return float((found[tuple(kept)] - expected[tuple(kept)]).float().norm())
        return 0.0

    return distance


def _spell_any_size(sizing: Sizing, options: dict[str, Any]) -> str | None:
    """Return the call of `any_size` as code, or None if an argument cannot be written out."""
    prober, method = sizing.prober, sizing.call.method
    example = prober.call_at(sizing.valid, prober.call)
    named = dict(example.kwargs)
    if prober.axes != tuple(range(2, example.input().ndim)) or example.input().ndim < 4:
        named["dims"] = prober.axes[0] if len(prober.axes) == 1 else prober.axes
    if sizing.follow:
        named["follow"] = sizing.follow
    try:
        parts = [*map(_spelt, example.args), *(f"{k}={_spelt(x)}" for k, x in named.items())]
    except TypeError:
        return None
    fn = "{}" if method == "forward" else f"{{}}.{method}"
    is_lone = len(parts) == 1 and example.args and isinstance(example.args[0], Tensor)
    rule = parts[0] if is_lone else f"shapesafe.size_rule({fn}, {', '.join(parts)})"
    rest = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"shapesafe.any_size({fn}, {rule}{rest})"


def _spelt(value: Any) -> str:
    """Return code that makes a value like this one. Raise TypeError for an unknown object."""
    if isinstance(value, Tensor):
        words = [*map(str, value.shape)] or ["()"]
        if value.dtype != torch.float32:
            words.append(f"dtype={value.dtype}")
        if not value.is_cpu:
            words.append(f'device="{value.device}"')
        maker = "rand" if value.is_floating_point() else "ones"
        return f"torch.{maker}({', '.join(words)})"
    if isinstance(value, Mapping):
        pairs = [f"{_spelt(key)}: {_spelt(x)}" for key, x in value.items()]
        return f"{{{', '.join(pairs)}}}" if pairs else "dict()"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelt, value))}{',' if len(value) == 1 else ''})"
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    raise TypeError(value)

"""Follows a checked call's outputs into the caller, and raises if a real value reads their pads.

Each followed tensor has two twins, which differ only where it holds, or was made from, skipped
padding. Every operator runs on both twins too. Its result is *tainted* where theirs differ.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._runtime.frames import users_line
from ..._runtime.model_copy import has_storage
from ..._runtime.torch_private.autograd import is_in_backward
from ..._runtime.torch_private.dispatch import no_subclass_function
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import Args, Function, Kwargs, argument, map_nested, nested
from ..._runtime.trial import Trial, is_in_trial, is_out_of_memory
from .compare import differences
from .history import History
from .ops import operators, target_of

_STATE = "_shapesafe_twins"
# These ask about a tensor or its graph, or assert something of it. They make no result from it.
_UNFOLLOWED = frozenset(
    operators("""isclose grad _base register_hook retain_grad requires_grad share_memory
    record_stream""")
)
# These give no tensor to follow, but must not get a value that has mixed in padding.
_ENDS = frozenset(operators("__bool__ __index__ __dlpack__ equal allclose"))
_BACKWARDS = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
_TESTS = frozenset(operators("all any"))  # Over a whole tensor, these are assertions too.
_EXPORTS = frozenset(operators("tolist item numpy __array__ __float__ __int__"))
_SOFTMAX = frozenset(operators("softmax"))
_SHIFTS = frozenset(operators("max amax"))  # A softmax by hand subtracts one of these first.
_SUBTRACTIONS = frozenset(operators("sub __sub__ __isub__"))
# A softmax over the padding is sound if these then mask its result and normalise it again.
_RENORMALISING = _SUBTRACTIONS | frozenset(
    operators("""add clamp clamp_min detach div exp float log log_softmax masked_fill mul
    softmax sum to type_as unsqueeze where bfloat16 half""")
)
_NEW_AXES = frozenset(operators("__getitem__ view reshape"))  # As in `largest[:, None]`.
_EXPANSIONS = frozenset(operators("expand expand_as"))
_DIFFS = frozenset(operators("diff"))
_REDUCTIONS = frozenset(operators("sum mean max amax"))
_SELECTIONS = frozenset(operators("__getitem__ select unbind gather take_along_dim"))
_HALF_UNITS = 4
_TOOK_THE_LAST = "took the last position, which in some rows is padding"


@dataclass(eq=False)
class CheckedCall:
    """Describes the call that followed tensors come from: its model, its masks and its kinds."""

    model_name: str
    masks: list[Tensor]  # The call's own: bool `(batch, time)`, True on padding.
    history: History
    kinds: list[Hashable]  # The call's own, which a misuse sends back to the check.
    patterns: list[Tensor]  # The masks, and what the caller's slices and reshapes made of them.


@dataclass(eq=False)
class _Twins:
    origin: CheckedCall
    make: Callable[[], tuple[Tensor, ...]]  # An output that is never used needs no copies.
    is_step: bool = False  # It comes from one position of each row, as in a loop over time.
    misuse: str | None = None  # What made it, if it must not be used.
    may_cancel: bool = False  # Whether that was a softmax, or the maximum that one subtracts.
    steps: int | None = None  # If it was a diff: the length of its time axis, which a mask may cut.

    @cached_property
    def pair(self) -> tuple[Tensor, ...]:
        pair, self.make = self.make(), lambda: pair
        return pair

    def taint(self) -> Tensor:
        return _taint(self.pair[0], self.pair[1])


class Followed(Tensor):
    """Repeats each operator on its twins. An output takes this class in place, within its graph."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Followed and kind is not Tensor for kind in types):
            return func(*map_nested(_exported, cls, args), **map_nested(_exported, cls, kwargs))
        with no_subclass_function():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            return _run(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> str | Args:
        return _exported(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return repr(_exported(self))

    def __format__(self, spec: str) -> str:
        return format(_exported(self), spec)


def follow(x: Tensor, pads: Tensor, other: Tensor, origin: CheckedCall) -> None:
    """Follow an output. Where `pads` is True it might as well have held the values of `other`."""
    if type(x) is Tensor and has_storage(x):
        values = x.detach()
        _attach(x, _Twins(origin, lambda: (values.clone(), _with_other_pads(values, pads, other))))


def _with_other_pads(values: Tensor, pads: Tensor, other: Tensor) -> Tensor:
    """Return the noisy twin. Every second pad gets a real token, so that an argmax varies too."""
    twin = torch.where(pads, other, values).contiguous()
    if twin.ndim > 1 and torch.equal(is_pad := pads.any(-1).flatten(), pads.all(-1).flatten()):
        tokens, places = twin.view(len(is_pad), -1), is_pad.nonzero()[::2, 0]
        if len(real := (~is_pad).nonzero()[:, 0]):
            tokens[places] = tokens[real[places % len(real)]]
    return twin


def release(x: Tensor) -> Tensor:
    """Make a followed tensor an ordinary one again."""
    x.__class__ = Tensor
    vars(x).pop(_STATE, None)
    return x


def hand_over(x: Tensor) -> None:
    """Stop following a tensor that enters another checked model, unless it must not be used."""
    _exported(x)
    release(x)


def _attach(x: Tensor, twins: _Twins) -> None:
    vars(x)[_STATE] = twins
    x.__class__ = Followed


def _twins_of(x: Tensor) -> _Twins:
    return vars(x)[_STATE]


def _exported(x: Tensor) -> Tensor:
    """Return the tensor for code that is not followed, unless it must not be used."""
    if _twins_of(x).misuse:
        _raise_for_use(_twins_of(x))
    with no_subclass_function():
        return x.as_subclass(Tensor)


def _taint(quiet: Tensor, noisy: Tensor, least: float = 0) -> Tensor:
    """Return True where two twins differ by more than rounding, and by more than `least`."""
    rounding = torch.finfo(quiet.dtype).eps if quiet.is_floating_point() else 0
    return differences(quiet, noisy, max(1e-5, rounding, least))


def _run(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Run one of the caller's operators, and follow its results."""
    inputs = [_twins_of(x) for x in nested(Followed, (args, kwargs))]
    if not inputs or func in _UNFOLLOWED or is_in_backward() or is_recording() or is_in_trial():
        return func(*args, **kwargs)
    if func in _ENDS or func in _BACKWARDS:
        map_nested(_exported, Followed, args[:1] if func in _BACKWARDS else args)
        return func(*args, **kwargs)
    if func in _EXPORTS and inputs[0].is_step:
        _raise(inputs[0].origin, "exported one position of each row, which in some rows is padding")
    if (target := target_of(func, args, kwargs)) is not None:
        for twins in inputs:
            _ = twins.pair  # It is made from the values that are about to change.
    result = func(*args, **kwargs)
    outputs = nested(Tensor, result if target is None else target)
    for twins in inputs if outputs or func in _EXPORTS else ():
        may_mask = twins.steps is not None and bool(outputs)
        may_cancel = twins.may_cancel and bool(outputs) and _may_renormalise(func, outputs, inputs)
        if twins.misuse and not (may_mask or may_cancel):
            _raise_for_use(twins)
    if func in _TESTS and outputs[0].ndim == 0 and not inputs[0].misuse:
        return result
    if outputs and all(type(x) in (Tensor, Followed) and has_storage(x) for x in outputs):
        with torch.no_grad():
            _follow_results(_Operation(func, args, kwargs, inputs), outputs)
    return result


def _may_renormalise(func: Function, outputs: list[Tensor], inputs: list[_Twins]) -> bool:
    """Return True for a step of a masked softmax. A larger result has applied its weights."""
    if func in _NEW_AXES or func in _EXPANSIONS:
        return outputs[0].ndim > inputs[0].pair[0].ndim or func in _EXPANSIONS
    sizes = [twins.pair[0].numel() for twins in inputs if twins.misuse or func in _SUBTRACTIONS]
    return func in _RENORMALISING and outputs[0].numel() <= max(sizes)


@dataclass
class _Operation:
    """Holds one operator of the caller's, with the twins of its followed arguments."""

    func: Function
    args: Args
    kwargs: Kwargs
    inputs: list[_Twins]

    def on(self, replace: Callable[[_Twins], Tensor]) -> list[Tensor]:
        """Return its results with each followed argument replaced, or none if it then fails."""
        trial = Trial(nn.Module())  # It spares the caller's tensors and random numbers.

        def replaced(x: Tensor) -> Tensor:
            return replace(_twins_of(x)) if type(x) is Followed else trial.copy(x)

        args, kwargs = map_nested(replaced, Tensor, (self.args, self.kwargs))
        target = target_of(self.func, args, kwargs)
        try:
            result = trial.run(lambda: self.func(*args, **kwargs))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return []
        return nested(Tensor, result if target is None else target)


def _follow_results(operation: _Operation, outputs: list[Tensor]) -> None:
    origin, name = operation.inputs[0].origin, getattr(operation.func, "__name__", "an operator")
    quiet = operation.on(lambda twins: twins.pair[0])
    noisy = operation.on(lambda twins: twins.pair[1])
    is_comparable = len({tuple(x.shape for x in each) for each in (quiet, noisy, outputs)}) == 1
    pending = next((twins for twins in operation.inputs if twins.misuse), None)
    # The steps of a softmax that is normalised again each round, in the twins too.
    least = _HALF_UNITS * origin.history.rounding if pending and pending.may_cancel else 0
    taints = list(map(partial(_taint, least=least), quiet, noisy)) if is_comparable else []
    from_step = any(twins.is_step for twins in operation.inputs)
    picks_step = any(x.any() for x in taints) and _picks_one_position(operation)
    misuses: list[str] = []
    for at, x in enumerate(outputs):
        if not (is_comparable and taints[at].any()):
            release(x)
            continue
        twins = _Twins(origin, partial(tuple, (quiet[at], noisy[at])), picks_step)
        if not _lies_on_pads(taints[at], origin.patterns):
            twins.is_step |= from_step and name not in ("stack", "cat")
            if pending is not None:
                twins.misuse, twins.may_cancel = pending.misuse, pending.may_cancel
                twins.steps = pending.steps
                if pending.steps is not None and pending.steps not in x.shape:
                    _raise_for_use(pending)
            elif (not from_step or x.ndim == 0) and _spreads(operation, at, taints[at]):
                twins.misuse = f"mixed padding into other values, with {name}"
                _allow_for_later_mask(operation, x, twins)
                misuses += [] if twins.may_cancel or twins.steps else [twins.misuse]
        _attach(x, twins)
    # One result of several may never be used, as an LSTM's last state often is not.
    if len(misuses) == len(outputs):
        _raise(origin, misuses[0])


def _allow_for_later_mask(operation: _Operation, x: Tensor, twins: _Twins) -> None:
    """Put off the error for a result whose padding a later mask can still take out.

    A softmax can be normalised again, and a maximum can be its shift. A diff is wrong only at the
    step from a row's last token to its first pad.
    """
    func, history = operation.func, twins.origin.history
    twins.may_cancel = func in _SOFTMAX or (func in _SHIFTS and x.is_floating_point())
    if twins.may_cancel and x.itemsize == 2:
        history.rounding = max(history.rounding, torch.finfo(x.dtype).eps)
    if func in _DIFFS:
        twins.steps = x.shape[argument(operation.args, operation.kwargs, 2, "dim", -1)]


def _readings(shape: Sequence[int], pattern: Tensor) -> Iterator[tuple[int, ...]]:
    """Yield each choice of axes that has the pattern's shape."""
    for axes in itertools.permutations(range(len(shape)), pattern.ndim):
        if tuple(shape[axis] for axis in axes) == pattern.shape:
            yield axes


def _along(values: Tensor, axes: tuple[int, ...], rank: int) -> Tensor:
    """Return a view of `values` that has these axes of a tensor of that rank."""
    spread = values.reshape(*values.shape, *[1] * (rank - values.ndim))
    return spread.movedim(tuple(range(values.ndim)), axes)


def _lies_on_pads(taint: Tensor, patterns: list[Tensor]) -> bool:
    """Return True if all of `taint` is on padding. A pair of tokens is padding if either one is."""
    for pattern in patterns:
        for axes in _readings(taint.shape, pattern):
            taint = taint & ~_along(pattern.to(taint.device), axes, taint.ndim)
    return not taint.any()


def _spreads(operation: _Operation, at: int, taint: Tensor) -> bool:
    """Return True if a tainted value of that result comes from untainted ones too, off the pads.

    An operator that only moves or maps values passes, wherever it puts the pads.
    """

    def disturbed(twins: _Twins) -> Tensor:
        quiet, noisy = twins.pair
        # Zeros stay, since ReLU and dropout leave some in the pads of both twins.
        other = quiet * -2 if quiet.is_floating_point() else (quiet == 0).to(quiet.dtype)
        return torch.where(quiet != noisy, quiet, other)

    origin, first = operation.inputs[0].origin, operation.inputs[0]
    is_reduced = operation.func in _REDUCTIONS and taint.numel() < first.pair[0].numel()
    if is_reduced and _lies_on_pads(first.taint(), origin.masks):
        return True  # Over time. It may read nothing but pads, as under an inverted mask.
    before = operation.on(lambda twins: twins.pair[0].clone())
    after = operation.on(disturbed)
    if not (before and after) or not before[at].shape == after[at].shape == taint.shape:
        return False
    if not (_taint(before[at], after[at]) & taint).any():
        return False
    for twins in operation.inputs:
        if not twins.is_step and not _lies_on_pads(given := twins.taint(), origin.patterns):
            origin.patterns.extend(_pattern_in(given, origin))
    return not _lies_on_pads(taint, origin.patterns)


def _pattern_in(taint: Tensor, origin: CheckedCall) -> list[Tensor]:
    """Return the pads of a tensor that was sliced or reshaped: its taint, on the tokens' axes."""
    if taint.ndim < 2 or (taint.ndim == 2 and any(len(m) == len(taint) for m in origin.masks)):
        return []
    choices = [(0,)] if taint.ndim == 2 else itertools.combinations(range(taint.ndim), 2)
    patterns = [taint.any([a for a in range(taint.ndim) if a not in axes]) for axes in choices]
    tightest = min(patterns, key=lambda pattern: float(pattern.float().mean()))
    return [] if tightest.all() else [tightest]


def _picks_one_position(operation: _Operation) -> bool:
    """Return True if the operator takes one position from every row. It raises if that is `-1`.

    A loop over time, as in a CRF, takes each position in turn and masks it afterwards.
    """
    source = operation.args[0] if operation.args else None
    if operation.func not in _SELECTIONS or type(source) is not Followed:
        return False
    twins, rank = _twins_of(source), source.ndim
    taint = twins.taint()
    for mask in twins.origin.masks:
        if operation.func is Tensor.__getitem__ and _ends_a_row(operation.args[1], taint, mask):
            _raise(twins.origin, _TOOK_THE_LAST)
        for axes in _readings(source.shape, mask):
            if (taint & ~_along(mask.to(taint.device), axes, rank)).any():
                continue
            numbers = torch.arange(mask.numel(), device=source.device).view(mask.shape)
            numbers = _along(numbers, axes, rank).expand(source.shape)
            taken = nested(Tensor, operation.func(numbers, *operation.args[1:], **operation.kwargs))
            if taken[0].numel() * mask.shape[1] > math.prod(source.shape):
                return False
            rows, columns = taken[0].unique() // mask.shape[1], taken[0].unique() % mask.shape[1]
            if not len(rows) == len(rows.unique()) == len(mask):
                return False
            index = nested(slice, operation.args[1:])
            indices = [*(part.start or 0 for part in index), *_integers(operation.args[1:])]
            if -1 in indices and (columns == mask.shape[1] - 1).all():
                _raise(twins.origin, _TOOK_THE_LAST)
            return True
    return False


def _ends_a_row(index: object, taint: Tensor, mask: Tensor) -> bool:
    """Return True if the index has `-1` for the time, and takes rows that start with no pad."""
    parts, (batch, width) = index if isinstance(index, tuple) else (index,), mask.shape
    if batch == width or not all(type(part) in (int, slice) for part in parts):
        return False
    return any(
        part == -1
        and taint.shape[axis] == width
        and not taint[(*parts[:axis], 0, *parts[axis + 1 :])].any()
        for axis, part in enumerate(parts)
    )


def _integers(index: Args) -> list[int]:
    parts = index[0] if index and isinstance(index[0], tuple) else index
    return [part for part in parts if type(part) is int]


def _raise_for_use(twins: _Twins) -> NoReturn:
    _raise(twins.origin, f"used a value for which earlier code {twins.misuse}")


def _raise(origin: CheckedCall, what: str) -> NoReturn:
    for kind in origin.kinds:
        origin.history.passed.pop(kind, None)
    (file, line), _ = users_line()
    raise RuntimeError(
        f"skip_padding: the result depends on the padding of this {origin.model_name}'s output, "
        f"which was not computed. The code at {file}:{line} {what}.\nUsually a mean or a loss is "
        "not masked. Mask those positions, as in (hidden * mask[..., None]).sum(1) / mask.sum(1, "
        "keepdim=True), or take each row's last real token by its length. Before a max or a "
        "softmax, use scores.masked_fill(mask == 0, -torch.inf). If the padding is meant to be "
        "read, as a diffusion model reads its text, run the model padded with "
        "shapesafe.unpatch(model)."
    )

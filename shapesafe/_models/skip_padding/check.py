"""The check: a plain pass, a packed one, and one with noise on the stand-ins must all agree.

Each pass is a trial, on its own copy of the model and of the arguments.
"""

import gc
import random
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor, nn

from ..._runtime.model_copy import has_storage
from ..._runtime.trees import map_nested
from ..._runtime.trial import Trial, is_out_of_memory
from ..find_mask import Found
from ..wrap import drop_layers
from .comparing import (
    Output,
    differences,
    first_difference,
    has_only_padding,
    has_values,
    outputs_of,
    skipped_positions,
)
from .guard import LEFT_PADDING
from .layout import Layout, RunPadded
from .modes import NoCollectives, NoDropout, refuse_gradients
from .packed import Packed
from .passes import run_as
from .places import Places
from .state import changes, state_of
from .tokens import Batch, Tokens

# A model that drops a layer one time in ten often gives the same result twice.
_MOST_REPEATS = 8


class Subject(Protocol):
    """The call that is checked."""

    owner: Any
    module: nn.Module
    enter: Callable[..., Any]  # Of a module, its `forward`, and the arguments.
    args: Any
    kwargs: dict[str, Any]
    returned: set[Any]
    allows_fast_path: bool

    def layout_for(self, site: str, found: Found, may_be_square: bool) -> Layout | None: ...


class Pads(NamedTuple):
    """The positions of an output that are not the padded model's."""

    where: Tensor
    other: Tensor  # An output that is as good as the real one, and differs from it only there.
    were_equal: bool  # Whether they were the padded model's in this check, all the same.


class Verdict(NamedTuple):
    """What a check that passed has learnt."""

    sites: list[tuple[str, Found, Layout]]  # Where tokens were packed.
    pads: dict[str, Pads]  # By the output's path.
    changes_state: bool


class _Pass:
    """One pass, and what it gave."""

    is_trial = True
    own_hooks: Container[Any] = ()

    def __init__(
        self, check: "Check", packs: bool, noisy: bool = False, logs: bool = False
    ) -> None:
        self._call = call = check.call
        self.owner, self.allows_fast_path = call.owner, call.allows_fast_path
        self._packs, self._logs = packs, logs
        # Not torch's, since a draw would shift the numbers that the model itself gets.
        self._noise: Any = numpy.random.default_rng(0) if noisy else None
        self._known: dict[int, tuple[Layout, Places]] = {}
        self._held: list[Tensor] = []  # So that no other tensor gets one of their ids.
        self._alive: list[Any] = []
        self.layouts: list[Layout] = []
        self.sites: list[tuple[str, Found, Layout]] = []
        self.log: list[tuple[nn.Module | None, str, dict[str, Output]]] = []
        trial = Trial(check.model)
        check.names |= {module: name for name, module in trial.model.named_modules()}
        args, kwargs = trial.copy((call.args, call.kwargs))

        def forward() -> Any:
            torch.set_grad_enabled(check.needs_grad)
            return run_as(self, call.enter, trial.model, trial.model.forward, args, kwargs)

        # No backward follows, so the graph need keep no activation.
        no_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: None, refuse_gradients)
        result = trial.run(forward, no_saving, NoDropout(), NoCollectives())
        self.outputs = outputs_of(result, self._known)
        del result
        self._held.clear()
        self.state = self._kept(changes(check.state, state_of(trial.model)))

    def _kept(self, changed: dict[str, Any]) -> dict[str, Output]:
        for path, value in changed.items():
            if type(value) is Packed:
                raise RunPadded(_keeps(path))
        if any(ref() is not None for ref in self._alive):
            gc.collect()
            if any(ref() is not None for ref in self._alive):
                raise RunPadded("keeps its tokens after the call, as a cache does")
        return outputs_of(changed, {})

    def batch_for(self, site: str, found: Found, may_be_square: bool) -> Batch | None:
        layout = self._call.layout_for(site, found, may_be_square) if self._packs else None
        if layout is None:
            return None
        self.layouts.append(layout)
        self.sites.append((site, found._replace(tokens=found.tokens.detach()), layout))
        on_unpacking = self._note if self._logs else None
        disturb = self._disturb if self._noise else None
        return Batch(
            layout, disturb, frozenset(self._call.returned), on_unpacking, alive=self._alive
        )

    def leaving(self, tokens: Tokens) -> Tensor:
        if tokens.was_read and tokens.data.requires_grad:
            self._call.returned.add(tokens.origin)
        self._held.append(padded := tokens.padded())
        self._known[id(padded)] = tokens.batch.layout, tokens.places
        return padded

    def _disturb(self, tokens: Tokens) -> None:
        layout, values = tokens.batch.layout, tokens.data.detach()
        if values.is_floating_point() and values.numel():
            rows = layout.by_token(values, tokens.places, tokens.shape)
            shape = len(layout.stand_ins), *rows.shape[1:]
            noise = torch.from_numpy(self._noise.standard_normal(shape, numpy.float32)).to(rows)
            rows[layout.stand_ins.to(rows.device)] = noise * (4 * values.abs().mean() + 0.01)

    def _note(self, func: Any, result: Any) -> None:
        outputs = outputs_of(map_nested(Tokens.unpacked, Tokens, result), {})
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        copies = {k: Output(x.clone()) for k, (x, _) in outputs.items()}
        self.log.append((_first_module(frames), getattr(func, "__name__", "an operator"), copies))


class Check:
    """One check of one call. Its passes copy `model`, which no other thread can change."""

    model: nn.Module
    state: dict[str, Any]

    def __init__(self, call: Subject, needs_grad: bool, device: torch.device) -> None:
        self.call, self.needs_grad = call, needs_grad
        self.names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # In every copy.
        rounding = _rounding(list(call.module.parameters()), device)
        # Packed sums come in another order, and their rounding grows from layer to layer.
        self._loose = max(1e-4, 8 * rounding)
        # Under noise only a mixture of experts rounds differently, as its experts get other rows.
        self._tight = max(2e-5, 2 * rounding)
        self._unsteady: set[str] = set()  # The state that differs between two plain passes.

    def run(self) -> Verdict:
        """Return what the check learnt. It raises `RunPadded` if packing changed the result."""
        try:
            return self._run()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            where = self._named(_first_module(reversed(frames)))
            if isinstance(error, RunPadded):
                raise RunPadded(f"{error}{where}") from None
            first_line = f"{error}".partition("\n")[0]
            raise RunPadded(
                f"raised {type(error).__name__} in the check{where}: {first_line}"
            ) from None

    def _run(self) -> Verdict:
        self.model = Trial(self.call.module).model
        drop_layers(self.model)  # The call is inside the model's own layers already.
        if self.needs_grad:
            _open_gates(self.model)
        self.state = state_of(self.model)
        plain = self._steady_pass()
        if not has_values(plain.outputs):
            raise RunPadded("returns no finite tensor or number, so there is nothing to check")
        packed = _Pass(self, packs=True)
        if self._state_difference(plain, packed) is not None:
            self._repeats(plain)  # It may only hold a time, or a count of its own.
        self._compare(plain, packed, self._loose)
        for path, (x, _) in plain.outputs.items():
            if x.is_floating_point() and has_only_padding(x, packed.outputs[path].where):
                raise RunPadded(
                    "gives zeros on all real tokens, so its mask must have the other polarity. "
                    "Pass mask= a function that is True on real tokens"
                )
        pads = self._pads(packed, plain, were_equal=False)
        del plain
        noisy = _Pass(self, packs=True, noisy=True)
        self._compare(packed, noisy, self._tight)
        self._compare_updates(packed, noisy)
        for path, found in self._pads(packed, noisy, were_equal=True).items():
            pads[path] = found._replace(were_equal=path not in pads)
        return Verdict(packed.sites, pads, bool(packed.state))

    def _steady_pass(self) -> _Pass:
        """Run a plain pass. A model that draws from NumPy or Python in training goes to eval mode.

        Those generators belong to every thread, so they are never put back.
        """
        before = _shared_generators()
        plain = _Pass(self, packs=False)
        if _shared_generators() == before or all(map(self._repeats, [plain] * _MOST_REPEATS)):
            return plain
        for module in self.model.modules():
            # In training, a batch norm reads the padding.
            module.training = module.training and hasattr(module, "running_mean")
        if not self._repeats(plain := _Pass(self, packs=False)):
            raise RunPadded("gives another result each time, so there is nothing to check against")
        return plain

    def _repeats(self, plain: _Pass) -> bool:
        """True if another plain pass gives the same outputs."""
        again = _Pass(self, packs=False)
        if first_difference(plain.outputs, again.outputs, (), self._loose) is not None:
            return False
        while (path := self._state_difference(plain, again)) is not None:
            self._unsteady.add(path)
        return True

    def _compare(self, a: _Pass, b: _Pass, tolerance: float) -> None:
        if (path := first_difference(a.outputs, b.outputs, b.layouts, tolerance)) is not None:
            what = f"its output `{path}`" if path else "its output"
            if "loss" in path and any(not layout.real[:, 0].all() for layout in b.layouts):
                what += f". {LEFT_PADDING}"
            raise RunPadded(f"{self._culprit()}, which changes {what}")
        if (path := self._state_difference(a, b)) is None:
            return
        if isinstance(self.state.get(path), Tensor) or (a.state | b.state)[path].value.ndim:
            raise RunPadded(_keeps(path))
        raise RunPadded(f"{_keeps(path)}: the padding changes its attribute `{path}`")

    def _state_difference(self, a: _Pass, b: _Pass) -> str | None:
        paths = [path for path in a.state | b.state if path not in self._unsteady]
        old = outputs_of({path: self.state[path] for path in paths if path in self.state}, {})
        first, second = ({p: x for p, x in (old | s.state).items() if p in paths} for s in (a, b))
        return first_difference(first, second, (), self._loose)

    def _compare_updates(self, quiet: _Pass, noisy: _Pass) -> None:
        """Compare the steps of moving averages, which are far smaller than their values."""
        for path in (quiet.state.keys() | noisy.state.keys()) - self._unsteady:
            old = self.state.get(path)
            if isinstance(old, Tensor) and old.is_floating_point():
                a, b = (each.state.get(path, Output(old)).value for each in (quiet, noisy))
                is_step = a.shape == old.shape and a.device == old.device
                if is_step and differences(a - old.detach(), b - old.detach(), self._tight).any():
                    raise RunPadded(_keeps(path))

    def _pads(self, packed: _Pass, other: _Pass, were_equal: bool) -> dict[str, Pads]:
        """Return the pads of each output that differs between two passes."""
        found = {}
        for path, output in packed.outputs.items():
            theirs = other.outputs[path].value
            if (wrong := differences(output.value, theirs, self._loose)).any():
                where = skipped_positions(wrong, output, packed.layouts)
                found[path] = Pads(wrong if where is None else where, theirs, were_equal)
        return found

    def _culprit(self) -> str:
        """Name the first operator whose result on real tokens follows the stand-ins."""
        quiet, noisy = (_Pass(self, True, noisy, logs=True) for noisy in (False, True))
        for (module, name, a), (_, _, b) in zip(quiet.log, noisy.log, strict=False):
            if first_difference(a, b, quiet.layouts, self._tight) is not None:
                return f"reads its padding{self._named(module)}, with {name}"
        return f"reads its padding{self._named(self.call.module)}, or writes through a view"

    def _named(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        name, kind = self.names.get(module), type(module).__name__
        return f" in `{name}` ({kind})" if name else f" in {kind}"


def _keeps(path: str) -> str:
    return f"keeps something made from its tokens in `{path}`, padding and all"


def _open_gates(model: nn.Module) -> None:
    """Give a copy's trainable weights that are all zeros some values.

    A gate that starts at zero hides what lies behind it from the outputs, but not from its own
    gradient.
    """
    generator = torch.Generator().manual_seed(0)
    for x in model.parameters():
        is_trained = x.requires_grad and has_storage(x) and x.is_floating_point() and x.numel()
        if is_trained and not (x.flatten()[-1] or x.any()):
            values = torch.rand(x.shape, generator=generator, device="cpu") + 1
            x.data = values.to(x.data) / (4 * max(x.shape[-1:], default=1) ** 0.5)


def _shared_generators() -> tuple[Any, ...]:
    _, keys, position, *_ = numpy.random.get_state()
    return bytes(numpy.asarray(keys).data), position, random.getstate()


def _first_module(frames: Iterable[FrameType]) -> nn.Module | None:
    """Return the first module that is `self` in these frames."""
    for frame in frames:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return owner
    return None


def _rounding(weights: Sequence[Tensor], device: torch.device) -> float:
    """Return the coarsest precision that the model computes in."""
    dtypes = {x.dtype for x in weights if x.is_floating_point() and x.itemsize > 1} | {
        torch.float64
    }
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda":  # TF32, which cuDNN uses by default, has float16's precision.
        dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)

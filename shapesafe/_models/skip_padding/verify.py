"""Checks a call: a plain pass, a packed one, and one with noise on the stand-ins must all agree.

Each pass is a trial, on its own copy of the model and of the arguments.
"""

import gc
import random
import traceback
import weakref
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._runtime.model_copy import has_storage
from ..._runtime.trees import Args, Function, Kwargs
from ..._runtime.trial import NoCollectives, Trial, is_out_of_memory
from ..find_leak import leaking_module
from ..find_mask import MaskedTokens
from ..wrap import call_with, drop_layers
from . import compare
from .compare import PassOutput, changes, differences, first_difference, outputs_of, state_of
from .forward_pass import ForwardPass, ModelCall, thread
from .guard import LEFT_PADDING
from .layout import Layout, RunPadded
from .ops import first_module, operators
from .packed_tensor import Packed
from .tokens import Batch, Unpacking

_DROPOUTS = frozenset(
    operators("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
)
# Where each takes its `dropout_p`.
_ATTENTIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
# Their one float argument is the dropout, which cuDNN draws from a state of its own.
_RNNS = frozenset(operators("lstm gru rnn_tanh rnn_relu"))
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
# A model that drops a layer one time in ten often gives the same result twice.
_MOST_REPEATS = 8


class Pads(NamedTuple):
    """Marks the positions of an output that do not hold the padded model's values."""

    where: Tensor
    other: Tensor  # An output that is as good as the real one, and differs from it only there.
    were_equal: bool  # Whether they were the padded model's in this check, all the same.


class Verdict(NamedTuple):
    """Holds what a check has learnt about a call that passed it."""

    sites: list[tuple[str, MaskedTokens, Layout]]  # Where tokens were packed.
    pads: dict[str, Pads]  # By the output's path.
    changes_state: bool


class TrialPass(ForwardPass):
    """Runs one pass of a check, and holds what it gave."""

    is_trial = True

    def __init__(
        self, call: ModelCall, packs: bool, noisy: bool = False, logs: bool = False
    ) -> None:
        super().__init__(call)
        self._packs, self._logs = packs, logs
        # Not torch's, since a draw would shift the numbers that the model itself gets.
        self._noise = numpy.random.default_rng(0) if noisy else None
        self._alive: list[weakref.ref[Tensor]] = []
        self.sites: list[tuple[str, MaskedTokens, Layout]] = []
        self.log: list[Unpacking] = []
        self.outputs: dict[str, PassOutput] = {}
        self.state: dict[str, PassOutput] = {}  # What it changed in the model.

    @property
    def layouts(self) -> list[Layout]:
        return [batch.layout for batch in self.batches]

    def run_in(self, trial: Trial, arguments: tuple[Args, Kwargs]) -> None:
        """Run the pass on a trial's model, and keep its outputs."""
        args, kwargs = trial.copy(arguments)

        def forward() -> object:
            torch.set_grad_enabled(self.call.needs_grad)
            return self.run(trial.model, trial.model.forward, args, kwargs)

        # No backward follows, so the graph need keep no activation.
        no_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: None, _refuse_gradients)
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        modes = [NoDropout(), no_collectives()] if has_ranks else [NoDropout()]
        result = trial.run(forward, no_saving, *modes)
        self.outputs = outputs_of(result, self.unpacked)
        self.held.clear()

    def keep_state(self, changed: dict[str, object]) -> None:
        """Keep what the pass changed in the model. It raises if packed tokens outlive the pass."""
        for path, value in changed.items():
            if type(value) is Packed:
                raise RunPadded(_keeps(path))
        if any(ref() is not None for ref in self._alive):
            gc.collect()
            if any(ref() is not None for ref in self._alive):
                raise RunPadded("keeps its tokens after the call, as a cache does")
        self.state = outputs_of(changed, {})

    def batch_for(self, site: str, found: MaskedTokens, layout: Layout) -> Batch | None:
        if not self._packs:
            return None
        self.sites.append((site, found._replace(tokens=found.tokens.detach()), layout))
        returned, log = frozenset(self.call.returned), self.log if self._logs else None
        self.batches.append(Batch(layout, returned, noise=self._noise, log=log, alive=self._alive))
        return self.batches[-1]


class Check:
    """Checks one call, with these arguments. Its passes copy `model`, which nothing changes."""

    model: nn.Module
    state: dict[str, object]

    def __init__(
        self, call: ModelCall, arguments: tuple[Args, Kwargs], device: torch.device
    ) -> None:
        self.call, self._arguments = call, arguments
        self.names = weakref.WeakKeyDictionary[nn.Module, str]()  # In every copy.
        rounding = rounding_of(call.survey.weights, device)
        self._loose = packing_tolerance(rounding)
        # Under noise only a mixture of experts rounds differently, as its experts get other rows.
        self._tight = max(2e-5, 2 * rounding)
        self._is_coarse = rounding > torch.finfo(torch.float32).eps
        self._unsteady: set[str] = set()  # The state that differs between two plain passes.

    def run(self) -> Verdict:
        """Return what the check learnt. It raises `RunPadded` if packing changed the result."""
        try:
            return self._run()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            where = self._named(first_module(reversed(frames)))
            if isinstance(error, RunPadded):
                raise RunPadded(f"{error}{where}") from None
            first_line = f"{error}".partition("\n")[0]
            reason = f"raised {type(error).__name__} in the check{where}: {first_line}"
            raise RunPadded(reason) from None

    def _pass(self, packs: bool, noisy: bool = False, logs: bool = False) -> TrialPass:
        trial, each = Trial(self.model), TrialPass(self.call, packs, noisy, logs)
        self.names |= {module: name for name, module in trial.model.named_modules()}
        each.run_in(trial, self._arguments)
        each.keep_state(changes(self.state, state_of(trial.model)))
        return each

    def _run(self) -> Verdict:
        self.model = Trial(self.call.module).model
        drop_layers(self.model)  # The call is inside the model's own layers already.
        if self.call.needs_grad:
            _open_gates(self.model)
        self.state = state_of(self.model)
        plain = self._steady_pass()
        if not compare.has_values(plain.outputs):
            raise RunPadded("returns no finite tensor or number, so there is nothing to check")
        packed = self._pass(packs=True)
        if self._state_difference(plain, packed) is not None:
            self._repeats(plain)  # It may only hold a time, or a count of its own.
        if self._is_coarse:
            plain.outputs = compare.without_flips(plain.outputs, packed.outputs, packed.layouts)
        self._compare(plain, packed, self._loose)
        if is_inverted(plain, packed):
            raise RunPadded(
                "gives zeros on all real tokens, so its mask must have the other polarity. "
                "Pass mask= a function that is True on real tokens"
            )
        pads = self._pads(packed, plain, were_equal=False)
        del plain
        noisy = self._pass(packs=True, noisy=True)
        self._compare(packed, noisy, self._tight)
        if self._is_coarse:
            drift = compare.first_drift(packed.outputs, noisy.outputs, noisy.layouts, self._tight)
            self._refuse(drift, noisy)
        self._compare_updates(packed, noisy)
        for path, found in self._pads(packed, noisy, were_equal=True).items():
            pads[path] = found._replace(were_equal=path not in pads)
        return Verdict(packed.sites, pads, bool(packed.state))

    def _steady_pass(self) -> TrialPass:
        """Run a plain pass. A model that draws from NumPy or Python in training goes to eval mode.

        Those generators belong to every thread, so they are never put back.
        """
        before = _shared_generators()
        plain = self._pass(packs=False)
        if _shared_generators() == before or all(map(self._repeats, [plain] * _MOST_REPEATS)):
            return plain
        for module in self.model.modules():
            # In training, a batch norm reads the padding.
            module.training = module.training and hasattr(module, "running_mean")
        if not self._repeats(plain := self._pass(packs=False)):
            raise RunPadded("gives another result each time, so there is nothing to check against")
        return plain

    def _repeats(self, plain: TrialPass) -> bool:
        """Return True if another plain pass gives the same outputs."""
        again = self._pass(packs=False)
        if first_difference(plain.outputs, again.outputs, (), self._loose) is not None:
            return False
        while (path := self._state_difference(plain, again)) is not None:
            self._unsteady.add(path)
        return True

    def _compare(self, a: TrialPass, b: TrialPass, tolerance: float) -> None:
        self._refuse(first_difference(a.outputs, b.outputs, b.layouts, tolerance), b)
        if (path := self._state_difference(a, b)) is None:
            return
        if isinstance(self.state.get(path), Tensor) or (a.state | b.state)[path].value.ndim:
            raise RunPadded(_keeps(path))
        raise RunPadded(f"{_keeps(path)}: the padding changes its attribute `{path}`")

    def _refuse(self, path: str | None, packed: TrialPass) -> None:
        """Raise `RunPadded` if there is an output that differs."""
        if path is not None:
            what = f"its output `{path}`" if path else "its output"
            if "loss" in path and any(not layout.real[:, 0].all() for layout in packed.layouts):
                what += f". {LEFT_PADDING}"
            raise RunPadded(f"{self._blame()}, which changes {what}")

    def _state_difference(self, a: TrialPass, b: TrialPass) -> str | None:
        paths = [path for path in a.state | b.state if path not in self._unsteady]
        old = outputs_of({path: self.state[path] for path in paths if path in self.state}, {})
        first, second = ({p: x for p, x in (old | s.state).items() if p in paths} for s in (a, b))
        return first_difference(first, second, (), self._loose)

    def _compare_updates(self, quiet: TrialPass, noisy: TrialPass) -> None:
        """Compare the steps of moving averages, which are far smaller than their values."""
        for path in (quiet.state.keys() | noisy.state.keys()) - self._unsteady:
            old = self.state.get(path)
            if isinstance(old, Tensor) and old.is_floating_point():
                a, b = (each.state.get(path, PassOutput(old)).value for each in (quiet, noisy))
                is_step = a.shape == old.shape and a.device == old.device
                if is_step and differences(a - old.detach(), b - old.detach(), self._tight).any():
                    raise RunPadded(_keeps(path))

    def _pads(self, packed: TrialPass, other: TrialPass, were_equal: bool) -> dict[str, Pads]:
        """Return the pads of each output that differs between two passes."""
        found = {}
        for path, output in packed.outputs.items():
            theirs = other.outputs[path].value
            if (wrong := differences(output.value, theirs, self._loose)).any():
                where = compare.skipped_positions(wrong, output, packed.layouts)
                found[path] = Pads(where, theirs, were_equal)
        return found

    def _blame(self) -> str:
        """Name the first module whose result differs from a row's alone, as `explain` does.

        Where rows cannot run alone, name the first operator whose result follows the stand-ins.
        """
        module, operator = self._named(self.call.module), "or writes through a view"
        quiet, noisy = (self._pass(True, noisy, logs=True) for noisy in (False, True))
        for a, b in zip(quiet.log, noisy.log, strict=False):
            results = outputs_of(a.results, {}), outputs_of(b.results, {})
            if first_difference(*results, quiet.layouts, self._tight) is not None:
                module, operator = self._named(a.module), f"with {a.operator}"
                break
        # Outside any pass, or the copy's layers would join the real one, and check again.
        mask = self.call.history.mask
        first = call_with(thread, None, leaking_module, self.model, *self._arguments, mask)
        path = first.split("`")[1] if first and "`" in first else ""
        if not path or f"`{path}`" in module or f"`{path}." in module:  # The operator says more.
            return f"reads its padding{module}, {operator}"
        return f"reads its padding in {first}"

    def _named(self, module: nn.Module | None) -> str:
        if module is None:
            return ""
        name, kind = self.names.get(module), type(module).__name__
        return f" in `{name}` ({kind})" if name else f" in {kind}"


def _refuse_gradients(*_: object) -> NoReturn:
    raise RunPadded("takes gradients in its forward pass")


class NoDropout(TorchFunctionMode):
    """Turns dropout off, since it draws other numbers for packed tokens. It allows no backward."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DIFFERENTIATING:
            _refuse_gradients()
        if func in _RNNS:
            args = tuple(0.0 if type(x) is float else x for x in args)
        if (at := _ATTENTIONS.get(func)) is not None:
            if at < len(args):
                args = (*args[:at], 0.0, *args[at + 1 :])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def no_collectives() -> NoCollectives:
    reason = "calls a collective, which its ranks would reach at different times"
    return NoCollectives(RunPadded(reason))


def is_inverted(plain: TrialPass, packed: TrialPass) -> bool:
    """Return True if the model zeroes the positions that its mask was thought to call real."""
    for path, (x, _) in plain.outputs.items():
        where = packed.outputs[path].where
        if where and x.is_floating_point() and x.any():
            layout, places = where
            if not layout.is_on_real_tokens(x != 0, places):
                return True
    return False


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


def _shared_generators() -> object:
    _, keys, position, *_ = numpy.random.get_state()
    return bytes(numpy.asarray(keys).data), position, random.getstate()


def packing_tolerance(rounding: float) -> float:
    """Return how far packing may move a value. It reorders sums, and each layer adds to that."""
    return max(1e-4, 8 * rounding)


def rounding_of(weights: Sequence[Tensor], device: torch.device) -> float:
    """Return the coarsest precision that the model computes in."""
    dtypes = {x.dtype for x in weights if x.is_floating_point() and x.itemsize > 1}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda":  # TF32, which cuDNN uses by default, has float16's precision.
        dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in (torch.float64, *dtypes))

"""Runs a call under `skip_padding`. `SkipLayer.run_stages` shows what happens to one batch."""

import itertools
import sys
import traceback
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._runtime.torch_private.autograd import is_in_backward, next_node_number
from ..._runtime.torch_private.tracing import is_recording
from ..._runtime.trees import Args, Function, Kwargs, map_values, nested, tensors_of
from ..._runtime.trial import is_in_trial, is_out_of_memory
from ..find_mask import MaskedTokens, by_function, by_name, misfit
from ..wrap import Order, layers_of, original_class
from .experts import EXPERTS_PARAMETERS, run_experts
from .followed_tensor import CheckedCall, Followed, follow, hand_over
from .forward_pass import ForwardPass, ModelCall, thread
from .guard import BackwardGuard
from .history import History, Passed, has_cache, kind_of_call, kind_of_padding, labels_on
from .layout import Layout, RunPadded, leading_places
from .packed_tensor import Packed, as_tensor, ordinary, tokens_of
from .short_check import ShortCheck, may_be_short, pads_of
from .tokens import Batch, Snapshot, Tokens
from .user_hooks import surround_hooks
from .verify import Check, Pads

# A call has saved something if its packed tokens met this share of the weights.
_LEAST_WEIGHTS = 0.01
_NO_RULES = (
    "its work is in operators that mix tokens, such as convolutions and RNNs, which get padded "
    "tensors"
)
_OUTSIDE = (
    "its submodules are called from another method, and it skips only inside a call of the model "
    "that it was given.\nCall the model itself, or pass that submodule to skip_padding"
)


@dataclass(eq=False)
class SkipLayer:
    """Packs the tokens that enter the model, or a submodule that takes a mask or runs experts."""

    owner: History  # The model's layers share it.
    site: str  # The module's name. The model's own is empty.
    parameters: tuple[str, ...]
    # How to read a batch that is as large as its width: as the last one that was not.
    time_first: bool = False
    has_seen_rectangle: bool = False
    was_given: bool = False  # Whether this submodule was itself passed to `skip_padding` before.
    order = Order.SKIP_PADDING
    is_optional = True

    @property
    def is_model(self) -> bool:
        return self.was_given or not self.site

    def run(self, module: nn.Module, inner: Function, args: Args, kwargs: Kwargs) -> object:
        """Join the pass that this thread is in, start one, or run the module padded."""
        if is_compiling():
            return inner(*args, **kwargs)
        if self.site and self.parameters == EXPERTS_PARAMETERS:
            return run_experts(inner, args, kwargs)
        current = thread.current
        if current is not None and current.call.history is self.owner:
            if current.call.is_too_small:
                return inner(*args, **kwargs)
            return self.run_stages(current, module, inner, args, kwargs)
        if (is_in_trial() and self.owner.outcomes is None) or is_recording():
            return inner(*args, **kwargs)
        real = RealPass(ModelCall(self, self.owner, module, args, kwargs))
        if not (self.is_model or is_in_backward() or _is_in_generate()):
            return self._run_outside(real, inner)
        result = real.run_call(inner)  # It comes back here, to `run_stages`.
        if not is_in_backward():
            self._report(real)
        return result

    def run_stages(
        self, current: ForwardPass, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> object:
        """Take one batch through one module, in a real pass or in a check's."""
        packed: dict[int, Packed] = {}
        # 1. Find each mask, and the tokens that it describes.
        for found in self._find_masks(args, kwargs):
            # 2. Choose the positions to compute.
            layout = current.call.layout_for(found, self.has_seen_rectangle)
            if layout is None or id(found.tokens) in packed:
                continue
            # 3. Decide whether to pack. `RealPass.batch_for` runs the check here, if one is due.
            if batch := current.batch_for(self.site, found, layout):
                places = leading_places(found.tokens.shape, found.time_first)
                tokens = Tokens(batch, found.tokens, places, is_still_padded=True)
                packed[id(found.tokens)] = as_tensor(tokens)
        # 4. Run the model's code. Each operator on a `Packed` goes to `ops.run_operator`.
        if packed:
            args, kwargs = map_values(lambda _, x: packed.get(id(x), x), (args, kwargs))
        result = forward(*args, **kwargs)
        if isinstance(module, nn.TransformerEncoder):
            result = _with_fast_paths_zeros(current, module, args, kwargs, result)
        if not packed:
            return result
        # 5. Unpack the outputs. After a check, `RealPass.run_call` follows them into the caller.
        batches = [x.tokens.batch for x in packed.values()]

        def unpacked(path: str, x: object) -> object:
            if type(x) is Packed and x.tokens.batch in batches:
                return current.unpack(self, tokens_of(x))
            return x

        return map_values(unpacked, result)

    def _find_masks(self, args: Args, kwargs: Kwargs) -> list[MaskedTokens]:
        """Return the masks whose tokens are not packed yet."""
        history = self.owner
        if history.mask is None or self.site:
            masks = by_name(self.parameters, args, kwargs, self.time_first)
            masks = [found for found in masks if type(found.tokens) in (Tensor, Followed)]
        else:
            history.has_found_mask = True
            masks = by_function(history.mask, self.parameters, args, kwargs, self.time_first)
            masks = [found for found in masks if type(found.tokens) is not Packed]
        for found in masks:
            history.has_found_mask = True
            if found.sizes[0] != found.sizes[1]:
                self.time_first, self.has_seen_rectangle = found.time_first, True
        if not (history.has_found_mask or history.has_warned or history.misfit):
            history.misfit = misfit(self.parameters, args, kwargs)
        return masks

    def _run_outside(self, real: "RealPass", forward: Function) -> object:
        """Run a submodule padded, since no check sees a call from outside the model."""
        history, call = self.owner, real.call
        if self.site in history.decisions.sites and call.has_backward:
            for found in self._find_masks(call.args, call.kwargs):
                if layout := call.layout_for(found, self.has_seen_rectangle):
                    history.decisions.note(self.site, layout, real.first_node, packs=False)
        result = forward(*call.args, **call.kwargs)
        if history.outcomes is not None:
            history.outcomes.append(_OUTSIDE)
        history.outside_site = history.outside_site or self.site
        if self.site == history.outside_site:  # One call of a method may enter many modules.
            history.saved_nothing(call.module, _OUTSIDE)
        return result

    def _report(self, real: "RealPass") -> None:
        """Warn, once, if the model keeps saving nothing."""
        history, call = self.owner, real.call
        products = sum(batch.products for batch in real.batches)
        has_saved = real.batches and products >= _LEAST_WEIGHTS * history.weights
        if history.outcomes is not None:
            why = f"this {type(call.module).__name__} {real.refusal[1]}" if real.refusal else None
            why = why or call.why_not or history.misfit or "it found no mask that fits the tokens"
            history.outcomes.append(None if has_saved else why)
        elif has_saved:
            history.idle_calls, history.has_saved = 0, True
        elif history.has_warned:
            return
        elif call.why_not is not None:
            history.saved_nothing(call.module, call.why_not, is_lasting=bool(real.batches))
        elif not history.has_found_mask and self.is_model:
            history.warn_of_no_mask(call.module)
        elif not _is_in_generate():  # There, each step after the prompt has one token a row.
            history.saved_nothing(call.module, "its calls have no mask that fits their tokens")


class RealPass(ForwardPass):
    """Runs the pass whose result the caller gets. It packs only kinds of call that were checked."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        self.first_node = next_node_number() - 1  # A reentrant checkpoint has made its own.
        self._kind: Any = None
        self._arguments: list[Snapshot] = []
        self._first_site: tuple[str, MaskedTokens, Layout] | None = None
        self._passed: dict[Hashable, Passed] = {}
        self._pads: dict[str, Pads] = {}
        self._short: tuple[ShortCheck, Hashable] | None = None  # It waits for this pass to end.
        self.refusal: tuple[tuple[Hashable, Hashable], str] | None = None

    def run_call(self, forward: Function) -> object:
        """Run the call, again and padded if it must stop halfway, and follow checked outputs."""
        call = self.call
        try:
            result = self._run_confirmed(forward)
        except RunPadded as reason:
            self._give_up(reason)
            result = self.run(call.module, forward, call.args, call.kwargs)
        # Only now: a call that fails padded too had bad arguments, and says nothing of the model.
        if self.refusal is not None:
            key, why = self.refusal
            call.history.refused[key] = why
            call.history.warn_of_refusal(call.module, why)
        for passed in self._passed.values():
            if passed.changes_state:  # The check has seen what the call does to its own weights.
                passed.weights = self._weights()
        if self._pads:
            self._follow(result)
        return result

    def _run_confirmed(self, forward: Function) -> object:
        """Run the call. After a short check, run the full one too if this pass gave cause."""
        call = self.call
        try:
            result = self.run(call.module, forward, call.args, call.kwargs)
        except Exception as error:
            if self._short and not (isinstance(error, RunPadded) or is_out_of_memory(error)):
                # It raises `RunPadded`, if packing may be at fault.
                self._short[0].full_check().run()
            raise
        if self._short:
            short, kind = self._short
            passed = self._passed[kind]
            if self.has_kept_padding_apart() and not short.has_changed():
                self._pads = pads_of(self, result, passed.differing or frozenset())
                call.history.passed[kind] = passed
            else:
                self._passed[kind] = self._run_check(short.full_check(), kind, passed.width)
            for batch in self.batches:
                batch.alive = None
        return result

    def batch_for(self, site: str, found: MaskedTokens, layout: Layout) -> Batch | None:
        call, history = self.call, self.call.history
        if is_in_backward():
            packs = history.decisions.packed(site, layout)
            self._prepare(found.tokens.device)
        else:
            packs = self._may_pack(site, found, layout)
        if call.has_backward:
            history.decisions.note(site, layout, self.first_node, packs)
        if not packs:
            return None
        call.why_not = _NO_RULES
        self._first_site = self._first_site or (site, found, layout)
        if type(found.tokens) is Followed:
            hand_over(found.tokens)
        guard = BackwardGuard(history, self._passed) if history.check else None
        batch = Batch(layout, frozenset(call.returned), guard, call.has_backward)
        batch.alive = [] if self._short else None
        self.batches.append(batch)
        return batch

    def _may_pack(self, site: str, found: MaskedTokens, layout: Layout) -> bool:
        """Return True unless this kind of call is refused, or fails its check now."""
        call, history, survey = self.call, self.call.history, self.call.survey
        if self.refusal is not None or any(map(nn.parameter.is_lazy, survey.weights)):
            return False
        if survey.is_compiled:
            return bool(call.decline("it holds a compiled module, which runs padded"))
        if survey.is_sharded:
            reason = "is sharded, and its ranks would reach their collectives at different times"
            self.refusal = (None, None), reason
            return False
        self._prepare(found.tokens.device)
        kind = self._kind_at(site, found, layout) if history.check or history.refused else None
        for key in ((kind, None), (kind, survey.kind_of_hooks())) if history.refused else ():
            if (known := history.refused.get(key)) is not None:
                self.refusal = key, known
                return False
        if history.check:
            try:
                self._check_if_due(kind, site, found, layout)
            except RunPadded as reason:
                self.refusal = (kind, None), f"{reason}"
                return False
        # No check runs a user's hook. One that changes tokens makes the call start again.
        if survey.hooked and survey.users_hooks() and self._changes_state():
            return bool(call.decline("it has hooks of yours, and updates a cache or a buffer"))
        return True

    def _check_if_due(self, kind: Hashable, site: str, found: MaskedTokens, layout: Layout) -> None:
        """Check a kind of call that is new, has doubled in width, or has new weights in eval."""
        history, weights = self.call.history, self._weights()
        passed = history.passed.get(kind)
        if passed is not None and (self.call.module.training or passed.is_trained):
            passed.weights = weights
        if passed is None or layout.width >= 2 * passed.width or passed.weights != weights:
            passed = self._start_short_check(kind, site, found, layout)
        if passed is None:
            check = Check(self.call, (self.call.args, self.call.kwargs), found.tokens.device)
            passed = self._run_check(check, kind, layout.width)
        passed.is_trained = False
        self._passed[kind] = passed

    def _start_short_check(
        self, kind: Hashable, site: str, found: MaskedTokens, layout: Layout
    ) -> Passed | None:
        """Let this pass go ahead on trust until `_run_confirmed` judges it, or return None."""
        if site or self.batches or not may_be_short(self.call, layout):
            return None
        short, weights = ShortCheck(self.call, found.tokens.device), self._weights()
        narrower = self.call.history.passed.get(kind)
        if narrower is not None and narrower.weights == weights:
            differing = narrower.differing  # Short rows would show nothing new.
        else:
            differing = short.try_short_rows(found, layout)
        if differing is None:
            return None
        self._short = short, kind
        return Passed(layout.width, weights, changes_state=False, differing=differing)

    def _run_check(self, check: Check, kind: Hashable, width: int) -> Passed:
        """Run the full check, and remember each kind of call that it has passed."""
        history, weights = self.call.history, self._weights()
        sites, self._pads, changes = check.run()
        passed = Passed(width, weights, changes)
        others = {self._kind_at(*at): Passed(at[2].width, weights, changes) for at in sites}
        history.passed |= others | {kind: passed}
        history.checked_after = history.backward_passes
        return passed

    def _prepare(self, device: torch.device) -> None:
        """Note what the call is like, before its first tokens are packed."""
        if self._kind:
            return
        call = self.call
        surround_hooks(call.survey.hooked)
        self._arguments = [Snapshot(x) for x in nested(Tensor, (call.args, call.kwargs))]
        arguments = kind_of_call(call.args, call.kwargs, device)
        self._kind = type(call.module), arguments, call.allows_fast_path
        call.history.limit_size()
        call.returned = call.history.returned.setdefault(self._kind, set())

    def _kind_at(self, site: str, found: MaskedTokens, layout: Layout) -> Hashable:
        call = self.call
        labels = labels_on(layout.skipped, list(tensors_of((call.args, call.kwargs)).values()))
        where = site, found.name, found.time_first
        return self._kind, call.survey.flags, where, kind_of_padding(layout.real), labels

    def _weights(self) -> Hashable:
        return self.call.survey.fingerprint(), self.call.history.backward_passes

    def _changes_state(self) -> bool:
        is_stateful = any(passed.changes_state for passed in self._passed.values())
        if self._short and self.batches:
            return is_stateful or self._short[0].has_changed()
        return is_stateful or has_cache(self.call.args, self.call.kwargs)

    def _give_up(self, reason: RunPadded) -> None:
        """Prepare to run a call again, padded, that has stopped halfway. Raise if it cannot be."""
        if self._first_site is None:
            raise reason
        kind = self._kind_at(*self._first_site), self.call.survey.kind_of_hooks()
        is_stuck = self._changes_state() or any(x.is_stale() for x in self._arguments)
        self.refusal, self._pads, self.batches = (kind, f"{reason}"), {}, []
        if is_stuck:
            self.call.history.refused[kind] = f"{reason}"
            name = type(self.call.module).__name__
            raise RuntimeError(
                f"skip_padding: this {name} {reason}. It cannot start again "
                "padded, since it may already have changed a cache, an argument or its own state."
                "\nCalls of this kind run padded from now on. To run padded from the start, do "
                "not call skip_padding, or call shapesafe.unpatch(model)."
            ) from None

    def _follow(self, result: object) -> None:
        """Follow the outputs whose pads are not the padded model's. A misuse repeats the check."""
        layouts = dict.fromkeys(batch.layout for batch in self.batches)
        name, masks = type(self.call.module).__name__, [~each.real for each in layouts]
        origin = CheckedCall(name, masks, self.call.history, list(self._passed), list(masks))
        for path, x in tensors_of(result).items():
            pads = self._pads.get(path)
            if pads is None or (x.shape, x.dtype) != (pads.other.shape, pads.other.dtype):
                continue
            if type(x) is Tensor and (not pads.were_equal or x.detach()[pads.where].any()):
                follow(x, pads.where, pads.other, origin)
        self._pads = {}


def skip_layers(modules: Iterable[nn.Module]) -> list[SkipLayer]:
    """Return the layers that `skip_padding` has put on these modules."""
    layers = (x for module in modules for x in layers_of(module).get("forward", ()))
    return [layer for layer in layers if isinstance(layer, SkipLayer)]


def _is_in_generate() -> bool:
    """Return True inside `generate()` of transformers, which calls an encoder by itself."""
    return any(
        frame.f_code.co_name == "generate"
        and frame.f_globals.get("__name__", "").startswith("transformers.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _with_fast_paths_zeros(
    current: ForwardPass, encoder: nn.TransformerEncoder, args: Args, kwargs: Kwargs, output: Any
) -> object:
    """Return the output with zeros on its padding, if torch's fast path would have put them there.

    Torch leaves that path for packed tokens, and under the modes of a trial.
    """
    kind: Any = original_class(type(encoder))
    has_left = current.is_trial or Packed in map(type, (*args, *kwargs.values()))
    is_torchs = kind.forward is nn.TransformerEncoder.forward
    if not (current.call.allows_fast_path and has_left and is_torchs):
        return output
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    source, padding, layer = given["src"], given.get("src_key_padding_mask"), encoder.layers[0]
    tensors = itertools.chain([source], layer.parameters())
    if (
        padding is None
        or given.get("mask") is not None
        or not getattr(encoder, "use_nested_tensor", False)
        or not torch.backends.mha.get_fastpath_enabled()
        or layer.training
        or source.is_nested
        or source.ndim != 3
        or source.device.type not in ("cpu", "cuda", "xpu")
        or torch.is_autocast_enabled()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    ):
        return output
    padding = ordinary(padding) != 0
    if (padding[:, :-1] & ~padding[:, 1:]).any():  # The fast path needs padding on the right.
        return output
    zeros = output.new_zeros(1, 1, output.shape[-1])
    fill = zeros if encoder.norm is None else encoder.norm.forward(zeros)
    return torch.where(padding[..., None], fill, output)

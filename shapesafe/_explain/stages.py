"""Runs the stages of an explanation in order, for an error that was raised or for a call."""

import ast
import functools
import linecache
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._align.options import Axes
from .._models.any_size import Follow, prober_for
from .._models.skip_padding import work_skipped
from .._models.wrap import inner_model
from .._runtime.text import printable
from .._runtime.trees import Args, Function, Kwargs, tensors_of
from . import loader, masks, meta, rounding
from .crash import Crash, Site, users_site, value_of
from .history import Clash, SizeHistory, SizeOrigin, tell, tell_origins, tensors_on_line
from .leaks import explain_batch
from .replay import SIZE_ERROR, ReplayableCall, calls_in, is_same_error

SECONDS = 60  # An error's explanation stops after this long.
_GRACE_SECONDS = 5  # For the operator that is running then.

# These speak of sizes too, but are of a checkpoint, of NumPy, or of a batch of one.
_OTHER_ERROR = re.compile(
    "in loading state_dict|could not (be )?broadcast|per channel when training"
)

# What `shapesafe run` leaves on torch's record of an error in a worker thread or process.
ORIGINAL_ERROR, LOADER_FINDING = "_shapesafe_error", "_shapesafe_finding"

# Turns a fix, in which `{}` stands for the model, into the lines that offer it.
Offer = Callable[[str], list[str]]


def explain_error(error: BaseException) -> Iterator[str]:
    """Yield the lines that explain an error. There are none for an error of another kind."""
    crash = Crash(error)
    notes: dict[str, Any] = {}
    for frame in crash.frames("reraise")[-1:]:
        notes = getattr(frame.f_locals.get("self"), "__dict__", {})
    yield from masks.explain_replica_without_parameters(crash)
    if ORIGINAL_ERROR in notes:
        crash = Crash(notes[ORIGINAL_ERROR], caller=crash)
    if not _may_be_ours(crash):
        yield from explain_error(error.__cause__) if error.__cause__ else ()
    elif meta.META_ERROR.search(crash.message):
        yield from meta.explain_meta(crash)
    elif loader.STACK_ERROR.search(crash.message) and _is_in_loader(crash):
        yield from loader.explain_loader(crash, notes.get(LOADER_FINDING))
    else:
        yield from list(masks.explain_swapped_axes(crash)) or _explain_sizes(crash)


def explain_call(call: ReplayableCall, dims: Axes | None, follow: Follow) -> Iterator[str]:
    """Yield the lines that say why a call fails, or what is wrong with one that runs."""
    is_on_meta = any(x.is_meta for x in call.tensors())
    # A bad index would kill a CUDA context, so the CPU comes first.
    for device in ["meta"] if is_on_meta else ["cpu", None]:
        call = call._replace(device=device)
        history = SizeHistory(call, users_site())
        if all(x.is_cpu for x in call.tensors()) or not _is_about_device(history.error):
            break
    if history.error is None:
        yield from _explain_sound_call(call, history, dims, follow)
        return
    crash = Crash(history.error)
    if isinstance(history.error, TypeError) and "argument" in crash.message:
        raise history.error
    yield f"The call fails with {crash.summary()}"
    if swapped := list(masks.explain_swapped_axes(crash)):
        yield from swapped
        return
    yield from _explain_failure(call, history, crash, _offer_as_last_line, False, dims, follow)


def within_time(lines: Iterator[str]) -> Iterator[str]:
    """Yield lines as another thread makes them, until the limit. A failure becomes one line."""
    made: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    deadline = _Deadline(time.monotonic() + SECONDS)
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def make() -> None:
        try:
            with torch.cuda.device(gpu), deadline:
                for line in lines:
                    made.put(line)
        except Exception as error:
            made.put(f"shapesafe could not finish explaining this error: {printable(repr(error))}")
        except _OutOfTime:
            return
        made.put(None)

    thread = threading.Thread(target=make, daemon=True)
    thread.start()
    try:
        while (line := made.get(timeout=max(deadline.end - time.monotonic(), 0))) is not None:
            yield line
    except queue.Empty:
        yield f"shapesafe stopped explaining this error at its limit of {SECONDS} seconds."
    finally:
        deadline.end = 0
        thread.join(_GRACE_SECONDS)


def not_ours(error: BaseException) -> str:
    """Say that there is nothing to explain."""
    return f"shapesafe has nothing to add to this {Crash(error).summary()}"


def _may_be_ours(crash: Crash) -> bool:
    """Return True for an error of torch's about sizes or meta tensors, or a check of sizes."""
    if not isinstance(crash.error, (RuntimeError, ValueError, AssertionError, IndexError)):
        return False
    if _OTHER_ERROR.search(crash.message):
        return False
    if meta.META_ERROR.search(crash.message) or loader.STACK_ERROR.search(crash.message):
        return True
    code = linecache.getline(*crash.site()).strip()
    is_check = isinstance(crash.error, AssertionError) and SIZE_ERROR.search(code)
    return bool(is_check or SIZE_ERROR.search(crash.message))


def _is_in_loader(crash: Crash) -> bool:
    return bool(crash.frames("fetch") or "in DataLoader worker" in crash.message)


def _is_about_device(error: Exception | None) -> bool:
    return bool(re.search("cuda|cpu|gpu|device|implemented|dtype|type", str(error), re.IGNORECASE))


def _explain_sizes(crash: Crash) -> Iterator[str]:
    """Replay the outermost call that fails in the same way, and explain that."""
    if rounded := list(_explain_rounded_output(crash)):
        yield from rounded
        return
    calls = calls_in(crash)
    for place, call in enumerate(calls):
        for setting in call.settings_to_try():
            history = SizeHistory(setting, crash.site())
            if history.error is None:
                break
            if is_same_error(history.error, crash):
                offer = _offer_in_script(crash, call)
                yield from _explain_failure(setting, history, crash, offer, prefers_patch=True)
                if _is_made_inside(history.clash()):
                    yield from _explain_inner_call(setting, calls[place + 1 :], crash)
                return
    if named := tensors_on_line(crash):
        shapes = [f"{printable(name)} has shape {tuple(x.shape)}" for name, x in named.items()]
        yield f"At {crash.site()}, {', and '.join(shapes[:4])}."
        yield from masks.explain_width_on_line(crash)


def _explain_failure(
    call: ReplayableCall,
    history: SizeHistory,
    crash: Crash,
    offer: Offer,
    prefers_patch: bool = False,
    dims: Axes | None = None,
    follow: Follow = (),
) -> Iterator[str]:
    """Tell the sizes' history, and then look for a mask or for rounding as the cause."""
    clash = history.clash()
    yield from tell(clash)
    if about_mask := list(masks.explain_width(call, clash, crash)):
        yield from about_mask
    elif not _is_made_inside(clash):
        with call.setting():
            sizing = rounding.find_rule(call, clash, str(history.error), dims, follow)
            if sizing is not None:
                yield from _cause_and_fix(sizing, clash, offer, prefers_patch)


def _is_made_inside(clash: Clash) -> bool:
    """Return True for sizes that were strided, but come from no input, as a pipeline's latents."""
    steps = [step for origin in clash.origins for step in origin.chain()]
    return any(step.stride > 1 for step in steps) and not any(step.argument for step in steps)


def _explain_inner_call(
    outer: ReplayableCall, calls: list[ReplayableCall], crash: Crash
) -> Iterator[str]:
    """Look for rounding in the first call that gets the sizes. Its fix must fix the outer call."""
    paths = {module: path for path, module in outer.module.named_modules()}
    for call in (x._replace(autocast=outer.autocast) for x in calls if x.module in paths):
        history = SizeHistory(call, crash.site())
        if history.error is None or not is_same_error(history.error, crash):
            return
        if _is_made_inside(clash := history.clash()):
            continue
        with call.setting():
            sizing = rounding.find_rule(call, clash, str(history.error))
            if sizing is None:
                return
            yield from rounding.tell_cause(sizing)
            fix = rounding.best_fix(sizing, clash, prefers_patch=True)
        if fix is not None and not fix.note:
            change = functools.partial(_change_inside, fix.apply, paths[call.module])
            if outer.replay_after(change)[1] is None:
                yield from _offer_in_script(crash, call)(fix.code)
        return


def _change_inside(change: Callable[[nn.Module], object], path: str, model: nn.Module) -> None:
    change(model.get_submodule(path))


def _cause_and_fix(
    sizing: rounding.Sizing, clash: Clash | None, offer: Offer, prefers_patch: bool = False
) -> Iterator[str]:
    yield from rounding.tell_cause(sizing)
    if (fix := rounding.best_fix(sizing, clash, prefers_patch)) is not None:
        yield from [fix.note] if fix.note else []
        yield from offer(fix.code)
    elif sizing.needs_plain_multiples():
        yield f"Fix: resize the input to {'x'.join(map(str, sizing.valid))}."


def _explain_sound_call(
    call: ReplayableCall, history: SizeHistory, dims: Axes | None, follow: Follow
) -> Iterator[str]:
    """Say whether a call that runs depends on its batch, or rounds its output."""
    fn = call.function_of(call.module)
    args, kwargs = call.arguments.args, call.arguments.kwargs
    if call.method == "forward" and (skipped := work_skipped(call.module, args, kwargs)):
        yield skipped
    if (about_batch := explain_batch(fn, args, kwargs, dims)) is not None:
        yield about_batch
        return
    if dims is None and call.arguments.input().ndim < 4:
        yield "The call works, and has no mask. To check its sizes too, name their axes in dims=."
        return
    prober = prober_for("explain", fn, args, kwargs, dims, follow)
    sizing = rounding.rule_at(call, prober, prober.sizes, follow)
    if sizing is None:
        yield f"The call works at the sizes {prober.sizes}, and does not round its output."
        yield "It has no mask, so its samples were not compared with runs alone."
        return
    outputs = list(tensors_of(history.result).values())
    shapes = " and ".join(str(tuple(y.shape)) for y in outputs[:4])
    yield f"The call runs at the sizes {prober.sizes}, but rounds its output: {shapes}."
    yield from tell_origins(_resized_origins(history, outputs))
    yield from _cause_and_fix(sizing, None, _offer_as_last_line)


def _explain_rounded_output(crash: Crash) -> Iterator[str]:
    """Explain a line, such as a loss, that fails on an output which a model has rounded."""
    named, running = tensors_on_line(crash), [call.module for call in calls_in(crash)]
    for frame, site in crash.users_frames()[:1]:
        if frame.f_code.co_name == "forward":  # Then the whole model can be replayed.
            return
        for node in reversed(site.calls_above(frame)):
            module = inner_model(value_of(node.func, frame))
            if not isinstance(module, nn.Module) or module in running or node.keywords:
                continue
            args, weights = [value_of(x, frame) for x in node.args], next(module.parameters(), None)
            if weights is None or not args or not all(isinstance(x, Tensor) for x in args):
                continue
            statement = Site(site.file, node.lineno).nodes()[0]
            results = {ast.unparse(x) for x in getattr(statement, "targets", ())}
            if statement.lineno == site.nodes()[0].lineno or not results.isdisjoint(named):
                args = [x.to(weights if x.is_floating_point() else weights.device) for x in args]
                yield from _rounded_against(
                    ReplayableCall.of(module, "forward", args, {}), crash, named
                )
                return


def _rounded_against(call: ReplayableCall, crash: Crash, named: dict[str, Tensor]) -> Iterator[str]:
    """Yield the explanation if the line compares the output with a tensor of the input's size."""
    x, history = call.arguments.input(), SizeHistory(call, crash.site())
    outputs = [y for y in tensors_of(history.result).values() if y.ndim == x.ndim >= 3]
    if not outputs or not any(y.shape[2 - x.ndim :] == x.shape[2:] for y in named.values()):
        return
    pairs = [{n, m} for n, m in zip(x.shape[2:], outputs[0].shape[2:], strict=True) if n != m]
    if not any(pair <= crash.numbers() for pair in pairs):
        return
    prober = prober_for("explain", call.module, call.arguments.args, {}, [*range(2, x.ndim)], ())
    sizing = rounding.rule_at(call, prober, prober.sizes, ())
    yield f"At {crash.site()}, the model's output has shape {tuple(outputs[0].shape)}."
    yield from tell_origins(_resized_origins(history, outputs[:1]))
    if sizing is not None and rounding.keeps_size(sizing):
        yield from _cause_and_fix(sizing, None, _offer_in_script(crash, call))


def _resized_origins(history: SizeHistory, outputs: Sequence[Tensor]) -> list[SizeOrigin]:
    """Return the origins of the first output's sizes that were rounded from an input's."""
    origins = history.origins_of(outputs[0]) if outputs else []
    return [x for x in origins if any(s.story.startswith("was rounded") for s in x.chain())]


def _offer_as_last_line(code: str) -> list[str]:
    return ["Fix: after the model is built, add", f"    {code.replace('{}', 'model')}"]


def _offer_in_script(crash: Crash, call: ReplayableCall) -> Offer:
    def offer(code: str) -> list[str]:
        name = crash.name_of(inner_model(call.module))
        line = f"Fix: after the model is built, add {code.replace('{}', name or 'model')}"
        return [line] if name else [line, f"Here `model` is the {type(call.module).__name__}."]

    return offer


class _OutOfTime(BaseException):
    """Ends an explanation. No trial takes it for an error of the model's."""


class _Deadline(TorchFunctionMode):
    """Stops this thread at its first torch function after `end`."""

    def __init__(self, end: float) -> None:
        super().__init__()
        self.end = end

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if time.monotonic() > self.end:
            raise _OutOfTime
        return func(*args, **(kwargs or {}))

"""Runs one call of a `batch_invariant` model. `BatchInvariant._run` shows the stages in order."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.errors import ShapeError
from ..._runtime.tensors import is_capturing
from ..._runtime.torch_private.checkpointing import may_be_repeated
from ..._runtime.torch_private.modules import is_sharded
from ..._runtime.torch_private.tracing import is_thread_recording
from ..._runtime.trees import tensors_of
from ..._runtime.trial import is_out_of_memory
from ..wrap import Order, call_with
from .arguments import Args, Kwargs, NamedArguments
from .axes import find_batch, lists_of, note_axes
from .batch import PaddedBatch
from .chance import open_doubts, settle_matches
from .masks import MaskFunction, find_masks, guess_masks, read_masks
from .memory import AxisMemory, Choice, Pending
from .outputs import GroupResult, OutputLayout
from .stored import Flow, StoredAttributes, find_stored
from .trials import SteadyTrial, any_differs, autocast_dtype

_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)
_CACHE_NAMES = ("past", "past_key_value", "past_key_values", "cache_params", "incremental_state")
_SIZE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
_MOST_KINDS = 256


class _Thread(threading.local):
    current: tuple[nn.Module, ...] = ()  # The modules whose batch is already cut.


_thread = _Thread()


@dataclass
class _CallKind:
    """Holds what trials have shown about one kind of call."""

    outputs: OutputLayout
    stored: StoredAttributes
    runs_singly: bool | None  # None until a group has been compared with its rows alone.
    verdict: Pending | None = None  # Of that comparison, until it is read.


@dataclass(eq=False)
class BatchInvariant:
    """Runs a module once for each group of samples of one size, as one of its layers."""

    parameters: tuple[str, ...]
    mask: MaskFunction | None
    dims: tuple[int, ...] | None
    memory: AxisMemory = field(default_factory=AxisMemory)
    kinds: dict[Hashable, _CallKind] = field(default_factory=dict)
    order = Order.BATCH_INVARIANT

    def run(self, module: nn.Module, inner: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():  # The groups depend on the mask's values.
            return torch.compiler.disable(self.run)(module, inner, args, kwargs)
        if any(module is other for other in _thread.current):
            return inner(*args, **kwargs)
        arguments = NamedArguments.of(self.parameters, args, kwargs)
        return call_without_cutting(module, self._run, module, inner, arguments)

    def _run(self, module: nn.Module, inner: Callable[..., Any], arguments: NamedArguments) -> Any:
        """Read the masks, cut the batch into groups, run each, and put the results together."""
        tensors = list(tensors_of(arguments.named).values())
        _check_not_recording(tensors)
        if any(x.is_meta for x in tensors):  # They have shapes, and no padding to read.
            return arguments.pass_to(inner)
        if not (sources := find_masks(arguments, self.mask)):
            if self.mask is None and not (tensors and tensors[0].shape[:1] == (1,)):
                raise _no_mask_error(module)
            return arguments.pass_to(inner)
        trials, memory = _Trials(module), self.memory
        pattern = None if all(x.is_cpu for x in tensors) else self._new_pattern(module, arguments)
        suspects = self._rehearse(module, arguments, sources, trials) if pattern else {}
        if pattern and not suspects:
            memory.rehearsed.add(pattern)
        masks = read_masks(sources, [*memory.take_unread(), *suspects.values()])  # The one wait.
        batch = find_batch(module, arguments, masks, self.dims, memory, trials.run)
        if batch.boxes == [batch.whole]:  # One sample, with no padding.
            return arguments.pass_to(inner)

        modules = list(module.modules())
        _check_separable(module, modules, arguments)
        batch = settle_matches(batch, memory, module.training, trials.run, suspects)
        if suspects and batch.has_padding:  # Their padding has been seen.
            memory.rehearsed.add(pattern)
        switches = [x for m in modules for x in [*vars(m).values()] if type(x) is bool]
        key = arguments.kind(), bytes(switches), autocast_dtype(tensors[0])
        kind = self.kinds.get(key) or self._new_kind(key, batch, trials)
        parts: list[GroupResult] = []
        stored: list[GroupResult] = []
        for rows in _groups_to_run(kind, batch, memory, trials):
            call = batch.select(rows)
            result = _on_sample(batch, rows[0], call.pass_to, inner)
            if not parts and not kind.outputs.fits(result):  # A setting of the model has changed.
                kind = self._new_kind(key, batch, trials)
            parts.append(kind.outputs.read(rows, call, result))
            if kind.stored.paths:
                stored.append(kind.stored.layout.read(rows, call, kind.stored.take(module)))
        result = kind.outputs.merge(batch, parts, trials.run)
        if stored:
            run = functools.partial(trials.stored, kind.stored)
            kind.stored.put(module, kind.stored.layout.merge(batch, stored, run))
        note_axes(memory, batch)
        return result

    def _new_pattern(self, module: nn.Module, arguments: NamedArguments) -> Hashable | None:
        """Return what decides which trials a call needs, or None if those have been rehearsed."""
        sizes = [n for x in tensors_of(arguments.named).values() for n in x.shape]
        sizes += [len(x) for _, x in lists_of(arguments.named)]
        known = len(self.memory.not_batch), len(self.memory.not_padded)
        pattern = arguments.kind(), module.training, known, *map(sizes.index, sizes)
        return None if pattern in self.memory.rehearsed else pattern

    def _rehearse(
        self,
        module: nn.Module,
        arguments: NamedArguments,
        sources: dict[str, Any],
        trials: "_Trials",
    ) -> dict[str, Pending]:
        """Run the trials on guessed masks, so that their verdicts can be read with the real ones.

        It returns the arguments whose padding may settle a doubt, which must be read then too.
        """
        tensors, memory, run = tensors_of(arguments.named), self.memory, trials.run
        inputs = [x for x in tensors.values() if all(x is not mask for mask in sources.values())]
        if len(inputs) < 2 and all(x is sources.get(p) for p, x in lists_of(arguments.named)):
            return {}
        first = next((x for x in inputs if x.ndim > 1), None)
        doubts: list[Choice] = []
        for masks in guess_masks(sources, () if first is None else first.shape):
            with suppress(ShapeError):  # If the real call has this fault too, it will say so.
                _check_separable(module, list(module.modules()), arguments)
                batch = find_batch(module, arguments, masks, self.dims, memory, run, is_guess=True)
                doubts += open_doubts(batch, memory, module.training, run)
        return {p: Pending(tensors[p].detach()) for c in doubts for p, is_width in c if is_width}

    def _new_kind(self, key: Hashable, batch: PaddedBatch, trials: "_Trials") -> _CallKind:
        """Learn the batch axes from the smallest sample, run alone and then doubled."""
        row = batch.by_size()[0]
        run = functools.partial(_on_sample, batch, row, trials.run)
        one, two, stored = find_stored(trials.model, batch, row, run)
        if len(self.kinds) > _MOST_KINDS:
            self.kinds.clear()
        outputs = OutputLayout.of(one, two, batch.lengths(row))
        kind = self.kinds[key] = _CallKind(outputs, stored, stored.has_running_total or None)
        return kind


class _Trials:
    """Runs the trials of one call. It copies the model only if one is needed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @functools.cached_property
    def _trial(self) -> SteadyTrial:
        return SteadyTrial(self._module)

    @property
    def model(self) -> nn.Module:
        return self._trial.model

    def stored(self, stored: StoredAttributes, arguments: NamedArguments) -> object:
        """Return what the model stores for arguments that are already cut."""
        self.run(arguments)
        return stored.take(self.model)

    def run(self, arguments: NamedArguments, *flows: Flow) -> object:
        """Return what the model gives for arguments that are already cut."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            named = NamedArguments.of(arguments.positional, args, kwargs).named
            before = tensors_of(named)
            for flow in flows:
                flow.start(before)
            result = call_without_cutting(self.model, self.model.forward, *args, **kwargs)
            for path, x in tensors_of(named).items():
                if before.get(path) is not x:
                    raise _cache_error(path.partition(".")[0])
            return result

        with torch.no_grad():
            return self._trial.run(forward, arguments, *flows)


def training_batch_norm(model: nn.Module) -> str | None:
    """Return the name of the model's first batch norm that is in training mode."""
    return next((name for name, m in model.named_modules() if _is_training_norm(m)), None)


def _is_training_norm(module: nn.Module) -> bool:
    return module.training and isinstance(module, _BATCH_NORMS)


def call_without_cutting(
    module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function`. Meanwhile this thread's calls of `module` are not cut again."""
    return call_with(_thread, (*_thread.current, module), lambda: function(*args, **kwargs))


def _groups_to_run(
    kind: _CallKind, batch: PaddedBatch, memory: AxisMemory, trials: _Trials
) -> list[list[int]]:
    """Return the groups of one size, or single rows unless the model is known not to mix them."""
    groups = batch.groups()
    if is_fresh := kind.runs_singly is None and kind.verdict is None and len(groups) < batch.count:
        # A length of 0 or 1 may hide the mixing.
        rows = max(groups, key=lambda g: (len(g) > 1, min(batch.lengths(g[0])) > 1, len(g)))
        kind.verdict = memory.later(_compare_with_rows_alone(kind.outputs, batch, rows, trials))
    runs_singly = kind.runs_singly
    # To read it from a device would be a second wait, so this call runs singly. But a checkpoint
    # must get the same groups when it repeats the call.
    if (verdict := kind.verdict) is not None and (verdict.value.is_cpu or may_be_repeated()):
        runs_singly, rows_are_distinct = verdict.read().tolist()
        kind.verdict = None
        if runs_singly or rows_are_distinct:
            kind.runs_singly = runs_singly
        elif not is_fresh:  # Equal rows prove nothing about those of a later call.
            return _groups_to_run(kind, batch, memory, trials)
    return groups if runs_singly is False else [[row] for row in range(batch.count)]


def _compare_with_rows_alone(
    outputs: OutputLayout, batch: PaddedBatch, rows: list[int], trials: _Trials
) -> Tensor:
    """Return two flags: whether a group differs from its rows alone, and those from each other."""

    def samples(rows: list[int]) -> Callable[[int], list[Any]]:
        arguments = batch.select(rows)
        group = outputs.read(rows, arguments, _on_sample(batch, rows[0], trials.run, arguments))
        return functools.partial(outputs.sample, group)

    together = samples(rows)
    alone = {index: samples([rows[index]])(0) for index in {0, len(rows) // 2, len(rows) - 1}}
    first = next(iter(batch.tensors.values()))
    mixing = any_differs([(own, together(index)) for index, own in alone.items()], first)
    distinct = any_differs(list(itertools.pairwise(alone.values())), first)
    return torch.stack([mixing, distinct])


def _check_not_recording(tensors: list[Tensor]) -> None:
    if is_thread_recording() or (tensors and is_capturing(tensors[0].device)):
        raise RuntimeError(
            "A model under batch_invariant cannot be exported, traced, captured or transformed by "
            "torch.func: how often it runs depends on the values of its mask.\nExport "
            "shapesafe.unpatch(model), and give it batches with no padding."
        )


def _check_separable(
    module: nn.Module, modules: list[nn.Module], arguments: NamedArguments
) -> None:
    """Raise if the model, or this call, ties the samples of a batch together."""
    if any(map(_is_training_norm, modules)):
        raise ShapeError(
            f"The batch norm `{training_batch_norm(module)}` is in training mode, where it takes "
            "its statistics over the whole batch. So a sample has no result of its own.\nCall "
            "eval() on the model, or on each batch norm. Or wrap an encoder inside the model that "
            "has no batch norm."
        )
    if any(map(is_sharded, modules)):
        raise ShapeError(
            "This model is sharded by FSDP. Its ranks would run different numbers of groups, and "
            "wait for each other for ever.\nUse DistributedDataParallel, or pass one sample a call."
        )
    for name, value in arguments.named.items():
        is_named = name in _CACHE_NAMES or name.endswith("cache")
        is_cache = is_named or type(value).__name__.endswith("Cache")
        if is_cache and value is not None and not isinstance(value, (int, str)):
            raise _cache_error(name)


def _no_mask_error(module: nn.Module) -> ShapeError:
    return ShapeError(
        f"batch_invariant found no mask in this call of {type(module).__name__}, so it cannot tell "
        "the samples from their padding. It looks for the arguments attention_mask, pixel_mask, "
        "lengths and *padding_mask.\nPass one, even if nothing is padded. A processor of "
        "transformers may need return_attention_mask=True. Or say where the mask is: "
        "batch_invariant(model, mask=lambda ids: ids != 0)."
    )


def _cache_error(name: str) -> ShapeError:
    return ShapeError(
        f"The argument `{name}` is a cache, which holds the whole padded batch, so it cannot be "
        "shared out among the samples.\nLeave it out: for generate(), pass use_cache=False. Or "
        "wrap only the encoder inside the model, as in shapesafe.batch_invariant(model.encoder)."
    )


def _on_sample(batch: PaddedBatch, row: int, run: Callable[..., Any], *args: object) -> Any:
    """Return `run(*args)`. An error names the sample, since the caller passed other sizes."""
    try:
        return run(*args)
    except _SIZE_ERRORS as error:
        if isinstance(error, ShapeError) or is_out_of_memory(error):
            raise
        lengths = batch.lengths(row)
        advice = (
            "If the model needs certain sizes, add shapesafe.any_size. If it takes one size only, "
            "the padding is part of its input, so do not use batch_invariant."
            if min(lengths)
            else "That sample is empty. Drop it from the batch."
        )
        raise ShapeError(
            f"The model fails on sample {row} alone, at sizes {lengths}. "
            f"{type(error).__name__}: {error}\nbatch_invariant cut it from {batch.describe()}.\n"
            f"{advice}"
        ) from error

"""Finds how a transformers model takes packed rows, by comparing them with rows run alone."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._runtime.trees import map_nested, tensors_of
from .._runtime.trial import Trial, is_out_of_memory
from .arguments import Window

Arguments = dict[str, Any]
# Packs these unpadded sequences' arguments, and gives them with the function that unpacks.
Pack = Callable[[list[Arguments], "MaskSetting"], tuple[Arguments, Callable[[Tensor], Tensor]]]

# The last two share a row with the first. Their parities differ, as a stride might notice.
_SHORTEST_PROBE, _FURTHER_LENGTHS = 16, (7, 4)
_HALVES = (torch.float16, torch.bfloat16)
_INSTEAD = "Pass it the padded batch instead. shapesafe.skip_padding(model) makes that cheaper."


class MaskSetting(NamedTuple):
    """Holds the positions and the mask that one model needs for packed rows."""

    offset: int
    causal: bool
    window: Window | None
    shifts_labels: bool = False


_found: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, MaskSetting]]" = (
    weakref.WeakKeyDictionary()
)


def library_model(model: Any) -> Any:
    """Return the model of transformers that `model` is, or that a wrapper such as DDP holds."""
    inner = model
    while isinstance(inner, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        inner = inner.module
    if not isinstance(inner, nn.Module) or not hasattr(getattr(inner, "config", None), "to_dict"):
        raise TypeError(
            f"inputs() takes a model of transformers, not {type(model).__name__}. For your own "
            "model, use pack(), .mask and .mask.position_ids()."
        )
    return inner


def setting_for(
    model: Any, tokens: Arguments, real: Tensor, others: Arguments, longest: int, pack: Pack
) -> MaskSetting:
    """Return the setting that gives each sequence its own result.

    `tokens` holds the padded arguments that have a value for each token, and `real` is their mask.
    """
    config = model.config.get_text_config()
    # A window matters, and can be tested, only with a sequence that is longer.
    reaches = tuple(n for n in _reaches(config) if n < longest)
    known = _found.setdefault(model, {})
    key = reaches, frozenset(tokens), frozenset(others)
    if key not in known:
        length = max(_SHORTEST_PROBE, 2 * max(reaches, default=0) + 2)
        room = (getattr(config, "max_position_embeddings", None) or 2 * length) - _SHORTEST_PROBE
        length = max(min(length, room), max(reaches, default=0) + 2, 8)
        unpadded = {name: x[real] for name, x in tokens.items()}
        known[key] = _Search(model, unpadded, others, length, pack).search(reaches)
    return known[key]


def _reaches(config: Any) -> list[int]:
    """Return the lengths past which, by the config, some queries stop seeing some keys."""
    names = "sliding_window", "attention_chunk_size", "window_size"
    sizes = [getattr(config, name, None) for name in names]
    sizes.append((getattr(config, "local_attention", None) or 0) // 2)
    return sorted({n for n in sizes if isinstance(n, int) and n > 0})


def _settings(model: nn.Module, reaches: tuple[int, ...]) -> Iterator[MaskSetting]:
    tables = [m for name, m in model.named_modules() if "position" in name.rpartition(".")[2]]
    after_padding = {
        m.padding_idx + 1 for m in tables if getattr(m, "padding_idx", None) is not None
    }
    windows = [(n - less, n - less) for n in reaches for less in (1, 0)]
    for offset, window, causal in itertools.product(
        [*after_padding, 0], [*windows, None], [False, True]
    ):
        yield MaskSetting(offset, causal, window)


class _Search:
    """Runs a few sequences of the batch's own tokens, alone and packed, on a copy of the model."""

    def __init__(
        self, model: nn.Module, tokens: Arguments, others: Arguments, length: int, pack: Pack
    ) -> None:
        self._name, self._pack = type(model).__name__, pack
        self._trial, self._others = Trial(model), others
        self._trial.model.eval()
        self._has_labels = "labels" in tokens
        self._lengths = length, *_FURTHER_LENGTHS
        given = {k: x for k, x in tokens.items() if "label" not in k and k != "position_ids"}
        self._device = next(iter(given.values())).device
        count, generator = len(next(iter(given.values()))), torch.Generator().manual_seed(0)
        picks = [
            torch.randint(count, (n,), generator=generator, device="cpu") for n in self._lengths
        ]
        self._rows = [{k: x[at] for k, x in given.items()} for at in picks]
        if "input_ids" in given:  # The batch may repeat one token, which would hide a leak.
            self._vary_ids(model, generator)
        self._is_half = any(x.dtype in _HALVES for x in model.parameters())
        self._widens = self._is_half

    def _vary_ids(self, model: Any, generator: torch.Generator) -> None:
        words = model.config.get_text_config().vocab_size
        for row, n in zip(self._rows, self._lengths, strict=True):
            # Special tokens lie at either end of a vocabulary.
            ids = torch.randint(
                words // 4, words * 3 // 4 + 1, (n,), generator=generator, device="cpu"
            )
            row["input_ids"] = ids.to(row["input_ids"])

    def search(self, reaches: tuple[int, ...]) -> MaskSetting:
        alone = self._outputs_alone()
        errors, failure = {}, None
        for setting in _settings(self._trial.model, reaches):
            try:
                errors[setting] = self._error(setting, alone)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failure = error
        if not errors:
            raise ValueError(
                f"This {self._name} does not take packed rows: with a 4-D attention_mask and "
                f"position_ids it raised {failure!r}.\n{_INSTEAD}"
            ) from failure
        best = min(errors, key=errors.__getitem__)
        if not errors[best] <= self._tolerance():
            raise ValueError(
                f"No mask and positions give this {self._name} the results that its sequences get "
                f"alone: the nearest is off by {errors[best]:.2g} of their size. Its layers have "
                "different windows, or it mixes tokens outside attention, as a convolution does."
                f"\n{_INSTEAD}"
            )
        return best._replace(shifts_labels=self._has_labels and self._shifts_labels())

    def _outputs_alone(self) -> list[dict[str, Tensor]]:
        """Run each sequence alone, and return its outputs that have a value for each token."""
        try:
            outputs = [self._run(_batch_of_one(row)) for row in self._rows]
        except Exception as error:
            if not self._widens or is_out_of_memory(error):
                raise
            self._widens = False  # Quantised layers have kernels of their own.
            return self._outputs_alone()
        pairs = list(zip(outputs, self._lengths, strict=True))
        paths = [p for p in outputs[0] if all(y[p].shape[:2] == (1, n) for y, n in pairs)]
        if (first := next(iter(outputs[0]), None)) not in paths:
            raise ValueError(
                f"The first output of this {self._name}, `{first}`, is pooled over a row. A packed "
                f"row holds several sequences, so it would be wrong.\n{_INSTEAD}"
            )
        return [{path: y[path][0] for path in paths} for y in outputs]

    def _error(self, setting: MaskSetting, alone: list[dict[str, Tensor]]) -> float:
        """Return the largest difference on any token, as a share of the outputs' largest value."""
        arguments, unpack = self._pack(self._rows, setting)
        packed, shares = self._run(arguments), []
        for path in alone[0]:
            for found, wanted in zip(unpack(packed[path]), alone, strict=True):
                expected = wanted[path].double()
                gap = (found[: len(expected)] - expected).abs().max()
                shares.append(gap / expected.abs().max().clamp(min=1e-30))
        return float(torch.stack(shares).max().nan_to_num(torch.inf))

    def _tolerance(self) -> float:
        if self._is_half and not self._widens:
            return 5e-2
        uses_tf32 = self._device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        return 1e-2 if uses_tf32 else 1e-4

    def _shifts_labels(self) -> bool:
        """Return True if the loss ignores the first label, as a language model's does."""
        row = _batch_of_one(self._rows[1])
        labels = torch.zeros(2, 1, self._lengths[1], dtype=torch.int64, device=self._device)
        labels[1, 0, 0] = -100
        losses = [next(iter(self._run({**row, "labels": x}).values())) for x in labels]
        return torch.equal(*losses)

    def _run(self, arguments: Arguments) -> dict[str, Tensor]:
        given = self._trial.copy({**self._others, **arguments})
        scopes: list[Any] = [torch.no_grad(), torch.autocast(self._device.type, enabled=False)]
        if self._widens:
            scopes.append(_InFloat32())
        return tensors_of(self._trial.run(lambda: self._trial.model(**given), *scopes))


def _batch_of_one(row: Arguments) -> Arguments:
    return {name: x[None] for name, x in row.items()}


class _InFloat32(TorchFunctionMode):
    """Widens one operator's weights at a time, since half precision would hide a small leak."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.float() if x.dtype in _HALVES else x
            return torch.float32 if x in _HALVES else x

        args, kwargs = map_nested(widened, (Tensor, torch.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)

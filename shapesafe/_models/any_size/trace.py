"""Watches one pass, for the strides that the input meets and for what mixes all its positions."""

import inspect
import math
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime.trees import nested

_MIXING = {
    "fft_|i?stft": "an FFT",
    "instance_norm": "instance norm",
    "group_norm": "group norm",
    "adaptive_": "global pooling",
}
_STATISTICS = ("mean", "var", "std", "var_mean", "std_mean", "amax", "amin")


class NotCopied(TypeError):
    """Says that a trial's model reached a tensor of the original."""

    def __init__(self) -> None:
        super().__init__(
            "The model cannot be copied (a function in it still uses the original's tensors), and "
            "probing runs only on a copy. Pass a SizeRule that you write yourself."
        )


class StridedStep(NamedTuple):
    """Records one operation with a stride."""

    layer: str
    operator: str
    strides: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def remainders(self) -> list[int]:
        """Return what is left of each size after dividing by its stride."""
        return [size % stride for size, stride in zip(self.before, self.strides, strict=True)]


class StrideTrace(TorchFunctionMode):
    """Watches one pass of `model`, a copy of `original`, whose input is `first`."""

    def __init__(self, model: nn.Module, first: Tensor, original: nn.Module) -> None:
        super().__init__()
        self.stride = 1  # A first guess at the multiple.
        self.shrinkings: list[StridedStep] = []
        self.mixing: dict[str, None] = {}
        self.methods: set[str] = set()  # The model's public methods that got the whole input.
        self._model, self._shape = id(model), first.shape
        self._unseen = {
            name
            for kind in type(model).__mro__
            for name, value in list(vars(kind).items())
            if inspect.isfunction(value) and name[0] != "_" and not hasattr(nn.Module, name)
        }
        self._names = {
            id(m): f"{name or 'the model'} ({type(m).__name__})"
            for name, m in model.named_modules()
        }
        self._forbidden = {id(x) for x in (*original.parameters(), *original.buffers())}
        # For each tensor that comes from the input, the product of the strides on the way.
        self._strides = WeakIdKeyDictionary({first: Fraction(1)})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = nested(Tensor, (args, kwargs))
        if any(id(x) in self._forbidden for x in operands):
            raise NotCopied
        result = func(*args, **kwargs)
        known = [self._strides[x] for x in operands if x in self._strides]
        outputs = nested(Tensor, result)
        if known and outputs:
            name, stride = getattr(func, "__name__", ""), max(known)
            if operands[0] in self._strides and operands[0].dim() >= 2:
                if operands[0].shape == self._shape:
                    self._note_methods()
                self._note_mixing(name, operands[0], args, kwargs)
                stride *= self._factor(name, operands[0], outputs[0], args, kwargs)
            self.stride = math.lcm(self.stride, stride.numerator)
            for x in outputs:
                self._strides[x] = stride
        return result

    def _factor(self, name: str, x: Tensor, out: Tensor, args: Any, kwargs: Any) -> Fraction:
        """Return the factor by which an operation shrinks its input, and note a stride."""
        if re.match(r"interpolate|pixel_shuffle|conv_transpose", name):
            return Fraction(1, max(round(out.shape[-1] / max(x.shape[-1], 1)), 1))
        if name == "pixel_unshuffle":
            count, given = 2, _argument(args, kwargs, 1, "downscale_factor")
        elif name == "stft":
            count, given = 1, _argument(args, kwargs, 2, "hop_length")
            given = given or _argument(args, kwargs, 1, "n_fft") // 4
        elif name == "unfold" and len(args) == 4 and not kwargs:  # The tensor's method.
            return Fraction(args[3])
        elif found := re.fullmatch(r"conv(\d)d", name):
            count, given = int(found[1]), _argument(args, kwargs, 3, "stride")
        elif found := re.match(r"(?:max|avg)_pool(\d)d", name):
            count = int(found[1])
            given = _argument(args, kwargs, 2, "stride") or _argument(
                args, kwargs, 1, "kernel_size"
            )
        else:
            return Fraction(1)
        strides = [int(n) for n in given] if isinstance(given, (list, tuple)) else [int(given or 1)]
        strides *= count // len(strides)
        if max(strides) > 1:
            sizes = tuple(x.shape[-count:]), tuple(out.shape[-count:])
            self.shrinkings.append(StridedStep(self._layer(), name, tuple(strides), *sizes))
        return Fraction(math.lcm(*strides))

    def _note_mixing(self, name: str, x: Tensor, args: Any, kwargs: Any) -> None:
        for pattern, what in _MIXING.items():
            if re.match(pattern, name):
                self.mixing[what] = None
        if name in _STATISTICS:
            dims = _argument(args, kwargs, 1, "dim")
            if dims is None or (isinstance(dims, (list, tuple)) and len(dims) > 1):
                self.mixing["statistics over space"] = None

    def _note_methods(self) -> None:
        """Note each running public method of the model that got a tensor of the input's shape."""
        frame: Any = sys._getframe()
        while self._unseen and (frame := frame.f_back):
            code = frame.f_code
            if code.co_name in self._unseen and code.co_argcount > 1:
                owner, x = map(frame.f_locals.get, code.co_varnames[:2])
                if id(owner) == self._model:
                    self._unseen.remove(code.co_name)
                    if isinstance(x, Tensor) and x.shape == self._shape:
                        self.methods.add(code.co_name)

    def _layer(self) -> str:
        """Return the name of the innermost module that is running."""
        frame: Any = sys._getframe()
        while frame and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        return self._names[id(frame.f_locals["self"])] if frame else "the model"


def _argument(args: Any, kwargs: Any, place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)

"""Watches one pass, for the strides that the input meets and for what mixes all its positions."""

import inspect
import math
import re
import sys
from fractions import Fraction
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime.trees import Args, Function, Kwargs, argument, nested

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


class StrideTrace(TorchFunctionMode):
    """Watches one pass of `model`, a copy of `original`, whose input is `first`."""

    def __init__(self, model: nn.Module, first: Tensor, original: nn.Module) -> None:
        super().__init__()
        self.stride = 1  # A first guess at the multiple.
        self.mixing: dict[str, None] = {}
        self.methods: set[str] = set()  # The model's public methods that got the whole input.
        self._model, self._shape = id(model), first.shape
        self._unseen = {
            name
            for kind in type(model).__mro__
            for name, value in list(vars(kind).items())
            if inspect.isfunction(value) and name[0] != "_" and not hasattr(nn.Module, name)
        }
        self._forbidden = {id(x) for x in (*original.parameters(), *original.buffers())}
        # For each tensor that comes from the input, the product of the strides on the way.
        self._strides = WeakIdKeyDictionary({first: Fraction(1)})

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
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
                stride *= _factor(name, operands[0], outputs[0], args, kwargs)
            self.stride = math.lcm(self.stride, stride.numerator)
            for x in outputs:
                self._strides[x] = stride
        return result

    def _note_mixing(self, name: str, x: Tensor, args: Args, kwargs: Kwargs) -> None:
        for pattern, what in _MIXING.items():
            if re.match(pattern, name):
                self.mixing[what] = None
        if name in _STATISTICS:
            dims = argument(args, kwargs, 1, "dim")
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


def _factor(name: str, x: Tensor, out: Tensor, args: Args, kwargs: Kwargs) -> Fraction | int:
    """Return the factor by which an operation shrinks its input."""
    if re.match(r"interpolate|pixel_shuffle|conv_transpose", name):
        return Fraction(1, max(round(out.shape[-1] / max(x.shape[-1], 1)), 1))
    if name == "pixel_unshuffle":
        given = argument(args, kwargs, 1, "downscale_factor")
    elif name == "stft":
        given = argument(args, kwargs, 2, "hop_length") or argument(args, kwargs, 1, "n_fft") // 4
    elif name == "unfold" and len(args) == 4 and not kwargs:  # The tensor's method.
        given = args[3]
    elif re.fullmatch(r"conv\dd", name):
        given = argument(args, kwargs, 3, "stride")
    elif re.match(r"(max|avg)_pool\dd", name):
        given = argument(args, kwargs, 2, "stride") or argument(args, kwargs, 1, "kernel_size")
    else:
        return 1
    return math.lcm(*map(int, given)) if isinstance(given, (list, tuple)) else int(given or 1)

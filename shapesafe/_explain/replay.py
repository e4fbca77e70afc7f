"""Finds the model's call in a traceback, and makes it again as a trial."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._models.any_size import Arguments, call_method
from .._models.wrap import inner_model, parameter_names
from .._runtime.trees import tensors_of
from .._runtime.trial import NoCollectives, Trial, is_out_of_memory
from .crash import Crash

# What torch, einops and models' own checks say when sizes do not fit.
SIZE_ERROR = re.compile(
    r"must match|must be the same|same (number of dimensions|size|shape)|equal size|divisible"
    r"|shape mismatch|shapes cannot be|is invalid for input|shape of the|to have \d+ channels"
    r"|doesn't match|don't match|does not match|sizes? mismatch|broadcast|a multiple of"
    r"|key_padd\w+_mask|expecting.*shape|expected.*(size|shape)|^assert .*\b(shape|size)\b",
    re.IGNORECASE,
)
_METHODS = ("forward", "encode", "decode", "forward_features")


class ReplayableCall(NamedTuple):
    """Holds one call of a module's method, and the setting in which to make it again."""

    module: nn.Module
    method: str
    arguments: Arguments
    device: str | None = None  # None for the module's own.
    autocast: torch.dtype | None = None

    @classmethod
    def of(
        cls, module: nn.Module, method: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> "ReplayableCall":
        module = inner_model(module)
        names = parameter_names(getattr(module, method))
        return cls(module, method, Arguments(names, tuple(args), dict(kwargs)))

    def tensors(self) -> list[Tensor]:
        """Return the tensors of the arguments and of the module."""
        given = self.arguments.tensors().values()
        return [*given, *self.module.parameters(), *self.module.buffers()]

    def setting(self) -> AbstractContextManager[Any]:
        """Return a block with the call's autocast."""
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.tensors()[0].device.type, self.autocast)

    def replay(
        self,
        prepare: Callable[[nn.Module, Arguments], Any] = lambda model, arguments: None,
    ) -> tuple[Any, Exception | None]:
        """Make the call on a copy, and return its result or its error.

        `prepare` gets the copies first. It may change the model, or return a mode to run under.
        """
        trial = Trial(self.module, self.device)
        arguments = trial.copy(self.arguments)
        try:
            with self.setting():
                mode = prepare(trial.model, arguments)
                scopes: list[Any] = [torch.no_grad(), NoCollectives(), *([mode] if mode else [])]
                return trial.run(
                    lambda: call_method(trial.model, self.method, arguments), *scopes
                ), None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None, error

    def replay_after(self, change: Callable[[nn.Module], object]) -> tuple[Any, Exception | None]:
        """Replay the call on a copy that `change` has changed."""

        def prepare(model: nn.Module, arguments: Arguments) -> None:
            change(model)

        return self.replay(prepare)

    def function_of(self, model: nn.Module) -> Callable[..., Any]:
        """Return what this call calls, on the module or on a copy of it."""
        return model if self.method == "forward" else getattr(model, self.method)

    def settings_to_try(self) -> Iterator["ReplayableCall"]:
        """Yield the call as the program may have made it, whose `with` blocks have ended."""
        yield self
        yield self._replace(autocast=torch.bfloat16)
        yield self._replace(autocast=torch.float16)
        if self.module.training:  # There synchronised batch norm needs no collective.
            yield self._replace(module=Trial(self.module).model.eval())


def calls_in(crash: Crash) -> list[ReplayableCall]:
    """Return the calls of modules that were running when the error was raised, outermost first."""
    calls: dict[int, ReplayableCall] = {}
    for frame, _ in crash.stack:
        call = _call_in(frame, crash)
        if call is not None and tensors_of(call.arguments):
            calls.setdefault(id(call.module), call)
    return list(calls.values())


def is_same_error(error: Exception, crash: Crash) -> bool:
    """Return True if a replay failed as the program did."""
    if type(crash.error).__module__.startswith("torch.") or "in replica" in crash.message:
        return bool(SIZE_ERROR.search(str(error)))  # The compiler words it anew.
    return type(error) is type(crash.error) and str(error) == crash.message


def _call_in(frame: FrameType, crash: Crash) -> ReplayableCall | None:
    name, values = frame.f_code.co_name, frame.f_locals
    if name == "parallel_apply" and (replica := re.search(r"in replica (\d+)", crash.message)):
        module, args, kwargs = (
            values[key][int(replica[1])] for key in ("modules", "inputs", "kwargs_tup")
        )
        args = args if isinstance(args, (list, tuple)) else (args,)
        return ReplayableCall.of(module, "forward", args, kwargs)
    module = values.get("self")
    if not isinstance(module, nn.Module):
        return None
    if isinstance(module, nn.DataParallel) and module.device_ids:
        return None  # Only a replica had the arguments that failed.
    if name in ("_wrapped_call_impl", "__call__") and {"args", "kwargs"} <= values.keys():
        return ReplayableCall.of(module, "forward", values["args"], values["kwargs"])
    if name in _METHODS and module is inner_model(module) and hasattr(module, name):
        # It was called directly. If it has reassigned an argument, the replay will differ.
        parameters, rest, keywords, _ = inspect.getargvalues(frame)
        count = frame.f_code.co_argcount
        args = [values.get(key) for key in parameters[1:count]] + [*values.get(rest or "", ())]
        kwargs = {key: values.get(key) for key in parameters[count:]}
        return ReplayableCall.of(module, name, args, kwargs | values.get(keywords or "", {}))
    return None

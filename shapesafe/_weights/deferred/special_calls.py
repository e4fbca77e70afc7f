"""Handles the calls that a dispatch mode never sees, or sees too late."""

import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._runtime.torch_private import dispatch
from ..._runtime.torch_private.dtensor import when_sharded
from ..._runtime.torch_private.tensor_objects import swap_impl
from ..._runtime.trees import map_nested
from .history import Args, Function, Kwargs, Step, record_of
from .operators import CPU
from .recorder import HOW_TO_FIX, Recorder, make_live, value_of
from .shard import as_shard, watch_sharded


def caller() -> types.FrameType:
    """Return the nearest frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


class _Unrecorded:
    """Lifts the recorder, which is the innermost dispatch mode, for work of our own."""

    def __enter__(self) -> None:
        self.guard = dispatch.no_torch_function()
        self.guard.__enter__()
        self.mode = dispatch.pop_dispatch_mode()

    def __exit__(self, *error: object) -> None:
        dispatch.push_dispatch_mode(self.mode)
        self.guard.__exit__(*error)


def record_skipped_initialiser(recorder: Recorder, tensor: Tensor, frame: types.FrameType) -> bool:
    """Record one of torch's initialisers as one step, if `frame` is one about to skip `tensor`.

    `trunc_normal_`, `orthogonal_`, `dirac_` and `sparse_` return at once on a meta tensor, and
    the first is a rejection loop. They are not overridable, so their question is the only sign.
    """
    if frame.f_globals is not vars(nn.init):
        return False
    code, values = frame.f_code, frame.f_locals
    kwargs = {name: values[name] for name in code.co_varnames[1 : code.co_argcount]}
    if code.co_name == "sparse_":  # It draws from the default generator even when given another.
        kwargs.pop("generator", None)
    # Rebuilt from its code, since libraries put wrappers of their own under its name.
    function = types.FunctionType(code, frame.f_globals, argdefs=(None,))
    with _Unrecorded():
        if record_of(tensor).live is not None:
            function(value_of(tensor), **kwargs)
        else:
            recorder.overwrite(Step(function, (), kwargs), tensor)
    return True


def _set_data(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    tensor, data = args
    if isinstance(data, Tensor):
        with _Unrecorded():
            if recorder.building and data.is_meta and not tensor.is_meta and not tensor.numel():
                # A lazy module's placeholder. Setting `data` cannot move a tensor to meta.
                swap_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
                recorder.meet(tensor)
                return None
            data = recorder.as_data_of(tensor, data)
    return func(tensor, data)


def _read_values(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    with _Unrecorded():
        tensor = args[0]
        if tensor.is_meta:
            if not recorder.building:
                raise NotImplementedError(f"Cannot copy out of meta tensor; no data! {HOW_TO_FIX}")
            if func is not Tensor.tolist:
                make_live(tensor)  # The array shares memory, and may be written through.
            tensor = value_of(tensor).requires_grad_(tensor.requires_grad)
        return func(tensor, *args[1:], **kwargs)


def _call_back(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Run `apply_` or `map_` on real values, since they skip a meta tensor."""
    with _Unrecorded():
        if args[0].is_meta:
            make_live(args[0])
        func(*map_nested(lambda tensor: value_of(tensor).detach(), Tensor, args), **kwargs)
    return args[0]


def _format(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Format a scalar's value for a spec such as `.2f`, which torch cannot do on meta."""
    tensor, spec = args
    if spec and recorder.building and not tensor.dim():
        return format(tensor.item(), spec)
    return func(tensor, spec)


def _split_at(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Call `tensor_split` with real positions, which it needs on the CPU."""
    if not (args and recorder.building):
        return func(*args, **kwargs)
    with _Unrecorded():
        rest, kwargs = map_nested(value_of, Tensor, (args[1:], kwargs))
    return func(args[0], *rest, **kwargs)


def _index(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Index with a real tensor in place of each list, which torch would move to meta and lose."""

    def as_tensor(index: object) -> Any:
        if not isinstance(index, (list, range, np.ndarray)) or not _holds_only_numbers(index):
            return index
        with _Unrecorded():
            array = np.array(index)
            return torch.from_numpy(array if array.size else array.astype(np.int64))

    index = tuple(map(as_tensor, args[1])) if isinstance(args[1], tuple) else as_tensor(args[1])
    return func(args[0], index, *args[2:])


def _holds_only_numbers(index: object) -> bool:
    if isinstance(index, list):
        return all(map(_holds_only_numbers, index))
    return isinstance(index, (int, range, np.ndarray, np.generic))


def _from_data(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Make a tensor from Python data, and keep its values.

    `torch.tensor(data)` drops data that is bound for meta, and cannot read deferred items.
    """
    at = 1 if func is Tensor.new_tensor else 0
    if len(args) <= at or isinstance(args[at], Tensor):
        return func(*args, **kwargs)
    with _Unrecorded():
        device = kwargs.get("device") or (args[0].device if at else CPU)
        wants_meta = torch.device(device).type == "meta"
        if wants_meta:
            kwargs = {**kwargs, "device": CPU}
        if recorder.building:
            args = (*args[:at], map_nested(value_of, Tensor, args[at]), *args[at + 1 :])
    result = func(*args, **kwargs)
    if wants_meta and not result.is_meta:
        with _Unrecorded():
            data = recorder.as_data_of(torch.empty(0, device="meta"), result)
            return data.requires_grad_(result.requires_grad)
    return result


def _new_zeros(recorder: Recorder, func: Function, args: Args, kwargs: Kwargs) -> object:
    """Call `new_zeros`, and watch the result if `fully_shard` is making a rank's shard."""
    result = func(*args, **kwargs)
    if not caller().f_globals.get("__name__", "").startswith("torch.distributed."):
        return result
    when_sharded(caller().f_locals.get("self"), watch_sharded)
    with _Unrecorded():
        return as_shard(result)


SPECIAL_CALLS: dict[Function, Callable[[Recorder, Function, Args, Kwargs], object]] = {
    Tensor.new_zeros: _new_zeros,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.tolist: _read_values,
    Tensor.numpy: _read_values,
    Tensor.__array__: _read_values,
    Tensor.apply_: _call_back,
    Tensor.map_: _call_back,
    Tensor.map2_: _call_back,
    Tensor.__format__: _format,
    Tensor.tensor_split: _split_at,
    torch.tensor_split: _split_at,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _index,
    Tensor.new_tensor: _from_data,
    torch.tensor: _from_data,
    torch.as_tensor: _from_data,
    torch.asarray: _from_data,
}

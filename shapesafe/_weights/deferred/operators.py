"""Works out what each operator does to its arguments, and the meta tensor that it would give.

Many of torch's meta kernels are Python: slow, and the first import sympy and the compiler, which
takes longer than loading a model. So what constructors commonly call is answered here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private.dispatch import is_composite, schema_of
from ..._runtime.trees import map_nested
from .history import Args, Function, Kwargs, Step, is_dense, note_made, record_of, ref_of

META, CPU = torch.device("meta"), torch.device("cpu")

_CHEAP_ELEMENTS = 1 << 16


def _names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


_OVERWRITES = _names(
    "bernoulli_ cauchy_ copy_ exponential_ fill_ geometric_ log_normal_ normal_ random_",
    "uniform_ zero_",
)
_SIZED = _names("empty zeros ones rand randn")
_INTEGERS = _names("randint randperm")
_FROM_TEMPLATE = _names(
    "empty_like zeros_like ones_like full_like rand_like randn_like",
    "new_empty new_zeros new_ones new_full new_empty_strided",
)
_BLANK = _names("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")
# Their results are little larger than their operands, so small ones can be tried on the CPU.
_CHEAP = _names("cat stack cumsum flip roll sum mean max min amax amin linalg_vector_norm norm")


class Traits:
    """Holds an operator, and what the recorder needs to know from its schema and its tags."""

    def __init__(self, func: Any) -> None:
        schema, tags = schema_of(func), func.tags
        arguments = schema.arguments
        self.func = func
        self.name = name = schema.name.removeprefix("aten::")
        self.is_composite = is_composite(func)
        self.takes_tensors = any("Tensor" in str(item.type) for item in arguments)
        self.takes_device = any(item.kwarg_only and item.name == "device" for item in arguments)
        written = {
            at: x for at, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write
        }
        self.written = [(position, item.name) for position, item in written.items()]
        self.writes_one_tensor = [str(item.type) for item in written.values()] == ["Tensor"]
        self.overwrites = name in _OVERWRITES or any(item.kwarg_only for item in written.values())
        aliases = not written and any(item.alias_info is not None for item in schema.returns)
        # Gives a view, or changes only sizes and strides.
        self.is_view = aliases or torch.Tag.inplace_view in tags or name == "set_"
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_pointwise = torch.Tag.pointwise in tags and len(schema.returns) == 1
        # The answer, or its shape, depends on the operands' values.
        self.needs_values = torch.Tag.data_dependent_output in tags
        # Only the first operand's shape and dtype matter.
        self.has_template = name in _FROM_TEMPLATE and not written
        self.is_blank = name in _BLANK


traits_of = functools.lru_cache(maxsize=4096)(Traits)


def blank(shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """Return a deferred tensor that nothing has written yet."""
    tensor = torch.empty(shape, dtype=dtype, device=META)
    record_of(tensor)
    return tensor


def produced_by(make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a deferred tensor whose value is the new tensor that `make()` gives."""
    tensor = torch.empty(shape, dtype=dtype, device=META)
    note_made(Step(make), tensor)
    return tensor


def constant(value: Tensor) -> Tensor:
    """Return a deferred tensor with the value that the real `value` has now."""
    snapshot = value.detach().to(CPU, copy=True)
    tensor = _like(snapshot, snapshot.dtype)
    note_made(Step(snapshot.clone), tensor)
    return tensor


def copy_of(tensor: Tensor) -> Tensor:
    """Return a deferred tensor with the value that the deferred `tensor` has now."""
    copy, ref = blank(tensor.shape, tensor.dtype), ref_of(tensor)
    step = Step(torch.clone, (ref,))
    step.reads.append(ref)
    note_made(step, copy)
    return copy


def _like(template: Tensor, dtype: torch.dtype) -> Tensor:
    if template.is_contiguous() or not is_dense(template.shape, template.stride()):
        return torch.empty(template.shape, dtype=dtype, device=META)
    return torch.empty_strided(template.shape, template.stride(), dtype=dtype, device=META)


def meta_result(traits: Traits, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> object:
    """Return the operator's result on meta. Raise if only values could tell its shape."""
    operator, name = traits.func, traits.name
    if traits.written:
        if name == "copy_":
            args[1].expand(args[0].shape)
        if name.endswith("_") and isinstance(args[0], Tensor):
            return args[0]
    elif name in _SIZED and kwargs.get("memory_format") is None:
        return torch.empty(args[0], dtype=kwargs.get("dtype"), device=META)
    elif name in _INTEGERS:
        return torch.empty(args[-1], dtype=kwargs.get("dtype") or torch.int64, device=META)
    elif traits.has_template and name != "new_empty_strided":
        dtype = kwargs.get("dtype") or args[0].dtype
        if name.startswith("new_"):
            return torch.empty(args[1], dtype=dtype, device=META)
        form = kwargs.get("memory_format") or torch.preserve_format
        if form is torch.preserve_format:
            return _like(args[0], dtype)
        return torch.empty(args[0].shape, dtype=dtype, device=META, memory_format=form)
    elif traits.is_random:
        pass
    elif traits.is_pointwise and name != "clone":
        return _pointwise(operator, args, kwargs, tensors)
    elif name in ("tril", "triu") and args[0].dim() >= 2:
        return torch.empty(args[0].shape, dtype=args[0].dtype, device=META)
    elif name in ("cat", "stack") and (shape := _joined_shape(name, args, kwargs)) is not None:
        return torch.empty(shape, dtype=tensors[0].dtype, device=META)
    elif name == "clone" and kwargs.get("memory_format") is torch.contiguous_format:
        return torch.empty(args[0].shape, dtype=args[0].dtype, device=META)
    elif _is_cheap(name, args, tensors):
        result = _on_ones(operator, args, kwargs, lambda tensor: tensor.shape)
        results = result if isinstance(result, Tensor) else tuple(result)
        return map_nested(lambda tensor: _like(tensor, tensor.dtype), Tensor, results)
    if traits.takes_device:
        kwargs = {**kwargs, "device": META, "pin_memory": None}
    if "generator" in kwargs:
        kwargs = {**kwargs, "generator": None}
    # Indices may stay on the CPU, where a mask's values give the result's shape.
    return operator(*(args if name == "index" else map_nested(_on_meta, Tensor, args)), **kwargs)


def _joined_shape(name: str, args: Args, kwargs: Kwargs) -> list[int] | None:
    """Return the shape of a `cat` or `stack`. Return None for unusual or unfit operands."""
    tensors, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    shapes = [list(x.shape) for x in tensors]
    rank = len(shapes[0]) + (name == "stack")
    if not -rank <= axis < rank or any(x.dtype != tensors[0].dtype for x in tensors):
        return None
    if any(x.dim() != len(shapes[0]) or (rank > 3 and not x.is_contiguous()) for x in tensors):
        return None
    total = len(shapes) if name == "stack" else sum(shape.pop(axis) for shape in shapes)
    if any(shape != shapes[0] for shape in shapes):
        return None
    return [*shapes[0][: axis % rank], total, *shapes[0][axis % rank :]]


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else _like(tensor, tensor.dtype)


def _is_cheap(name: str, args: Args, tensors: list[Tensor]) -> bool:
    if tensors:
        return name in _CHEAP and sum(tensor.numel() for tensor in tensors) <= _CHEAP_ELEMENTS
    if name == "arange":
        start, end, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
        return abs(end - start) <= abs(step) * _CHEAP_ELEMENTS
    if name in ("linspace", "logspace"):
        return args[2] <= _CHEAP_ELEMENTS
    return name == "eye" and max(args) ** 2 <= _CHEAP_ELEMENTS


def _on_ones(operator: Function, args: Args, kwargs: Kwargs, shape: Function) -> Any:
    def ones(tensor: Tensor) -> Tensor:
        return torch.ones(shape(tensor), dtype=tensor.dtype, device=CPU)

    args, kwargs = map_nested(ones, Tensor, (args, kwargs))
    if "device" in kwargs:
        kwargs.update(device=CPU, pin_memory=None)
    return operator(*args, **kwargs)


def _pointwise(operator: Function, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Tensor:
    # The rank is kept, since a tensor with no axes promotes differently.
    dtype = _on_ones(operator, args, kwargs, lambda tensor: (1,) * tensor.dim()).dtype
    shape = torch.broadcast_tensors(*map(_on_meta, tensors))[0].shape
    for tensor in tensors:
        if tensor.shape == shape:
            return _like(tensor, dtype)
    return torch.empty(shape, dtype=dtype, device=META)

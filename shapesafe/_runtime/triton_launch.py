"""Launches a Triton kernel whose arguments a plan knows, all but a few, such as addresses.

`kernel[grid](...)` looks at every argument on every call, and compiles again when a number becomes
1 or a multiple of 16. Here the types are stated, so no value is looked at or compiled in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, CompiledKernel

from .torch_private.shortcuts import raw_stream


class Variant(NamedTuple):
    """Holds one compilation of a Triton kernel.

    The kernel takes each call's arguments, then the plan's numbers, then constants. The first
    argument is the output's address, which must be a multiple of 16.
    """

    kernel: Any
    arguments: tuple[Any, ...]  # The type of each, such as "*i16" or "i64", or a tuple of types.
    integer: str  # The type of each `int` among the numbers: "i32" or "i64".
    constants: tuple[Any, ...]
    asserts: bool = False  # Whether `tl.device_assert` is compiled.


class Long(int):
    """Marks a number that is an "i64" in any variant. A `float` is an "fp32"."""


# Never emptied: Triton unloads a kernel that is dropped, and a captured graph may still replay it.
_compiled: dict[tuple[Variant, torch.device], CompiledKernel] = {}


def prepare(
    variant: Variant, device: torch.device, programs: int, *numbers: Any
) -> Callable[..., None]:
    """Return a function that launches the kernel on `device`'s current stream.

    `device` must be the current one. `numbers` may be in tuples, named or not, and their form must
    be the same for every launch of one variant.
    """
    if not isinstance(variant.kernel, triton.JITFunction):
        return lambda *arguments: _interpret(variant, programs, arguments, numbers)
    key = variant, device
    compiled = _compiled.get(key) or _compiled.setdefault(key, _compile(variant, numbers))
    run, rest, gpu = compiled.run, (*numbers, *variant.constants), device.index
    # As Inductor calls it. The Nones are for Triton's launch hooks, and what they are told.
    kernel = compiled.function, compiled.packed_metadata, None, None, None
    return lambda *arguments: run(programs, 1, 1, raw_stream(gpu), *kernel, *arguments, *rest)


def _compile(variant: Variant, numbers: tuple[Any, ...]) -> CompiledKernel:
    names, types = variant.kernel.arg_names, variant.arguments + _types(numbers, variant.integer)
    source = ASTSource(
        variant.kernel,
        dict(zip(names, [*types, *["constexpr"] * len(variant.constants)], strict=True)),
        dict(zip(names[len(types) :], variant.constants, strict=True)),
        {(0,): [["tt.divisibility", 16]]},
    )
    options = {
        "debug": variant.asserts,
        "sanitize_overflow": False,  # `debug` would check every sum.
        "enable_fp_fusion": False,  # It would round differently from the reference.
        "maxnreg": 255,  # Else ptxas spills, or waits between loads, to fit more programs.
    }
    compiled = triton.compile(source, options=options)
    compiled[1, 1, 1]  # This loads it, before another thread can see it.
    return compiled


def _types(numbers: Any, integer: str) -> Any:
    """Return the Triton type of each number, nested as the numbers are."""
    if isinstance(numbers, tuple):
        return getattr(numbers, "_make", tuple)([_types(x, integer) for x in numbers])
    return {int: integer, Long: "i64", float: "fp32"}[type(numbers)]


def _interpret(
    variant: Variant, programs: int, arguments: tuple[Any, ...], numbers: tuple[Any, ...]
) -> None:
    """Run the kernel in Triton's interpreter, which would otherwise choose types by value."""
    from triton.runtime.interpreter import TensorHandle

    def typed(value: Any, kind: Any) -> Any:
        if isinstance(kind, tuple):
            return getattr(kind, "_make", tuple)(map(typed, value, kind))
        held = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(kind, np.uint64)
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(TensorHandle(np.array([value], held), dtype), dtype)

    types = variant.arguments + _types(numbers, variant.integer)
    variant.kernel[programs,](*typed(arguments + numbers, types), *variant.constants)

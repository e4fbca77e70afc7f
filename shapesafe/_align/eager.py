"""Plans a call on real tensors, remembers the plan, and runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.fills import fill_for
from . import refusals
from .execute import execute, execute_each, write
from .options import Options, Rule
from .plan import Operand, Plan, Shape, is_channels_last
from .repeats import MOST_OPERANDS, remember
from .target import Request, aligned_shapes, broadcast_shape
from .torch_private import torch_cat

# An operand's shape, strides, dtype and device, and whether it is a conjugate or negative view.
Signature = tuple[Shape, Shape, torch.dtype, torch.device, bool]


def cat(
    tensors: Sequence[Tensor],
    dim: int,
    like: Tensor | None,
    options: Options,
    out: Tensor | None,
    key: Any,
) -> Tensor | None:
    """None if nothing needs mending. With a `key`, the call is remembered for `repeat`."""
    plan, ready = _look_up(_plan_cat, tensors, like, options, dim)
    if plan is None:
        return None
    prepared = tensors if ready else [_resolve(x, plan.dtype) for x in tensors]
    if not ready:
        plan, _ = _look_up(_plan_cat, prepared, like, options, dim)
    else:
        remember(key, plan, tensors)
    if out is None:
        return execute(plan, prepared)
    _check_out(out, tensors)
    if not _can_write_to(out, plan, prepared[0]):
        return torch_cat([execute(plan, prepared)], dim, out=out)  # It resizes and casts.
    torch.autograd.graph.increment_version(out)
    return write(plan, out, prepared)


def add(a: Tensor, b: Tensor, like: Tensor | None, options: Options, key: Any) -> Tensor:
    plan, expansions = _look_up(_plan_add, (a, b), like, options, None)
    if plan is None:
        return torch.add(a, b)
    if expansions:
        a, b = (
            _resolve(x, plan.dtype).expand(to) for x, to in zip((a, b), expansions, strict=True)
        )
        plan, _ = _look_up(_plan_add, (a, b), like, options, None)
    else:
        remember(key, plan, (a, b))
    return execute(plan, (a, b))


def each(
    function: str, tensors: Sequence[Tensor], like: Tensor | None, options: Options, key: Any
) -> tuple[Tensor, ...]:
    """For `align` and `fit`: each tensor on its own, and as it is if its size is right."""
    plans, ready = _look_up(_plan_each, tensors, like, options, function)
    if not ready:
        tensors = [_resolve(x, x.dtype) if p else x for x, p in zip(tensors, plans, strict=True)]
        plans, _ = _look_up(_plan_each, tensors, like, options, function)
    else:
        remember(key, plans, tensors)
    return execute_each(plans, tensors)


def _look_up(
    planner: Any, tensors: Sequence[Tensor], like: Tensor | None, options: Options, detail: Any
) -> Any:
    signatures = []
    for x in tensors:
        dtype = x.dtype
        lazy = x.is_neg() or (dtype.is_complex and x.is_conj())
        signatures.append((x.shape, x.stride(), dtype, x.device, lazy))
    if len(signatures) > MOST_OPERANDS:
        planner = planner.__wrapped__
    value = options.rule.value
    # 0.0 and -0.0 are one key to a cache, but not one fill.
    spelling = None if type(value) is int else repr(value)
    target = None if like is None else like.shape
    return planner(tuple(signatures), target, options, detail, spelling)


@functools.lru_cache(maxsize=256)
def _plan_cat(
    signatures: tuple[Signature, ...], like: Shape | None, options: Options, dim: int, _: Any
) -> tuple[Plan | None, bool]:
    """The plan, and whether the operands can be read as they are."""
    operands, dtype, ready = _combine(signatures)
    # torch.cat passes over operands of shape (0,), whatever the others' rank.
    places = tuple(i for i, operand in enumerate(operands) if operand.shape != (0,))
    shapes = tuple(operands[i].shape for i in places)
    if not shapes or not -len(shapes[0]) <= dim < len(shapes[0]) or () in shapes:
        return None, ready  # torch.cat has its own errors for these.
    dim %= len(shapes[0])
    mended = aligned_shapes(Request("cat", shapes, dim, like, options, places))
    rule = _rule_for(options.rule, dtype)
    if tuple(mended) == shapes:
        return None, ready
    _check_operands(signatures)
    rest = iter(mended)
    aligned = [(0,) if operand.shape == (0,) else next(rest) for operand in operands]
    last = all(map(is_channels_last, operands))
    return Plan("copy", operands, aligned, dim, rule, dtype, last), ready


@functools.lru_cache(maxsize=256)
def _plan_add(
    signatures: tuple[Signature, ...], like: Shape | None, options: Options, *_: Any
) -> tuple[Plan | None, list[Shape] | None]:
    """The plan, and the shapes to expand the operands to, if they cannot be read as they are."""
    operands, dtype, ready = _combine(signatures)
    shapes = tuple(operand.shape for operand in operands)
    aligned = aligned_shapes(Request("add", shapes, None, like, options))
    rule = _rule_for(options.rule, dtype)
    if tuple(aligned) == shapes:
        return None, None
    _check_operands(signatures)
    full = broadcast_shape(*aligned)
    expansions = [
        tuple(old if new == size else size for old, new, size in zip(shape, to, full, strict=True))
        for shape, to in zip(shapes, aligned, strict=True)
    ]
    last = is_channels_last(operands[0])
    plan = Plan("add", operands, [full, full], None, rule, dtype, last)
    return plan, None if ready and tuple(expansions) == shapes else expansions


@functools.lru_cache(maxsize=256)
def _plan_each(
    signatures: tuple[Signature, ...], like: Shape | None, options: Options, function: str, _: Any
) -> tuple[list[Plan | None], bool]:
    shapes = tuple(tuple(signature[0]) for signature in signatures)
    aligned = aligned_shapes(Request(function, shapes, None, like, options))
    plans: list[Plan | None] = []
    for shape, to, signature in zip(shapes, aligned, signatures, strict=True):
        _check_operands([signature])
        operand, dtype = Operand(shape, signature[1]), signature[2]
        rule = _rule_for(options.rule, dtype)
        last = is_channels_last(operand)
        plans.append(
            None if to == shape else Plan("copy", [operand], [to], None, rule, dtype, last)
        )
    return plans, not any(signature[4] for signature in signatures)


def _combine(signatures: tuple[Signature, ...]) -> tuple[list[Operand], torch.dtype, bool]:
    dtypes = dict.fromkeys(signature[2] for signature in signatures)
    operands = [Operand(tuple(shape), strides) for shape, strides, *_ in signatures]
    ready = len(dtypes) == 1 and not any(signature[4] for signature in signatures)
    return operands, functools.reduce(torch.promote_types, dtypes), ready


def _rule_for(rule: Rule, dtype: torch.dtype) -> Rule:
    return rule._replace(value=fill_for(dtype, rule.value)) if rule.mode == "constant" else rule


def _check_operands(signatures: Sequence[Signature]) -> None:
    for shape, _, dtype, *_ in signatures:
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            raise refusals.not_dense(shape)
    devices = list(dict.fromkeys(signature[3] for signature in signatures))
    if len(devices) > 1:
        raise ValueError(
            f"Expected all tensors to be on the same device, but got {devices[0]} and "
            f"{devices[1]}. Move one of them with .to()."
        )


def _resolve(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.resolve_conj().resolve_neg().to(dtype)


def _check_out(out: Tensor, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, *tensors)):
        raise RuntimeError(
            "cat(): functions with out=... arguments don't support automatic differentiation, but "
            "one of the arguments requires grad."
        )
    first, last = _byte_range(out)
    for i, x in enumerate(tensors):
        begin, end = _byte_range(x)
        if x.device == out.device and max(first, begin) < min(last, end):
            raise RuntimeError(
                f"unsupported operation: out= shares memory with tensor {i}, which it would "
                "overwrite while reading it. Pass another out=, or clone() that tensor."
            )


def _byte_range(x: Tensor) -> tuple[int, int]:
    furthest = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + ((furthest + 1) * x.element_size() if x.numel() else 0)


def _can_write_to(out: Tensor, plan: Plan, operand: Tensor) -> bool:
    return (
        (out.shape, out.stride()) == (plan.shape, plan.strides)
        and (out.dtype, out.device) == (plan.dtype, operand.device)
        and out.data_ptr() % 16 == 0
        and not (out.is_conj() or out.is_neg())
        and (torch.is_inference_mode_enabled() or not out.is_inference())
    )

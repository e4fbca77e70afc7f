"""Defines the tensor that a model sees in place of its padded tokens."""

import types
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private.autograd import is_in_backward, is_in_custom_forward
from ..._runtime.torch_private.dispatch import no_subclass_function, schema_of
from ..._runtime.torch_private.tensor_objects import forbid_data_pointer, make_wrapper
from ..._runtime.torch_private.tracing import version_of
from ..._runtime.trees import Args, Kwargs, map_nested
from .layout import Places, RunPadded, added_up
from .ops import RULES, operators, run_operator
from .tokens import Batch, Tokens

_ABOUT_ITSELF = frozenset(
    operators("""__hash__ __len__ dim element_size get_device is_complex is_contiguous
    is_floating_point is_inference ndimension nelement numel requires_grad size storage_offset
    stride""")
) | {Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_READING_PROPERTIES = frozenset(operators("H mH real imag"))
# A pointer would be to a copy, and a hook would watch a tensor that the gradient passes by.
_REFUSED = frozenset(operators("data_ptr register_hook retain_grad storage untyped_storage")) | {
    Tensor.data.__set__  # type: ignore[attr-defined]
}
_MOVES = frozenset(operators("to cpu cuda xpu"))

# Torch's attention is written in Python. This runs its body, whose steps all have rules.
_ATTENTION = F.multi_head_attention_forward
_attention_steps = types.FunctionType(
    _ATTENTION.__code__,
    {**_ATTENTION.__globals__, "has_torch_function": lambda tensors: False},
    argdefs=_ATTENTION.__defaults__,
)


class Packed(Tensor):
    """Shows the model its tokens with their padded shape, but has no storage.

    Operators work on `tokens`, whose data carries the autograd graph. A custom
    `autograd.Function` takes this object itself, as reentrant checkpointing does. So it has an
    edge of its own to that graph, along which gradients are ordinary padded tensors.
    """

    tokens: Tokens
    edge_version: int | None = None  # Of the data, when the edge was made.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in RULES:
            is_property = getattr(func, "__name__", "") == "__get__"
            if func in _ABOUT_ITSELF or (is_property and func not in _READING_PROPERTIES):
                with no_subclass_function():
                    return func(*args, **kwargs)
            if func is _ATTENTION:
                return _attention_steps(*args, **kwargs)
            if func is torch.autograd.backward and not torch.is_grad_enabled():
                with torch.enable_grad():  # Reentrant checkpointing calls it inside backward.
                    return func(*args, **kwargs)
            if func in _REFUSED:
                raise RunPadded(f"uses {func.__name__} on its tokens")
        given: dict[Tokens, Packed] = {}

        def opened(x: Packed) -> Tokens:
            given[tokens := tokens_of(x)] = x
            return tokens

        args = map_nested(opened, Packed, args)
        kwargs = kwargs and map_nested(opened, Packed, kwargs)
        if not given:  # It is hidden in a slice or the like, so the dispatcher will unpack it.
            with no_subclass_function():
                return func(*args, **kwargs)
        result = run_operator(func, args, kwargs, list(given))
        if func is Tensor.copy_ and type(result) is Tensor and len(given) == 1:
            _Offloaded.mark(result, *given)
        return map_nested(lambda x: given[x] if x in given else as_tensor(x), Tokens, result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Args, kwargs: Kwargs) -> object:  # type: ignore[override]
        """Unpack the tokens for C++ or TorchScript. Autograd has already used the edge."""

        def detached(x: Packed) -> Tokens:
            return x.tokens.with_data(x.tokens.data.detach())

        if func is torch.ops.aten.detach.default:
            return _shell(detached(args[0]))
        if schema_of(func).is_mutable and type(args[0]) is Packed:
            raise RunPadded(f"changes its tokens in place outside Python, with {func.__name__}")
        args, kwargs = map_nested(lambda x: detached(x).padded_fresh(), Packed, (args, kwargs))
        return func(*args, **kwargs)


class _Offloaded(Tensor):
    """Marks a padded copy of tokens that were saved for backward, as `save_on_cpu` makes.

    Backward packs it again as it is moved back. A checkpoint then repeats the very operations of
    forward, and so draws the same dropout.
    """

    form: tuple[Batch, Places, bool]

    @classmethod
    def mark(cls, copy: Tensor, tokens: Tokens) -> None:
        if tokens.batch.may_be_saving() and copy.shape == tokens.shape and not copy.requires_grad:
            copy.__class__ = cls
            vars(copy)["form"] = tokens.batch, tokens.places, tokens.is_still_padded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if Packed in types:
            return NotImplemented
        with no_subclass_function():
            result = func(*args, **(kwargs or {}))
            if func not in _MOVES or type(args[0]) is not cls or not is_in_backward():
                return result
            batch, places, is_still_padded = args[0].form
            data = result.detach() if is_still_padded else batch.layout.pack(result, places)
        return _shell(Tokens(batch, data, places, is_still_padded))


def as_tensor(tokens: Tokens) -> Packed:
    """Return the tensor that the model sees for these tokens."""
    if not tokens.data.requires_grad:
        return _shell(tokens)
    if not torch.is_grad_enabled():
        return _shell(tokens.with_data(tokens.data.detach()))
    packed = _ToShell.apply(tokens.data, tokens)
    packed.edge_version = version_of(tokens.data)
    return packed


def tokens_of(x: Packed) -> Tokens:
    """Return the tokens of a packed tensor, joined to its place in the graph."""
    if x.edge_version is not None:
        if is_in_custom_forward() and version_of(x.tokens.data) != x.edge_version:
            raise RunPadded(
                "changes its tokens in place, and then gives them to an autograd.Function"
            )
        return x.tokens
    if not torch.is_grad_enabled():
        return x.tokens
    with no_subclass_function():
        if not x.requires_grad:
            return x.tokens
        # A custom Function returned it, or it was made a leaf.
        _require_packed_recompute(x.grad_fn, x.tokens.batch)
        tokens = x.tokens.with_data(_FromShell.apply(x)).in_graph()
        if not x.is_leaf:  # The graph holds a leaf, which must not hold the graph in turn.
            x.tokens, x.edge_version = tokens, version_of(tokens.data)
    return tokens


def ordinary(x: Tensor) -> Tensor:
    """Return `x`, unpacked if it is packed."""
    return tokens_of(x).padded_fresh() if type(x) is Packed else x


def _shell(tokens: Tokens) -> Packed:
    data = tokens.data
    packed = make_wrapper(Packed, tokens.shape, dtype=data.dtype, device=data.device)
    forbid_data_pointer(packed)
    packed.tokens = tokens
    if tokens.batch.alive is not None:
        tokens.batch.alive.append(weakref.ref(packed))
    return packed


class _ToShell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, tokens: Tokens) -> Packed:
        ctx.layout = None if tokens.is_still_padded else tokens.batch.layout
        ctx.places = tokens.places
        return _shell(tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = ordinary(gradient)
        if ctx.layout is None:
            return gradient, None
        return ctx.layout.unpack_gradient(gradient, ctx.places), None


class _FromShell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Packed) -> Tensor:
        tokens = packed.tokens
        ctx.layout = None if tokens.is_still_padded else tokens.batch.layout
        ctx.form = tokens.places, tokens.shape
        return tokens.data.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if ctx.layout is None:
            return gradient
        # Each pad gets an equal share of its stand-in's, so that their sum is the same again.
        layout, gradient = ctx.layout, gradient.clone(memory_format=torch.contiguous_format)
        shares = added_up(torch.ones_like(layout.slots), layout.slots, layout.count)
        layout.by_token(gradient, *ctx.form).movedim(0, -1).div_(shares.to(gradient.device))
        return layout.unpack(gradient, *ctx.form)


def _require_packed_recompute(node: torch.autograd.graph.Node | None, batch: Batch) -> None:
    """Make a reentrant checkpoint raise if it repeats packed dropout on padded tokens.

    The other kind of checkpoint compares shapes itself.
    """
    if node is None or not batch.has_drawn or "Checkpoint" not in type(node).__name__:
        return
    before: list[int] = []

    def compare(*gradients: object) -> None:
        if batch.operations == before.pop():
            raise RuntimeError(
                "skip_padding: a hook for saved tensors gave a checkpoint its input back with the "
                "padding, so backward repeated the dropout differently and gave wrong gradients. "
                "Do not step with them.\nOffload with torch.autograd.graph.save_on_cpu, or run "
                "the model padded with shapesafe.unpatch(model)."
            )

    node.register_prehook(lambda gradients: before.append(batch.operations))
    node.register_hook(compare)

"""Turns each operator into a step of history, as a dispatch mode."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private import dispatch
from ..._runtime.torch_private.shortcuts import empty_on_cpu
from ..._runtime.trees import map_nested, nested
from .history import Args, Kwargs, Ref, Step, is_defined, note_made, record_of, ref_of, replay
from .operators import CPU, Traits, constant, meta_result, traits_of

HOW_TO_FIX = "Fill the model first: shapesafe.materialize(model, checkpoint, device=...)."


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed from `generator`, or from torch's default one."""
    return int(empty_on_cpu((), (), torch.int64).random_(generator=generator))


def value_of(tensor: Tensor) -> Tensor:
    """Return the real value of a tensor that may be deferred."""
    if not tensor.is_meta:
        return tensor
    record = record_of(tensor)
    if record.live is not None:
        return Ref(record, tensor).view(record.live)
    ref = ref_of(tensor)
    if not is_defined(ref):
        raise RuntimeError(
            f"The values of a tensor of shape {tuple(tensor.shape)} are needed here, and it has "
            "none: it comes from torch.empty, or from a meta tensor made outside deferred_init."
        )
    return replay(ref)


def _can_defer(kwargs: Kwargs, tensors: list[Tensor], written: list[Tensor]) -> bool:
    """Return True if all is strided, and nothing that is written to has real memory."""
    for tensor in written:
        if not tensor.is_meta or record_of(tensor).live is not None:
            return False
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            return False
    return kwargs.get("layout") in (None, torch.strided)


class Recorder(dispatch.QuietMode):
    """Records operators on meta tensors. While `building`, it also defers new tensors."""

    def __init__(self, building: bool, seeds: torch.Generator | None = None) -> None:
        super().__init__()
        self.building = building
        self.seeds = seeds
        # The tensors met while building, which are watched once it ends.
        self.met: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A wrapper such as DTensor comes back with its inner tensors.
        with dispatch.no_torch_function():
            return self._dispatch(traits_of(func), args, kwargs or {})

    def _dispatch(self, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        func = traits.func
        if traits.is_composite:
            # In inference mode these arrive whole, and `to` or `reshape` may or may not copy.
            with self:
                return func.decompose(*args, **kwargs)
        if traits.is_view:
            return self._view(traits, args, kwargs)
        tensors = nested(Tensor, (*args, *kwargs.values())) if traits.takes_tensors else []
        if not self._concerns(traits, args, kwargs, tensors):
            return func(*args, **kwargs)
        written = self._written(traits, args, kwargs) if tensors else []
        if not self.building and not _stays_on_meta(traits, kwargs, tensors, written):
            return func(*args, **kwargs)
        if traits.needs_values or not _can_defer(kwargs, tensors, written):
            return self._compute(traits, args, kwargs, written)
        try:
            result = meta_result(traits, args, kwargs, tensors)
        except (RuntimeError, ValueError, IndexError):
            if not self.building:
                raise
            # Either the shape depends on values, or the CPU will raise what it always does.
            return self._compute(traits, args, kwargs, written)
        results = [result] if isinstance(result, Tensor) else nested(Tensor, result)
        self._record(traits, args, kwargs, written, results)
        return result

    def _concerns(self, traits: Traits, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
        if tensors:
            return any(tensor.is_meta for tensor in tensors)
        if not traits.takes_device:
            return False
        if kwargs.get("device") is not None and kwargs["device"].type == "meta":
            return True
        # `torch.empty(0)` is how torch.load and lazy modules start a tensor that they then set.
        return self.building and not (traits.is_blank and list(args[0]) == [0])

    def _written(self, traits: Traits, args: Args, kwargs: Kwargs) -> list[Tensor]:
        if traits.name == "native_batch_norm" and self.building and args[5]:
            return nested(Tensor, args[3:5])  # Its schema does not admit to the running means.
        places = traits.written
        given: list[Any] = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
        return given if traits.writes_one_tensor else nested(Tensor, given)

    def _view(self, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        first = args[0]
        if traits.name == "lift_fresh" and self.building and not first.is_meta:
            # A tensor that borrows a NumPy array must go on seeing it. And libraries read the
            # device of `torch.tensor([])` to learn whether to skip their initialisation.
            if first.numel() and first.untyped_storage().resizable():
                return self.meet(constant(first))
        elif traits.name == "set_" and len(args) > 1 and isinstance(args[1], Tensor):
            args = (first, self.as_data_of(first, args[1]), *args[2:])
        elif traits.name == "set_" and len(args) > 1 and first.is_meta and args[1].device == CPU:
            data = torch.empty(0, dtype=torch.uint8, device=CPU).set_(args[1])
            args = (first, constant(data).untyped_storage(), *args[2:])
        return traits.func(*args, **kwargs)

    def as_data_of(self, tensor: Tensor, data: Tensor) -> Tensor:
        """Return `data`, deferred if `tensor` is and real if not, for `tensor` to take over."""
        if tensor.is_meta and not data.is_meta:
            return constant(data)
        return value_of(data) if self.building and not tensor.is_meta else data

    def meet(self, tensor: Tensor) -> Tensor:
        self.met[id(tensor)] = tensor
        return tensor

    def _compute(self, traits: Traits, args: Args, kwargs: Kwargs, written: list[Tensor]) -> object:
        """Run an operator now, on real values."""
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def real(tensor: Tensor) -> Tensor:
            if any(tensor is destination for destination in written) and tensor.is_meta:
                make_live(tensor)
            value = value_of(tensor)
            originals[id(value)] = (value, tensor)
            return value

        def deferred(value: Tensor) -> Tensor:
            if id(value) in originals:
                return originals[id(value)][1]
            if value.layout is not torch.strided or value.is_quantized:
                return value
            return self.meet(constant(value))

        args, kwargs = map_nested(real, Tensor, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = CPU
        return map_nested(deferred, Tensor, traits.func(*args, **kwargs))

    def _record(
        self, traits: Traits, args: Args, kwargs: Kwargs, written: list[Tensor], made: list[Tensor]
    ) -> None:
        """Add the step that wrote `written` and made the others of `made`."""
        copies = traits.name in ("clone", "_to_copy")
        if traits.is_blank or (copies and ref_of(args[0]).count == 0):
            for result in made:
                record_of(self.meet(result))
            return
        described: list[tuple[Tensor, Ref]] = []

        def describe(tensor: Tensor) -> Tensor | Ref:
            if not tensor.is_meta:
                return tensor.detach().to(CPU, copy=True)
            described.append((tensor, ref_of(tensor)))
            return described[-1][1]

        # The step is made last, so it is later than any snapshot that `describe` takes.
        args = map_nested(describe, Tensor, args)
        step = Step(traits.func, args, kwargs and map_nested(describe, Tensor, kwargs))
        if traits.takes_device:
            step.kwargs.update(device=CPU, pin_memory=None, dtype=made[0].dtype)
        destinations = []
        for tensor in written:
            # One mention is the destination; in `torch.add(x, 1, out=x)` the other is an operand.
            at = next(index for index, (other, _) in enumerate(described) if other is tensor)
            destinations.append(described.pop(at)[1])
        step.reads = [] if traits.has_template else [ref for _, ref in described]
        step.updates = [] if traits.overwrites else destinations
        if traits.is_random:
            self._seed(step)
        for ref in destinations:
            ref.record.writes.append((step, ref.leading_bytes() if traits.overwrites else 0))
        for result in made:
            if id(result) not in map(id, written):
                note_made(step, self.meet(result))
            else:
                step.made.append(None)

    def overwrite(self, step: Step, tensor: Tensor) -> None:
        """Add a random step that is given `tensor` first, reads nothing and sets every element."""
        ref = ref_of(tensor)
        step.args = (ref, *step.args)
        self._seed(step)
        ref.record.writes.append((step, ref.leading_bytes()))

    def _seed(self, step: Step) -> None:
        given = step.kwargs.get("generator")
        if given is None or given.device != CPU or given is torch.default_generator:
            step.seed = draw_seed(self.seeds)
            return
        # A generator of one's own asks for exact values, and only drawing them moves it on.
        step.seed = given.get_state()

        def scratch(ref: Ref) -> Tensor:
            if ref in step.reads:
                return replay(ref)
            return torch.empty_strided(ref.shape, ref.stride, dtype=ref.dtype, device=CPU)

        args, kwargs = map_nested(scratch, Ref, (step.args, step.kwargs))
        step.func(*args, **kwargs)


def make_live(tensor: Tensor) -> None:
    """Give a deferred tensor's storage real memory, on which later operators run at once."""
    record = record_of(tensor)
    if record.live is None:
        whole = Ref(record, torch.empty(record.nbytes, dtype=torch.uint8, device="meta"))
        record.began_blank = not is_defined(whole)
        record.live = replay(whole).untyped_storage()


def _stays_on_meta(
    traits: Traits, kwargs: Kwargs, tensors: list[Tensor], written: list[Tensor]
) -> bool:
    """Return True if the result is deferred. Raise where a meta tensor would.

    After building, a deferred tensor is a meta one: it gives no values to real tensors.
    """
    device = kwargs.get("device")
    leaves = device is not None and device.type != "meta"
    if leaves and traits.has_template:
        return False
    if leaves or traits.needs_values or any(not tensor.is_meta for tensor in written):
        raise NotImplementedError(f"Cannot copy out of meta tensor; no data! {HOW_TO_FIX}")
    if not written and traits.name != "index" and any(not t.is_meta and t.dim() for t in tensors):
        raise RuntimeError(
            f"{traits.name} got a real tensor and one on the meta device. {HOW_TO_FIX}"
        )
    return True

"""Lets code that Dynamo traces ask about a tensor's memory, without adding to the graph.

Dynamo shows a mode no property, such as `.mT` or `.data`, and cannot set an attribute on a tensor
that came in a tuple. But its fake tensors share memory just as the real ones do.

Only the compiler may import this module, which imports the compiler.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable, NNModuleVariable

from .tensor_objects import memory_of


class TracedTensor:
    """Holds what the compiler knows of one tensor in the graph that it is tracing."""

    def __init__(self, fake: Tensor, output: Any) -> None:
        self.fake, self._output = fake, output
        # All views of this memory share these notes, which last as long as the trace.
        self.notes: dict[str, Any] = vars(fake.untyped_storage()).setdefault("_shapesafe", {})

    def real(self) -> Tensor | None:
        """Return the graph's input or constant in whose memory it lies, if there is one."""
        graph = self._output.root_tracer.graph
        for node in *graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr"):
            if memory_of(node.meta.get("example_value")) == memory_of(self.fake):
                if node.op == "placeholder":
                    return node.meta["grapharg"].example
                return self._output.get_submodule(node.target)
        return None


def at_compile_time(
    function: Callable[[TracedTensor, Any], str | None], x: Tensor, argument: nn.Module | str | None
) -> str | None:
    """Return `function(traced x, argument)` as a constant, or None if `x` has no memory."""
    answer = None
    comptime(_set_answer)
    return answer


def _set_answer(context: Any) -> None:
    """Do the work of `at_compile_time`, whose locals are in `context`."""
    fake = context.get_local("x").as_fake()
    if memory_of(fake) is None:
        return
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, argument = (tracer.symbolic_locals[x].realize() for x in ("function", "argument"))
    if isinstance(argument, NNModuleVariable):
        value = tracer.output.get_submodule(argument.module_key)
    else:
        value = argument.value
    answer = function.get_function()(TracedTensor(fake, tracer.output), value)
    tracer.symbolic_locals["answer"] = ConstantVariable.create(answer)

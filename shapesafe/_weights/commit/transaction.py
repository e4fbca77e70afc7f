"""Makes every change to the model, or none.

Ctrl-C can land between any two instructions. So all changes are prepared before any is made, and
`undo` is right whether `do` ran in full, in part or not at all.
"""

from contextlib import suppress

from torch import Tensor, nn

from ..._runtime.torch_private.dispatch import no_subclass_function
from ..distributed.sharding import tell_fsdp
from ..model.slots import Modules, Slot
from ..plan.plan import Attribute, Plan
from .changes import Change, changes_for


class Transaction:
    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._modules: Modules = ()
        self._has_shards = self._has_begun = False

    def prepare(self, plan: Plan, values: dict[Slot, Tensor], attributes: list[Attribute]) -> None:
        with no_subclass_function():
            self._changes = changes_for(plan, values, [*plan.attributes, *attributes])
        self._modules = plan.inventory.modules
        self._has_shards = any(slot.is_sharded for slot in values)

    def do(self) -> None:
        self._has_begun = True
        with no_subclass_function():
            for change in self._changes:
                change.do()
        if self._has_shards:
            tell_fsdp(self._modules)
        for module in [module for _, module in self._modules if isinstance(module, nn.RNNBase)]:
            module.flatten_parameters()

    def undo(self) -> None:
        """Does not stop for another Ctrl-C. Afterwards it holds none of the new values."""
        while self._has_begun:
            with suppress(KeyboardInterrupt):
                with no_subclass_function():
                    while self._changes:
                        self._changes[-1].undo()
                        self._changes.pop()
                if self._has_shards:
                    tell_fsdp(self._modules)
                self._has_begun = False
        self._changes.clear()

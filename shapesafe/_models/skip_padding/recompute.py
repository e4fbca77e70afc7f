"""Makes a checkpoint's second pass, in backward, pack the same tokens as its first pass did.

Dropout draws one number for each value, so a packed pass and a padded one drop different values.
"""

import collections
from typing import Any

from ..._runtime.torch_private.autograd import running_node_number
from .layout import Layout
from .tokens import Batch

_MOST_DECISIONS = 4096


class Decisions:
    """Whether the latest forward passes packed their tokens, by module and mask."""

    def __init__(self) -> None:
        self.sites: set[str] = set()  # The modules that have ever packed with gradients on.
        self._made: collections.deque[tuple[int, int, bool]] = collections.deque(
            maxlen=_MOST_DECISIONS
        )

    def note(self, site: str, layout: Layout, first_node: int, packs: bool) -> None:
        """Record a pass whose nodes in the graph have numbers from `first_node` on."""
        if packs:
            self.sites.add(site)
        self._made.append((_key(site, layout), first_node, packs))

    def packed(self, site: str, layout: Layout) -> bool:
        """Return what the pass did that backward is now repeating."""
        key, node = _key(site, layout), running_node_number()
        passes = [(first, packs) for other, first, packs in [*self._made] if other == key]
        earlier = [packs for first, packs in passes if first <= node]
        return earlier[-1] if earlier else bool(passes) and passes[-1][1]


def _key(site: str, layout: Layout) -> int:
    return hash((site, layout.width, bytes(layout.real.reshape(-1).tolist())))


def require_packed_recompute(node: Any, batch: Batch) -> None:
    """Make a reentrant checkpoint raise if it repeats packed dropout on padded tokens.

    The other kind of checkpoint compares shapes itself.
    """
    if not batch.has_drawn or "Checkpoint" not in type(node).__name__:
        return
    before: list[int] = []

    def compare(*gradients: Any) -> None:
        if batch.operations == before.pop():
            raise RuntimeError(
                "skip_padding: a hook for saved tensors gave a checkpoint its input back with the "
                "padding, so backward repeated the dropout differently and gave wrong gradients. "
                "Do not step with them.\nOffload with torch.autograd.graph.save_on_cpu, or run "
                "the model padded with shapesafe.unpatch(model)."
            )

    node.register_prehook(lambda gradients: before.append(batch.operations))
    node.register_hook(compare)

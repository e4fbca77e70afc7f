"""How diffusers loads a model."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..model.slots import Slot
from .library import Library, Rule


class Diffusers(Library):
    package = "diffusers"

    def rules(self, keys: Collection[str], names: Mapping[str, Any]) -> dict[str, Rule]:
        renamed = {key: key for key in keys}
        if self.is_at_least(0, 33):
            self.need(self.module, "_fix_state_dict_keys_on_load")(renamed)
        return {name: Rule([key]) for name, key in renamed.items() if name in names}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        if not self.is_at_least(0, 33):
            return {}
        kept = self.need(self.module, "_keep_in_fp32_modules") or ()
        kept = {kept} if isinstance(kept, str) else set(kept)
        names = [name for name, slot in slots.items() if slot.is_saved]
        return {name: torch.float32 for name in names if not kept.isdisjoint(name.split("."))}

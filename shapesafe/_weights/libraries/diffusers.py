"""How diffusers loads a model."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..model.slots import Slot
from .library import Library, Rule


class Diffusers(Library):
    def rules(self, keys: Collection[str], names: Mapping[str, Any]) -> dict[str, Rule]:
        renamed = {key: key for key in keys}
        getattr(self.module, "_fix_state_dict_keys_on_load", dict)(renamed)
        return {name: Rule([key]) for name, key in renamed.items() if name in names}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        kept = getattr(self.module, "_keep_in_fp32_modules", None) or ()
        kept = {kept} if isinstance(kept, str) else set(kept)
        names = [name for name, slot in slots.items() if slot.is_saved]
        return {name: torch.float32 for name in names if not kept.isdisjoint(name.split("."))}

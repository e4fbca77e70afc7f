"""How transformers loads a model."""

import copy
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..checkpoint.text import printable, some
from ..errors import MaterializeError
from ..model.shadow import Shadow
from ..model.slots import Slot, class_if_imported
from .library import Library, Rule

_NEEDED = "WeightConverter", "WeightRenaming", "dot_natural_key", "rename_source_key"


_default_dtype_lock = threading.Lock()


class _Uninitialised(TorchFunctionMode):
    """Skips torch's initialisers, which are slow on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


class Transformers(Library):
    mark = "_is_hf_initialized"

    @functools.cached_property
    def _unsharded(self) -> Any:
        """`fully_shard` changes a module's class, by which the library finds its rules."""
        sharded = class_if_imported("torch.distributed.fsdp", "FSDPModule")
        if not (sharded and any(isinstance(module, sharded) for module in self.module.modules())):
            return self.module
        model = Shadow(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")).of(self.module)
        for module in model.modules():
            if isinstance(module, sharded):
                object.__setattr__(module, "__class__", type(module).__bases__[-1])
        return model

    def rules(self, keys: Collection[str], names: Mapping[str, Any]) -> dict[str, Rule]:
        core: Any = sys.modules.get("transformers.core_model_loading")
        mapping = sys.modules.get("transformers.conversion_mapping")
        find = getattr(mapping, "get_model_conversion_mapping", None)
        if find is None or not all(hasattr(core, name) for name in _NEEDED):
            return {}
        transforms = find(self._unsharded)  # New ones, since some remember the keys they met.
        renamings = [x for x in transforms if isinstance(x, core.WeightRenaming)]
        converters = [x for x in transforms if isinstance(x, core.WeightConverter)]
        base, groups = self.module.base_model_prefix, defaultdict(list)
        for key in sorted(keys, key=core.dot_natural_key):
            name, pattern = core.rename_source_key(key, renamings, converters, base, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name in names:
                groups[name].append((key, pattern))
        by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
        rules = {}
        for name, group in groups.items():
            own = [key for key, _ in group]
            is_repeated = len({key.removeprefix(f"{base}.") for key in own}) < len(own)
            if is_repeated or (len(own) > 1 and (name, None) in group):
                rules[name] = Rule(own, 1, functools.partial(_refuse_twice, name, own))
            elif group[0][1] is None:
                rules[name] = Rule([group[0][0]])
            else:
                group, converter = [x for x in group if x[1] is not None], by_pattern[group[0][1]]
                convert = functools.partial(self._convert, converter, name, group)
                rules[name] = Rule(
                    [key for key, _ in group], len(converter.target_patterns), convert
                )
        return rules

    def _convert(
        self, converter: Any, name: str, group: list[tuple[str, str]], tensors: list[Tensor]
    ) -> dict[str, Tensor]:
        _check_is_complete(converter.source_patterns, group)
        converter = copy.deepcopy(converter)
        for (key, pattern), tensor in zip(group, tensors, strict=True):
            converter.add_tensor(name, key, pattern, tensor)
        made = converter.convert(name, model=self._unsharded, config=self.module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        built = self._as_built_in(dtype)
        found = {name: built[name] for name in slots if name in built}
        return found | self._kept_wide([name for name in slots if slots[name].is_saved], dtype)

    def _as_built_in(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """`from_pretrained` builds in the dtype, so only a constructor knows what stays float32."""
        kind = type(self._unsharded)
        if dtype.itemsize != 2 or not kind.__module__.startswith("transformers."):
            return {}
        config = copy.deepcopy(self.module.config)
        for each in config, *(getattr(config, name) for name in getattr(config, "sub_configs", ())):
            if each is not None:
                each.dtype = dtype
        with _default_dtype_lock, torch.random.fork_rng([]), torch.device("meta"), _Uninitialised():
            usual = torch.get_default_dtype()
            try:
                torch.set_default_dtype(dtype)
                twin = kind(config)
            except Exception:  # It takes more than a config, or that was edited since.
                return {}
            finally:
                torch.set_default_dtype(usual)
        every = {"remove_duplicate": False}
        tensors = (*twin.named_parameters(**every), *twin.named_buffers(**every))
        return {name: x.dtype for name, x in tensors if x.is_floating_point()}

    def _kept_wide(self, names: list[str], dtype: torch.dtype) -> dict[str, torch.dtype]:
        core = sys.modules.get("transformers.core_model_loading")
        plan: Any = getattr(self.module, "_get_dtype_plan", lambda dtype: {})(dtype)
        if not plan or not hasattr(core, "build_glob_alternation"):
            return {}
        pattern, globs, _ = core.build_glob_alternation(list(plan))  # type: ignore[union-attr]
        found = {name: pattern.search(name) for name in names}
        return {name: plan[globs[match.lastgroup]] for name, match in found.items() if match}

    def may_be_unused(self, names: Collection[str]) -> set[str]:
        adjust = getattr(self.module, "_adjust_missing_and_unexpected_keys", None)
        if adjust is None or adjust.__code__.co_varnames[1:2] != ("loading_info",):
            return super().may_be_unused(names)
        adjust(info := SimpleNamespace(missing_keys=set(), unexpected_keys=set(names)))
        return set(names) - info.unexpected_keys


def _refuse_twice(name: str, keys: list[str], tensors: list[Tensor]) -> NoReturn:
    raise MaterializeError(
        f"The checkpoint gives '{name}' more than once, among {some(keys)}. Pass only the files "
        "that you mean, or drop some keys with a rename= function that returns None for them."
    )


def _check_is_complete(patterns: list[str], group: list[tuple[str, str]]) -> None:
    """Numbered keys are stacked in order, so one that is absent would shift all that follow."""
    for pattern in [pattern for pattern in patterns if "*." in pattern]:
        keys = [key for key, matched in group if matched == pattern]
        if not keys:
            raise MaterializeError(
                f"The checkpoint has '{printable(group[0][0])}', but no key like '{pattern}' to go "
                "with it. A shard is missing. Pass all of its files."
            )
        columns = [set(x) for x in zip(*(key.split(".") for key in keys), strict=False)]
        for numbers in [column for column in columns if len(column) == len(keys) > 1]:
            absent = [n for n in range(len(keys)) if str(n) not in numbers]
            if absent and all(map(str.isdigit, numbers)):
                raise MaterializeError(
                    f"The checkpoint has {len(keys)} keys like '{printable(keys[0])}', but none "
                    f"with the number {some(absent)}. A shard is missing, or it holds only some of "
                    "the experts. Pass all of its files."
                )

"""Asks transformers or diffusers how `from_pretrained` would load a model.

Every name here is relative to the library's own module. No table of a library's is copied.
"""

import copy
import dis
import functools
import inspect
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._runtime.text import printable, some
from .checkpoint.folders import CONFIG, GENERATION_CONFIG, read_config
from .default_dtype import dtypes_when_built_in
from .errors import MaterializeError
from .model import Attribute, Modules, Slot, class_if_imported
from .names import unwrapped
from .options import Convert
from .shadow import Shadow

# What a file may hold at the top of a model, for a task that the model does not have.
_HEADS = r"cls|(\w+_)?(heads?|classifier|pooler|predictions)|qa_outputs|score|final_logits_bias"
_TOWERS = (
    r"encoder|decoder|visual|(vision|text|audio|language)_(model|tower|encoder|decoder)|"
    r"(visual|text|audio)_projection|multi_modal_projector|logit_(scale|bias)\w*"
)


class KeyRule(NamedTuple):
    """Says how some keys become tensors of the model."""

    keys: list[str]
    targets: int = 1
    # From their tensors, in that order, to the whole model's. None if one key is only renamed.
    convert: Convert | None = None


class Library:
    """Answers a load's questions about one library's module. The defaults are what both share."""

    package = ""

    def __init__(self, prefix: str, module: Any) -> None:
        self.prefix, self.module = prefix, module
        self.scope = unwrapped(prefix)  # The prefix as a checkpoint spells it.
        self._version = str(sys.modules[self.package].__version__)

    def inside(self, keys: Iterable[str]) -> list[str]:
        """Return those of the whole model's keys that lie in this module, without its scope."""
        return [key[len(self.scope) :] for key in keys if key.startswith(self.scope)]

    def own_name(self, name: str) -> str:
        """Return the library's name for a tensor that the whole model calls `name`."""
        return unwrapped(name.removeprefix(self.prefix))

    def is_at_least(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self._version)[:2])) >= version

    def need(self, owner: Any, name: str) -> Any:
        """Return `owner.name`. Loading without it would silently differ from `from_pretrained`."""
        if not hasattr(owner, name):
            self.refuse_lost(name)
        return getattr(owner, name)

    def refuse_lost(self, name: str) -> NoReturn:
        raise MaterializeError(
            f"shapesafe needs {name} from {self.package} to load this model as from_pretrained "
            f"would, and version {self._version} does not have it. Upgrade shapesafe, or install "
            f"an earlier {self.package}."
        )

    def mark(self) -> str | None:
        """Return the attribute that stops the library from initialising a tensor or a module."""
        return None

    def rules(self, keys: Collection[str], names: Mapping[str, Slot]) -> dict[str, KeyRule]:
        """Return the rules for these keys, by the first of the model's `names` that each fills."""
        return {}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the dtypes that the library would give these tensors, where it has a say."""
        kept = self.need(self.module, "_keep_in_fp32_modules") or ()
        kept = {kept} if isinstance(kept, str) else set(kept)
        names = [name for name, slot in slots.items() if slot.is_saved]
        return {name: torch.float32 for name in names if not kept.isdisjoint(name.split("."))}

    def may_be_missing(self, names: Collection[str]) -> set[str]:
        return set()

    def may_be_unused(self, names: Collection[str]) -> set[str]:
        return matching(self.need(self.module, "_keys_to_ignore_on_load_unexpected"), names)

    def other_tasks(self, unused: Collection[str], keys: Sequence[str]) -> set[str]:
        """Return those of the `unused` among `keys` that belong to a pooler or another task.

        These names are the whole model's.
        """
        return set()

    def untying(self, name: str) -> list[Attribute]:
        """Return the attributes to set if the library would untie this tensor, or else none."""
        return []

    def settings_in(self, folders: Sequence[str]) -> list[Attribute]:
        """Return the attributes that the module gets from the other files of its checkpoint."""
        return []


def matching(patterns: Iterable[str] | None, names: Iterable[str]) -> set[str]:
    """Return the names in which any of these regular expressions is found."""
    return {name for pattern in patterns or () for name in names if re.search(pattern, name)}


def libraries_of(modules: Modules) -> tuple[Library, ...]:
    """Return a `Library` for each outermost module that transformers or diffusers made."""
    transformer = class_if_imported("transformers.modeling_utils", "PreTrainedModel")
    diffuser = class_if_imported("diffusers.models.modeling_utils", "ModelMixin")
    found: list[Library] = []
    for prefix, module in modules if transformer or diffuser else ():
        if found and prefix.startswith(found[-1].prefix):
            continue
        if isinstance(module, transformer):
            found.append(Transformers(prefix, module))
        elif isinstance(module, diffuser):
            found.append(Diffusers(prefix, module))
    return tuple(found)


class Diffusers(Library):
    """Answers as diffusers' `from_pretrained` would."""

    package = "diffusers"

    def rules(self, keys: Collection[str], names: Mapping[str, Slot]) -> dict[str, KeyRule]:
        renamed = {key: key for key in keys}
        if self.is_at_least(0, 33):
            self.need(self.module, "_fix_state_dict_keys_on_load")(renamed)
        return {name: KeyRule([key]) for name, key in renamed.items() if name in names}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        return super().dtypes(slots, dtype) if self.is_at_least(0, 33) else {}


class Transformers(Library):
    """Answers as transformers' `from_pretrained` would."""

    package = "transformers"

    def mark(self) -> str:
        name, base = "_is_hf_initialized", sys.modules["transformers.modeling_utils"]
        if self.is_at_least(5) and name not in _names_used_by(base.PreTrainedModel):
            self.refuse_lost(name)
        return name

    @functools.cached_property
    def _unsharded(self) -> Any:
        """Return the module, or a copy with the classes that it had before it was sharded.

        `fully_shard` changes a module's class, by which the library finds its rules.
        """
        sharded = class_if_imported("torch.distributed.fsdp", "FSDPModule")
        if not (sharded and any(isinstance(module, sharded) for module in self.module.modules())):
            return self.module
        model = Shadow().of(self.module)
        for module in model.modules():
            if isinstance(module, sharded):
                object.__setattr__(module, "__class__", type(module).__bases__[-1])
        return model

    def rules(self, keys: Collection[str], names: Mapping[str, Slot]) -> dict[str, KeyRule]:
        if not self.is_at_least(5):
            return {}
        core: Any = sys.modules.get("transformers.core_model_loading")
        mapping = sys.modules.get("transformers.conversion_mapping")
        for name in "WeightConverter", "WeightRenaming", "dot_natural_key", "rename_source_key":
            self.need(core, name)
        # New ones, since some remember the keys they met.
        transforms = self.need(mapping, "get_model_conversion_mapping")(self._unsharded)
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
                rules[name] = KeyRule(own, 1, functools.partial(_refuse_twice, name, own))
            elif group[0][1] is None:
                rules[name] = KeyRule(own[:1])
            else:
                group, converter = [x for x in group if x[1] is not None], by_pattern[group[0][1]]
                convert = functools.partial(self._convert, converter, name, group)
                own = [key for key, _ in group]
                rules[name] = KeyRule(own, len(converter.target_patterns), convert)
        return rules

    def _convert(
        self, converter: Any, name: str, group: list[tuple[str, str]], tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        _check_is_complete(converter.source_patterns, group)
        converter = copy.deepcopy(converter)
        for (key, pattern), tensor in zip(group, tensors.values(), strict=True):
            converter.add_tensor(name, key, pattern, tensor)
        made = converter.convert(name, model=self._unsharded, config=self.module.config)
        return {self.scope + key: x[0] if isinstance(x, list) else x for key, x in made.items()}

    def dtypes(self, slots: Mapping[str, Slot], dtype: torch.dtype) -> dict[str, torch.dtype]:
        built = self._as_built_in(dtype)
        found = {name: built[name] for name in slots if name in built}
        if self.is_at_least(5):
            return found | self._kept_wide([name for name in slots if slots[name].is_saved], dtype)
        return found | super().dtypes(slots, dtype) if dtype == torch.float16 else found

    def _as_built_in(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the dtypes that the model's tensors get when it is built in `dtype`.

        `from_pretrained` builds in the dtype, so only a constructor knows what stays float32.
        """
        kind = type(self._unsharded)
        if dtype.itemsize != 2 or not kind.__module__.startswith("transformers."):
            return {}
        config = copy.deepcopy(self.module.config)
        for each in config, *(getattr(config, name) for name in getattr(config, "sub_configs", ())):
            if each is not None:
                each.dtype = None  # Or the library makes it torch's default, to build a part.
        return dtypes_when_built_in(dtype, lambda: kind(config))

    def _kept_wide(self, names: list[str], dtype: torch.dtype) -> dict[str, torch.dtype]:
        plan = vars(self.module).get("dtype_plan")  # The first releases of version 5 store it.
        if plan is None:
            plan = self.need(self.module, "_get_dtype_plan")(dtype)
        if not plan:
            return {}
        core = sys.modules.get("transformers.core_model_loading")
        pattern, globs, _ = self.need(core, "build_glob_alternation")(list(plan))
        found = {name: pattern.search(name) for name in names}
        return {name: plan[globs[match.lastgroup]] for name, match in found.items() if match}

    def may_be_missing(self, names: Collection[str]) -> set[str]:
        return matching(self.need(self.module, "_keys_to_ignore_on_load_missing"), names)

    def may_be_unused(self, names: Collection[str]) -> set[str]:
        if self.is_at_least(5):
            adjust = self.need(self.module, "_adjust_missing_and_unexpected_keys")
            if adjust.__code__.co_varnames[1:2] == ("loading_info",):
                adjust(info := SimpleNamespace(missing_keys=set(), unexpected_keys=set(names)))
                return set(names) - info.unexpected_keys
        return super().may_be_unused(names) | matching([r"rotary_emb\.inv_freq$"], names)

    def other_tasks(self, unused: Collection[str], keys: Sequence[str]) -> set[str]:
        scope, base = self.scope, f"{self.module.base_model_prefix}."
        top = rf"^{re.escape(scope)}({re.escape(base)})?"
        # A tower that the model has is not another task's, whatever it lacks inside.
        children = [name for name, _ in self.module.named_children()]
        parts = [*children, *(name for name, _ in self.module.base_model.named_children())]
        own = [rf"{top}{name}\." for name in parts if re.fullmatch(_TOWERS, name)]
        found = matching([rf"{top}({_HEADS}|{_TOWERS})(\.|$)"], unused) - matching(own, unused)
        found |= matching([rf"{top}(.*\.)?(pooler\.|embeddings\.mask_token$)"], unused)
        if not any(name.endswith("lm_head") for name, _ in self.module.named_modules()):
            found |= matching([rf"{top}language_model\.lm_head\."], unused)  # Its older place.
        beside = self.inside(unused)
        for body in [base, f"{children[0]}."] if len(children) == 1 else [base]:
            if any(key.startswith(scope + body) for key in keys):
                found.update(scope + name for name in self._heads_in_family(body, beside))
                break
        if f".{scope}".endswith(f".{base}"):  # The user's module stands where a task's model would.
            found |= matching([rf"^{re.escape(scope.removesuffix(base))}({_HEADS})\."], unused)
        return found

    def _heads_in_family(self, body: str, keys: list[str]) -> set[str]:
        """Return the `keys` for what another class of this model's family has beside its `body`."""
        keys, found = [key for key in keys if not key.startswith(body)], set()
        for kind in _family_of(type(self.module)) if keys else ():
            if body[:-1] in (parts := _attributes_set_by(kind)):
                found |= matching(kind._keys_to_ignore_on_load_unexpected, keys)
                for key, renamed in zip(keys, self._as_renamed_for(kind, keys), strict=True):
                    if not parts.isdisjoint([key.partition(".")[0], renamed.partition(".")[0]]):
                        found.add(key)
        return found

    def _as_renamed_for(self, kind: type, keys: list[str]) -> list[str]:
        """Return the names that the class `kind` would give these keys, which may be old ones."""
        if not self.is_at_least(5):
            return keys
        core: Any = sys.modules["transformers.core_model_loading"]
        mapping = sys.modules.get("transformers.conversion_mapping")
        lookup = self.need(mapping, "get_checkpoint_conversion_mapping")
        transforms = lookup(kind.__name__) or lookup(self.module.config.model_type) or ()
        renamings = [x for x in transforms if isinstance(x, core.WeightRenaming)]
        return [core.rename_source_key(key, renamings, [])[0] for key in keys]

    def untying(self, name: str) -> list[Attribute]:
        listed = vars(self.module).get("all_tied_weights_keys", {})
        rest = {key: value for key, value in listed.items() if key != name}
        return [(self.module, "all_tied_weights_keys", rest)] if name in listed else []

    def settings_in(self, folders: Sequence[str]) -> list[Attribute]:
        present = getattr(self.module, "generation_config", None)
        for folder in folders if present is not None else ():
            if (saved := self._generation_config_in(folder, present)) is not None:
                return [(self.module, "generation_config", saved)]
        return []

    def _generation_config_in(self, folder: str, present: Any) -> Any:
        """Return the folder's settings, under those that the user gave the model beforehand."""
        kind = self.need(sys.modules["transformers"], "GenerationConfig")
        chosen = {name: value for name, value in vars(present).items() if value is not None}
        try:
            if os.path.isfile(os.path.join(folder, GENERATION_CONFIG)):
                read_config(folder, GENERATION_CONFIG)  # Its error gives the line.
                saved = kind.from_pretrained(folder)
                built = type(present).from_model_config(self.module.config)
                chosen = {k: v for k, v in chosen.items() if v != vars(built).get(k)}
                if self._is_from_earlier_load(present, saved):
                    return saved
            else:
                # Older models keep them in the model's config, which drops them from version 5.
                config = read_config(folder) if self.is_at_least(5) else {}
                if config.get("model_type") != self.module.config.model_type:
                    return None
                saved = kind.from_model_config(config)
        except (OSError, ValueError, TypeError) as error:
            raise MaterializeError(
                f"transformers cannot read the generation settings in {printable(folder)}: "
                f"{printable(error)} Fix its {GENERATION_CONFIG} or {CONFIG}."
            ) from error
        vars(saved).update({k: v for k, v in chosen.items() if not k.startswith("_")})
        return saved

    def _is_from_earlier_load(self, present: Any, saved: object) -> bool:
        """Return True if the model has weights, and the settings loaded with them are unedited."""
        if self.is_at_least(5):
            self.need(saved, "_original_object_hash")
        if any(x.is_meta for x in self.module.parameters()):
            return False
        try:
            return vars(present).get("_original_object_hash") == hash(present)
        except TypeError:  # A setting that is not JSON came from no file.
            return False


def _family_of(kind: type) -> list[Any]:
    """Return the other model classes in the files that define `kind` and its bases."""
    root = sys.modules["transformers.modeling_utils"].PreTrainedModel
    files = {base.__module__ for base in kind.__mro__ if issubclass(base, root)}
    return [
        other
        for file in files & sys.modules.keys()
        for other in list(vars(sys.modules[file]).values())
        if issubclass(type(other), type) and other.__module__ == file
        if root in other.__mro__ and other not in kind.__mro__
    ]


def _attributes_set_by(kind: type) -> set[str]:
    """Return the names that a class's constructors assign or register, without running them."""
    names = set()
    for base in kind.__mro__:
        constructor = inspect.unwrap(vars(base).get("__init__", object.__init__))
        is_general = base.__module__ in ("transformers.modeling_utils", nn.Module.__module__)
        if inspect.isfunction(constructor) and not is_general:
            steps = dis.get_instructions(constructor)
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
            if {"register_buffer", "register_parameter"} & {*constructor.__code__.co_names}:
                names |= {x for x in constructor.__code__.co_consts if isinstance(x, str)}
    return names


@functools.cache
def _names_used_by(kind: type) -> set[object]:
    """Return the attribute names and the strings in the methods of a class."""
    methods = [inspect.unwrap(x) for x in vars(kind).values() if inspect.isfunction(x)]
    codes = [x.__code__ for x in methods if inspect.isfunction(x)]
    return {name for code in codes for name in code.co_names + code.co_consts}


def _refuse_twice(name: str, keys: list[str], tensors: dict[str, Tensor]) -> NoReturn:
    raise MaterializeError(
        f"The checkpoint gives '{name}' more than once, among {some(keys)}. Pass only the files "
        "that you mean, or drop some keys with a rename= function that returns None for them."
    )


def _check_is_complete(patterns: list[str], group: list[tuple[str, str]]) -> None:
    """Raise if a numbered key is absent, since that would shift all that are stacked after it."""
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

"""Defines the format of our pickles, and the migrations that open older ones.

A pickle names no module of ours but `shapesafe` and this one. It holds each layer, and each object
with private fields, as a call of `restore`: a label, a format version and plain data. So classes
may move, and change their names. To change the fields of one, raise `FORMAT`. A new field needs a
default, or a migration.

Versions 0.1 and 0.2 pickled the classes themselves. That is format 0, and `_OLD_NAMES` says what
each name in such a pickle means today.
"""

import copyreg
import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ._align import Padding, SizeRule, collate, pad
from ._align.options import OLD_TOLERANCE
from ._align.size_rule import Scale
from ._explain.api import explain
from ._kernels.span.plan import Pattern, Rows
from ._masks import AttentionMask, Packing
from ._models.any_size import (
    AnySizeLayer,
    Cause,
    Fault,
    Follower,
    MethodGuard,
    Output,
    OutputAxis,
    ProbedRule,
    UnpaddedCalls,
    any_size,
    size_rule,
)
from ._models.batch_invariant import BatchInvariant
from ._models.patch import PatchLayer, Suspension, patch
from ._models.skip_padding import History, InsideHooks, OutsideHooks, SkipLayer, skip_padding
from ._models.wrap import subclass, unpatch, unwrap, wrap, wrapped_module

FORMAT = 1

Fields = dict[str, Any]

_RULE = "multiple remainder minimum scale offset dims _count _scales"

# By label: the class, and the fields that are stored. Any other field is a cache, with a default.
_RECORDS: dict[str, tuple[type, str]] = {
    "patch": (PatchLayer, "options dims warned fast_resize"),
    "patch suspension": (Suspension, ""),
    "old tolerance": (type(OLD_TOLERANCE), "name"),
    "any_size": (
        AnySizeLayer,
        "method names rule fill uncropped later_outputs has_padded unpadded faults cropped",
    ),
    "any_size guard": (MethodGuard, "method names rule"),
    "unpadded calls": (UnpaddedCalls, "kind never always"),
    "fault": (Fault, "cause path places argument"),
    "cause": (Cause, "name"),
    "size rule": (SizeRule, _RULE),
    "probed rule": (
        ProbedRule,
        f"{_RULE} _fixed _tied _outputs _axis_count _followers _rank _minimum_alone "
        "_others _mixing _only_rounds _methods _runs_on_meta _is_dense _faults",
    ),
    "scale": (Scale, "times plus over"),
    "output": (Output, "rank axes is_tangled"),
    "output axis": (OutputAxis, "axis place scale"),
    "follower": (Follower, "axes scales fill is_square"),
    "skip_padding": (SkipLayer, "owner site parameters time_first has_seen_rectangle was_given"),
    "skip_padding model": (History, "mask check weights modules"),
    "inside hooks": (InsideHooks, ""),
    "outside hooks": (OutsideHooks, ""),
    "batch_invariant": (BatchInvariant, "parameters mask dims"),
    "padding": (Padding, "sizes _shape _device _axes _members"),
    "attention mask": (
        AttentionMask,
        "_batch _keys _device _for_kernel _rows _pattern _dtype _q_size _queries _placed _holes",
    ),
    "mask rows": (Rows, "lengths start q_start prefix_length"),
    "mask pattern": (Pattern, "pad_left left right chunk left_chunks documents"),
    "packing": (
        Packing,
        "_causal _pad_left _side _size _length_list _longest _rows _lengths _first_slots _width "
        "_real mask",
    ),
}


def restore(label: str, version: int, fields: Fields) -> Any:
    """Make the object that a pickle holds. Pickles name this function, so it may never change."""
    if version > FORMAT or label not in _RECORDS:
        raise ValueError(
            f"This file holds a {label!r} that a newer shapesafe stored, in format {version}. "
            "Upgrade shapesafe to open it."
        )
    for old in range(version, FORMAT):
        if (label, old) in _MIGRATIONS:
            fields = _MIGRATIONS[label, old](fields)
    kind, names = _RECORDS[label]
    fields = {name: fields[name] for name in names.split() if name in fields}
    if issubclass(kind, enum.Enum):
        return kind[fields["name"]]
    if issubclass(kind, tuple) or dataclasses.is_dataclass(kind):
        return kind(**fields)
    restored: Any = object.__new__(kind)
    vars(restored).update(fields)
    return restored


def register(public: Iterable[Any]) -> None:
    """Make pickle write this format and read the older ones. `public` has each public name."""
    for value in public:
        value.__module__ = "shapesafe"
    wrapped_module.__module__ = __name__
    for label, (kind, names) in _RECORDS.items():
        _register_record(label, kind, names.split())
    for path, old_names in _OLD_NAMES.items():
        vars(_module_at(f"shapesafe.{path}")).update(old_names)


def _register_record(label: str, kind: Any, names: list[str]) -> None:
    def reduce(value: Any) -> tuple[Any, ...]:
        return restore, (label, FORMAT, {name: getattr(value, name) for name in names})

    def set_state_of_format_0(value: Any, state: Fields) -> None:
        # A user's subclass is pickled in this way today too, and may have fields of its own.
        own = state if type(value) is not kind else {}
        vars(value).update(own, **vars(restore(label, 0, state)))

    copyreg.pickle(kind, reduce)
    kind.__setstate__ = set_state_of_format_0


def _module_at(path: str) -> types.ModuleType:
    """Return the module at `path`. Where it is gone, make an empty one that pickle can import."""
    if path not in sys.modules:
        _module_at(path.rpartition(".")[0])
        sys.modules[path] = types.ModuleType(path, "Names that old pickles ask for.")
    return sys.modules[path]


def _patch_from_format_0(fields: Fields) -> Fields:
    """Keep the default tolerance that a call with a target had in 0.1 and 0.2."""
    options = fields["options"]
    if options.get("size") is not None and options.get("tolerance") is None:
        return {**fields, "options": {**options, "tolerance": OLD_TOLERANCE}}
    return fields


def _mask_from_format_0(fields: Fields) -> Fields:
    """Name the rows' columns, and rename the field that 0.1 called `_plain`."""
    return {"_for_kernel": fields.get("_plain"), **fields, "_rows": Rows(*fields["_rows"])}


def _packing_from_format_0(fields: Fields) -> Fields:
    """Read from the mask whether it is causal, which 0.1 did not store."""
    return {"_causal": fields["mask"]._pattern.right == 0, **fields}


# By label and format: what turns its fields into those of the next format.
_MIGRATIONS: dict[tuple[str, int], Callable[[Fields], Fields]] = {
    ("patch", 0): _patch_from_format_0,
    ("attention mask", 0): _mask_from_format_0,
    ("packing", 0): _packing_from_format_0,
}


def _patched_module_of_0_1(original: type[nn.Module], method: str) -> nn.Module:
    """Make an empty module that gets its layer with its state, which holds the options in 0.1.

    `method` is "forward" or "__call__", or "suspend" for a module that runs outside the patch.
    """

    def set_state(module: nn.Module, state: Any) -> None:
        unwrap(module)
        module.__setstate__(state)
        if (layer := vars(module).pop("_shapesafe_settings", None)) is not None:
            layer = Suspension() if method == "suspend" else layer
            wrap([(module, "__call__" if method == "__call__" else "forward", layer)])

    waiting = subclass(original, frozenset())
    waiting.__setstate__ = set_state
    return object.__new__(waiting)


# By module: what each name in a pickle of 0.1 or 0.2 means today.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "_align.mender": {"Settings": PatchLayer},
    "_align.padding": {"Padding": Padding, "collate": collate, "pad": pad},
    "_align.patching": {"_new_patched": _patched_module_of_0_1, "patch": patch, "unpatch": unpatch},
    "_align.rule": {"Scale": Scale, "SizeRule": SizeRule},
    "_masks.attention": {"AttentionMask": AttentionMask},
    "_masks.plan": {"Pattern": Pattern},
    "_models.joins.mender": {"Settings": PatchLayer, "Suspension": Suspension},
    "_models.joins.patching": {"patch": patch},
    "_models.padding.api": {"skip_padding": skip_padding},
    "_models.padding.call": {"Skipping": History},
    "_models.padding.hooks": {"InsideHooks": InsideHooks, "OutsideHooks": OutsideHooks},
    "_models.padding.layer": {"Skipper": SkipLayer},
    "_models.sizes.api": {"any_size": any_size, "size_rule": size_rule},
    "_models.sizes.calls": {"Follower": Follower},
    "_models.sizes.explaining": {"explain": explain},
    "_models.sizes.growth": {"Output": Output, "OutputAxis": OutputAxis},
    "_models.sizes.layer": {"AnySize": AnySizeLayer},
    "_models.sizes.probed": {"ProbedRule": ProbedRule},
    "_models.wrapping": {"_rebuild": wrapped_module, "unpatch": unpatch},
}

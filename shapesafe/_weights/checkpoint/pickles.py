"""Reads a pickle as data. It imports nothing, and calls nothing that the file names.

The standard library only parses the opcodes here. Its unpickler would also hash whatever the file
builds and allocate whatever it claims, and either can end the process.
"""

import math
import pickletools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch

MAX_BYTES = 256 << 20
MAX_STEPS = 10_000_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_ENDINGS = ("INT", "INT1", "INT2", "FLOAT", "STRING", "UNICODE", "BYTES", "8")
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.name.endswith(_LITERAL_ENDINGS) or opcode.name in ("LONG", "LONG1", "LONG4")
}

# By name. Each gets the arguments of a call, and gives None if it does not take them.
Builders = Mapping[str, Callable[..., Any]]

_MAX_RANK = 64
_DTYPES = {f"torch.{name}": x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_STORAGES = {
    f"torch.{name}Storage": dtype
    for name, dtype in {
        "Double": torch.float64, "Float": torch.float32, "Half": torch.float16,
        "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
        "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool, "QInt32": torch.int32,
        "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
        **dict.fromkeys(["QUInt8", "QInt8", "QUInt4x2", "QUInt2x4"], torch.uint8),
        "storage.Untyped": torch.uint8,
    }.items()
}  # fmt: skip


class Inert:
    """Stands in for a name, or for what calling it would give."""

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: str, args: tuple[object, ...] | None = None) -> None:
        self.name, self.args = name, args  # The name itself has no arguments.
        self.state: Any = None
        self.items: dict[object, object] | None = None  # If it is a kind of dict.

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Unpickler:
    """Runs a pickle's opcodes, building only plain data and what `builders` make.

    Any damage raises an `Exception`, of whichever class the next step trips over.
    """

    def __init__(self, builders: Builders, persistent: Callable[..., Any] | None = None) -> None:
        self.names: set[str] = set()  # All that the file has named.
        self._builders, self._persistent = builders, persistent
        self._steps = 0
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []

    def load(self, stream: IO[bytes]) -> Any:
        self._stack, self._below_marks = [], []
        memo: dict[int, object] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._spend(1)
            name = opcode.name
            value: Any = argument
            if name.endswith("PUT"):
                memo[range(1 << 32)[value]] = self._stack[-1]
            elif name.endswith("GET"):
                self._stack.append(memo[value])
            elif name in _LITERALS:
                self._stack.append(value)
            elif name == "MEMOIZE":
                memo[len(memo)] = self._stack[-1]
            elif name == "MARK":
                self._below_marks.append(self._stack)
                self._stack = []
            elif name == "POP":
                self._stack.pop() if self._stack else self._since_mark()
            elif name == "POP_MARK":
                self._since_mark()
            elif name not in ("PROTO", "FRAME", "STOP") and not self._change(name):
                made = self._make(name, value)
                self._stack.append(made)
        return self._stack.pop()

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError(f"its pickle takes more than {MAX_STEPS:,} steps")

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._call(*self._take(2 + (opcode == "NEWOBJ_EX"))[:2])
            case "BINPERSID" if self._persistent is not None:
                return self._persistent(self._stack.pop())
            case "GLOBAL":
                return self._name(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._name(*self._take(2))
            case "INST":
                return self._call(self._name(*argument.split(" ", 1)), tuple(self._since_mark()))
            case "OBJ":
                function, *args = self._since_mark()
                return self._call(function, tuple(args))
            case "EMPTY_LIST" | "LIST":
                return self._since_mark() if opcode == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return _with_items({}, self._since_mark() if opcode == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                self._spend(3)  # A set is as large as four lists.
                return set(map(_key, self._since_mark() if opcode == "FROZENSET" else []))
            case "DUP":
                return self._stack[-1]
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        raise ValueError(f"its pickle has the opcode {opcode}")

    def _change(self, opcode: str) -> bool:
        """Run an opcode that fills in the object below its operands. Return False for any other."""
        if opcode in ("APPENDS", "SETITEMS", "ADDITEMS"):
            items = self._since_mark()
        elif opcode in ("APPEND", "SETITEM", "BUILD"):
            items = self._take(1 + (opcode == "SETITEM"))
        else:
            return False
        target = self._stack[-1]
        if opcode.startswith("SETITEM"):
            if type(target) is Inert:
                target.items = target.items or {}
                target = target.items
            _with_items(target, items)
        elif type(target) is Inert:
            target.state = items[0] if opcode == "BUILD" else target.state
        elif opcode == "BUILD":
            if type(target) is OrderedDict and type(items[0]) is dict:
                vars(target)["_metadata"] = items[0].get("_metadata")
        elif opcode == "ADDITEMS":
            set.update(target, map(_key, items))
        else:
            list.extend(target, items)
        return True

    def _name(self, module: str, name: str) -> Inert:
        if not (type(module) is type(name) is str and len(module) + len(name) < 1000):
            raise ValueError("its pickle has a name that is no text, or is too long")
        self.names.add(full := f"{'builtins' if module == '__builtin__' else module}.{name}")
        self._spend(len(full) >> 4)
        return Inert(full)

    def _call(self, function: Inert, args: tuple[Any, ...]) -> Any:
        if type(function) is not Inert or type(args) is not tuple:
            raise ValueError("its pickle calls something that has no name")
        builder = self._builders.get(function.name) or _CONTAINERS.get(function.name)
        if builder is not None and function.args is None and len(args) < 10:
            # Each takes time and memory in proportion to its arguments, which may be shared.
            self._spend(sum(len(x) for x in args if type(x) in (list, tuple)))
            self._spend(sum(len(x) >> 5 for x in args if type(x) is str))
            if (built := builder(*args)) is not None:
                return built
        return Inert(function.name, args)


def _key(value: object) -> object:
    """Return a flat value as it is, and a stand-in for any other, to use as a key.

    The hashes of tuples and of huge numbers can be made to clash.
    """
    is_flat = type(value) in (str, bytes, bool, float, type(None), Inert)
    is_small = type(value) is int and abs(value) < 1 << 60
    return value if is_flat or is_small else Inert(f"builtins.{type(value).__name__}", ())


def _with_items(target: Any, items: list[object]) -> object:
    if type(target) not in (dict, OrderedDict):
        raise ValueError("its pickle sets an item of something that is no dict")
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[_key(key)] = value
    return target


def _ordered_dict(pairs: Any = ()) -> Any:
    if type(pairs) not in (list, tuple):
        return None
    return OrderedDict((_key(key), value) for key, value in pairs)


_CONTAINERS: Builders = {
    "collections.OrderedDict": _ordered_dict,
    "builtins.set": lambda items=(): set(map(_key, items)) if type(items) is list else None,
    "_codecs.encode": lambda text, codec: str.encode(text, codec) if codec == "latin1" else None,
}


@dataclass(frozen=True, eq=False)
class Storage:
    """Describes one block of memory in a torch file."""

    key: str
    dtype: torch.dtype
    nbytes: int
    skipped: int  # Values. Before torch 0.4 a storage could be a part of another.


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Describes a tensor in a torch file, as a view of a `Storage`."""

    storage: Storage
    dtype: torch.dtype
    first: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def span(self) -> int:
        """Return how many values lie from the tensor's first element to its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else reach + 1

    def is_contiguous(self) -> bool:
        sizes = enumerate(zip(self.shape, self.stride, strict=True), 1)
        return all(size < 2 or step == math.prod(self.shape[at:]) for at, (size, step) in sizes)


def dtype_of(value: object) -> torch.dtype | None:
    """Return the torch dtype that a pickled name stands for, or None."""
    return _DTYPES.get(value.name) if type(value) is Inert and value.args is None else None


def as_sizes(value: Any) -> tuple[int, ...]:
    """Return `value` as a tuple, or raise unless it is a few whole numbers."""
    is_short = type(value) in (tuple, list, torch.Size) and len(value) <= _MAX_RANK
    if not (is_short and all(type(n) is int and 0 <= n < 1 << 60 for n in value)):
        raise ValueError("a tensor's sizes are not a few whole numbers")
    return tuple(value)


def as_shape(value: Any) -> tuple[int, ...]:
    """Return `value` as a tuple, or raise unless a tensor could have that shape."""
    if math.prod(size or 1 for size in as_sizes(value)) >= 1 << 60:
        raise ValueError("a tensor's shape is too large")
    return tuple(value)


def storage_for(identity: Any) -> Any:
    """Return what a persistent id stands for."""
    if identity[0] == "module":  # A class, with its source code.
        return identity[1]
    _, kind, key, _, count, *part = identity
    dtype = _STORAGES[kind.name.replace("torch.cuda.", "torch.")]
    count, skipped = as_sizes([count, part[0][1] if part and part[0] else 0])
    if type(key) is not str:
        raise ValueError("a storage has no name")
    return Storage(key, dtype, count * dtype.itemsize, skipped)


def _tensor(
    dtype: Any, storage: object, first: object, shape: object, stride: object
) -> StoredTensor:
    if type(storage) is not Storage:
        raise ValueError("a tensor has no storage")
    dtype, first = dtype or storage.dtype, as_sizes([first])[0] + storage.skipped
    tensor = StoredTensor(storage, dtype, first, as_shape(shape), as_sizes(stride))
    if tensor.span and (first + tensor.span) * dtype.itemsize > storage.nbytes:
        raise ValueError("a tensor reaches past its storage")
    return tensor


def _tensor_v2(*args: object) -> StoredTensor | None:
    """Describe a tensor. Return None if it has a conjugate or negative bit, which torch reads."""
    return None if any(args[6:]) else _tensor(None, *args[:4])


def _tensor_v3(*args: object) -> StoredTensor | None:
    dtype = dtype_of(args[6])
    return None if any(args[7:]) or dtype is None else _tensor(dtype, *args[:4])


def _parameter(data: object, *rest: object) -> StoredTensor | None:
    return data if type(data) is StoredTensor else None


def _subclass(function: Any, kind: object, args: object, state: object) -> StoredTensor | None:
    """Describe a tensor of a subclass, or return None unless it has ordinary values."""
    build = _ORDINARY.get(function.name)
    return build(*args) if build and type(args) is tuple and len(args) < 10 else None


_ORDINARY: Builders = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
}
BUILDERS: Builders = {
    **_ORDINARY,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": lambda sizes: torch.Size(as_sizes(sizes)),
}

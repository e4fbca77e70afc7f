"""Reads a safetensors header, since the library does not tell where each tensor lies."""

import functools
import json
import math
from collections import Counter
from typing import Any, NoReturn

import torch

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry, PackedFormat

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_TENSORS = 500_000
MAX_RANK = 64
MAX_NAME_LENGTH = 4096
MAX_NOTES = 100_000
# Each comma or opening bracket can cost the JSON parser some 70 bytes. A tensor has about ten.
MAX_MARKS = 8_000_000

_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_DTYPES = {code: getattr(torch, n) for code, n in _TORCH_NAMES.items() if hasattr(torch, n)}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8}


class _BadHeader(Exception):
    """Says what is wrong with a header."""


def read_safetensors(file: DataFile) -> Checkpoint:
    """Return the entries of a safetensors file, checked against the format's rules."""
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise MaterializeError(
            f"{file.name} claims a safetensors header of {length:,} bytes, over the format's "
            f"limit of {MAX_HEADER_BYTES:,}. The file is damaged, or is not safetensors."
        )
    if 8 + length > file.size:
        _refuse_truncated(file, 8 + length)
    try:
        header = _parse(file, length)
        notes = _check_notes(header.pop("__metadata__", None))
        entries, packed = _entries_of(header, file, 8 + length)
        _check_coverage(header, file, 8 + length)
    except _BadHeader as error:
        raise MaterializeError(
            f"{file.name} has a bad safetensors header: {error}. The file is damaged; "
            "download or save it again."
        ) from None
    return Checkpoint(file.name, ("safetensors",), entries, notes=notes, packed=packed)


def _refuse_truncated(file: DataFile, needed: int) -> NoReturn:
    raise MaterializeError(
        f"{file.name} is truncated: it has {file.size:,} bytes, and its header needs "
        f"{needed:,}. Download or copy it again."
    )


def _parse(file: DataFile, length: int) -> dict[str, Any]:
    """Return the header's JSON object, with a tuple in place of each tensor's record."""
    data = file.read(8, length)
    if length > MAX_MARKS and sum(map(data.count, b",[{")) > MAX_MARKS:
        raise _BadHeader(f"it has more than {MAX_MARKS:,} items")
    try:
        text = data.decode()
        del data  # Or the parser's peak would include the bytes too.
        header = json.loads(text, object_pairs_hook=_json_object)
    except (ValueError, RecursionError) as error:
        raise _BadHeader(f"it is not JSON in UTF-8 ({printable(error, 80)})") from None
    if not isinstance(header, dict):
        raise _BadHeader("it is not a JSON object of tensors")
    return header


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, Any] | tuple[object, ...]:
    """Return a JSON object as a dict, or a tensor's record as `(begin, end, dtype, *shape)`.

    The garbage collector stops following a flat tuple, which matters with many small tensors.
    """
    fields = dict(pairs)
    if len(fields) != len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise _BadHeader(f"'{printable(repeated)}' is listed twice")
    offsets, shape = fields.get("data_offsets"), fields.get("shape")
    if type(offsets) is type(shape) is list and len(offsets) == 2:
        return *offsets, fields.get("dtype"), *shape
    return fields


def _check_notes(notes: object) -> dict[str, str]:
    if notes is None:
        return {}
    if not (isinstance(notes, dict) and all(type(text) is str for text in notes.values())):
        raise _BadHeader("__metadata__ is not a JSON object of strings")
    if len(notes) > MAX_NOTES:
        raise _BadHeader(f"__metadata__ has more than {MAX_NOTES:,} items")
    return notes


def _entries_of(
    header: dict[str, object], file: DataFile, start: int
) -> tuple[dict[str, Entry], dict[str, PackedFormat]]:
    """Check each record, and return the entries and the packed tensors among them."""
    if len(header) > MAX_TENSORS:
        raise _BadHeader(f"it lists more than {MAX_TENSORS:,} tensors")
    if len(longest := max(header, key=len, default="")) > MAX_NAME_LENGTH:
        raise _BadHeader(f"the name '{printable(longest, 40)}' is too long")
    entries, packed = {}, {}
    for name, record in header.items():
        try:
            if type(record) is not tuple:
                raise _BadHeader("is not a JSON object with a shape and two data_offsets")
            begin, end = record[0], record[1]
            if not (type(begin) is type(end) is int and 0 <= begin < 2**63 and 0 <= end < 2**63):
                raise _BadHeader("has data_offsets that are not two byte positions")
            try:
                shape, dtype, nbytes, packing = _layout(*record[2:])
            except TypeError:  # The cache cannot hash a list, which no sound record has here.
                shape, dtype, nbytes, packing = _layout.__wrapped__(*record[2:])
            if end - begin != nbytes:
                raise _BadHeader(f"needs {nbytes:,} bytes and is given {end - begin:,}")
        except _BadHeader as error:
            raise _BadHeader(f"'{printable(name)}' {error}") from None
        entries[name] = Entry(shape, dtype, file, start + begin)
        if packing:
            packed[name] = packing
    return entries, packed


@functools.lru_cache(maxsize=256, typed=True)
def _layout(
    code: object, *shape: int
) -> tuple[tuple[int, ...], torch.dtype, int, PackedFormat | None]:
    """Return a tensor's shape, dtype and size in bytes, and what it stands for if it is packed."""
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise _BadHeader(f"has a shape that is not at most {MAX_RANK} sizes")
    # With a zero among them the other sizes are bounded by nothing else.
    if math.prod(size or 1 for size in shape) >= 1 << 60:
        raise _BadHeader("has a shape that is too large for any tensor")
    count = math.prod(shape)
    if isinstance(code, str) and code in _DTYPES:
        return shape, _DTYPES[code], count * _DTYPES[code].itemsize, None
    if not (isinstance(code, str) and code in _PACKED_BITS):
        shown = printable(code, 40) if isinstance(code, str) else f"of type {type(code).__name__}"
        raise _BadHeader(f"has the unknown dtype {shown}")
    nbytes, spare_bits = divmod(count * _PACKED_BITS[code], 8)
    if spare_bits:
        raise _BadHeader("does not end on a byte")
    return (nbytes,), torch.uint8, nbytes, PackedFormat(code, shape)


def _check_coverage(header: dict[str, Any], file: DataFile, start: int) -> None:
    """Check that the tensors cover the data with no overlap, no gap and nothing after them."""
    position, size = 0, file.size - start
    for record in sorted(header.values()):
        begin, end = record[0], record[1]
        if begin != position and (begin != end or begin > size):
            name = next(name for name, other in header.items() if other is record)
            fault = "overlaps another tensor" if begin < position else "follows a gap"
            raise _BadHeader(f"'{printable(name)}' {fault}")
        position += end - begin
    if position > size:
        _refuse_truncated(file, start + position)
    if position < size:
        raise _BadHeader(f"{size - position:,} bytes at the end belong to no tensor")

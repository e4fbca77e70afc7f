"""Parses a safetensors header.

The library does not tell where a tensor lies, which a direct read needs. This parser takes one
entry at a time, so a bad header fails at its first fault and never becomes a tree in memory.
"""

import json
import math
import re
from typing import NoReturn

import torch

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry, Packed

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_TENSORS = 500_000
MAX_RANK = 64
MAX_NAME_BYTES = 4096
MAX_RECORD_BYTES = 4096
MAX_NOTES = 100_000
MAX_NOTE_BYTES = 16 << 20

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

_SPACE = re.compile(rb"[ \t\r\n]*")
# The repeat is bounded because the matcher keeps a frame for each one.
_STRING_RUN = re.compile(rb'[^"\\]*(?:\\.[^"\\]*){0,1000}', re.DOTALL)
# An entry exactly as the safetensors library writes it. Any other spelling takes the slow path.
_USUAL_ENTRY = re.compile(
    rb'"([ !#-\[\]-~]{1,4096})":(\{"dtype":"\w{1,16}","shape":\[[0-9,]{0,1400}\]),'
    rb'"data_offsets":\[(0|[1-9][0-9]{0,18}),(0|[1-9][0-9]{0,18})\]\},'
)

# Shape, dtype, size in bytes, and what packed bytes stand for.
_Layout = tuple[tuple[int, ...], torch.dtype, int, Packed | None]


def read_safetensors(file: DataFile) -> Checkpoint:
    """The entries of a safetensors file, checked against the format's rules."""
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise MaterializeError(
            f"{file.name} claims a safetensors header of {length:,} bytes, over the format's "
            f"limit of {MAX_HEADER_BYTES:,}. The file is damaged, or is not safetensors."
        )
    if 8 + length > file.size:
        _refuse_truncated(file, 8 + length)
    return _Parser(file, file.read(8, length)).parse()


def _refuse_truncated(file: DataFile, needed: int) -> NoReturn:
    raise MaterializeError(
        f"{file.name} is truncated: it has {file.size:,} bytes, and its header needs "
        f"{needed:,}. Download or copy it again."
    )


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a field is given twice")
    return fields


def _is_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in value)


class _Parser:
    def __init__(self, file: DataFile, text: bytearray) -> None:
        self.file = file
        self.text = text
        self.at = 0
        self.data_start = 8 + len(text)
        self.entries: dict[str, Entry] = {}
        self.spans: list[tuple[int, int, str]] = []  # Each tensor's offset, size and name.
        self.texts: dict[str, str] = {}
        self.packed: dict[str, Packed] = {}
        self.seen_notes = False

    def fail(self, reason: str) -> NoReturn:
        raise MaterializeError(
            f"{self.file.name} has a bad safetensors header: {reason}. The file is damaged; "
            "download or save it again."
        ) from None

    def parse(self) -> Checkpoint:
        self.expect(b"{")
        if not self.take(b"}"):
            self.usual_entries()
            self.any_entry()
            while self.take(b","):
                self.usual_entries()
                self.any_entry()
            self.expect(b"}")
        self.skip_space()
        if self.at != len(self.text):
            self.fail(f"text follows its end, at byte {self.at}")
        self.check_coverage()
        found = Checkpoint(self.file.name, ("safetensors",), self.entries)
        return found._replace(notes=self.texts, packed=self.packed)

    def usual_entries(self) -> None:
        layouts: dict[bytes, _Layout] = {}
        match = _USUAL_ENTRY.match
        while found := match(self.text, self.at):
            raw_name, description, begin, end = found.groups()
            name = raw_name.decode()
            if name == "__metadata__":
                return
            layout = layouts.get(description)
            if layout is None:
                layout = self.layout(name, self.decode_record(name, description + b"}"))
                if len(layouts) < 4096:
                    layouts[description] = layout
            self.add(name, layout, int(begin), int(end))
            self.at = found.end()

    def any_entry(self) -> None:
        name = self.string(MAX_NAME_BYTES, "a name")
        self.expect(b":")
        if name == "__metadata__":
            self.notes()
            return
        self.skip_space()
        end = self.text.find(b"}", self.at, self.at + MAX_RECORD_BYTES) + 1
        if end == 0:
            self.fail(f"'{printable(name)}' has no record of at most {MAX_RECORD_BYTES} bytes")
        record = self.decode_record(name, bytes(self.text[self.at : end]))
        self.at = end
        offsets = record.get("data_offsets")
        if not (isinstance(offsets, list) and len(offsets) == 2 and _is_sizes(offsets)):
            self.fail(f"the data_offsets of '{printable(name)}' are not two byte positions")
        self.add(name, self.layout(name, record), *offsets)

    def decode_record(self, name: str, text: bytes) -> dict[str, object]:
        try:
            # The text ends with its first "}", so what parses at all is a dict.
            return dict(json.loads(text.decode(), object_pairs_hook=_without_repeats))
        except (ValueError, RecursionError):
            self.fail(f"the record of '{printable(name)}' is not a flat JSON object")

    def layout(self, name: str, record: dict[str, object]) -> _Layout:
        code, shape = record.get("dtype"), record.get("shape")
        if not (isinstance(shape, list) and len(shape) <= MAX_RANK and _is_sizes(shape)):
            self.fail(f"the shape of '{printable(name)}' is not at most {MAX_RANK} sizes")
        # With a zero among them the other sizes are bounded by nothing else.
        if math.prod(size or 1 for size in shape) >= 1 << 60:
            self.fail(f"the shape of '{printable(name)}' is too large for any tensor")
        count = math.prod(shape)
        if isinstance(code, str) and code in _DTYPES:
            return tuple(shape), _DTYPES[code], count * _DTYPES[code].itemsize, None
        if not (isinstance(code, str) and code in _PACKED_BITS):
            self.fail(f"'{printable(name)}' has the unknown dtype {printable(code, 40)}")
        nbytes, spare_bits = divmod(count * _PACKED_BITS[code], 8)
        if spare_bits:
            self.fail(f"'{printable(name)}' does not end on a byte")
        return (nbytes,), torch.uint8, nbytes, Packed(code, tuple(shape))

    def add(self, name: str, layout: _Layout, begin: int, end: int) -> None:
        shape, dtype, nbytes, packed = layout
        entries = self.entries
        if end - begin != nbytes:
            self.fail(f"'{printable(name)}' needs {nbytes:,} bytes and is given {end - begin:,}")
        if name in entries:
            self.fail(f"'{printable(name)}' is listed twice")
        if len(entries) >= MAX_TENSORS:
            self.fail(f"it lists more than {MAX_TENSORS:,} tensors")
        entries[name] = Entry(shape, dtype, self.file, self.data_start + begin)
        self.spans.append((self.data_start + begin, nbytes, name))
        if packed:
            self.packed[name] = packed

    def notes(self) -> None:
        if self.seen_notes:
            self.fail("__metadata__ is listed twice")
        self.seen_notes = True
        if self.take(b"null"):
            return
        self.expect(b"{")
        if self.take(b"}"):
            return
        limit = self.at + MAX_NOTE_BYTES
        for _ in range(MAX_NOTES):
            key = self.string(limit - self.at, "__metadata__")
            self.expect(b":")
            self.texts[key] = self.string(limit - self.at, "__metadata__")
            if not self.take(b","):
                self.expect(b"}")
                return
        self.fail(f"__metadata__ has more than {MAX_NOTES:,} items")

    def check_coverage(self) -> None:
        """The tensors must tile the data: no overlap, no hole, nothing before or after."""
        position = self.data_start
        for offset, nbytes, name in sorted(self.spans):
            if offset != position and (nbytes or offset > self.file.size):
                fault = "overlaps another tensor" if offset < position else "follows a gap"
                self.fail(f"'{printable(name)}' {fault}")
            position += nbytes
        if position > self.file.size:
            _refuse_truncated(self.file, position)
        if position < self.file.size:
            self.fail(f"{self.file.size - position:,} bytes at the end belong to no tensor")

    def skip_space(self) -> None:
        self.at = self.end_of(_SPACE, self.at, len(self.text))

    def end_of(self, pattern: re.Pattern[bytes], start: int, stop: int) -> int:
        found = pattern.match(self.text, start, stop)
        return found.end() if found else start

    def take(self, token: bytes) -> bool:
        self.skip_space()
        if not self.text.startswith(token, self.at):
            return False
        self.at += len(token)
        return True

    def expect(self, token: bytes) -> None:
        if not self.take(token):
            self.fail(f"expected {token.decode()} at byte {self.at}")

    def string(self, limit: int, what: str) -> str:
        self.expect(b'"')
        start = end = self.at
        while not self.text.startswith(b'"', end):
            reached = self.end_of(_STRING_RUN, end, start + limit)
            if reached <= end:
                self.fail(f"{what} at byte {start} is too long, or never ends")
            end = reached
        self.at = end + 1
        try:
            return str(json.loads(self.text[start - 1 : end + 1].decode()))
        except ValueError:
            self.fail(f"{what} at byte {start} is not a JSON string in UTF-8")

"""Lists the tensors of a GGUF file. They can be described, but not loaded."""

from typing import NoReturn

import torch

from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry, Packed

MAX_HEADER_BYTES = 64 << 20
MAX_TENSORS = 100_000
MAX_VALUES = 3_000_000  # a tokenizer's vocabulary and merges are in the header
MAX_NOTES = 10_000

_STRING, _ARRAY, _UINT32 = 8, 9, 4
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_TYPE_NAMES = (
    "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS "
    "IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16"
)
_TYPES = {number: name for number, name in enumerate(_TYPE_NAMES.split()) if name != "-"}
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_gguf(file: DataFile) -> Checkpoint:
    header = _Header(file)
    header.take(4)
    version = header.integer(4)
    if version not in (2, 3):
        header.fail(f"its version is {version}, and only 2 and 3 are known")
    tensors, notes = header.integer(8), header.integer(8)
    if tensors > MAX_TENSORS or notes > MAX_NOTES:
        header.fail(f"it claims {tensors:,} tensors and {notes:,} metadata items")
    texts, entries, packed, alignment = {}, {}, {}, 32
    for _ in range(notes):
        key, kind = header.string(), header.integer(4)
        if kind == _STRING:
            texts[key] = header.string()
        elif kind == _UINT32 and key == "general.alignment":
            alignment = max(header.integer(4), 1)
        else:
            header.skip(kind)

    listed = []
    for _ in range(tensors):
        name, rank = header.string(), header.integer(4)
        if rank > 8:
            header.fail(f"a tensor has {rank} axes")
        shape = tuple(reversed([header.integer(8) for _ in range(rank)]))
        number = header.integer(4)
        listed.append((header.integer(8), name, shape, _TYPES.get(number, f"type {number}")))
    start = header.at + -header.at % alignment
    listed.sort()
    # A quantised tensor's size is the room before the next, which needs no table of block sizes.
    ends = [offset for offset, *_ in listed[1:]] + [file.size - start]
    for (offset, name, shape, code), end in zip(listed, ends, strict=False):
        entry = (
            Entry(shape, _DTYPES[code]) if code in _DTYPES else Entry((end - offset,), torch.uint8)
        )
        if not 0 <= entry.nbytes <= end - offset:
            header.fail("it ends before its tensors do")
        if code not in _DTYPES:
            packed[name] = Packed(code, shape)
        entries[name] = entry
    return Checkpoint(file.name, (f"GGUF version {version}",), entries, notes=texts, packed=packed)


class _Header:
    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.data = bytearray()
        self.at = 0
        self.values = 0

    def fail(self, reason: str) -> NoReturn:
        raise MaterializeError(
            f"{self.file.name} is a truncated or damaged GGUF file: {reason}. Download it again."
        )

    def take(self, count: int) -> bytearray:
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            if self.at <= MAX_HEADER_BYTES:
                self.data += self.file.read(len(self.data), count + (1 << 20))
            if self.at > len(self.data):
                self.fail(f"its header runs past its end, or past {MAX_HEADER_BYTES >> 20} MB")
        return self.data[start : self.at]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def string(self) -> str:
        return self.take(self.integer(8))[:4096].decode(errors="replace")

    def skip(self, kind: int) -> None:
        count = 1
        if kind == _ARRAY:
            kind, count = self.integer(4), self.integer(8)
        if kind in _VALUE_BYTES:
            self.take(count * _VALUE_BYTES[kind])
            return
        self.values += count
        if kind != _STRING or self.values > MAX_VALUES:
            self.fail("its metadata is of an unknown type, or too long")
        for _ in range(count):
            self.take(self.integer(8))

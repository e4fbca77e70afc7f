"""Lists the tensors of a GGUF file. They can be described, but not loaded."""

import math
from typing import NoReturn

import torch

from ..errors import MaterializeError
from .contents import Checkpoint, DataFile, Entry, PackedFormat

MAX_HEADER_BYTES = 64 << 20
MAX_TENSORS = 100_000
MAX_VALUES = 3_000_000  # a tokenizer's vocabulary and merges are in the header
MAX_NOTES = 10_000
MAX_DEPTH = 16

_STRING, _ARRAY, _UINT32 = 8, 9, 4
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# By number: a type's name, and the values and the bytes in one block of it.
_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136), 24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4),
    27: ("I64", 1, 8), 28: ("F64", 1, 8), 29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}  # fmt: skip
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_gguf(file: DataFile) -> Checkpoint:
    """Return the tensors and the text metadata that a GGUF header lists."""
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
        listed.append((header.integer(8), name, shape, number))
    start = header.at + -header.at % alignment
    listed.sort()
    ends = [offset for offset, *_ in listed[1:]] + [file.size - start]
    for (offset, name, shape, number), end in zip(listed, ends, strict=False):
        code, values, nbytes = _TYPES.get(number, (f"type {number}", 0, 0))
        # The size of an unknown type is the room before the next tensor.
        nbytes = math.prod(shape) // values * nbytes if values else end - offset
        entry = Entry(shape, _DTYPES[code]) if code in _DTYPES else Entry((nbytes,), torch.uint8)
        if not 0 <= entry.nbytes <= end - offset:
            header.fail("it ends before its tensors do")
        if code not in _DTYPES:
            packed[name] = PackedFormat(code, shape)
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

    def skip(self, kind: int, depth: int = 0) -> None:
        count = 1
        if kind == _ARRAY:
            kind, count = self.integer(4), self.integer(8)
        if kind in _VALUE_BYTES:
            self.take(count * _VALUE_BYTES[kind])
            return
        self.values += count
        if kind not in (_STRING, _ARRAY) or self.values > MAX_VALUES or depth > MAX_DEPTH:
            self.fail("its metadata is of an unknown type, too long or too deep")
        for _ in range(count):
            self.take(self.integer(8)) if kind == _STRING else self.skip(kind, depth + 1)

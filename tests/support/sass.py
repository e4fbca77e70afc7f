"""Executes a kernel's sm_90 machine code with NumPy, and counts the instructions that it issues.

It knows the instructions that our kernels compile to, and names any other: add that to
sass_operations.py. An access that is misaligned, or outside the tensors given, is an error.
"""

import ctypes
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.support.sass_operations import OPERATIONS, WORD

_ARGUMENTS_AT = 0x210  # In constant bank 0.
_STEP = 16  # The bytes of an instruction.


class Instruction(NamedTuple):
    guard: str
    name: str
    flags: list[str]
    operands: list[str]


def parse(listing):
    """One kernel of nvdisasm's output: its instructions by address, and its labels' addresses."""
    code, labels = {}, {}
    for line in listing.splitlines():
        if found := re.match(r"\s+/\*(\w+)\*/\s+(?:@(\S+) )?([\w.]+)(.*);", line):
            name, *flags = found[3].split(".")
            operands = [x.strip().replace(".reuse", "") for x in found[4].split(",")]
            # A uniform instruction does for a warp what its namesake does for a thread.
            code[int(found[1], 16)] = Instruction(
                found[2] or "PT", name.removeprefix("U"), flags, operands
            )
        elif line.endswith(":"):
            labels[f"`({line[:-1]})"] = len(code) * _STEP
    return code, labels


class Machine:
    """Some blocks of one launch. Each register is an array with a value for every thread."""

    def __init__(self, arguments, blocks, threads, spans):
        self.lanes, self.threads = len(blocks) * threads, threads
        self.lane = np.arange(self.lanes)
        self.registers = defaultdict(lambda: np.zeros(self.lanes, np.int64))
        self.registers["SR_TID.X"] = self.lane % threads
        self.registers["SR_CTAID.X"] = np.repeat(blocks, threads)
        self.registers["PT"] = self.registers["UPT"] = np.ones(self.lanes, np.int64)
        self.constants = np.frombuffer(bytes(_ARGUMENTS_AT) + arguments + bytes(8), np.uint8)
        self.shared = np.zeros(len(blocks) << 16, np.uint8)
        self.spans = spans  # Each tensor's first address, and its bytes.
        self.active = None
        self.issued = 0

    def run(self, code, labels):
        """The threads at the lowest address go first. A warp issues once for all of its own."""
        waiting = {0: np.ones(self.lanes, bool)}
        while waiting:
            address, ready = next(
                (at, ready)
                for at in sorted(waiting)
                if (ready := self._ready(code[at], at, waiting)).any()
            )
            if (rest := waiting.pop(address) & ~ready).any():
                waiting[address] = rest
            self.issued += int(ready.reshape(-1, 32).any(1).sum())
            guard, name, flags, operands = code[address]
            self.active = ready & self.test(guard)
            going = [(address + _STEP, ready)]
            if name in ("BRA", "CALL", "RET", "EXIT"):
                if len(operands) == 2:
                    self.active &= self.test(operands[0])
                going = [(address + _STEP, ready & ~self.active)]
                if name == "RET":
                    back = self.read(operands[0].split()[0])
                    going += [(int(at), self.active & (back == at)) for at in {*back[self.active]}]
                elif name != "EXIT" and self.active.any():
                    going.append((labels[operands[-1]], self.active))
            elif name in ("BSSY", "BSYNC", "BREAK"):
                self.write(operands[0], name == "BSSY")
            elif name not in ("BAR", "NOP", "WARPSYNC", "YIELD") and self.active.any():
                assert name in OPERATIONS, f"sass_operations.py lacks {code[address]}"
                with np.errstate(all="ignore"):
                    OPERATIONS[name](self, flags, *operands)
            for target, threads in going:
                if threads.any():
                    waiting[target] = waiting.get(target, False) | threads

    def _ready(self, instruction, address, waiting):
        """At BAR a thread waits for its block, and at BSYNC for those of its warp past the BSSY."""
        here = waiting[address]
        if instruction.name not in ("BSYNC", "BAR") or len(waiting) == 1:
            return here
        late, width = np.any([x for at, x in waiting.items() if at != address], 0), self.threads
        if instruction.name == "BSYNC":
            late, width = late & self.test(instruction.operands[0]), 32
        return here & ~late.reshape(-1, width).any(1).repeat(width)

    def test(self, predicate):
        return (self.registers[predicate.lstrip("!")] != 0) != predicate.startswith("!")

    def read(self, operand, word=0):
        """Unsigned. A negated zero is 2^32, which is how a subtraction carries."""
        if re.match(r"-?0x", operand):
            return np.full(self.lanes, int(operand, 16) >> 32 * word & WORD)
        if operand[0] in "-~":
            return (self.read(operand[1:], word) ^ WORD) + (operand[0] == "-" and word == 0)
        if operand.startswith("c[0x0]"):
            return self.load(operand, 4, word)
        return self.registers[_nth(operand, word)]

    def write(self, register, values, word=0):
        if not register.endswith(("RZ", "PT")):
            name = _nth(register, word)
            self.registers[name] = np.where(
                self.active, values & np.int64(WORD), self.registers[name]
            )

    def address(self, operand):
        terms = operand[operand.rindex("[") + 1 : -1].split("+")
        total = np.zeros(self.lanes, np.int64)
        for term in terms:
            if term.endswith(".64"):
                total = total + (self.read(term[:-3]) | self.read(term[:-3], 1) << 32)
            else:
                total = total + self.read(term).astype(np.int32)
        return total

    def places(self, operand, size):
        """The memory that an access of `size` bytes is to, and each active thread's offset."""
        address = self.address(operand)[self.active]
        assert not (address % size).any(), f"a misaligned access of {size} bytes"
        if operand.startswith("c["):
            return self.constants, address
        if not operand.startswith("desc"):
            return self.shared, address + (self.lane[self.active] // self.threads << 16)
        inside = [(address >= first) & (address + size <= first + n) for first, n in self.spans]
        assert np.any(inside, 0).all(), "an access outside the tensors"
        first, end = int(address.min()), int(address.max()) + size
        return np.frombuffer(
            (ctypes.c_char * (end - first)).from_address(first), np.uint8
        ), address - first

    def load(self, operand, size, word):
        memory, offsets = self.places(operand, size)
        return self.gather(memory, offsets + 4 * word, size)

    def gather(self, memory, offsets, size):
        values = np.zeros(self.lanes, np.int64)
        values[self.active] = memory[offsets[:, None] + np.arange(size)].view(f"u{size}")[:, 0]
        return values

    def scatter(self, memory, offsets, size, values):
        given = values[self.active].astype(f"u{size}")[:, None]
        memory[offsets[:, None] + np.arange(size)] = given.view(np.uint8)


def _nth(register, word):
    if word == 0 or register.endswith("Z"):
        return register
    return re.sub(r"\d+", lambda number: str(int(number[0]) + word), register)

"""Reads a traceback: where the error was raised, and what the program calls the things in it."""

import ast
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, cast

from torch import nn

from .._models.wrap import inner_model
from .._runtime.frames import LIBRARY_FOLDERS, users_line
from .._runtime.text import printable

# A module is looked for this many attributes below a variable, as in `trainer.model.unet`.
_DEEPEST_NAME = 3
_CONVERSIONS = ("to", "cuda", "cpu", "float", "half", "bfloat16")


class Site(NamedTuple):
    """Names a line of source code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(self.file.removeprefix(os.getcwd() + os.sep))}:{self.line}"

    def nodes(self) -> list[Any]:
        """Return the syntax nodes of the innermost statement on this line, outermost first."""
        statements = [
            node
            for node in self.nodes_of_file()
            if isinstance(node, ast.stmt) and node.lineno <= self.line <= (node.end_lineno or 0)
        ]
        return list(ast.walk(statements[-1])) if statements else []

    def calls_above(self, frame: FrameType) -> list[Any]:
        """Return the calls in the frame's own code, up to this line, from the top down."""
        lines = {line for _, _, line in frame.f_code.co_lines() if line and line <= self.line}
        calls = [x for x in self.nodes_of_file() if isinstance(x, ast.Call) and x.lineno in lines]
        return sorted(calls, key=lambda call: call.lineno)

    def source_of(self, node: ast.AST) -> str:
        """Return a node of this file as the user wrote it, on one line."""
        source = ast.get_source_segment("".join(linecache.getlines(self.file)), node) or ""
        return printable(ast.unparse(node) if "\n" in source else source, limit=1000)

    def nodes_of_file(self) -> list[Any]:
        """Return the file's syntax nodes, or none where its source cannot be had."""
        with suppress(SyntaxError, ValueError):
            return list(ast.walk(ast.parse("".join(linecache.getlines(self.file)))))
        return []


class Crash:
    """Holds an error, and the frames that led to it from the program's start, outermost first."""

    def __init__(self, error: BaseException, caller: "Crash | None" = None) -> None:
        """Read the frames. If the error came from a worker thread, `caller` raised it again."""
        self.error, self.message = error, str(error)
        stack = list(traceback.walk_tb(error.__traceback__))
        if caller is not None:
            stack = caller.stack + stack
        elif stack and (above := stack[0][0].f_back):
            stack = list(traceback.walk_stack(above))[::-1] + stack
        self.stack: list[tuple[FrameType, int]] = stack

    def frames(self, function: str) -> list[FrameType]:
        """Return the frames of the functions of this name, outermost first."""
        return [frame for frame, _ in self.stack if frame.f_code.co_name == function]

    def users_frames(self) -> list[tuple[FrameType, Site]]:
        """Return the frames outside torch and shapesafe, innermost first, each with its line."""
        return [
            (frame, Site(frame.f_code.co_filename, line))
            for frame, line in reversed(self.stack)
            if is_users(frame)
        ]

    def site(self) -> Site:
        """Return the user's line that failed."""
        return next((site for _, site in self.users_frames()), Site("<unknown>", 0))

    def summary(self) -> str:
        """Return the error's type and the first line of its message."""
        return f"{type(self.error).__name__}: {printable(self.message.partition(chr(10))[0])}"

    def numbers(self) -> set[int]:
        """Return the sizes in the first line of the message."""
        line = re.sub(
            r"(dimension|shape\[|size\(|entry|number) ?-?\d+", "", self.message.split("\n")[0]
        )
        return set(map(int, re.findall(r"(?<!\d)\d{1,18}(?![\dD])", line)))

    def name_of(self, module: nn.Module) -> str | None:
        """Return the shortest expression that gives `module` in the outermost frame that has it."""
        for frame, _ in reversed(self.users_frames()):
            level = {n: x for n, x in frame.f_locals.items() if not n.startswith("_")}
            for _ in range(_DEEPEST_NAME + 1):
                found = [name for name, x in level.items() if x is module]
                found += [name for name, x in level.items() if inner_model(x) is module]
                if found:
                    return printable(found[0])
                level = dict(_attributes_of(level))
        return None


def users_site() -> Site:
    """Return the user's line that is running."""
    return Site(*users_line()[0])


def is_users(frame: FrameType) -> bool:
    """Return True if the frame's code is neither torch's nor ours."""
    return not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Return the value of a name, an attribute or a constant key, before any `.to()`.

    None of the user's code runs, so anything else gives None.
    """
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return _fields_of(value_of(node.value, frame)).get(node.attr)
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _CONVERSIONS:
        return value_of(cast(ast.Attribute, node.func).value, frame)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner = value_of(node.value, frame)
        return owner.get(node.slice.value) if isinstance(owner, dict) else None
    return None


def _attributes_of(level: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, owner in level.items():
        for field, value in _fields_of(inner_model(owner)).items():
            if isinstance(field, str) and not field.startswith("_"):
                yield (f"{name}[{field}]" if field.isdigit() else f"{name}.{field}"), value


def _fields_of(owner: Any) -> Mapping[str, Any]:
    """Return an object's own attributes, with a module's children among them."""
    if issubclass(type(owner), (type, type(inspect))):
        return {}
    try:
        fields = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return fields | dict(owner.named_children()) if isinstance(owner, nn.Module) else fields

"""Opens any source as one `Checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import MaterializeError
from .contents import Checkpoint, DataFile
from .formats import identify
from .gguf import read_gguf
from .nested import flatten
from .quantisation import refuse_quantised
from .safetensors_header import read_safetensors
from .scales import pair_scales
from .shards import files_in_folder, read_index, read_json
from .text import printable, some
from .torch_file import read_torch_legacy, read_torch_zip

_READERS = {
    "safetensors": read_safetensors,
    "torch": read_torch_zip,
    "legacy": read_torch_legacy,
    "gguf": read_gguf,
}


@contextmanager
def open_checkpoint(source: Any, *, allow_quantised: bool = False) -> Iterator[Checkpoint]:
    """Read the headers of `source`, and keep its files open until the block ends.

    `source` is a safetensors or torch file, an index, a folder, a mapping, or a list of those.
    `allow_quantised` opens formats that can be described, but not loaded.
    """
    reader = _Reader(allow_quantised)
    try:
        reader.add(source)
        checkpoint = reader.checkpoint
        if not allow_quantised:
            refuse_quantised(checkpoint, some([origin for origin, _ in reader.parts], 1))
        checkpoint.scales = pair_scales(checkpoint.entries)
        reader.note_block_sizes()
        yield checkpoint
    finally:
        for file in reader.opened:
            file.stream.close()


class _Reader:
    def __init__(self, allow_quantised: bool) -> None:
        self.allow_quantised = allow_quantised
        self.checkpoint = Checkpoint()
        self.opened: list[DataFile] = []
        self.parts: list[tuple[str, Checkpoint]] = []

    def add(self, source: Any) -> None:
        if isinstance(source, Mapping):
            part = flatten(source, "the mapping")
            part.formats = ["mapping"]
            self.merge("the mapping", part)
        elif isinstance(source, (str, os.PathLike)):
            self.add_path(os.fsdecode(source))
        elif isinstance(source, (list, tuple)):
            if not source:
                raise MaterializeError("source is an empty list; did a glob match no file?")
            for item in source:
                self.add(item)
        else:
            hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
            raise TypeError(
                "source must be a path (a safetensors or torch file, an index or a folder), a "
                f"mapping of tensors, or a list of those; got {type(source).__name__}.{hint}"
            )

    def add_path(self, path: str) -> None:
        if not path:
            raise MaterializeError("source is an empty string; pass a file or a folder.")
        path = os.path.expanduser(path)
        try:
            for name in files_in_folder(path) if os.path.isdir(path) else [path]:
                self.add_file(name)
        except OSError as error:
            raise MaterializeError(
                f"{printable(error.filename or path)} cannot be read: {error.strerror or error}."
            ) from error

    def open(self, path: str) -> DataFile:
        if not os.path.isfile(path):  # checked first, since opening a pipe would block
            raise MaterializeError(f"{printable(path)} {_why_not_a_file(path)}")
        self.opened.append(DataFile(path))
        return self.opened[-1]

    def add_file(self, path: str, in_index: bool = False) -> Checkpoint:
        file = self.open(path)
        kind = identify(file)
        if kind == "gguf" and not self.allow_quantised:
            raise MaterializeError(
                f"{file.name} is a GGUF file, llama.cpp's format of quantised blocks. Load it with "
                "a GGUF loader, or use the model's safetensors release."
            )
        if kind != "index":
            part = _READERS[kind](file)
            self.checkpoint.files.append(file)
            self.merge(file.name, part)
            return part
        if in_index:
            raise MaterializeError(f"{file.name} is listed as a shard, but is JSON, not weights.")
        for shard, keys in read_index(file).items():
            part = self.add_file(shard, in_index=True)
            absent = [key for key in keys if key not in part.entries and key not in part.extras]
            if absent:
                raise MaterializeError(
                    f"{file.name} says that {printable(shard)} holds {some(absent)}, and it does "
                    "not. They come from different saves; download the folder again."
                )
        return self.checkpoint

    def merge(self, origin: str, part: Checkpoint) -> None:
        whole = self.checkpoint
        if not whole.entries.keys().isdisjoint(part.entries):
            repeated = [key for key in part.entries if key in whole.entries]
            first = next(name for name, other in self.parts if repeated[0] in other.entries)
            raise MaterializeError(
                f"Both {first} and {origin} hold {some(repeated)}. A duplicate key has no one "
                "value; pass only the files that you mean."
            )
        self.parts.append((origin, part))
        whole.entries.update(part.entries)
        whole.extras.update(part.extras)
        whole.notes.update(part.notes)
        whole.packed.update(part.packed)
        for prefix, metadata in part.metadata.items():
            whole.metadata[prefix] = {**whole.metadata.get(prefix, {}), **metadata}
        whole.formats += [kind for kind in part.formats if kind not in whole.formats]

    def note_block_sizes(self) -> None:
        """Give each scale the block size from the config.json beside its file, if there is one."""
        blocks: dict[str, tuple[int, int] | None] = {}
        for key in self.checkpoint.scales.values():
            scale = self.checkpoint.entries[key]
            if scale.file is not None and len(scale.shape) >= 2:
                folder = os.path.dirname(scale.file.path)
                if folder not in blocks:
                    blocks[folder] = self.block_size_in(folder)
                scale.block = blocks[folder]

    def block_size_in(self, folder: str) -> tuple[int, int] | None:
        try:
            config = read_json(self.open(os.path.join(folder, "config.json")))
            rows, columns = config["quantization_config"]["weight_block_size"]
        except (MaterializeError, OSError, ValueError, KeyError, TypeError):
            return None
        return (rows, columns) if all(type(n) is int and n > 0 for n in (rows, columns)) else None


def _why_not_a_file(path: str) -> str:
    if os.path.exists(path):
        return "is not a regular file. Pass a checkpoint that is saved on disk."
    if os.path.islink(path):
        return "is a link to a file that does not exist. Download it again."
    return "does not exist. Pass a local file or folder; nothing is downloaded."

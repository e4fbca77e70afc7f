"""Opens any source as one `Checkpoint`, telling each file's format from its first bytes."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Literal

from ..._runtime.text import printable, some
from ..errors import MaterializeError
from .contents import MOST_OPEN_FILES, Checkpoint, DataFile, Entry, flatten
from .folders import CHUNKED, files_in_folder, read_index
from .quantisation import pair_scales, refuse_quantised, with_block_sizes
from .safetensors_header import read_safetensors

Format = Literal["safetensors", "torch", "legacy", "index", "gguf"]

_CONVERT = "Convert it to safetensors first."
_UNPACK = "Unpack it first."
_FOREIGN = (
    (
        b"version https://git-lfs",
        "a Git LFS pointer, not the weights that it stands for. Run `git lfs pull` in its "
        "repository, or download the file itself.",
    ),
    (b"/annex/objects/", "a git-annex pointer, not the weights. Run `git annex get` on it."),
    (b"\x89HDF\r\n", f"an HDF5 file, as Keras writes. {_CONVERT}"),
    (b"\x93NUMPY", "a NumPy array with no name. Pass {'its.key': numpy.load(path)}."),
    (b"\x1f\x8b\x08", f"a gzip archive. {_UNPACK}"),
    (b"\x28\xb5\x2f\xfd", f"a Zstandard archive. {_UNPACK}"),
    (b"7z\xbc\xaf", f"a 7-Zip archive. {_UNPACK}"),
)
_FOREIGN_ENDINGS = {".onnx": "an ONNX model", ".msgpack": "a Flax checkpoint", ".tar": "a tar file"}


@contextmanager
def open_checkpoint(source: object, *, allow_quantised: bool = False) -> Iterator[Checkpoint]:
    """Read the headers of `source`, and keep its files open until the block ends.

    `source` is a safetensors or torch file, an index, a folder, a mapping, or a list of those.
    `allow_quantised` opens formats that can be described, but not loaded.
    """
    reader = _SourceReader(allow_quantised)
    try:
        checkpoint = reader.merged(reader.parts_of(source))
        if not allow_quantised:
            refuse_quantised(checkpoint)
        yield checkpoint
    finally:
        for file in reader.opened:
            file.close()


class _SourceReader:
    def __init__(self, allow_quantised: bool) -> None:
        self.allow_quantised = allow_quantised
        self.opened: list[DataFile] = []
        self.indexes: list[DataFile] = []
        self.beside: list[str] = []
        self.folders: list[str] = []

    def parts_of(self, source: object) -> list[Checkpoint]:
        if isinstance(source, Mapping):
            return [flatten(source, "the mapping", "mapping")]
        if isinstance(source, (str, os.PathLike)):
            return self.parts_at(os.fsdecode(source))
        if not isinstance(source, (list, tuple)):
            hint = " Pass its state_dict()." if hasattr(source, "state_dict") else ""
            raise TypeError(
                "source must be a path (a safetensors or torch file, an index or a folder), a "
                f"mapping of tensors, or a list of those; got {type(source).__name__}.{hint}"
            )
        if not source:
            raise MaterializeError("source is an empty list; did a glob match no file?")
        return [part for item in source for part in self.parts_of(item)]

    def parts_at(self, path: str) -> list[Checkpoint]:
        if not path:
            raise MaterializeError("source is an empty string; pass a file or a folder.")
        try:
            parts: list[Checkpoint] = []
            for file in map(self.open, self.files_at(os.path.expanduser(path))):
                parts += self.shards_of(file) if identify(file) == "index" else [self.read(file)]
            return parts
        except OSError as error:
            raise MaterializeError(
                f"{printable(error.filename or path)} cannot be read: {error.strerror or error}."
            ) from error

    def files_at(self, path: str) -> list[str]:
        if path.startswith("hf://"):
            from .hub import download

            paths, others = download(path)
        else:
            paths, others = files_in_folder(path) if os.path.isdir(path) else ([path], [])
        self.beside += others
        self.folders.append(os.path.dirname(os.path.abspath(paths[0])))
        return paths

    def open(self, path: str) -> DataFile:
        if os.path.isfile(path):  # Checked first, since opening a pipe would block.
            self.opened.append(DataFile(path, takes_turns=len(self.opened) >= MOST_OPEN_FILES))
            return self.opened[-1]
        problem = (
            "does not exist. Pass a local file or folder, or hf://org/name to download a model"
        )
        if os.path.exists(path):
            problem = "is not a regular file. Pass a checkpoint that is saved on disk"
        elif os.path.islink(path):
            problem = "is a link to a file that does not exist. Download it again"
        raise MaterializeError(f"{printable(path)} {problem}.")

    def shards_of(self, index: DataFile) -> Iterator[Checkpoint]:
        self.indexes.append(index)
        for path, keys in read_index(index).items():
            part = self.read(self.open(path))
            if absent := [k for k in keys if k not in part.entries and k not in part.extras]:
                raise MaterializeError(
                    f"{index.name} says that {part.name} holds {some(absent)}, and it does "
                    "not. They come from different saves; download the folder again."
                )
            yield part

    def read(self, file: DataFile) -> Checkpoint:
        kind = identify(file)
        if kind == "safetensors":
            return read_safetensors(file)
        if kind == "index":
            raise MaterializeError(f"{file.name} is listed as a shard, but is JSON, not weights.")
        if kind == "gguf" and not self.allow_quantised:
            raise MaterializeError(
                f"{file.name} is a GGUF file, llama.cpp's format of quantised blocks. Load it with "
                "a GGUF loader, or use the model's safetensors release."
            )
        if kind == "gguf":
            from .gguf import read_gguf

            return read_gguf(file)
        if kind == "legacy" and os.path.basename(file.path) == CHUNKED:
            from .chunked import read_chunked

            return read_chunked(file, self.open)
        from .torch_file import read_torch

        return read_torch(file, is_zip=kind == "torch")

    def merged(self, parts: list[Checkpoint]) -> Checkpoint:
        entries: dict[str, Entry] = {}
        metadata: dict[str, Mapping[str, object]] = {}
        for part in parts:
            if not entries.keys().isdisjoint(part.entries):
                repeated = [key for key in part.entries if key in entries]
                first = next(other for other in parts if repeated[0] in other.entries)
                raise MaterializeError(
                    f"Both {first.name} and {part.name} hold {some(repeated)}. A duplicate key has "
                    "no one value; pass only the files that you mean."
                )
            entries.update(part.entries)
            for prefix, table in part.metadata.items():
                metadata[prefix] = {**metadata.get(prefix, {}), **table}
        scales, folders = pair_scales(entries), tuple(dict.fromkeys(self.folders))
        entries |= with_block_sizes(entries, scales, folders)
        opened = {os.path.basename(file.path) for file in self.opened}
        return Checkpoint(
            name=some([part.name for part in parts], 1),
            formats=tuple(dict.fromkeys(kind for part in parts for kind in part.formats)),
            entries=MappingProxyType(entries),
            extras=_union(part.extras for part in parts),
            metadata=MappingProxyType(metadata),
            notes=_union(part.notes for part in parts),
            packed=_union(part.packed for part in parts),
            scales=MappingProxyType(scales),
            files=tuple(file for file in self.opened if file not in self.indexes),
            beside=tuple(name for name in self.beside if name not in opened),
            folders=folders,
        )


def _union(mappings: Iterable[Mapping[str, object]]) -> Mapping[str, Any]:
    return MappingProxyType({key: value for each in mappings for key, value in each.items()})


def identify(file: DataFile) -> Format:
    """Return the format of `file`, or raise an error that says what it holds instead of weights."""
    head = bytes(file.read(0, 512))
    if not head:
        raise MaterializeError(
            f"{file.name} is empty (0 bytes): its download or save failed. Fetch it again."
        )
    # First, because the low bytes of a header's length can spell any short signature.
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "torch"
    if head.startswith(b"GGUF"):
        return "gguf"
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") and any(head[2:8]):
        return "legacy"
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    if text.startswith("{") and "\0" not in text:
        return "index"
    # A damaged length, or space before the header: the parser has the better message for those.
    starts_as_text = all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head[:8])
    if head[8:].lstrip().startswith(b"{") and not starts_as_text:
        return "safetensors"
    raise MaterializeError(f"{file.name} is {_describe(file, head, text)}")


def _describe(file: DataFile, head: bytes, text: str) -> str:
    for signature, description in _FOREIGN:
        if head.startswith(signature) or text.encode().startswith(signature):
            return description
    if text.startswith("<") and text[1:2].isascii() and "\0" not in text:
        return (
            "an HTML page, not weights: the download saved a web page, such as a login or an "
            "error. Download the file itself (on Hugging Face, /resolve/ rather than /blob/)."
        )
    for ending, description in _FOREIGN_ENDINGS.items():
        if file.path.endswith(ending):
            return f"{description}, not a safetensors or torch file. {_CONVERT}"
    if len(head) < 10:
        return f"truncated: it has only {len(head)} bytes. Download or copy it again."
    if not any(head):
        return "all zeros at its start: its download never finished. Fetch it again."
    if all(c.isprintable() or c.isspace() for c in text) and "\ufffd" not in text[:-1]:
        return f"text, not weights. It starts {text[:60]!r}. Download the file again."
    return (
        f"not a safetensors file, a torch file or an index: it starts with {head[:12]!r}. "
        "If it should be one, it is damaged; download it again."
    )

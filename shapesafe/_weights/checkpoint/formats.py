"""Tells what a file is from its first bytes, whatever its name."""

import json
from typing import Literal

from ..errors import MaterializeError
from .contents import DataFile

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


def identify(file: DataFile) -> Format:
    """The format of `file`; an error that says what it is if it holds no weights."""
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

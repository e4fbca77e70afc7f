"""Writes checkpoint files byte by byte."""

import json
import struct

import pytest

from shapesafe._weights.checkpoint.sources import open_checkpoint
from shapesafe._weights.errors import MaterializeError


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def gguf_bytes():
    """A 4 x 64 tensor in Q8_0, and 8 values in F32."""

    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 3)
    header += string("general.architecture") + struct.pack("<I", 8) + string("flux")
    header += string("tokens") + struct.pack("<IIQ", 9, 8, 2) + string("a") + string("bc")
    header += string("general.alignment") + struct.pack("<II", 4, 16)
    header += string("blk.0.weight") + struct.pack("<IQQIQ", 2, 64, 4, 8, 0)
    header += string("blk.0.bias") + struct.pack("<IQIQ", 1, 8, 0, 272)
    return header + bytes(-len(header) % 16 + 272 + 32)


def rewrite(path, content):
    path.unlink(missing_ok=True)  # Truncating it instead makes ext4 wait for the disk.
    path.write_bytes(content)


def shapes_in(source):
    with open_checkpoint(source) as checkpoint:
        return {key: entry.shape for key, entry in checkpoint.entries.items()}


def assert_refused(source, message):
    with pytest.raises(MaterializeError, match=message) as refusal:
        shapes_in(source)
    assert str(refusal.value).isprintable()

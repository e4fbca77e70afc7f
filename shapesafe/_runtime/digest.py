"""Tells one state of the sources from another. setup.py runs this file too."""

import zlib
from pathlib import Path


def sources_digest(folder: Path) -> str:
    """Return a checksum of a folder's sources, which shows whether a build or a cache is stale."""
    digest = 0
    for path in sorted(folder.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp", ".cu", ".py"):
            digest = zlib.crc32(path.read_bytes(), digest)
    return f"{digest:08x}"

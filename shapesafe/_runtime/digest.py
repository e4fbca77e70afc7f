"""Tells one state of the C++ sources from another. setup.py runs this file too."""

import zlib
from pathlib import Path


def sources_digest(csrc: Path) -> str:
    """Return a checksum of the C++ sources, which shows whether a build is stale."""
    digest = 0
    for path in sorted(csrc.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp", ".cu"):
            digest = zlib.crc32(path.read_bytes(), digest)
    return f"{digest:08x}"

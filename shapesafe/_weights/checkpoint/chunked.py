"""Reads a `torch.distributed.checkpoint` folder: `.metadata`, and the ranks' files of chunks.

Each chunk is a box of its tensor, saved by `torch.save` at some place in a rank's file.
"""

import functools
import io
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ..._runtime.text import printable
from ..errors import MaterializeError
from .contents import Assembly, ByteRun, Checkpoint, DataFile, Entry, Unreadable, runs_of_box
from .folders import shard_paths
from .pickles import BUILDERS, MAX_BYTES, StoredTensor, Unpickler, as_shape, as_sizes, dtype_of
from .torch_file import Archive, PickleAdapter, Window, blamed_on_damage

MAX_CHUNKS = 200_000  # A pickle can list one chunk many times, at no cost in steps.
_KIND = "distributed checkpoint"

Box = tuple[tuple[int, ...], tuple[int, ...]]  # A chunk's corner and its shape.


def read_chunked(metadata: DataFile, open_file: Callable[[str], DataFile]) -> Checkpoint:
    """Return the entries that `.metadata` lists, each assembled from its chunks."""
    entries, extras, chunks_left = {}, {}, MAX_CHUNKS
    with blamed_on_damage(metadata, _KIND):
        if metadata.size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        fields = Unpickler(BUILDERS).load(io.BytesIO(metadata.read(0, metadata.size))).state
        places = [(index.state, place.state) for index, place in fields["storage_data"].items()]
        names = list(dict.fromkeys(_text(place["relative_path"]) for _, place in places))
        files = dict(zip(names, map(open_file, shard_paths(metadata, names)), strict=True))
        windows = {_name_of(index): _window(files, place) for index, place in places}
        for key, item in fields["state_dict_metadata"].items():
            if item.name.endswith(".TensorStorageMetadata"):
                if (chunks_left := chunks_left - len(item.state["chunks"])) < 0:
                    raise ValueError(f"it lists more than {MAX_CHUNKS:,} chunks")
                entries[key] = _entry(_text(key), item.state, windows)
            elif _text(key).endswith("_extra_state"):
                archive = Archive(windows[key, ""], is_zip=True)
                extras[key] = PickleAdapter(archive).adapt(key, archive.value)
            else:
                extras[key] = Unreadable("a value that is no tensor")
    return Checkpoint(metadata.name, ("torch (distributed)",), entries, extras)


def _text(value: object) -> str:
    if type(value) is not str or len(value) > 4096:
        raise ValueError("a name is no text, or is too long")
    return value


def _name_of(index: dict[str, object]) -> tuple[str, str]:
    """Return a chunk's key and corner. The corner is text, whose hash no file can choose."""
    corner = index.get("offset")
    return _text(index["fqn"]), "" if corner is None else str(as_sizes(corner))


def _window(files: dict[str, DataFile], place: dict[str, Any]) -> Window:
    file = files[place["relative_path"]]
    start, size = as_sizes([place["offset"], place["length"]])
    if place.get("transform_descriptors"):
        raise MaterializeError(
            f"{file.name} was saved with an extension, such as compression. Load it with "
            "torch.distributed.checkpoint, and save it without one."
        )
    if start + size > file.size:
        raise MaterializeError(
            f"{file.name} is truncated: it has {file.size:,} bytes, and .metadata needs "
            f"{start + size:,}. Copy it again."
        )
    return Window(file, start, size)


def _entry(key: str, fields: dict[str, Any], windows: dict[tuple[str, str], Window]) -> Entry:
    properties, shape = fields["properties"].state, as_shape(fields["size"])
    dtype = dtype_of(properties["dtype"] if type(properties) is dict else properties[0])
    if dtype is None:
        raise ValueError(f"'{key}' has no dtype")
    boxes = [(as_sizes(c.state["offsets"]), as_shape(c.state["sizes"])) for c in fields["chunks"]]
    boxes = [(corner, sizes) for corner, sizes in boxes if 0 not in sizes]
    if not _tiles(shape, boxes):
        raise ValueError(f"the chunks of '{key}' leave a gap, or overlap")
    chunks = [((corner, sizes), windows[key, str(corner)]) for corner, sizes in boxes]
    if any(math.prod(sizes) * dtype.itemsize > window.size for (_, sizes), window in chunks):
        raise ValueError(f"a chunk of '{key}' is larger than its place")
    files = tuple(dict.fromkeys(window.file for _, window in chunks))
    runs = functools.partial(_runs, key, shape, dtype, chunks)
    return Entry(shape, dtype, assembly=Assembly(runs, files))


def _tiles(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    """Return True if the boxes cover `shape` with no gap or overlap.

    Boxes tile a shape just if their corners, with alternating signs, add up to its own.
    """
    if any(len(corner) != len(shape) or len(sizes) != len(shape) for corner, sizes in boxes):
        return False
    whole = ((0,) * len(shape), shape)
    cut = [a for a in range(len(shape)) if any((c[a], s[a]) != (0, shape[a]) for c, s in boxes)]
    if 0 in shape or len(cut) > 4:
        return 0 in shape and not boxes
    total: Counter[str] = Counter()
    for weight, (corner, sizes) in [(-1, whole), *((1, box) for box in boxes)]:
        points = [("", weight)]
        for a in cut:
            ends = (corner[a], 1), (corner[a] + sizes[a], -1)
            points = [(f"{point} {end}", w * sign) for point, w in points for end, sign in ends]
        for point, w in points:
            total[point] += w
    return not any(total.values())


def _runs(
    key: str, shape: tuple[int, ...], dtype: torch.dtype, chunks: list[tuple[Box, Window]]
) -> list[ByteRun]:
    runs = []
    for (corner, sizes), window in chunks:
        with blamed_on_damage(window.file, _KIND):
            archive = Archive(window, is_zip=True)
            saved = archive.value
            if type(saved) is not StoredTensor or (saved.shape, saved.dtype) != (sizes, dtype):
                raise ValueError(f"a chunk of '{printable(key)}' is not what .metadata says")
        entry = archive.entry(saved)
        starts, length = runs_of_box(shape, tuple(zip(corner, sizes, strict=True)))
        runs += [ByteRun(start, length, entry, row * length) for row, start in enumerate(starts)]
    return sorted(runs, key=lambda run: run.start)

"""Finds the files of a checkpoint, from a folder or an index."""

import json
import ntpath
import os
import re
from typing import Any

from ..errors import MaterializeError
from .contents import DataFile
from .text import printable, some

MAX_JSON_BYTES = 64 << 20
# Each of these costs the JSON parser some 70 bytes of memory for two or three of text.
MAX_JSON_CONTAINERS = 100_000
MAX_JSON_ITEMS = 1_000_000

_USUAL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
_SAFE_ENDINGS = (".safetensors", ".sft")
_TORCH_ENDINGS = (".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states")


def files_in_folder(folder: str) -> list[str]:
    """The one set of weights in `folder`: safetensors if it has any, else torch files."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    chosen = _choose(folder, names)
    if chosen:
        return [os.path.join(folder, name) for name in chosen]
    parts = [name for name in names if _holds_weights(os.path.join(folder, name))]
    if parts:
        raise MaterializeError(
            f"{printable(folder)} has no weights of its own, but its subfolders do: "
            f"{some(parts, 8)}. Pass the one that you mean."
        )
    raise MaterializeError(
        f"{printable(folder)} has no safetensors file, torch file or index. "
        + (f"It holds {some(names, 8)}." if names else "It is empty.")
    )


def _choose(folder: str, names: list[str]) -> list[str]:
    for endings in (_SAFE_ENDINGS, _TORCH_ENDINGS, (".gguf",)):
        for stem in _USUAL_STEMS:
            for name in (stem + endings[0], f"{stem}{endings[0]}.index.json"):
                if name in names:
                    return [name]
        indexes = [n for n in names if n.endswith(".json") and f"{endings[0]}.index." in n]
        if len(indexes) > 1:
            raise MaterializeError(
                f"{printable(folder)} has several indexes: {some(indexes)}. "
                "Pass the one that you mean."
            )
        files = [n for n in names if n.endswith(endings) and not n.startswith(_TRAINER_STATE)]
        if indexes or files:
            return indexes or _complete(folder, files)
    return []


def _holds_weights(path: str) -> bool:
    try:
        return any(name.endswith(_SAFE_ENDINGS + _TORCH_ENDINGS) for name in os.listdir(path))
    except OSError:
        return False


def _complete(folder: str, names: list[str]) -> list[str]:
    """`names`, if no numbered shard is absent from them."""
    sets: dict[tuple[str, str, str], set[int]] = {}
    for name in names:
        if numbered := re.fullmatch(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})(\..*)", name):
            stem, number, total, ending = numbered.groups()
            sets.setdefault((stem, total, ending), set()).add(int(number))
    for (stem, total, ending), numbers in sets.items():
        if len(numbers) < int(total):
            first = 0 if 0 in numbers else 1
            absent = [n for n in range(first, first + int(total)) if n not in numbers]
            raise _missing(folder, [f"{stem}-{n:0{len(total)}}-of-{total}{ending}" for n in absent])
    return names


def _missing(where: str, names: list[str]) -> MaterializeError:
    return MaterializeError(
        f"{printable(where)} is missing {'a shard' if len(names) == 1 else 'shards'}: "
        f"{some(names)}. The download is incomplete; fetch the rest into the same folder."
    )


def read_json(file: DataFile) -> Any:
    """The value in a JSON file of bounded size, in any encoding that Windows may have given it."""
    if file.size > MAX_JSON_BYTES:
        raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MB")
    text = file.read(0, file.size)
    containers = text.count(b"[") + text.count(b"{")
    if containers > MAX_JSON_CONTAINERS or text.count(b",") > MAX_JSON_ITEMS:
        raise ValueError("it has too many items")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def read_index(file: DataFile) -> dict[str, list[str]]:
    """The path of each shard that an index names, with the keys that it should hold."""
    try:
        index = read_json(file)
    except ValueError as error:
        raise MaterializeError(
            f"{file.name} is not a readable index: {printable(error)}. It is truncated, or "
            "was edited into invalid JSON; mend it or download it again."
        ) from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(weight_map, dict) and weight_map):
        raise MaterializeError(
            f"{file.name} is JSON with no weight_map, so it is not a checkpoint's index. "
            "Pass the weights file, its .index.json, or their folder."
        )
    keys_by_name: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str):
            raise MaterializeError(
                f"{file.name} is a damaged index: it gives no file name for '{printable(key)}'."
            )
        keys_by_name.setdefault(name, []).append(key)
    shards: dict[str, list[str]] = {}
    for name, keys in keys_by_name.items():
        shards.setdefault(_shard_path(file, name), []).extend(keys)
    absent = [os.path.basename(path) for path in shards if not os.path.isfile(path)]
    if absent:
        raise _missing(file.path, sorted(absent))
    return dict(sorted(shards.items()))


def _shard_path(index: DataFile, name: str) -> str:
    folder = os.path.dirname(index.path)
    parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
    escapes = ".." in parts or "" in parts[:1] or ntpath.splitdrive(name)[0] or "\0" in name
    path = os.path.join(folder, *parts)
    if escapes or not name.isprintable() or not _stays_inside(index, path):
        raise MaterializeError(
            f"{index.name} points outside its folder, at '{printable(name)}'. An index may only "
            "name files beside or below it. If you trust that file, pass the shards as a list."
        )
    return path


def _stays_inside(index: DataFile, path: str) -> bool:
    """Whether `path`, with its links followed, is in the index's folder or in the same store.

    A download cache links every file of a snapshot, the index included, into one folder of blobs.
    """
    target = os.path.realpath(path)
    folder = os.path.realpath(os.path.dirname(index.path))
    roots = [folder, os.path.dirname(os.path.realpath(index.path))]
    repository, snapshots, _ = folder.rpartition(f"{os.sep}snapshots{os.sep}")
    if snapshots:
        blobs = os.path.join(repository, "blobs")
        roots += [blobs, os.path.join(os.path.dirname(repository), "blobs")]
    return any(target.startswith(os.path.join(root, "")) for root in roots)

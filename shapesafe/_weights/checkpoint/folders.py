"""Finds the files of a checkpoint, from a folder or an index."""

import json
import ntpath
import os
import re

from ..._runtime.text import printable, some
from ..errors import MaterializeError
from ..names import grouped
from .contents import DataFile

MAX_JSON_BYTES = 64 << 20
# Each of these costs the JSON parser some 70 bytes of memory for two or three of text.
MAX_JSON_CONTAINERS = 100_000
MAX_JSON_ITEMS = 1_000_000

CONFIG, CHUNKED = "config.json", ".metadata"
GENERATION_CONFIG, QUANT_CONFIG = "generation_config.json", "hf_quant_config.json"

_USUAL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
_SAFE_ENDINGS = (".safetensors", ".sft")
_TORCH_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
_TRAINER_STATE = (
    "training_args",
    "optimizer",
    "scheduler",
    "scaler",
    "rng_state",
    "random_states",
    "sampler",
    "trainer_state",
)
_ADAPTERS = ("adapter_model", "pytorch_lora_weights")
# Mistral publishes the same weights twice, once under this name.
_SAME_MODEL = (*_USUAL_STEMS, "consolidated")


def files_in_folder(folder: str) -> tuple[list[str], list[str]]:
    """Return the paths of the one set of weights in `folder`, and the names of other models."""
    names = sorted(os.listdir(folder))
    config = config_for_choosing(folder)
    if chosen := choose_files(folder, names, config):
        return [os.path.join(folder, name) for name in chosen], others_beside(names, chosen, config)
    names = [name for name in names if not name.startswith(".")]
    parts = [name for name in names if _holds_weights(os.path.join(folder, name))]
    if parts:
        raise MaterializeError(
            f"{printable(folder)} has no weights of its own, but its subfolders do: "
            f"{some(parts, 8)}. Pass the one that you mean."
        )
    if any(name.endswith(".distcp") for name in names):
        raise _missing(folder, [CHUNKED])
    raise MaterializeError(
        f"{printable(folder)} has no safetensors file, torch file or index. "
        + (f"It holds {some(names, 8)}." if names else "It is empty.")
    )


def choose_files(folder: str, names: list[str], config: dict[str, object]) -> list[str]:
    """Return the names of the files that the model's library would load, if it would load any."""
    if isinstance(named := config.get("transformers_weights"), str):
        if named not in names:
            raise _missing(folder, [named])
        return [named]
    is_chunked = CHUNKED in names and any(name.endswith(".distcp") for name in names)
    names = [name for name in names if not name.startswith((".", *_TRAINER_STATE))]
    usual = [name for name in names if not name.startswith(_ADAPTERS)]
    defaults = [name for name in usual if not _is_variant(name)]
    chosen = _choose(folder, defaults, usual_only=is_chunked)
    if not chosen and is_chunked:
        return [CHUNKED]
    return chosen or _choose(folder, usual) or _choose(folder, names)


def _is_variant(name: str) -> bool:
    """Return True for a name like `model.fp16.safetensors` or `model.bin.index.fp16.json`."""
    stem, *rest = name.split(".")
    return stem in _USUAL_STEMS and len([x for x in rest if x not in ("index", "json", "tar")]) > 1


def _choose(folder: str, names: list[str], usual_only: bool = False) -> list[str]:
    for endings in (_SAFE_ENDINGS, _TORCH_ENDINGS, (".gguf",)):
        for stem in _USUAL_STEMS:
            pair = [stem + endings[0], f"{stem}{endings[0]}.index.json"]
            # Diffusers looks for the index first, and transformers for the single file.
            for name in reversed(pair) if stem.startswith("diffusion") else pair:
                if name in names:
                    return [name]
        if usual_only:
            continue
        indexes = [n for n in names if n.endswith(".json") and f"{endings[0]}.index." in n]
        if len(indexes) > 1:
            raise MaterializeError(
                f"{printable(folder)} has several indexes: {some(indexes)}. "
                "Pass the one that you mean."
            )
        files = [name for name in names if name.endswith(endings)]
        if indexes or files:
            return indexes or _complete(folder, files)
    return []


def others_beside(names: list[str], chosen: list[str], config: dict[str, object]) -> list[str]:
    """Return the adapters, and the other files that may be the weights that were meant."""

    def stem(name: str) -> str:
        return re.sub(r"([-_]\d+-of-\d+)?\..*", "", name).replace("pytorch_model", "model")

    is_safe = any(ending in name for name in chosen for ending in _SAFE_ENDINGS)
    # Beside a file with its library's usual name, those of another format are not rivals.
    usual = set(map(stem, _SAME_MODEL))
    is_usual = all(stem(name) in usual for name in chosen)
    is_usual = is_usual or chosen in ([CHUNKED], [config.get("transformers_weights")])
    same = {*map(stem, chosen), ""}
    return [
        name
        for name in names
        if name.endswith(_SAFE_ENDINGS + _TORCH_ENDINGS)
        and stem(name) not in same
        and not name.startswith((*_TRAINER_STATE, "tokenizer"))
        and not (is_usual and stem(name) in usual)
        and (name.startswith(_ADAPTERS) or name.endswith(_SAFE_ENDINGS) == is_safe or not is_usual)
    ]


def read_config(folder: str, name: str = CONFIG) -> dict[str, object]:
    """Return a config's settings, which are none if the folder has no such file."""
    path = os.path.join(folder, name)
    if not os.path.lexists(path):
        return {}
    try:
        if not os.path.isfile(path):  # Opening a pipe would block.
            raise ValueError("it is not a file")
        with DataFile(path) as file:
            if not isinstance(config := read_json(file), dict):
                raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        raise MaterializeError(
            f"{printable(path)} cannot be read: {printable(error)}. Fix it, or download it again."
        ) from None
    return config


def config_for_choosing(folder: str) -> dict[str, object]:
    """Return the config, or nothing for a broken one that does not name the weights file."""
    try:
        return read_config(folder)
    except MaterializeError:
        path = os.path.join(folder, CONFIG)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with DataFile(path) as file:
                if b"transformers_weights" in file.read(0, MAX_JSON_BYTES).replace(b"\0", b""):
                    raise
        return {}


def _holds_weights(path: str) -> bool:
    try:
        return any(name.endswith(_SAFE_ENDINGS + _TORCH_ENDINGS) for name in os.listdir(path))
    except OSError:
        return False


def _complete(folder: str, names: list[str]) -> list[str]:
    """Return `names`, or raise if a numbered shard is absent from them."""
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


def read_json(file: DataFile) -> object:
    """Return the value in a JSON file of bounded size, in any encoding that Windows writes."""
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
    """Return the path of each shard that an index names, with the keys that it should hold."""
    keys_by_name = names_in_index(file)
    shards: dict[str, list[str]] = {}
    for name, path in zip(keys_by_name, shard_paths(file, list(keys_by_name)), strict=True):
        shards.setdefault(path, []).extend(keys_by_name[name])
    return dict(sorted(shards.items()))


def names_in_index(file: DataFile) -> dict[str, list[str]]:
    """Return the keys that an index lists, by the name of their shard."""
    try:
        index = read_json(file)
    except ValueError as error:
        raise MaterializeError(
            f"{file.name} is not a readable index: {printable(error)}. It is truncated, or "
            "was edited into invalid JSON; fix it or download it again."
        ) from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(weight_map, dict) and weight_map):
        raise MaterializeError(
            f"{file.name} is JSON with no weight_map, so it is not a checkpoint's index. "
            "Pass the weights file, its .index.json, or their folder."
        )
    for key, name in weight_map.items():
        if not isinstance(name, str):
            raise MaterializeError(
                f"{file.name} is a damaged index: it gives no file name for '{printable(key)}'."
            )
    return grouped(weight_map, weight_map.__getitem__)


def shard_paths(index: DataFile, names: list[str]) -> list[str]:
    """Return these shards' paths. Raise if one is absent, or is outside the index's folder."""
    paths = [_shard_path(index, name) for name in names]
    if absent := {os.path.basename(path) for path in paths if not os.path.isfile(path)}:
        raise _missing(index.path, sorted(absent))
    return paths


def _shard_path(index: DataFile, name: str) -> str:
    folder = os.path.dirname(index.path)
    parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
    escapes = ".." in parts or "" in parts[:1] or ntpath.splitdrive(name)[0]
    path = os.path.join(folder, *parts)
    is_garbled = re.search(r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]", name)
    if escapes or is_garbled or not _stays_inside(index, path):
        raise MaterializeError(
            f"{index.name} points outside its folder, at '{printable(name)}'. An index may only "
            "name files beside or below it. If you trust that file, pass the shards as a list."
        )
    return path


def _stays_inside(index: DataFile, path: str) -> bool:
    """Return True if `path`, with links followed, is in the index's folder or the same store.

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

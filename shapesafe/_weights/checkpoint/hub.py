"""Fetches the files of an `hf://` source into the cache of `huggingface_hub`."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from ..._runtime.text import printable, some
from ..errors import MaterializeError
from .contents import DataFile
from .folders import (
    CONFIG,
    GENERATION_CONFIG,
    QUANT_CONFIG,
    choose_files,
    config_for_choosing,
    names_in_index,
    others_beside,
    shard_paths,
)

_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")
_PATIENCE_SECONDS = 10  # As long as `hf_hub_download` waits before it uses the cache.


def download(source: str) -> tuple[list[str], list[str]]:
    """Fetch a source, and return the paths to open and the names of other weights beside them."""
    found, name = _ADDRESS.fullmatch(source.rstrip("/")), printable(source)
    if found is None or ".." in source.split("/"):
        raise MaterializeError(f"{name} is not of the form hf://org/name[@revision][/subfolder].")
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise MaterializeError(
            f"{name} needs huggingface_hub, which is not installed. Run: pip install "
            f"huggingface_hub"
        ) from error
    repository, revision, inside = found[1], found[2] and unquote(found[2]), found[3] or ""
    try:
        root = _cached_snapshot(hub, repository, revision)
        if root is not None and not _is_answering(hub, repository, revision):
            files = (os.path.join(at, each) for at, _, names in os.walk(root) for each in names)
            paths = [os.path.relpath(file, root).replace(os.sep, "/") for file in files]
            with suppress(MaterializeError):  # The cache has only a part, so keep asking the Hub.
                return _fetch(name, inside, paths, partial(os.path.join, root))
        paths = list(hub.list_repo_files(repository, revision=revision))
        get = partial(hub.hf_hub_download, repository, revision=revision)
        return _fetch(name, inside, paths, lambda path: str(get(path)))
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # Its HTTP library has classes of its own, which differ by version.
        raise MaterializeError(f"{name} {_explain(error, revision)}") from error


def _cached_snapshot(hub: ModuleType, repository: str, revision: str | None) -> str | None:
    """Return the revision's folder in the cache, if it has one."""
    if isinstance(config := hub.try_to_load_from_cache(repository, CONFIG, revision=revision), str):
        return os.path.dirname(config)
    with suppress(OSError):
        options: Any = {"revision": revision, "local_files_only": True, "allow_patterns": []}
        return str(hub.snapshot_download(repository, **options))
    return None


def _is_answering(hub: ModuleType, repository: str, revision: str | None) -> bool:
    """Ask once. Listing the files would try again for half a minute."""
    with suppress(Exception):
        hub.model_info(repository, revision=revision, timeout=_PATIENCE_SECONDS)
        return True
    return False


def _fetch(
    source: str, inside: str, paths: list[str], get: Callable[[str], str]
) -> tuple[list[str], list[str]]:
    """Get the configs and the one set of weights at `inside`, of the repository's `paths`."""
    folder = posixpath.dirname(inside) if inside in paths else inside
    names = sorted(posixpath.basename(p) for p in paths if posixpath.dirname(p) == folder)
    wanted = [name for name in (CONFIG, GENERATION_CONFIG, QUANT_CONFIG) if name in names]
    configs = [get(posixpath.join(folder, name)) for name in wanted]
    if inside in paths:
        chosen, others = [posixpath.basename(inside)], []
    else:
        config = config_for_choosing(os.path.dirname(configs[0])) if configs else {}
        chosen = choose_files(source, names, config)
        others = others_beside(names, chosen, config)
    if not chosen:
        folders = sorted({posixpath.dirname(path) for path in paths} - {"", folder})
        raise MaterializeError(
            f"{source} has no safetensors file, torch file or index. It holds "
            f"{some(names, 8) or 'nothing'}. The repository's subfolders are "
            f"{some(folders, 8) or 'none'}."
        )
    fetched = [get(posixpath.join(folder, name)) for name in chosen]
    for path in [path for path in fetched if path.endswith(".json")]:
        with DataFile(path) as index:
            shards = list(names_in_index(index))
            for shard in shards:
                if posixpath.join(folder, shard) in paths:
                    get(posixpath.join(folder, shard))
            shard_paths(index, shards)  # It raises if one is missing.
    return fetched, others


def _explain(error: Exception, revision: str | None) -> str:
    reason = printable(str(error).strip().partition("\n")[0], 160)
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if re.search("Connect|Timeout|Offline|Transport|LocalEntryNotFound", kinds):
        return (
            f"is not in the cache, and the network or the Hub cannot be reached ({reason}). "
            "Connect, or pass a local folder."
        )
    if "GatedRepo" in kinds:
        return "is gated. Accept its terms on its page, and log in with `hf auth login`."
    if "RevisionNotFound" in kinds:
        return f"has no revision '{printable(revision)}'. Name a branch, a tag or a commit."
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "was not found on the Hub. Check its name. For a private one, run `hf auth login`."
    return f"could not be downloaded: {type(error).__name__}: {reason}"

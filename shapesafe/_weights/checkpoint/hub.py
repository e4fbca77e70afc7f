"""Fetches the files of an `hf://` source into the cache of `huggingface_hub`."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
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
    repository = _Repository(hub, found[1], found[2] and unquote(found[2]))
    try:
        return repository.fetch(name, found[3] or "")
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # Its HTTP library has classes of its own, which differ by version.
        raise MaterializeError(f"{name} {_explain(error, repository.revision)}") from error


class _Repository:
    def __init__(self, hub: Any, name: str, revision: str | None) -> None:
        self.hub, self.name, self.revision = hub, name, revision

    def fetch(self, source: str, inside: str) -> tuple[list[str], list[str]]:
        if (root := self._snapshot()) is not None and not self._is_answering():
            found = (os.path.join(at, name) for at, _, names in os.walk(root) for name in names)
            paths = [os.path.relpath(path, root).replace(os.sep, "/") for path in found]
            with suppress(MaterializeError):  # The cache has only a part, so keep asking the Hub.
                return _fetch(source, inside, paths, lambda path: os.path.join(root, path))
        paths = list(self.hub.list_repo_files(self.name, revision=self.revision))
        return _fetch(source, inside, paths, self._download)

    def _snapshot(self) -> str | None:
        """Return the revision's folder in the cache, if it has one."""
        config = self.hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
        if isinstance(config, str):
            return os.path.dirname(config)
        options: Any = {"revision": self.revision, "local_files_only": True, "allow_patterns": []}
        try:
            return str(self.hub.snapshot_download(self.name, **options))
        except OSError:
            return None

    def _is_answering(self) -> bool:
        """Ask once. Listing the files would try again for half a minute."""
        try:
            self.hub.model_info(self.name, revision=self.revision, timeout=_PATIENCE_SECONDS)
        except Exception:
            return False
        return True

    def _download(self, path: str) -> str:
        return str(self.hub.hf_hub_download(self.name, path, revision=self.revision))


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


def _kinds(error: Exception) -> str:
    return " ".join(kind.__name__ for kind in type(error).__mro__)


def _is_unreachable(error: Exception) -> bool:
    return bool(re.search("Connect|Timeout|Offline|Transport|LocalEntryNotFound", _kinds(error)))


def _explain(error: Exception, revision: str | None) -> str:
    reason = printable(str(error).strip().partition("\n")[0], 160)
    if _is_unreachable(error):
        return (
            f"is not in the cache, and the network or the Hub cannot be reached ({reason}). "
            "Connect, or pass a local folder."
        )
    if "GatedRepo" in _kinds(error):
        return "is gated. Accept its terms on its page, and log in with `hf auth login`."
    if "RevisionNotFound" in _kinds(error):
        return f"has no revision '{printable(revision)}'. Name a branch, a tag or a commit."
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "was not found on the Hub. Check its name. For a private one, run `hf auth login`."
    return f"could not be downloaded: {type(error).__name__}: {reason}"

"""Fetches the files of an `hf://` source into the cache of `huggingface_hub`."""

import os
import posixpath
import re
from typing import Any
from urllib.parse import unquote

from ..errors import MaterializeError
from .contents import DataFile
from .folders import CONFIG, choose_files, names_in_index, others_beside, read_config
from .text import printable, some

_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


def download(source: str) -> tuple[list[str], list[str]]:
    """The paths to open, and the names of the other weights that lie beside them."""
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
        paths = self._paths()
        folder = posixpath.dirname(inside) if inside in paths else inside
        names = sorted(posixpath.basename(p) for p in paths if posixpath.dirname(p) == folder)
        config = read_config(os.path.dirname(self._get(folder, CONFIG))) if CONFIG in names else {}
        if inside in paths:
            chosen, others = [posixpath.basename(inside)], []
        else:
            chosen = choose_files(source, names, config)
            others = others_beside(names, chosen)
        if not chosen:
            folders = sorted({posixpath.dirname(path) for path in paths} - {"", folder})
            raise MaterializeError(
                f"{source} has no safetensors file, torch file or index. It holds "
                f"{some(names, 8) or 'nothing'}. The repository's subfolders are "
                f"{some(folders, 8) or 'none'}."
            )
        fetched = [self._get(folder, name) for name in chosen]
        for path in [path for path in fetched if path.endswith(".json")]:
            with DataFile(path) as index:
                for shard in names_in_index(index):
                    if posixpath.join(folder, shard) in paths:
                        self._get(folder, shard)
        return fetched, others

    def _paths(self) -> list[str]:
        """With no network, those that are in the cache."""
        try:
            return list(self.hub.list_repo_files(self.name, revision=self.revision))
        except Exception as error:
            if not _is_unreachable(error):
                raise
            config = self.hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
            root = os.path.dirname(config) if isinstance(config, str) else self._snapshot(error)
        found = (os.path.join(at, name) for at, _, names in os.walk(root) for name in names)
        return [os.path.relpath(path, root).replace(os.sep, "/") for path in found]

    def _snapshot(self, unreachable: Exception) -> str:
        try:
            options: Any = {
                "revision": self.revision,
                "local_files_only": True,
                "allow_patterns": [],
            }
            return str(self.hub.snapshot_download(self.name, **options))
        except OSError:
            raise unreachable from None

    def _get(self, folder: str, name: str) -> str:
        path = posixpath.join(folder, name)
        return str(self.hub.hf_hub_download(self.name, path, revision=self.revision))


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

"""Runs each task in a fresh process, forked from one that has done only the imports.

Importing torch takes longer than most loads. The server does no real work, so each child
starts as a new program would after its imports: no freed memory to reuse, and no thread pool.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import torch

from ...._runtime import extension

T = TypeVar("T")


class Server:
    """`imports` are modules, or "module:name" for a name that its module imports lazily."""

    def __init__(self, imports: Sequence[str]) -> None:
        # The child must find this copy of the package, installed or not.
        root = str(Path(__file__).parents[4])
        start = f"import sys; sys.path.append({root!r}); import {__name__} as s; s.serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, str(torch.get_num_threads()), *imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Asking the driver whether there is a GPU would make CUDA unusable after a fork.
            env={**os.environ, **_QUIET, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            start_new_session=True,
        )

    def call(self, function: Callable[..., T], *args: Any) -> T:
        tasks, answers = self._process.stdin, self._process.stdout
        assert tasks is not None and answers is not None
        try:
            pickle.dump(pickle.dumps((function, args)), tasks)
            tasks.flush()
            failure, result = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            failure = "its server ended"
        if failure:
            raise RuntimeError(f"A load of the benchmark failed: {failure}")
        return result

    def close(self) -> None:
        """End the server, and the load that it may be running."""
        with suppress(ProcessLookupError, BrokenPipeError), self._process:
            os.killpg(self._process.pid, signal.SIGKILL)


_QUIET = {
    "TQDM_DISABLE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def serve() -> None:
    threads, *imports = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    for target in imports:
        module, _, name = target.partition(":")
        getattr(importlib.import_module(module), name or "__name__")
    # Torch imports its compiler at the first random meta tensor. That is seconds of importing,
    # not of loading, and would be charged to every peer.
    torch.nn.Embedding(1, 1, device="meta").to_empty(device="cpu")
    # A child's first full collection would otherwise copy every page that holds an object.
    gc.freeze()
    while True:
        try:
            task = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        child = os.fork()
        if child == 0:
            _answer(task, int(threads), answers)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            pickle.dump((f"its process ended with status {status}", None), answers)


def _answer(task: bytes, threads: int, answers: IO[bytes]) -> NoReturn:
    # The server started no threads, so unlike most forked children this one may use them.
    extension._forked = False
    try:
        torch.set_num_threads(threads)
        function, args = pickle.loads(task)
        pickle.dump((None, function(*args)), answers)
    except BaseException:
        pickle.dump(("".join(traceback.format_exception_only(sys.exc_info()[1])), None), answers)
    finally:
        os._exit(0)

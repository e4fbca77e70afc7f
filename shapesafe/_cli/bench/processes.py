"""Runs tasks in other processes: in one that lasts, or each in a new one.

Importing torch takes longer than most of what is timed. So a new process is forked from a worker
that has done only the imports, and starts as a program would after its own: no freed memory to
reuse, and no thread pool.
"""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import torch

from ..._runtime import extension

T = TypeVar("T")

# Long enough for a virtual machine's host to take back free memory, as before a user's first call.
IDLE_SECONDS = 3

_SETTINGS = {
    "TQDM_DISABLE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # Asking the driver whether there is a GPU would make CUDA unusable after a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Worker:
    """Runs tasks in a process that has imported `imports`: modules, or "module:lazy_name"."""

    def __init__(self, imports: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        # The worker must find this copy of the package, installed or not.
        root = str(Path(__file__).parents[3])
        start = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as s; s.serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, str(torch.get_num_threads()), *imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_SETTINGS, **(variables or {})},
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a task in the worker itself. Never mix this with `call_in_new_process`."""
        return self._ask(False, function, args)

    def call_in_new_process(self, function: Callable[..., T], *args: Any) -> T:
        return self._ask(True, function, args)

    def _ask(self, forks: bool, function: Callable[..., T], args: Any) -> T:
        tasks, answers = self._process.stdin, self._process.stdout
        assert tasks is not None and answers is not None
        try:
            pickle.dump((forks, pickle.dumps((function, args))), tasks)
            tasks.flush()
            failure, result = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            failure = "its worker ended"
        if failure:
            raise RuntimeError(f"A process of the benchmark failed: {failure}")
        return result


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End a worker, and the task that it may be running."""
    with suppress(ProcessLookupError, BrokenPipeError), process:
        os.killpg(process.pid, signal.SIGKILL)


def serve() -> None:
    threads, *imports = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    for target in imports:
        module, _, name = target.partition(":")
        getattr(importlib.import_module(module), name or "__name__")
    # A child's first full collection would otherwise copy every page that holds an object.
    gc.freeze()
    while True:
        try:
            forks, task = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        if not forks:
            _answer(task, int(threads), answers)
        elif (child := os.fork()) == 0:
            _answer_and_exit(task, int(threads), answers)
        elif status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            pickle.dump((f"its process ended with status {status}", None), answers)


def _answer(task: bytes, threads: int, answers: IO[bytes]) -> None:
    try:
        torch.set_num_threads(threads)
        function, args = pickle.loads(task)
        pickle.dump((None, function(*args)), answers)
    except Exception as error:
        pickle.dump(("".join(traceback.format_exception_only(error)), None), answers)


def _answer_and_exit(task: bytes, threads: int, answers: IO[bytes]) -> NoReturn:
    # The worker started no threads, so unlike most forked children this one may use them.
    extension._forked = False
    try:
        _answer(task, threads, answers)
    finally:
        os._exit(0)

"""Adds the hooks of `shapesafe run` to each Python process, as it starts.

It notes what a later explanation needs, and imports neither torch nor shapesafe until there has
been a crash. No hook lies round the program's own code, where it would show in a traceback.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress

TYPE_CHECKING = False  # Importing typing would cost each process more than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_FOLDER = os.environ.get("SHAPESAFE_RUN_FOLDER", "")
_LONGEST_WAIT = 75  # Seconds, for another process's explanation.

_handled: list[BaseException | None] = [None]  # The error that was caught in order to exit.


def _call_first(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Make each call of a function first call `note`, with the calling frame and the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            note(sys._getframe(1), *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, noted)


def _note_exit(caller: Any, status: Any = None) -> None:
    """Keep the error of `except: sys.exit(1)`, as in torch's spawn and in Hydra."""
    if status and threading.current_thread() is threading.main_thread():
        _handled[0] = sys.exc_info()[1] or _handled[0]


def _note_printed(caller: Any, *args: Any, **kwargs: Any) -> None:
    """Keep the error that ends a process of multiprocessing."""
    if caller.f_code.co_name == "_bootstrap":
        _handled[0] = sys.exc_info()[1]


def _note_load(caller: Any, *args: Any, **kwargs: Any) -> None:
    """Record a `load_state_dict` that is returning, if it leaves tensors on the meta device."""
    if caller.f_code.co_name != "load_state_dict":
        return
    module, state = caller.f_locals["self"], caller.f_locals["state_dict"]
    if any(x.is_meta for x in (*module.parameters(), *module.buffers())):
        layouts = {key: (x.shape, x.dtype) for key, x in state.items() if hasattr(x, "dtype")}
        site = caller.f_back.f_code.co_filename, caller.f_back.f_lineno
        # As `RecordedLoad` in shapesafe/_explain/meta.py, which reads the list.
        load = weakref.ref(module), site, caller.f_locals["assign"], layouts
        vars(sys).setdefault("shapesafe_loads", []).append(load)


def _note_worker_error(caller: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Leave the error on torch's record of it, which keeps only its text."""
    error = sys.exc_info()[1]
    if error is None or "DataLoader worker" not in kwargs.get("where", ""):
        wrapper._shapesafe_error = error
    elif isinstance(error, RuntimeError):  # The record will be pickled, so it gets only words.
        from shapesafe._explain import crash, loader

        if loader.STACK_ERROR.search(str(error)):
            wrapper._shapesafe_finding = loader.examine_batch(crash.Crash(error))


def watch_torch() -> None:
    """Add the hooks on torch. Without one of these private names, explanations only say less."""
    with suppress(AttributeError):
        _call_first(sys.modules["torch._utils"].ExceptionWrapper, "__init__", _note_worker_error)
    with suppress(AttributeError):
        _call_first(sys.modules["torch.nn.modules.module"]._IncompatibleKeys, "__new__", _note_load)


class _TorchWatcher:
    """Adds the hooks once torch's own import has got far enough. It finds no module itself."""

    def find_spec(self, *args: Any) -> None:
        if hasattr(sys.modules.get("torch.nn.modules.module"), "Module"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            watch_torch()


def _shut_down(wait_for_threads: Callable[[], None]) -> None:
    """Explain the process's error. Its traceback has been printed, whichever hook printed it.

    A script may replace `sys.excepthook`. And `atexit` does not run in a forked process, or runs
    when no thread may start. Python calls `threading._shutdown` in every case.
    """
    error = getattr(sys, "last_value", None) or _handled[0]
    if not isinstance(error, Exception) or "torch" not in sys.modules or not os.path.isdir(_FOLDER):
        return wait_for_threads()
    # Torch imports these late, and they refuse to be imported once shutdown has begun.
    import concurrent.futures.process
    import concurrent.futures.thread  # noqa: F401

    wait_for_threads()
    with suppress(KeyboardInterrupt, OSError):
        _explain_once(error)


def _explain_once(error: Exception) -> None:
    """Write the explanation, unless another process does."""
    path, lock = (os.path.join(_FOLDER, name) for name in ("explanation", "lock"))
    # A rank that exited now would have its launcher kill the rank that is explaining.
    deadline = time.monotonic() + _LONGEST_WAIT
    while not _could_make(lock):
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)
    try:
        with open(path, "a", encoding="utf-8", errors="backslashreplace", buffering=1) as file:
            if not file.tell():
                _write_quietly(error, file)
    finally:
        os.rmdir(lock)


def _could_make(folder: str) -> bool:
    with suppress(FileExistsError):
        os.mkdir(folder)
        return True
    return False


def _write_quietly(error: Exception, file: Any) -> None:
    """Write each line as it is found, and drop whatever the model prints while it is replayed."""
    streams = [stream for stream in (sys.stdout, sys.stderr) if stream and not stream.closed]
    kept, null = [os.dup(1), os.dup(2)], os.open(os.devnull, os.O_WRONLY)

    def point_at(*targets: int) -> None:
        for stream in streams:
            stream.flush()
        for descriptor, target in enumerate(targets, 1):
            os.dup2(target, descriptor)

    point_at(null, null)
    try:
        from shapesafe._explain import stages

        for line in stages.within_time(stages.explain_error(error)):
            print(line, file=file)
    except Exception as failure:
        print(f"shapesafe could not explain this error: {failure!r:.300}", file=file)
    finally:
        point_at(*kept)


def _import_users_own() -> None:
    """Take this folder off the path, and import the sitecustomize that it was hiding."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _call_first(sys, "exit", _note_exit)
    _call_first(traceback, "print_exc", _note_printed)
    vars(threading)["_shutdown"] = functools.partial(_shut_down, vars(threading)["_shutdown"])
    sys.meta_path.insert(0, _TorchWatcher())
    _import_users_own()

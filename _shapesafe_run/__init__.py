"""Starts the `shapesafe` command, and carries out `shapesafe run`.

It lies outside the package, whose import would add torch's seconds to every run. It starts the
command with startup/sitecustomize.py on the path. A Python process that crashes leaves its
explanation in a folder, and it is printed here when the whole command has ended.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

USAGE = """usage: shapesafe run SCRIPT [ARGS]
       shapesafe run -m MODULE [ARGS]
       shapesafe run COMMAND [ARGS]    such as torchrun or accelerate launch

Run a program unchanged. If it crashes on sizes, a mask or meta tensors, say why.
"""

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS_SECONDS = 0.1


def main() -> int:
    """Run the `shapesafe` command."""
    if sys.argv[1:2] == ["run"]:
        return run(sys.argv[2:])
    from shapesafe._cli.main import main as other_commands

    return other_commands()


def run(words: Sequence[str]) -> int:
    """Run a command, print the explanation of its crash, and end as it ended."""
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE, end="")
        return 0
    try:
        command = _command_for(words[1:] if words[:1] == ["--"] else words)
        with tempfile.TemporaryDirectory(prefix="shapesafe-", ignore_cleanup_errors=True) as folder:
            status = _wait_for(command, _environment(folder))
            explanation = Path(folder, "explanation")
            if status and explanation.exists() and (text := explanation.read_text("utf-8")):
                print(f"\n{text}", end="", file=sys.stderr, flush=True)
    except OSError as error:
        print(f"shapesafe run: {error}", file=sys.stderr)
        return 127
    if status < 0:  # A signal ended it.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def _command_for(words: Sequence[str]) -> list[str]:
    """Return the command line that runs a script, a module or a command."""
    if not words or words == ["-m"]:
        raise FileNotFoundError("name a script or a command, as in: shapesafe run train.py")
    if words[0].startswith("-"):
        return [sys.executable, *words]
    # An environment that is not activated still has its own torchrun.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if not words[0].endswith(".py") and (program := shutil.which(words[0], path=path)):
        return [program, *words[1:]]
    if not os.path.exists(words[0]):
        raise FileNotFoundError(f"there is no script or command {words[0]!r}.")
    return ["sh" if words[0].endswith(".sh") else sys.executable, *words]


def _environment(folder: str) -> dict[str, str]:
    startup = str(Path(__file__).with_name("startup"))
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "SHAPESAFE_RUN_FOLDER": folder}


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Run the command, so that it gets each signal once, and return its status."""
    if os.name != "posix":
        child = subprocess.Popen(command, env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The console sends it to the child too.
        return child.wait()
    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_die_with_parent)
    witness = _new_witness()

    def relay(number: int, frame: object) -> None:
        nonlocal witness
        try:
            witness.wait(_WITNESS_SECONDS)
            witness = _new_witness()
        except subprocess.TimeoutExpired:
            child.send_signal(number)

    for name in _RELAYED:
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), relay)
    status = child.wait()
    witness.communicate()
    return status


def _new_witness() -> "subprocess.Popen[bytes]":
    """Start an idle process. A signal that kills it went to the whole group, as Ctrl-C does."""
    program = shutil.which("cat", path=os.defpath) or "cat"
    return subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _die_with_parent() -> None:
    """Have Linux kill the command if `shapesafe run` is killed, which no handler can relay."""
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)

"""`shapesafe run` changes nothing in a program, and explains its crash once, at the end."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.explain.scripts import FIXABLE, NETS
from tests.support.host_build import tool_environment

pytestmark = pytest.mark.slow
ENTRY = "import sys, _shapesafe_run; sys.exit(_shapesafe_run.main())"
RUN = [sys.executable, "-c", ENTRY, "run"]
CRASH = FIXABLE["a U-Net at 60x80"].code
FIX = "Fix: after the model is built, add shapesafe.patch(model)"


@pytest.fixture
def start(tmp_path):
    """Writes train.py, and starts a command beside it, in a process group of its own."""
    (tmp_path / "temporary").mkdir()

    def start(code, *command, **variables):
        (tmp_path / "train.py").write_text(code)
        env = tool_environment(TMPDIR=str(tmp_path / "temporary"), OMP_NUM_THREADS="1")
        env["PYTHONPATH"] += os.pathsep + str(tmp_path / "site")
        options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        # A shell's background job ignores Ctrl-C, and so would the command.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, cwd=tmp_path, env=env | variables, text=True, start_new_session=True, **options
        )

    return start


def outcome(process, typed=""):
    out, err = process.communicate(typed, timeout=240)
    return process.returncode, out, err


def assert_explained_once_at_the_end(process, last=FIX):
    status, _, err = outcome(process)
    assert status > 0 and err.count("\nCause: ") == 1, err
    assert err.rindex("Traceback") < err.index("\nCause: ") and last in err.splitlines()[-1], err


@pytest.mark.parametrize(
    "code",
    [
        "import sys; print(sys.argv, sys.path, input(), __name__); print('e', file=sys.stderr)",
        "import sys; sys.exit(3)",
        "import sys; sys.exit('words')",
        "def f(): raise KeyError('size')\nf()",
        "import os; os.kill(os.getpid(), 9)",
        "import multiprocessing as mp; p = mp.Process(target=len); p.start(); p.join()",
        "syntax error",
    ],
)
def test_a_program_with_no_crash_of_ours_ends_as_it_would_alone(code, start, tmp_path):
    alone = outcome(start(code, sys.executable, "train.py", "--help", "-x"), "typed")
    assert outcome(start(code, *RUN, "train.py", "--help", "-x"), "typed") == alone
    assert not [*(tmp_path / "temporary").iterdir()]


def test_it_imports_neither_torch_nor_shapesafe_into_any_process(start):
    code = "import sys; print({'torch', 'shapesafe'} & set(sys.modules))"
    launcher = f"import sys, _shapesafe_run; _shapesafe_run.main(); {code}"
    printed = outcome(start(code, sys.executable, "-c", launcher, "run", "-m", "train"))[1]
    assert printed == "set()\nset()\n"


def test_the_users_own_sitecustomize_still_runs(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = 7")
    process = start("import sitecustomize; print(sitecustomize.mine)", *RUN, "train.py")
    assert outcome(process) == (0, "7\n", "")


@pytest.mark.parametrize("words", [[], ["-m"], ["absent.py"], ["absent", "train.py"]])
def test_a_missing_script_or_command_is_one_clear_line(words, start):
    status, _, err = outcome(start("", *RUN, *words))
    assert status == 127 and re.fullmatch(r"shapesafe run: .*script or (a )?command.*\n", err)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_arrives_once_and_ends_it_as_it_would_alone(send, number, start):
    code = f"""
import os, signal, time
got = []
signal.signal({int(number)}, lambda *_: got.append(1))
print(flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.4)
print(len(got), flush=True)
signal.signal({int(number)}, signal.SIG_DFL)
os.kill(os.getpid(), {int(number)})
"""
    process = start(code, *RUN, "train.py")
    process.stdout.readline()
    time.sleep(0.1)
    send(process.pid, number)
    assert outcome(process) == (-number, "1\n", "")


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells a child of its parent's death"
)
def test_killing_it_kills_the_program(start):
    process = start("import time; print(flush=True); time.sleep(600)", *RUN, "train.py")
    process.stdout.readline()
    process.kill()
    assert outcome(process)[0] == -signal.SIGKILL  # It returns only when the options have closed.


def test_a_crash_keeps_its_output_and_traceback_and_is_explained_after_them(start):
    code = NETS.replace("x, skips =", "print('pass'); x, skips =") + CRASH
    processes = start(code, sys.executable, "train.py"), start(code, *RUN, "train.py")
    (status, out, err), (our_status, our_out, our_err) = map(outcome, processes)
    assert (our_status, our_out) == (status, out) == (1, "pass\n")
    assert our_err.startswith(f"{err}\ntorch.cat at train.py:15 got") and our_err.endswith(
        f"{FIX}\n"
    )


def test_two_ranks_of_torchrun_under_ddp(start):
    code = CRASH.replace(
        "# built",
        "torch.distributed.init_process_group('gloo')\n"
        "model = nn.parallel.DistributedDataParallel(model)",
    )
    torchrun = "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    assert_explained_once_at_the_end(start(NETS + code, *RUN, *torchrun, "train.py"))


def test_accelerate_launch(start):
    process = start(NETS + FIXABLE["a prefix"].code, *RUN, "accelerate", "launch", "train.py")
    assert_explained_once_at_the_end(process, "shapesafe.materialize(model, state)")


@pytest.mark.parametrize(
    "launch",
    [
        "torch.multiprocessing.spawn(main, nprocs=2)",
        "p = torch.multiprocessing.Process(target=main, args=(0,)); p.start(); p.join(); exit(1)",
    ],
)
def test_child_processes(launch, start):
    code = f"""
def main(rank):
    model, lengths = Tagger(), torch.tensor([9, 4, 6])
    model(tokens(lengths, 16), lengths)
if __name__ == "__main__":
    {launch}
"""
    assert_explained_once_at_the_end(start(NETS + code, *RUN, "train.py"), "length_mask")


def test_loader_workers_behind_a_shell_and_the_scripts_own_excepthook(start):
    code = "import sys, traceback; sys.excepthook = traceback.print_exception"
    code += NETS + FIXABLE["dicts of tokens, in a worker"].code
    process = start(code, *RUN, "sh", "-c", "python train.py; echo over >&2; exit 5")
    assert_explained_once_at_the_end(process, "padding.mask()")


def test_explain_in_an_ipython_kernel():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=tool_environment())
    try:
        cells = NETS, FIXABLE["a mask from a helper"].code, "import shapesafe"
        statuses = [client.execute_interactive(cell)["content"]["status"] for cell in cells]
        asked = {"text": "shapesafe.explain()"}
        reply = client.execute_interactive("", user_expressions=asked, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert statuses == ["ok", "error", "ok"]
    text = reply["content"]["user_expressions"]["text"]["data"]["text/plain"]
    assert "replace `make_mask(sizes)` with `shapesafe.length_mask(sizes, like=x" in text

"""The notebook runs as far as it can with no GPU, in a real kernel."""

import json
import shutil

import pytest

from tests.support.host_build import ROOT, run, tool_environment

pytestmark = pytest.mark.install

NOTEBOOK = json.loads((ROOT / "examples/test_your_gpu.ipynb").read_text())
SETTING, *CELLS = ["".join(x["source"]) for x in NOTEBOOK["cells"] if x["cell_type"] == "code"]


def run_cells(cells, folder):
    """Return the kernel's reply to the first cell that fails, or else to the last."""
    from jupyter_client.manager import start_new_kernel

    env = tool_environment(PYTHONPATH="", CUDA_VISIBLE_DEVICES="", PIP_NO_INDEX="1")
    manager, client = start_new_kernel(env=env, cwd=folder)
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=600)["content"]
            if reply["status"] != "ok":
                break
        return reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_from_a_git_url_it_saves_every_step_in_one_file(tmp_path):
    setting = SETTING.replace('""', repr(ROOT.as_uri()))
    assert run_cells([setting, *CELLS], tmp_path)["status"] == "ok"
    saved = json.loads((tmp_path / "shapesafe-clone/out/shapesafe-results.json").read_text())
    commit, tools, build, doctor, test, bench = saved["steps"]
    assert commit["output"].startswith(run(["git", "rev-parse", "HEAD"]).strip())
    assert tools["status"] == doctor["status"] == 0 and "cuda: no GPU" in doctor["output"]
    for step, target in (build, "build-gpu"), (test, "test-gpu"), (bench, "bench-gpu"):
        assert target in step["command"] and step["status"] and "needs a GPU" in step["output"]


def test_inside_a_clone_the_file_takes_in_the_timings(tmp_path):
    run(["git", "clone", "--quiet", ROOT, tmp_path])
    timings = ROOT / "tests/stored/bench_format_1.json"
    (tmp_path / "out/timings").mkdir(parents=True)
    shutil.copy(timings, tmp_path / "out/timings")
    assert run_cells([SETTING, CELLS[0]], tmp_path / "examples")["status"] == "ok"
    saved = json.loads((tmp_path / "out/shapesafe-results.json").read_text())
    assert saved["benchmarks"] == [json.loads(timings.read_text())]


def test_with_no_clone_it_asks_for_the_url(tmp_path):
    assert "Set GIT_URL" in run_cells([SETTING, *CELLS], tmp_path)["evalue"]

"""The harness, the stored runs and the bench command."""

import dataclasses
import json
import time

import pytest
import torch

import shapesafe
from shapesafe._cli.bench import command, stored, timing
from shapesafe._cli.bench.case import Case, Result, Settings, Timing, WrongResult
from shapesafe._cli.main import main
from tests.support.host_build import ROOT

CPU = Settings(torch.device("cpu"), quick=True)


def a_run(ours=1e-3, name="crop"):
    timings = [
        Timing.of("cpu", "ours", [ours * k for k in (0.98, 1, 1.02)], peak_bytes=64),
        Timing.of("eager", "peer", [3e-3]),
        Timing.of("compiled", "peer", [2e-3]),
    ]
    return stored.Run.now(CPU, [Result("align", "forward", name, 4096, timings)])


def saved(run, path):
    stored.save(run, path)
    return str(path)


def test_the_speedup_is_against_the_fastest_peer():
    (result,) = a_run().results
    assert result.speedup(result.timings[0]) == 2


def test_a_gpu_call_is_no_faster_than_its_host_time():
    ours, peer = Timing.of("cuda", "ours", [1e-6], host=2e-5), Timing.of("p", "peer", [4e-6], 1e-5)
    assert Result("align", "tiny", "crop", 0, [ours, peer]).speedup(ours) == 0.5


def test_a_wrong_result_or_a_backend_that_did_not_run_is_never_timed():
    x = torch.ones(3)
    with pytest.raises(WrongResult, match="cpu gave a wrong result"):
        timing.race(CPU, lambda: shapesafe.fit(x, 4), {"eager": lambda: torch.ones(4)})
    with pytest.raises(WrongResult, match="did not run"):
        timing.race(CPU, x.clone, {"eager": x.clone})


def test_a_peer_that_cannot_run_is_left_out_with_a_word(capsys):
    peers = {"eager": lambda: 1, "compiled": lambda: 1 / 0}
    timings = timing.race(CPU, lambda: 1, peers, launches_kernel=False, seconds=0)
    assert [t.name for t in timings] == ["cpu", "eager"]
    assert "Left out the compiled peer" in capsys.readouterr().err


def test_contenders_are_interleaved():
    order = []

    def contender(name):
        return lambda: (order.append(name), time.sleep(0.005), 0)[-1]

    timing.race(
        Settings(CPU.device),
        contender("a"),
        {"b": contender("b")},
        launches_kernel=False,
        seconds=0,
    )
    text = "".join(order)
    assert text.count("ab") + text.count("ba") >= 7


def test_a_case_that_does_not_fit_is_skipped_with_a_word():
    def exhaust():
        raise torch.OutOfMemoryError

    cases = [
        Case("huge", "g", 0, lambda: 1 / 0, needed_bytes=1 << 60),
        Case("late", "g", 0, exhaust),
    ]
    huge, late = command.measure([("align", case) for case in cases], CPU).results
    assert "GB of memory" in huge.skipped and late.skipped == "ran out of memory"


def test_a_wrong_result_fails_the_command_and_spares_the_other_cases(monkeypatch, capsys):
    def wrong():
        raise WrongResult("cpu gave a wrong result")

    cases = [Case("bad", "g", 0, wrong), Case("good", "g", 0, lambda: a_run().results[0].timings)]
    monkeypatch.setattr("shapesafe._cli.bench.suites.align.cases", lambda settings: cases)
    assert main(["bench", "align", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "bad failed: cpu gave a wrong result" in printed and "2.00x" in printed


def test_off_linux_the_weights_are_skipped_with_a_word(monkeypatch):
    from shapesafe._cli.bench.suites import weights

    with monkeypatch.context() as patched:
        patched.setattr("sys.platform", "darwin")
        cases = [("weights", case) for case in weights.cases(CPU)]
    (result,) = command.measure(cases, CPU).results
    assert "needs Linux" in result.skipped and not result.failed


@pytest.mark.parametrize(("suite", "shape"), [("align", "1x4x9x9"), ("masks", "8x3")])
@pytest.mark.slow
def test_times_stores_and_plots_a_users_own_shape(suite, shape, tmp_path, capsys):
    outputs = ["--json", str(tmp_path), "--plot", str(tmp_path / "plot.png")]
    options = ["--quick", "--device", "cpu", "--shape", shape, "--dtype", "bf16"]
    assert main(["bench", suite, *options, *outputs]) == 0
    assert {"median", "spread", "GB/s", "speed-up", "peak"} <= set(capsys.readouterr().out.split())
    (path,) = tmp_path.glob("*.json")
    run = stored.load(path)
    assert run.versions["torch"] == torch.__version__
    assert [t.name for t in run.results[0].with_role("ours")] == ["cpu", "torch"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_run_reads_back_whole_however_windows_saved_it(tmp_path, encoding):
    run, path = a_run(), tmp_path / "run.json"
    stored.save(run, path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert stored.load(path) == run


def test_format_one_stays_readable():
    run = stored.load(ROOT / "tests/stored/bench_format_1.json")
    assert run.results == [
        Result(
            "align",
            "forward",
            "crop",
            4096,
            [Timing("cuda", "ours", 2e-5, 1e-5, 3e-5, 7, 9e-6, 64)],
        ),
        Result("align", "forward", "huge", 0, [], "ran out of memory"),
    ]
    assert (run.date, run.quick, run.machine["name"]) == (
        "2026-01-01T00:00:00+00:00",
        True,
        "A card",
    )


@pytest.mark.parametrize(
    ("ours", "words"), [(1.05e-3, "0 of 3"), (2e-3, "2.00x slower"), (5e-4, "2.00x faster")]
)
def test_compare_shows_only_what_is_beyond_noise(tmp_path, capsys, ours, words):
    old, new = saved(a_run(), tmp_path / "old"), saved(a_run(ours), tmp_path / "new")
    assert main(["bench", "--compare", old, new]) == 0
    assert words in capsys.readouterr().out


def test_compare_shows_the_hosts_time_the_peak_and_a_case_that_now_fails(tmp_path, capsys):
    def on_gpu(host, peak, last):
        timings = [Timing.of("cuda", "ours", [1e-5], host, peak)]
        return stored.Run.now(CPU, [Result("align", "forward", "crop", 0, timings), last])

    pad = a_run(name="pad").results[0]
    old = on_gpu(1e-5, 10**7, pad)
    new = on_gpu(3e-5, 10**8, dataclasses.replace(pad, timings=[], skipped="failed: boom"))
    main(["bench", "--compare", saved(old, tmp_path / "a"), saved(new, tmp_path / "b")])
    printed = capsys.readouterr().out
    for words in ("host 3.00x slower", "peak 10.00x larger", "1 of 1", "pad: failed: boom"):
        assert words in printed


def test_compare_names_other_machines_and_prints_names_as_plain_text(tmp_path, capsys):
    name = "[red]\x1b[2J"
    other = a_run(5e-3, name)
    other = dataclasses.replace(other, machine={**other.machine, "threads": "999"})
    main(
        [
            "bench",
            "--compare",
            saved(a_run(name=name), tmp_path / "a"),
            saved(other, tmp_path / "b"),
        ]
    )
    printed = capsys.readouterr().out
    assert "differ in threads" in printed and r"[red]\x1b[2J" in printed


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: json.dumps([1]), "not a result"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (lambda text: text.replace('"median": 0.001', '"median": NaN'), "median"),
        (lambda text: text.replace('"median": 0.001', '"median": "fast"'), "median"),
        (lambda text: text.replace('"median": 0.001', '"median": 0'), "positive"),
        (lambda text: text.replace('"timings"', '"times"'), "result 1, 'timings' is missing"),
    ],
)
def test_a_damaged_file_gets_one_clear_line(tmp_path, capsys, damage, words):
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    stored.save(a_run(), good)
    bad.write_text(damage(good.read_text()))
    assert main(["bench", "--compare", str(good), str(bad)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.json" in line and words in line


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "bench everything",
        "bench --device tpu",
        "bench --device cuda:99",
        "bench align --shape 4x4",
        "bench align --shape wide",
        "bench align --shape 1x1x99999999999999999999",
        "bench --shape 1x1x9",
        "bench --json no/such/folder/run.json",
        "bench --plot plot.gif",
        "bench --json same.png --plot same.png",
        "bench --compare missing.json missing.json",
        "bench --quick --compare a b",
        "inspect missing.safetensors",
    ],
)
def test_bad_input_is_one_line_and_a_failure(arguments, capsys):
    try:
        code = main(arguments.split())
    except SystemExit as stop:
        code = stop.code
    assert code and len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.gpu
def test_the_gpu_clock_sees_the_devices_time_and_the_hosts_apart():
    on_device, on_host = timing._GpuClock(torch.device("cuda", 0))(
        lambda: torch.cuda._sleep(10**8), 2
    )
    assert on_device > 0.01 and on_host < on_device

"""The harness, the stored runs and the bench command."""

import dataclasses
import functools
import json
import operator
import os
import sys
import time

import pytest
import torch

import shapesafe
from shapesafe._cli.bench import command, first_calls, harness, stored
from shapesafe._cli.bench.case import Case, Contest, Result, Settings, Timing, WrongResult
from shapesafe._cli.bench.suites import padding
from shapesafe._cli.bench.suites.align import Join, contest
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


def race(*args, settings=CPU, **options):
    return harness.race(settings, lambda: Contest(*args, **options))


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
        race(lambda: shapesafe.fit(x, 4), {"eager": lambda: torch.ones(4)})
    with pytest.raises(WrongResult, match="did not run"):
        race(x.clone, {"eager": x.clone})


def test_a_peer_that_cannot_run_is_left_out_with_a_word(capsys):
    peers = {"eager": lambda: 1, "compiled": lambda: 1 / 0}
    timings = race(lambda: 1, peers, backend="best", launches_kernel=False, seconds=0)
    assert [t.name for t in timings] == ["cpu", "eager"]
    assert "Left out the compiled peer" in capsys.readouterr().err


def test_contenders_are_interleaved():
    order = []

    def contender(name):
        return lambda: (order.append(name), time.sleep(0.005), 0)[-1]

    race(
        contender("a"),
        {"b": contender("b")},
        settings=Settings(CPU.device),
        backend="best",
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
    assert "bad failed: cpu gave a wrong result" in printed and "2.00×" in printed


def bench(monkeypatch, suite, cases, *arguments):
    monkeypatch.setattr(f"shapesafe._cli.bench.suites.{suite}.cases", lambda settings: cases)
    return main(["bench", suite, "--device", "cpu", *map(str, arguments)])


def steady():
    return a_run().results[0].timings


def test_the_terminal_shows_a_line_a_case_and_a_summary(monkeypatch, capsys):
    cases = [Case(name, "g", 0, steady) for name in ("crop", "pad")]
    bench(monkeypatch, "align", cases)
    lines = capsys.readouterr().out.splitlines()
    assert sum("(compiled)" in line and "2.00×" in line for line in lines) == 2
    assert lines[-1].split() == ["align:", "g", "2", "2.00×", "2.00×", "2.00×"]
    assert not any("eager" in line for line in lines)
    bench(monkeypatch, "align", cases, "--all")
    assert capsys.readouterr().out.count("eager") == 2


@pytest.mark.parametrize(("noisy", "tries", "marked"), [(0, 1, False), (1, 2, False), (9, 3, True)])
def test_an_unsteady_case_is_measured_again_or_marked(monkeypatch, capsys, noisy, tries, marked):
    taken = []

    def measure():
        taken.append(1)
        peer = Timing.of("eager", "peer", [1, 2, 4] if len(taken) <= noisy else [2])
        return [Timing.of("cpu", "ours", [1]), peer]

    bench(monkeypatch, "align", [Case("crop", "g", 0, measure)])
    assert (len(taken), "2.00× ?" in capsys.readouterr().out) == (tries, marked)


def test_each_case_is_saved_as_it_ends_and_headlines_come_first(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    cases = [Case("late", "g", 0, interrupt), Case("headline", "g", 0, steady, headline=True)]
    assert bench(monkeypatch, "align", cases, "--json", tmp_path / "run.json") == 130
    assert [result.name for result in stored.load(tmp_path / "run.json").results] == ["headline"]


def test_the_devices_file_gathers_suites_and_names_another_set_up(monkeypatch, tmp_path):
    bench(monkeypatch, "align", [Case("crop", "g", 0, steady)], "--json", tmp_path, "--quick")
    bench(monkeypatch, "masks", [Case("causal", "g", 0, steady)], "--json", tmp_path)
    skipped = Case("causal", "g", 0, steady, skipped="no memory")
    bench(monkeypatch, "masks", [skipped, Case("window", "g", 0, steady)], "--json", tmp_path)
    (path,) = tmp_path.iterdir()
    crop, causal, window = stored.load(path).results
    assert "quick run" in crop.earlier and (causal.earlier, window.earlier) == (None, None)
    assert causal.timings == steady()
    path.write_text("{")
    assert bench(monkeypatch, "masks", [], "--json", tmp_path) == 1 and path.read_text() == "{"


def test_a_run_that_is_short_of_time_takes_the_unknown_cases():
    cases = [("align", Case(name, "g", 0, lambda: time.sleep(0.3) or steady())) for name in "abc"]
    run = command.measure(cases, CPU, known={("align", "g", "a")}, seconds=0.2)
    assert [result.name for result in run.results] == ["b"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has huge pages")
def test_where_we_use_huge_pages_the_peers_get_them_too():
    build = functools.partial(contest, CPU, Join("crop", (1, 1, 2**22)), "eager")
    timings = harness.race(CPU, build)
    assert [t.name for t in timings if t.role == "peer"] == ["eager", "eager, huge pages"]
    assert harness._worker_with_huge_pages().call(os.getenv, "THP_MEM_ALLOC_ENABLE") == "1"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_first_call_is_timed_once_after_a_pause(monkeypatch):
    monkeypatch.setattr(first_calls, "_ROUNDS", 1)
    build = functools.partial(contest, CPU, Join("crop", (1, 1, 9)), "once")
    start, timings = time.monotonic(), first_calls.first_call_case(CPU, "", build, 0).measure()
    assert [(t.name, t.samples) for t in timings] == [("cpu", 1), ("eager", 1)]
    assert time.monotonic() - start > 6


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
    options = ["--quick", "--all", "--device", "cpu", "--shape", shape, "--dtype", "bf16"]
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


def test_the_padding_cases_take_a_clock_that_calls_twice_as_a_gpus_does(monkeypatch):
    def twice(call, count):
        call()
        return harness.cpu_clock(call, count)

    monkeypatch.setattr(padding, "cpu_clock", twice)
    calls = {("skip_padding", "ours"): lambda: 1, ("padded", "peer"): lambda: 1}
    timings = padding.race_passes(CPU, calls, operator.eq)
    assert [timing.name for timing in timings] == ["skip_padding", "padded", "first call"]


@pytest.mark.gpu
def test_the_gpu_clock_sees_the_devices_time_and_the_hosts_apart():
    on_device, on_host = harness.GpuClock(torch.device("cuda", 0))(
        lambda: torch.cuda._sleep(10**8), 2
    )
    assert on_device > 0.01 and on_host < on_device

import pytest
import torch

import shapesafe
from shapesafe._cli.main import main
from shapesafe._kernels import all_kernels
from shapesafe._kernels.align import ALIGN
from shapesafe._runtime import extension


def test_lists_the_versions_and_the_backends(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("python", "torch", "triton", "cuda"))
    assert printed.count("working: align, convert, resize, span") >= 2


def test_a_wrong_result_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(ALIGN.load("cpu"), "run", lambda plan, out, tensors: out.zero_())
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "WRONG: the align kernel" in printed and "working: convert" in printed


@pytest.mark.parametrize("kernel", all_kernels(), ids=lambda kernel: kernel.name)
def test_a_wrong_reference_is_a_failure_though_it_agrees_with_itself(kernel, monkeypatch, capsys):
    monkeypatch.setattr(kernel.load("torch"), "run", lambda *arguments: None)
    assert main(["doctor"]) == 1
    of_torch = capsys.readouterr().out.partition("\ncpu: ")[2].partition("  torch  ")[2]
    assert f"WRONG: the {kernel.name} kernel" in of_torch.partition("\ncuda")[0]


def test_a_missing_backend_comes_with_its_cure(monkeypatch, capsys):
    monkeypatch.setattr(extension, "module", None)
    monkeypatch.setattr(extension, "why_missing", extension.REINSTALL.format("a C++ compiler"))
    assert main(["doctor"]) == 0
    assert "Install a C++ compiler" in capsys.readouterr().out


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"shapesafe {shapesafe.__version__}\n"


@pytest.mark.parametrize(("name", "title"), [("mps", "Apple's GPU"), ("xpu", "Intel's GPU")])
def test_it_names_a_device_of_another_maker(name, title, monkeypatch, capsys):
    monkeypatch.setattr(getattr(torch, name), "is_available", lambda: True)
    monkeypatch.setattr("shapesafe._runtime.kernel.Kernel.passes_self_check", lambda *_: True)
    main(["doctor"])
    printed = capsys.readouterr().out
    assert f"{name}: {title}" in printed and "no GPU" not in printed and "nvcc" not in printed


def test_on_rocm_it_does_not_advise_nvcc(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    main(["doctor"])
    printed = capsys.readouterr().out
    assert "built for ROCm" in printed and "nvcc" not in printed and "CUDA build" not in printed

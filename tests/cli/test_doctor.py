from shapesafe._align.kernels import native
from shapesafe._cli.main import main
from shapesafe._runtime import extension


def test_lists_the_versions_and_the_backends(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("python", "torch", "triton", "cuda"))
    assert printed.count("working: align, span, convert") >= 2


def test_a_wrong_result_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(native, "run_cpu", lambda plan, out, tensors: out.zero_())
    assert main(["doctor"]) == 1
    assert "WRONG: the align kernel" in capsys.readouterr().out


def test_a_missing_backend_comes_with_its_cure(monkeypatch, capsys):
    monkeypatch.setattr(extension, "module", None)
    assert main(["doctor"]) == 0
    assert "Install a C++ compiler" in capsys.readouterr().out

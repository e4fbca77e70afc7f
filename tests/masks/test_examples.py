import runpy

import pytest
import torch

from tests.support.host_build import ROOT

SAMPLE = ROOT / "examples" / "ner_sample.txt"


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.fixture(scope="module")
def lattice():
    return example("lattice_ner")


def test_a_guessed_width_fails_in_the_second_shard(lattice):
    with pytest.raises(RuntimeError, match=r"\(214\) must match .* \(94\)"):
        lattice["run_in_shards"](lattice["GuessesTheWidth"](), *lattice["make_batch"]())


def test_a_dtype_from_a_parameter_fails_in_a_replica(lattice):
    with pytest.raises(StopIteration):
        lattice["run_in_shards"](lattice["AsksAParameter"](), *lattice["make_batch"]())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_our_masks_give_each_shard_the_whole_batchs_logits(lattice, dtype):
    torch.manual_seed(0)
    batch, model = lattice["make_batch"](), lattice["LatticeTagger"]().to(dtype)
    naive = lattice["GuessesTheWidth"]().to(dtype)
    naive.load_state_dict(model.state_dict())
    sharded = lattice["run_in_shards"](model, *batch)
    torch.testing.assert_close(sharded, naive(*batch), rtol=0, atol=1e-4)
    sharded.sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_the_lattice_example_reports_all_three(lattice, capsys):
    lattice["main"]()
    first, second, third = capsys.readouterr().out.splitlines()
    assert "RuntimeError" in first
    assert "StopIteration" in second
    assert "runs in two shards" in third


@pytest.mark.gpu
def test_the_lattice_tagger_runs_under_the_real_data_parallel(lattice):
    model = lattice["LatticeTagger"]().cuda()
    batch = [x.cuda() for x in lattice["make_batch"]()]
    devices = [0, min(1, torch.cuda.device_count() - 1)]
    split = torch.nn.DataParallel(model, devices)(*batch)
    torch.testing.assert_close(split, model(*batch), rtol=0, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("flags", [[], ["--packed"]], ids=["skipping", "packed"])
def test_ner_gives_the_padded_models_logits_and_the_entities(flags, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("\n" + "\n".join(SAMPLE.read_text().splitlines()[:8]))
    assert example("ner")["main"]([str(text), "--check", "--device=cpu", *flags]) == 0
    printed = capsys.readouterr()
    assert float(printed.err.rpartition("logits: ")[2]) <= 1e-4
    assert "Tagging" in printed.err
    expected = {"2\tPER\tMarta Keller", "2\tLOC\tLisbon", "4\tORG\tSiemens", "7\tLOC\tHelsinki"}
    assert expected <= set(printed.out.splitlines())


def test_ner_names_a_file_that_it_cannot_read(tmp_path, capsys):
    with pytest.raises(SystemExit):
        example("ner")["main"]([str(tmp_path / "missing.txt")])
    assert "cannot read" in capsys.readouterr().err

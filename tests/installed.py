"""Uses an installed shapesafe as a user would. It needs no pytest, and runs on any system.

python tests/installed.py KERNELS    # what the install must have: none, cpu, or cuda (and cpu)
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import shapesafe
from shapesafe._runtime.kernel import launches

ROOT = Path(__file__).parents[1]


def sizes():
    up, skip = torch.rand(1, 3, 60, 75, requires_grad=True), torch.rand(1, 3, 61, 75)
    joined = shapesafe.cat([up, skip], 1, like=skip, fill=0)
    assert torch.equal(joined, torch.cat([F.pad(up, (0, 0, 0, 1)), skip], 1))
    joined.sum().backward()
    assert torch.equal(up.grad, torch.ones_like(up))
    shuffle = nn.Sequential(nn.PixelUnshuffle(8), nn.PixelShuffle(8))
    assert torch.equal(shapesafe.any_size(shuffle, torch.rand(1, 3, 16, 16))(skip), skip)


def padding():
    assert shapesafe.attention_mask([2], 3, causal=True).sdpa().sum() == 5
    encoder = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    x, real = torch.rand(4, 40, 16), shapesafe.length_mask([40, 9, 5, 12], 40)
    padded = encoder(x, src_key_padding_mask=~real)
    skipped = shapesafe.skip_padding(encoder)(x, src_key_padding_mask=~real)
    assert torch.allclose(skipped[real], padded[real], atol=1e-5)
    assert skipped.tolist() != padded.tolist()


def weights():
    with shapesafe.deferred_init():
        layer = nn.Linear(2, 2, bias=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file({"weight": torch.eye(2)}, path)
        shapesafe.materialize(layer, path, dtype=torch.bfloat16)
    assert (layer.weight.dtype, layer.weight.tolist()) == (torch.bfloat16, [[1, 0], [0, 1]])


def command(*arguments):
    program = shutil.which("shapesafe", path=sysconfig.get_path("scripts"))
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def main(kernels):
    package = Path(shapesafe.__file__).parent
    assert package.parent.samefile(sysconfig.get_path("platlib")), f"{package} is not installed"
    assert (package / "py.typed").exists()
    assert not [x for x in metadata.files("shapesafe") if re.match("lib[gi]?omp|vcomp", x.name)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", shapesafe.FallbackWarning)
        for job in sizes, padding, weights:
            before = launches()["cpu"]
            job()
            assert (launches()["cpu"] > before) == (kernels != "none"), job.__name__
    fallbacks = [str(x.message) for x in caught if x.category is shapesafe.FallbackWarning]
    assert len(fallbacks) == (kernels == "none"), fallbacks

    crash = command("run", ROOT / "examples/crash.py")
    assert crash.returncode == 1 and "add shapesafe.patch(model)" in crash.stderr, crash.stderr

    doctor = command("doctor")
    print(doctor.stdout)
    assert doctor.returncode == 0, doctor.stderr
    expected = {
        "none": "not loaded",
        "cpu": "without CUDA, with threads",
        "cuda": "with CUDA, with threads",
    }
    assert re.search(f"extension +{expected[kernels]}", doctor.stdout)
    assert ("this install has no native extension" in doctor.stdout) == (kernels == "none")


if __name__ == "__main__":
    main(sys.argv[1])

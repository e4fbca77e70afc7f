"""Times whole scripts with `shapesafe run` and without it, each from its start to its exit."""

import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

from shapesafe._cli.bench.case import Case, Timing, WrongResult
from shapesafe._cli.bench.harness import interleave

# The usual U-Net: five levels of two convolutions, from 64 to 512 channels.
NET = """
import torch, torch.nn.functional as F
from torch import nn

def block(i, o):
    convolutions = nn.Conv2d(i, o, 3, padding=1), nn.Conv2d(o, o, 3, padding=1)
    return nn.Sequential(*(x for c in convolutions for x in (c, nn.BatchNorm2d(o), nn.ReLU())))

class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256, 512, 512)):
        super().__init__()
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        back = widths[::-1]
        self.up = nn.ModuleList(block(a + b, b) for a, b in zip(back, back[1:]))

    def forward(self, x):
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for layer in self.up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x

torch.manual_seed(0)
model = UNet()
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in torch.utils.data.DataLoader(torch.rand(40, 3, 32, 32), 2):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
print(loss.item())
"""
SCRIPTS = {
    ("a script that succeeds", "20 training steps"): (NET + TRAINING, 15),
    ("a script that succeeds", "an empty script"): ("", 15),
    ("a script that crashes", "a U-Net at 1x3x250x333"): (
        f"{NET}model(torch.rand(1, 3, 250, 333))",
        3,
    ),
}


def cases(settings):
    for (group, name), (code, rounds) in SCRIPTS.items():
        yield Case(name, group, 0, partial(measure, code, 1 if settings.quick else rounds))


def measure(code, rounds):
    results = set()

    def seconds(*command):
        start = time.perf_counter()
        done = subprocess.run([*command, script], capture_output=True, text=True)
        results.add((done.returncode, done.stdout))
        if done.returncode and "run" in command and "\nFix: " not in done.stderr:
            raise WrongResult("shapesafe run gave no fix")
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(code)
        ours = partial(seconds, Path(sysconfig.get_path("scripts"), "shapesafe"), "run")
        under_run, alone = interleave([ours, partial(seconds, sys.executable)], rounds)
    if len(results) > 1:
        raise WrongResult("the script's output or status changed")
    return [Timing.of("shapesafe run", "ours", under_run), Timing.of("python", "peer", alone)]

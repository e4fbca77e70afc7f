"""Trains a small U-Net to denoise photos at their own sizes, such as 300x451.

python examples/denoise.py [--seconds 45] [--picture out/denoised.png] [--no-bench]
"""

import argparse
import itertools
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor, nn

import shapesafe
from shapesafe.__main__ import main as command_line

NOISE = 0.15


class Denoiser(nn.Module):
    """A U-Net that halves the image three times, and so needs sides that are multiples of 8."""

    def __init__(self) -> None:
        super().__init__()
        widths = [8, 16, 24, 32]
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in itertools.pairwise(widths))
        rising = list(itertools.pairwise(reversed(widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in rising)
        self.up = nn.ModuleList(nn.Conv2d(2 * b, b, 3, padding=1) for _, b in rising)
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, noisy: Tensor, cat=shapesafe.cat) -> Tensor:
        skips = [self.stem(noisy - 0.5)]
        for down in self.down:
            skips.append(F.leaky_relu(down(skips[-1]), 0.2))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = F.leaky_relu(up(cat([grow(x), skips.pop()], 1)), 0.2)
        return self.head(x) + 0.5


def load(name: str, device: str) -> Tensor:
    return torch.from_numpy(getattr(data, name)()).to(device)[None].permute(0, 3, 1, 2) / 255


def add_noise(photo: Tensor) -> Tensor:
    return photo + NOISE * torch.randn_like(photo)


def decibels(image: Tensor, clean: Tensor) -> float:
    return -10 * F.mse_loss(image.clamp(0, 1), clean).log10().item()


def train(model: nn.Module, photos: list[Tensor], seconds: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.8, 0.99))
    start = time.monotonic()
    for step, photo in enumerate(itertools.cycle(photos)):
        done = (time.monotonic() - start) / seconds
        if done >= 1:
            return
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 2 * (1 - done))
        loss = F.mse_loss(model(add_noise(photo)), photo)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if step % 25 == 0:
            print(f"  step {step:4}  {photo.shape[2]}x{photo.shape[3]}  loss {loss.item():.4f}")


@torch.no_grad()
def draw(model: nn.Module, photos: dict[str, Tensor], path: Path) -> list[float]:
    scores = []
    figure = Figure(figsize=(11, 2.7 * len(photos)), layout="constrained")
    for row, (name, clean) in zip(figure.subplots(len(photos), 3), photos.items(), strict=True):
        noisy = add_noise(clean)
        denoised = model(noisy)
        size = f"{name}, {denoised.shape[2]}x{denoised.shape[3]}"
        before, after = decibels(noisy, clean), decibels(denoised, clean)
        scores.append((before, after))
        print(f"  {size}: {before:.1f} dB noisy, {after:.1f} dB denoised")
        titles = [size, f"noisy, {before:.1f} dB", f"denoised, {after:.1f} dB"]
        for axes, title, image in zip(row, titles, [clean, noisy, denoised], strict=True):
            axes.imshow(image[0].permute(1, 2, 0).clamp(0, 1).cpu())
            axes.set_title(title)
            axes.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")
    return torch.tensor(scores).mean(0).tolist()


def run(seconds: float, picture: Path) -> list[float]:
    """Returns the photos' mean decibels, noisy and denoised."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photos = {name: load(name, device) for name in ("chelsea", "coffee", "rocket")}
    model = Denoiser().to(device)

    print("With torch.cat, on a 300x451 photo:")
    try:
        model(photos["chelsea"], torch.cat)
    except RuntimeError as error:
        print(f"  RuntimeError: {error}")

    backend = shapesafe.available_backends(device)[0]
    print(f"\nWith shapesafe.cat, on its {backend} backend:")
    with shapesafe.use_backend(backend):  # So that no other runs in its place.
        train(model, list(photos.values()), seconds)
        return draw(model, photos, picture)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=45, help="how long to train")
    parser.add_argument("--picture", type=Path, default=Path("out/denoised.png"))
    parser.add_argument("--no-bench", action="store_true")
    arguments = parser.parse_args()
    run(arguments.seconds, arguments.picture)
    print(flush=True)
    return 0 if arguments.no_bench else command_line(["bench", "align", "--quick"])


if __name__ == "__main__":
    raise SystemExit(main())

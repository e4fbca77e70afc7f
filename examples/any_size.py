"""Gets a pretrained ResNet's five feature maps, lined up with the pixels of an odd-sized photo.

python examples/any_size.py [--picture out/features.png]

It needs timm, matplotlib and scikit-image, and downloads timm/resnet18.a1_in1k.
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor, nn

import shapesafe


class Pyramid(nn.Module):
    """Adds each of a backbone's maps to the one above it, as a feature pyramid does."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True)

    def forward(self, image: Tensor) -> list[Tensor]:
        *finer, coarsest = (x.square().mean(1, keepdim=True) for x in self.backbone(image))
        levels = [coarsest]
        for level in reversed(finer):
            levels.append(level + F.interpolate(levels[-1], scale_factor=2))
        return levels


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", type=Path, default=Path("out/features.png"))
    path = parser.parse_args().picture

    photo, model = data.chelsea(), Pyramid().eval()
    image = (torch.from_numpy(photo).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225
    print(shapesafe.explain(model, image))

    shapesafe.any_size(model, torch.rand(1, 3, 320, 480))
    levels = model(image)
    print(f"\n{tuple(image.shape)} now gives", *(tuple(x.shape[2:]) for x in levels))

    figure = Figure(figsize=(12, 5.8), layout="constrained")
    pictures = [photo, *(level[0, 0].sqrt() for level in levels)]
    for axes, picture in zip(figure.subplots(2, 3).flat, pictures, strict=True):
        axes.imshow(picture)
        axes.set_title(f"{picture.shape[0]} x {picture.shape[1]}")
        axes.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()

"""The crash that Flux trainers hit, on a small model, and its one-line fix.

python examples/load_checkpoint.py
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shapesafe


class TinyFlux(nn.Module):
    def __init__(self, guided: bool = True) -> None:
        super().__init__()
        self.img_in = nn.Linear(16, 32)
        self.guidance_in = nn.Linear(1, 32) if guided else None
        self.blocks = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU())
        self.final_layer = nn.Linear(32, 16)

    def forward(self, image: torch.Tensor, guidance: torch.Tensor) -> torch.Tensor:
        x = self.img_in(image)
        if self.guidance_in is not None:
            x = x + self.guidance_in(guidance)
        return self.final_layer(self.blocks(x))


def save_all_in_one(model: nn.Module, path: Path) -> Path:
    """As such models are shared: under a prefix, with other components in the same file."""
    state = {f"model.diffusion_model.{key}": value for key, value in model.state_dict().items()}
    others = {"vae.decoder.weight": torch.ones(4), "text_encoders.clip.weight": torch.ones(4)}
    save_file(state | others, path)
    return path


def main(folder: Path) -> shapesafe.Report:
    torch.manual_seed(0)
    trained = TinyFlux()
    path = save_all_in_one(trained, folder / "dev.safetensors")

    print("The usual way. No key matches, and strict=False hides it:")
    with torch.device("meta"):
        model = TinyFlux()
    model.load_state_dict(load_file(path), strict=False, assign=True)
    try:
        model.to("cpu")
    except NotImplementedError as error:
        print(f"NotImplementedError: {str(error).partition(' Please')[0]}")

    print("\nThe fix, in place of model.to(...):")
    print(report := shapesafe.materialize(model, path, device="cpu"))
    inputs = torch.randn(2, 16), torch.ones(2, 1)
    print("Same output as the trained model:", torch.equal(model(*inputs), trained(*inputs)))

    print("\nA file that really lacks a part raises an error:")
    unguided = save_all_in_one(TinyFlux(guided=False), folder / "schnell.safetensors")
    with shapesafe.deferred_init():
        model = TinyFlux()
    try:
        shapesafe.materialize(model, unguided)
    except shapesafe.MaterializeError as error:
        print(f"MaterializeError: {error}")

    print("\nTo train that part from scratch, say so:")
    print(shapesafe.materialize(model, unguided, init="guidance_in"))
    return report


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

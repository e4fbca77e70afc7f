"""Loads a model under FSDP2, each rank reading and holding its own shard alone, and trains it.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_load.py

It uses a GPU for each rank where there are enough, and otherwise the CPU. The figures are Linux's.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shapesafe

WIDTH, LAYERS = 1024, 16


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x))


def counter(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def main(folder: str) -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    )
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, mesh = dist.get_rank(), init_device_mesh(device.type, (dist.get_world_size(),))

    # The first rank writes a stand-in for a pretrained body. It has no head.
    paths = [Path(folder, "body.safetensors")]
    if rank == 0:
        save_file(Classifier().body.state_dict(prefix="body."), paths[0])
    dist.broadcast_object_list(paths)

    with shapesafe.deferred_init():
        model = Classifier()
    for layer in model.body:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)

    shapesafe.materialize(model, paths[0], init="head", dry_run=True)  # Imports are not counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    read, resident = counter("io", "rchar"), counter("status", "VmRSS")
    shapesafe.materialize(model, paths[0], init="head", device=device)
    read, peak = counter("io", "rchar") - read, counter("status", "VmHWM") - resident

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    batch, labels = torch.randn(8, WIDTH, device=device), torch.zeros(8, device=device).long()
    for _ in range(2):
        loss = nn.functional.cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(
        f"rank {rank}: read {read / 2**20:.0f} of {paths[0].stat().st_size / 2**20:.0f} MiB, "
        f"peak host memory +{peak / 2**10:.0f} MiB, loss {losses[0]:.2f} -> {losses[1]:.2f}\n",
        end="",
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(name)

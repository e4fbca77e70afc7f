"""Trains a U-Net and a tagger under DistributedDataParallel, with other sizes on each rank.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp_train.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shapesafe


class UNet(nn.Module):
    """Written with plain torch.cat, as a model that you cannot edit would be."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Conv2d(1, 8, 3, stride=2, padding=1)
        self.grow = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.head = nn.Conv2d(5, 1, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.cat([self.grow(self.down(x).relu()), x], 1))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(20, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        padding = shapesafe.attention_mask(lengths, like=tokens).key_padding()
        return self.head(self.encoder(self.words(tokens), src_key_padding_mask=padding))


def image_loss(model: nn.Module, rank: int) -> Tensor:
    image = torch.rand(4, 1, 31 + rank, 45 - 3 * rank)
    return F.mse_loss(model(image), image)


def tag_loss(model: nn.Module, rank: int) -> Tensor:
    tokens = torch.randint(20, (8, 9 + 4 * rank))
    lengths = torch.randint(1, tokens.shape[1], (8,))
    real = shapesafe.length_mask(lengths, like=tokens)
    return F.cross_entropy(model(tokens, lengths)[real], tokens[real] % 3)


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    for model, loss_of in [(shapesafe.patch(UNet()), image_loss), (Tagger(), tag_loss)]:
        wrapped = DistributedDataParallel(model)
        optimizer = torch.optim.Adam(wrapped.parameters(), lr=0.02)
        losses = []
        for _ in range(40):
            optimizer.zero_grad()
            loss = loss_of(wrapped, rank)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        total = sum(parameter.sum().item() for parameter in model.parameters())
        line = f"loss {losses[0]:.4f} to {losses[-1]:.4f}, weights sum to {total:.6f}"
        print(f"rank {rank} {type(model).__name__}: {line}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Builds the models that are loaded, and writes checkpoints for them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_CLASSES = {"bert": "BertModel", "llama": "LlamaForCausalLM", "mixtral": "MixtralForCausalLM"}
_EXPERTS = 8  # Mixtral's default.
_CODES = {torch.float32: "F32", torch.bfloat16: "BF16"}


@dataclass(frozen=True)
class Model:
    """Describes a model: one of transformers' `_CLASSES`, or Llama's shapes as a "decoder"."""

    kind: str
    layers: int
    width: int
    vocabulary: int = 32000

    @property
    def inner_width(self) -> int:
        return 4 * self.width if self.kind == "bert" else self.width * 43 // 16

    @property
    def from_transformers(self) -> bool:
        return self.kind in _CLASSES

    def parameters(self) -> int:
        """Estimate the count of parameters, to name a case and to size its memory."""
        if self.kind == "tiny layers":
            return self.layers * self.width * (self.width + 1)
        tables, matrices = (1, 2) if self.kind == "bert" else (2, 3)
        matrices *= _EXPERTS if self.kind == "mixtral" else 1
        layer = 4 * self.width + matrices * self.inner_width
        return self.width * (tables * self.vocabulary + self.layers * layer)

    def transformers_class(self) -> Any:
        import transformers

        return getattr(transformers, _CLASSES[self.kind])

    def config(self) -> Any:
        return self.transformers_class().config_class(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.inner_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.width // 64,
            num_key_value_heads=self.width // 64,
        )

    def build(self, dtype: torch.dtype) -> nn.Module:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            if self.from_transformers:
                return self.transformers_class()(self.config())
            if self.kind == "tiny layers":
                return nn.ModuleList(nn.Linear(self.width, self.width) for _ in range(self.layers))
            return self._decoder()
        finally:
            torch.set_default_dtype(previous)

    def _decoder(self) -> nn.Module:
        width, inner = self.width, self.inner_width
        sizes = dict.fromkeys("qkvo", (width, width))
        sizes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}

        def block() -> nn.Module:
            linears = {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
            return nn.ModuleDict(
                {**linears, "norm1": nn.RMSNorm(width), "norm2": nn.RMSNorm(width)}
            )

        return nn.ModuleDict(
            {
                "embed": nn.Embedding(self.vocabulary, width),
                "blocks": nn.ModuleList(block() for _ in range(self.layers)),
                "head": nn.Linear(width, self.vocabulary, bias=False),
            }
        )


def write_checkpoint(model: Model, dtype: torch.dtype, path: str) -> None:
    """Write seeded random weights a piece at a time, so that a large model needs no memory."""
    with torch.device("meta"):
        state = model.build(dtype).state_dict()
        for key in [key for key in state if ".experts." in key]:  # As Mixtral is published.
            stacked, module = state.pop(key), key.partition(".mlp.")[0] + ".block_sparse_moe"
            names = ("w1", "w3") if "gate_up" in key else ("w2",)
            for number, expert in enumerate(stacked):
                keys = (f"{module}.experts.{number}.{name}.weight" for name in names)
                state.update(zip(keys, expert.chunk(len(names)), strict=True))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, tensor in sorted(state.items()):
        offsets = [size, size := size + tensor.nbytes]
        header[key] = {"dtype": _CODES[dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    # A prime number of values, so that no two tensors are alike.
    values = torch.randn(4_194_301, generator=torch.Generator().manual_seed(0)).to(dtype)
    piece = values.view(torch.uint8).numpy().data
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size, len(piece)):
            file.write(piece[: size - done])
        file.flush()
        os.fsync(file.fileno())  # Or the kernel would write it back during the timings.
    if model.from_transformers:
        model.config().save_pretrained(os.path.dirname(path))

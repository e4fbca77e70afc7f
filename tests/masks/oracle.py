"""Masks by a plain (batch, query, key) predicate. Shares no code with the product."""

import random
from dataclasses import dataclass, field

import torch

import shapesafe

INTEGER_DTYPES = [getattr(torch, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)]


@dataclass
class Spec:
    size: int
    spans: list  # For each row, the (start, length) of its sequence or of each of its documents.
    q_size: int
    q_starts: list
    prefixes: list
    causal: bool = False
    window: tuple = (None, None)
    chunk: int | None = None
    left_chunks: int | None = None
    documents: bool = False
    arguments: dict = field(default_factory=dict)

    @property
    def batch(self):
        return len(self.spans)

    @property
    def uniform(self):
        return not (self.causal or self.chunk or self.documents) and self.window == (None, None)

    def sees(self, b, q, k):
        p = self.q_starts[b] + q
        for start, length in self.spans[b]:
            if start <= k < start + length:
                break
        else:
            return False
        if self.documents and not start <= p < start + length:
            return False
        if k - start < self.prefixes[b]:
            return True
        left, right = self.window
        if self.chunk:
            chunks_back = (p - start) // self.chunk - (k - start) // self.chunk
            if chunks_back < 0 or (self.left_chunks is not None and chunks_back > self.left_chunks):
                return False
        return not (
            (self.causal and k > p)
            or (left is not None and p - k > left)
            or (right is not None and k - p > right)
        )

    def dense(self):
        """(batch, queries, keys), True where a query sees a key."""
        shape = self.batch, self.q_size, self.size
        b, q, k = map(range, shape)
        seen = [self.sees(i, j, n) for i in b for j in q for n in k]
        return torch.tensor(seen, dtype=torch.bool).view(shape)

    def rescued(self, dense, own_position=True):
        dense = dense.clone()
        for b, q in (~dense.any(-1)).nonzero().tolist() if self.size else []:
            p = self.q_starts[b] + q
            dense[b, q, p if own_position and p < self.size else 0] = True
        return dense

    def for_sdpa(self, dense):
        """Only a query that is one of the keys can see its own position."""
        start = self.arguments.get("q_start", 0)
        is_past = self.q_size + (start if isinstance(start, int) else 0) > self.size
        return dense if self.uniform or is_past else self.rescued(dense)

    def position_ids(self, offset):
        ids = torch.full((self.batch, self.q_size), offset)
        for b, spans in enumerate(self.spans):
            for start, length in spans:
                for q in range(self.q_size):
                    if start <= self.q_starts[b] + q < start + length:
                        ids[b, q] += self.q_starts[b] + q - start
        return ids

    def build(self, device="cpu"):
        make = shapesafe.document_mask if self.documents else shapesafe.attention_mask
        return make(**{name: _on(value, device) for name, value in self.arguments.items()})


def _on(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


def column(rng, values):
    """The values in any integer dtype that holds them, sometimes as a strided view."""
    x = torch.tensor(values, dtype=torch.int64)
    most = int(x.max()) if x.numel() else 0
    x = x.to(rng.choice([d for d in INTEGER_DTYPES if torch.iinfo(d).max >= most]))
    return torch.stack([x, x, x], -1)[..., 1] if rng.random() < 0.3 else x


def random_spec(seed, sizes=(1, 2, 3, 5, 7, 8, 15, 16, 17, 24, 31, 33, 47), most_rows=4):
    rng = random.Random(seed)
    size, batch = rng.choice(sizes), rng.randint(1, most_rows)
    spec = Spec(size, [], size, [0] * batch, [0] * batch, documents=rng.random() < 0.3)
    arguments = spec.arguments
    arguments["size"] = size
    spec.causal = arguments["causal"] = rng.random() < 0.45
    if rng.random() < 0.4:
        reaches = [None, 0, 1, rng.randint(0, size), 2**63]
        spec.window = arguments["window"] = rng.choice(reaches), rng.choice(reaches)
    (_add_documents if spec.documents else _add_sequences)(rng, spec, batch)
    return spec


def _add_documents(rng, spec, batch):
    count, table = rng.randint(1, 6), []
    for _ in range(batch):
        ends = sorted(rng.choice([rng.randint(0, spec.size), spec.size]) for _ in range(count))
        spec.spans.append([(a, b - a) for a, b in zip([0, *ends], ends, strict=False)])
        table.append([length for _, length in spec.spans[-1]])
    spec.arguments["doc_lengths"] = column(rng, table)


def _add_sequences(rng, spec, batch):
    size, arguments = spec.size, spec.arguments
    lengths = [rng.choice([0, size, *(rng.randint(0, size),) * 4]) for _ in range(batch)]
    starts = [rng.randint(0, size - n) for n in lengths]
    arguments["lengths"] = column(rng, lengths)
    match rng.choice(["right", "left", "start", "one start", "keep"]):
        case "right":
            starts = [0] * batch
        case "left":
            starts, arguments["side"] = [size - n for n in lengths], "left"
        case "start":
            arguments["start"] = column(rng, starts)
        case "one start":
            starts, arguments["start"] = [min(starts)] * batch, min(starts)
        case "keep":
            del arguments["lengths"], arguments["size"]
            keep = [
                [s <= k < s + n for k in range(size)] for s, n in zip(starts, lengths, strict=True)
            ]
            arguments["keep"] = torch.tensor(keep).to(
                rng.choice([torch.bool, torch.int64, torch.half])
            )
    spec.spans = [[span] for span in zip(starts, lengths, strict=True)]

    def one_or_each(name, most):
        values = [rng.randint(0, most) for _ in range(batch)]
        each = rng.random() < 0.5
        arguments[name] = column(rng, values) if each else values[0]
        return values if each else values[:1] * batch

    if spec.causal and spec.window[0] is None and rng.random() < 0.4:
        spec.prefixes = one_or_each("prefix_length", size + 2)
    elif rng.random() < 0.4:
        spec.chunk = arguments["chunk"] = rng.choice([1, 2, 3, 8, rng.randint(1, size), 2**40])
        spec.left_chunks = arguments["left_chunks"] = rng.choice([None, 0, 1, 2, 2**40])
    if rng.random() < 0.4:
        spec.q_size = arguments["q_size"] = rng.randint(1, size + 3)
        spec.q_starts = one_or_each("q_start", size)

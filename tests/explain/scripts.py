"""Scripts that crash. Half have one of our three causes, and half are bugs that look alike."""

from typing import NamedTuple


class Script(NamedTuple):
    code: str  # `# built` marks where the model has been built.
    says: str  # A pattern that the explanation must match.
    check: str = ""  # It runs after the fixed script. A bug has none.


NETS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)

class UNet(nn.Module):
    def __init__(self, down=lambda: nn.Conv2d(4, 4, 3, 2, 1), stem=None, norm=nn.Identity):
        super().__init__()
        self.stem = stem or nn.Conv2d(3, 4, 3, padding=1)
        self.down = nn.ModuleList(down() for _ in range(3))
        self.up = nn.ModuleList(nn.Sequential(nn.Conv2d(8, 4, 1), norm(4)) for _ in range(3))
    def join(self, up, skip):
        return torch.cat([up, skip], 1)
    def forward(self, x):
        x, skips = self.stem(x), []
        for layer in self.down:
            skips.append(x)
            x = layer(x)
        for layer in self.up:
            x = layer(self.join(F.interpolate(x, scale_factor=2), skips.pop()))
        return x

def cropping(self, up, skip):
    return torch.cat([up[..., :skip.shape[2], :skip.shape[3]], skip], 1)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)
    def forward(self, ids, lengths):
        h = self.embed(ids)
        pads = torch.arange(lengths.max())[None, :] >= lengths[:, None]
        return self.attend(h, h, h, key_padding_mask=pads)[0]

def tokens(lengths, width):
    return torch.randint(1, 50, (len(lengths), width)) * (torch.arange(width) < lengths[:, None])

def alone(model, ids, lengths):
    return [model(row[None, :n], n[None])[0] for row, n in zip(ids, lengths)]

class Net(nn.Module):
    def __init__(self, buffer=False):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.register_buffer("scale", torch.arange(2.0) + 1 if buffer else None, persistent=False)

real = Net()
close = torch.testing.assert_close
"""

_AS_CROPPED = "UNet.join = cropping; close(y, shapesafe.unpatch(model)(x))"
_AS_PADDED = """
padded = F.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8), "reflect")
close(y, shapesafe.unpatch(model)(padded)[..., :x.shape[2], :x.shape[3]])
"""
_AS_ALONE = """
for row, expected in zip(y, alone(model, ids, lengths)):
    close(row[:len(expected)], expected)
"""
_LOADED = "close(model.state_dict(), real.state_dict())"
_UNET = "x = torch.rand(2, 3, 60, 80)\n# built\ny = model(x)"
_ON_META = 'with torch.device("meta"):\n    model = Net()\n'

FIXABLE = {
    "a U-Net at 60x80": Script(
        f"model = UNet()\n{_UNET}",
        r"torch.cat at \S+:15 got \(2, 4, 16, 20\) and \(2, 4, 15, 20\).\n"
        r"  16 was doubled from 8 at \S+:22.\n"
        r"  8 was rounded up from 15 at \S+:20, in the layer down.2.\n"
        r"Cause: the input is 60x80, and this model needs multiples of 8.\n"
        r"Fix: after the model is built, add shapesafe.patch\(model\)$",
        _AS_CROPPED,
    ),
    "a sum of skips, inside a pipeline that makes its own latents": Script(
        """
class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = UNet()
    def forward(self, text):
        return self.unet(torch.ones(1, 3, 20, 16) * text.mean())
UNet.join = lambda self, up, skip: (up + skip).repeat(1, 2, 1, 1)
model = Pipeline()
# built
y = model(torch.ones(1, 7))
""",
        r"torch.add at.*needs multiples of 8.*shapesafe.patch\(model.unet\)",
        """
UNet.join = lambda self, a, b: (a[..., :b.shape[2], :] + b).repeat(1, 2, 1, 1)
close(y, shapesafe.unpatch(model)(torch.ones(1, 7)))
""",
    ),
    "a model that a trainer holds, under autocast": Script(
        """
class Trainer:
    def __init__(self, net):
        self.net = net
    def step(self, x):
        with torch.autocast("cpu"):
            return self.net(x.bfloat16())
trainer, x = Trainer(UNet()), torch.rand(1, 3, 20, 16)
# built
y = trainer.step(x)
""",
        r"shapesafe.patch\(trainer.net\)",
        "UNet.join = cropping; shapesafe.unpatch(trainer.net); close(y, trainer.step(x))",
    ),
    "a U-Net whose patch would return a rounded size": Script(
        """
model = nn.Sequential(nn.AvgPool2d(2), UNet(), nn.Upsample(scale_factor=2))
x = torch.rand(1, 3, 37, 32)
# built
y = model(x)
""",
        r"multiples of 16.*shapesafe.any_size\(model, torch.rand\(1, 3, 48, 32\)\)",
        _AS_PADDED.replace("% 8", "% 16"),
    ),
    "a reshape into windows": Script(
        """
class Windows(nn.Module):
    def forward(self, x):
        b, c, h, w = x.shape
        windows = x.view(b, c, h // 8, 8, w // 8, 8)
        return (windows - windows.mean((3, 5), keepdim=True)).view(b, c, h, w)
model, x = Windows(), torch.rand(1, 3, 20, 27)
# built
y = model(x)
""",
        r"multiples of 8.*any_size",
        _AS_PADDED,
    ),
    "a loss on a rounded output": Script(
        """
model = nn.Sequential(nn.Conv2d(3, 3, 8, 8), nn.Upsample(scale_factor=8))
x = target = torch.rand(1, 3, 20, 27)
# built
y = model(x.to('cpu'))
score = real.body(torch.ones(4))
loss = F.mse_loss(y, target)
""",
        r"2 was rounded down from 20 at .* layer 0.*multiples of 8.*any_size",
        _AS_PADDED,
    ),
    "a skip around a submodule": Script(
        """
class Skip(nn.Sequential):
    def forward(self, x):
        return x + self[0](x)
inner = nn.Sequential(nn.Conv2d(3, 3, 4, 4), nn.Upsample(None, 4))
model = nn.Sequential(nn.AvgPool2d(2), Skip(inner))
x = torch.rand(1, 3, 20, 16)
# built
y = model(x)
""",
        r"the input is 20x16.*any_size\(model, ",
        "close(y, shapesafe.unpatch(model)(F.pad(x, (0, 0, 0, 4), 'reflect'))[:, :, :10])",
    ),
    "audio": Script(
        """
class Wave(nn.Conv1d):
    def forward(self, x):
        return x + F.interpolate(super().forward(x), scale_factor=4)
model, x = Wave(1, 1, 4, 4), torch.rand(2, 1, 102)
# built
y = model(x)
""",
        r"the input is 102, and this model needs multiples of 4.*dims=2",
        "close(y, shapesafe.unpatch(model)(F.pad(x, (0, 2)))[..., :102])",
    ),
    "a video U-Net with a fixed number of frames, and three outputs": Script(
        """
class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet, self.frames = UNet(), nn.Parameter(torch.rand(5, 1, 1))
    def forward(self, step, latent, text):
        x = (latent + self.frames + step + text.mean()).transpose(1, 2)
        y = self.unet(x.flatten(0, 1)).unflatten(0, x.shape[:2]).transpose(1, 2)
        return y, y.mean((2, 3, 4)), y.flatten(3)
model, x = Video(), (torch.tensor(3.0), torch.rand(1, 3, 5, 60, 80), torch.rand(1, 7, 8))
# built
y = model(*x)
""",
        r"rounded up from 15 .* layer unet.down.2.*multiple of 8 on axis 3.*patch\(model\)",
        _AS_CROPPED.replace("(x)", "(*x)"),
    ),
    "a mask for a batch that is padded to a fixed width": Script(
        """
model, lengths = Tagger(), torch.tensor([9, 4, 6])
ids = tokens(lengths, 16)
y = model(ids, lengths)
""",
        r"Cause: the mask at \S+:35 takes its width, 9,.*16 wide.*length_mask.*invert=True",
        _AS_ALONE,
    ),
    "a mask in a replica": Script(
        """
from unittest import mock
def parallel(model, *inputs):
    # Torch's own threads of DataParallel, with the CPU in place of two GPUs.
    shards = list(zip(*(x.chunk(2) for x in inputs)))
    accelerator = mock.MagicMock(current_accelerator=lambda: torch.device("cpu"))
    cuda = dict(current_stream=mock.DEFAULT, device=mock.DEFAULT, stream=mock.DEFAULT)
    with mock.patch("torch.accelerator", accelerator), mock.patch.multiple("torch.cuda", **cuda):
        return torch.cat(nn.parallel.parallel_apply([model] * 2, shards, devices=[0, 1]))
model, lengths = Tagger(), torch.tensor([214, 120, 94, 30])
ids = torch.randint(50, (4, 214))
y = parallel(model, ids, lengths)
""",
        r"94 was made by torch.arange at \S+:35.*Cause:.*replica.*214 wide.*length_mask",
        _AS_ALONE,
    ),
    "a mask from a helper": Script(
        """
def make_mask(n):
    longest = n.max().item()
    return (torch.arange(longest).expand(len(n), longest) < n.unsqueeze(1)).float()
class Mean(nn.Module):
    def forward(self, x, sizes):
        keep = make_mask(sizes)
        return (x * keep[:, None]).sum(-1) / sizes[:, None]
x = torch.rand(2, 3, 12) * torch.tensor([[[1.0] * 7 + [0] * 5], [[1] * 2 + [0] * 10]])
y = Mean()(x, torch.tensor([7, 2]))
""",
        r"replace `make_mask\(sizes\)` with .*like=x, dim=2, dtype=torch.float32",
        "close(y, torch.stack([x[0, :, :7].mean(-1), x[1, :, :2].mean(-1)]))",
    ),
    "a mask that is passed in": Script(
        """
class Sum(nn.Module):
    def forward(self, ids, mask):
        return ((ids + 1) * mask).sum(1)
lengths = torch.tensor([5, 3])
ids, mask = tokens(lengths, 8), torch.arange(5) < lengths[:, None]
y = Sum()(ids, mask)
""",
        r"add mask = shapesafe.length_mask\(lengths, like=ids\)",
        "close(y, ids.sum(1) + lengths)",
    ),
    "a prefix": Script(
        _ON_META
        + """state = {f"module.{k}": x for k, x in real.state_dict().items()}
model.load_state_dict(state, strict=False, assign=True)
model.to("cpu")
""",
        r"load_state_dict at \S+:55 ignored 4 of its 4 keys.*Cause: the prefix 'module.'",
        _LOADED,
    ),
    "a load with no assign": Script(
        _ON_META + 'model.load_state_dict(real.state_dict())\nmodel.to("cpu")',
        r"Cause: \S+:54 loads with assign=False",
        _LOADED,
    ),
    "loads into submodules, whose results are read": Script(
        _ON_META
        + """body = {f"net.{k}": x for k, x in real.body.state_dict().items()}
model.head.load_state_dict(real.head.state_dict(), assign=True)
missing, _ = model.body.load_state_dict(body, strict=False, assign=True)
model.to("cpu")
""",
        r"prefix 'net.'.*materialize\(model.body, body\)",
        _LOADED,
    ),
    "a buffer that no checkpoint holds": Script(
        _ON_META.replace("Net()", "Net(buffer=True)")
        + 'model.load_state_dict(real.state_dict(), assign=True)\nmodel.to("cpu")',
        r"Cause: no checkpoint holds an unsaved buffer.*scale.*deferred_init",
        f"{_LOADED}; assert model.scale.tolist() == [1, 2]",
    ),
    "images and label maps of different sizes": Script(
        """
data = [(torch.rand(3, 6 + i, 9 - i), torch.randint(5, (6 + i, 9 - i))) for i in range(2)]
for x, y in DataLoader(data, batch_size=2):
    pass
""",
        r"samples 0 and 1.*\(3, 6, 9\) and \(3, 7, 8\).*Cause:.*axes 1 and 2.*fill=\(None, -100\)",
        """
close(x[0], F.pad(data[0][0], (0, 0, 0, 1)))
close(y[1], F.pad(data[1][1], (0, 1), value=-100))
""",
    ),
    "dicts of tokens, in a worker": Script(
        """
data = [dict(ids=torch.arange(n) + 1, mask=torch.ones(n).long(), labels=torch.arange(n), id=n)
        for n in (2, 3)]
for step, batch in enumerate(DataLoader(data, batch_size=2, num_workers=1)):
    pass
""",
        r"in member ids.*Cause:.*axis 0",
        """
assert [x[0].tolist() for x in batch.values()] == [[1, 2, 0], [1, 1, 0], [0, 1, -100], 2]
""",
    ),
    "grey images that differ on another axis in a later batch": Script(
        "data = [torch.ones(size) for size in [(8, 9), (8, 7), (10, 7), (9, 9)]]\n"
        "sums = [x.sum().item() for i, x in zip(range(2), DataLoader(data, batch_size=2))]",
        r"dims=\(0, 1\)",
        "assert sums == [128, 151]",
    ),
    "tags in the middle of a tuple, for a loss with its own ignore_index": Script(
        """
data = [(torch.arange(n) + 2, torch.arange(n) % 2, n) for n in (2, 3)]
for ids, tags, n in DataLoader(data, batch_size=2):
    loss = F.cross_entropy(torch.zeros(2, 2, 3), tags, ignore_index=-1, reduction="sum")
""",
        r"fill=\(0, -1, None\)",
        "close(loss, 5 * torch.tensor(2.0).log())",
    ),
    "two masks, one with the time first and beside other comparisons": Script(
        """
class Net(nn.Module):
    def forward(self, speaker, ids, n):
        a = (ids != 3) & (torch.arange(n.max())[None] < n[:, None])
        b = torch.arange(n.max())[:, None] >= n[None] if ids is not None else None
        return a.sum(1), b.sum(0)
lengths = torch.tensor([5, 3])
y = Net()(torch.rand(2, 8), tokens(lengths, 8).clamp(max=1), lengths)
""",
        r"like=ids\)`, and .*like=ids, invert=True\).T`",
        "assert [x.tolist() for x in y] == [[5, 3], [3, 5]]",
    ),
    "a masked loss outside any model": Script(
        """
lengths = torch.tensor([5, 3])
ids, mask = tokens(lengths, 8), (torch.arange(5) < lengths[:, None])[..., None]
y = (torch.ones(2, 8, 2) * mask).sum((1, 2))
""",
        r"add mask = shapesafe.length_mask\(lengths, like=ids\)\[:, :, None\]",
        "assert y.tolist() == [10, 6]",
    ),
    "frames of features": Script(
        "for x in DataLoader([torch.ones(9, 8), torch.ones(7, 8)], batch_size=2):\n    pass",
        r"dims=\(0,\)",
        "assert x.sum(2).tolist() == [[8] * 9, [8] * 7 + [0] * 2]",
    ),
}

# Their cause is proved, but no fix is.
CAUSE_ALONE = {
    "another layout": Script(
        _ON_META
        + """state = {k.replace("head", "fc.0"): x for k, x in real.state_dict().items()}
model.load_state_dict(state, strict=False, assign=True)
model.to("cpu")
""",
        r"Cause: the checkpoint that \S+:55 loads has another layout.*fc.0.weight.*head.weight",
    ),
    "an absent module": Script(
        _ON_META
        + """state = {k: x for k, x in real.state_dict().items() if "head" not in k}
model.load_state_dict(state, strict=False, assign=True)
model.to("cpu")
""",
        r"Cause: the checkpoint that \S+:55 loads has no key for head.weight, head.bias",
    ),
    "a mask for the other order of axes": Script(
        "x = torch.rand(4, 77, 8)\n"
        "nn.MultiheadAttention(8, 2)(x, x, x, attn_mask=torch.zeros(77, 77))",
        r"Cause: the layer reads the batch and the time the other way round",
    ),
    "a binary mask, whose fill the script does not show": Script(
        "data = [(torch.ones(3, n, 8), torch.ones(n, 8).long()) for n in (6, 7)]\n"
        "for x, y in DataLoader(data, batch_size=2):\n"
        "    F.binary_cross_entropy_with_logits(x[:, 0], y.float())",
        r"Cause:.*only you know the fill for member 1",
    ),
    "speech and text, each with its own length": Script(
        "data = [(torch.ones(n, 8), torch.arange(m)) for n, m in [(50, 7), (61, 9)]]\n"
        "next(iter(DataLoader(data, batch_size=2)))",
        r"Cause: the samples differ in size on axis 0",
    ),
    "a replica's parameters": Script(
        """
from torch._utils import ExceptionWrapper
try:
    next(nn.Linear(1, 1)._replicate_for_data_parallel().parameters())
except StopIteration:
    record = ExceptionWrapper(where="in replica 0 on device 0")
record.reraise()
""",
        r"Cause: a replica of DataParallel has no parameters",
    ),
}

BUGS = {
    "a pool with no padding": Script(
        f"model = UNet(lambda: nn.MaxPool2d(3, 2))\n{_UNET}", r"was made from \d+ by .*max_pool2d"
    ),
    "a stem with no padding": Script(
        f"model = UNet(stem=nn.Conv2d(3, 4, 3))\n{_UNET}",
        r"8k\+2.*lacks its padding, or the model is built for such sizes",
    ),
    "a stem with no padding, before a sound U-Net": Script(
        f"model = nn.Sequential(nn.Conv2d(3, 3, 3), UNet())\n{_UNET}", r"8k\+2"
    ),
    "a stray slice": Script(
        "UNet.join = lambda self, up, skip: torch.cat([up[:, :, 1:], skip], 1)\n"
        f"model = UNet()\n{_UNET}",
        r"was made from \d+ by indexing",
    ),
    "a stray slice that goes unnoticed at even sizes": Script(
        """
class Net(nn.Module):
    def forward(self, x):
        return x + F.interpolate(F.max_pool2d(x[:, :, 1:], 2, ceil_mode=True), scale_factor=2)
Net()(torch.rand(1, 3, 31, 32))
""",
        r"30 was made from 31 by indexing",
    ),
    "features that the heads do not divide": Script(
        """
class Heads(nn.Module):
    def forward(self, x):
        assert x.shape[-1] % 4 == 0, "dim must be divisible by heads"
        return x
Heads()(torch.rand(2, 7, 10))
""",
        r"got \(2, 7, 10\)",
    ),
    "a loss that does not use the rounded output": Script(
        "model, x = nn.Sequential(nn.Conv2d(3, 3, 8, 8), nn.Upsample(scale_factor=8)), "
        "torch.rand(1, 3, 20, 16)\n"
        "y, old = model(x), torch.rand(1, 3, 16, 16)\nF.l1_loss(old, x)",
        r"old has shape",
    ),
    "a meta model that nothing loaded, beside another model's weights": Script(
        _ON_META + 'teacher = real.state_dict()\nmodel.to("cpu")', r"4 of the tensors"
    ),
    "features of two widths": Script(
        "next(iter(DataLoader([torch.ones(10, 768), torch.ones(10, 1024)], batch_size=2)))",
        r"their features",
    ),
    "a transposed sample": Script(
        "next(iter(DataLoader([torch.ones(80, 100), torch.ones(100, 80)], batch_size=2)))",
        r"the order of their axes",
    ),
    "a skip from the wrong level": Script(
        "UNet.join = lambda self, up, skip: torch.cat([up, F.avg_pool2d(skip, 2)], 1)\n"
        f"model = UNet()\n{_UNET}",
        r"7 was rounded down from 15",
    ),
    "a missing upsample": Script(
        """
class Flat(nn.Module):
    def forward(self, x):
        return x + F.max_pool2d(x, 2)
Flat()(torch.rand(1, 3, 15, 15))
""",
        r"7 was rounded down from 15",
    ),
    "RGBA": Script("UNet()(torch.rand(1, 4, 60, 80))", r"4 is axis 1 of the input x"),
    "two images of different sizes": Script(
        """
class Stereo(nn.Module):
    def forward(self, left, right):
        return torch.cat([F.avg_pool2d(left, 2), F.avg_pool2d(right, 2)], 1)
Stereo()(torch.rand(1, 3, 30, 32), torch.rand(1, 3, 32, 32))
""",
        r"30 is axis 2 of the input left.*32 is axis 2 of the input right",
    ),
    "a short last batch": Script(
        """
class Stateful(nn.Module):
    def forward(self, x):
        return torch.cat([F.avg_pool2d(x, 2), torch.zeros(8, 1, 4, 4)], 1)
Stateful()(torch.rand(7, 3, 8, 8))
""",
        r"7 is axis 0 of the input x.*8 was made by torch.zeros",
    ),
    "channels last": Script("UNet()(torch.rand(1, 60, 80, 3))", r"60 is axis 1 of the input x"),
    "a table of positions": Script(
        """
class Positions(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + self.table
model = Positions(3, 4, 8, 8)
model.table = nn.Parameter(torch.zeros(1, 4, 4, 4))
model(torch.rand(1, 3, 30, 30))
""",
        r"4 is a size of table",
    ),
    "a view that takes the rest for the batch": Script(
        """
class Flatten(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2).view(-1, 64)
Flatten()(torch.rand(1, 1, 30, 32))
""",
        r"view` at .* got \(1, 1, 15, 16\)",
    ),
    "lengths that omit special tokens": Script(
        "lengths = torch.tensor([9, 4, 6])\nTagger()(tokens(lengths + 2, 11), lengths)",
        r"9 was made by torch.arange.*or the lengths are wrong",
    ),
    "lengths that omit an end token, which is the pad token too": Script(
        "lengths = torch.tensor([9, 4, 6])\nTagger()(tokens(lengths, 10), lengths)",
        r"or the lengths are wrong",
    ),
    "boxes before the image": Script(
        "data = [dict(boxes=torch.ones(n, 4), image=torch.ones(3, 8, 8)) for n in (5, 6)]\n"
        "next(iter(DataLoader(data, batch_size=2)))",
        r"in member boxes",
    ),
    "lengths that were not divided by a stride": Script(
        "lengths = torch.tensor([16, 8])\nTagger()(tokens(lengths, 16)[:, ::2], lengths)",
        r"16 was made by torch.arange",
    ),
    "an assert on two inputs": Script(
        """
class Pair(nn.Module):
    def forward(self, a, b):
        assert a.shape == b.shape
Pair()(torch.rand(2, 5), torch.rand(2, 6))
""",
        r"5 is axis 1 of the input a.*6 is axis 1 of the input b",
    ),
    "a line outside any model": Script(
        "a, b = torch.rand(2, 5), torch.rand(2, 6)\nc = a + b",
        r"a has shape \(2, 5\), and b has shape \(2, 6\)",
    ),
    "a grey image among colour ones": Script(
        "next(iter(DataLoader([torch.ones(3, 8, 9), torch.ones(1, 8, 8)], batch_size=2)))",
        r"differ in their channels",
    ),
    "a sample that lacks an axis": Script(
        "next(iter(DataLoader([torch.ones(3, 8, 8), torch.ones(8, 8)], batch_size=2)))",
        r"differ in their number of axes",
    ),
    "boxes, which do not follow the image": Script(
        "data = [(torch.ones(3, 8, 8), torch.ones(n, 4)) for n in (5, 6)]\n"
        "next(iter(DataLoader(data, batch_size=2)))",
        r"\(5, 4\) and \(6, 4\) in member 1",
    ),
}

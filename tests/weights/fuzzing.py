"""Opens and loads mutated torch files and distributed metadata, under a cap on memory and time.

python -m tests.weights.fuzzing [ROUNDS]
"""

import argparse
import collections
import io
import os
import pickle
import pickletools
import random
import resource
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from shapesafe import MaterializeError, materialize

MORE_MEMORY, MOST_SECONDS = 1 << 30, 20
PLANTED = [
    b"cos\nsystem\n(Vexit 1\ntR",
    b"cthis\ns\n",
    b"(Vx\nibuiltins\nprint\n",
    b"cbuiltins\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R",
    b"\x8e" + b"\xff" * 7 + b"\x0f",
    b"r\xff\xff\xff\x7f",
    b"\x82\x01",
    b"})" + b"\x85" * 100_000 + b"Ns",
    b"})" + b"2\x86" * 200 + b"Ns",
    b"J\xff\xff\xff\x7f",
    b"J\xff\xff\xff\xff",
]
# The standard library imports these on first use, for text in a pickle, a zip file or JSON.
CODECS = ["raw_unicode_escape", "unicode_escape", "cp437", "utf-8-sig"]
CODECS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-be", "-le")]
WATCHED = ("import", "os.system", "os.mkdir", "exec", "subprocess.Popen", "pickle.find_class")


class Stateful(torch.nn.BatchNorm1d):
    def get_extra_state(self):
        return {"seen": [torch.ones(2), {1}]}

    def set_extra_state(self, state):
        self.state = state


def mutated(data, rng):
    """Whole opcodes are dropped, repeated, swapped and planted; or bytes are changed."""
    starts, stream = [], io.BytesIO(data)
    while data[stream.tell() :][:1] == b"\x80":
        starts += [at for _, _, at in pickletools.genops(stream)]
    pieces = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(pieces))
        changed = bytearray(pieces[at] or b"N")
        changed[rng.randrange(len(changed))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        other, planted = rng.choice(pieces), rng.choice(PLANTED)
        pieces[at] = rng.choice([b"", pieces[at] * 2, other, planted, changed, changed])
    return b"".join(pieces)


def writers(folder):
    """Each gives a path to load, after a mutation."""
    state = {"model": Stateful(3).state_dict(), "options": argparse.Namespace(at=Path("x"))}
    state["turned"] = torch.ones(2, 3).t()
    zipped, legacy, path = io.BytesIO(), io.BytesIO(), folder / "model.pt"
    torch.save(state, zipped)
    torch.save(state, legacy, _use_new_zipfile_serialization=False)
    dcp.save({"model": state["model"]}, checkpoint_id=folder / "chunks")
    metadata = pickle.loads((folder / "chunks/.metadata").read_bytes())
    metadata.storage_meta = None  # It holds a random id.
    members = {
        name: zipfile.ZipFile(zipped).read(name) for name in zipfile.ZipFile(zipped).namelist()
    }

    def archive(change):
        with zipfile.ZipFile(path, "w") as new:
            for name, data in members.items():
                new.writestr(name, change(data) if name.endswith("data.pkl") else data)
        return path

    def stream(change):
        path.write_bytes(change(legacy.getvalue()))
        return path

    def chunks(change):
        (folder / "chunks/.metadata").write_bytes(change(pickle.dumps(metadata)))
        return folder / "chunks"

    return archive, stream, chunks


def outcome(path):
    try:
        materialize(Stateful(3, device="meta"), path, strict=False)
    except MaterializeError:
        return "refused"
    return "loaded"


def main(rounds):
    warnings.simplefilter("ignore")
    rng, counts, events = random.Random(0), collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        kinds = writers(Path(folder))
        assert {outcome(write(bytes)) for write in kinds} == {"loaded"}
        for codec in CODECS:
            "".encode(codec)
        held = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (held + MORE_MEMORY, -1))
        sys.addaudithook(lambda name, args: name in WATCHED and events.append((name, args[0])))
        for index in range(rounds):
            path, start = kinds[index % 3](lambda data: mutated(data, rng)), time.process_time()
            counts[outcome(path)] += 1
            assert time.process_time() - start < MOST_SECONDS, f"round {index} took too long"
            assert not events, f"round {index} caused {events}"
    print(dict(counts))
    assert min(counts["loaded"], counts["refused"]) > rounds // 50


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30_000)

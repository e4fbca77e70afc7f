"""Runs jobs whose outputs are on a GPU, with reading, transfer and conversion overlapped.

    file --host threads--> pinned buffer --copy stream--> device buffer --caller's stream--> weights

Only the caller's stream ever touches the weights, so they are its own, as any new tensor is.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from ..._kernels.convert.copying import gather, reader_threads
from ..._kernels.convert.plan import Job, batches
from .jobs import convert

# One buffer for each of the three stages. Torch's pinned allocator rounds up to a power of two.
BUFFERS = 3
BUFFER_BYTES = 32 << 20


class Gpu:
    """Makes every CUDA call of the pipeline, so that a test can stand in for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.caller = torch.cuda.current_stream(device)
        self.copier = torch.cuda.Stream(device)

    def pinned(self, nbytes: int) -> Tensor:
        with torch.cuda.device(self.device):  # Or pinning would make a context on GPU 0.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, out: Tensor, pinned: Tensor) -> None:
        """Queue a copy on `copier`."""
        with torch.cuda.device(self.device), torch.cuda.stream(self.copier):
            out.copy_(pinned, non_blocking=True)

    def convert(self, jobs: list[Job], flags: Tensor) -> None:
        """Queue the kernel on `caller`."""
        convert(jobs, flags)


class _Buffer:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.pinned = gpu.pinned(nbytes)
        self.on_device = torch.empty(nbytes, dtype=torch.uint8, device=gpu.device)
        self.uploaded: torch.cuda.Event | None = None
        # The allocator may hand out memory that earlier work on the caller's stream still uses.
        self.consumed = gpu.caller.record_event()


def run_on_gpu(
    jobs: Iterable[Job], flags: Tensor, advance: Callable[[int], None], gpu: Gpu
) -> None:
    """Run the jobs through a ring of pinned buffers.

    When this returns or raises, the GPU has finished with every buffer and flag.
    """
    buffers: list[_Buffer] = []
    threads = reader_threads()

    def from_elsewhere() -> Iterator[Job]:
        for job in jobs:
            source = job.source
            if type(source) is Tensor and source.is_cuda and source.device == gpu.device:
                gpu.convert([job], flags)
                advance(job.nbytes)
            else:
                yield job

    try:
        for turn, (batch, nbytes) in enumerate(batches(from_elsewhere(), BUFFER_BYTES)):
            if turn < BUFFERS:
                # A batch well short of full is the last, and pinning memory is slow.
                buffers.append(_Buffer(gpu, nbytes if 2 * nbytes < BUFFER_BYTES else BUFFER_BYTES))
            buffer = buffers[turn % BUFFERS]
            if buffer.uploaded is not None:
                buffer.uploaded.synchronize()
            gathered = gather(batch, buffer.pinned, buffer.on_device, threads)
            gpu.copier.wait_event(buffer.consumed)
            gpu.upload(buffer.on_device[:nbytes], buffer.pinned[:nbytes])
            buffer.uploaded = gpu.copier.record_event()
            gpu.caller.wait_event(buffer.uploaded)
            gpu.convert(gathered, flags)
            buffer.consumed = gpu.caller.record_event()
            advance(nbytes)
    except BaseException:
        # A copy in flight would land in memory that is about to be freed. If waiting fails too,
        # the first error is the one that explains it.
        with suppress(RuntimeError):
            _drain(gpu)
        raise
    finally:
        threads.shutdown(cancel_futures=True)
    _drain(gpu)


def _drain(gpu: Gpu) -> None:
    gpu.copier.synchronize()
    gpu.caller.synchronize()

"""A GPU for the pipeline, in host memory, whose streams can put off their work."""

from collections import deque

import torch

from shapesafe._weights.read import gpu as pipeline
from shapesafe._weights.read import reader
from shapesafe._weights.read.jobs import convert


class Event:
    def __init__(self, stream):
        self.stream, self.done = stream, False

    def complete(self):
        self.done = True

    def synchronize(self):
        while not self.done:
            self.stream.step()


class Stream:
    """Does its work in order: at once if it is prompt, and else only when something waits."""

    def __init__(self, prompt):
        self.prompt, self.queue = prompt, deque()

    def submit(self, work):
        self.queue.append(work)
        if self.prompt:
            self.synchronize()

    def step(self):
        self.queue.popleft()()

    def synchronize(self):
        while self.queue:
            self.step()

    def record_event(self):
        event = Event(self)
        self.submit(event.complete)
        return event

    def wait_event(self, event):
        self.submit(event.synchronize)


class StandInGpu:
    device = torch.device("cpu")

    def __init__(self, prompt):
        self.caller, self.copier = Stream(prompt == "caller"), Stream(prompt == "copier")
        self.pinned_bytes = self.uploads = self.most_uploads = 0

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        return torch.full((nbytes,), 0xFF, dtype=torch.uint8, device="cpu")

    def upload(self, out, pinned):
        def copy():
            out.copy_(pinned)
            self.uploads -= 1

        self.uploads += 1
        self.most_uploads = max(self.most_uploads, self.uploads)
        self.copier.submit(copy)

    def convert(self, jobs, flags):
        self.caller.submit(lambda: convert(jobs, flags))


def install_gpu(monkeypatch, prompt=None):
    """Send loads onto the CPU through the pipeline."""
    gpu = StandInGpu(prompt)
    monkeypatch.setattr(reader, "run_on_host", lambda *args: pipeline.run_on_gpu(*args, gpu))
    return gpu

"""What a Triton call costs the host, with the driver's launch stubbed out. It needs no GPU.

    python -m tests.support.host_time

The tensors are on the CPU, and backward is called without autograd's engine. A real call adds
the driver's own time to each launch.
"""

import statistics
import sys
import timeit

import torch

import shapesafe
from tests.support import stub_driver
from tests.support.emulation import runs_of, unchecked


def calls():
    up, skip, low = (torch.rand(2, 16, n, n) for n in (8, 7, 4))
    lengths = torch.tensor([5, 3])
    mask = shapesafe.attention_mask(lengths, 64, causal=True)
    resized = shapesafe.fit(low.requires_grad_(), like=skip, resize="nearest")
    return {
        "cat": lambda: shapesafe.cat([up, skip], 1, like=skip),
        "add": lambda: shapesafe.add(up, skip, like=skip),
        "a resize's backward": lambda: resized.grad_fn.apply(skip),
        "length_mask": lambda: shapesafe.length_mask(lengths, 64),
        "a causal mask's sdpa()": mask.sdpa,
    }


def cost(call):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    call()
    sys.setprofile(None)
    seconds = statistics.median(timeit.repeat(call, number=1000, repeat=21)) / 1000
    return f"{seconds * 1e6:5.1f} µs, {events.count('call'):2} Python calls"


def main():
    stub_driver.install()
    print(f"{'':26}{'The whole call':28}Its Triton backend")
    with unchecked("triton"):
        for name, call in calls().items():
            with torch.no_grad():
                with runs_of("triton") as runs:
                    call()
                print(f"{name:26}{cost(call):28}{cost(*runs)}")


if __name__ == "__main__":
    main()

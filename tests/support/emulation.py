"""Catches the launches that a call makes, and runs their sm_90 machine code with no GPU."""

import ctypes
import functools
import random
import re
import tempfile
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import shapesafe
from shapesafe._kernels import all_kernels
from shapesafe._runtime import backends, launch
from shapesafe._runtime.tensors import extent_of
from tests.support import gpu_compile, host_build, sass, stub_driver
from tests.support.backends import cuda_on_host
from tests.support.host_build import run
from tests.support.tensors import Fenced


class Launch(NamedTuple):
    code: tuple
    arguments: bytes
    blocks: int
    threads: int


def measure(backend, prepare, most_blocks=None, tolerance=0):
    """The instructions of a call for each 16 bytes of its output, which must be the reference's.

    `prepare()` gives the call, a function of nothing. Of a launch with more than `most_blocks`,
    one block is drawn from each of that many equal stretches.
    """
    with shapesafe.use_backend("torch"):
        expected = prepare()()
    catch = _catch_cuda if backend == "cuda" else _catch_triton
    with catch() as launches, unchecked(backend):
        call = prepare()
        launches.clear()
        with runs_of(backend) as runs:
            out = call()
    assert launches, f"the {backend} backend did not run"
    written = _bytes_of(out).fill_(Fenced.MARK)
    tensors = [x for x in tree_leaves([each.args[1:] for each in runs]) if torch.is_tensor(x)]
    spans = [(x.data_ptr(), _bytes_of(x).numel()) for x in tensors if x.numel()]
    issued, is_whole = 0, True
    for code, arguments, blocks, threads in launches:
        count, draw = min(blocks, most_blocks or blocks), random.Random(0).randrange
        chosen = [draw(i * blocks // count, (i + 1) * blocks // count) for i in range(count)]
        machine = sass.Machine(arguments, chosen, threads, spans)
        machine.run(*code)
        issued += machine.issued * blocks / count
        is_whole &= count == blocks
    is_marked = (written == Fenced.MARK).view(-1, out.itemsize).all(1)
    assert not is_marked.all() and out.stride() == expected.stride()
    is_right = (written == _bytes_of(expected)).view(-1, out.itemsize).all(1)
    if tolerance:
        values = written.view(out.dtype), _bytes_of(expected).view(out.dtype)
        is_right = torch.isclose(*values, tolerance, tolerance)
    assert (is_right | (is_marked & (not is_whole))).all(), "wrong values"
    return 32 * issued * 16 / out.nbytes


def _bytes_of(x):
    return x.detach().as_strided([extent_of(x.shape, x.stride())], [1]).view(torch.uint8)


@contextmanager
def runs_of(backend):
    """Lists each call of the backend's `run`, in any kernel, as a `partial`."""
    runs = []

    def noting(run):
        def note_and_run(*arguments):
            runs.append(functools.partial(run, *arguments))
            return run(*arguments)

        return note_and_run

    with ExitStack() as stack:
        for each in (k.load(backend) for k in all_kernels() if backend in k.backends):
            stack.enter_context(mock.patch.object(each, "run", noting(each.run)))
        yield runs


@contextmanager
def unchecked(backend):
    """Forces a backend that could not pass its self-check, since its launches do nothing."""
    with (
        mock.patch.object(backends, "why_unavailable", lambda *given: None),
        mock.patch.object(launch, "_examine", lambda *given: launch._SelfCheck(passed=True)),
        mock.patch.dict(launch._chosen),
        shapesafe.use_backend(backend),
    ):
        yield


@contextmanager
def _hooked(library, name, callback):
    hook = ctypes.c_void_p.in_dll(library, name)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


@contextmanager
def _catch_cuda():
    launches, text, number = [], ctypes.c_char_p, ctypes.c_int64

    @ctypes.CFUNCTYPE(None, text, text, ctypes.c_void_p, number, number, ctypes.c_int)
    def take(body, plan_type, plan, size, blocks, threads):
        launches.append((body, plan_type, ctypes.string_at(plan, size), blocks, threads))

    library = ctypes.CDLL(host_build.load(sanitized=False).__file__)
    with cuda_on_host(), _hooked(library, "shapesafe_on_launch", take):
        yield launches
    launches[:] = [Launch(_cuda_code(body, plan), *rest) for body, plan, *rest in launches]


@functools.cache
def _cuda_code(body, plan_type):
    body, plan_type = run(["c++filt", "-t", body.decode(), plan_type.decode()]).splitlines()
    kernels = _disassemble(gpu_compile.build_cuda(re.search(r"::(\w+)::", body)[1], 90)[0])
    names = run(["c++filt", *kernels]).splitlines()
    pattern = rf"kernel<{re.escape(body)}, \d+, {re.escape(plan_type)} ?>"
    (listing,) = [x for x, n in zip(kernels.values(), names, strict=True) if re.search(pattern, n)]
    return sass.parse(listing)


@contextmanager
def _catch_triton():
    launches, driver = [], stub_driver.install()

    @stub_driver.OnLaunch
    def take(configuration, handle, pointers):
        kernel, arguments = driver.loaded[handle], b""
        for i, size in enumerate(_argument_sizes(kernel)):
            arguments += bytes(-len(arguments) % size) + ctypes.string_at(pointers[i], size)
        launches.append((kernel, arguments, configuration[0], configuration[3]))

    with _hooked(driver.library, "stub_on_launch", take):
        yield launches
    launches[:] = [Launch(_triton_code(kernel), *rest) for kernel, *rest in launches]


def _argument_sizes(kernel):
    entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.S)[1]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]


@functools.cache
def _triton_code(kernel):
    return sass.parse(_disassemble(kernel.asm["cubin"])[kernel.name])


@functools.cache
def _disassemble(cubin):
    """Each kernel's listing, by its name."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = run([triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name])
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))

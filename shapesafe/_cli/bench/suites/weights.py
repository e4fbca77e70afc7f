"""Times loads of a checkpoint, each in a fresh process, until every byte is usable.

The process is idle for a while, and then loads once. A time covers building the model, filling it,
and what shapesafe imports on first use. Peak memory is what is resident above the imports. A load
that leaves its weights mapped owns no memory, so it is listed apart and not compared.
"""

from __future__ import annotations

import importlib.util
import inspect
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from safetensors.torch import load_file

from ..case import Case, Settings, Timing, WrongResult
from ..harness import interleave, working_backends
from ..loads import loaders, probe
from ..loads.loaders import Load, Loader
from ..loads.models import Model, write_checkpoint
from ..processes import IDLE_SECONDS, Worker

F32, BF16 = torch.float32, torch.bfloat16

_ROUNDS = 3

_QUICK = Model("decoder", layers=2, width=768, vocabulary=8000)
_DECODER = Model("decoder", layers=4, width=2048, vocabulary=16000)
_BERT = Model("bert", layers=12, width=768, vocabulary=30522)
_LLAMA = replace(_DECODER, kind="llama")
_FIVE_GB = Model("decoder", layers=11, width=4096)
_SEVEN_B = Model("decoder", layers=32, width=4096)
_EXPERTS = Model("mixtral", layers=3, width=1024, vocabulary=16000)
_272_TENSORS = Model("decoder", layers=30, width=64, vocabulary=100)
# What the peers import on first use is not timed. What shapesafe does, is.
_IMPORTS = [probe.__name__, "shapesafe._cli.bench.loads.warm_meta"]
_TRANSFORMERS = [
    f"transformers:{name}" for name in ("BertModel", "LlamaForCausalLM", "MixtralForCausalLM")
]


@dataclass(frozen=True)
class _Contender:
    name: str
    role: str
    loader: Loader
    backend: str | None = None
    model: Model | None = None  # If it loads another model than the case's.


class _Workshop:
    """Keeps the workers and checkpoints that cases share, until the last case is gone."""

    def __init__(self) -> None:
        self._workers: dict[tuple[str, ...], Worker] = {}
        self._paths: dict[tuple[Model, torch.dtype], str] = {}
        self._folder = tempfile.mkdtemp(prefix="shapesafe-bench-")
        weakref.finalize(self, _clean_up, self._workers, self._folder)

    def worker(self, model: Model, loader: Loader | None = None) -> Worker:
        """Return a worker that has imported only what this load needs, as a script would."""
        imports = tuple(_TRANSFORMERS) if model.from_transformers else ()
        if (model.from_transformers or loader is loaders.with_accelerate) and _has("accelerate"):
            imports += ("accelerate",)
        if imports not in self._workers:
            self._workers[imports] = Worker([*_IMPORTS, *imports])
        return self._workers[imports]

    def checkpoints(self, models: Sequence[Model], dtype: torch.dtype) -> list[str]:
        """Return the checkpoints' paths. It deletes any other, so the disk holds one case only."""
        for key in [key for key in self._paths if key[0] not in models or key[1] != dtype]:
            shutil.rmtree(os.path.dirname(self._paths.pop(key)))
        for model in models:
            if (model, dtype) not in self._paths:
                path = os.path.join(tempfile.mkdtemp(dir=self._folder), "model.safetensors")
                self.worker(model).call_in_new_process(write_checkpoint, model, dtype, path)
                self._paths[model, dtype] = path
        return [self._paths[model, dtype] for model in models]


def _clean_up(workers: dict[tuple[str, ...], Worker], folder: str) -> None:
    for worker in workers.values():
        worker.close()
    shutil.rmtree(folder, ignore_errors=True)


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def cases(settings: Settings) -> Iterator[Case]:
    if sys.platform != "linux":
        reason = "it needs Linux, to see what a load maps and holds"
        yield Case("every load", "loading", 0, list, skipped=reason)
        return
    workshop, device = _Workshop(), settings.device
    backends = working_backends(device)
    best = backends[0]
    ours = _Contender(best, "ours", loaders.deferred, best)
    from_meta = _Contender(f"{best}, meta model", "ours", loaders.meta, best)

    def case(
        group: str,
        model: Model,
        stored: torch.dtype,
        dtype: torch.dtype,
        contenders: Sequence[_Contender],
        rounds: int,
        name: str = "",
    ) -> Case:
        read, held = (model.parameters() * kind.itemsize for kind in (stored, dtype))
        dtypes = " to ".join(str(d).removeprefix("torch.") for d in dict.fromkeys([stored, dtype]))
        load = Load(model, "", dtype, device, is_cold=group == "cold cache")
        rounds = min(rounds, 2) if settings.quick else rounds
        idle = 0 if settings.quick else IDLE_SECONDS
        measure = partial(_measure, workshop, load, stored, contenders, rounds, idle)
        name = name or f"{model.kind}, {dtypes}, {held / 1e6:,.0f} MB"
        return Case(
            name,
            group,
            read,
            measure,
            2 * read + held,
            headline=model is decoder and group in ("cast", "no cast"),
        )

    def against_peers(model: Model, stored: torch.dtype, dtype: torch.dtype) -> Case:
        contenders = [ours]
        if model is decoder and stored == F32:
            contenders += [from_meta, *(replace(ours, name=b, backend=b) for b in backends[1:])]
        contenders += _peers(model, settings)
        if device.type == "cuda":
            contenders.append(_Contender("pinned copy", "limit", loaders.pinned_copy))
        elif stored == dtype and model is decoder:
            contenders.append(_Contender("mmap=True", "aside", loaders.meta_mapped))
            contenders.append(_Contender("bare read", "limit", loaders.bare_read))
        group = "no cast" if stored == dtype else "cast"
        return case(group, model, stored, dtype, contenders, _ROUNDS)

    decoder = _QUICK if settings.quick else _DECODER
    eager = _Contender("eager build, load_state_dict", "peer", loaders.eager)
    if not settings.quick:
        yield against_peers(decoder, BF16, BF16)
        yield against_peers(decoder, BF16, F32)
    else:
        yield against_peers(decoder, F32, F32)
    yield against_peers(decoder, F32, BF16)
    yield case("eager", decoder, F32, F32, [ours, eager], 1 if settings.quick else _ROUNDS)
    if settings.quick:
        return
    if _has("transformers"):
        yield against_peers(_BERT, F32, F32)
        yield against_peers(_BERT, F32, BF16)
        yield against_peers(_LLAMA, BF16, BF16)
        library = _Contender("from_pretrained", "peer", loaders.from_pretrained)
        yield case("experts", _EXPERTS, BF16, BF16, [ours, library], _ROUNDS)
    yield case(
        "cold cache", decoder, BF16, BF16, [ours, *list(_peers(decoder, settings))[:3]], _ROUNDS
    )
    planning = _Contender("dry_run=True", "ours", loaders.plan_only)
    yield case(
        "planning", _272_TENSORS, BF16, BF16, [planning], 5, "imports and a plan, 272 tensors"
    )
    assign = _Contender("safetensors, assign", "aside", loaders.assign)
    yield case("memory", _FIVE_GB, BF16, BF16, [from_meta, assign], 1)
    yield Case("deferred_init, 7B parameters", "memory", 0, partial(_record, workshop, device))
    many, few = (Model("tiny layers", layers, width=16) for layers in (25_000, 2_500))
    scaling = [
        _Contender(best, "ours", loaders.materialize_only, best),
        _Contender("5,000 tensors", "aside", loaders.materialize_only, best, few),
    ]
    yield case("scaling", many, F32, F32, scaling, 3, "materialize alone, 50,000 tensors")
    if _has("transformers"):
        many, few = (Model("mixtral", layers, width=64, vocabulary=100) for layers in (400, 40))
        scaling = [scaling[0], replace(scaling[1], name="1,243 tensors", model=few)]
        yield case("scaling", many, BF16, BF16, scaling, 3, "with stacked experts, 12,403 tensors")


def _peers(model: Model, settings: Settings) -> Iterator[_Contender]:
    yield _Contender("safetensors, to_empty", "peer", loaders.to_empty)
    yield _Contender("safetensors, assign", "peer", loaders.assign)
    if "backend" in inspect.signature(load_file).parameters:
        yield _Contender("safetensors, pread", "peer", loaders.assign_pread)
    if _has("accelerate") and not (settings.quick or model.from_transformers):
        yield _Contender("accelerate", "peer", loaders.with_accelerate)
    if model.from_transformers and (settings.device.type == "cpu" or _has("accelerate")):
        yield _Contender("from_pretrained", "peer", loaders.from_pretrained)


def _measure(
    workshop: _Workshop,
    load: Load,
    stored: torch.dtype,
    contenders: Sequence[_Contender],
    rounds: int,
    idle: float,
) -> list[Timing]:
    models = [contender.model or load.model for contender in contenders]
    paths = workshop.checkpoints(models, stored)
    loads = [replace(load, model=m, path=path) for m, path in zip(models, paths, strict=True)]
    expected = {
        one: workshop.worker(one.model).call_in_new_process(probe.expected_digest, one)
        for one in set(loads)
    }

    def sample(contender: _Contender, one: Load) -> probe.Sample:
        task = probe.probe, contender.loader, one, contender.backend
        worker = workshop.worker(one.model, contender.loader)
        taken = worker.call_in_new_process(*task, contender.role != "limit", idle)
        if taken.digest not in (None, expected[one]):
            raise WrongResult(f"{contender.name} loaded other weights than the file's")
        # Only its small tensors stay mapped, and they have been touched.
        return taken._replace(mapped=False) if one.model.kind == "mixtral" else taken

    samples = interleave(
        [partial(sample, *pair) for pair in zip(contenders, loads, strict=True)], rounds
    )
    return [_timing(*pair) for pair in zip(contenders, samples, strict=True)]


def _record(workshop: _Workshop, device: torch.device) -> list[Timing]:
    contender = _Contender("deferred_init", "ours", loaders.deferred_only)
    task = probe.probe, contender.loader, Load(_SEVEN_B, "", BF16, device), None, False
    return [
        _timing(contender, [workshop.worker(_SEVEN_B).call_in_new_process(*task) for _ in range(3)])
    ]


def _timing(contender: _Contender, samples: Sequence[probe.Sample]) -> Timing:
    name, role = contender.name, contender.role
    if samples[0].mapped:
        name, role = f"{name} (mapped)", "aside"
    peak = max(sample.peak_bytes for sample in samples)
    return Timing.of(name, role, [sample.seconds for sample in samples], peak_bytes=peak)

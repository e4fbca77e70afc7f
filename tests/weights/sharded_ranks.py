"""One of two gloo ranks for test_distributed.py: runs each scenario, and notes how it went."""

import copy
import datetime
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from shapesafe import MaterializeError, deferred_init, materialize
from shapesafe._weights import staging
from shapesafe._weights.commit import Transaction
from tests.support.tensors import assert_identical
from tests.weights.models import built, on_meta

SCENARIOS = []
RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
LARGE_LAYERS, LARGE_WIDTH = 16, 2048


def scenario(function):
    SCENARIOS.append(function)
    return function


class Net(nn.Module):
    """Seven and five rows split unevenly, and one row leaves the second rank nothing."""

    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(7, 4, padding_idx=5), nn.Linear(4, 5)
        self.back, self.gate = nn.Linear(5, 4), nn.Linear(4, 1)
        self.head = nn.Linear(4, 7, bias=False)
        self.register_buffer("offset", torch.full((4,), 0.5))
        nn.init.trunc_normal_(self.back.weight, std=0.3)
        self.tie_weights()

    def tie_weights(self):
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.back(self.body(self.embed(tokens)).tanh()) + self.offset
        return self.head(x * self.gate(x).sigmoid())


def large():
    return nn.Sequential(*(nn.Linear(LARGE_WIDTH, LARGE_WIDTH, False) for _ in range(LARGE_LAYERS)))


def sharded(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard  # Too slow to import as tests are collected.

    mesh = mesh or init_device_mesh("cpu", (2,))
    if isinstance(model, Net):
        fully_shard(model.body, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def reference(folder):
    model = Net()
    model.load_state_dict(torch.load(folder / "net.pt", weights_only=True))
    return model


def assert_shards_of(model, whole):
    for name, value in whole.named_parameters():
        parameter = model.get_parameter(name)
        rows = -(-len(value) // 2)
        assert_identical(parameter.to_local(), value[rows * dist.get_rank() :][:rows])
        assert parameter.dtype == value.dtype


def train_beside(model, whole, optimizer=None):
    tokens = torch.arange(7)
    for each, chosen in ((model, optimizer), (whole, None)):
        chosen = chosen or torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(2):
            nn.functional.cross_entropy(each(tokens), tokens.flip(0)).backward()
            chosen.step()
            chosen.zero_grad()
    for name, value in whole.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).full_tensor(), value)


def error_of(model, *args, **kwargs):
    """The error that each rank gets, once its model is seen to be still empty."""
    try:
        materialize(model, *args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        assert all(p.is_meta and p.to_local().is_meta for p in model.parameters())
        return error
    raise AssertionError("the load did not fail")


def status(field, path="/proc/self/status"):
    with open(path) as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


@scenario
def loads_uneven_and_empty_shards_and_trains(folder):
    for build in (on_meta, deferred_init):
        for file in ("net.safetensors", "net.pt"):
            model, whole = sharded(built(build, Net)), reference(folder)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            materialize(model, folder / file)
            assert_shards_of(model, whole)
            assert len(model.gate.weight.to_local()) == 1 - dist.get_rank()
            train_beside(model, whole, optimizer)


@scenario
def casts_as_it_loads(folder):
    model, whole = sharded(built(deferred_init, Net)), reference(folder).double()
    materialize(model, folder / "net.safetensors", dtype=torch.float64)
    assert_shards_of(model, whole)
    train_beside(model, whole)


@scenario
def loads_again_after_a_forward_pass(folder):
    model = sharded(Net())
    with torch.no_grad():
        model(torch.arange(7))
    materialize(model, folder / "net.safetensors")
    train_beside(model, reference(folder))


@scenario
def initialised_shards_are_slices_of_the_first_ranks_tensor(folder):
    cases = [(deferred_init, None, ()), (on_meta, folder / "net.safetensors", ["body", "gate"])]
    for build, source, init in cases:
        torch.manual_seed(0)
        whole = built(build, Net)
        materialize(whole, source, init=init)
        torch.manual_seed(dist.get_rank())
        model = sharded(built(build, Net))
        materialize(model, source, init=init)
        assert_shards_of(model, whole)
        train_beside(model, whole)


@scenario
def casts_and_edits_after_sharding_are_recorded(folder):
    def edited(model):
        nn.init.ones_(model.body.bias)
        model.back.weight.data.mul_(3)
        materialize(model.double())
        return model

    torch.manual_seed(0)
    whole = edited(built(deferred_init, Net))
    torch.manual_seed(0)
    assert_shards_of(edited(sharded(built(deferred_init, Net))), whole)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = edited(built(deferred_init, lambda: sharded(Net(), mesh)))
    assert_shards_of(model, whole)
    train_beside(model, whole)


@scenario
def a_random_draw_on_a_shard_is_refused(folder):
    for draw in (
        nn.init.normal_,
        nn.init.trunc_normal_,
        nn.init.orthogonal_,
        lambda parameter: parameter.data.uniform_(),
        lambda parameter: nn.init.trunc_normal_(parameter.data),
    ):
        model = sharded(built(deferred_init, Net))
        draw(model.body.weight)
        assert "after it was sharded" in str(error_of(model))
        materialize(model, folder / "net.safetensors")


@scenario
def a_deferred_shard_can_be_copied_and_pickled(folder):
    weight = sharded(built(deferred_init, Net)).body.weight
    for twin in copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert (twin.shape, twin.placements) == (weight.shape, weight.placements)
        assert twin.is_meta and twin.requires_grad and isinstance(twin, nn.Parameter)


@scenario
def a_lost_tie_is_refused(folder):
    model = built(on_meta, Net)
    model.head.weight = nn.Parameter(torch.empty_like(model.head.weight))
    sharded(model)
    message = str(error_of(model, folder / "net.safetensors"))
    assert ". Call model.tie_weights() before fully_shard" in message


@scenario
def takes_other_axes_and_meshes(folder):
    from torch.distributed.tensor import Shard

    torch.manual_seed(0)
    whole = nn.Linear(4, 6, bias=False)
    model = sharded(built(on_meta, nn.Linear, 4, 6, False), shard_placement_fn=lambda p: Shard(1))
    materialize(model, whole.state_dict())
    assert_identical(model.weight.to_local(), whole.weight.chunk(2, 1)[dist.get_rank()])
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        model = sharded(built(on_meta, Net), mesh)
        materialize(model, folder / "net.safetensors")
        train_beside(model, reference(folder))


@scenario
def works_on_top_of_tensor_parallelism(folder):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.manual_seed(0)
    whole = nn.Linear(4, 8)
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        model = parallelize_module(
            built(on_meta, nn.Linear, 4, 8), mesh["tensor"], ColwiseParallel()
        )
        materialize(sharded(model, mesh["data"]), whole.state_dict())
        assert_identical(model.weight.full_tensor(), whole.weight)


@scenario
def a_failure_on_one_rank_is_an_error_on_all(folder):
    good = folder / "net.safetensors"
    do = Transaction.do

    def interrupted(self):
        do(self)
        raise KeyboardInterrupt

    failures = [
        ({"source": folder / "absent"}, None, MaterializeError),
        ({"dtype": "wrong"}, None, ValueError),
        ({}, mock.patch.object(staging, "load", side_effect=MemoryError), MemoryError),
        ({}, mock.patch.object(Transaction, "do", interrupted), KeyboardInterrupt),
    ]
    model = sharded(built(deferred_init, Net))
    for index, (options, patch, expected) in enumerate(failures):
        if dist.get_rank() == index % 2:
            with patch or mock.patch.dict({}):
                assert type(error_of(model, **{"source": good, **options})) is expected
        else:
            message = str(error_of(model, good))
            assert f"Rank {index % 2} failed" in message and expected.__name__ in message
    materialize(model, good)
    train_beside(model, reference(folder))


@scenario
def ctrl_c_inside_an_exchange_strands_no_rank(folder):
    gather, signals = dist.all_gather_object, [signal.SIGINT] * dist.get_rank()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(*args, **kwargs):
        if signals:
            signal.raise_signal(signals.pop())
        gather(*args, **kwargs)

    with mock.patch.object(dist, "all_gather_object", interrupted):
        error = error_of(sharded(built(on_meta, Net)), folder / "net.safetensors")
    assert type(error) is (KeyboardInterrupt if dist.get_rank() else MaterializeError)


@scenario
def a_value_out_of_range_in_one_shard_fails_both(folder):
    state = reference(folder).state_dict()
    state["body.weight"][-1] = 1e6
    assert "body.weight" in str(error_of(sharded(built(on_meta, Net)), state, dtype=torch.half))


@scenario
def one_rank_may_make_a_dry_run_alone(folder):
    model = sharded(built(on_meta, Net))
    if dist.get_rank():
        assert materialize(model, folder / "net.safetensors", dry_run=True).tied == ["head.weight"]


@scenario
def reads_only_its_own_part_of_a_converted_tensor(folder):
    def stacked(state):
        return {"weight": torch.cat([state[f"{index}.weight"] for index in range(LARGE_LAYERS)])}

    model = sharded(built(on_meta, nn.Linear, LARGE_WIDTH, LARGE_WIDTH * LARGE_LAYERS, False))
    before = status("rchar", "/proc/self/io")
    materialize(model, folder / "large.safetensors", convert=stacked)
    shard = model.weight.to_local()
    assert shard.nbytes <= status("rchar", "/proc/self/io") - before < 1.02 * shard.nbytes
    assert shard.eq(1).all()


@scenario
def stacks_a_librarys_experts(folder):
    from transformers import MixtralForCausalLM as kind

    from tests.weights.architectures import save_random, small_config

    own = folder / f"mixtral {dist.get_rank()}"
    with mock.patch.object(dist, "is_initialized", return_value=False):
        save_random(kind, config := small_config(kind), own)
        whole = kind.from_pretrained(own)
    model = built(deferred_init, kind, config)
    sharded(model.model.layers[0])
    materialize(sharded(model), own)
    assert_shards_of(model, whole)


@scenario
def saves_chunks_that_test_sharding_loads(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard

    model = sharded(reference(folder))
    wide = sharded(reference(folder).body, shard_placement_fn=lambda p: Shard(p.dim() - 1))
    dcp.save(
        {"net": model.state_dict(), "wide": wide.state_dict()}, checkpoint_id=folder / "chunks"
    )


@scenario
def measures(folder):
    """Bytes read and the growth of peak memory, for a load and for an initialisation."""
    figures, models = {}, []
    cases = [
        ("meta", on_meta, "large"),
        ("deferred", deferred_init, "large"),
        ("init", deferred_init, None),
    ]
    for name, build, file in cases:
        models.append(sharded(built(build, large)))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        read, resident = status("rchar", "/proc/self/io"), status("VmRSS")
        materialize(models[-1], file and folder / f"{file}.safetensors")
        figures[name] = (
            status("rchar", "/proc/self/io") - read,
            (status("VmHWM") - resident) << 10,
        )
    return figures


def main(folder, rank):
    timeout = datetime.timedelta(seconds=60)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    results = {}
    for function in SCENARIOS:
        try:
            results[function.__name__] = {"value": function(folder)}
        except Exception:
            results[function.__name__] = {"error": traceback.format_exc()}
        (folder / f"{rank}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()


def load_chunks_on_three_ranks(folder, rank):
    store = dist.FileStore(str(folder / "store of three"), 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    mesh, whole = init_device_mesh("cpu", (3,)), reference(folder)
    for prefix, make, expected in ("net", Net, whole), ("wide", lambda: Net().body, whole.body):
        model = sharded(built(on_meta, make), mesh)
        materialize(model, folder / "chunks", prefix=prefix)
        for name, value in expected.named_parameters():
            rows = -(-len(value) // 3)
            assert_identical(model.get_parameter(name).to_local(), value[rows * rank :][:rows])
    dist.destroy_process_group()


if __name__ == "__main__":
    run = main if len(sys.argv) == 2 else load_chunks_on_three_ranks
    run(Path(sys.argv[1]), int(os.environ["RANK"]))

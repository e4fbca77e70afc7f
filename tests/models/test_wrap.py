"""A wrapped module behaves as its own class does, however that class is written."""

import abc
import copy
import gc
import inspect
import pickle
import types
import typing

import pytest
import torch
from torch import nn

from shapesafe import SizeRule, any_size, patch, skip_padding, unpatch
from shapesafe._models import wrap as wrapping

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")

UP, SKIP = torch.ones(1, 1, 4), torch.ones(1, 1, 3)
REGISTRY = []


def join(up, skip):
    return torch.cat([up, skip], 1)


class Base(nn.Module):
    def forward(self, up, skip):
        return join(up, skip)

    def doubled(self, x):
        return x * 2


class Registering(Base):
    def __init_subclass__(cls, *, name):
        REGISTRY.append(name)


class Registered(Registering, name="it"):
    pass


class Meta(abc.ABCMeta):
    def __init__(cls, *args):
        super().__init__(*args)
        REGISTRY.append(cls)


class WithMetaclass(Base, metaclass=Meta):
    pass


class Static(nn.Module):
    forward = staticmethod(join)


class Property(nn.Module):
    forward = property(lambda self: join)


class Climbs(Base):
    def forward(self, up, skip):
        return self.doubled(super(self.__class__, self).forward(up, skip)) / 2

    def doubled(self, x):
        return super(type(self), self).doubled(x)


class Reduces(Base):
    def __init__(self, made=0):
        super().__init__()
        self.made = made

    def __reduce__(self):
        return type(self), (self.made + 1,)


class Frozen(Base):
    def __setattr__(self, name, value):
        raise AttributeError("frozen")


class Slotted(Base):
    __slots__ = ("extra",)


KINDS = [Registered, WithMetaclass, Static, Property, Climbs, Reduces, Frozen, Slotted]


@pytest.mark.parametrize("kind", KINDS)
def test_it_works_copies_and_leaves_no_trace(kind):
    module, registered = kind(), list(REGISTRY)
    names = set(vars(module))
    patch(module)
    for each in (
        module,
        copy.deepcopy(module),
        copy.copy(module),
        pickle.loads(pickle.dumps(module)),
    ):
        assert isinstance(each, kind)
        assert torch.equal(each(UP, SKIP), join(SKIP, SKIP))
        assert torch.equal(each.forward(UP, SKIP), join(SKIP, SKIP))
    unpatch(module)
    del each
    gc.collect()
    assert (type(module), set(vars(module))) == (kind, names)
    assert (REGISTRY, kind.__subclasses__()) == (registered, [])


def test_its_own_way_to_be_pickled_is_kept():
    assert copy.deepcopy(patch(Reduces())).made == 1


def test_the_signature_is_kept():
    assert list(inspect.signature(patch(Base()).forward).parameters) == ["up", "skip"]


def test_a_forward_that_is_replaced_later_runs_and_is_fixed(monkeypatch):
    class Own(Base):
        pass

    module = patch(Own())
    Own.forward = lambda self, up, skip: join(up, skip) * 2
    assert module(UP, SKIP).sum() == 12
    module.forward = types.MethodType(lambda self, up, skip: join(up, skip) * 3, module)
    assert module(UP, SKIP).sum() == 18
    assert unpatch(module)(SKIP, SKIP).sum() == 18


def test_all_of_a_model_is_wrapped_or_none(monkeypatch):
    model, real = nn.ModuleList([Base(), Static(), Base()]), wrapping._set

    def interrupted(module, kind, layers):
        if module is model[2] and layers:
            raise KeyboardInterrupt
        real(module, kind, layers)

    monkeypatch.setattr(wrapping, "_set", interrupted)
    with pytest.raises(KeyboardInterrupt):
        patch(model)
    assert [type(module) for module in model] == [Base, Static, Base]
    assert not any(map(wrapping.layers_of, model))


class Notes:
    def __init__(self, order):
        self.order = order

    def run(self, module, inner, args, kwargs):
        return [self.order, inner(*args, **kwargs)]


@pytest.mark.parametrize("orders", [(0, 1), (1, 0), (1, 0, 1)])
def test_layers_combine_in_any_order_and_on_any_method(orders):
    module = Base()
    for order in orders:
        wrapping.wrap([(module, "doubled", Notes(order))])
    assert patch(module).doubled(3) == [0, [1, 6]]
    assert module(UP, SKIP).shape == (1, 2, 3)
    assert type(unpatch(module)) is Base and module.doubled(3) == 6


def mismatched(self, x):
    return torch.cat([x, x[..., 1:]], 1)


class AbstractFirst(abc.ABC, nn.Module):
    forward = mismatched

    def __init_subclass__(cls, *, name):
        raise AssertionError("patch made itself known")


class GenericFirst(typing.Generic[typing.AnyStr], nn.Module):
    forward = mismatched


class Counted(nn.Module):
    forward = mismatched

    def __new__(cls, count):
        return super().__new__(cls)

    def __init__(self, count):
        super().__init__()


@pytest.mark.filterwarnings("ignore:shapesafe mended")
@pytest.mark.parametrize("make", [AbstractFirst, GenericFirst, lambda: Counted(1)])
def test_another_first_base_or_a_new_with_arguments(make):
    model = patch(make())
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert each(torch.ones(1, 1, 4)).shape == (1, 2, 3)
        assert type(unpatch(each)) is type(make())


def test_a_forward_that_was_bound_while_patched_is_the_original_after_unpatch():
    model = patch(Counted(1))
    forward = model.forward
    unpatch(model)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        forward(torch.ones(1, 1, 4))


def test_a_patched_fx_graph_can_be_copied():
    graph = torch.fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    assert copy.deepcopy(patch(graph))(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_scripting_raises_where_it_would_leave_out_the_padding():
    pool = any_size(
        nn.Sequential(nn.AvgPool1d(2), nn.Upsample(scale_factor=2)), SizeRule(2, dims=-1)
    )
    for model in pool, nn.Sequential(pool):
        with pytest.raises(RuntimeError, match="leave out what shapesafe added"):
            torch.jit.script(model)
    assert torch.jit.script(unpatch(pool))(UP).shape == UP.shape


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("wrap", [patch, skip_padding])
def test_a_scripted_model_is_right_or_raises_without_a_layer_that_is_optional(wrap):
    class Adding(nn.Module):
        def forward(self, up, skip):
            return up + skip

    scripted = torch.jit.script(wrap(Adding()))
    assert torch.equal(scripted(SKIP, SKIP), 2 * SKIP)
    with pytest.raises(RuntimeError, match="must match the size"):
        scripted(UP, SKIP)

"""What this version writes into a pickle."""

import copy
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch

import shapesafe
from tests.stored.models import Smoother, Tagger
from tests.stored.test_pickles import load
from tests.support.host_build import ROOT, run

pytestmark = pytest.mark.filterwarnings("ignore:shapesafe mended")

STORED = sorted(Path(__file__).parent.glob("*.pickle"))


def modules_named_by(value):
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(value))).load()
    return {module for module in named if module.startswith("shapesafe")}


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_storing_an_old_pickle_again_names_no_private_module(path):
    named = modules_named_by(load(path.stem))
    assert named and named <= {"shapesafe", "shapesafe._stored"}


def test_public_names_are_stored_by_their_public_path():
    assert modules_named_by([getattr(shapesafe, x) for x in shapesafe.__all__]) == {"shapesafe"}


def test_a_layer_that_has_run_names_no_private_module():
    sized = shapesafe.any_size(Smoother(), torch.rand(1, 1, 8, 8), uncropped="score")
    sized(torch.rand(1, 1, 7, 9))
    skipping = shapesafe.skip_padding(Tagger().eval())
    skipping(torch.tensor([[1, 2, 3, 4], [5, 0, 0, 0]]))
    invariant = shapesafe.batch_invariant(torch.nn.Identity(), mask=torch.ones_like, dims=1)
    invariant(torch.rand(2, 3))
    assert modules_named_by([sized, skipping, invariant]) == {"shapesafe._stored"}


class OwnMask(Tagger):
    def is_real(self, ids):
        return ids != 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_layer_may_hold_a_method_of_its_own_model(clone):
    model = OwnMask().eval()
    cloned = clone(shapesafe.skip_padding(model, mask=model.is_real))
    cloned.layer.train()  # Its fast path would hide the difference.
    pads = cloned(torch.tensor([[1, 2, 3, 4], [5, 0, 0, 0]])).tolist()[1][1:]
    assert type(cloned) is type(model) and pads[0] == pads[1] == pads[2]


class NamedRule(shapesafe.SizeRule):
    pass


def test_a_subclass_keeps_its_class_and_its_own_fields():
    rule = NamedRule(8)
    rule.name = "unet"
    again = pickle.loads(pickle.dumps(rule))
    assert (type(again), again.name, again.next((9, 9))) == (NamedRule, "unet", (16, 16))


def test_a_newer_format_is_an_error_that_says_to_upgrade():
    written = pickle.dumps(shapesafe.SizeRule(8), protocol=0)
    assert b"I1\n(d" in written
    with pytest.raises(ValueError, match=r"format 99\. Upgrade shapesafe"):
        pickle.loads(written.replace(b"I1\n(d", b"I99\n(d"))


def test_no_name_for_old_pickles_hides_a_real_module():
    for name, module in list(sys.modules.items()):
        if name.startswith("shapesafe.") and not hasattr(module, "__file__"):
            path = ROOT.joinpath(*name.split("."))
            assert not path.with_suffix(".py").exists() and not list(path.glob("*.py"))


@pytest.mark.slow
def test_an_old_pickle_opens_before_shapesafe_is_imported():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))['rule']).__name__)"
    assert "Rule" in run([sys.executable, "-c", code, str(STORED[0].with_stem("whole_models"))])

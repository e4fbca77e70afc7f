"""Loading the extension, and doing without it or without torch's private names."""

import shutil
import sys

import pytest

from shapesafe._runtime.torch_private.lookup import private
from tests.support.host_build import ROOT, run, tool_environment

USE = """
import torch, shapesafe
up, skip = torch.ones(1, 1, 2, requires_grad=True), torch.ones(1, 1, 3)
shapesafe.cat([up, skip], 1).sum().backward()
print(up.grad, shapesafe.cat([skip, skip]).sum(), shapesafe.length_mask([1], 2))
"""
RESULT = "tensor([[[1., 2.]]]) tensor(6.) tensor([[ True, False]])"
ALWAYS = [sys.executable, "-W", "always::RuntimeWarning", "-c"]


@pytest.mark.slow
def test_with_no_extension_it_says_so_once_and_still_works():
    code = "import sys; sys.modules['shapesafe._C'] = sys.modules['triton'] = None" + USE
    printed = run([*ALWAYS, code], env=tool_environment(TRITON_INTERPRET="0"))
    assert RESULT in printed
    assert printed.count("runs on its torch backend") == 1 and "C++ compiler" in printed


@pytest.mark.slow
def test_a_stale_extension_in_a_checkout_says_to_rebuild_and_falls_back(tmp_path):
    for folder in "shapesafe", "csrc":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "csrc/module.cpp").open("a") as source:
        source.write("// Changed since the build.\n")
    printed = run([*ALWAYS, USE], cwd=tmp_path)
    assert RESULT in printed
    assert "FallbackWarning" in printed and "stale" in printed and "make build" in printed


@pytest.mark.slow
def test_everything_works_without_the_private_names_that_only_buy_speed():
    source = (ROOT / "shapesafe/_runtime/torch_private/shortcuts.py").read_text()
    # Torch itself calls some of these names, so they are hidden for shapesafe's import alone.
    code = rf"""
import operator, re, torch
hidden = []
for path in re.findall(r'private\("(.+?)"', {source!r}):
    owner, _, name = path.rpartition(".")
    owner, name = (torch._C, "_VariableFunctions") if name == "cat" else (
        operator.attrgetter(owner)(torch), name
    )
    if hasattr(owner, name):
        hidden.append((owner, name, getattr(owner, name)))
        delattr(owner, name)
import shapesafe
print(len(hidden), "hidden")
for each in hidden:
    setattr(*each)
{USE}
with torch.device("meta"):
    model = torch.nn.Linear(1, 1, bias=False)
shapesafe.materialize(model, dict(weight=torch.ones(1, 1)), dtype=torch.half)
print(model.weight.item())
"""
    printed = run([*ALWAYS, code])
    assert RESULT in printed and "1.0" in printed and "Warning" not in printed
    assert int(printed.split()[0]) >= 4


@pytest.mark.slow
def test_losing_another_private_name_breaks_one_feature_with_a_clear_error():
    code = f"""
import torch
del torch.overrides._get_current_function_mode
{USE}
class Net(torch.nn.Module):
    def forward(self):
        pass
try:
    shapesafe.patch(Net())()
except RuntimeError as error:
    print(error)
"""
    printed = run([sys.executable, "-c", code])
    assert RESULT in printed and "needs torch.overrides._get_current_function_mode" in printed


def test_a_missing_name_gives_its_fallback_or_an_error_on_use():
    assert private("_C._no.such_name", len) is len
    missing = private("_C._no.such_name")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._no\.such_name.*Upgrade shapesafe"):
        missing()

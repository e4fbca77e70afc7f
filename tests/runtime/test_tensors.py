"""Which tensors a kernel takes. C++ and Python must say the same."""

import pytest
import torch

import shapesafe
from shapesafe._runtime.tensors import describe, describe_in_python


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
def test_cpp_and_python_agree_on_every_kind_of_tensor():
    x = torch.rand(2, 3, dtype=torch.complex64)
    taken = [x, x.conj(), x.conj().imag, x[1:].mT, x[:0], x[0, 0], torch.nn.Parameter(x)]
    for each in taken:
        lazy = each.is_conj() or each.is_neg()
        expected = ((each.shape, each.stride(), each.dtype, each.device, lazy),)
        assert describe([each]) == describe_in_python([each]) == expected
    for each in [
        x.as_subclass(Tagged),
        x.to_sparse(),
        x.to("meta")[1:],
        x.real.contiguous().to_mkldnn(),
        torch.nested.nested_tensor([x.real, x.real[:1]]),
        torch.quantize_per_tensor(x.real, 0.1, 0, torch.qint8),
        torch._efficientzerotensor((2, 3))[1:],
        [1],
    ]:
        assert describe([x, each]) is describe_in_python([x, each]) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda x: describe_in_python([x]),
        lambda x: shapesafe.cat([x.new_ones(1, 1, 3), x[None, None]], 1),
        lambda x: shapesafe.add(x, x.new_ones(3), dims=0),
        lambda x: shapesafe.fit(x, 7),
        lambda x: shapesafe.length_mask(x, 7),
        lambda x: shapesafe.attention_mask([1] * 4, 7, start=x).sdpa(),
    ],
)
@pytest.mark.parametrize(("offset", "left"), [(0, 0), (4, 0), (4, 40)])
def test_a_freed_or_shrunk_storage_is_an_error_and_not_a_crash(call, offset, left):
    class Held:  # Printing the tensor for a failure's report would crash too.
        view = torch.ones(8, dtype=torch.int64)[offset : offset + 4]

    Held.view.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=r"freed|out of bounds"):
        call(Held.view)


def test_a_freed_view_is_an_error_where_the_sizes_match_too():
    view = torch.ones(8)[4:]
    view.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        shapesafe.cat([view, view])

import numpy
import pytest
import torch

import shapesafe
from shapesafe import attention_mask, length_mask
from shapesafe._masks import spans


@pytest.mark.parametrize(
    "lengths",
    [
        numpy.array([1, 2], object),
        list(numpy.array([1, 2], numpy.uint64)),
        [numpy.array(1), numpy.array(2)],
        [numpy.array(1), 2],
    ],
)
def test_lengths_as_numpy_hands_them_out(lengths):
    assert length_mask(lengths, 3).tolist() == [[1, 0, 0], [1, 1, 0]]


@pytest.mark.filterwarnings("error")
def test_keep_as_a_list_of_arrays():
    mask = attention_mask(keep=[numpy.array([0, 1]), numpy.array([1, 1])])
    assert mask.key_padding().tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("q_start", [1, torch.tensor(1), numpy.array(1)])
@pytest.mark.parametrize("width", [{"size": 4}, {"like": torch.ones(1, 4)}])
def test_with_no_lengths_a_column_gives_the_batch(q_start, width):
    mask = attention_mask(**width, causal=True, q_size=1, q_start=q_start, prefix_length=[0, 3])
    assert mask.sdpa().view(2, 4).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]]


def test_what_is_no_length_width_or_device_is_named():
    with pytest.raises(ValueError, match="lengths is not a regular array of numbers"):
        length_mask(numpy.array(["3"]), 3)
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    with pytest.raises(TypeError, match="Pass the padded tensor"):
        length_mask([1, 2], like=nested)
    for device in None, torch.ones(1):
        with pytest.raises(TypeError, match="takes a device"):
            attention_mask([1], 2).to(device)


def test_a_dtype_or_an_offset_that_torch_would_mishandle():
    with pytest.raises(TypeError, match="not quantized"):
        length_mask([1], 2, dtype=torch.qint8)
    with pytest.raises(ValueError, match="offset is"):
        attention_mask([2], 2).position_ids(2**63 - 1)


def test_document_lengths_whose_sum_wraps_round_are_refused():
    with pytest.raises(shapesafe.ShapeError, match=rf"sum.1..0. is {2**64}, past the width"):
        shapesafe.document_mask([[2**62] * 4], 2**62)
    with pytest.raises(shapesafe.ShapeError, match=f"is {2**63}, past the width"):
        shapesafe.attention_mask([2**62], 2**62, start=torch.tensor([2**62]))


@pytest.mark.parametrize("values", [range(10**12), range(10**30), range(0, -(10**12), -1)])
def test_a_huge_range_is_refused_at_once(values):
    for call in (
        lambda: shapesafe.length_mask(values, 3),
        lambda: shapesafe.length_mask([1], 3, start=values),
        lambda: shapesafe.document_mask([values], 3),
        lambda: shapesafe.Packing(values, 3),
        lambda: shapesafe.conv_lengths(values),
    ):
        with pytest.raises(ValueError, match="range of more than"):
            call()


def test_a_long_double_is_a_fill():
    assert shapesafe.Packing([1], 2).pack([[5.0]], fill=numpy.longdouble(1)).tolist() == [[5, 1]]


def test_host_values_are_refused_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setattr(spans, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match=r"being captured.*GPU tensor before the capture"):
        spans.send(torch.tensor([1]), torch.device("cuda", 0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, row: shapesafe.attention_mask(keep=x),
        lambda x, row: shapesafe.document_mask(x, 4),
        lambda x, row: shapesafe.conv_lengths(row, (3, 2, 0)),
        lambda x, row: shapesafe.Packing(row, 4),
        lambda x, row: shapesafe.Packing([1, 2], 4).pack(x),
        lambda x, row: shapesafe.Packing([3, 4], 4).unpack(x, 4),
    ],
)
def test_a_view_of_a_freed_storage_is_an_error(call):
    whole = torch.ones(2, 2, 4, dtype=torch.int64)
    x = whole[1]
    row = x[1]
    whole.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        call(x, row)

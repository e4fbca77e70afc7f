"""`batch_invariant` equals a loop over single samples, whatever the batch and the outputs hold."""

import collections
import copy
import runpy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shapesafe
from shapesafe import ShapeError, batch_invariant
from shapesafe._explain.leaks import explain_batch
from tests.models.batch_invariant.nets import (
    LENGTHS,
    Net,
    Tagger,
    conv_net,
    from_config,
    ids_of,
    images,
    loop,
    over_time,
    real_of,
    speech_model,
    stacked,
    vectors,
    waveforms,
)
from tests.support.host_build import ROOT


def wrapped(model, **options):
    return batch_invariant(copy.deepcopy(model), **options)


def batch_sizes(module):
    """Return a list that gets the batch size of each later call of `module`."""
    sizes = []
    module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return sizes


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("lengths", [LENGTHS, [5], [4, 4], [14, 14], [1, 6, 1], [6, 6, 6, 6, 6, 3]])
def test_outputs_and_gradients_are_the_loops(side, stride, lengths):
    model, (x, real) = conv_net(stride=stride), vectors(lengths, 14, side)
    ours, x = wrapped(model), x.requires_grad_()
    expected = stacked(loop(model, x, real), 14 if stride == 1 else None, side)
    found, weights = ours(x, real), torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found, [x, *ours.parameters()], weights),
        torch.autograd.grad(expected, [x, *model.parameters()], weights),
    )


def test_it_runs_once_for_each_size_and_hooks_see_no_trial():
    model = batch_invariant(conv_net())
    sizes = batch_sizes(model.conv)
    model(*vectors([12, 7, 4, 7, 7]))
    assert sizes == [1, 3, 1]


@pytest.mark.parametrize("first", [torch.zeros, torch.randn])
@pytest.mark.parametrize("mix", [lambda x: x - x.mean(0), lambda x: x / x.amax().clamp(min=0.1)])
def test_a_model_that_mixes_samples_runs_them_singly(mix, first):
    model, (x, real) = Net(lambda net, x, real: mix(x)), vectors()
    ours = wrapped(model)
    ours(x[:3], real[:3])  # No two have one length.
    ours(first(x.shape), real)  # Equal rows hide the mixing.
    assert_close(ours(x, real), stacked(loop(model, x, real)))


def test_mixing_that_starts_with_training_is_found_and_dropout_is_not_mixing():
    def body(net, x, real):
        return net.drop(x) + (x.mean(0) if net.drop.p == 0 and net.training else 0)

    x, real = vectors()
    model = batch_invariant(Net(body, drop=nn.Dropout(0.0)).eval())
    model(x, real)
    assert_close(model.train()(x, real), 2 * x * real[..., None])
    model = batch_invariant(Net(body, drop=nn.Dropout(0.5)))
    sizes = batch_sizes(model.drop)
    assert (model(x, real)[real] == 0).any() and 2 in sizes


def test_wav2vec2_keeps_its_output_class():
    model, (x, real) = speech_model(), waveforms()
    options = {"output_hidden_states": True}
    found = wrapped(model)(attention_mask=real, input_values=x, **options)
    rows = loop(lambda x, real: model(x, real, **options), x, real)
    assert type(found) is type(rows[0])
    assert_close(found.last_hidden_state, stacked([row[0] for row in rows]))
    assert_close(found.hidden_states[1], stacked([row.hidden_states[1] for row in rows]))


@pytest.mark.parametrize("side", ["right", "left"])
def test_gpt2_with_its_attention_weights_and_token_types(side):
    model, (ids, real) = from_config("gpt2"), ids_of(side=side)
    model.set_attn_implementation("eager")
    found = wrapped(model)(ids, attention_mask=real, token_type_ids=ids % 2, output_attentions=True)
    for row, keep in enumerate(real.bool()):
        own = ids[row, keep][None]
        alone = model(own, token_type_ids=own % 2, output_attentions=True)
        assert_close(found[0][row, keep], alone[0][0])
        assert_close(found.attentions[1][row][:, keep][..., keep], alone.attentions[1][0])
    assert not found[0][~real.bool()].any()


@pytest.mark.parametrize("decoder_lengths", [None, [3, 12, 5, 5, 5], LENGTHS])
def test_an_encoder_and_a_decoder_of_one_width_follow_their_own_masks(decoder_lengths):
    model = from_config("t5", d_kv=8, d_ff=24, num_decoder_layers=1)
    (ids, real), (targets, kept) = ids_of(), ids_of(decoder_lengths or [12] * 5)
    more = {"decoder_attention_mask": kept} if decoder_lengths else {}
    found = wrapped(model)(ids, real, decoder_input_ids=targets, use_cache=False, **more)[0]
    pairs = zip(ids, LENGTHS, targets, kept.sum(1), strict=True)
    rows = [model(a[None, :n], decoder_input_ids=b[None, :m])[0] for a, n, b, m in pairs]
    assert_close(found, stacked(rows, 12), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lengths", [LENGTHS, [5, 2, 3, 3, 1]])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_with_causal_masks(batch_first, lengths):
    model = nn.Transformer(6, 2, 1, 1, 8, batch_first=batch_first).eval()
    (source, real), (target, kept) = vectors(lengths), vectors([4, 2, 5, 5, 3])
    laid = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    causal = torch.ones(5, 5).triu(1).bool()
    found = wrapped(model)(
        laid(source),
        laid(target),
        tgt_mask=causal,
        src_key_padding_mask=~real,
        tgt_key_padding_mask=~kept,
        memory_key_padding_mask=~real,
    )
    rows = [
        laid(model(laid(a[None, :n]), laid(b[None, :m]), tgt_mask=causal[:m, :m]))
        for a, n, b, m in zip(source, lengths, target, kept.sum(1), strict=True)
    ]
    assert_close(laid(found), stacked(rows))


@pytest.mark.parametrize("form", [torch.tensor, list, tuple])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [5, 5]])
def test_a_tagger_with_lengths_gets_the_inputs_width(form, packs, lengths):
    model, (ids, real) = Tagger(packs).eval(), ids_of(lengths, 15)
    rows = loop(lambda ids, real: model(ids, real.sum(1)), ids, real)
    assert_close(wrapped(model)(ids, form(lengths)), stacked(rows, 15))


@pytest.mark.parametrize("width", [6, 8, 9])
def test_a_spectrograms_time_axis_is_the_one_that_the_model_can_shorten(width):
    model = nn.Sequential(nn.Conv1d(8, 3, 3, padding=1), nn.GroupNorm(1, 3))
    x, lengths = torch.randn(3, 8, width), [6, 3, 4]
    rows = [model(x[i : i + 1, :, :n]).mT for i, n in enumerate(lengths)]
    assert_close(wrapped(model, mask=lambda x: lengths)(x).mT, stacked(rows, width))


def test_two_axes_that_both_fit_are_an_error_until_dims_or_an_earlier_call_decides():
    model = Net(lambda net, x, real: x.cumsum(1).cumsum(2))
    x, real = vectors([6, 3], channels=6)
    with pytest.raises(ShapeError, match=r"(?s)in doubt.*axis 1.*axis 2.*dims="):
        wrapped(model)(x, real)
    expected, taught = stacked(loop(model, x, real)), wrapped(model)
    assert_close(wrapped(model, dims=1)(x, real), expected)
    taught(*vectors())
    assert_close(taught(x, real), expected)


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_lengths_that_all_equal_the_channels_are_not_taken_for_a_full_batch(form):
    model = Net(lambda net, x, _, lengths: net.first(x).mean(1), first=nn.Linear(6, 2))
    x = torch.randn(2, 9, 6)
    assert_close(wrapped(model)(x, lengths=form([6, 6])), model(x[:, :6], lengths=[6, 6]))
    channels_first = Net(lambda net, x, _, lengths: net.first(x), first=nn.Conv1d(9, 2, 6))
    assert_close(wrapped(channels_first)(x, lengths=form([6, 6])), channels_first(x, lengths=None))


def test_a_full_axis_that_needs_a_multiple_is_not_taken_for_the_channels():
    model = batch_invariant(Net(lambda net, x, _, lengths: x.unflatten(2, (-1, 6)).mean((1, 2))))
    with pytest.raises(ShapeError, match="in doubt"):
        model(torch.randn(2, 9, 6), lengths=[6, 6])


SIZES = {
    "images": [(9, 12), (12, 7), (5, 5), (9, 12)],
    "squares": [(4, 4), (6, 6)],
    "as high as the channels": [(4, 5), (4, 7)],
    "volumes": [(4, 9, 6), (6, 5, 6), (3, 3, 3)],
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("form", ["Padding", "sizes", "tensor", "mask", "mask with a channel"])
def test_images_and_volumes(name, form):
    samples = [torch.randn(2, *size) for size in SIZES[name]]
    rank = len(SIZES[name][0])
    x, padding = shapesafe.collate(samples, (7, 5, 4)[:rank], fill=3.0)
    convolution = (nn.Conv2d, nn.Conv3d)[rank - 2](2, 4, 3, padding=1)
    model = nn.Sequential(convolution, nn.GroupNorm(2, 4))
    given = {
        "Padding": padding,
        "sizes": SIZES[name],
        "tensor": torch.tensor(SIZES[name]),
        "mask": padding.mask(),
        "mask with a channel": padding.mask()[:, None].float(),
    }
    found = wrapped(model, mask=lambda x: given[form])(x)
    assert_close(padding.crop(found), [model(sample[None])[0] for sample in samples])
    assert not (found * ~padding.mask()[:, None]).any()


def test_a_pixel_mask_is_found_and_a_padding_argument_is_cut_too():
    class Pool(nn.Module):
        def forward(self, pixel_values, pixel_mask=None, padding=None):
            real = pixel_mask if padding is None else padding.mask()
            return (pixel_values * real[:, None]).mean((2, 3))

    x, real = images(SIZES["images"])
    expected = x.sum((2, 3)) / real.sum((1, 2))[:, None]
    assert_close(batch_invariant(Pool())(x, real), expected)
    padding = shapesafe.collate([torch.ones(3, *size) for size in SIZES["images"]])[1]
    model = batch_invariant(Pool(), mask=lambda x, padding: padding)
    assert_close(model(x, padding=padding), expected)


def test_other_arguments_are_split_and_trimmed():
    def body(net, x, real, speaker, state, positions, extra, names, scale):
        x = x + speaker[:, None] + positions[..., None] + extra["noise"] + extra["table"]
        return net.gru(x * scale, state)[0] * torch.tensor([*map(len, names)])[:, None, None]

    model = Net(body, gru=nn.GRU(6, 3, 2, batch_first=True))
    x, real = vectors([7, 4])
    speaker, state, noise = torch.randn(2, 6), torch.randn(2, 2, 3), torch.randn(2, 7, 6)
    positions, table, names = torch.arange(7.0)[None], torch.randn(6), ["a", "bcd"]

    def run(model, rows, n):
        extra = {"noise": noise[rows, :n], "table": table}
        others = {"speaker": speaker[rows], "state": state[:, rows], "names": names[rows]}
        return model(
            x[rows, :n], real[rows, :n], positions=positions[:, :n], extra=extra, scale=2, **others
        )

    rows = [run(model, slice(0, 1), 7), run(model, slice(1, 2), 4)]
    assert_close(run(wrapped(model), slice(None), 7), stacked(rows))


def test_a_model_may_return_a_cache_and_take_embeddings():
    model = from_config("gemma2", num_key_value_heads=2, head_dim=8, sliding_window=4)
    x, real = vectors(side="left", channels=16)
    found = wrapped(model)(
        inputs_embeds=x, attention_mask=real, position_ids=torch.arange(12)[None]
    )
    rows = loop(lambda x, real: model(inputs_embeds=x)[0], x, real)
    assert_close(found[0], stacked(rows, side="left"), atol=1e-4, rtol=1e-4)


def test_an_image_as_high_as_the_text_is_wide_is_not_trimmed():
    model = Net(lambda net, x, real, pixel_values: x.mean((1, 2)) + pixel_values.mean((1, 2, 3)))
    (x, real), pixels = vectors(), torch.randn(5, 3, 12, 20)
    expected = torch.cat(loop(lambda x, real: x.mean((1, 2)), x, real)) + pixels.mean((1, 2, 3))
    assert_close(wrapped(model)(x, real, pixel_values=pixels), expected)


def test_a_batch_may_be_one_dict():
    class FromDict(nn.Module):
        def forward(self, batch):
            return batch["x"].sum(1) / torch.tensor(batch["lengths"])[:, None]

    x, real = vectors()
    found = batch_invariant(FromDict())({"x": x, "lengths": LENGTHS})
    assert_close(found, torch.cat(loop(lambda x, real: x.mean(1), x, real)))


def test_an_earlier_call_shows_that_a_list_holds_settings_and_not_samples():
    model = batch_invariant(Net(lambda net, x, real, powers: sum(x**n for n in powers)))
    for x, real in vectors(), vectors([4, 3]):
        assert_close(model(x, real, powers=[1, 2]), (x + x * x) * real[..., None])


def test_an_earlier_call_shows_that_a_size_is_the_width_only_by_chance():
    model = batch_invariant(Net(lambda net, x, real, style: x.mean(1) + style.mean(1, True)))
    style = torch.randn(5, 12)
    model(*vectors(width=13), style=style)
    x, real = vectors()
    expected = torch.cat(loop(lambda x, real: x.mean(1), x, real)) + style.mean(1, True)
    assert_close(model(x, real, style=style), expected)


Outputs = collections.namedtuple("Outputs", "state score tags more")


@pytest.mark.parametrize("lengths", [LENGTHS, [3, 5], [3], [3, 3]])
def test_nested_outputs_keep_their_structure_and_their_own_batch_axes(lengths):
    def body(net, x, real):
        hidden, state = net.gru(x)
        more = {"lengths": real.sum(1), "stride": 1, "none": None, "padding_mask": ~real}
        more["arrays"] = [hidden[:, -1].detach().numpy()]
        return Outputs(state, hidden.mean((1, 2)).squeeze(), hidden.argmax(2).tolist(), more)

    model, (x, real) = Net(body, gru=nn.GRU(6, 3, batch_first=True)), vectors(lengths, 13)
    found, rows = wrapped(model)(x, real), loop(model, x, real)
    assert_close(found.state, torch.cat([row.state for row in rows], 1))
    assert_close(found.score, torch.stack([row.score for row in rows]))
    assert found.tags == [row.tags[0] for row in rows]
    assert_close(found.more.pop("arrays"), [found.state[0].detach().numpy()])
    expected = {"lengths": real.sum(1), "stride": 1, "none": None, "padding_mask": ~real}
    assert_close(found.more, expected)


def test_outputs_that_a_setting_adds_later_are_padded_too():
    model = batch_invariant(Net(lambda net, x, real: (x,) * net.count))
    x, real = vectors()
    for model.count in 1, 2:
        assert_close(model(x, real), (x * real[..., None],) * model.count)


def test_an_empty_row_gets_what_it_gets_alone_or_an_error_that_names_it():
    x, real = vectors([4, 0, 2])
    model = Net(lambda net, x, real: (x.sum(1), x.exp()))
    expected = (x * real[..., None]).sum(1), x.exp() * real[..., None]
    assert_close(wrapped(model)(x, real), expected)
    with pytest.raises(ShapeError, match=r"(?s)sample 1 alone.*empty. Drop it"):
        wrapped(conv_net())(x, real)


def test_one_sample_with_no_padding_runs_as_it_is():
    model, (x, real) = Net(lambda net, x, real: x.sum()), vectors([5])
    assert wrapped(model)(x) == wrapped(model)(x, real) == x.sum()


def test_a_mask_function_may_say_that_there_is_no_padding():
    model, x = conv_net(), vectors()[0]
    assert_close(wrapped(model, mask=lambda x: None)(x), model(x))


def _appends(net, x, real, memory):
    memory.append(x)
    return x


@pytest.mark.parametrize(
    ("body", "others", "message"),
    [
        (lambda n, x, r: {"x": x, "loss": x.mean()}, {}, "(?s)`loss`.*no batch axis.*the encoder"),
        (lambda n, x, r: (x, x.mean().view(1)), {}, "`1`, of shape .1,., has no batch axis"),
        (lambda n, x, r: (x, float(x.mean())), {}, "`1` has no batch axis"),
        (lambda n, x, r: (x, x.shape[1]), {}, "`1` has no batch axis"),
        (lambda n, x, r: x.flatten(0, 1), {}, "no batch axis"),
        (lambda n, x, r: x[:, 0] @ x[:, 0].T, {}, "no batch axis"),
        (lambda n, x, r: (x,) * (x.shape[1] // 4), {}, "some samples only"),
        (lambda n, x, r: x + torch.ones(12, 1), {}, "(?s)fails on sample 2 alone.*one size only"),
        (lambda n, x, r, past_key_values: x, {"past_key_values": ()}, "is a cache"),
        (_appends, {"memory": []}, "`memory` is a cache"),
    ],
)
def test_what_cannot_be_split_or_put_together_is_an_error(body, others, message):
    with pytest.raises(ShapeError, match=message):
        batch_invariant(Net(body))(*vectors(), **others)


def test_a_batch_norm_is_an_error_only_in_training():
    model = Net(lambda net, x, real: over_time(net.norm, x), norm=nn.BatchNorm1d(6))
    x, real = vectors()
    with pytest.raises(ShapeError, match="batch norm `norm` is in training mode"):
        batch_invariant(model)(x, real)
    model.norm.eval()
    assert_close(model(x, real), stacked(loop(model, x, real)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "found no mask"),
        (torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0]]), "hole in row 1"),
        (torch.tensor([[1, 1, 2, 2], [1, 1, 0, 0]]), "does not mark padding"),
        (real_of([3, 2]), "does not fit `x`"),
        (real_of([4, 2, 1]), "does not fit `x`"),
        (torch.tensor([1.0, 0.5]), "whole sizes"),
        (torch.tensor([9, 2]), "sizes of up to .9,."),
    ],
)
def test_a_mask_that_cannot_be_used_is_an_error(mask, message):
    with pytest.raises(ShapeError, match=message):
        batch_invariant(conv_net())(torch.randn(2, 4, 6), mask)


def test_a_padding_mask_of_the_other_polarity_is_an_error():
    x, real = vectors()
    with pytest.raises(ShapeError, match="taken to be True on padding"):
        batch_invariant(Net(lambda net, x, _, padding_mask: x))(x, padding_mask=real)


def test_wrong_options_are_type_errors():
    for model, options in [(len, {}), (conv_net(), {"mask": real_of([1])})]:
        with pytest.raises(TypeError):
            batch_invariant(model, **options)
    with pytest.raises(TypeError, match="must be lengths"):
        batch_invariant(conv_net(), mask=lambda x: "ab")(torch.ones(2, 3, 6))


def test_the_example_shows_tags_that_change_and_then_do_not(capsys):
    runpy.run_path(str(ROOT / "examples/batch_invariant.py"))["main"]([])
    before, after = capsys.readouterr().out.split("Fix:")
    assert "Cause: `lstm` (LSTM)" in before and " 0 of" not in before
    assert " 0 of" in after


@pytest.mark.hub
@torch.no_grad()
def test_pretrained_wav2vec2():
    from transformers import AutoModelForCTC

    model = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    x, real = waveforms([4000, 1601])
    expected = stacked(loop(lambda x, real: model(x).logits, x, real))
    assert "conv_layers.0.layer_norm` (GroupNorm)" in explain_batch(model, (x, real), {})
    assert_close(batch_invariant(model)(x, real).logits, expected, atol=1e-3, rtol=1e-3)

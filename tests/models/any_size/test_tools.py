"""`any_size` under compilers and exporters, and in other libraries."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from benchmarks.zoo import ZOO
from shapesafe import ShapeError, SizeRule, any_size, explain, patch
from tests.align.oracle import rand
from tests.models.any_size.nets import UNet, pad_to

pytestmark = pytest.mark.slow
SIZES = [(13, 19), (16, 24), (30, 9)]


def padding_unet():
    return any_size(UNet().eval(), rand(2, 1, 16, 16))


def specimen(name):
    pytest.importorskip(ZOO[name].library)
    return ZOO[name].build()


@pytest.mark.parametrize(("dynamic", "graphs"), [(False, 3), (True, 1)])
def test_compiles_whole(dynamic, graphs):
    torch.compiler.reset()
    model, made = padding_unet(), []

    def backend(graph, inputs):
        made.append(graph)
        return graph

    by_marks = dynamic and torch.__version__ < "2.7"  # There the flag makes axes symbolic too.
    flag = None if by_marks else dynamic
    compiled = torch.compile(model, fullgraph=True, dynamic=flag, backend=backend)
    for x in (rand(2, 1, *sizes) for sizes in SIZES):
        if by_marks:
            torch._dynamo.maybe_mark_dynamic(x, [2, 3])
        assert_close(compiled(x), model(x))
    assert len(made) == graphs


@pytest.mark.parametrize("name", ["Swin2SR", "diffusers VAE, encode"])
def test_compiles_with_a_librarys_outputs(name):
    if "VAE" in name and torch.__version__ < "2.12":
        pytest.skip("this torch cannot trace the attributes of a latent distribution")
    torch.compiler.reset()
    model, x = any_size(specimen(name), torch.rand(ZOO[name].shape)), rand(1, 3, 45, 61)
    fn = getattr(model, ZOO[name].method)
    result, expected = torch.compile(lambda x: fn(x), fullgraph=True, backend="eager")(x), fn(x)
    assert type(result) is type(expected)
    assert_close(*(y[0] if name == "Swin2SR" else y.latent_dist.std for y in (result, expected)))


@pytest.mark.parametrize("example", [(13, 19), (16, 24)])
@pytest.mark.parametrize("how", ["export", "strict", "onnx", "trace"])
@torch.no_grad()
def test_one_graph_serves_every_size(how, example):
    model, x = padding_unet(), rand(2, 1, *example)
    free = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    if how == "trace":
        graph = torch.jit.trace(model, x)
    elif how == "onnx":
        pytest.importorskip("onnxruntime")
        if torch.__version__ < "2.7":  # Its exporter fails on any batch norm.
            model.down[1] = torch.nn.Identity()
        program = torch.onnx.export(model, (x,), dynamo=True, dynamic_shapes=free, verbose=False)
        graph = lambda x: program(x)[0]  # noqa: E731
    else:
        graph = torch.export.export(
            model, (x,), dynamic_shapes=free, strict=how == "strict"
        ).module()
    for x in (rand(2, 1, *sizes) for sizes in SIZES):
        assert_close(graph(x), model(x))


def test_ddp(tmp_path):
    model, x = padding_unet(), rand(2, 1, 13, 19)
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_close([p.grad for p in model.parameters()], list(expected))


def test_segformer_is_saved_whole_and_refuses_labels(tmp_path):
    model, x = any_size(specimen("SegFormer"), SizeRule(4, scale=1 / 4)), rand(1, 3, 101, 135)
    model.save_pretrained(tmp_path)
    loaded = pytest.importorskip("transformers").AutoModelForSemanticSegmentation.from_pretrained(
        tmp_path
    )
    assert torch.equal(model(x).logits, loaded(pad_to(x, 104, 136)).logits)
    with pytest.raises(ShapeError, match=r"(?s)argument labels.*output loss cannot be cropped"):
        model(x, labels=torch.zeros(1, 101, 135, dtype=torch.int64))


def test_a_diffusers_pipeline():
    diffusers, unet = pytest.importorskip("diffusers"), specimen("diffusers UNet2D")
    unet.register_to_config(sample_size=(13, 19))
    any_size(unet, rand(1, 3, 16, 16), 1)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    assert pipeline(num_inference_steps=2, output_type="np").images.shape == (1, 13, 19, 3)


def test_deep_supervision_probed_in_eval_and_run_in_training():
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.DynUNet(2, 1, 5, [3] * 4, [1, 2, 2, 2], [2] * 3, [2] * 4, deep_supervision=True)
    x = rand(1, 1, 21, 13)
    expected = model(pad_to(x, 24, 16))[..., :21, :13]
    any_size(model.eval(), rand(1, 1, 32, 32)).train()
    assert expected.shape == (1, 2, 5, 21, 13) and torch.equal(model(x), expected)


@torch.no_grad()
def test_mask2former_is_left_alone():
    pytest.importorskip("scipy")
    library = pytest.importorskip("transformers")
    stages = {"depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    config = library.Mask2FormerConfig(
        backbone_config=library.SwinConfig(embed_dim=8, num_heads=[1] * 4, **stages),
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32),
        **dict.fromkeys(["encoder_layers", "decoder_layers", "num_queries"], 2),
    )
    model, x = library.Mask2FormerForUniversalSegmentation(config).eval(), rand(1, 3, 75, 101)
    expected = model(x)
    assert_close({**any_size(model, rand(1, 3, 64, 64))(x)}, {**expected}, rtol=0, atol=0)


@torch.no_grad()
def test_a_unet_with_controlnet_residuals_is_left_alone():
    def call(*sizes):
        x, text = rand(1, 4, *sizes), {"timestep": 1, "encoder_hidden_states": rand(1, 5, 8)}
        down, mid = control(x, **text, controlnet_cond=rand(1, 3, *(8 * n for n in sizes)))[:2]
        return {
            "sample": x,
            **text,
            "down_block_additional_residuals": down,
            "mid_block_additional_residual": mid,
        }

    unet, control = specimen("diffusers UNet2DCondition"), specimen("diffusers ControlNet")
    odd = call(13, 19)
    expected = unet(**odd).sample
    assert torch.equal(any_size(unet, **call(16, 16))(**odd).sample, expected)


def test_a_vae_that_is_padded_says_so_for_encode():
    vae, x = any_size(specimen("diffusers VAE"), rand(1, 3, 32, 32)), rand(1, 3, 29, 35)
    assert vae(x).sample.shape == x.shape
    with pytest.raises(ShapeError, match=r"any_size\(vae\.encode, "):
        vae.encode(x)


def test_patch_warns_once_of_a_rounded_output_and_any_size_fixes_it():
    model, x = patch(specimen("MONAI UNet, 2-D")), rand(1, 1, 101, 135)
    with pytest.warns(UserWarning, match="shapesafe mended") as caught:
        assert {model(x).shape[2:] for _ in range(2)} == {(102, 136)}
    assert sum("any_size" in str(each.message) for each in caught) == 1
    assert any_size(model, rand(1, 1, 64, 64))(x).shape[2:] == (101, 135)


@pytest.mark.parametrize("name", ["smp FPN", "diffusers VAE", "diffusers ControlNet", "DPT"])
@torch.no_grad()
def test_the_line_that_explain_gives_works(name):
    import shapesafe

    model, (*lead, height, width) = specimen(name), ZOO[name].shape
    shape = (*lead, height - 3, width + 3)
    x, others = torch.rand(shape), ZOO[name].others(shape)
    line = explain(model, x, **others, **ZOO[name].options).splitlines()[-1]
    assert eval(line, {"model": model, "torch": torch, "shapesafe": shapesafe}) is model
    result = model(x, **others)[0]
    assert (result[0] if "Control" in name else result).shape[-2:] == shape[-2:]

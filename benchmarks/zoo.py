"""Other libraries' models in tiny configurations, each with a call that works.

The benchmark times `size_rule` on them, and the tests hold it to each model's true rule.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn


class Specimen(NamedTuple):
    library: str  # A module, which `make` gets.
    make: Callable[[Any], nn.Module]
    shape: tuple[int, ...]
    method: str = "forward"
    others: Callable[[tuple[int, ...]], dict[str, Any]] = lambda shape: {}  # Of the input's shape.
    options: Mapping[str, Any] = {}  # For `size_rule`.

    def build(self) -> Any:
        """Return the module, or its method."""
        model = self.make(importlib.import_module(self.library)).eval()
        return model if self.method == "forward" else getattr(model, self.method)


_IMAGE, _PLANE, _AUDIO, _CLIP = (1, 3, 64, 64), (1, 1, 64, 64), (1, 1, 64), (1, 3, 9, 16, 16)
_TIME = {"dims": -1}


def _smp(name: str, encoder: str = "resnet18", shape: tuple[int, ...] = _IMAGE) -> Specimen:
    library = "segmentation_models_pytorch"
    return Specimen(library, lambda smp: getattr(smp, name)(encoder, encoder_weights=None), shape)


def _monai(name: str, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Specimen:
    def make(nets: Any) -> nn.Module:
        return getattr(nets, name)(*args, **kwargs)

    return Specimen("monai.networks.nets", make, shape, options=_TIME if len(shape) == 3 else {})


def _diffusers(name: str, shape: tuple[int, ...], **config: Any) -> Specimen:
    return Specimen("diffusers", lambda library: getattr(library, name)(**config), shape)


def _transformers(name: str, shape: tuple[int, ...] = _IMAGE, **config: Any) -> Specimen:
    def make(library: Any) -> nn.Module:
        kind = getattr(library, name)
        return kind(kind.config_class(**config))

    return Specimen("transformers", make, shape, options=_TIME if len(shape) == 3 else {})


def _timm(name: str, shape: tuple[int, ...] = _IMAGE, **options: Any) -> Specimen:
    return Specimen("timm", lambda timm: timm.create_model(name, **options), shape)


def _text(shape: tuple[int, ...]) -> dict[str, Any]:
    return {"timestep": 1, "encoder_hidden_states": torch.ones(1, 5, 8)}


def _hint(shape: tuple[int, ...]) -> dict[str, Any]:
    return {**_text(shape), "controlnet_cond": torch.rand(1, 3, 8 * shape[2], 8 * shape[3])}


_BLOCKS: dict[str, Any] = {
    "block_out_channels": (4, 4, 8),
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
_CONDITIONED: dict[str, Any] = {
    **_BLOCKS,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}
_UP = ("UpBlock2D",) * 3
_CODER: dict[str, Any] = {
    **_BLOCKS,
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
}
_VAE = _diffusers("AutoencoderKL", (1, 3, 32, 32), **_CODER)
_WAN = _diffusers(
    "AutoencoderKLWan", _CLIP, base_dim=2, z_dim=2, dim_mult=[1] * 4, num_res_blocks=1
)
_CODEC = _transformers(
    "EncodecModel", _AUDIO, upsampling_ratios=[5, 4], num_filters=2, hidden_size=8, codebook_size=4
)
_MIX: dict[str, Any] = {
    "hidden_sizes": [4, 8, 8, 8],
    "depths": [1] * 4,
    "num_attention_heads": [1] * 4,
}
_VIT: dict[str, Any] = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}

ZOO = {
    "smp Unet": _smp("Unet"),
    "smp UnetPlusPlus": _smp("UnetPlusPlus"),
    "smp FPN": _smp("FPN"),
    "smp PSPNet": _smp("PSPNet"),
    "smp Linknet": _smp("Linknet"),
    "smp MAnet": _smp("MAnet"),
    "smp PAN": _smp("PAN", shape=(1, 3, 128, 128)),
    "smp DeepLabV3": _smp("DeepLabV3"),
    "smp DeepLabV3Plus": _smp("DeepLabV3Plus"),
    "smp UPerNet": _smp("UPerNet"),
    "smp Segformer": _smp("Segformer", "mit_b0"),
    "MONAI UNet, 1-D": _monai("UNet", _AUDIO, 1, 1, 2, (2, 4, 4, 8), (2, 2, 2)),
    "MONAI UNet, 2-D": _monai("UNet", _PLANE, 2, 1, 2, (2, 4, 4, 8), (2, 2, 2), num_res_units=1),
    "MONAI UNet, 3-D": _monai("UNet", (1, 1, 8, 16, 16), 3, 1, 2, (2, 4, 4), ((1, 2, 2), 2)),
    "MONAI UNet, stride 3": _monai("UNet", (1, 1, 36, 36), 2, 1, 2, (2, 4, 4), (3, 2)),
    "MONAI AttentionUnet": _monai("AttentionUnet", _PLANE, 2, 1, 1, (2, 4, 4, 8), (2, 2, 2)),
    "MONAI BasicUNet": _monai("BasicUNet", _PLANE, 2, features=(2,) * 6),
    "MONAI SegResNet": _monai("SegResNet", _PLANE, 2),
    "MONAI DynUNet": _monai("DynUNet", _PLANE, 2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [2] * 4),
    "MONAI VNet": _monai("VNet", _PLANE, 2),
    "MONAI AutoEncoder": _monai("AutoEncoder", _PLANE, 2, 1, 1, (2, 2), (2, 2)),
    "MONAI SwinUNETR": _monai("SwinUNETR", _PLANE, 1, 2, feature_size=12, spatial_dims=2),
    "MONAI UNETR": _monai("UNETR", _PLANE, 1, 2, 64, 2, 8, 8, 1, spatial_dims=2),
    "diffusers UNet2D": _diffusers(
        "UNet2DModel",
        (1, 3, 32, 32),
        **_BLOCKS,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=_UP,
    )._replace(others=lambda shape: {"timestep": 1}),
    "diffusers UNet2DCondition": _diffusers(
        "UNet2DConditionModel", (1, 4, 16, 16), **_CONDITIONED, up_block_types=_UP
    )._replace(others=_text),
    "diffusers ControlNet": _diffusers(
        "ControlNetModel",
        (1, 4, 16, 16),
        **_CONDITIONED,
        conditioning_embedding_out_channels=[2] * 4,
    )._replace(others=_hint, options={"follow": "controlnet_cond"}),
    "diffusers VAE": _VAE,
    "diffusers VAE, encode": _VAE._replace(method="encode"),
    "diffusers VAE, decode": _VAE._replace(method="decode", shape=(1, 4, 8, 8)),
    "diffusers tiny VAE": _diffusers("AutoencoderTiny", (1, 3, 32, 32)),
    "diffusers VQModel": _diffusers("VQModel", (1, 3, 32, 32), **_CODER),
    "diffusers Wan VAE": _WAN,
    "diffusers Wan VAE, encode": _WAN._replace(method="encode"),
    "diffusers Wan VAE, decode": _WAN._replace(method="decode", shape=(1, 2, 3, 2, 2)),
    "SegFormer": _transformers("SegformerForSemanticSegmentation", **_MIX, decoder_hidden_size=4),
    "GLPN": _transformers("GLPNForDepthEstimation", **_MIX, decoder_hidden_size=4),
    "DPT": _transformers(
        "DPTForDepthEstimation",
        **_VIT,
        image_size=64,
        num_hidden_layers=4,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[4] * 4,
        fusion_hidden_size=4,
    ),
    "Swin2SR": _transformers(
        "Swin2SRForImageSuperResolution", (1, 3, 32, 32), embed_dim=8, depths=[2], num_heads=[1]
    ),
    "Encodec, encoder": _CODEC._replace(
        make=lambda x: _CODEC.make(x).get_submodule("encoder"), shape=(1, 1, 200)
    ),
    "Encodec": _CODEC._replace(shape=(1, 1, 200)),
    "ConvNeXt backbone": _transformers(
        "ConvNextBackbone", hidden_sizes=[4] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    ),
    "timm ResNet features": _timm("resnet10t", features_only=True),
    "timm MobileNet features": _timm("mobilenetv3_small_050", features_only=True),
    "timm Swin features": _timm(
        "swin_tiny_patch4_window7_224",
        (1, 3, 224, 224),
        features_only=True,
        strict_img_size=False,
        embed_dim=24,
        depths=(2, 2, 2, 2),
    ),
    "timm ViT": _timm("vit_tiny_patch16_224", img_size=64, depth=1),
}

"""Architectures that several libraries implement, for `benchmarks.porting`.

Each entry of `FAMILIES` returns an input, and a function for each library that builds the model.
The configs are set so that all implementations compute the same function.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks.catalog import IMAGE


def vision(torchvision=None, timm=None, transformers=None, size=IMAGE, **timm_options):
    """Return a family of image classifiers. `transformers` is a model type and its settings."""

    def family():
        import timm as timm_library
        import torchvision.models
        import transformers as hf

        builders = {}
        if torchvision_name:
            builders["torchvision"] = partial(torchvision.models.get_model, torchvision_name)
        if timm:
            builders["timm"] = partial(timm_library.create_model, timm, **timm_options)
        if transformers:
            config = hf.AutoConfig.for_model(transformers[0], num_labels=1000, **transformers[1])
            builders["transformers"] = partial(
                hf.AutoModelForImageClassification.from_config, config
            )
        return torch.randn(size), builders

    torchvision_name = torchvision
    return family


def language(**model_types):
    """Return a family of language models, from settings by model type or from a class."""

    def family():
        import transformers as hf

        def build(name, given):
            if isinstance(given, type):
                return given()
            return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **given))

        builders = {name: partial(build, name, given) for name, given in model_types.items()}
        return torch.randint(5, 900, (2, 24)), builders

    return family


class LinearGPT2(nn.Module):
    """GPT-2 with `nn.Linear`, three projections, attention written out and a loose table."""

    class Block(nn.Module):
        def __init__(self, width=768):
            super().__init__()
            self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
            self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            y, length = self.before(x), x.shape[1]
            v, k, q = (
                f(y).unflatten(-1, (12, 64)).transpose(1, 2) for f in (self.v, self.k, self.q)
            )
            future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
            weights = (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1)
            x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
            return x + self.down(functional.gelu(self.up(self.between(x)), approximate="tanh"))

    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(50257, 768), nn.LayerNorm(768)
        self.positions = nn.Parameter(torch.randn(1, 1024, 768) / 50)
        self.blocks = nn.Sequential(*(self.Block() for _ in range(12)))

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[:, : ids.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.weight.T


_DECODER = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8}
_DECODER |= {"vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = _DECODER | {"intermediate_size": 688, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_REGNET = {"depths": [1, 3, 8, 2], "hidden_sizes": [64, 128, 320, 768], "groups_width": 16}

FAMILIES = {
    "ResNet-50": vision("resnet50", "resnet50", ("resnet", {})),
    "ViT-B/16": vision("vit_b_16", "vit_base_patch16_224", ("vit", {"layer_norm_eps": 1e-6})),
    "GPT-2": language(gpt2={}, linear=LinearGPT2),
    "ResNet-18": vision("resnet18", "resnet18", ("resnet", _RESNET18)),
    "ResNeXt-50": vision("resnext50_32x4d", "resnext50_32x4d"),
    "DenseNet-121": vision("densenet121", "densenet121"),
    "VGG-11": vision("vgg11_bn", "vgg11_bn"),
    "ConvNeXt-T": vision("convnext_tiny", "convnext_tiny", ("convnext", {"layer_norm_eps": 1e-6})),
    "Swin-T": vision("swin_t", "swin_tiny_patch4_window7_224", ("swin", {})),
    "MobileNetV2": vision("mobilenet_v2", "mobilenetv2_100"),
    "MobileNetV3": vision("mobilenet_v3_large", "mobilenetv3_large_100", bn_eps=1e-3),
    "EfficientNet-B0": vision("efficientnet_b0", "efficientnet_b0"),
    "EfficientNetV2-S": vision("efficientnet_v2_s", "efficientnetv2_s", bn_eps=1e-3),
    "RegNetY-800MF": vision("regnet_y_800mf", "regnety_008_tv"),
    "RegNetY-008": vision(None, "regnety_008", ("regnet", _REGNET)),
    "PoolFormer-S12": vision(None, "poolformer_s12", ("poolformer", {})),
    "BiT-50": vision(None, "resnetv2_50x1_bit", ("bit", {})),
    "MobileViT-S": vision(None, "mobilevit_s", ("mobilevit", {}), (1, 3, 256, 256)),
    "Llama": language(llama=_LLAMA, mistral=_LLAMA, phi3=_LLAMA),
}

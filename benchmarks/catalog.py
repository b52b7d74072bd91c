"""The zoo: public architectures, built from configs with random weights.

`build(name)` gives the model in eval mode with the arguments and keywords of an example call.
They are on the CPU, or on the device that the environment variable ZOO_DEVICE names.
"""

import inspect
import os
import re
from fnmatch import fnmatch

import torch
from torch.utils._pytree import tree_map_only

from benchmarks import networks

IMAGE = (1, 3, 224, 224)
TORCHVISION = {
    **dict.fromkeys(
        [
            "alexnet",
            "convnext_tiny",
            "densenet121",
            "efficientnet_b0",
            "efficientnet_v2_s",
            "googlenet",
            "maxvit_t",
            "mnasnet0_5",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "regnet_x_400mf",
            "regnet_y_400mf",
            "resnet18",
            "resnext50_32x4d",
            "shufflenet_v2_x0_5",
            "squeezenet1_1",
            "swin_t",
            "swin_v2_t",
            "vgg11_bn",
            "vit_b_32",
            "wide_resnet50_2",
            "quantized_resnet18",
            "deeplabv3_mobilenet_v3_large",
            "fcn_resnet50",
            "lraspp_mobilenet_v3_large",
        ],
        IMAGE,
    ),
    "inception_v3": (1, 3, 299, 299),
    **dict.fromkeys(["r3d_18", "mc3_18", "r2plus1d_18", "swin3d_t"], (1, 3, 4, 64, 64)),
    **dict.fromkeys(["s3d", "mvit_v1_b", "mvit_v2_s"], (1, 3, 16, 224, 224)),
    "raft_small": (1, 3, 128, 128),
}
DETECTORS = [
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "maskrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
    "fcos_resnet50_fpn",
    "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
]

TRANSFORMERS = {
    "text": """albert bart bert big_bird bloom codegen convbert deberta deberta-v2 distilbert
        electra ernie falcon fnet gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj granite
        llama m2m_100 marian mbart mistral mobilebert modernbert mpnet mpt mt5 olmo2 opt pegasus
        phi phi3 qwen2 qwen3 roberta roformer stablelm starcoder2 t5 xlm-roberta""",
    "vision": """beit convnext convnextv2 deit dinov2 focalnet mobilenet_v2 mobilevit poolformer
        regnet resnet segformer swin swinv2 videomae vit vit_mae yolos""",
    "audio": """audio-spectrogram-transformer data2vec-audio hubert speech_to_text wav2vec2 wavlm
        whisper""",
    "multimodal": "chinese_clip clip llava siglip",
    "experts": "granitemoe mixtral olmoe qwen2_moe qwen3_moe switch_transformers",
    "state space": "falcon_mamba mamba mamba2 rwkv",
}
# Widths and depths are cut; the wiring of a block stays as published.
_SMALL = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_key_value_heads num_experts_per_tok num_sparse_encoder_layers
        num_sparse_decoder_layers""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_local_experts num_experts""",
    8: "rotary_dim",
    16: "head_dim d_kv",
    64: """hidden_size d_model n_embd dim embedding_size intermediate_size d_ff ffn_dim hidden_dim
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        word_embed_proj_dim pooler_hidden_size attention_hidden_size output_hidden_size
        projection_size""",
}
_EXCEPTIONS = {
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "mobilebert": None,
    "gpt_bigcode": {"num_key_value_heads": 1},
    "llava": {"vision_feature_layer": -1, "image_token_index": 99},
}
_SIZE_WORDS = [
    "zepto",
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "xxt",
    "xs",
    "tiny",
    "mini",
    "_t",
    "_n",
    "lite0",
    "b0",
    "small",
    "_s",
    "18",
    "26",
    "base",
    "50",
]


def names():
    import timm

    families = (_smallest(timm.list_models(module=family)) for family in timm.list_modules())
    return [
        *(f"torchvision:{name}" for name in (*TORCHVISION, *DETECTORS)),
        *(f"timm:{name}" for name in families if name),
        *(f"transformers:{name}" for kind in TRANSFORMERS.values() for name in kind.split()),
        "diffusers:UNet2DConditionModel",
        "torch_geometric:GAT",
        "networks:YoloLike",
        "networks:UNet",
    ]


def matching(globs):
    return [name for name in names() if any(fnmatch(name, glob) for glob in globs)]


def build(name):
    torch.manual_seed(0)
    library, _, name = name.partition(":")
    model, args, kwargs = _BUILDERS[library](name)
    if device := os.environ.get("ZOO_DEVICE"):
        model.to(device)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    return model.eval(), args, kwargs


def _smallest(candidates):
    def rank(name):
        word = next((at for at, word in enumerate(_SIZE_WORDS) if word in name), len(_SIZE_WORDS))
        return word, [int(number) for number in re.findall(r"\d+", name)], name

    return min(candidates, key=rank, default=None)


def _torchvision(name):
    from torchvision import models

    options = {}
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    if name in DETECTORS:
        if not name.startswith("ssd"):
            options |= {"min_size": 160, "max_size": 160, "num_classes": 3}
        if "rcnn" in name:
            options |= {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4}
        return models.get_model(name, **options), ([torch.rand(3, 160, 160)],), {}
    args = tuple(torch.randn(TORCHVISION[name]) for _ in range(2 if "raft" in name else 1))
    return models.get_model(name, **options), args, {}


def _timm(name):
    import timm

    model = timm.create_model(name)
    return model, (torch.randn(1, *model.pretrained_cfg["input_size"]),), {}


def small_config(model_type):
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    if _EXCEPTIONS.get(model_type, {}) is None or hasattr(config, "depths"):
        return config
    return type(config)(**_shrunk(config.to_dict()) | _EXCEPTIONS.get(model_type, {}))


def _shrunk(settings):
    small = {key: size for size, keys in _SMALL.items() for key in keys.split()}
    shrunk = {}
    for key, value in settings.items():
        if key.endswith("_config") and isinstance(value, dict):
            value = _shrunk(value)
        elif key in small and isinstance(value, int):
            value = min(value, small[key])
        elif key.endswith("layer_types") and value:
            value = value[:2]
        shrunk[key] = value
    for key in ("out_features", "out_indices", "stage_names"):
        shrunk.pop(key, None)
    return shrunk


def _transformers(model_type):
    import transformers

    config = small_config(model_type)
    model = transformers.AutoModel.from_config(config)
    accepted = inspect.signature(model.forward).parameters
    kwargs = {}
    if "input_ids" in accepted:
        mask = torch.tensor([[1] * 11 + [0]])
        kwargs["input_ids"] = torch.randint(5, 90, (1, 12))
        if "attention_mask" in accepted:
            kwargs["attention_mask"] = mask
    if "pixel_values" in accepted:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        kwargs["pixel_values"] = torch.randn(1, *frames, 3, *size)
        if hasattr(config, "image_token_id"):
            image = torch.full((1, (size[0] // vision.patch_size) ** 2), config.image_token_id)
            kwargs["input_ids"] = torch.cat([image, kwargs["input_ids"]], 1)
            kwargs["attention_mask"] = torch.cat([torch.ones_like(image), mask], 1)
    if "input_features" in accepted:
        kwargs["input_features"] = torch.randn(
            (1, 80, 3000) if model_type == "whisper" else (1, 40, 80)
        )
    if "input_values" in accepted:
        is_spectrogram = hasattr(config, "num_mel_bins")
        kwargs["input_values"] = torch.randn((1, 1024, 128) if is_spectrogram else (1, 4000))
    if "decoder_input_ids" in accepted:
        kwargs["decoder_input_ids"] = torch.randint(5, 90, (1, 6))
    return model, (), kwargs


def _diffusers(name):
    import diffusers

    model = getattr(diffusers, name)(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    return model, (torch.randn(1, 4, 16, 16), torch.tensor(10), torch.randn(1, 7, 32)), {}


def _torch_geometric(name):
    from torch_geometric import nn

    model = getattr(nn, name)(8, 16, num_layers=3, out_channels=4)
    return model, (torch.randn(10, 8), torch.randint(10, (2, 30))), {}


def _networks(name):
    return getattr(networks, name)(), (torch.randn(1, 3, 128, 128),), {}


_BUILDERS = {
    "networks": _networks,
    "torchvision": _torchvision,
    "timm": _timm,
    "transformers": _transformers,
    "diffusers": _diffusers,
    "torch_geometric": _torch_geometric,
}

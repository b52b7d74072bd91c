"""The example input that a model declares, for a call that gives none."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from modflow.tracing.inputs.example import (
    Example,
    Generated,
    from_data,
    from_size,
    signature,
    unwrap,
)
from modflow.tracing.nested import tensors_in

_TOKENS = 16
_SAMPLES = 16_000  # a second of speech


def declared_example(model: nn.Module) -> Example | None:
    for module in (model, unwrap(model)):
        if (example := getattr(module, "example_input_array", None)) is not None:  # Lightning
            return from_data(example if not isinstance(example, list) else (example,))
        timm_config = getattr(module, "pretrained_cfg", None)
        if isinstance(timm_config, Mapping) and "input_size" in timm_config:
            return from_size((1, *_timm_size(module, timm_config["input_size"])))
        if hasattr(module, "main_input_name") and (sizes := _transformers_sizes(module)):
            return from_size(sizes)
    return None


def symbolic_example(model: nn.Module, given: Mapping[str, Any]) -> Example:
    """A stand-in for each argument that `forward` requires, or else for its first."""
    parameters = [
        parameter
        for parameter in signature(unwrap(model))
        if parameter.name not in given and parameter.kind is not inspect.Parameter.VAR_KEYWORD
    ]
    required = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    example = Example((), {})
    for parameter in required or ([] if tensors_in(given) else parameters[:1]):
        is_after_given = given and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if parameter.kind is parameter.KEYWORD_ONLY or is_after_given:
            example.kwargs[parameter.name] = Generated(())
        else:
            example.args += (Generated(()),)
    return example


def _timm_size(model: nn.Module, size: tuple[int, int, int]) -> tuple[int, ...]:
    """The config describes the pretrained weights; `in_chans` and `img_size` override it."""
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    return getattr(model, "in_chans", size[0]), *(_pair(built_for) if built_for else size[1:])


def _transformers_sizes(model: Any) -> dict[str, tuple[int, ...]]:
    config, main = model.config, model.main_input_name
    names = list(main) if isinstance(main, list | tuple) else [main]
    accepted = {parameter.name for parameter in signature(model)}
    # Two towers, as in CLIP. A model that splices images into its text also runs on text alone.
    splices = any(hasattr(config, name) for name in ("image_token_id", "image_token_index"))
    if hasattr(config, "vision_config") and hasattr(config, "text_config") and not splices:
        names += [name for name in ("input_ids", "pixel_values") if name in accepted]
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    sizes = {name: _transformers_size(name, config) for name in names}
    return {} if None in sizes.values() else sizes  # type: ignore[return-value]


def _transformers_size(name: str, config: Any) -> tuple[int, ...] | None:
    parts = ("vision_config", "audio_config", "encoder", "backbone_config")
    configs = [config, *filter(None, (getattr(config, part, None) for part in parts))]

    def setting(key: str, default: Any = None) -> Any:
        return next(filter(None, (getattr(each, key, None) for each in configs)), default)

    if name.endswith("input_ids"):
        return 1, min(_TOKENS, setting("max_position_embeddings", _TOKENS) % 2**31)
    if name == "pixel_values":
        frames = [setting("num_frames")] if setting("num_frames") else []
        return 1, *frames, setting("num_channels", 3), *_pair(setting("image_size", 224))
    if name == "input_features" and setting("num_mel_bins") and setting("max_source_positions"):
        return 1, setting("num_mel_bins"), 2 * setting("max_source_positions")
    if name == "input_features" and setting("input_feat_per_channel"):
        return 1, 100, setting("input_feat_per_channel")
    if name == "input_values":
        is_spectrogram = setting("num_mel_bins") and setting("max_length")
        return (
            (1, setting("max_length"), setting("num_mel_bins")) if is_spectrogram else (1, _SAMPLES)
        )
    return None


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)

"""The forms in which transformers' models take images and sound, by their arguments' names.

Nothing here is certain. Each function offers the likely forms in turn, and a run tells which fits.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import lcm
from typing import Any

import torch

from modflow.tracing.inputs.example import Generated

Inputs = dict[str, Any]
_SAMPLES = 16_000, 23_040  # a second of speech, and a length that codecs' strides divide
_FRAMES = 192  # which any stacking of frames divides


class Settings:
    """Looks a setting up in a config and the configs inside it, those about one subject first."""

    def __init__(self, config: Any, *subjects: str) -> None:
        found, self._configs = [("", config)], []
        for path, each in found:
            inner = [(key, item) for key, item in vars(each).items() if hasattr(item, "to_dict")]
            found += [(f"{path}.{key}", item) for key, item in inner if len(path) < 80]
        own = [each for path, each in found if any(subject in path for subject in subjects)]
        self._configs = [*own, *(each for _, each in found)]

    def all(self, *keys: str) -> list[Any]:
        values = (getattr(config, key, None) for config in self._configs for key in keys)
        return [value for value in values if value and isinstance(value, int | list | tuple | dict)]

    def number(self, *keys: str, default: int) -> int:
        value = next(iter(self.all(*keys)), default)
        return value if isinstance(value, int) else pair(value)[-1]


def pair(size: Any) -> tuple[int, ...]:
    sizes = (
        [*size.values()] if isinstance(size, dict) else [size] if isinstance(size, int) else size
    )
    return (*sizes, *sizes)[-2:]


def images(config: Any, accepted: Collection[str]) -> Iterator[Inputs]:
    settings = Settings(config, "vision", "image", "visual")
    channels = settings.number("num_channels", "in_channels", "in_chans", default=3)
    names = [name for name in accepted if name.endswith("pixel_values")]
    if not names and "grid_thw" in accepted:
        names = ["hidden_states"]
    names = names or [name for name in accepted if name == "pixel_values_videos"]
    if not names:
        return
    yield from _patches(settings, accepted, names[0], channels)
    patch = settings.number("patch_size", default=16)
    sizes = [*map(pair, settings.all("image_size", "img_size", "crop_size", "resolution")[:2])]
    sizes += [(224, 224), (2 * lcm(patch, 32),) * 2, (512, 512), (1024, 1024), (1536, 1536)]
    frames = settings.all("num_frames", "frames_per_clip")[:1]
    leads: list[tuple[int, ...]] = [(1, *frames), (1,), (1, 1), (1, 2)]
    leads += [(1, 3), (1, 5)] if "image_sizes" in accepted else []  # the image and its tiles
    if "aspect_ratio_ids" in accepted:
        leads = [(1, 1, settings.number("max_num_tiles", default=4))]
    for at, size in enumerate(dict.fromkeys(sizes)):
        for lead in list(dict.fromkeys(leads))[: 2 if at else None]:
            extras = {
                "image_sizes": torch.tensor([size]),
                "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
                "aspect_ratio_mask": torch.ones(lead, dtype=torch.long),
            }
            pixels = {name: Generated((*lead, channels, *size)) for name in names}
            if len(lead) == 1 and "image_sizes" in accepted:
                yield pixels
            yield pixels | _among(extras, accepted)


def _patches(
    settings: Settings, accepted: Collection[str], name: str, channels: int
) -> Iterator[Inputs]:
    """An image that the processor has cut up, with an argument that says how."""
    patch = settings.number("patch_size", "spatial_patch_size", default=14)
    merge = settings.number("spatial_merge_size", "merge_size", "pooling_kernel_size", default=2)
    side = 4 * merge
    count, width = side * side, channels * patch * patch
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
    extras: Inputs = dict.fromkeys(("image_grid_thw", "grid_thw"), torch.tensor([[1, side, side]]))
    extras |= dict.fromkeys(("spatial_shapes", "target_sizes"), torch.tensor([[side, side]]))
    extras |= dict.fromkeys(("image_position_ids", "pixel_position_ids"), places)
    if not (extras := _among(extras, accepted)):
        return
    more = dict.fromkeys(("image_merge_sizes", "merge_sizes"), torch.tensor([merge]))
    more["pixel_attention_mask"] = torch.ones(1, count, dtype=torch.long)
    time = settings.number("temporal_patch_size", default=1)
    shapes = [
        (count, time * width),
        (count, width),
        (count, 2 * width),
        (count, channels, patch, patch),
    ]
    shapes += [(1, count, channels, patch, patch), (count, time, patch, patch, channels)]
    if not any("thw" in key for key in extras):
        shapes = [(1, count, width), (1, channels, patch, count * patch)]
    for shape in dict.fromkeys(shapes):
        yield {name: Generated(shape), **extras, **_among(more, accepted)}


def sounds(model: Any, accepted: Collection[str], masks: Collection[str]) -> Iterator[Inputs]:
    """`masks` are those that must be given if they fit."""
    settings = Settings(model.config, "audio", "speech", "encoder")
    keys = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    declared = settings.all(*keys, "input_feat_size", "feature_size", "n_mels")
    widths = list(dict.fromkeys([*declared, *_first_width(model), 128, 80]))[:3]
    forms: list[tuple[str, tuple[int, ...], int]] = []
    if name := next((name for name in accepted if name.endswith(("input_features", "_mel"))), None):
        for width in widths:
            long = [2 * count for count in settings.all("max_source_positions")[:1]]
            forms += [(name, (1, width, frames), frames) for frames in long]
            forms += [(name, (1, _FRAMES, width), _FRAMES), (name, (1, width, _FRAMES), _FRAMES)]
        forms.append((name, (1, 1, 1000, widths[0]), 1000))
    elif "input_values" in accepted:
        if settings.all("num_mel_bins") and (frames := vars(model.config).get("max_length")):
            forms.append(("input_values", (1, frames, widths[0]), frames))
        forms += [("input_values", (*lead, n), n) for n in _SAMPLES for lead in ((1,), (1, 1))]
    for name, shape, length in forms:
        fitting = [mask for mask in masks if "feature" in mask or mask == "padding_mask"]
        yield {name: Generated(shape)} | dict.fromkeys(
            fitting, torch.ones(1, length, dtype=torch.bool)
        )


def _first_width(model: Any) -> list[int]:
    """What the first layer for sound takes, as where frames are stacked."""
    weights = [item for item in model.named_parameters() if item[1].ndim > 1]
    own = [item for item in weights if "audio" in item[0] or "encoder" in item[0]]
    return [weight.shape[1] for _, weight in (own[:1] + weights[:1]) if weight.shape[1] > 3]


def _among(inputs: Inputs, accepted: Collection[str]) -> Inputs:
    return {name: value for name, value in inputs.items() if name in accepted}

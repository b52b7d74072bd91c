"""Lists the forms in which a transformers model may take an image or a sound.

The forms are guessed from the names of the model's arguments and from its config. `pixel_values`
may be (1, 3, 224, 224), a video of such frames, or a list of flattened patches. Each function
yields the likely forms in turn, and `conventions.py` runs the model to find one that fits.
Throughout, `accepted` holds the names of the parameters of `forward`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import lcm
from typing import Any

import torch

from modflow.tracing.inputs.example import Generated

Inputs = dict[str, Any]  # Keyword arguments for the model: tensors, or `Generated` shapes.
_SAMPLES = 16_000, 23_040  # One second of speech, and a length that audio codecs' strides divide.
_FRAMES = 192  # Divisible by the usual numbers of frames that models stack.


class ConfigLookup:
    """Looks values up in a transformers config and in the configs nested inside it.

    Nested configs whose path contains one of `subjects` are asked first. With "vision", the
    `hidden_size` of `vision_config` comes before that of the text model.
    """

    def __init__(self, config: Any, *subjects: str) -> None:
        found, self._configs = [("", config)], []
        for path, each in found:
            inner = [(key, item) for key, item in vars(each).items() if hasattr(item, "to_dict")]
            found += [(f"{path}.{key}", item) for key, item in inner if len(path) < 80]
        own = [each for path, each in found if any(subject in path for subject in subjects)]
        self._configs = [*own, *(each for _, each in found)]

    def values(self, *keys: str) -> list[Any]:
        """Return every nonzero int and nonempty container under these keys, best match first."""
        values = (getattr(config, key, None) for config in self._configs for key in keys)
        return [value for value in values if value and isinstance(value, int | list | tuple | dict)]

    def number(self, *keys: str, default: int) -> int:
        """Return the best match for these keys as one number. Of a pair, that is the second."""
        value = next(iter(self.values(*keys)), default)
        return value if isinstance(value, int) else pair(value)[-1]


def pair(size: Any) -> tuple[int, ...]:
    """Return a size that is given as a number, a sequence or a dict as two numbers."""
    sizes = (
        [*size.values()] if isinstance(size, dict) else [size] if isinstance(size, int) else size
    )
    return (*sizes, *sizes)[-2:]


def images(config: Any, accepted: Collection[str]) -> Iterator[Inputs]:
    """Yield the likely keyword arguments for an image or a video, if the model takes one."""
    lookup = ConfigLookup(config, "vision", "image", "visual")
    channels = lookup.number("num_channels", "in_channels", "in_chans", default=3)
    names = [name for name in accepted if name.endswith("pixel_values")]
    if not names and "grid_thw" in accepted:
        names = ["hidden_states"]
    names = names or [name for name in accepted if name == "pixel_values_videos"]
    if not names:
        return
    yield from _patches(lookup, accepted, names[0], channels)
    patch = lookup.number("patch_size", default=16)
    sizes = [*map(pair, lookup.values("image_size", "img_size", "crop_size", "resolution")[:2])]
    sizes += [(224, 224), (2 * lcm(patch, 32),) * 2, (512, 512), (1024, 1024), (1536, 1536)]
    frames = lookup.values("num_frames", "frames_per_clip")[:1]
    # The dimensions before the channels: the batch, and perhaps frames or tiles.
    prefixes: list[tuple[int, ...]] = [(1, *frames), (1,), (1, 1), (1, 2)]
    prefixes += [(1, 3), (1, 5)] if "image_sizes" in accepted else []  # An image and its tiles.
    if "aspect_ratio_ids" in accepted:
        prefixes = [(1, 1, lookup.number("max_num_tiles", default=4))]
    for at, size in enumerate(dict.fromkeys(sizes)):
        for prefix in list(dict.fromkeys(prefixes))[: 2 if at else None]:
            extras = {
                "image_sizes": torch.tensor([size]),
                "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
                "aspect_ratio_mask": torch.ones(prefix, dtype=torch.long),
            }
            pixels = {name: Generated((*prefix, channels, *size)) for name in names}
            if len(prefix) == 1 and "image_sizes" in accepted:
                yield pixels
            yield pixels | _only_accepted(extras, accepted)


def _patches(
    lookup: ConfigLookup, accepted: Collection[str], name: str, channels: int
) -> Iterator[Inputs]:
    """Yield the forms of an image that a processor has cut into patches, as the argument `name`.

    Yields nothing unless the model also takes an argument that describes the grid of patches.
    """
    patch = lookup.number("patch_size", "spatial_patch_size", default=14)
    merge = lookup.number("spatial_merge_size", "merge_size", "pooling_kernel_size", default=2)
    side = 4 * merge
    count, width = side * side, channels * patch * patch
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
    extras: Inputs = dict.fromkeys(("image_grid_thw", "grid_thw"), torch.tensor([[1, side, side]]))
    extras |= dict.fromkeys(("spatial_shapes", "target_sizes"), torch.tensor([[side, side]]))
    extras |= dict.fromkeys(("image_position_ids", "pixel_position_ids"), places)
    if not (extras := _only_accepted(extras, accepted)):
        return
    more = dict.fromkeys(("image_merge_sizes", "merge_sizes"), torch.tensor([merge]))
    more["pixel_attention_mask"] = torch.ones(1, count, dtype=torch.long)
    time = lookup.number("temporal_patch_size", default=1)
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
        yield {name: Generated(shape), **extras, **_only_accepted(more, accepted)}


def sounds(model: Any, accepted: Collection[str], masks: Collection[str]) -> Iterator[Inputs]:
    """Yield the likely keyword arguments for a sound, as a spectrogram or as a waveform.

    Those of the arguments in `masks` that are masks for the sound are included, filled with ones.
    """
    lookup = ConfigLookup(model.config, "audio", "speech", "encoder")
    keys = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    declared = lookup.values(*keys, "input_feat_size", "feature_size", "n_mels")
    widths = list(dict.fromkeys([*declared, *_first_layer_widths(model), 128, 80]))[:3]
    forms: list[tuple[str, tuple[int, ...], int]] = []
    if name := next((name for name in accepted if name.endswith(("input_features", "_mel"))), None):
        for width in widths:
            long = [2 * count for count in lookup.values("max_source_positions")[:1]]
            forms += [(name, (1, width, frames), frames) for frames in long]
            forms += [(name, (1, _FRAMES, width), _FRAMES), (name, (1, width, _FRAMES), _FRAMES)]
        forms.append((name, (1, 1, 1000, widths[0]), 1000))
    elif "input_values" in accepted:
        if lookup.values("num_mel_bins") and (frames := vars(model.config).get("max_length")):
            forms.append(("input_values", (1, frames, widths[0]), frames))
        forms += [("input_values", (*prefix, n), n) for n in _SAMPLES for prefix in ((1,), (1, 1))]
    for name, shape, length in forms:
        fitting = [mask for mask in masks if "feature" in mask or mask == "padding_mask"]
        yield {name: Generated(shape)} | dict.fromkeys(
            fitting, torch.ones(1, length, dtype=torch.bool)
        )


def _first_layer_widths(model: Any) -> list[int]:
    """Return the input widths of the first audio or encoder weight, and of the first weight of all.

    The config does not give this width when the processor stacks several frames into one.
    """
    weights = [item for item in model.named_parameters() if item[1].ndim > 1]
    own = [item for item in weights if "audio" in item[0] or "encoder" in item[0]]
    return [weight.shape[1] for _, weight in (own[:1] + weights[:1]) if weight.shape[1] > 3]


def _only_accepted(inputs: Inputs, accepted: Collection[str]) -> Inputs:
    return {name: value for name, value in inputs.items() if name in accepted}

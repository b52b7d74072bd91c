"""Rules for convolutions, pooling, resampling and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modflow.positions.algebra import Window
from modflow.positions.rules.registry import Call, rule, spatial
from modflow.positions.states import State, with_ndim

_SAMPLED = "where this op reads depends on values"


def _each(value: Any, count: int) -> list[Any]:
    """Return an argument such as `stride=2` with one entry for each spatial dimension."""
    values = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return values * count if len(values) == 1 else values


def _slid(call: Call, state: State, count: int, window: Callable[[int, int, int], Window]) -> State:
    """Slide a window along each of the last `count` dimensions.

    Args:
        window: Takes the index among those dimensions, the dimension itself and its new size.
    """
    state = state.without_masks()
    for at, dim in enumerate(range(len(state.shape) - count, len(state.shape))):
        state = call.algebra.window(state, window(at, dim, call.shape[dim]))
    return State(call.shape, state.tags)


def _kernel_taps(call: Call, kernel: Sequence[int], at: int, size: int) -> tuple[Tensor, int]:
    """Return the taps and the stride of a convolution or a pool along one dimension."""
    count, given = len(kernel), call.given
    stride = _each(given["stride"] or kernel, count)[at]
    dilation, padding = (
        _each(given.get("dilation", 1), count)[at],
        _each(given.get("padding", 0), count)[at],
    )
    if isinstance(padding, str):
        padding = dilation * (kernel[at] - 1) // 2 if padding == "same" else 0
    return torch.arange(size)[:, None] * stride - padding + torch.arange(
        kernel[at]
    ) * dilation, stride


@rule(f"{spatial('conv conv_transpose')} convolution")
def convolution(call: Call) -> State | None:
    x, weight = call.of("input"), call.of("weight")
    kernel, groups = weight.shape[2:], call.given["groups"]
    count, channels = len(kernel), len(x.shape) - len(kernel) - 1
    if weight.tags or call.of("bias").tags:
        return _with_generated_kernels(call, x, channels, groups)
    is_transposed = "transpose" in call.name or call.given.get("transposed")
    zeros = weight.zero_mask()

    def window(at: int, dim: int, size: int) -> Window:
        used = None
        if zeros is not None:  # a masked kernel, as in PixelCNN
            used = ~with_ndim(zeros, count + 2).movedim(2 + at, 0).flatten(1).all(1)
        if not is_transposed:
            return Window(dim, *_kernel_taps(call, kernel, at, size), used)
        stride, padding, dilation = (
            _each(call.given[x], count)[at] for x in ("stride", "padding", "dilation")
        )
        reach = torch.arange(size)[:, None] + padding - torch.arange(kernel[at]) * dilation
        hits = reach % stride == 0
        return Window(dim, reach // stride, 1 / stride, hits if used is None else hits & used)

    return _slid(
        call, _within_groups(call, x, channels, groups, call.shape[channels]), count, window
    )


def _within_groups(call: Call, x: State, dim: int, groups: int, size: int) -> State:
    """Return the state of `size` channels that each depend on all channels of their group."""
    shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
    if groups == 1 or not x.varies_along(dim):
        return State(shape, call.algebra.reduce(x.without_masks(), [dim]).tags)
    grouped = call.algebra.permute(x.without_masks(), lambda y: y.unflatten(dim, (groups, -1)))
    reduced = call.algebra.reduce(grouped, [dim + 1])
    return call.algebra.permute(
        reduced, lambda y: y.squeeze(dim + 1).repeat_interleave(size // groups, dim)
    )


def _with_generated_kernels(call: Call, x: State, channels: int, groups: int) -> State | None:
    """Return the state of a convolution whose kernels come from the input, as in StyleGAN2."""
    weight = call.of("weight")
    if "transpose" in call.name or call.of("bias").tags:
        return None
    kernels = call.algebra.reduce(weight, range(1, len(weight.shape)))
    kernels = call.algebra.permute(kernels, lambda y: y[..., 0])
    states = call.states | {id(call.given["weight"]): State(weight.shape)}
    made = convolution(replace(call, states=states))
    return call.algebra.join([made, kernels], call.shape) if isinstance(made, State) else None


@rule(
    f"{spatial('max_pool avg_pool lp_pool')} max_pool1d_with_indices "
    "max_pool2d_with_indices max_pool3d_with_indices"
)
def pool(call: Call) -> list[State]:
    count = int(call.name.removesuffix("_with_indices")[-2])
    kernel = _each(call.given["kernel_size"], count)
    made = _slid(
        call, call.first, count, lambda at, dim, n: Window(dim, *_kernel_taps(call, kernel, at, n))
    )
    return [made] * len(call.results)


@rule(f"{spatial('adaptive_avg_pool adaptive_max_pool')} adaptive_max_pool2d_with_indices")
def adaptive_pool(call: Call) -> list[State]:
    return [_adaptive(call, int(call.name.removesuffix("_with_indices")[-2]))] * len(call.results)


def _adaptive(call: Call, count: int) -> State:
    whole = [dim for dim in range(-count, 0) if call.shape[dim] == 1]
    state = call.algebra.reduce(call.first, whole) if whole else call.first

    def window(at: int, dim: int, size: int) -> Window:
        before, places = state.shape[dim], torch.arange(size)[:, None]
        starts, ends = places * before // size, -(-(places + 1) * before // size)
        taps = starts + torch.arange(int((ends - starts).max()))
        return Window(dim, taps, before / size, taps < ends)

    return _slid(call, state, count, window)


@rule("interpolate")
def interpolate(call: Call) -> State:
    given, count = call.given, len(call.shape) - 2
    if given["mode"] == "area":
        return _adaptive(call, count)

    def window(at: int, dim: int, size: int) -> Window:
        before, factor = call.first.shape[dim], _each(given["scale_factor"], count)[at]
        step = 1 / factor if factor and not given["recompute_scale_factor"] else before / size
        places = torch.arange(size, dtype=torch.float64)[:, None]
        if given["mode"].startswith("nearest"):
            taps = ((places + 0.5 * (given["mode"] != "nearest")) * step + 1e-6).floor()
            return Window(dim, taps.long(), step, None, "replicate")
        centres = (places + 0.5) * step - 0.5
        if given["align_corners"]:
            centres = places * (before - 1) / max(size - 1, 1)
        radius = {"bicubic": 2, "lanczos": 3}.get(given["mode"], 1)
        width = max(step, 1) if given["antialias"] else 1
        taps = (centres - radius * width).floor() + torch.arange(math.ceil(2 * radius * width) + 2)
        distance = (taps - centres).abs() / width
        is_zero = ((distance - distance.round()).abs() < 1e-6) & (distance > 0.5)
        return Window(dim, taps.long(), step, (distance < radius) & ~is_zero, "replicate")

    return _slid(call, call.first, count, window)


@rule("grid_sample")
def sample(call: Call) -> State:
    """The grid may point anywhere in its own image."""
    with call.algebra.guessing(_SAMPLED):
        image = call.algebra.reduce(call.of("input"), range(2, len(call.shape)))
    grid = call.algebra.permute(
        call.algebra.reduce(call.of("grid"), [-1]), lambda x: x.movedim(-1, 1)
    )
    return call.algebra.join([grid, image], call.shape)


@rule("torchvision::deform_conv2d")
def deformable(call: Call) -> State | None:
    if call.of("weight").tags:
        return None
    steering = [
        call.algebra.reduce(call.of(x), [1])
        for x in ("offset", "mask")
        if len(call.of(x).shape) == 4
    ]
    with call.algebra.guessing(_SAMPLED):
        image = call.algebra.reduce(call.of("input"), (1, 2, 3))
    return call.algebra.join([*steering, image], call.shape)


@rule("affine_grid")
def grid_of_each(call: Call) -> State:
    theta = call.algebra.reduce(call.first.without_masks(), [1, 2])
    more = [None] * (len(call.shape) - 3)
    return call.algebra.join([call.algebra.permute(theta, lambda x: x[(..., *more)])], call.shape)


@rule(spatial("max_unpool"))
def unpool(call: Call) -> State:
    with call.algebra.guessing(_SAMPLED):
        dims = range(-int(call.name[-2]), 0)
        states = [call.algebra.reduce(call.state(x).without_masks(), dims) for x in call.read]
    return call.algebra.join(states, call.shape)


@rule("stft")
def spectrogram(call: Call) -> State | None:
    given = call.given
    if not call.has_only("input"):
        return None
    size, hop = given["n_fft"], given["hop_length"] or given["n_fft"] // 4
    dim = len(call.first.shape) - 1
    start = -(size // 2) if given.get("center") else 0
    taps = torch.arange(call.shape[dim + 1])[:, None] * hop + start + torch.arange(size)
    mode = given.get("pad_mode", "constant")
    frames = call.algebra.window(call.first.without_masks(), Window(dim, taps, hop, None, mode))
    more = [None] * (len(call.shape) - dim - 2)
    laid_out = call.algebra.permute(frames, lambda x: x[(..., None, slice(None), *more)])
    return call.algebra.join([laid_out], call.shape)


@rule("torchvision::roi_align torchvision::roi_pool")
def regions(call: Call) -> list[State] | None:
    if (boxes := call.values(call.given["rois"])) is None:
        return None
    images = call.algebra.reduce(call.first, (2, 3))
    picked = call.algebra.move([images], lambda x: [x[boxes[:, 0].long()]])
    where = call.algebra.permute(
        call.algebra.reduce(call.of("rois"), [1]), lambda x: x[..., None, None]
    )
    return [call.algebra.join([*picked, where], call.shape)] * len(call.results)


@rule("batch_norm instance_norm group_norm prelu local_response_norm")
def channel_norm(call: Call) -> State | None:
    x, given = call.first.without_masks(), call.given
    positions = range(2, len(x.shape))
    if not call.has_only("input"):
        return None
    if call.name == "batch_norm" and given["training"]:
        return call.algebra.spread(x, [0, *positions])
    if call.name == "instance_norm" and given["use_input_stats"]:
        return call.algebra.spread(x, positions)
    if call.name == "group_norm":
        groups = _within_groups(call, x, 1, given["num_groups"], x.shape[1])
        return call.algebra.join([x, call.algebra.reduce(groups, positions)], x.shape)
    return call.algebra.spread(x, [1]) if call.name == "local_response_norm" else x


@rule("layer_norm rms_norm")
def layer_norm(call: Call) -> State:
    count = len(_each(call.given["normalized_shape"], 1))
    made = call.algebra.spread(call.of("input"), range(-count, 0))
    if call.name == "layer_norm" and math.prod(call.shape[-count:]) == 1:
        made = State(call.shape)  # A single value minus its mean is zero.
    return call.algebra.join([made, call.of("weight"), call.of("bias")], call.shape)


@rule(" ".join(f"fft_{i}{r}fft{n}" for i in ("", "i") for r in ("", "r") for n in ("", "2", "n")))
def fourier(call: Call) -> State:
    if call.shape == call.first.shape:
        return call.algebra.spread(call.first, call.dims())
    is_padded = (call.given.get("n") or 0) > call.first.shape[call.dims()[-1]]
    with call.algebra.guessing("a padded FFT may be a causal convolution" if is_padded else None):
        return call.algebra.join([call.algebra.reduce(call.first, call.dims())], call.shape)

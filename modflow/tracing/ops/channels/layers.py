"""Channel rules for linear layers, embeddings, convolutions, norms and ops on images.

These rules tie a layer's weights to the channels of its input and its result, and fix the spatial
dimensions that a window slides over. The package's docstring explains how a rule is called.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from modflow.tracing.ops.calling import UnsupportedCall, require
from modflow.tracing.ops.channels.arguments import as_dim, as_int, as_sequence, knows
from modflow.tracing.ops.channels.computing import pointwise
from modflow.tracing.ops.channels.moving import Axes, Shapes, with_axis
from modflow.tracing.ops.channels.system import Axis, AxisSystem, Dims


def linear(
    system: AxisSystem, out: Shapes, /, input: Dims, weight: Dims, bias: Dims | None = None
) -> Axes:
    """Tie the weight's columns to the input's features, and its rows to the bias and the result."""
    require(weight.ndim == 2 and input.ndim, "a matrix as the weight, and an input with features")
    made, read = weight.axes
    system.transforms(system.same(input.axes[-1], read), made)
    return system.broadcast((*input.axes[:-1], made), bias.axes if bias else ())


@knows(ignored="padding_idx max_norm norm_type scale_grad_by_freq sparse")
def embedding(
    system: AxisSystem,
    out: Shapes,
    /,
    weight: Dims,
    input: Dims | None = None,
    indices: Dims | None = None,
) -> Axes:
    """Give the result the axis of the weight's columns, and fix the rows, which the ids name."""
    ids = input or indices  # `F.embedding` and `torch.embedding` name this argument differently.
    if ids is None or weight.ndim != 2:
        raise UnsupportedCall("the rule needs a tensor of ids, and a matrix as the weight")
    rows, features = weight.axes
    system.fix(rows)
    system.out_channels.append(features)
    return (*ids.axes, features)


def convolution(*, is_transposed: bool) -> Callable[..., Axes]:
    """Return a rule that ties a convolution's weight to its input and output channels.

    The weight's first dimension holds all the output channels, and its second the input channels
    of one group. In a transposed convolution the two sides swap. The channels of each side are the
    product of the groups and the channels in a group, which covers depthwise convolutions too.
    """

    @knows(ignored="stride padding output_padding dilation")
    def rule(
        system: AxisSystem,
        out: Shapes,
        /,
        input: Dims,
        weight: Dims,
        groups: int,
        bias: Dims | None = None,
    ) -> Axes:
        group_axis = system.new(as_int(groups))
        system.count(groups, group_axis)
        return _convolve(system, out, input, weight, bias, group_axis, is_transposed=is_transposed)

    return rule


@knows(ignored="stride_h stride_w pad_h pad_w dilation_h dilation_w use_mask")
def deformable_convolution(
    system: AxisSystem,
    out: Shapes,
    /,
    input: Dims,
    weight: Dims,
    offset: Dims,
    mask: Dims,
    bias: Dims,
    groups: int,
    offset_groups: int,
) -> Axes:
    """Follow torchvision's deformable convolution as a convolution, and fix its offsets and mask.

    Each offset group shifts an equal run of the input's channels. All offset groups stay, so a unit
    has the same channels of each. Whole groups of the weight can then go only if each offset group
    holds several. Otherwise the weight's groups stay too, and lose channels.
    """
    system.fix(input.axes[0], *offset.axes, *mask.axes)
    group_axis, runs = system.new(as_int(groups)), as_int(offset_groups)
    system.count(groups, group_axis)
    system.product(input.axes[1], [*system.new_fixed([runs]), system.new(input.shape[1] // runs)])
    if groups % runs or groups == runs:
        system.fix(group_axis)
    return _convolve(system, out, input, weight, bias, group_axis, is_transposed=False)


def _convolve(
    system: AxisSystem,
    out: Shapes,
    input: Dims,
    weight: Dims,
    bias: Dims | None,
    group_axis: Axis,
    *,
    is_transposed: bool,
) -> Axes:
    """Tie a convolution's weight and bias to its channels, and return the axes of its result."""
    dim = input.ndim - weight.ndim + 1  # The input may have no batch dimension.
    read, (whole, per_group) = input.axes[dim], weight.axes[:2]
    system.fix(*weight.axes[2:], *input.axes[dim + 1 :])
    system.product(whole, [group_axis, system.new(weight.shape[0] // system.sizes[group_axis])])
    if is_transposed:
        system.same(read, whole)
        made = system.product(system.new(out[0][dim]), [group_axis, per_group])
    else:
        system.product(read, [group_axis, per_group])
        made = whole
    if bias:
        system.same(made, bias.axes[0])
    system.transforms(read, made)
    return (*input.axes[:dim], made, *system.new_fixed(out[0][dim + 1 :]))


@knows(
    operands="weight bias running_mean running_var",
    ignored="training use_input_stats momentum eps cudnn_enabled",
)
def per_channel(system: AxisSystem, out: Shapes, /, input: Dims, operands: Sequence[Dims]) -> Axes:
    """Tie the weights and statistics of a batch norm, instance norm or PReLU to the channels."""
    require(input.ndim, "an input with channels")
    channels = input.axes[min(1, input.ndim - 1)]
    for each in operands:
        require(each.ndim == 1, "weights and statistics that are vectors")
        system.same(channels, each.axes[0])
    return input.axes


@knows(operands="weight bias", ignored="eps cudnn_enabled")
def group_norm(
    system: AxisSystem, out: Shapes, /, input: Dims, num_groups: int, operands: Sequence[Dims]
) -> Axes:
    """Split the channels into equal groups, and tie the weight and the bias to the channels."""
    group_axis = system.new(as_int(num_groups))
    system.count(num_groups, group_axis)
    system.product(input.axes[1], [group_axis, system.new(input.shape[1] // num_groups)])
    return per_channel(system, out, input, operands)


@knows(operands="input weight bias", ignored="eps cudnn_enable")
def layer_norm(
    system: AxisSystem, out: Shapes, /, normalized_shape: Sequence[int], operands: Sequence[Dims]
) -> Axes:
    """Tie the weight, the bias and `normalized_shape` to the input's last axes."""
    axes = pointwise(system, out, operands)
    for size, axis in zip(as_sequence(normalized_shape)[::-1], axes[::-1], strict=False):
        system.count(size, axis)
    return axes


def spatial(count: int | None) -> Callable[..., list[Axes]]:
    """Return a rule for pooling or resizing, which fixes the spatial axes and keeps the others.

    Args:
        count: How many of the last dimensions are spatial, or None for all after the channels.
    """

    @knows(
        ignored="""kernel_size stride padding dilation ceil_mode count_include_pad divisor_override
        return_indices norm_type output_size size scale_factor mode align_corners antialias
        recompute_scale_factor"""
    )
    def rule(system: AxisSystem, out: Shapes, /, input: Dims) -> list[Axes]:
        kept = input.ndim - count if count else 2
        system.fix(*input.axes[kept:])
        return [(*input.axes[:kept], *system.new_fixed(out[0][kept:]))] * len(out)

    return rule


@knows(
    operands="grid rois",
    ignored="""mode padding_mode align_corners spatial_scale pooled_height pooled_width
    sampling_ratio aligned""",
)
def sampling(system: AxisSystem, out: Shapes, /, input: Dims, operands: Sequence[Dims]) -> Axes:
    """Pass the channels through `grid_sample` or an op on regions, and fix every other axis."""
    others = [axis for each in operands for axis in each.axes]
    system.fix(input.axes[0], *input.axes[2:], *others)
    return (*system.new_fixed(out[0][:1]), input.axes[1], *system.new_fixed(out[0][2:]))


@knows(ignored="mode value")
def pad(system: AxisSystem, out: Shapes, /, input: Dims, pad: Sequence[int]) -> Axes:
    """Fix the axes that are padded or cropped, and keep the others."""
    axes = list(input.axes)
    for at in range(len(as_sequence(pad)) // 2):
        if pad[2 * at] or pad[2 * at + 1]:
            system.fix(axes[-1 - at])
            (axes[-1 - at],) = system.new_fixed([out[0][-1 - at]])
    return tuple(axes)


@knows(ignored="size step")
def sliding_windows(system: AxisSystem, out: Shapes, /, input: Dims, dimension: int) -> Axes:
    """Fix the axis that `Tensor.unfold` cuts into windows, and the two axes that replace it."""
    dim = as_dim(dimension, input.ndim)
    system.fix(input.axes[dim])
    windows, window_size = system.new_fixed([out[0][dim], out[0][-1]])
    return (*with_axis(input.axes, dim, windows), window_size)


def patches(spatial_dims: int) -> Callable[..., Axes]:
    """Return a rule for an op that moves values between the channels and the spatial dimensions.

    `pixel_shuffle(x, 2)` turns 12 channels into 3. The wider axis is the product of the narrower
    one and a fixed patch, here of 4. `spatial_dims` is the number of the input's dimensions that
    follow the channels.
    """

    @knows(
        ignored="kernel_size dilation padding stride output_size upscale_factor downscale_factor"
    )
    def rule(system: AxisSystem, out: Shapes, /, input: Dims) -> Axes:
        dim = input.ndim - spatial_dims - 1
        system.fix(*input.axes[dim + 1 :])
        channels = system.new(out[0][dim])
        narrow, wide = sorted((input.axes[dim], channels), key=system.sizes.__getitem__)
        require(system.sizes[narrow], "at least one channel")
        system.product(
            wide, [narrow, *system.new_fixed([system.sizes[wide] // system.sizes[narrow]])]
        )
        return (*input.axes[:dim], channels, *system.new_fixed(out[0][dim + 1 :]))

    return rule

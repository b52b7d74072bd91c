"""Computes the results of the commonest ops from shapes alone, for a shape-only run.

Torch's meta kernels can do this too, but take up to a millisecond each. A rule takes the call's
arguments by name, and returns an empty meta tensor with the shape, dtype and strides that the real
kernel would give. `linear` on (8, 16) with a weight of (32, 16) returns one of (8, 32).

A rule answers only for calls that are plainly valid. For any other it returns None or raises, and
then torch's kernels give the result or the proper error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import torch_compat
from modflow.tracing.ops.layouts import META, broadcast, empty, is_row_major

Sizes = int | Sequence[int]


def activation(input: Tensor, inplace: bool = False, approximate: str = "none") -> Tensor | None:
    """Return the result of an elementwise function of a contiguous float tensor."""
    is_usual = input.is_floating_point() and approximate in ("none", "tanh")
    return empty(input.shape, input) if is_usual and is_row_major(input) else None


def arithmetic(input: Tensor, other: Tensor | float, alpha: float = 1) -> Tensor | None:
    """Return the result of `add`, `sub` or `mul` on contiguous floats of one dtype, or a number."""
    if type(alpha) is not int or not (input.is_floating_point() and is_row_major(input)):
        return None
    if type(other) is int or type(other) is float:
        return empty(input.shape, input)
    if other.dtype is not input.dtype or not is_row_major(other):  # type: ignore[union-attr, arg-type]
        return None
    shape = broadcast([input.shape, other.shape])  # type: ignore[union-attr]
    return None if shape is None else empty(shape, input)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    features_out, features_in = weight.shape
    fits = input.shape[-1] == features_in and input.dtype is weight.dtype
    if fits and _floats_match(input, (features_out,), bias):
        return empty((*input.shape[:-1], features_out), input)
    return None


def matmul(input: Tensor, other: Tensor) -> Tensor | None:
    """Return the product of two matrices, or of batches of them. Vectors are not covered."""
    *batch, rows, inner = input.shape
    *other_batch, other_inner, columns = other.shape
    # A matrix times a batch is computed transposed, and laid out accordingly.
    if (
        inner != other_inner
        or not _floats_match(input, other.shape, other)
        or (other_batch and not batch)
    ):
        return None
    common = broadcast([batch, other_batch])
    return None if common is None else empty((*common, rows, columns), input)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor | None:
    is_usual = mat1.dim() == mat2.dim() == 2 and _floats_match(mat1, mat2.shape[1:], input)
    has_numbers = not any(isinstance(each, Tensor) and each.dim() for each in (beta, alpha))
    return matmul(mat1, mat2) if is_usual and has_numbers else None


def embedding(
    weight: Tensor, input: Any = None, indices: Any = None, padding_idx: Any = None, **_: Any
) -> Tensor | None:
    ids, (rows, features) = input if indices is None else indices, weight.shape
    fits = ids.dtype in (torch.int32, torch.int64) and -rows <= (padding_idx or 0) < rows
    return empty((*ids.shape, features), weight) if fits else None


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor | None:
    """Return the result of a convolution of a batch, in any number of dimensions."""
    batch, channels, *sizes = input.shape
    channels_out, per_group, *kernel = weight.shape
    fits = channels == per_group * groups and channels_out % groups == 0
    if not (fits and input.dtype is weight.dtype and _floats_match(input, (channels_out,), bias)):
        return None
    if padding == "same" and set(_per_dim(stride)) == {1} and min(_per_dim(dilation)) > 0:
        kernel, padding = [1] * len(kernel), 0
    if isinstance(padding, str) and padding != "valid":
        return None
    sizes = _window_counts(
        sizes, kernel, stride, 0 if isinstance(padding, str) else padding, dilation
    )
    return _image_result((batch, channels_out, *sizes), input, weight)


def convolution_of(dimensions: int) -> Callable[..., Tensor | None]:
    """Return the convolution rule for weights with this many spatial dimensions."""
    return lambda **given: convolution(**given) if given["weight"].dim() == dimensions + 2 else None


def pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    divisor_override: int | None = None,
    count_include_pad: bool = True,
) -> Tensor | None:
    """Return the result of `max_pool2d` or `avg_pool2d` on a batch, without the rarer options."""
    batch, channels, height, width = input.shape
    kernel = _per_dim(kernel_size)
    is_padded_well = all(
        2 * pad <= size for pad, size in zip(_per_dim(padding), kernel, strict=True)
    )
    if return_indices or ceil_mode or divisor_override is not None or not is_padded_well:
        return None
    sizes = _window_counts((height, width), kernel, stride or kernel, padding, dilation)
    return _image_result((batch, channels, *sizes), input)


def adaptive_pool2d(input: Tensor, output_size: Sizes) -> Tensor | None:
    batch, channels, _, _ = input.shape
    height, width = (output_size,) * 2 if isinstance(output_size, int) else output_size
    return _image_result((batch, channels, height, width), input)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    **_: Any,
) -> Tensor | None:
    """Return the result for an input that is contiguous or channels-last, in the same layout."""
    channels = input.shape[1]
    if (running_mean is None) != (running_var is None) or eps <= 0:
        return None
    has_statistics = input.numel() > channels if training else running_mean is not None
    if has_statistics and _floats_match(
        input, (channels,), running_mean, running_var, weight, bias
    ):
        if input.is_contiguous():
            return empty(input.shape, input)
        if input.is_contiguous(memory_format=torch.channels_last):
            return _image_result(input.shape, input)
    return None


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, **_: Any
) -> Tensor | None:
    shape = tuple(normalized_shape)
    fits = (
        shape and input.shape[-len(shape) :] == shape and _floats_match(input, shape, weight, bias)
    )
    return empty(input.shape, input) if fits else None


def reduction(
    input: Tensor, dim: Sizes, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Return the result of `sum` or `mean` over the given dimensions of a float tensor."""
    given = [dim] if isinstance(dim, int) else dim
    axes = {range(input.dim())[axis] for axis in given}
    if dtype or not input.is_floating_point() or not axes or len(axes) < len(given):
        return None
    sizes = enumerate(input.shape)
    return empty([1 if at in axes else n for at, n in sizes if keepdim or at not in axes], input)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """Return the concatenation of tensors of one dtype, unless it could be channels-last."""
    parts = [part for part in tensors if part.shape != (0,)]  # `cat` skips these.
    shape = list(parts[0].shape)
    shape[dim] = 0
    for part in parts:
        other = list(part.shape)
        other[dim] = 0
        if other != shape:
            return None
    # The result is channels-last only when every part is.
    is_plain = len(shape) < 4 or any(map(is_row_major, tensors))
    if not is_plain or len({part.dtype for part in tensors}) > 1:
        return None
    shape[dim] = sum(part.shape[dim] for part in parts)
    return empty(shape, parts[0])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool = False,
    **_: Any,
) -> Tensor | None:
    """Return the result of `scaled_dot_product_attention` on four-dimensional operands."""
    batch, heads, length, width = query.shape
    scores = [batch, heads, length, key.shape[2]]
    key_heads = key.shape[1] if enable_gqa and heads % key.shape[1] == 0 else heads
    if not _floats_match(query, (batch, key_heads, key.shape[2], width), key, value):
        return None
    if attn_mask is not None and (
        is_causal
        or attn_mask.dtype not in (torch.bool, query.dtype)
        or attn_mask.dim() not in (2, 4)
        or broadcast([attn_mask.shape, scores]) != scores
    ):
        return None
    if not math.prod(scores) or any(each.stride(-1) != 1 for each in (query, key, value)):
        return None
    if dropout_p or query.is_contiguous():
        return empty(query.shape, query)
    return torch.empty_like(query, device=META)  # The fused kernels keep the query's layout.


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    out_proj_weight: Tensor,
    need_weights: bool,
    average_attn_weights: bool,
    **others: Any,
) -> Any:
    """Return the output and the weights of batched attention with one packed input projection."""
    (length, batch, width), sources = query.shape, len(key)
    masks = {"attn_mask": [length, sources], "key_padding_mask": [batch, sources]}
    for name, shape in masks.items():
        mask = others[name]
        if mask is not None and (list(mask.shape) != shape or mask.dtype is not query.dtype):
            return None
    unusual = ("bias_k", "static_k", "static_v", "use_separate_proj_weight", "add_zero_attn")
    if any(others[name] is not None and others[name] is not False for name in unusual):
        return None
    if (
        width != embed_dim_to_check
        or width % num_heads
        or (others["is_causal"] and others["attn_mask"] is None)
    ):
        return None
    fits = _floats_match(query, (sources, batch, width), key, value) and query.numel() and sources
    if not (fits and _floats_match(query, (3 * width, width), in_proj_weight)):
        return None
    output = empty((length, batch, len(out_proj_weight)), query)
    heads = () if average_attn_weights else (num_heads,)
    return output, empty((batch, *heads, length, sources), query) if need_weights else None


def recurrent(**arguments: Any) -> Any:
    """Return an RNN's output and last states. The meta kernel would loop over every time step."""
    return (_packed_recurrent if "data" in arguments else _padded_recurrent)(**arguments)


def _packed_recurrent(
    data: Tensor, batch_sizes: Tensor, hx: Any, params: Sequence[Tensor], **options: Any
) -> Any:
    """Return an RNN's results for a packed sequence, whose output has a row for each token.

    `nn.LSTM` does not check the states that come with a packed sequence, so this rule does.
    """
    states = list(hx) if isinstance(hx, tuple | list) else [hx]
    directions, counts = 1 + options["bidirectional"], batch_sizes.tolist()
    widths = params[1].shape[1], len(params[1]) // 4  # Only an LSTM, with 4 gates, has two states.
    expected = [(options["num_layers"] * directions, counts[0], width) for width in widths]
    fits = (
        data.shape == (sum(counts), params[0].shape[1])
        and [state.shape for state in states] == expected[: len(states)]
        and _floats_match(data, params[0].shape, params[0])
    )
    if not fits or any(state.dtype is not data.dtype for state in states):
        return None
    output = empty((len(data), widths[0] * directions), data)
    return output, *(empty(state.shape, data) for state in states)


def _padded_recurrent(
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    bidirectional: bool,
    batch_first: bool,
    **_: Any,
) -> Any:
    """Return an RNN's results for a plain batch. The output is stored with the steps first."""
    states = list(hx) if isinstance(hx, tuple | list) else [hx]
    batch, steps, features = input.shape if batch_first else input.transpose(0, 1).shape
    fits = (
        features == params[0].shape[1]
        and steps
        and _floats_match(input, params[0].shape, params[0])
    )
    if not fits or any(s.shape[1] != batch or s.dtype is not input.dtype for s in states):
        return None
    output = empty((steps, batch, states[0].shape[2] * (1 + bidirectional)), input)
    last_states = (empty(state.shape, input) for state in states)
    return output.transpose(0, 1) if batch_first else output, *last_states


def grouped_mm(input: Tensor, mat2: Tensor, offs: Tensor, **options: Any) -> Tensor | None:
    """Return a grouped product's result. The meta kernel rejects dtypes that the CPU's accepts."""
    groups, features_in, features_out = mat2.shape
    fits = input.shape[1:] == (features_in,) and offs.shape == (groups,)
    if fits and input.dtype is mat2.dtype and all(item is None for item in options.values()):
        return empty((len(input), features_out), input)
    return None


def _floats_match(input: Tensor, shape: Sequence[int], *others: Tensor | None) -> bool:
    """Return whether `input` holds floats, and each of `others` has this shape and its dtype."""
    dtype = input.dtype
    for item in others:
        if item is not None and (item.shape != shape or item.dtype is not dtype):
            return False
    return dtype.is_floating_point


def _per_dim(sizes: Sizes, count: int = 2) -> Sequence[int]:
    """Return a setting such as a stride as one number for each of `count` dimensions."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * count if len(given) == 1 else given


def _window_counts(
    sizes: Sequence[int], kernel: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """Return how many positions a window takes along each dimension, or 0 for a bad setting."""
    steps = (_per_dim(setting, len(sizes)) for setting in (stride, padding, dilation))
    axes = zip(sizes, kernel, *steps, strict=True)
    return [
        (size + 2 * pad - gap * (width - 1) - 1) // step + 1
        if min(size, width, step, gap, pad + 1) > 0
        else 0
        for size, width, step, pad, gap in axes
    ]


def _image_result(shape: Sequence[int], *operands: Tensor) -> Tensor | None:
    """Return a result that is channels-last if an operand is, or None if it is in doubt."""
    if min(shape) <= 0 or not operands[0].is_floating_point():
        return None
    if all(map(is_row_major, operands)) or not any(map(torch_compat.is_channels_last, operands)):
        return empty(shape, operands[0])
    if len(shape) != 4:
        return None  # With three spatial dimensions, the layout depends on the kernel chosen.
    dtype = operands[0].dtype
    return torch.empty(shape, dtype=dtype, device=META, memory_format=torch.channels_last)

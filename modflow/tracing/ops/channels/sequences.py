"""Channel rules for attention.

The package's docstring explains axes, and how a rule is called.
"""

from __future__ import annotations

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.arguments import as_int, as_tensors, knows
from modflow.tracing.ops.channels.layers import linear
from modflow.tracing.ops.channels.moving import Axes, Shapes, with_axis
from modflow.tracing.ops.channels.system import ONE, AxisSystem, Dims


@knows(ignored="dropout_p")
def attention(
    system: AxisSystem,
    out: Shapes,
    /,
    query: Dims,
    key: Dims,
    value: Dims,
    attn_mask: Dims | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Axes:
    """Tie the heads of the query, key, value and mask. The result has the value's width.

    In grouped-query attention, the query's heads are the product of the key's heads and the number
    of queries that share each.
    """
    width = system.same(query.axes[-1], key.axes[-1])
    length = system.same(key.axes[-2], value.axes[-2])
    if scale is None:  # The default scale is computed from the width.
        system.fix(width)
    if is_causal:  # The implied mask compares the positions of queries and keys.
        system.fix(query.axes[-2], length)
    shared = system.broadcast(key.axes[:-2], value.axes[:-2])
    if enable_gqa:
        require(query.ndim > 2 and key.ndim > 2 and key.shape[-3], "a dimension of heads")
        system.product(query.axes[-3], [shared[-1], system.new(query.shape[-3] // key.shape[-3])])
        shared = with_axis(shared, -1, ONE)
    batch = system.broadcast(query.axes[:-2], shared)
    scores = system.broadcast((*batch, query.axes[-2], length), attn_mask.axes if attn_mask else ())
    return (*scores[:-1], value.axes[-1])


# The positions of queries and keys are always fixed here, so `is_causal` makes no difference.
@knows(ignored="add_zero_attn dropout_p training need_weights is_causal")
def multi_head_attention(
    system: AxisSystem,
    out: Shapes,
    /,
    query: Dims,
    key: Dims,
    value: Dims,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Dims | None,
    in_proj_bias: Dims | None,
    bias_k: Dims | None,
    bias_v: Dims | None,
    out_proj_weight: Dims,
    out_proj_bias: Dims | None,
    key_padding_mask: Dims | None,
    attn_mask: Dims | None,
    use_separate_proj_weight: bool,
    q_proj_weight: Dims | None,
    k_proj_weight: Dims | None,
    v_proj_weight: Dims | None,
    static_k: Dims | None,
    static_v: Dims | None,
    average_attn_weights: bool,
) -> list[Axes]:
    """Tie all four projections of `nn.MultiheadAttention` to the query's features.

    Torch requires the heads together to be as wide as the query, so removing a head also removes
    its share of the input and output features. The width of one head is fixed.
    """
    extra_keys = bias_k, bias_v, static_k, static_v
    require(not any(extra_keys), "keys and values that come from the projections alone")
    width, heads = query.axes[-1], system.new(as_int(num_heads))
    system.count(num_heads, heads)
    system.count(embed_dim_to_check, width)
    system.product(width, [heads, *system.new_fixed([query.shape[-1] // num_heads])])
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = separate if use_separate_proj_weight else (in_proj_weight,) * 3
    for weight, tensor in zip(as_tensors(weights), (query, key, value), strict=True):
        system.same(tensor.axes[-1], weight.axes[1])
        # `in_proj_weight` stacks all three projections.
        system.join(weight.axes[0], [width] * (1 if use_separate_proj_weight else 3))
        system.fix(*tensor.axes[:-1])
    if in_proj_bias:
        system.join(in_proj_bias.axes[0], [width] * 3)
    projected = linear(system, out, query, out_proj_weight, out_proj_bias)
    system.same(projected[-1], width)
    for mask in filter(None, (key_padding_mask, attn_mask)):
        system.fix(*mask.axes)
        if mask.ndim == 3:  # It has a matrix for each head.
            system.fix(heads)
    if len(out) > 1 and not average_attn_weights:
        system.fix(heads)
    return [query.axes, *map(system.new_fixed, out[1:])]

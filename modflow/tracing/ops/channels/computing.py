"""Rules for the ops that compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from modflow.tracing.ops.channels.moving import Axes, Shapes, chunk, with_axis
from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem, Dims


def pointwise(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    return s.broadcast(*(each.axes for each in given.values() if isinstance(each, Dims)))


def reduction(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> list[Axes]:
    """The order of what is reduced does not matter."""
    if isinstance(given.get("other"), Dims):
        return [pointwise(s, out, input=input, **given)]
    dims = given.get("axis", given.get("dim"))
    listed = [dims] if isinstance(dims, int) else dims or range(input.ndim)
    reduced = {dim % input.ndim for dim in listed}
    is_kept = len(out[0]) == input.ndim
    axes = [ONE if at in reduced else axis for at, axis in enumerate(input.axes)]
    return [tuple(a for at, a in enumerate(axes) if is_kept or at not in reduced)] * len(out)


def extreme(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> list[Axes]:
    if s.uses_indices:
        s.pin(input.axes[given["dim"]])
    return reduction(s, out, input, **given)


def position(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> list[Axes]:
    s.pin(input.axes[given["dim"]])
    return reduction(s, out, input, **given)


def glu(s: AxisSystem, out: Shapes, /, input: Dims, dim: int = -1) -> Axes:
    return chunk(s, out, input, 2, dim)[0]


def linear(s: AxisSystem, out: Shapes, /, input: Dims, weight: Dims, bias: Any = None) -> Axes:
    made, read = weight.axes
    _layer(s, s.same(input.axes[-1], read), made)
    return s.broadcast((*input.axes[:-1], made), bias.axes if bias else ())


def embedding(s: AxisSystem, out: Shapes, /, weight: Dims, **given: Any) -> Axes:
    s.pin(weight.axes[0])
    s.made.append(weight.axes[1])
    return (*(given.get("input") or given["indices"]).axes, weight.axes[1])


def matmul(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    """With three tensors, the first is added."""
    *added, left, right = (each for each in given.values() if isinstance(each, Dims))
    rows, columns = left.axes[-2:-1], right.axes[-1:] if right.ndim > 1 else ()
    inner = s.same(left.axes[-1], right.axes[-2 if columns else -1])
    _layer(s, inner, *columns)
    axes = (*s.broadcast(left.axes[:-2], right.axes[:-2]), *rows, *columns)
    return s.broadcast(axes, *(each.axes for each in added))


def grouped_matmul(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    left, right, offsets = (each for each in given.values() if isinstance(each, Dims))
    (rows, inner), (experts, read, made) = left.axes, right.axes
    s.pin(rows, experts, *offsets.axes)
    _layer(s, s.same(inner, read), made)
    return rows, made


def einsum(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    equation, *rest = given.values()
    operands = (
        rest[0] if isinstance(rest[0], tuple | list) else [t for t in rest if type(t) is Dims]
    )
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    letters: dict[str, Axis] = {}
    batch: Axes = ()
    for subscripts, operand in zip(inputs.split(","), operands, strict=True):
        before, _, after = subscripts.partition("...")
        end = operand.ndim - len(after)
        batch = s.broadcast(batch, operand.axes[len(before) : end])
        named = (*operand.axes[: len(before)], *operand.axes[end:])
        for letter, axis in zip(before + after, named, strict=True):
            letters[letter] = s.same(letters.get(letter, ONE), axis)
    if not arrow:
        output = "..." + "".join(sorted(key for key in letters if inputs.count(key) == 1))
    before, dots, after = output.partition("...")
    s.read += [axis for letter, axis in letters.items() if letter not in output]
    s.made += [letters[letter] for letter in (before + after)[-1:]]
    return (
        *map(letters.__getitem__, before),
        *(batch if dots else ()),
        *map(letters.__getitem__, after),
    )


def convolution_rule(*, is_transposed: bool) -> Callable[..., Axes]:
    def rule(
        s: AxisSystem, out: Shapes, /, input: Dims, weight: Dims, groups: int, **given: Any
    ) -> Axes:
        dim = input.ndim - weight.ndim + 1
        read, (whole, each) = input.axes[dim], weight.axes[:2]
        s.pin(*weight.axes[2:], *input.axes[dim + 1 :])
        s.count(groups, count := s.new(int(groups)))
        s.product(whole, [count, s.new(weight.shape[0] // groups)])
        if is_transposed:
            s.same(read, whole)
            made = s.product(s.new(out[0][dim]), [count, each])
        else:
            s.product(read, [count, each])
            made = whole
        if given.get("bias"):
            s.same(made, given["bias"].axes[0])
        _layer(s, read, made)
        return (*input.axes[:dim], made, *s.fixed(out[0][dim + 1 :]))

    return rule


def per_channel(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> Axes:
    """For batch and instance norms and PReLU, whose other tensors have a value for each channel."""
    channels = input.axes[min(1, input.ndim - 1)]
    for each in given.values():
        if isinstance(each, Dims):
            s.same(channels, *each.axes)
    return input.axes


def group_norm(s: AxisSystem, out: Shapes, /, input: Dims, num_groups: int, **given: Any) -> Axes:
    s.count(num_groups, count := s.new(int(num_groups)))
    s.product(input.axes[1], [count, s.new(input.shape[1] // num_groups)])
    return per_channel(s, out, input, **given)


def layer_norm(
    s: AxisSystem, out: Shapes, /, normalized_shape: Sequence[int], **given: Any
) -> Axes:
    axes = pointwise(s, out, **given)
    for size, axis in zip(normalized_shape[::-1], axes[::-1], strict=False):
        s.count(size, axis)
    return axes


def spatial(count: int | None) -> Callable[..., list[Axes]]:
    """For an op on the last `count` dimensions, or on all after the channels."""

    def rule(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> list[Axes]:
        kept = input.ndim - count if count else 2
        if any(isinstance(each, Dims) for each in given.values()):
            raise ValueError("it takes a further tensor")
        s.pin(*input.axes[kept:])
        return [(*input.axes[:kept], *s.fixed(out[0][kept:]))] * len(out)

    return rule


def sampling(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> Axes:
    """For `grid_sample` and the ops on regions, which keep only the channels."""
    others = [axis for each in given.values() if isinstance(each, Dims) for axis in each.axes]
    s.pin(input.axes[0], *input.axes[2:], *others)
    return (*s.fixed(out[0][:1]), input.axes[1], *s.fixed(out[0][2:]))


def pad(s: AxisSystem, out: Shapes, /, input: Dims, pad: Sequence[int], **_: Any) -> Axes:
    axes = list(input.axes)
    for at in range(len(pad) // 2):
        if pad[2 * at] or pad[2 * at + 1]:
            s.pin(axes[-1 - at])
            (axes[-1 - at],) = s.fixed([out[0][-1 - at]])
    return tuple(axes)


def windows(s: AxisSystem, out: Shapes, /, input: Dims, dimension: int, **_: Any) -> Axes:
    s.pin(input.axes[dimension])
    dim = dimension % input.ndim
    count, size = s.fixed([out[0][dim], out[0][-1]])
    return (*with_axis(input.axes, dim, count), size)


def patches(spatial_dims: int) -> Callable[..., Axes]:
    """For an op that moves values between the channels and the last dimensions of its input."""

    def rule(s: AxisSystem, out: Shapes, /, input: Dims, **_: Any) -> Axes:
        dim = input.ndim - spatial_dims - 1
        s.pin(*input.axes[dim + 1 :])
        channels = s.new(out[0][dim])
        narrow, wide = sorted((input.axes[dim], channels), key=s.sizes.__getitem__)
        s.product(wide, [narrow, *s.fixed([s.sizes[wide] // s.sizes[narrow]])])
        return (*input.axes[:dim], channels, *s.fixed(out[0][dim + 1 :]))

    return rule


def attention(
    s: AxisSystem, out: Shapes, /, query: Dims, key: Dims, value: Dims, **given: Any
) -> Axes:
    width, length = s.same(query.axes[-1], key.axes[-1]), s.same(key.axes[-2], value.axes[-2])
    if given.get("scale") is None:
        s.pin(width)
    shared = s.broadcast(key.axes[:-2], value.axes[:-2])
    if given.get("enable_gqa"):
        s.product(query.axes[-3], [shared[-1], s.new(query.shape[-3] // key.shape[-3])])
        shared = with_axis(shared, -1, ONE)
    batch, mask = s.broadcast(query.axes[:-2], shared), given.get("attn_mask")
    scores = s.broadcast((*batch, query.axes[-2], length), mask.axes if mask else ())
    return (*scores[:-1], value.axes[-1])


def multi_head_attention(s: AxisSystem, out: Shapes, /, **given: Any) -> list[Axes]:
    """torch has it give as many channels as it takes, so heads go together with input channels."""
    query, key, value = (given[name] for name in ("query", "key", "value"))
    if any(given[name] for name in ("bias_k", "bias_v", "static_k", "static_v")):
        raise ValueError("it has keys of its own")
    width, heads = query.axes[-1], s.new(int(given["num_heads"]))
    s.count(given["num_heads"], heads)
    s.count(given["embed_dim_to_check"], width)
    s.product(width, [heads, *s.fixed([query.shape[-1] // given["num_heads"]])])
    names = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
    for name, tensor in zip(names, (query, key, value), strict=True):
        weight = given[name] or given["in_proj_weight"]
        s.same(tensor.axes[-1], weight.axes[1])
        s.join(weight.axes[0], [width] * (1 if given[name] else 3))
        s.pin(*tensor.axes[:-1])
    if given["in_proj_bias"]:
        s.join(given["in_proj_bias"].axes[0], [width] * 3)
    s.same(linear(s, out, query, given["out_proj_weight"], given["out_proj_bias"])[-1], width)
    for mask in filter(None, (given["key_padding_mask"], given["attn_mask"])):
        s.pin(*mask.axes, *[heads] * (mask.ndim == 3))
    if len(out) > 1 and not given["average_attn_weights"]:
        s.pin(heads)
    return [query.axes, *map(s.fixed, out[1:])]


def recurrent(s: AxisSystem, out: Shapes, /, input: Dims, hx: Any, **given: Any) -> list[Axes]:
    """Its layers and directions share their state tensor, and so one axis."""
    states = hx if isinstance(hx, tuple | list) else [hx]
    state = s.broadcast(*(each.axes for each in states))
    hidden, directions = state[-1], 1 + given["bidirectional"]
    s.pin(*state[:-1], *input.axes[:-1])
    output = s.join(s.new(out[0][-1]), [hidden] * directions)
    for each in given["params"]:
        s.join(each.axes[0], [hidden] * (each.shape[0] // s.sizes[hidden]))
    matrices = [each for each in given["params"] if each.ndim == 2]
    for at, (from_input, from_state) in enumerate(zip(matrices[::2], matrices[1::2], strict=True)):
        s.same(from_input.axes[1], input.axes[-1] if at < directions else output)
        s.same(from_state.axes[1], hidden)
    _layer(s, input.axes[-1], hidden)
    return [(*input.axes[:-1], output), *[state] * len(states)]


def _layer(s: AxisSystem, read: Axis, *made: Axis) -> None:
    s.read.append(read)
    s.made += made

"""Rules for the ops that read or write elements by index, and for those that make indices.

Indices are read as they are in the run, and an element that an index picks also depends on the
index's own position. So a mixture of experts, which gathers tokens and puts each result back in its
token's place, mixes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modflow.positions.rules.registry import Call, rule
from modflow.positions.states import MASKED, State, as_mask, either
from modflow.record import Shape
from modflow.tracing import nested

Picker = Callable[[Tensor], Tensor]  # It takes the indexed elements out of a tensor.


def _subscript(call: Call, key: Any, shape: Shape) -> tuple[Picker, list[State]] | None:
    """Return how a key picks from the first operand, and the states of the key's tensors."""
    parts = list(key) if isinstance(key, tuple) else [key]
    widths = [_width(part) for part in parts]
    values, states, advanced = [], list[State](), []
    dim = made = 0  # the next dimension of the operand, and of the result
    for place, (part, width) in enumerate(zip(parts, widths, strict=True)):
        if isinstance(part, slice):  # Its bounds may be tensors, as in `x[: lengths.max()]`.
            states += map(call.state, nested.tensors_in([part.start, part.stop]))
            part = _with_values(call, part)
        width = len(call.first.shape) - sum(widths) if part is ... else width
        is_advanced = isinstance(part, list) or (isinstance(part, Tensor) and part.ndim > 0)
        if isinstance(part, Tensor):
            state, is_mask = call.state(part), part.dtype in (torch.bool, torch.uint8)
            if (
                part.is_meta
                and not is_mask
                and not call.first.varies_along(dim)
                and call.name == "getitem"
                and either(call.first.zeros, call.first.floor) is None
            ):
                part = torch.zeros(part.shape, dtype=torch.long)  # Any index gives the same tags.
            elif (part := call.values(part)) is None:
                return None
            states += (
                call.algebra.move([state], lambda x, mask=part: [x[mask.bool()]])
                if is_mask
                else [state]
            )
        values.append(part)
        advanced += [(place, made)] * is_advanced
        made += width if part is ... else int(part is None or isinstance(part, slice))
        dim += width
    # The indexed dimensions stay in place, unless a slice stands between two of them.
    is_adjacent = len({start for _, start in advanced}) == 1
    count = len(shape) - made - (len(call.first.shape) - dim)
    after = len(shape) - count - (advanced[0][1] if is_adjacent else 0)
    placed = [
        call.algebra.permute(state, lambda x: x[(..., *[None] * after)]) if state.shape else state
        for state in states
        if state.tags
    ]
    return lambda x: x[tuple(values)], placed


def _with_values(call: Call, part: Any) -> Any:
    """Return one part of a key with its tensors on the CPU, or None for one that has no values."""
    if isinstance(part, slice):
        bounds = (part.start, part.stop, part.step)
        return slice(*(x if x is None else int(_with_values(call, x)) for x in bounds))
    return call.values(part) if isinstance(part, Tensor) else part


def _width(part: Any) -> int:
    """Return how many dimensions one part of a key indexes."""
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _key(call: Call) -> Any:
    if "indices" not in call.given:
        return call.given["key"]
    return tuple(slice(None) if part is None else part for part in call.given["indices"])


def _along(call: Call, shape: Shape) -> tuple[Picker, list[State]] | None:
    """Like `_subscript`, for an op that takes an `index` along a `dim`."""
    given = call.given["index" if "index" in call.given else "indices"]
    dim, index = call.given["dim"], call.values(given)
    if index is None or dim is None or not call.first.shape:
        return None
    if call.name == "take_along_dim":
        return lambda x: x.take_along_dim(index, dim), [call.state(given)]
    if not call.name.startswith("index_"):
        return lambda x: x.gather(dim, index), [call.state(given)]
    after = len(shape) - 1 - dim % len(shape)
    state = call.algebra.permute(call.state(given), lambda x: x[(..., *[None] * after)])
    return lambda x: x.index_select(dim, index), [state]


@rule("getitem index gather index_select take_along_dim masked_select")
def read(call: Call) -> State | None:
    if call.name == "masked_select":
        return _read(call, _subscript(call, call.given["mask"], call.shape))
    if call.name in ("getitem", "index"):
        return _read(call, _subscript(call, _key(call), call.shape))
    has_masks = either(call.first.zeros, call.first.floor) is not None
    if call.name == "gather" and not has_masks and not call.first.varies_along(call.given["dim"]):
        sizes = [slice(size) for size in call.shape]
        sizes[call.given["dim"]] = slice(1)
        return _read(call, (lambda x: x[tuple(sizes)].expand(call.shape), [call.of("index")]))
    return _read(call, _along(call, call.shape))


def _read(call: Call, found: tuple[Picker, list[State]] | None) -> State | None:
    if found is None:
        return None
    picked = call.algebra.move([call.first], lambda x: [found[0](x)])[0]
    joined = call.algebra.join([*found[1], picked], call.shape)
    return replace(joined, zeros=picked.zeros, floor=picked.floor)


@rule(
    """setitem index_put scatter scatter_add scatter_reduce index_add index_copy index_fill
    index_reduce"""
)
def write(call: Call) -> State | None:
    target, algebra = call.first, call.algebra
    value = next(
        (call.given[x] for x in ("value", "values", "src", "source") if x in call.given), None
    )
    source, numbers = call.state(value), torch.arange(math.prod(target.shape)).view(target.shape)
    if call.name in ("setitem", "index_put"):
        key = _key(call)
        parts = key if isinstance(key, tuple) else (key,)
        values = [_with_values(call, part) for part in parts]
        if any(x is None and y is not None for x, y in zip(values, parts, strict=True)):
            return None
        found = _subscript(call, key, tuple(numbers[tuple(values)].shape))
    else:
        found = _along(call, target.shape)
    if found is None:
        return None
    places = found[0](numbers)
    shape = tuple(places.shape)
    if call.name.startswith("scatter") and source.shape:
        source = algebra.move([source], lambda x: [x[tuple(map(slice, shape))]])[0]
    elif len(source.shape) > len(shape):
        source = algebra.permute(source, lambda x: x.reshape(x.shape[x.ndim - len(shape) :]))
    written = algebra.scatter(algebra.join([source, *found[1]], shape), places, target.shape)
    if (
        call.name.endswith(("add", "reduce"))
        or call.given.get("accumulate")
        or call.given.get("reduce")
    ):
        return algebra.join([target, written], target.shape)
    is_hit = torch.zeros(numbers.numel(), dtype=torch.bool).index_fill_(0, places.flatten(), True)
    is_hit = is_hit.view(target.shape)
    made = algebra.move([target, written], lambda x, y: [torch.where(is_hit, y, x)])[0]
    if isinstance(value, int | float) and all(
        call.state(x).constant is not None for x in call.read[1:]
    ):
        mask = either(made.floor if value else made.zeros, as_mask(is_hit))
        if value == 0 or value <= MASKED:  # as in `scores[..., future] = -inf`
            return replace(made, **{"floor" if value else "zeros": mask})  # type: ignore[arg-type]
    return made


@rule("masked_scatter")
def fill_in_order(call: Call) -> State | None:
    if (mask := call.values(call.given["mask"])) is None:
        return None
    states = [call.algebra.join([call.first], call.shape), call.of("source")]
    made = call.algebra.move(states, lambda x, y: [x.masked_scatter(mask, y.contiguous())])
    return call.algebra.join([*made, call.of("mask")], call.shape)


@rule("embedding one_hot")
def lookup(call: Call) -> State | None:
    ids = call.of("indices") if "indices" in call.given else call.of("input")
    if call.of("weight").tags:
        return None
    return call.algebra.join(
        [call.algebra.permute(ids.without_masks(), lambda x: x[..., None])], call.shape
    )


@rule("embedding_bag")
def bags(call: Call) -> State | None:
    if len(call.first.shape) != 2 or not call.has_only("input"):
        return None
    return call.algebra.join([call.algebra.reduce(call.first, [1])], call.shape)


@rule("nonzero argwhere")
def nonzero(call: Call) -> Sequence[State] | None:
    """The index of an element stands for that element's position."""
    if (values := call.values(call.read[0])) is None or not values.ndim:
        return None
    state = call.algebra.enumerated(call.first.without_masks())
    (picked,) = call.algebra.move([state], lambda x: [x[values != 0]])
    if len(call.shape) == 2:
        picked = call.algebra.permute(picked, lambda x: x[:, None].expand(call.shape))
    return [picked] * len(call.results)


@rule("sort argsort topk")
def order(call: Call) -> Sequence[State] | None:
    """Sorting integers, such as tokens by expert, only reorders them. Ranking floats mixes."""
    dim, state = call.given["dim"], call.first.without_masks()
    if not state.shape or call.read[0].is_floating_point() or not state.varies_along(dim):
        skips_floor = call.name == "topk" and call.given["largest"]
        reduced = call.algebra.reduce(
            replace(call.first, zeros=None), [dim], skips_floor=skips_floor
        )
        made = call.algebra.join([reduced], call.shape)
    elif (index := call.values(call.results[-1])) is None:
        return None
    else:
        (made,) = call.algebra.move([state], lambda x: [x.gather(dim, index)])
    return [made] * len(call.results)

"""Rules for attention and for recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from modflow.positions.rules.elementwise import masked_softmax
from modflow.positions.rules.moving import repeated
from modflow.positions.rules.products import matrix_product
from modflow.positions.rules.registry import Call, rule
from modflow.positions.states import State, as_mask, either, with_ndim, without_repeats
from modflow.tracing import nested

_Mask = tuple[State, Tensor | None]  # a mask's own state, and the scores that it hides


def _mask(call: Call, name: str, *, hides: bool, shaped: Callable[[Tensor], Tensor]) -> _Mask:
    """Return a mask argument, shaped like the scores.

    Args:
        hides: The value with which a boolean mask hides a score.
    """
    tensor, state = call.given.get(name), call.of(name)
    if tensor is None:
        return state, None
    call.algebra.needed_values |= state.lacks_values
    hidden = state.floor_mask()
    if tensor.dtype is torch.bool and state.constant is not None:
        hidden = as_mask(without_repeats(state.constant) == hides)
    hidden = (
        None if hidden is None else as_mask(without_repeats(shaped(hidden.expand(state.shape))))
    )
    return call.algebra.permute(state.without_masks(), shaped), hidden


def _attend(
    call: Call, q: State, k: State, v: State, masks: list[_Mask], is_causal: bool
) -> list[State]:
    """Return the states of attention's result and of its weights."""
    scores = matrix_product(call, q, call.algebra.permute(k, lambda x: x.mT))
    hidden = either(*(mask for _, mask in masks))
    if is_causal:
        hidden = either(hidden, torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1))
    scores = call.algebra.join([scores, *(state for state, _ in masks)], scores.shape)
    weights = masked_softmax(call, replace(scores, floor=hidden), -1)
    return [matrix_product(call, weights, v), weights]


@rule("scaled_dot_product_attention")
def attention(call: Call) -> State:
    q, k, v = (x.without_masks() for x in map(call.of, ("query", "key", "value")))
    if call.given.get("enable_gqa"):
        k, v = (
            call.algebra.permute(x, lambda y: y.repeat_interleave(q.shape[-3] // y.shape[-3], -3))
            for x in (k, v)
        )
    mask = _mask(call, "attn_mask", hides=False, shaped=lambda x: x)
    return _attend(call, q, k, v, [mask], call.given["is_causal"])[0]


@rule("multi_head_attention_forward")
def multi_head(call: Call) -> Sequence[State] | None:
    given, algebra = call.given, call.algebra
    if not call.has_only("query", "key", "value", "attn_mask", "key_padding_mask"):
        return None
    is_batched, heads = len(call.shape) == 3, given["num_heads"]

    def projected(name: str) -> State:  # as (batch, 1, time, 1)
        reduced = algebra.reduce(call.of(name).without_masks(), [-1])
        return algebra.permute(
            reduced, lambda x: x.transpose(0, 1)[:, None] if is_batched else x[None, None]
        )

    masks = [
        _mask(
            call,
            "attn_mask",
            hides=True,
            shaped=lambda x: x.unflatten(0, (-1, heads)) if x.ndim == 3 else x,
        ),
        _mask(call, "key_padding_mask", hides=True, shaped=lambda x: x[..., None, None, :]),
    ]
    # Torch trusts `is_causal` over the mask only where it can use its fused kernel.
    is_causal = (
        given["is_causal"] and not given["need_weights"] and given["key_padding_mask"] is None
    )
    q, k, v = map(projected, ("query", "key", "value"))
    q = replace(q, shape=(q.shape[0], heads, *q.shape[2:]))
    made, weights = _attend(call, q, k, v, masks[1:] if is_causal else masks, is_causal)
    made = algebra.permute(
        algebra.reduce(made, [1]), lambda x: x[:, 0].transpose(0, 1) if is_batched else x[0, 0]
    )
    if len(call.results) == 1:
        return [State(call.shape, made.tags)]
    shape = tuple(call.results[1].shape)
    if shape[-1] != weights.shape[-1]:  # It has a further key of its own.
        weights = algebra.reduce(weights, [-1])
    if given["average_attn_weights"]:
        weights = replace(
            weights,
            zeros=None
            if weights.zeros is None
            else with_ndim(weights.zeros, 4).all(1, keepdim=True),
        )
        weights = replace(algebra.reduce(weights, [1]), zeros=weights.zeros)
    weights = algebra.permute(weights, lambda x: x.reshape(*shape[:-1], -1))
    return [State(call.shape, made.tags), replace(weights, shape=shape)]


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(call: Call) -> Sequence[State] | None:
    given, algebra = call.given, call.algebra
    if not call.has_only("input", "data", "hx", "batch_sizes"):
        return None
    x = algebra.reduce(call.first.without_masks(), [-1])
    is_packed = "batch_sizes" in given
    if is_packed:
        if (sizes := call.values(given["batch_sizes"])) is None:
            return None
        call.read[:] = [tensor for tensor in call.read if tensor is not given["batch_sizes"]]
        is_there = torch.arange(int(sizes[0])) < sizes[:, None]
        rows = is_there.flatten().cumsum(0).view(is_there.shape) * is_there
        (x,) = algebra.move([x], lambda y: [torch.cat([torch.zeros(1, 1), y])[rows]])
    elif given["batch_first"]:
        x = algebra.permute(x, lambda y: y.transpose(0, 1))
    initial = [
        algebra.reduce(call.state(tensor), [0, 2]) for tensor in nested.tensors_in(given["hx"])
    ]
    x = algebra.join([x, *initial], x.shape)
    made = algebra.spread(x, [0]) if given["bidirectional"] else algebra.scan(x, 0)
    last = algebra.reduce(made, [0])
    if is_packed:
        (made,) = algebra.move([made], lambda y: [y[is_there]])
    elif given["batch_first"]:
        made = algebra.permute(made, lambda y: y.transpose(0, 1))
    return [State(tuple(y.shape), (last if at else made).tags) for at, y in enumerate(call.results)]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(call: Call) -> Sequence[State] | None:
    states = map(call.state, nested.tensors_in([call.given["input"], call.given["hx"]]))
    made = call.algebra.join([call.algebra.reduce(state, [-1]) for state in states], call.shape)
    return [made] * len(call.results) if call.has_only("input", "hx") else None


@rule("pack_padded_sequence pad_packed_sequence pad_sequence")
def packing(call: Call) -> Sequence[State] | None:
    """Move the elements of sequences. Their lengths only say where the padding is."""
    first = nested.tensors_in(next(iter(call.given.values())))
    if call.given.get("padding_value"):
        given = call.given | {"padding_value": 0.0}
        call = replace(call, args=tuple(given.values()), kwargs={})
    made = repeated(call, first)
    return made and [made[0], *(State(state.shape) for state in made[1:])]

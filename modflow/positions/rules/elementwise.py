"""Rules for elementwise ops, which also carry masks along, and for reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from modflow.positions.rules.registry import RULES, Call, rule
from modflow.positions.states import MASKED, State, as_mask, either, with_ndim, without_repeats

_COPIES = """clone contiguous detach data to type type_as float half double bfloat16 long int bool
    cpu cuda xpu pin_memory to_copy alias lift_fresh tensor as_tensor new_tensor deepcopy dropout
    dropout1d dropout2d dropout3d nan_to_num requires_grad set_requires_grad share_memory"""
_KEEP_ZEROS = frozenset(["neg", "abs", "relu", "gelu", "silu", "tanh", "square", "sqrt"])
_ZERO_AT_FLOOR = frozenset(["exp", "exp2", "sigmoid", "relu", "softplus"])


@rule(
    """alpha_dropout feature_alpha_dropout feature_dropout rrelu bernoulli normal poisson real imag
    conj resolve_conj complex polar isclose isreal isin bucketize quantize_per_tensor dequantize
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine floordiv remainder lshift
    rshift"""
)
def each(call: Call) -> State | None:
    """Combine the elements at equal places. This is the rule of all pointwise ops."""
    states = list(map(call.state, call.read))
    if call.name in ("isin", "bucketize", "fake_quantize_per_channel_affine"):
        if any(state.tags for state in states[1:]):
            return None
        states = states[:1]
    made = call.algebra.join(states, call.shape)
    if len(states) != 1:
        return made
    zeros = states[0].zeros if call.name in _KEEP_ZEROS else None
    return replace(
        made, zeros=either(zeros, states[0].floor if call.name in _ZERO_AT_FLOOR else None)
    )


@rule(f"{_COPIES} copy set_data")
def copy(call: Call) -> State:
    state, given = call.state(call.read[-1]) if call.read else State(()), call.given
    drops = given.get("training", given.get("train")) and given.get("p")
    unmasks = drops or (given.get("neginf") is not None and given["neginf"] > MASKED)
    floor = None if unmasks else state.floor
    return replace(call.algebra.join([state], call.shape), zeros=state.zeros, floor=floor)


def _note_unread_masks(call: Call, made: State) -> None:
    """Note that a constant may be a mask, but has no values. Only scores are masked that way."""
    is_scores = len({tag.axis for tag in made.tags}) < len(made.tags) or not made.tags
    lacks = (state.lacks_values and len(state.shape) > 1 for state in call.states.values())
    call.algebra.needed_values |= is_scores and any(lacks)


def _keeps_masked(call: Call, value: Any, state: State) -> bool:
    """Tell whether a masked score is still far below all others after this factor or divisor."""
    if state.constant is not None and not state.constant.is_complex():
        value = without_repeats(state.constant).cpu()
    elif not isinstance(value, Real):
        return False
    factor = torch.as_tensor(value).double()
    return bool(((factor if call.name == "mul" else 1 / factor) >= 0.01).all())


@rule("mul div")
def product(call: Call) -> State:
    """A zero factor hides the other one. A score stays masked unless its factor is tiny."""
    names = ["input", "other"][:: -1 if call.is_reflected else 1]
    first, second = map(call.of, names)
    zeros = either(first.zero_mask(), second.zero_mask() if call.name == "mul" else None)
    floor = (
        first.floor
        if first.floor is not None and _keeps_masked(call, call.given[names[1]], second)
        else None
    )
    made = call.algebra.join((first, second), call.shape)
    _note_unread_masks(call, made)
    return replace(call.algebra.without(made, zeros), zeros=zeros, floor=floor)


@rule("add sub")
def sum_of_two(call: Call) -> State:
    """A hugely negative term masks a score."""
    first, second = map(call.of, ["input", "other"][:: -1 if call.is_reflected else 1])
    made = call.algebra.join((first, second), call.shape)
    _note_unread_masks(call, made)
    if call.name == "sub":
        is_real = second.constant is not None and second.constant.is_floating_point()
        second = State(second.shape, constant=-second.constant if is_real else None)  # type: ignore[operator]
    floor = either(
        first.floor_mask(), second.floor_mask() if call.given.get("alpha", 1) == 1 else None
    )
    both = first.zeros is not None and second.zeros is not None
    return replace(made, floor=floor, zeros=first.zeros & second.zeros if both else None)  # type: ignore[operator]


@rule("maximum clamp clamp_min clip")
def lower_bound(call: Call) -> State | None:
    """A masked score stays masked if it is only kept from being -inf."""
    bound = call.given.get("other", call.given.get("min"))
    low = _is_floor(bound, call.state(bound)) if bound is not None else torch.tensor(True)
    made = call.algebra.join(map(call.state, call.read), call.shape)
    return replace(made, floor=call.first.floor if low is not None and low.all() else None)


def _is_floor(value: Any, state: State) -> Tensor | None:
    if isinstance(value, Real):
        return torch.tensor(True) if float(value) <= MASKED else None
    return state.floor_mask()


def _is_zero(value: Any, state: State) -> Tensor | None:
    if isinstance(value, Real):
        return None if value else torch.tensor(True)
    return state.zeros if state.constant is None else as_mask(without_repeats(state.constant) == 0)


@rule("where masked_fill")
def choice(call: Call) -> State | list[State] | None:
    """Take each element from one of two tensors. A constant condition is a mask."""
    names = ("condition", "input", "other") if call.name == "where" else ("mask", "value", "input")
    if names[1] not in call.given:
        return RULES["nonzero"](call)  # type: ignore[return-value]
    values = [call.given[name] for name in names]
    condition, if_true, if_false = states = list(map(call.state, values))
    if condition.constant is None:
        made = call.algebra.join(states[::-1], call.shape)
        _note_unread_masks(call, made)
        first, second = _is_floor(values[1], if_true), _is_floor(values[2], if_false)
        return (
            made
            if first is None or second is None
            else replace(made, floor=as_mask(first & second))
        )
    mask = without_repeats(condition.constant).bool().cpu()
    parts = [call.algebra.join([x], call.shape) for x in (if_true, if_false)]
    if if_true.tags and if_false.tags:
        parts = call.algebra.move(parts, lambda x, y: [torch.where(mask, x, y)])
    else:
        parts = [
            call.algebra.without(x, as_mask(y)) for x, y in zip(parts, (~mask, mask), strict=True)
        ]

    def chosen(test: Any) -> Tensor | None:
        found = [test(value, state) for value, state in zip(values[1:], states[1:], strict=True)]
        first, second = (torch.tensor(False) if x is None else x for x in found)
        return as_mask(torch.where(mask, first, second))

    made = call.algebra.join([*parts, condition], call.shape)
    return replace(made, zeros=chosen(_is_zero), floor=chosen(_is_floor))


@rule("tril triu")
def triangle(call: Call) -> State:
    cut = ~getattr(torch, call.name)(
        torch.ones(call.shape[-2:], dtype=torch.bool), call.given["diagonal"]
    )
    return State(call.shape, call.first.tags, either(call.first.zeros, as_mask(cut)))


@rule(
    """sum mean nansum nanmean prod var std var_mean std_mean norm linalg_norm linalg_vector_norm
    any all count_nonzero median nanmedian mode kthvalue quantile nanquantile min amin argmin
    aminmax max amax argmax logsumexp special_logsumexp"""
)
def reduction(call: Call) -> State | Sequence[State] | None:
    if "quantile" in call.name and isinstance(call.given["q"], Tensor):
        return None
    if len(call.read) > 1:  # `max(x, y)`
        return lower_bound(call) if call.name == "max" else each(call)
    skips_floor = call.name in ("max", "amax", "argmax") or "logsumexp" in call.name
    reduced = call.algebra.reduce(call.first, call.dims(), skips_floor=skips_floor)
    return [call.algebra.permute(reduced, lambda x: x.reshape(call.shape))] * len(call.results)


@rule("softmax safe_softmax log_softmax special_softmax special_log_softmax gumbel_softmax")
def softmax(call: Call) -> State | None:
    return (
        masked_softmax(call, call.first, call.given["dim"])
        if call.given["dim"] is not None
        else None
    )


def masked_softmax(call: Call, scores: State, dim: int) -> State:
    """Return the state of a softmax, which turns masked scores into zeros."""
    if scores.floor is not None and call.algebra.has_finite_masks:
        # If a whole row is lowered by one number, the softmax spreads over all of it again.
        floor = with_ndim(scores.floor, len(scores.shape))
        scores = replace(scores, floor=as_mask(floor & ~floor.all(dim, keepdim=True)))
    made = call.algebra.spread(scores, [dim], skips_floor=True)
    return replace(made, **{"floor" if "log" in call.name else "zeros": scores.floor})  # type: ignore[arg-type]


@rule("normalize softmin")
def normalize(call: Call) -> State:
    zeros = call.first.zeros if call.name == "normalize" else None
    return replace(call.algebra.spread(call.first, call.dims()), zeros=zeros)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(call: Call) -> list[State]:
    made = call.algebra.scan(call.first, call.given["dim"]) if call.shape else call.first
    return [State(call.shape, made.tags)] * len(call.results)


@rule("glu")
def gated(call: Call) -> State:
    halves = call.algebra.move([call.first], lambda x: x.chunk(2, call.given["dim"]))
    return call.algebra.join(halves, call.shape)


@rule("diff")
def difference(call: Call) -> State | None:
    if call.given["n"] != 1:
        return None
    dim, names = (
        call.given["dim"],
        [x for x in ("prepend", "input", "append") if call.given[x] is not None],
    )

    def neighbours(*parts: Tensor) -> list[Tensor]:
        whole = torch.cat(parts, dim)
        return [whole.narrow(dim, start, call.shape[dim]) for start in (1, 0)]

    return call.algebra.join(call.algebra.move(list(map(call.of, names)), neighbours), call.shape)


@rule(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits kl_div"""
)
def elementwise_loss(call: Call) -> State:
    states = list(map(call.state, call.read))
    made = call.algebra.join(states, torch.broadcast_shapes(*(state.shape for state in states)))
    return made if call.shape else everything(call, [made])


@rule("cross_entropy nll_loss")
def class_loss(call: Call) -> State:
    classes = min(1, len(call.first.shape) - 1)
    states = [
        call.algebra.permute(call.algebra.reduce(state, [classes]), lambda x: x.squeeze(classes))
        if state.shape == call.first.shape
        else state
        for state in (call.first, call.of("target"))
    ]
    made = call.algebra.join(states, states[0].shape)
    return made if call.shape else everything(call, [made])


@rule("histc bincount unique unique_consecutive torchvision::nms")
def summary(call: Call) -> list[State]:
    made = everything(call, list(map(call.state, call.read)))
    return [call.algebra.join([made], tuple(result.shape)) for result in call.results]


def everything(call: Call, states: list[State]) -> State:
    """Return the state of a scalar that depends on all elements of some tensors."""
    reduced = (call.algebra.reduce(state, range(len(state.shape))) for state in states)
    return call.algebra.join(
        [call.algebra.permute(x, lambda y: y.reshape(())) for x in reduced], ()
    )

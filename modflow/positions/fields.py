"""Answer `Trace.receptive_fields`, by following an interval of input positions for each element.

A convolution's padding is treated as more of the same grid, so the intervals are those of an
unbounded input. If three elements see [0, 2], [2, 4] and [4, 6], the padding before them sees
[-2, 0]. A reduction over all positions makes the interval infinite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from modflow.positions import inputs
from modflow.positions.algebra import Combination, Window
from modflow.positions.follower import Follower, Known, Question
from modflow.positions.results import ReceptiveField
from modflow.positions.rules import Call
from modflow.positions.states import ABSENT, State, Tag, compressed, indices, making_tags
from modflow.record import Shape
from modflow.tracing import nested
from modflow.tracing.facts import InputFacts
from modflow.tracing.observer import LiveRun, ModuleEvent
from modflow.tracing.recording.call_site import warn

# A tag's numbers: the last position that is seen, the first negated, and the element's *spot*
# negated. The spot is where it lies on the input's grid, and gives the stride.
_LAST, _FIRST, _SPOT = range(3)
_DIRECTIONS = (1.0, -1.0, -1.0)  # how each of them changes from one position to the next
# The first op whose name starts like one of these shows which dimensions of the input are channels.
_LAYER_OPS = (
    "linear",
    "matmul",
    "addmm",
    "einsum",
    "embedding",
    "lstm",
    "gru",
    "rnn",
    "multi_head",
)
_WINDOW_OPS = ("conv", "max_pool", "avg_pool")


@dataclass(frozen=True)
class _Grid:
    """The stride of a tag, and its dimension counted from the end.

    The tag itself shows both, except where the tensor has shrunk to one position.
    """

    stride: float
    dim: int


def find_fields(subject: inputs.Subject, name: Any) -> dict[str, ReceptiveField]:
    """Return the receptive field of each module call whose result lies on the input's grid."""
    chosen, shape = inputs.chosen_argument(subject.example, name)
    has_batch = not subject.is_list_of_images(chosen)
    follower = _Collector(lambda: _Question(chosen, shape))
    outcome = subject.follow(subject.example, follower, lambda _: False)
    if outcome.error:
        raise outcome.error
    question = follower.question
    assert isinstance(question, _Question)
    axes = [
        axis
        for axis in range(1 if has_batch else 0, len(shape))
        if shape[axis] > 1 and axis not in question.channels
    ]

    def grows(axis: int) -> bool:
        return any(fields.get(axis, (1,))[0] != 1 for fields, _ in follower.found.values())

    if (
        len(shape) <= 3
        and has_batch
        and subject.record.mode != "train"
        and grows(0)
        and not any(map(grows, axes))
    ):
        axes = [0]  # The input is sequence first.
    if question.unknown:
        warn(f"The calls downstream of {question.unknown} are left out.")
    if question.unfollowed:
        warn(f"Values leave torch at {question.unfollowed}, so later fields may be larger.")
    found = {}
    for call in subject.record.calls:
        fields, has_pooled_dims = follower.found.get(call.id, ({}, False))
        own = [fields[axis] for axis in axes if axis in fields]
        if (
            own
            and len(own) == len(axes)
            and (has_pooled_dims or any(varies for _, _, varies in own))
        ):
            found[call.id] = ReceptiveField(tuple(x[0] for x in own), tuple(x[1] for x in own))
    return found


class _Collector(Follower):
    """Measures the first result of each module call.

    Attributes:
        found: For each call: the size, the stride and whether it varies, by axis; and whether the
            result has kept dimensions of size 1, as after global pooling.
    """

    def start(self, run: LiveRun) -> None:
        super().start(run)
        self.found: dict[str, tuple[dict[int, tuple[int | None, float | None, bool]], bool]] = {}

    def after_module(self, event: ModuleEvent) -> None:
        for tensor in nested.tensors_in(event.result)[:1]:
            with making_tags():
                known = self.known(self.run.node_of(tensor))
                state = known.state
                fields = {tag.axis: _measure(tag, state) for tag in reversed(state.tags)}
            if not known.findings:
                self.found[event.call_id] = fields, len(state.shape) > 2 and 1 in state.shape[1:]


def _measure(tag: Tag, state: State) -> tuple[int | None, float | None, bool]:
    same = [each.values for each in state.tags if each.axis == tag.axis]
    last, first = (
        torch.stack(torch.broadcast_tensors(*same)).amax(0)[..., at] for at in (_LAST, _FIRST)
    )
    size = float(torch.where(last > ABSENT, last + first + 1, 0).max()) if last.numel() else 0
    others = {dim for each in state.tags if each.axis != tag.axis for dim in each.dims}
    strides = [step for dim in tag.dims if (step := _stride_along(tag, dim, dim in others))]
    stride = max(strides, default=None if size == math.inf else tag.history.stride)
    if stride is not None:
        stride = round(stride) if abs(stride - round(stride)) < 1e-3 else round(stride, 4)
    return None if size == math.inf else round(size), stride, bool(strides)


def _stride_along(tag: Tag, dim: int, is_shared: bool = False) -> float | None:
    """Return the mean distance between neighbouring elements' spots along one dimension.

    Args:
        is_shared: Whether the dimension also runs through another axis, as flattened pixels do.
    """
    line = (
        tag.values[..., _SPOT].movedim(dim, -1).flatten(0, -2)
        if tag.values.ndim > 2
        else tag.values[None, :, _SPOT]
    )
    spots = line[int((line > ABSENT).sum(1).argmax())]
    spots = spots[spots > ABSENT]
    distinct = spots.unique()
    if len(distinct) < 2:
        return None
    step = float(distinct[-1] - distinct[0]) / (len(distinct) - 1)
    # After a pixel shuffle, several neighbours share one spot.
    return step if is_shared or len(spots) % len(distinct) else step * len(distinct) / len(spots)


class _Question(Question):
    """Follows every dimension of one input.

    Attributes:
        channels: The dimensions that the first layer sums over, and that are therefore not spatial.
        unknown: The first op whose effect is not known, as text.
        unfollowed: The first op that hands activations to Python, as text.
    """

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__()
        self._name, self._shape = name, shape
        self.channels: set[int] = set()
        self.unknown = self.unfollowed = ""
        self._is_before_layers = True

    def state_of_input(self, facts: InputFacts) -> State:
        shape, tags = facts.results[0].type.shape or (), []
        if inputs.argument_of(facts.name, [self._name]) and shape == self._shape:
            for axis, size in enumerate(shape):
                if size > 1:
                    values = indices(axis, size, len(shape))[..., None] * torch.tensor(_DIRECTIONS)
                    tags.append(Tag(values, axis, _Grid(1, axis - len(shape))))
        return State(shape, tuple(tags))

    def values_leave(self, known: Known, *, as_truth: bool) -> None:
        if known.is_activation and not as_truth:
            self.unfollowed = self.unfollowed or self._op_text()

    def _op_text(self) -> str:
        name, source = self.facts.signature.op.qualified_name, self.facts.source  # type: ignore[attr-defined]
        return f"{name} at {source.text}" if source else str(name)

    def after_rule(self, call: Call, states: Sequence[State]) -> None:
        if not self._is_before_layers or not states[0].tags:
            return
        tags = [tag for tensor in call.read for tag in call.state(tensor).tags]
        if call.name.startswith(_WINDOW_OPS):
            weight = call.given.get("weight")
            count = (
                int(call.name.removesuffix("_with_indices")[-2])
                if weight is None
                else weight.ndim - 2
            )
            self.channels = {
                tag.axis
                for tag in tags
                if [dim for dim in tag.dims if _stride_along(tag, dim)]
                == [len(call.shape) - count - 1]
            }
        elif call.name.startswith(_LAYER_OPS):
            summed = {tag.axis for tag in states[0].tags if not tag.dims}
            self.channels = summed & {tag.axis for tag in tags if tag.dims}
        else:
            return
        self._is_before_layers = False

    def combined(
        self, tag: Tag, before: Sequence[Tag], how: Combination, shape: Shape
    ) -> Tag | None:
        values = tag.values
        if self.guess and how == "reduce":
            self.unknown = self.unknown or f"{self._op_text()} ({self.guess})"
            self.findings = 1  # The only finding here is that a field is unknown.
        if how == "join":  # The element stays at the spot of the operand with the finer grid.
            finest = max(before, key=lambda each: len(each.values[..., _SPOT].unique()))
            spots = torch.where(finest.values > ABSENT, finest.values, values)[..., _SPOT:]
            values = torch.cat([values[..., :_SPOT].expand(*spots.shape[:-1], -1), spots], -1)
            return replace(finest, values=compressed(values, values.ndim - 1))
        whole = before[0].values.flatten(0, -2).amax(0)
        sees_all = (values[..., :_SPOT] >= whole[:_SPOT]).all(-1, keepdim=True)
        if how == "scan":
            sees_all = values[..., :1] > ABSENT
        if not sees_all.any() or len(before[0].values[..., _SPOT].unique()) == 1:
            return tag
        # If the last token sees all, as in causal attention, the size has no bound for any token.
        is_there = values[..., :1] > ABSENT
        values = torch.cat(
            [torch.where(is_there, math.inf, values[..., :_SPOT]), values[..., _SPOT:]], -1
        )
        return replace(tag, values=compressed(values, values.ndim - 1))

    def slide(self, tag: Tag, window: Window, shape: Shape) -> Tag | None:
        dim, size = window.dim, tag.values.shape[window.dim]
        stride = _stride_along(tag, dim) if size > 1 else None
        is_lone = size == 1 and tag.history.dim == dim - len(shape) and not tag.dims
        if stride is None and not is_lone:
            if size == 1:
                return tag
            return self.gather_taps(tag, tag.values, window.taps.clamp(0, size - 1), window)
        stride = (stride or tag.history.stride) * _direction(tag.values, dim)
        low, high = min(int(window.taps.min()), 0), max(int(window.taps.max()), size - 1)
        padded = _continued(tag.values, dim, torch.arange(low, high + 1), stride)
        made = self.gather_taps(tag, padded, window.taps - low, window)
        # The new spots are evenly spaced, even where several elements read the same one.
        steps = indices(dim, shape[dim], len(shape) + 1)
        start = padded.narrow(dim, -low, 1)[..., _SPOT:]
        first = int(window.taps[0, 0]) if window.taps.shape[1] == 1 else 0
        spots = start - (first + steps * window.step) * stride
        parts = torch.broadcast_tensors(made.values[..., :_SPOT], spots)
        values = torch.cat([parts[0], parts[1][..., :1]], -1)
        return Tag(
            compressed(values, len(shape)),
            tag.axis,
            _Grid(abs(stride) * window.step, dim - len(shape)),
        )


def _direction(values: Tensor, dim: int) -> int:
    """Return -1 if the spots run backwards along a dimension, as after `flip`, and otherwise 1."""
    steps = values[..., _SPOT].diff(dim=dim)
    steps = steps[steps.isfinite()]
    return -1 if (steps > 0).sum() > (steps < 0).sum() else 1


def _continued(values: Tensor, dim: int, wanted: Tensor, stride: float) -> Tensor:
    """Return the values at indices that may lie outside, by continuing their pattern.

    Constants that the model itself has put at either end, as with `cat`, are padding too.
    """
    present = (values[..., _LAST] > ABSENT).movedim(dim, 0).reshape(values.shape[dim], -1).any(1)
    first, last = (int(at) for at in present.nonzero()[[0, -1]]) if present.any() else (0, 0)
    values, wanted = values.narrow(dim, first, last - first + 1), wanted - first
    size, direction = values.shape[dim], torch.tensor(_DIRECTIONS)

    def repeats_after(period: int) -> bool:
        earlier, later = (
            values.narrow(dim, start, size - period)[..., :_SPOT] for start in (0, period)
        )
        return torch.allclose(earlier + direction[:_SPOT] * period * stride, later, 0, 0.01)

    # Upsampling makes the pattern longer than one element.
    period = next(filter(repeats_after, range(1, size // 2 + 1)), size)
    turns = torch.where(
        wanted < 0, wanted // period, (wanted - size + period).clamp(min=0) // period
    )
    shifts = (turns * period * stride).view([-1 if at == dim else 1 for at in range(values.ndim)])
    return values.index_select(dim, wanted - turns * period) + shifts * direction

"""Answer `Trace.receptive_fields`, by following an interval of input positions for each element.

A convolution's padding is treated as more of the same grid, so the intervals are those of an
unbounded input. If three elements see [0, 2], [2, 4] and [4, 6], the padding before them sees
[-2, 0]. A reduction over all positions makes the interval infinite.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from modflow.positions import inputs
from modflow.positions.algebra import Combination, Window
from modflow.positions.follower import Follower, Question
from modflow.positions.results import ReceptiveField
from modflow.positions.rules import Call
from modflow.positions.states import ABSENT, State, Tag, compressed
from modflow.record import Shape
from modflow.tracing import nested
from modflow.tracing.facts import InputFacts
from modflow.tracing.observer import LiveRun, ModuleEvent

# A tag's numbers: the last position that is seen, the first negated, and the element's place
# negated.
_LAST, _FIRST, _PLACE = range(3)
_DIRECTIONS = (1.0, -1.0, -1.0)  # how each of them changes from one position to the next
_MIX_CHANNELS = (
    "linear",
    "matmul",
    "addmm",
    "einsum",
    "embedding",
    "conv",
    "lstm",
    "gru",
    "rnn",
    "multi",
)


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
    has_batch = not inputs.is_list_of_images(subject.example.named[chosen])
    follower = _Collector(lambda: _Question(chosen, shape))
    outcome = subject.follow(subject.example, follower, lambda _: False)
    if outcome.error:
        raise outcome.error
    question = follower.question
    assert isinstance(question, _Question)
    axes = [
        axis
        for axis in range(has_batch, len(shape))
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
        warnings.warn(f"The calls behind {question.unknown} are left out.", stacklevel=2)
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
            with torch.device("cpu"):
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
    """Return the mean distance between neighbouring elements' places along one dimension.

    Args:
        is_shared: Whether the dimension also runs through another axis, as flattened pixels do.
    """
    line = (
        tag.values[..., _PLACE].movedim(dim, -1).flatten(0, -2)
        if tag.values.ndim > 2
        else tag.values[None, :, _PLACE]
    )
    places = line[int((line > ABSENT).sum(1).argmax())]
    places = places[places > ABSENT]
    distinct = places.unique()
    if len(distinct) < 2:
        return None
    step = float(distinct[-1] - distinct[0]) / (len(distinct) - 1)
    # After a pixel shuffle, several neighbours share one place.
    return step if is_shared or len(places) % len(distinct) else step * len(distinct) / len(places)


class _Question(Question):
    """Follows every dimension of one input.

    Attributes:
        channels: The dimensions that the first layer sums over, and that are therefore not spatial.
        unknown: The first op whose effect is not known, as text.
    """

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__()
        self._name, self._shape = name, shape
        self.channels: set[int] = set()
        self.unknown = ""
        self._is_before_layers = True

    def state_of_input(self, facts: InputFacts) -> State:
        shape, tags = facts.results[0].type.shape or (), []
        if inputs.argument_of(facts.name, [self._name]) and shape == self._shape:
            for axis, size in enumerate(shape):
                places = torch.arange(size).view(
                    [size if at == axis else 1 for at in range(len(shape))]
                )
                values = places[..., None] * torch.tensor(_DIRECTIONS)
                tags += [Tag(values, axis, _Grid(1, axis - len(shape)))] * (size > 1)
        return State(shape, tuple(tags))

    def values_leave(self) -> None:
        """Python may steer the run by the values, but the layers still read what they read."""

    def after_rule(self, call: Call, states: Sequence[State]) -> None:
        is_depthwise = call.name.startswith("conv") and call.given["groups"] > 1
        if (
            self._is_before_layers
            and states[0].tags
            and call.name.startswith(_MIX_CHANNELS)
            and not is_depthwise
        ):
            self._is_before_layers = False
            self.channels = {
                tag.axis
                for tag in states[0].tags
                if not tag.dims and tag.values[..., _LAST].max() == math.inf
            }

    def combined(
        self, tag: Tag, before: Sequence[Tag], how: Combination, shape: Shape
    ) -> Tag | None:
        values = tag.values
        if self.is_guessing and how == "reduce":
            source = self.facts.source
            name = self.facts.signature.op.qualified_name  # type: ignore[attr-defined]
            self.unknown = (
                self.unknown
                or f"{name}{f' at {source.text}' if source else ''} ({self.is_guessing})"
            )
            self.findings = 1
        if how == "join":  # The element stays at the place of the operand with the finer grid.
            finest = max(before, key=lambda each: len(each.values[..., _PLACE].unique()))
            places = torch.where(finest.values > ABSENT, finest.values, values)[..., _PLACE:]
            values = torch.cat([values[..., :_PLACE].expand(*places.shape[:-1], -1), places], -1)
            return replace(finest, values=compressed(values, values.ndim - 1))
        whole = before[0].values.flatten(0, -2).amax(0)
        sees_all = (values[..., :_PLACE] >= whole[:_PLACE]).all(-1, keepdim=True)
        if how == "scan":
            sees_all = values[..., :1] > ABSENT
        if not sees_all.any() or len(before[0].values[..., _PLACE].unique()) == 1:
            return tag
        # If the last token sees all, as in causal attention, the size has no bound for any token.
        is_there = values[..., :1] > ABSENT
        values = torch.cat(
            [torch.where(is_there, math.inf, values[..., :_PLACE]), values[..., _PLACE:]], -1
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
        stride = stride or tag.history.stride
        low, high = min(int(window.taps.min()), 0), max(int(window.taps.max()), size - 1)
        padded = _continued(tag.values, dim, torch.arange(low, high + 1), stride)
        made = self.gather_taps(tag, padded, window.taps - low, window)
        # The new places are evenly spaced, even where several elements read the same one.
        steps = torch.arange(shape[dim]).view(
            [-1 if at == dim else 1 for at in range(len(shape) + 1)]
        )
        start = padded.narrow(dim, -low, 1)[..., _PLACE:]
        places = (
            start
            - (int(window.taps[0, 0]) * (window.taps.shape[1] == 1) + steps * window.step) * stride
        )
        parts = torch.broadcast_tensors(made.values[..., :_PLACE], places)
        values = torch.cat([parts[0], parts[1][..., :1]], -1)
        return Tag(
            compressed(values, len(shape)), tag.axis, _Grid(stride * window.step, dim - len(shape))
        )


def _continued(values: Tensor, dim: int, indices: Tensor, stride: float) -> Tensor:
    """Return the values at indices that may lie outside, by continuing their pattern."""
    size, direction = values.shape[dim], torch.tensor(_DIRECTIONS)

    def repeats_after(period: int) -> bool:
        earlier, later = (
            values.narrow(dim, start, size - period)[..., :_PLACE] for start in (0, period)
        )
        return torch.allclose(earlier + direction[:_PLACE] * period * stride, later, 0, 0.01)

    # Upsampling makes the pattern longer than one element.
    period = next(filter(repeats_after, range(1, size // 2 + 1)), size)
    turns = torch.where(
        indices < 0, indices // period, (indices - size + period).clamp(min=0) // period
    )
    shifts = (turns * period * stride).view([-1 if at == dim else 1 for at in range(values.ndim)])
    return values.index_select(dim, indices - turns * period) + shifts * direction

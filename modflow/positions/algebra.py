"""The ways in which an op can move and combine elements. Every rule is written with these.

`Algebra` computes the tags. After each step it calls `moved` or `combined`, in which a subclass
draws its own conclusions: `blame.py` notes that positions came together, and `fields.py` that a
position now sees the whole input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from modflow.positions.states import ABSENT, State, Tag, as_mask, compressed, with_ndim
from modflow.record import Shape

Move = Literal["permute", "reshape", "select"]
Combination = Literal["join", "reduce", "scan", "window"]


@dataclass(frozen=True)
class Window:
    """The input indices that each output index reads along one dimension.

    Attributes:
        taps: A row of indices for each output. They may lie outside the input, in its padding.
        step: How many inputs one output lies from the next.
        used: Which taps count, if not all.
        mode: How the padding is filled, as `F.pad` names it.
    """

    dim: int
    taps: Tensor
    step: float
    used: Tensor | None = None
    mode: str = "constant"


class Algebra:
    """Computes the states of results from those of operands.

    Attributes:
        needed_values: Whether a mask or an index could not be read, because it is on `meta`.
        has_finite_masks: Whether scores may have been masked with a number, and not with -inf.
        guess: While an op is taken to combine more than it may truly do: the reason.
    """

    def __init__(self) -> None:
        self.needed_values = self.has_finite_masks = False
        self.guess: str | None = None

    @contextmanager
    def guessing(self, reason: str | None) -> Iterator[None]:
        """Mark all that is combined inside the block as uncertain, unless `reason` is None."""
        self.guess = reason
        try:
            yield
        finally:
            self.guess = None

    def moved(self, tag: Tag, before: Sequence[Tag], how: Move, shapes: tuple[Shape, Shape]) -> Tag:
        """Return the tag of elements that were moved. `shapes` are those before and after."""
        return tag

    def combined(
        self, tag: Tag, before: Sequence[Tag], how: Combination, shape: Shape
    ) -> Tag | None:
        """Return the tag of elements that were each made from several, or None to drop it."""
        return tag

    def slide(self, tag: Tag, window: Window, shape: Shape) -> Tag | None:
        """Return the tag after a window has slid along one dimension, given the result's shape."""
        raise NotImplementedError

    def paired(self, tag: Tag) -> Tag:
        """Return a tag that has just become a tensor's second, as a key's does in scores."""
        return tag

    def enumerated(self, state: State) -> State:
        """Return the state of a tensor of which only the nonzero elements' indices are taken."""
        return state

    def join(self, states: Iterable[State], shape: Shape) -> State:
        """Return the state of an elementwise combination of tensors that broadcast to `shape`."""
        tags: list[Tag] = []
        for state in states:
            count = len(tags)
            for tag in state.tags:
                if tag.values.ndim <= len(shape):
                    tag = replace(tag, values=with_ndim(tag.values, len(shape) + 1))
                self._include(tags, count, tag, shape)
        return State(shape, tuple(tags))

    def _include(self, tags: list[Tag], count: int, tag: Tag, shape: Shape) -> None:
        """Merge a tag into one of the first `count` tags.

        It is appended instead if it varies along other dimensions than each of them, as the keys'
        tag does beside the queries'.
        """
        rivals = [at for at in range(min(count, len(tags))) if tags[at].axis == tag.axis]
        if any(tags[at] is tag for at in rivals):
            return
        nested = [at for at in rivals if tags[at].dims <= tag.dims or tag.dims <= tags[at].dims]
        if not nested:
            tags.append(self.paired(tag) if rivals else tag)
            return
        at = max(nested, key=lambda at: len(tags[at].dims & tag.dims))
        merged = self._settled(tags[at], torch.maximum(tags[at].values, tag.values))
        found = self.combined(merged, (tags[at], tag), "join", shape)
        tags[at : at + 1] = [found] if found else []

    def reduce(self, state: State, dims: Iterable[int], *, skips_floor: bool = False) -> State:
        """Return the state of a reduction that keeps its dimensions and skips masked elements.

        Args:
            skips_floor: Whether hugely negative elements have no effect, as in a softmax.
        """
        reduced = {dim % len(state.shape) for dim in dims} if state.shape else set()
        shape = tuple(1 if dim in reduced else size for dim, size in enumerate(state.shape))
        parts = [State(shape, tuple(tag for tag in state.tags if reduced.isdisjoint(tag.dims)))]
        for tag in [tag for tag in state.tags if not reduced.isdisjoint(tag.dims)]:
            values = tag.values
            for mask in (state.zeros, state.floor if skips_floor else None):
                values = values if mask is None else values.masked_fill(mask[..., None], ABSENT)
            if values.numel():
                made = self._settled(tag, values.amax(tuple(reduced), keepdim=True))
                found = self.combined(made, (tag,), "reduce", shape)
                parts.append(State(shape, (found,) if found else ()))
        return self.join(parts, shape)

    def spread(self, state: State, dims: Iterable[int], *, skips_floor: bool = False) -> State:
        """Return the state of elements that each also depend on all along `dims`, as in a norm."""
        dims = list(dims)
        if not state.varies_along(*dims):
            return state.without_masks()
        return self.join((state, self.reduce(state, dims, skips_floor=skips_floor)), state.shape)

    def scan(self, state: State, dim: int) -> State:
        """Return the state of elements that each depend on all earlier ones along a dimension."""
        parts = [state]
        for tag in state.tags:
            if dim % len(state.shape) in tag.dims:
                made = self._settled(tag, tag.values.cummax(dim % len(state.shape)).values)
                found = self.combined(made, (tag,), "scan", state.shape)
                parts.append(State(state.shape, (found,) if found else ()))
        return self.join(parts, state.shape)

    def window(self, state: State, window: Window) -> State:
        """Return the state after a sliding window, as in a convolution, along one dimension."""
        shape = (*state.shape[: window.dim], len(window.taps), *state.shape[window.dim + 1 :])
        tags = (self.slide(tag, window, shape) for tag in state.tags)
        return State(shape, tuple(filter(None, tags)))

    def gather_taps(self, tag: Tag, padded: Tensor, taps: Tensor, window: Window) -> Tag:
        """Return the maximum over each row of taps, which index `padded` along the window."""
        values = padded.index_select(window.dim, taps.flatten()).unflatten(window.dim, taps.shape)
        if window.used is not None:
            unused = ~window.used.expand(taps.shape)
            values = values.masked_fill(
                unused[(..., *[None] * (values.ndim - window.dim - 2))], ABSENT
            )
        return self._settled(tag, values.amax(window.dim + 1))

    def move(
        self,
        states: Sequence[State],
        function: Callable[..., Sequence[Tensor]],
        how: Move = "select",
    ) -> list[State]:
        """Return the states of the results of an op that only moves elements.

        Args:
            function: Does the op on one tensor for each state, and fills any new element with 0.
        """

        def moved(tensors: Sequence[Tensor | None]) -> Sequence[Tensor]:
            given = (torch.zeros(()) if each is None else each for each in tensors)
            return function(*(x.expand(y.shape) for x, y in zip(given, states, strict=True)))

        shapes = (
            [tuple(each.shape) for each in moved([None] * len(states))]
            if not any(state.tags for state in states)
            else []
        )
        tags: dict[int, list[Tag]] = {}
        for group in _corresponding(states):
            # The op moves row numbers of a table, so that one call serves all of a tag's numbers.
            present = [tag for tag in group if tag]
            rows = [
                tag.values.flatten(0, -2) if tag.values.ndim > 1 else tag.values[None]
                for tag in present
            ]
            table = torch.cat([torch.full((1, rows[0].shape[1]), ABSENT), *rows])
            numbers, start = list[Tensor | None](), 1
            for tag in group:
                count = math.prod(tag.values.shape[:-1]) if tag else 0
                own = torch.arange(start, start + count).float()
                numbers.append(own.view(tag.values.shape[:-1]) if tag else None)
                start += count
            results = moved(numbers)
            shapes = [tuple(each.shape) for each in results]
            for at, result in enumerate(results):
                made = self._settled(present[0], table[compressed(result, result.ndim).long()])
                if made.values.numel() and made.values.amax() > ABSENT:
                    made = self.moved(made, present, how, (states[0].shape, shapes[at]))
                    tags.setdefault(at, []).append(made)
        masks: list[Sequence[Tensor | None]] = []
        for name, of in (("zeros", State.zero_mask), ("floor", State.floor_mask)):
            if any(getattr(state, name) is not None for state in states):
                given = [None if (mask := of(state)) is None else mask.float() for state in states]
                masks.append([as_mask(compressed(x, x.ndim) > 0) for x in moved(given)])
            else:
                masks.append([None] * len(shapes))
        return [
            State(shape, tuple(tags.get(at, ())), masks[0][at], masks[1][at])
            for at, shape in enumerate(shapes)
        ]

    def reshape(self, state: State, shape: Shape) -> State:
        if state.shape == shape:
            return state
        return self.move([state], lambda x: [x.reshape(shape)], "reshape")[0]

    def permute(self, state: State, function: Callable[[Tensor], Tensor]) -> State:
        """Return the state after a function that only reorders, adds or drops dimensions."""
        return self.move([state], lambda x: [function(x)], "permute")[0]

    def scatter(self, source: State, places: Tensor, shape: Shape) -> State:
        """Return the state of an empty tensor into which each element of `source` is added.

        Args:
            places: For each element of `source`, its index in the flattened result.
        """
        tags = []
        for tag in source.tags if places.numel() else ():
            count = tag.values.shape[-1]
            values = tag.values.expand(*places.shape, count).reshape(-1, count)
            made = torch.full((math.prod(shape), count), ABSENT)
            made.scatter_reduce_(0, places.reshape(-1, 1).expand(-1, count), values, "amax")
            placed = self._settled(tag, made.view(*shape, count))
            placed = self.moved(placed, (tag,), "select", (source.shape, shape))
            tags.append(self.combined(placed, (placed,), "reduce", shape))
        return State(shape, tuple(filter(None, tags)))

    def without(self, state: State, mask: Tensor | None) -> State:
        """Return a state with no positions where a mask is true, in each tag that can hold that."""
        if mask is None:
            return state
        mask = with_ndim(mask, len(state.shape))
        dims = {dim for dim, size in enumerate(mask.shape) if size > 1}
        tags = [
            self._settled(tag, tag.values.masked_fill(mask[..., None], ABSENT))
            if dims <= tag.dims
            else tag
            for tag in state.tags
        ]
        return replace(state, tags=tuple(tags))

    def _settled(self, tag: Tag, values: Tensor) -> Tag:
        return replace(tag, values=compressed(values, values.ndim - 1))


def _corresponding(states: Sequence[State]) -> list[list[Tag | None]]:
    """Return each state's first tag of an axis, then each one's second, and so on for all axes."""
    groups: dict[tuple[int, int], list[Tag | None]] = {}
    for at, state in enumerate(states):
        axes = [tag.axis for tag in state.tags]
        for place, tag in enumerate(state.tags):
            key = tag.axis, axes[:place].count(tag.axis)
            groups.setdefault(key, [None] * len(states))[at] = tag
    return list(groups.values())

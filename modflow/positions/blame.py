"""Decide, op by op, where positions come together, and which op is to blame.

Each element has a *home*, the one position that it stands for. An op mixes if it combines elements
with different homes. Its result then gets a single home again, so a later op that only passes the
mixture on is not blamed. A tag is *in place* if the homes count 0, 1, 2, … along one dimension.

A wrong `view` combines nothing, and only puts elements out of place. So a tag remembers the op
that did so, and that op is blamed when the elements later meet others, or reach an output.

For causality a combination takes its latest home, which is no fault by itself. A convolution that
is padded on the left gives homes that are in place. One padded on both sides gives homes that are
*ahead*, and is blamed once these meet a tag that is in place, or an output. Beside its home, each
element then also has the latest position that truly reaches it, by which the outputs are judged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modflow.positions.algebra import Combination, Move, Window
from modflow.positions.follower import Question
from modflow.positions.results import Mixing
from modflow.positions.states import ABSENT, State, Tag, compressed
from modflow.record import Shape
from modflow.tracing.facts import OpFacts, ValueReadFacts

# A tag's numbers: the latest home, the earliest home negated, and the latest position of all.
HOME, EARLIEST, LATEST = range(3)


@dataclass(frozen=True)
class History:
    """The ops that may be blamed for a tag's homes. Each is an index into `Blame.places`.

    Attributes:
        scrambler: A reshape that cut across the positions.
        mover: The op that last put the homes out of place.
        suspects: The ops that have each put them further ahead.
        lead: How far ahead they were when they last lay along a dimension of the input's length.
        is_mixed: Whether the homes come from a combination.
        pairer: The op that crossed this tag with another, as in attention scores.
    """

    scrambler: int | None = None
    mover: int | None = None
    suspects: tuple[int, ...] = ()
    lead: float = 0
    is_mixed: bool = False
    pairer: int | None = None


class Blame(Question):
    """Notes the places where positions mix. A finding is a bit for an index into `places`.

    Args:
        count: The number of positions.

    Attributes:
        escapes: The findings that hold whatever the outputs are.
    """

    def __init__(self, count: int, *, causal: bool) -> None:
        super().__init__()
        self.count, self.causal = count, causal
        self.places: list[Mixing] = []
        self.escapes = 0
        self._counts = 0  # the places that only count integers, such as the tokens of an expert
        self._facts_of_place: object = None

    def first_tag(self, homes: Tensor) -> Tag:
        latest = homes if self.causal else torch.zeros_like(homes)
        return Tag(torch.stack([homes, -homes, latest], -1).float(), 0, History())

    def place(self, doubt: str | None = None) -> int:
        """Return the index of the current op in `places`."""
        facts, doubt = self.facts, doubt or self.is_guessing
        if self._facts_of_place is not facts or self.places[-1].doubt != doubt:
            call = facts.call
            while call.site.path is None and call.parent:
                call = call.parent
            assert isinstance(facts, OpFacts | ValueReadFacts)
            name, source = (
                facts.signature.op.qualified_name,
                facts.source.text if facts.source else None,
            )
            self.places.append(Mixing(call.site.path or "", name, source, doubt))
            self._facts_of_place = facts
        return len(self.places) - 1

    def values_leave(self) -> None:
        self.escapes |= 1 << self.place("values leave torch here, and cannot be followed")

    def blamed(self, history: History) -> int:
        """Return the findings for homes that have turned out to be out of place."""
        last = history.mover if history.scrambler is None else history.scrambler
        return sum({1 << at for at in (*history.suspects, last) if at is not None})

    def indices(self, dim: int, size: int, ndim: int) -> Tensor:
        """Return 0, 1, 2, … along one of `ndim` dimensions."""
        return torch.arange(size).view([size if at == dim else 1 for at in range(ndim)])

    def is_in_place(self, tag: Tag) -> bool:
        """Tell whether the homes are each element's index along some dimension, or absent."""
        homes = tag.values[..., HOME]
        return any(
            ((homes == self.indices(dim, self.count, homes.ndim)) | (homes == ABSENT)).all()
            for dim in tag.dims
            if homes.shape[dim] == self.count
        )

    def paired(self, tag: Tag) -> Tag:
        return replace(tag, history=replace(tag.history, pairer=self.place()))

    def enumerated(self, state: State) -> State:
        """Which experts got any token decides only which code runs, and not any token's result."""
        self.inherited &= ~self._counts
        tags = (
            tag
            for tag in state.tags
            if not tag.history.is_mixed or not self.blamed(tag.history) & self._counts
        )
        return replace(state, tags=tuple(tags))

    def moved(self, tag: Tag, before: Sequence[Tag], how: Move, shapes: tuple[Shape, Shape]) -> Tag:
        history = _merged(before)
        if how == "permute" or (
            len(before) == 1
            and tag.values.shape == before[0].values.shape
            and torch.equal(tag.values, before[0].values)
        ):
            return replace(tag, history=history)
        if (
            how == "reshape"
            and history.scrambler is None
            and not _only_merges(before[0], tag, shapes)
        ):
            history = replace(history, scrambler=self.place())
        elif how == "select" and history.mover is None:
            history = replace(history, mover=self.place())
        return self._judged(replace(tag, history=history))

    def slide(self, tag: Tag, window: Window, shape: Shape) -> Tag | None:
        if window.dim not in tag.dims:
            return tag
        size, taps = tag.values.shape[window.dim], window.taps
        inside = {
            "replicate": taps.clamp(0, size - 1),
            "circular": taps % size,
            "reflect": size - 1 - (size - 1 - taps.abs()).abs(),
        }.get(window.mode, taps.where((taps >= 0) & (taps < size), size))
        padding = torch.full_like(tag.values.narrow(window.dim, 0, 1), ABSENT)
        made = self.gather_taps(tag, torch.cat([tag.values, padding], window.dim), inside, window)
        if not _has_several_homes(made):
            return self.moved(made, (tag,), "select", (shape, shape))
        return self.combined(made, (tag,), "window", shape)

    def combined(
        self, tag: Tag, before: Sequence[Tag], how: Combination, shape: Shape
    ) -> Tag | None:
        history = _merged(before)
        if not _has_several_homes(tag):
            is_settled = (
                how == "join" and any(map(self.is_in_place, before)) and self.is_in_place(tag)
            )
            return replace(tag, history=History(pairer=history.pairer) if is_settled else history)
        if how == "reduce" and not self.has_floats:
            self._counts |= 1 << self.place()
        anchor = next(filter(self.is_in_place, before), None) if how == "join" else None
        strays = _merged([each for each in before if each is not anchor])
        homes = tag.values[..., HOME]
        if anchor is not None:
            own = anchor.values[..., HOME]
            is_fault = (
                ((homes > own) & (own > ABSENT)).any() if self.causal else not strays.is_mixed
            )
            if is_fault:
                self.findings |= self.blamed(strays) or 1 << self.place()
            homes = torch.where(own > ABSENT, own, homes)
            return self._with_homes(tag, homes, History(pairer=anchor.history.pairer))
        if not self.causal and not (how == "join" and history.is_mixed):
            scrambler = history.scrambler
            self.findings |= 1 << (self.place() if scrambler is None else scrambler)
            history = History()
        if not (how == "join" and history.is_mixed):
            history = replace(history, mover=self.place(), is_mixed=True)
        made = self._with_homes(tag, homes, history)
        if not self.causal and how == "reduce" and not made.dims:
            return None
        return self._judged(made)

    def _with_homes(self, tag: Tag, homes: Tensor, history: History) -> Tag:
        numbers = homes, torch.where(homes > ABSENT, -homes, ABSENT), tag.values[..., LATEST]
        values = torch.stack(torch.broadcast_tensors(*numbers), -1)
        return Tag(compressed(values, values.ndim - 1), tag.axis, history)

    def _judged(self, tag: Tag) -> Tag:
        """Clear the history of a tag that is in place again, or note how far it is ahead."""
        history, homes = tag.history, tag.values[..., HOME]
        if self.is_in_place(tag):
            return self._filled(replace(tag, history=History(pairer=history.pairer)))
        dims = [dim for dim in tag.dims if homes.shape[dim] == self.count]
        if len(dims) != 1 or len(tag.dims) != 1:
            return tag
        indices = self.indices(dims[0], self.count, homes.ndim)
        if not self.causal:  # What has been mixed along a dimension now simply lies along it.
            return self._with_homes(tag, indices.float(), History()) if history.is_mixed else tag
        lead = float((homes - indices).max())
        if lead <= 0:
            return replace(tag, history=History(pairer=history.pairer))
        blamed = history.mover if history.scrambler is None else history.scrambler
        suspects = history.suspects + (blamed,) * (lead > history.lead and blamed is not None)
        return replace(tag, history=History(None, None, suspects, lead, history.is_mixed))

    def _filled(self, tag: Tag) -> Tag:
        """Return an in-place tag along one dimension, if only gaps made it vary along others."""
        homes = tag.values[..., HOME]
        dims = [dim for dim in tag.dims if homes.shape[dim] == self.count]
        if len(tag.dims) < 2 or len(dims) != 1:
            return tag
        return replace(tag, values=tag.values.amax(tuple(tag.dims - {dims[0]}), keepdim=True))


def _has_several_homes(tag: Tag) -> bool:
    return bool((tag.values[..., HOME] > -tag.values[..., EARLIEST]).any())


def _merged(tags: Sequence[Tag]) -> History:
    """Return one history for tags that are put together. That of a combination leads."""
    histories = sorted((tag.history for tag in tags), key=lambda history: not history.is_mixed)
    if len(histories) == 1:
        return histories[0]  # type: ignore[no-any-return]

    def first(name: str) -> int | None:
        return next((at for each in histories if (at := getattr(each, name)) is not None), None)

    return History(
        first("scrambler"),
        first("mover"),
        tuple(dict.fromkeys(at for history in histories for at in history.suspects)),
        max(history.lead for history in histories),
        histories[0].is_mixed,
        first("pairer"),
    )


def _only_merges(before: Tag, after: Tag, shapes: tuple[Shape, Shape]) -> bool:
    """Tell whether a reshape keeps the positions in one dimension, at most making it longer."""
    if len(before.dims) != 1 or len(after.dims) != 1:
        return not after.dims
    (old,), (new,) = before.dims, after.dims
    ends = {math.prod(shapes[0][:dim]) for dim in range(len(shapes[0]) + 1)}
    start, end = math.prod(shapes[1][:new]), math.prod(shapes[1][: new + 1])
    is_outermost = start == 1 == math.prod(shapes[0][:old])  # as in `view(-1, 4)`
    return start in ends and (end in ends or is_outermost)

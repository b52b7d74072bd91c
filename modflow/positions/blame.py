"""Decide, op by op, where positions come together, and which op is to blame.

Each element has a *home*, the one position that it stands for. An op mixes if it combines elements
with different homes. Its result then gets a single home again, so a later op that only passes the
mixture on is not blamed. A tag is *aligned* if the homes count 0, 1, 2, … along one dimension.

A wrong `view` combines nothing, and only puts elements out of line. So a tag remembers the op that
did so, and that op is blamed when the elements later meet others, or reach an output.

For causality a combination takes its latest home, which is no fault by itself:

    x                                   homes 0 1 2 3
    conv(pad(x, (2, 0)))                      0 1 2 3    aligned, so nothing is remembered
    y = conv(pad(x, (1, 1)))                  1 2 3 3    ahead, so `conv` is a suspect
    x + y                                     0 1 2 3    `conv` is blamed

Beside its home, each element then also has the latest position that truly reaches it, here 1 2 3 3,
by which the outputs are judged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modflow.positions.algebra import Combination, Move, Window
from modflow.positions.follower import Known, Question
from modflow.positions.results import Mixing
from modflow.positions.states import ABSENT, State, Tag, compressed, indices
from modflow.record import Shape
from modflow.tracing.facts import OpFacts, ValueReadFacts

# A tag's numbers: the latest home, the earliest home negated, and the latest position of all. The
# two homes differ only while an op is combining elements.
HOME, EARLIEST, LATEST = range(3)


@dataclass(frozen=True)
class History:
    """The ops that may be blamed for a tag's homes. Each is an index into `Blame.places`.

    Attributes:
        scrambler: A reshape that cut across the positions.
        mover: The op that last put the homes out of line.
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

    @property
    def culprit(self) -> int | None:
        """The op that put the homes out of line."""
        return self.mover if self.scrambler is None else self.scrambler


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
        self._counts = 0  # The ops that only count choices, such as the tokens of each expert.
        # The ops that select elements by their values, and those whose result's size was read.
        self.selections = self.measured_selections = 0
        self._facts_of_place: object = None

    def first_tag(self, homes: Tensor) -> Tag:
        latest = homes if self.causal else torch.zeros_like(homes)
        return Tag(torch.stack([homes, -homes, latest], -1).float(), 0, History())

    def current_op(self, doubt: str | None = None) -> int:
        """Return the index of the current op in `places`."""
        facts, doubt = self.facts, doubt or self.guess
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

    def values_leave(self, known: Known, *, as_truth: bool) -> None:
        """Note a doubt, unless the values are a check, or one choice, or counts of choices."""
        tags = known.state.tags
        mixers = known.findings
        for tag in tags:
            mixers |= self.blamed(tag.history) if tag.history.is_mixed else 0
        mixers &= ~(self._counts | self.selections)
        is_many = not as_truth and any(tag.dims for tag in tags)
        if known.is_activation or is_many or (mixers and not as_truth and not known.is_variable):
            self.escapes |= 1 << self.current_op("values leave torch here, and cannot be followed")
        elif known.is_variable:
            self.escapes |= mixers

    def selected(self) -> int:
        finding = 1 << self.current_op("the number of elements that this selects is read")
        self.selections |= finding
        return finding

    def measured(self, selection: int) -> None:
        self.measured_selections |= selection

    def cut_off(self) -> None:
        doubt = "which elements this slice keeps depends on how many others were selected"
        self.findings |= 1 << self.current_op(doubt)

    def blamed(self, history: History) -> int:
        """Return the findings for homes that have turned out to be out of line."""
        return sum({1 << at for at in (*history.suspects, history.culprit) if at is not None})

    def is_aligned(self, tag: Tag) -> bool:
        """Tell whether the homes are each element's index along some dimension, or absent.

        For causality, the positions may also follow a prefix, such as a learned prompt.
        """
        homes = tag.values[..., HOME]
        for dim in tag.dims:
            prefix = homes.shape[dim] - self.count
            if prefix == 0 or (prefix > 0 and self.causal and len(tag.dims) == 1):
                expected = indices(dim, homes.shape[dim], homes.ndim) - prefix
                if ((homes == expected) | (homes == ABSENT)).all():
                    return True
        return False

    def paired(self, tag: Tag) -> Tag:
        return replace(tag, history=replace(tag.history, pairer=self.current_op()))

    def enumerated(self, state: State) -> State:
        """Drop the findings of counts at `nonzero`: MoE code uses them to skip idle experts."""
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
            and not (history.is_mixed and _ends(shapes[0]) <= _ends(shapes[1]))
        ):
            history = replace(history, scrambler=self.current_op())
        elif how == "select" and history.mover is None:
            history = replace(history, mover=self.current_op())
        return self._reviewed(replace(tag, history=history))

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
                how == "join" and any(map(self.is_aligned, before)) and self.is_aligned(tag)
            )
            return replace(tag, history=History(pairer=history.pairer) if is_settled else history)
        if how == "reduce" and self.reads_choices:
            self._counts |= 1 << self.current_op()
        if self.guess:
            self.findings |= 1 << self.current_op()
        anchor = next(filter(self.is_aligned, before), None) if how == "join" else None
        strays = _merged([each for each in before if each is not anchor])
        homes = tag.values[..., HOME]
        if anchor is not None:  # The result keeps the homes of the operand that is aligned.
            own = anchor.values[..., HOME]
            # A gap, such as masked padding, may be filled. A prefix comes before all positions.
            is_held = (own > ABSENT) | (self.count not in own.shape)
            if ((homes > own) & is_held).any() if self.causal else not strays.is_mixed:
                self.findings |= self.blamed(strays) or 1 << self.current_op()
            homes = torch.where(is_held, own, homes)
            return self._with_homes(tag, homes, History(pairer=anchor.history.pairer))
        # Otherwise this op is what mixes, unless it only joins what an earlier op has mixed.
        if not self.causal and not (how == "join" and history.is_mixed):
            scrambler = history.scrambler
            self.findings |= 1 << (self.current_op() if scrambler is None else scrambler)
            history = History()
        if not (how == "join" and history.is_mixed):
            history = replace(history, mover=self.current_op(), is_mixed=True)
        made = self._with_homes(tag, homes, history)
        if not self.causal and how == "reduce" and not made.dims:
            return None
        return self._reviewed(made)

    def _with_homes(self, tag: Tag, homes: Tensor, history: History) -> Tag:
        numbers = homes, torch.where(homes > ABSENT, -homes, ABSENT), tag.values[..., LATEST]
        values = torch.stack(torch.broadcast_tensors(*numbers), -1)
        return Tag(compressed(values, values.ndim - 1), tag.axis, history)

    def _reviewed(self, tag: Tag) -> Tag:
        """Clear the history of a tag that is aligned again, or note how far it is ahead."""
        history, homes = tag.history, tag.values[..., HOME]
        if self.is_aligned(tag):
            return self._filled(replace(tag, history=History(pairer=history.pairer)))
        dims = [dim for dim in tag.dims if homes.shape[dim] == self.count]
        if len(dims) != 1 or len(tag.dims) != 1:
            return tag
        aligned = indices(dims[0], self.count, homes.ndim)
        if not self.causal:  # What has been mixed along a dimension now simply lies along it.
            return self._with_homes(tag, aligned.float(), History()) if history.is_mixed else tag
        lead = float((homes - aligned).max())
        if lead <= 0:
            return replace(tag, history=History(pairer=history.pairer))
        suspects = history.suspects
        if lead > history.lead and history.culprit is not None:
            suspects += (history.culprit,)
        return replace(tag, history=History(None, None, suspects, lead, history.is_mixed))

    def _filled(self, tag: Tag) -> Tag:
        """Return an aligned tag along one dimension, if only gaps made it vary along others."""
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


def _ends(shape: Shape) -> set[int]:
    """Return the products of a shape's first sizes. Splitting a dimension only adds to them."""
    return {math.prod(shape[:dim]) for dim in range(len(shape) + 1)}


def _only_merges(before: Tag, after: Tag, shapes: tuple[Shape, Shape]) -> bool:
    """Tell whether a reshape keeps the positions in one dimension, at most making it longer."""
    if len(before.dims) != 1 or len(after.dims) != 1:
        return not after.dims
    (old,), (new,) = before.dims, after.dims
    ends = _ends(shapes[0])
    start, end = math.prod(shapes[1][:new]), math.prod(shapes[1][: new + 1])
    is_outermost = start == 1 == math.prod(shapes[0][:old])  # as in `view(-1, 4)`
    return start in ends and (end in ends or is_outermost)

"""Answer `Trace.mixing`: follow the positions through a run, and judge the outputs."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from modflow.errors import ModflowError, NeedsWeightsError
from modflow.options import check_flag
from modflow.positions import inputs
from modflow.positions.blame import HOME, LATEST, Blame
from modflow.positions.follower import Follower, Known
from modflow.positions.results import Mixing
from modflow.positions.states import ABSENT, State, Tag, either, with_ndim
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import InputFacts, run_facts
from modflow.tracing.inputs.example import Example


def find_mixing(subject: inputs.Subject, dim: Any, causal: Any, name: Any) -> list[Mixing]:
    """Return the places where positions mix. `Trace.mixing` explains the arguments."""
    check_flag("causal", causal)
    example = subject.example
    chosen, shape = inputs.chosen_argument(example, name)
    if type(dim) is not int or not -len(shape) <= dim < len(shape):
        raise ModflowError(
            f"dim must be a dimension of {chosen}, which has the shape {shape}, and not {dim!r}."
        )
    dim %= len(shape)
    are_samples = dim == 0 and not causal
    if are_samples and inputs.is_list_of_images(images := example.named[chosen]):
        images = images * 2 if len(images) == 1 else images
        return _ask(
            subject, example.with_argument(chosen, images), [chosen], None, len(images), causal
        )
    every = list(inputs.shapes_by_argument(example))
    followed = every if are_samples and name is None else [chosen]
    if shape[dim] > 1:
        return _ask(subject, example, followed, dim, shape[dim], causal)
    try:
        return _ask(subject, inputs.doubled(example, every, dim), followed, dim, 2, causal)
    except ModflowError as error:
        if isinstance(error, NeedsWeightsError):
            raise
        raise ModflowError(
            f"The trace has one position along dimension {dim} of {chosen}, and the model fails "
            f"with two: {str(error).splitlines()[0]} Trace it on an input with several."
        ) from error


def _ask(
    subject: inputs.Subject,
    example: Example,
    names: list[str],
    dim: int | None,
    count: int,
    causal: bool,
) -> list[Mixing]:
    follower = Follower(lambda: _Question(names, dim, count, causal))
    outcome = subject.follow(example, follower, lambda outcome: not _answer(follower, outcome))
    if outcome.error:
        raise outcome.error
    return _answer(follower, outcome)


def _answer(follower: Follower, outcome: Outcome) -> list[Mixing]:
    """Return the findings that reach an output, with one for each module."""
    question = follower.question
    assert isinstance(question, _Question)
    with torch.device("cpu"):
        outputs = [
            follower.known(node) for _, nodes in run_facts(outcome.graph).outputs for node in nodes
        ]
        findings = question.escapes | question.judge(outputs)
    if not any(known.state.tags or known.findings for known in outputs) and not findings:
        raise ModflowError(
            f"No output of the model depends on {', '.join(question.names)} through tensors, so "
            "there is nothing to check. Choose another argument with input=."
        )
    first: dict[tuple[str, bool], Mixing] = {}
    for at, place in enumerate(question.places):
        if findings >> at & 1:
            first.setdefault((place.path, place.doubt is None), place)
    return [place for place in first.values() if not place.doubt or (place.path, True) not in first]


class _Question(Blame):
    """Gives the inputs their positions, and judges the outputs.

    Args:
        dim: The dimension that the positions lie along, or None if each tensor is one position.
    """

    def __init__(self, names: Collection[str], dim: int | None, count: int, causal: bool) -> None:
        super().__init__(count, causal=causal)
        self.names, self._dim, self._items = names, dim, 0

    def state_of_input(self, facts: InputFacts) -> State:
        shape, dim = facts.results[0].type.shape or (), self._dim
        if inputs.argument_of(facts.name, self.names) is None:
            return State(shape)
        if dim is None:
            self._items += 1
            return State(shape, (self.first_tag(torch.full((1,) * len(shape), self._items - 1.0)),))
        if shape[dim : dim + 1] != (self.count,):
            return State(shape)
        return State(shape, (self.first_tag(self.indices(dim, self.count, len(shape))),))

    def judge(self, outputs: list[Known]) -> int:
        """Return the findings that reach the outputs, with those that only the outputs show."""
        findings = 0
        # A final state or a pooled output may see everything, if other outputs lie along the time.
        along_time = [known for known in outputs if any(tag.dims for tag in known.state.tags)]
        for known in outputs:
            state = known.state
            crossed = self._crossed(state)
            if not self.causal:
                findings |= (
                    known.findings
                    | crossed
                    | sum({self._misplaced(x, state) for x in state.tags[:1]})
                )
                continue
            for tag in state.tags[:1]:
                limit = self._limit(tag, state, is_only_clue=not along_time)
                if (tag.values[..., HOME] > limit).any():
                    findings |= self.blamed(tag.history)
                if not along_time or (tag.values[..., LATEST] > limit).any():
                    findings |= known.findings
            findings |= crossed
        return findings

    def _crossed(self, state: State) -> int:
        """Return the finding for an output that pairs positions, such as similarities."""
        for tag in state.tags[1:]:
            own, other = state.tags[0].values[..., HOME], tag.values[..., HOME]
            differs = (
                (other > own if self.causal else other != own) & (own > ABSENT) & (other > ABSENT)
            )
            if (hidden := either(state.zeros, state.floor)) is not None:
                differs = differs & ~with_ndim(hidden, differs.ndim)
            if differs.any() and tag.history.pairer is not None:
                scramblers = (each.history.scrambler for each in (tag, state.tags[0]))
                return 1 << int(next((x for x in scramblers if x is not None), tag.history.pairer))
        return 0

    def _misplaced(self, tag: Tag, state: State) -> int:
        """Return the finding for an output whose elements lie at other positions than their own."""
        history, dim = tag.history, self._dim
        if dim is None or history.is_mixed or self.is_in_place(tag):
            return 0
        homes = tag.values[..., HOME]
        homes = homes[homes > ABSENT]
        is_in_order = len(tag.dims) <= 1 and bool((homes.diff() >= 0).all())
        has_room = self.count in (
            state.shape if history.scrambler is not None else state.shape[dim : dim + 1]
        )
        return self.blamed(history) if has_room or not is_in_order else 0

    def _limit(self, tag: Tag, state: State, *, is_only_clue: bool) -> Tensor:
        """Return the latest input position that each element of an output may depend on."""
        homes, ndim = tag.values[..., HOME], len(state.shape)
        dims = [*tag.dims]
        if (
            not dims
            and is_only_clue
            and self._dim is not None
            and state.shape[self._dim : self._dim + 1] == (self.count,)
        ):
            dims = [self._dim]
        if len(dims) != 1:
            return homes
        size = state.shape[dims[0]]
        indices = self.indices(dims[0], size, ndim)
        if size == self.count:
            return indices
        if not tag.history.is_mixed:
            return homes
        # A step of a shorter output stands for several of the input, and may see them all.
        ratio = self.count / size
        return (
            (indices + 1) * math.ceil(ratio) - 1
            if ratio >= 1.5
            else indices // max(1, round(1 / ratio))
        )

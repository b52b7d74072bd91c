"""Answer `Trace.mixing`: follow the positions through a run, and judge the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modflow.errors import ModflowError, TraceError
from modflow.options import check_flag
from modflow.positions import inputs
from modflow.positions.blame import HOME, LATEST, Blame
from modflow.positions.follower import Follower, Known
from modflow.positions.results import Mixing
from modflow.positions.states import ABSENT, State, Tag, either, indices, making_tags, with_ndim
from modflow.record import Shape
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
    if are_samples and subject.is_list_of_images(chosen):
        images = example.named[chosen]
        images = images * 2 if len(images) == 1 else images
        ask = partial(_Question, [chosen], None, (len(images),), causal)
        return _ask(subject, example.with_argument(chosen, images), ask)
    every = list(inputs.shapes_by_argument(example))
    followed = every if are_samples and name is None else [chosen]
    if shape[dim] > 1:
        return _ask(subject, example, partial(_Question, followed, dim, shape[: dim + 1], causal))
    if causal:
        raise ModflowError(
            f"{chosen} has the shape {shape}, and so only one position along dimension {dim}. Name "
            "the time dimension, as with dim=1 or --dim 1, and trace on a whole sequence."
        )
    try:
        ask = partial(_Question, followed, dim, (*shape[:dim], 2), causal)
        return _ask(subject, inputs.doubled(example, every, dim), ask)
    except TraceError as error:
        raise ModflowError(
            f"The trace has one position along dimension {dim} of {chosen}, and the model fails "
            f"with two: {str(error).splitlines()[0]} Trace it on an input with several."
        ) from error


def _ask(subject: inputs.Subject, example: Example, ask: Callable[[], _Question]) -> list[Mixing]:
    """Run the model, and return the places. If it draws a random number, try both extremes."""
    found: list[Mixing] = []
    for chance in (0.999, 0.0):
        follower = Follower(ask, chance)
        outcome = subject.follow(example, follower, lambda x, f=follower: not _answer(f, x))  # type: ignore[misc]
        if outcome.error:
            raise outcome.error
        found += [place for place in _answer(follower, outcome) if place not in found]
        if not follower.has_drawn:
            break
    return found


def _answer(follower: Follower, outcome: Outcome) -> list[Mixing]:
    """Return the findings that reach an output, with one for each module."""
    question = follower.question
    assert isinstance(question, _Question)
    with making_tags():
        outputs = [
            follower.known(node) for _, nodes in run_facts(outcome.graph).outputs for node in nodes
        ]
        findings = question.escapes | question.judge(outputs)
    if not any(known.is_reached for known in outputs) and not findings:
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
        sizes: The input's sizes up to that dimension, so that the last is the number of positions.
    """

    def __init__(self, names: Collection[str], dim: int | None, sizes: Shape, causal: bool) -> None:
        super().__init__(sizes[-1], causal=causal)
        self.names, self._dim, self._sizes, self._items = names, dim, sizes, 0

    def state_of_input(self, facts: InputFacts) -> State:
        shape, dim = facts.results[0].type.shape or (), self._dim
        if inputs.argument_of(facts.name, self.names) is None:
            return State(shape)
        if dim is None:
            self._items += 1
            return State(shape, (self.first_tag(torch.full((1,) * len(shape), self._items - 1.0)),))
        if shape[dim : dim + 1] != (self.count,):
            return State(shape)
        return State(shape, (self.first_tag(indices(dim, self.count, len(shape))),))

    def judge(self, outputs: list[Known]) -> int:
        """Return the findings that reach the outputs, with those that only the outputs show."""
        findings = reached = 0
        has_sequences = any(tag.dims for known in outputs for tag in known.state.tags)
        for known in outputs:
            reached |= known.findings
            findings |= self._crossed(known.state)
            if self.causal:
                findings |= self._leaks(known, has_sequences)
            elif known.state.tags:
                findings |= self._misplaced(known.state.tags[0], known.state)
        doubts = sum(1 << at for at, place in enumerate(self.places) if place.doubt)
        findings |= reached & doubts if self.causal else reached
        # Code asks for the size of what it selects all the time. That counts only where the
        # selected values themselves go unused, as in `len(x[mask])`.
        return findings & ~self.selections | self.measured_selections & ~reached

    def _leaks(self, known: Known, has_sequences: bool) -> int:
        """Return the findings through which an output sees positions after its own."""
        if not known.state.tags:
            return 0
        tag = known.state.tags[0]
        limits = self._limits(tag, known.state.shape)
        if limits is None:
            # Nothing says which step an element is for. A final state beside a sequence may see
            # everything, and any other output has the faults that were found on the way to it.
            is_final_state = has_sequences and not tag.dims
            suspects = sum(1 << at for at in tag.history.suspects)
            return 0 if is_final_state else known.findings | suspects
        sure, possible = (
            self.blamed(tag.history) * bool((tag.values[..., HOME] > limit).any())
            | known.findings * bool((tag.values[..., LATEST] > limit).any())
            for limit in limits
        )
        for at, place in enumerate([*self.places]):
            if (possible & ~sure) >> at & 1 and not place.doubt:
                doubt = "the output is longer than the input, and this leaks if it has a prefix"
                self.places.append(replace(place, doubt=doubt))
                sure |= 1 << (len(self.places) - 1)
        return sure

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
        """Return the finding for an output whose elements lie at other positions than their own.

        An output without a dimension of the input's size, such as a flattened one, passes if its
        elements are at least in order.
        """
        history, dim = tag.history, self._dim
        if dim is None or history.is_mixed or self.is_aligned(tag):
            return 0
        homes = tag.values[..., HOME]
        homes = homes[homes > ABSENT]
        is_in_order = len(tag.dims) <= 1 and bool((homes.diff() >= 0).all())
        has_dimension = self.count in (
            state.shape if history.scrambler is not None else state.shape[dim : dim + 1]
        )
        return self.blamed(history) if has_dimension or not is_in_order else 0

    def _limits(self, tag: Tag, shape: Shape) -> tuple[Tensor, Tensor] | None:
        """Return the latest input position that each element of an output may depend on.

        There are two such limits, a lenient and a strict one, which differ if the output may have a
        prefix or a suffix. The result is None if the output has no time dimension to judge by.
        """
        homes, dims = tag.values[..., HOME], [*tag.dims]
        if len(dims) != 1 and shape[: len(self._sizes)] == self._sizes:
            dims = [len(self._sizes) - 1]
        if len(dims) != 1:
            return None
        size = shape[dims[0]]
        steps = indices(dims[0], size, len(shape))
        if size == self.count:
            return steps, steps
        if not tag.history.is_mixed:
            return (homes, homes) if not tag.history.suspects else None
        ratio = self.count / size
        if ratio >= 1.5:  # A step of a strided output may see all the steps that it stands for.
            usual = homes.flatten().diff().nan_to_num(0, 0, 0).median() if homes.numel() > 1 else 0
            stride = min(math.ceil(ratio), max(int(usual), int(ratio)))
            return ((steps + 1) * stride - 1,) * 2
        if ratio <= 2 / 3:
            return (steps // round(1 / ratio),) * 2
        return steps, steps - max(size - self.count, 0)

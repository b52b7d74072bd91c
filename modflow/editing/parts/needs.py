"""Which nodes of a run some outputs need, when some results are given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import fx

from modflow.editing.parts.places import Place, Places
from modflow.errors import ModflowError
from modflow.tracing.dependencies import controls_a_branch, downstream, enclosing, sources, upstream
from modflow.tracing.facts import (
    Facts,
    InputFacts,
    ModuleCall,
    OpFacts,
    RunFacts,
    WeightFacts,
    facts_of,
)
from modflow.tracing.inputs.guesses import is_named_as_mask
from modflow.wording import some

_MOST_TRIED = 300  # calls on each side of a cut, in search of a better one


class Needs:
    """`nodes` are those that must be computed, and `calls` the calls in which any of them lies.

    Where the code of such a call reads values, it needs them as much as an output does.
    """

    def __init__(self, run: RunFacts, outputs: Sequence[Place], inputs: Sequence[Place]) -> None:
        self.nodes: set[fx.Node] = set()
        self.calls: set[ModuleCall] = set()
        self.reached: set[str] = set()  # the names of the inputs that are used
        self.steering: list[tuple[fx.Node, ModuleCall]] = []  # what Python read, and where
        self._position = run.positions
        self._given = {node: place for place in inputs for node in place.nodes}
        end = max(place.end for place in outputs)
        for place in inputs:
            self.calls.update(enclosing(place.call if place.op else place.call.parent))
        for place in outputs:
            self.calls.update(enclosing(place.call))
            self._add(place.nodes, place.end)
        reads = [
            (node, facts.call, at)
            for at, node in enumerate(run.nodes[:end])
            if controls_a_branch(facts := facts_of(node))
        ]
        reads += [
            (read.node, read.reader, read.position)
            for read in run.unrecorded.sizes_from_values
            if read.position < end
        ]
        while due := [read for read in reads if read[1] in self.calls]:
            reads = [read for read in reads if read[1] not in self.calls]
            for node, call, at in due:
                self.steering.append((node, call))
                self._add((node,), at)

    def _add(self, nodes: Iterable[fx.Node], read_at: int) -> None:
        pending = [(node, read_at) for node in nodes]
        while pending:
            node, at = pending.pop()
            place = self._given.get(node)
            if place is not None and at >= place.end:
                self.reached.add(place.name)
            elif node not in self.nodes:
                self.nodes.add(node)
                if node.op != "get_attr" and (call := facts_of(node).call) not in self.calls:
                    self.calls.update(enclosing(call))
                pending += [(each, self._position[node]) for each in sources(node)]


class Cuts:
    """Tells whether given results make a cut: no other activation from before them is needed."""

    def __init__(self, run: RunFacts, places: Places, outputs: Sequence[Place]) -> None:
        self._run, self._places, self._outputs = run, places, outputs

    def check(self, inputs: Sequence[Place], needs: Needs) -> None:
        wanted = some([repr(place.name) for place in self._outputs])
        for place in inputs:
            if place.name not in needs.reached:
                raise ModflowError(
                    f"{place.name!r} does not feed {wanted}, or does so only through another of "
                    "the inputs. Leave it out, or name a call that comes before."
                )
        skips = self._skips(inputs, needs)
        if not skips:
            return
        given = [place.name for place in inputs]
        skip = max(skips, key=self._run.positions.__getitem__)
        source = self._source_of(skip)
        is_data = any(type(facts_of(node)) is WeightFacts for node in upstream([skip]))
        what = repr(source.name) if is_data else f"random numbers of {facts_of(skip).call.scope}"
        advice = []
        if near := self._nearby(inputs):
            advice.append(f"Cut at {' or '.join(repr(place.name) for place in near)} instead.")
        if is_data and self._is_cut([*inputs, source]):
            advice.append(f"{'Or give' if near else 'Give'} both: inputs={[*given, source.name]}.")
        if len(self._run.outputs) > 1 and not self._outputs[0].call.index:
            advice.append(f"One result alone is named as '<output:{self._run.outputs[0][0]}>'.")
        raise ModflowError(
            f"Cutting at {some(list(map(repr, given)))} leaves out a skip: the way to {wanted} "
            f"also needs {what}, from before the cut. "
            + (" ".join(advice) or "No single call nearby is a cut; add the skips to inputs.")
        )

    @cached_property
    def _activations(self) -> set[fx.Node]:
        """What has brought data through a weight, or chance. Masks and positions are made again."""
        nodes = self._run.nodes
        data = downstream(nodes, is_data_input)
        weighted = downstream(nodes, lambda facts: type(facts) is WeightFacts)
        drawn = downstream(
            nodes, lambda facts: isinstance(facts, OpFacts) and facts.signature.draws
        )
        return data & weighted | drawn

    def _skips(self, inputs: Sequence[Place], needs: Needs) -> set[fx.Node]:
        before = upstream(node for place in inputs for node in place.nodes)
        return needs.nodes & before & self._activations

    def _is_cut(self, inputs: Sequence[Place]) -> bool:
        needs = Needs(self._run, self._outputs, inputs)
        return len(needs.reached) == len(inputs) and not self._skips(inputs, needs)

    def _source_of(self, skip: fx.Node) -> Place:
        """The outermost call that returns a skip, or else the last that ended before it."""
        at, calls = self._run.positions[skip], self._candidates
        returning = next((call for call in calls if skip in call.returned), None)
        earlier = (call for call in calls if call.end <= at + 1)
        call = returning or max(earlier, key=lambda call: call.end, default=facts_of(skip).call)
        return self._places.of_call(call)

    @cached_property
    def _candidates(self) -> list[ModuleCall]:
        return [call for call in self._run.calls if call.site.path and call.returned]

    def _nearby(self, inputs: Sequence[Place]) -> list[Place]:
        """The nearest single call on each side that is a cut."""
        at, last = max(p.end for p in inputs), max(p.end for p in self._outputs)
        calls = [call for call in self._candidates if call.end < last]
        calls = [call for call in calls if not self._activations.isdisjoint(call.returned)]
        calls.sort(key=lambda call: abs(call.end - at))
        found = []
        for side in ([c for c in calls if c.end < at], [c for c in calls if c.end >= at]):
            places = map(self._places.of_call, side[:_MOST_TRIED])
            found += [next((place for place in places if self._is_cut([place])), None)]
        return [place for place in found if place]


def is_data_input(facts: Facts) -> bool:
    if not isinstance(facts, InputFacts):
        return False
    return facts.results[0].dtype is not torch.bool and not is_named_as_mask(facts.name)

"""Checks that a tail's inputs form a cut, and suggests better inputs if they do not.

The inputs form a *cut* if the outputs need no other activation from before them. In

    y = self.a(x)
    return self.c(self.b(y) + y)

`a` is a cut for `c`. `b` is none, because the skip connection carries `y` past it. The error for
`inputs="b"` therefore suggests `inputs="a"`, or both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from torch import fx

from modflow.editing.parts.needs import Needs, is_a_draw, is_data_input
from modflow.editing.parts.places import Place, Places
from modflow.errors import ModflowError
from modflow.tracing.dependencies import downstream, upstream
from modflow.tracing.facts import (
    CustomFunctionFacts,
    ModuleCall,
    RunFacts,
    WeightFacts,
    facts_of,
)
from modflow.wording import some

_MAX_CALLS_TRIED = 300  # on each side of the user's inputs, in search of a cut to suggest


class Cuts:
    """Tests sets of inputs for being a cut before these outputs."""

    def __init__(self, run: RunFacts, places: Places, outputs: Sequence[Place]) -> None:
        self._run, self._places, self._outputs = run, places, outputs

    def check(self, inputs: Sequence[Place], needs: Needs) -> None:
        """Raise unless every input is used, and the inputs together form a cut."""
        for place in inputs:
            if place.name not in needs.used_inputs:
                raise ModflowError(
                    f"{place.name!r} does not feed {_quoted(self._outputs)}, or does so only "
                    "through another of the inputs. Remove it from inputs, or name an earlier call."
                )
        if skips := self._skip_connections(inputs, needs):
            latest = max(skips, key=self._run.positions.__getitem__)
            if self._is_operand_of_a_function_around(inputs, latest, needs):
                raise ModflowError(
                    f"The cut at {_quoted(inputs)} lies inside an activation checkpoint or an "
                    "autograd.Function, whose gradient needs the tensors from before it. Cut "
                    "outside of it, or turn checkpointing off and trace again."
                )
            if latest not in upstream(self._output_nodes, self._until(inputs)) and (
                read := next((x for x, _ in needs.python_reads if latest in upstream([x])), None)
            ):
                line = getattr(facts_of(read), "line", facts_of(read).call.scope)
                raise ModflowError(
                    f"Cutting at {_quoted(inputs)} leaves out values that the code at {line} reads "
                    "into Python, and may branch on. If it only logs them, remove that line or its "
                    "hook, and trace again. Otherwise cut before it."
                )
            raise ModflowError(self._explain_skip(inputs, latest))

    @property
    def _output_nodes(self) -> list[fx.Node]:
        return [node for place in self._outputs for node in place.nodes]

    @staticmethod
    def _until(inputs: Sequence[Place]) -> Callable[[fx.Node], Sequence[fx.Node]]:
        """Return a step for `upstream` that does not go past the results of these inputs."""
        given = {node for place in inputs for node in place.nodes}
        return lambda node: () if node in given else facts_of(node).sources

    def _is_operand_of_a_function_around(
        self, inputs: Sequence[Place], skip: fx.Node, needs: Needs
    ) -> bool:
        """Tell whether a skip is the operand of an `autograd.Function` that encloses an input."""
        given = {node for place in inputs for node in place.nodes}
        return any(
            skip in facts.inputs and not given.isdisjoint(upstream(facts.reads))
            for facts in map(facts_of, needs.nodes)
            if isinstance(facts, CustomFunctionFacts)
        )

    def _explain_skip(self, inputs: Sequence[Place], skip: fx.Node) -> str:
        """Return the error message for an activation that bypasses the inputs, with advice."""
        source = self._place_of(skip)
        has_weights = any(type(facts_of(node)) is WeightFacts for node in upstream([skip]))
        scope = facts_of(skip).call.scope
        needed = repr(source.name) if has_weights else f"random numbers of {scope}"
        if has_weights and skip not in source.nodes:
            needed = f"a tensor that {scope} computes after {needed}"
        advice = []
        if near := self._nearest_cuts(inputs):
            advice.append(f"Cut at {' or '.join(repr(place.name) for place in near)} instead.")
        if has_weights and self._is_cut([*inputs, source]):
            names = [place.name for place in (*inputs, source)]
            advice.append(f"{'Or give' if near else 'Give'} both: inputs={names}.")
        if len(self._run.outputs) > 1 and not self._outputs[0].call.index:
            label = self._run.outputs[0][0]
            advice.append(f"If you need only one result, name it, as in '<output:{label}>'.")
        return (
            f"Cutting at {_quoted(inputs)} leaves out a skip: the way to {_quoted(self._outputs)} "
            f"also needs {needed}, from before the cut. "
            + (" ".join(advice) or "No single call nearby is a cut. Add each skip to inputs.")
        )

    @cached_property
    def _activations(self) -> set[fx.Node]:
        """The nodes that depend on both input data and a weight, or on randomness.

        Other nodes, such as masks and position ids, may bypass a cut: a tail computes them again.
        """
        nodes = self._run.nodes
        from_data = downstream(nodes, is_data_input)
        from_weights = downstream(nodes, lambda facts: type(facts) is WeightFacts)
        from_randomness = downstream(nodes, is_a_draw)
        return (from_data & from_weights) | from_randomness

    def _skip_connections(self, inputs: Sequence[Place], needs: Needs) -> set[fx.Node]:
        """Return the activations from before the inputs that are needed all the same."""
        before = upstream(node for place in inputs for node in place.nodes)
        return needs.nodes & before & self._activations

    def _is_cut(self, inputs: Sequence[Place]) -> bool:
        needs = Needs(self._run, self._outputs, inputs)
        return len(needs.used_inputs) == len(inputs) and not self._skip_connections(inputs, needs)

    def _place_of(self, node: fx.Node) -> Place:
        """Return the outermost call that returns a node, or else the last that ended before it."""
        position, calls = self._run.positions[node], self._nameable_calls
        returning = next((call for call in calls if node in call.returned), None)
        earlier = (call for call in calls if call.end <= position + 1)
        call = returning or max(earlier, key=lambda call: call.end, default=facts_of(node).call)
        return self._places.of_call(call)

    @cached_property
    def _nameable_calls(self) -> list[ModuleCall]:
        """The calls that could be inputs: those of registered submodules that return a tensor."""
        return [call for call in self._run.calls if call.site.path and call.returned]

    def _nearest_cuts(self, inputs: Sequence[Place]) -> list[Place]:
        """Return the nearest call before the inputs that is a cut by itself, and the one after."""
        position = max(place.end for place in inputs)
        end = max(place.end for place in self._outputs)
        calls = [
            call
            for call in self._nameable_calls
            if call.end < end and not self._activations.isdisjoint(call.returned)
        ]
        calls.sort(key=lambda call: abs(call.end - position))
        before = [call for call in calls if call.end < position]
        after = [call for call in calls if call.end >= position]
        found = []
        for side in (before, after):
            places = map(self._places.of_call, side[:_MAX_CALLS_TRIED])
            if cut := next((place for place in places if self._is_cut([place])), None):
                found.append(cut)
        return found


def _quoted(places: Sequence[Place]) -> str:
    return some([repr(place.name) for place in places])

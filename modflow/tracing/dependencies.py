"""Walks over a traced graph: what a node depends on, and what depends on it.

They follow `Facts.sources`, and so pass through the bodies of layers. For
`y = self.fc(x).view_as(z)`, the nodes upstream of `y` are the `linear` inside `fc`, its weights
and `x`. `z` is not among them, since only its shape is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import fx

from modflow.tracing.facts import (
    AliasFacts,
    Facts,
    LayerFacts,
    ModuleCall,
    ValueReadFacts,
    facts_of,
)


def sources(node: fx.Node) -> Sequence[fx.Node]:
    """Return the nodes whose values are needed to compute this node."""
    return facts_of(node).sources


def requirements(node: fx.Node) -> Sequence[fx.Node]:
    """Return the nodes that must have run before an interpreter can run this one.

    Besides its sources, these are the arguments from which it takes only a shape or a dtype. A
    layer's result needs only the part of the layer's body that made it.
    """
    facts = facts_of(node)
    if isinstance(facts, LayerFacts | AliasFacts) and facts.made_by is not None:
        return facts.sources
    return (*node.all_input_nodes, *facts.sources)


def upstream(
    nodes: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]] = sources
) -> set[fx.Node]:
    """Return these nodes and all that `step` leads to from them, directly or not."""
    found = set(pending := list(nodes))
    while pending:
        earlier = [each for each in step(pending.pop()) if each not in found]
        found.update(earlier)
        pending += earlier
    return found


def downstream(nodes: Iterable[fx.Node], is_start: Callable[[Facts], object]) -> set[fx.Node]:
    """Return the nodes for which `is_start` holds, and all that depend on one of those.

    `nodes` must be in execution order, as `RunFacts.nodes` is.
    """
    found: set[fx.Node] = set()
    for node in nodes:
        facts = facts_of(node)
        if is_start(facts) or not found.isdisjoint(facts.sources):
            found.add(node)
    return found


def controls_a_branch(facts: Facts) -> bool:
    """Tell whether Python read values here that may decide what the model does next."""
    return isinstance(facts, ValueReadFacts) and not facts.is_check


def enclosing(call: ModuleCall | None) -> Iterator[ModuleCall]:
    """Yield this call and the calls around it, from the inside out."""
    while call is not None:
        yield call
        call = call.parent

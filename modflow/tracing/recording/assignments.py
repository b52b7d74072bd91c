"""Finds the results that a run has put in the place of a parameter or a buffer.

    self.mean = 0.9 * self.mean + 0.1 * x.mean()

No op shows that assignment, but a part must compute the new mean for its next call.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from modflow.tracing import torch_compat
from modflow.tracing.facts import StateFacts, facts_of
from modflow.tracing.recording.dataflow import Dataflow


def assigned_nodes(
    attribute_nodes: Iterable[fx.Node], dataflow: Dataflow
) -> dict[fx.Node, StateFacts]:
    """Return those results' nodes, with what they replace. The model must not be restored yet."""
    found = {}
    for facts in map(facts_of, attribute_nodes):
        if isinstance(facts, StateFacts) and facts.holder:
            site, name = facts.holder
            for _, own_name, tensor in torch_compat.own_slots(site.module):
                if own_name == name and tensor is not facts.value:
                    value = dataflow.value(tensor)
                    found[value.node or value.memory.creator] = facts
    return {node: facts for node, facts in found.items() if node is not None}

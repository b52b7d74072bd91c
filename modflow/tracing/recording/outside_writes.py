"""Finding the writes of a run to tensors that the model does not own, such as a global cache."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from modflow.tracing import nested
from modflow.tracing.facts import ConstantFacts, facts_of
from modflow.tracing.modules.sites import Sites
from modflow.tracing.recording.dataflow import Dataflow
from modflow.tracing.torch_compat import storage_of


def scopes_with_outside_writes(
    attribute_nodes: Iterable[fx.Node], dataflow: Dataflow, sites: Sites
) -> list[str]:
    """Return the scope of each use of such a tensor, so that a note can name it.

    The write is rolled back after the trace, but related Python state, such as an `initialized`
    flag beside the cache, is not.
    """
    changed = [
        facts
        for facts in map(facts_of, attribute_nodes)
        if isinstance(facts, ConstantFacts) and facts.results
        if dataflow.value(facts.value).memory.was_changed
    ]
    if not changed:
        return []
    attributes = [vars(site.module) | {"forward": None} for site in sites.all]
    own = set(map(storage_of, nested.tensors_in(attributes)))
    return [facts.call.scope for facts in changed if storage_of(facts.value) not in own]

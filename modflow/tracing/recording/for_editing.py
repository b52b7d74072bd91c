"""What `extract` and `graph_module` need to know of a run, beyond its nodes.

Only `modflow.trace` collects this. `layer_graph` has no use for it.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from modflow.tracing import nested
from modflow.tracing.facts import ModuleCall
from modflow.tracing.modules.sites import Site
from modflow.tracing.modules.states import ModuleState, states_of
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import Dataflow
from modflow.tracing.recording.recorder import OpRecorder


class EditingRecorder:
    """Notes the state of each layer when it is called, and what each module call returns."""

    def __init__(self, builder: GraphBuilder, dataflow: Dataflow, recorder: OpRecorder) -> None:
        self._nodes, self._dataflow, self._recorder = builder.all_nodes, dataflow, recorder
        recorder.watches_autocast = True
        self._states: dict[Site, dict[int, ModuleState]] = {}

    def before_layer(self, site: Site) -> dict[int, ModuleState]:
        """Return the state that a layer had at its first call.

        Its caller may have set attributes on it, which a graph module must reproduce although the
        trace undoes them. If they differ at a later call, no single copy of the layer will do.
        """
        self._recorder.note_autocast()
        states = self._states.get(site)
        if states is None:
            states = self._states[site] = states_of(site.module)
        elif id(site.module) in states and states[id(site.module)].differs_from(site.module):
            self._recorder.unrecorded.has_state = True
        return states

    def after_module(self, call: ModuleCall, result: Any) -> None:
        """Fill in `call.returned` and `call.end`."""
        returned: list[fx.Node | None] = []
        for value in map(self._dataflow.value, nested.tensors_in(result)):
            returned += (value.node or value.memory.creator, *value.memory.writes[value.seen :])
        call.returned, call.end = list(filter(None, returned)), len(self._nodes)
        if call.site.role == "layer" and nested.has_numbers(result):
            self._recorder.unrecorded.reads_sizes = True  # The numbers may be sizes.

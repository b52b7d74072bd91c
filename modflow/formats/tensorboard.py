"""Write a graph to TensorBoard's graph dashboard (`LayerGraph.to_tensorboard`).

The dashboard reads a `GraphDef` message. Each node of the graph becomes one of its nodes, with the
layer's class as the op.
"""

from __future__ import annotations

import re
from typing import Any

import networkx as nx

from modflow.errors import ModflowError, import_extra
from modflow.record import Ids
from modflow.wording import printable

_GRAPH_VERSION = 22  # The producer version that torch's own graph writer declares.
# The dashboard takes an op that matches this for a constant, a summary or a no-op of TensorFlow's,
# and draws it beside the graph. The match is the first letter of the word that it looks for.
_SPECIAL_OP = re.compile(r"C(?=onst)|S(?=ummary$)|^N(?=oOp$)")


def write(graph: nx.DiGraph[str], writer: Any) -> None:
    """Add the graph to the event file of an open `SummaryWriter`, and flush the writer."""
    events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", "to_tensorboard")
    graphs = import_extra("tensorboard.compat.proto.graph_pb2", "tensorboard", "to_tensorboard")
    file_writer = getattr(writer, "file_writer", None)
    if file_writer is None:
        raise ModflowError(
            "to_tensorboard takes a torch.utils.tensorboard.SummaryWriter that is still open, "
            f"not {writer!r}."
        )
    names = _tensorboard_names(graph)
    definition = graphs.GraphDef()
    definition.versions.producer = _GRAPH_VERSION
    for node, facts in graph.nodes(data=True):
        sources = [names[source] for source in graph.pred[node]]
        # A word joiner hides the word from the dashboard, and is invisible.
        op = _SPECIAL_OP.sub("\\g<0>\N{WORD JOINER}", printable(facts.get("type")))
        entry = definition.node.add(name=names[node], op=op, input=sources)
        for shape in facts.get("out_shapes", ()):
            dimensions = entry.attr["_output_shapes"].list.shape.add().dim
            for size in shape:
                dimensions.add(size=size)
        entry.attr["params"].i = facts.get("params", 0)
        entry.attr["config"].s = printable(facts.get("config", "")).encode()
        entry.attr["ops"].s = printable(", ".join(facts.get("ops", ()))).encode()
    file_writer.add_event(events.Event(graph_def=definition.SerializeToString()))
    writer.flush()


def _tensorboard_names(graph: nx.DiGraph[str]) -> dict[str, str]:
    """Map each node to a unique name that nests as the modules do, as in `ResNet/layer1/0/conv1`.

    TensorBoard nests by "/", and gives ":" and "^" a meaning in the names of a node's inputs.
    Inside a module's name, these characters become "_".
    """
    unique, names = Ids(), {}
    for node, facts in graph.nodes(data=True):
        scope = facts.get("scope", graph.name)
        if facts.get("path"):
            parts = str(node).split(".")
        else:
            parts = [*([] if scope == graph.name else scope.split(".")), str(node)]
        name = "/".join(re.sub(r"[/:^]", "_", printable(part)) for part in (graph.name, *parts))
        number = unique.next(name)[1]
        names[node] = name if number == 1 else f"{name}({number})"
    return names

"""A module that repeats a traced run."""

from __future__ import annotations

import keyword
import re
from typing import Any

from torch import fx, nn

from modflow.errors import ModflowError
from modflow.tracing.facts import BODY, KEY, RUN, Facts
from modflow.tracing.replay import unavailable

_RESERVED = frozenset({*dir(fx.GraphModule), *vars(nn.Module()), "meta"})


def graph_module(traced: fx.Graph, targets: dict[str, Any]) -> fx.GraphModule:
    """`targets` has what each `get_attr` and `call_module` stands for."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    names = {target: _safe_name(target, position) for position, target in enumerate(targets)}
    for node in traced.nodes:
        facts: Facts | None = node.meta.get(KEY)  # the user may have added nodes
        if _is_escape(node) or (
            node.users and all(map(_is_escape, node.users)) and node.target is unavailable
        ):
            continue
        if facts and facts.role == "hidden":
            raise ModflowError(
                f"This trace cannot be replayed: in {facts.call.scope}, {facts.name}. "
                "Its graph is still right."
            )
        copied = copies[node] = graph.node_copy(node, copies.__getitem__)
        copied.meta = {key: item for key, item in node.meta.items() if key not in (KEY, BODY, RUN)}
        if node.op in ("get_attr", "call_module"):
            copied.target = names[node.target]
    return fx.GraphModule({names[target]: held for target, held in targets.items()}, graph)


def collect_targets(graph: fx.Graph) -> dict[str, Any]:
    """What the nodes' targets stand for. Two tensors that had one name get a target each."""
    targets: dict[str, Any] = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            held = node.meta[KEY].held
            if targets.setdefault(node.target, held) is not held:
                node.target = f"<{node.name}>"
                targets[node.target] = held
    return targets


def _is_escape(node: fx.Node) -> bool:
    """What Python did with such a value is fixed in the graph, so a replay need not read it."""
    return KEY in node.meta and node.meta[KEY].role == "escape"


def _safe_name(target: str, position: int) -> str:
    """fx writes targets into source code, where a keyword or a quote would break."""
    is_safe = all(
        (part.isidentifier() or part.isdecimal())
        and not keyword.iskeyword(part)
        and not part.startswith("__")
        and part not in _RESERVED
        for part in target.split(".")
    )
    return target if is_safe else f"_{position}_{re.sub(r'[^a-zA-Z0-9]', '_', target)}"

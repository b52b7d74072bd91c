"""From a traced graph to a module that repeats it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Container
from typing import Any

from torch import fx, nn

from modflow.editing import copying
from modflow.editing.replays import program
from modflow.editing.replays.guard import Guard, traced_conditions
from modflow.editing.replays.module import Basis, Fallback, Replay, first_weight
from modflow.errors import ModflowError
from modflow.options import Limits
from modflow.tracing import torch_compat
from modflow.tracing.facts import (
    BODY,
    KEY,
    RUN,
    AttributeFacts,
    Facts,
    LayerFacts,
    OpaqueFacts,
    OpFacts,
    RunFacts,
    StateFacts,
    ValueReadFacts,
)
from modflow.tracing.inputs.example import Example
from modflow.tracing.modules.layers import walk

_RESERVED = frozenset({*dir(Replay), *vars(nn.Module()), *Replay.__annotations__, "meta"})


class Unedited:
    """What a replay needs to know of a trace from before the user can change it or its input."""

    def __init__(self, graph: fx.Graph, example: Example) -> None:
        self.conditions = traced_conditions(example)
        self._traced = _contents(graph)
        self.targets = _collect_targets(graph)
        self._contents = _contents(graph)

    def is_same(self, graph: fx.Graph) -> bool:
        now = _contents(graph)
        return len(now) == len(self._contents) and all(
            first is second
            for new, old in zip(now, self._contents, strict=True)
            for first, second in zip(new, old, strict=True)
        )

    def digest(self) -> str:
        return program.digest(program.instruction(*parts) for parts in self._traced)


def graph_module(
    traced: fx.Graph, unedited: Unedited, run: RunFacts, example: Example, limits: Limits
) -> fx.GraphModule:
    names = {target: _safe_name(target, at) for at, target in enumerate(unedited.targets)}
    graph, root = _runnable(traced, names), run.model
    copying.check_is_loaded(root, "graph_module")
    copier = copying.ModelCopier()
    fallback = Fallback(copier.copy(root), example.method, [])
    if run.mode is not None:
        copying.set_training(fallback.model, run.mode == "train")
    held = {
        names[target]: _linked(facts, names[target], copier, fallback)
        for target, facts in unedited.targets.items()
    }
    replay = Replay(held, graph)
    layers = {
        id(part) for item in held.values() if isinstance(item, nn.Module) for part in walk(item)
    }
    for module in walk(replay):
        if id(module) not in layers:
            module.training = fallback.model.training
    modes = {module.training for module in walk(fallback.model)}
    basis = Basis(
        Guard.of(run, unedited.conditions),
        list(example.named),
        len(example.args),
        frozenset(
            module.path
            for module in run.modules
            if module.role == "layer" and module.path is not None
        ),
        {name: limit for name, limit in vars(limits).items() if limit is not None},
        unedited.digest(),
        replay.code if unedited.is_same(traced) else None,
        first_weight(replay),
        run.mode == "train" if run.mode else modes.pop() if len(modes) == 1 else None,
    )
    replay._attach(basis, None if copying.uses_originals(root) else fallback)
    return replay


def _runnable(traced: fx.Graph, names: dict[str, str]) -> fx.Graph:
    graph = fx.Graph()
    copied: dict[fx.Node, fx.Node] = {}
    lacking: dict[
        fx.Node, OpaqueFacts
    ] = {}  # what cannot be computed, and the hidden node behind it
    for node in traced.nodes:
        facts: Facts | None = node.meta.get(KEY)  # the user may have added nodes
        if isinstance(facts, ValueReadFacts):
            continue  # What Python did with the value is fixed in the graph. The guard checks it.
        cause = next((lacking[each] for each in node.all_input_nodes if each in lacking), None)
        if cause := cause or (facts if isinstance(facts, OpaqueFacts) else None):
            if _has_effects(node, facts, lacking):
                raise ModflowError(
                    f"This trace cannot be replayed: in {cause.call.scope}, {cause.reason}. "
                    "Its graph is still right, and extract('<output>') gives a module that runs."
                )
            lacking[node] = cause
            continue
        new = copied[node] = graph.node_copy(node, copied.__getitem__)
        new.meta = {key: item for key, item in node.meta.items() if key not in (KEY, BODY, RUN)}
        if node.op in ("get_attr", "call_module"):
            new.target = names[node.target]
    return graph


def _has_effects(node: fx.Node, facts: Facts | None, lacking: Container[fx.Node]) -> bool:
    if facts is None or node.op in ("output", "call_module"):
        return True
    if not isinstance(facts, OpFacts):
        return False
    return any(facts.operands[at] not in lacking for at in facts.signature.written)


def _linked(facts: Facts, path: str, copier: copying.ModelCopier, fallback: Fallback) -> Any:
    """What the replay holds at this path. The fallback is told where it holds the same."""
    if isinstance(facts, AttributeFacts):
        if isinstance(facts, StateFacts) and facts.holder:
            site, name = facts.holder
            for table, own, _ in torch_compat.own_slots(copier.copy(site.module)):
                fallback.links += [(path, table, name)] if own == name else []
        return facts.value
    assert isinstance(facts, LayerFacts) and facts.states is not None
    site = facts.call.site
    layer = copier.copy(site.module)
    parts = [(state, copier.copy(state.module)) for state in facts.states.values()]
    is_plain = all(
        state.has_the_hooks_of(part) and not state.differs_from(part) for state, part in parts
    )
    if is_plain and site.path is not None:
        if site.parent:
            children = getattr(copier.copy(site.parent.module), torch_compat.CHILDREN)
            fallback.links.append((path, children, site.path.rpartition(".")[2]))
        return layer
    # The ops of its hooks are in the graph, so the replay needs a layer without them.
    for inner, part in nn.Module.named_modules(layer, prefix=path):
        fallback.links += [
            (f"{inner}.{name}", table, name) for table, name, _ in torch_compat.own_slots(part)
        ]
    return copying.ModelCopier(states=facts.states).copy(site.module)


def _contents(graph: fx.Graph) -> list[tuple[Any, ...]]:
    return [(node, node.target, node.args, node.kwargs) for node in graph.nodes]


def _collect_targets(graph: fx.Graph) -> dict[str, Facts]:
    """What the nodes' targets stand for. Two tensors that had one name get a target each."""
    targets: dict[str, Facts] = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            facts = node.meta[KEY]
            if _referent(targets.setdefault(node.target, facts)) is not _referent(facts):
                node.target = f"<{node.name}>"
                targets[node.target] = facts
    return targets


def _referent(facts: Facts) -> object:
    """Return the object that a `get_attr` or `call_module` node stands for."""
    return facts.value if isinstance(facts, AttributeFacts) else facts.call.site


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

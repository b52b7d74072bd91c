"""Builds a replay from a traced graph, which the user may have edited.

The traced graph is copied without the nodes that cannot run. The layers and tensors that its nodes
name are taken from a copy of the model, and that copy becomes the replay's fallback.

The model may have been changed since the trace, so it is traced again first (see `retracing.py`).
If that gives another graph, an unedited graph is replaced with it. An edited one is kept, and if
the model was changed, its guard objects to every call.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx, nn

from modflow.editing import copying, models, sharing
from modflow.editing.replays import program
from modflow.editing.replays.fallback import Fallback
from modflow.editing.replays.guard import Guard, layouts_of, traced_conditions
from modflow.editing.replays.module import Basis, Replay, modes_of, weight_dtype_and_device
from modflow.editing.replays.retracing import Retraced, retrace
from modflow.editing.sparing import sparing_stores
from modflow.editing.targets import safe_name
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.attempts import Outcome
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
    run_facts,
)
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.public_meta import add_public_meta
from modflow.undo import UndoLog

# A layer or a tensor under one of these names would clash with an attribute of the replay.
_RESERVED_NAMES = frozenset({*dir(Replay), *vars(nn.Module()), *Replay.__annotations__, "meta"})


class Unedited:
    """A snapshot of a trace, taken before the user can edit its graph or modify its input.

    Attributes:
        outcome: The trace itself.
        conditions: Those of the traced call, for the guard.
        targets: For each `node.target` that names a layer or a tensor, the `Facts` of its node.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, graph = outcome, outcome.graph
        self.conditions = traced_conditions(outcome.example)
        self._model = Snapshot(UndoLog())  # It is only compared, and never restored.
        self._model.keep_modules(walk(run_facts(graph).model))
        self._as_traced = _contents(graph)
        self.targets = _collect_targets(graph)  # This may rename targets.
        self._as_handed_out = _contents(graph)

    def is_same(self, graph: fx.Graph) -> bool:
        """Tell whether the graph is still unedited. fx replaces a node's `args` on any edit."""
        now = _contents(graph)
        return len(now) == len(self._as_handed_out) and all(
            first is second
            for new, old in zip(now, self._as_handed_out, strict=True)
            for first, second in zip(new, old, strict=True)
        )

    def model_has_changed(self) -> bool:
        return self._model.has_changed()

    def digest(self) -> str:
        """Return the hash of the graph as the tracer made it, to compare a later trace with."""
        return program.digest(program.instruction(*parts) for parts in self._as_traced)


def graph_module(traced: fx.Graph, first: Unedited) -> fx.GraphModule:
    """Return a replay of the graph `traced` as it is now, with any edits."""
    root, example = run_facts(first.outcome.graph).model, first.outcome.example
    models.check_is_loaded(root, "graph_module")
    is_edited = not first.is_same(traced)
    again = sparing_stores(
        root, partial(retrace, first.outcome, first.digest(), first.conditions.autocast)
    )
    unedited, is_current = _latest_trace(first, again, is_edited=is_edited)
    if unedited is not first and again.digest != first.digest():
        traced = again.outcome.graph
        add_public_meta(run_facts(traced))
    run = run_facts(unedited.outcome.graph)

    names = {
        target: safe_name(target, at, _RESERVED_NAMES) for at, target in enumerate(unedited.targets)
    }
    graph = _runnable_copy(traced, names)
    copier = copying.ModelCopier(share_weights=True)
    fallback = Fallback(model=copier.copy(root), method=example.method, links=[])
    if run.mode is not None:
        models.set_training(fallback.model, run.mode == "train")
    held = {
        names[target]: _link_target(facts, names[target], copier, fallback)
        for target, facts in unedited.targets.items()
    }
    replay = Replay(held, graph)
    _set_container_modes(replay, held.values(), training=fallback.model.training)
    copies = map(copier.copy_of, copier.reach.modules)
    sharing.protect([*copies, *list(walk(replay))[1:]], copier.weight_holders)
    sharing.lend(replay.parameters())

    with_reads = partial(_runnable_copy, unedited.outcome.graph, names, keep_reads=True)
    guard = Guard.of(run, unedited.conditions, example, with_reads)
    guard.controls_gradients |= again.controls_gradients
    guard.grad_modes = again.grad_modes
    if not is_current:
        guard.obstacle, guard.late_checks = "the model no longer gives the traced graph", None
    basis = Basis(
        guard=guard,
        names=list(example.named),
        positional=len(example.args),
        layers=frozenset(
            module.path
            for module in run.modules
            if module.role == "layer" and module.path is not None
        ),
        limits={
            name: limit
            for name, limit in vars(first.outcome.options.limits).items()
            if limit is not None
        },
        digest=unedited.digest(),
        code=None if is_edited else replay.code,
        weights=weight_dtype_and_device(replay),
        mode=_traced_training_flag(run, fallback.model),
        modes=modes_of(replay),
        weight_layouts=None if guard.layouts is None else layouts_of(list(replay.parameters())),
    )
    replay._attach(basis, None if models.uses_originals(root) else fallback)
    replay._buffer_links = sharing.BufferLinks(root, [replay, fallback.model])
    return replay


def _latest_trace(first: Unedited, again: Retraced, *, is_edited: bool) -> tuple[Unedited, bool]:
    """Return the trace to take layers and checks from, and whether it holds for the model now."""
    if again.digest is None:
        return first, False
    if again.digest == first.digest() or not is_edited:
        latest = Unedited(again.outcome)
        latest.conditions = replace(latest.conditions, autocast=first.conditions.autocast)
        return latest, True
    # An unchanged model has found something outside it changed, such as a cache that the first
    # trace filled. The first graph is then as good as the new one, unless every run differs.
    has_state = run_facts(again.outcome.graph).unrecorded.has_state
    return first, not (has_state or first.model_has_changed())


def _set_container_modes(replay: Replay, held: Iterable[Any], *, training: bool) -> None:
    """Set the mode of the replay, and of the containers that fx made for the paths of `held`."""
    layers = {id(module) for item in held if isinstance(item, nn.Module) for module in walk(item)}
    for module in walk(replay):
        if id(module) not in layers:
            module.training = training


def _traced_training_flag(run: RunFacts, model: nn.Module) -> bool | None:
    """Tell whether the trace ran in train mode. Returns None if the modules' modes were mixed."""
    if run.mode:
        return run.mode == "train"
    flags = {module.training for module in walk(model)}
    return flags.pop() if len(flags) == 1 else None


def _runnable_copy(
    traced: fx.Graph, names: dict[str, str], *, keep_reads: bool = False
) -> fx.Graph:
    """Return a copy of a graph that can run, with its targets renamed by `names`.

    Value reads are dropped unless `keep_reads` is set. So are nodes that depend on a value which fx
    cannot compute (see `OpaqueFacts`). If such a node is indispensable, this raises.
    """
    graph = fx.Graph()
    copied: dict[fx.Node, fx.Node] = {}
    uncomputable: dict[fx.Node, OpaqueFacts] = {}  # each with the opaque value that it depends on
    for node in traced.nodes:
        facts: Facts | None = node.meta.get(KEY)  # A node that the user added has none.
        if isinstance(facts, ValueReadFacts) and not keep_reads:
            continue  # The traced answer is baked into the graph, and the guard checks it.
        cause = next(
            (uncomputable[each] for each in node.all_input_nodes if each in uncomputable), None
        )
        if cause := cause or (facts if isinstance(facts, OpaqueFacts) else None):
            if _is_indispensable(node, facts, uncomputable):
                raise ModflowError(
                    f"This trace cannot be replayed: in {cause.call.scope}, {cause.reason}. "
                    "The layer graph is not affected. For a module that runs, use "
                    "extract('<output>')."
                )
            uncomputable[node] = cause
            continue
        new = copied[node] = graph.node_copy(node, copied.__getitem__)
        new.meta = {key: item for key, item in node.meta.items() if key not in (KEY, BODY, RUN)}
        if node.op in ("get_attr", "call_module"):
            new.target = names[node.target]
    return graph


def _is_indispensable(node: fx.Node, facts: Facts | None, uncomputable: Container[fx.Node]) -> bool:
    """Tell whether dropping a node could change the result, even if no other node uses it.

    That holds for the output, a layer, a node that the user added, and an in-place write to a
    tensor that stays in the graph.
    """
    if facts is None or node.op in ("output", "call_module"):
        return True
    if not isinstance(facts, OpFacts):
        return False
    return any(facts.operands[at] not in uncomputable for at in facts.signature.written)


def _link_target(facts: Facts, path: str, copier: copying.ModelCopier, fallback: Fallback) -> Any:
    """Return the layer or value for the replay to hold at `path`, and add its `Fallback.links`."""
    if isinstance(facts, AttributeFacts):
        if isinstance(facts, StateFacts) and facts.holder:
            site, name = facts.holder
            holder = copier.copy_of(site.module)
            for table, own, _ in (
                torch_compat.own_slots(holder) if holder is not site.module else ()
            ):
                if own == name:
                    fallback.links.append((path, table, name))
        return copier.copy_of(facts.value)
    assert isinstance(facts, LayerFacts) and facts.states is not None
    site = facts.call.site
    layer = copier.copy_of(site.module)
    is_in_copy = layer is not site.module
    inner = [(state, copier.copy_of(state.module)) for state in facts.states.values()]
    is_as_traced = is_in_copy and all(
        state.has_the_hooks_of(each) and not state.differs_from(each, copier.copy_of)
        for state, each in inner
    )
    if is_as_traced and site.path is not None:
        if site.parent:
            children = getattr(copier.copy_of(site.parent.module), torch_compat.CHILDREN)
            fallback.links.append((path, children, site.path.rpartition(".")[2]))
        return layer
    # The replay needs its own copy of the layer, as it was when it was called, and without the
    # hooks whose ops are in the graph already. Only the tensors are then linked.
    for prefix, each in nn.Module.named_modules(layer, prefix=path) if is_in_copy else ():
        fallback.links += [
            (f"{prefix}.{name}", table, name) for table, name, _ in torch_compat.own_slots(each)
        ]
    return copying.ModelCopier(share_weights=True, states=facts.states).copy(site.module)


def _contents(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """Return each node with the fields that an edit may change."""
    return [(node, node.target, node.args, node.kwargs) for node in graph.nodes]


def _collect_targets(graph: fx.Graph) -> dict[str, Facts]:
    """Return the facts for each target of a `get_attr` or `call_module` node.

    If two objects went by one name during the run, the later one's nodes get new targets.
    """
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

"""What the tracer keeps in the `meta` of its fx nodes. Together it is the whole run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from modflow.record import Module, Shape, TensorType, Weight
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops import Signature

KEY = "modflow"  # of a node's `Facts`
BODY = "body"  # of the graph of what ran inside a layer
RUN = "run"  # of the `RunFacts`, in the output node


@dataclass(slots=True, eq=False)
class TensorSpec:
    """All about a tensor but its values. Within a trace, equal specs are one object."""

    type: TensorType
    stride: tuple[int, ...] | None = None  # None unless it is an ordinary dense tensor
    dtype: torch.dtype | None = None
    nbytes: int = 0
    is_floating: bool = True


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module. The modules inside a layer get none."""

    index: int
    site: Site
    parent: ModuleCall | None
    scope: str  # the path of the innermost registered module; the root goes by its class
    inputs: Sequence[TensorSpec] = ()
    results: Sequence[TensorSpec] = ()
    # These are kept only for a `Trace`.
    returned: Sequence[fx.Node] = ()  # all that made or wrote to what it returned
    end: int = 0  # how many of `RunFacts.nodes` there were when it returned


@dataclass(slots=True, eq=False)
class Facts:
    """What a node is, beyond what fx needs to run it. Its `role` is one of:

    - "input", "output", "layer", "op": the nodes that views are made of.
    - "weight", "buffer", "constant": a `get_attr` of something that was there before the run.
    - "escape": an op that hands values to Python, such as `item`.
    - "function": a result of a custom `autograd.Function`, whose `operands` are its inputs.
    - "hidden": a tensor that was not returned by a call, but kept on `self` or made without an op.
    - "alias": anything that only passes on what it reads, such as picking from a tuple.
    """

    role: str
    call: ModuleCall  # a layer's own call; for anything else, the call that it happened in
    # The nodes whose values flow into this one, which may lie in another body. Edges come from
    # these and not from `args`, which also hold what is only asked for its shape.
    reads: Sequence[fx.Node] = ()
    results: Sequence[TensorSpec] = ()
    signature: Signature | None = None
    operands: Sequence[fx.Node] = ()  # an op's tensors, in order
    operand_specs: Sequence[TensorSpec] = ()
    grad_enabled: bool = True
    sized_by_values: bool = False
    name: str = ""  # of an input; for an escape, its line
    is_check: bool = False  # an escape that can only make the run fail or warn
    slot: int = 0  # which of several results it picks
    made_by: fx.Node | None = None  # for a layer's result, its node in the body
    held: Any = None  # what a `get_attr` or `call_module` stands for, or an escape gave
    holder: tuple[Site, str] | None = None  # the module and the name of a weight or buffer
    row: int = 0  # a weight's or buffer's place in `RunFacts`


@dataclass
class Failure:
    """An exception, with the call and the op in which it was raised."""

    error: BaseException
    call: ModuleCall
    suspects: Sequence[fx.Node] = ()  # the tensors of the op, or else those of the call
    index_bound: int | None = None  # if the one suspect is an index that reached this


@dataclass
class Unrecorded:
    """What the run did, outside its layers, that no node repeats."""

    reads_sizes: bool = False
    switches_autocast: bool = False
    steers_gradients: bool = False
    has_state: bool = False  # it changed Python objects, or drew random numbers in Python
    # Sizes that depend on values, in layers too: the tensor, the reader, and the nodes until then.
    sizes_from_values: list[tuple[fx.Node, ModuleCall, int]] = field(default_factory=list)


@dataclass
class RunFacts:
    """What holds for the run as a whole."""

    runner: str
    mode: str | None
    modules: list[Module]
    weights: list[Weight]
    buffers: list[Weight]
    calls: list[ModuleCall]
    notes: list[str]
    # Each of the model's results: its label, and the nodes of its tensors.
    outputs: list[tuple[str, list[fx.Node]]] = field(default_factory=list)
    failure: Failure | None = None  # what ended the run early
    nodes: Sequence[fx.Node] = ()  # as `all_nodes` gave them before any edit
    unrecorded: Unrecorded = field(default_factory=Unrecorded)


def facts_of(node: fx.Node) -> Facts:
    return node.meta[KEY]  # type: ignore[no-any-return]


def run_facts(graph: fx.Graph) -> RunFacts:
    return next(iter(reversed(graph.nodes))).meta[RUN]  # type: ignore[no-any-return]


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes in execution order, with each layer's body just before the layer."""
    for node in graph.nodes:
        if BODY in node.meta:
            yield from node.meta[BODY].nodes
        yield node


def shapes_of(specs: Iterable[TensorSpec]) -> tuple[Shape, ...]:
    """Proxies and ragged tensors have no shape, and are left out."""
    return tuple([shape for spec in specs if (shape := spec.type.shape) is not None])


def dtypes_of(specs: Iterable[TensorSpec]) -> tuple[str, ...]:
    """One for each of `shapes_of`."""
    return tuple([spec.type.dtype or "" for spec in specs if spec.type.shape is not None])


def add_public_meta(graph: fx.Graph) -> None:
    """Spell out the facts that `Trace.graph` documents. Lowering has no need of them."""
    stacks: dict[ModuleCall | None, dict[str, tuple[str, type]]] = {None: {}}
    for call in run_facts(graph).calls:
        path, outer = call.site.path, stacks[call.parent]
        stacks[call] = {**outer, path: (path, call.site.cls)} if path else outer
    for node in all_nodes(graph):
        facts = facts_of(node)
        call, read = facts.call, facts.signature.read if facts.signature else None
        inputs = facts.operand_specs if read is None else [facts.operand_specs[at] for at in read]
        node.meta.update(
            path=call.site.path,
            scope=((facts.role == "layer" and call.parent) or call).scope,
            nn_module_stack=stacks[call],
            in_shapes=list(shapes_of(inputs)),
            out_shapes=list(shapes_of(facts.results)),
            out_dtypes=list(dtypes_of(facts.results)),
            grad_enabled=facts.grad_enabled,
        )

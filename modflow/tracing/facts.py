"""What the tracer stores in the `meta` of its fx nodes. Together it describes the whole run.

An fx node says how to *call* something. Its `Facts` say what the node *is*: an input, a layer, an
op, a weight and so on, with one class for each.

Every kind of node answers the same two questions, on which lowering and editing build:

- `sources`: which nodes' values are needed to compute this one?
- `origin`: is this node only another name for a tensor that an earlier node made?

`dependencies.py` walks the graph along these answers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from modflow.record import Module, Shape, TensorType, Weight
from modflow.tracing.modules.sites import Site
from modflow.tracing.modules.states import ModuleState
from modflow.tracing.ops import Signature
from modflow.tracing.recording.source_lines import SourceLine

# The keys in `node.meta`.
KEY = "modflow"  # the node's `Facts`
BODY = "body"  # for a layer, the fx graph of what ran inside it
RUN = "run"  # for the output node, the `RunFacts`

Origin = tuple[fx.Node, int]  # a node, and which of its results


@dataclass(slots=True, eq=False)
class TensorSpec:
    """Everything about a tensor but its values. Within a trace, equal specs are one object."""

    type: TensorType
    stride: tuple[int, ...] | None = None  # None unless it is an ordinary dense tensor
    dtype: torch.dtype | None = None
    nbytes: int = 0
    is_floating: bool = True
    # What `shapes_of` and `dtypes_of` return for this tensor alone, which is the usual question.
    shapes: tuple[Shape, ...] = field(init=False)
    dtypes: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        shape, dtype = self.type
        self.shapes, self.dtypes = ((), ()) if shape is None else ((shape,), (dtype or "",))


@dataclass(slots=True, eq=False, repr=False)
class ModuleCall:
    """One call of a module. Calls of the submodules inside a layer are not recorded."""

    index: int  # its place in `RunFacts.calls`
    site: Site
    parent: ModuleCall | None
    scope: str  # the path of the innermost registered module; the root goes by its class
    source: SourceLine | None = None
    inputs: Sequence[TensorSpec] = ()
    results: Sequence[TensorSpec] = ()
    # These two are filled in only for `modflow.trace`.
    returned: Sequence[fx.Node] = ()  # the nodes that made, or wrote to, the returned tensors
    end: int = 0  # how many of `RunFacts.nodes` existed when it returned

    def __repr__(self) -> str:
        return f"<call of {self.site.path or self.site.cls.__name__}>"


@dataclass(slots=True, eq=False, repr=False)
class Facts:
    """What holds for every node. Each node has one of the subclasses below."""

    call: ModuleCall  # a layer's own call; for any other node, the call that it happened in
    # The nodes whose values flow into this one, which may lie in another layer's body. Edges come
    # from these and not from `args`: `x.view_as(y)` is passed `y`, but takes only its shape.
    reads: Sequence[fx.Node]
    results: Sequence[TensorSpec]
    source: SourceLine | None

    @property
    def sources(self) -> Sequence[fx.Node]:
        """The nodes without whose values this one cannot be computed."""
        return self.reads

    @property
    def origin(self) -> Origin | None:
        """The earlier result that this node is another name for, or None if it makes its own."""
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.call.scope}>"


@dataclass(slots=True, eq=False, repr=False)
class InputFacts(Facts):
    """A tensor among the model's arguments."""

    name: str  # such as "x", or "batch.image" for a tensor inside an argument


class OutputFacts(Facts):
    """The graph's output node. It reads every tensor that the model returns."""

    __slots__ = ()


class BundleFacts(Facts):
    """A Python object that is no tensor itself, such as a dict argument or a layer's results."""

    __slots__ = ()


@dataclass(slots=True, eq=False, repr=False)
class OpFacts(Facts):
    """A call of a torch function, a tensor method or an operator."""

    signature: Signature
    operands: Sequence[fx.Node]  # its tensor arguments, in order
    operand_specs: tuple[TensorSpec, ...]
    grad_enabled: bool
    sized_by_values: bool  # Its shape depends on values, as after `x[mask]`.

    @property
    def sources(self) -> Sequence[fx.Node]:
        """An operand's shape can only be had by computing it, if values decide that shape."""
        return (*self.reads, *self.operands) if self.sized_by_values else self.reads


@dataclass(slots=True, eq=False, repr=False)
class ValueReadFacts(OpFacts):
    """An op that hands a tensor's values to Python, such as `item()` or `if x.any():`."""

    line: str  # where, as notes and errors print it: "model.py:88"
    is_check: bool  # The source suggests that it can only make the run raise or warn.
    answer: Any  # the truth value or the numbers that Python got; None if it got memory


@dataclass(slots=True, eq=False)
class StockOp:
    """The single op of a stock layer that was not run. See `recording/shortcut.py`."""

    facts: OpFacts
    tensors: Sequence[Tensor]  # the op's operands after the input: the layer's weights and buffers
    names: Sequence[str]  # those tensors' names in the layer


@dataclass(slots=True, eq=False, repr=False)
class LayerFacts(Facts):
    """A call of a layer. What it read is in its body, or in `stock_op` if it has no body."""

    stock_op: StockOp | None = None
    made_by: fx.Node | None = None  # if it returns one tensor: that tensor's node in the body
    # For `graph_module`: the layer and its submodules as they were when it was called, by id.
    states: dict[int, ModuleState] | None = None

    @property
    def sources(self) -> Sequence[fx.Node]:
        return self.reads if self.made_by is None else (self.made_by,)

    @property
    def origin(self) -> Origin | None:
        return None if self.made_by is None else (self.made_by, 0)


@dataclass(slots=True, eq=False, repr=False)
class AliasFacts(Facts):
    """Another name for a tensor: an item of a tuple, a body's placeholder, a tensor after a write.

    It may read more than its `origin`. After `x[0] = y`, the alias of `x` also reads that write.
    """

    of: fx.Node
    slot: int = 0  # which of the results of `of`
    made_by: fx.Node | None = None  # if `of` is a layer: the tensor's node in that layer's body

    @property
    def sources(self) -> Sequence[fx.Node]:
        return self.reads if self.made_by is None else (self.made_by,)

    @property
    def origin(self) -> Origin:
        return (self.of, self.slot) if self.made_by is None else (self.made_by, 0)


@dataclass(slots=True, eq=False, repr=False)
class CustomFunctionFacts(Facts):
    """A result of an `autograd.Function`. It reads the op that computed it in `forward`."""

    function: type
    inputs: Sequence[fx.Node]  # the tensors that the function's own `backward` gives gradients to
    grad_enabled: bool

    @property
    def sources(self) -> Sequence[fx.Node]:
        return (*self.reads, *self.inputs)

    @property
    def origin(self) -> Origin:
        return self.reads[0], 0


@dataclass(slots=True, eq=False, repr=False)
class OpaqueFacts(Facts):
    """A value that the model got in a way that fx cannot repeat, as through an attribute.

    Its edges are known, but a graph module that needs the value cannot be made.
    """

    reason: str

    @property
    def origin(self) -> Origin | None:
        return (self.reads[0], 0) if self.reads else None


@dataclass(slots=True, eq=False, repr=False)
class AttributeFacts(Facts):
    """A `get_attr` node: something that existed before the run."""

    value: Any


@dataclass(slots=True, eq=False, repr=False)
class StateFacts(AttributeFacts):
    """A parameter or a buffer."""

    holder: tuple[Site, str] | None  # its module and its name there; None if no module holds it
    row: int = 0  # its place in `RunFacts.weights` or `RunFacts.buffers`


class WeightFacts(StateFacts):
    """A parameter."""

    __slots__ = ()


class BufferFacts(StateFacts):
    """A registered buffer."""

    __slots__ = ()


class WeightViewFacts(AttributeFacts):
    """A view of a parameter that was made before the run, such as `self.wt = self.weight.T`."""

    __slots__ = ()

    @property
    def origin(self) -> Origin:
        return self.reads[0], 0


@dataclass(slots=True, eq=False, repr=False)
class ConstantFacts(AttributeFacts):
    """Any other tensor, or an object that an op or a layer was passed."""

    kind: str = ""  # "tensor", or "array" for memory that belongs to NumPy; empty for an object


@dataclass
class Failure:
    """An exception, with the call and the op in which it was raised."""

    error: BaseException
    call: ModuleCall
    suspects: Sequence[fx.Node] = ()  # of the op's or the call's tensors, which may be to blame
    index_bound: int | None = None  # if the one suspect is an index: the size that it exceeded


@dataclass
class SizeRead:
    """Python read the size of a tensor whose shape depends on values, as in `len(x[mask])`."""

    node: fx.Node
    reader: ModuleCall
    position: int  # how many of `RunFacts.nodes` existed then


@dataclass
class Unrecorded:
    """What the run did between its layers that no node shows, so that a replay would miss it."""

    reads_sizes: bool = False
    reads_layouts: bool = False  # It asked for strides, contiguity or `requires_grad`.
    switches_autocast: bool = False
    controls_gradients: bool = False  # with `no_grad`, a gradient hook or a custom backward
    has_state: bool = False  # It changed Python objects, or drew random numbers outside torch.
    sizes_from_values: list[SizeRead] = field(default_factory=list)  # inside layers too
    # For each node whose result it assigned as in `self.mean = ...`, the replaced weight or buffer.
    assigned: dict[fx.Node, StateFacts] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class RunFacts:
    """What holds for the run as a whole."""

    runner: str  # "real", "shapes" or "symbolic"
    mode: str | None
    modules: list[Module]
    weights: list[Weight]
    buffers: list[Weight]
    calls: list[ModuleCall]  # The first is the model's own.
    notes: list[str]
    outputs: list[tuple[str, list[fx.Node]]]  # each result's label, and the nodes of its tensors
    failure: Failure | None  # what ended the run early
    # Every node in execution order, with each layer's body just before the layer. Editing the fx
    # graph does not change this list.
    nodes: Sequence[fx.Node]
    unrecorded: Unrecorded

    @property
    def model(self) -> torch.nn.Module:
        return self.calls[0].site.module

    @cached_property
    def positions(self) -> dict[fx.Node, int]:
        """The place of each node in `nodes`."""
        return {node: at for at, node in enumerate(self.nodes)}

    def __repr__(self) -> str:
        return f"<RunFacts of {self.calls[0].scope}: {len(self.nodes)} nodes>"


def facts_of(node: fx.Node) -> Facts:
    return node.meta[KEY]  # type: ignore[no-any-return]


def run_facts(graph: fx.Graph) -> RunFacts:
    return next(iter(reversed(graph.nodes))).meta[RUN]  # type: ignore[no-any-return]


def shapes_of(specs: Sequence[TensorSpec]) -> tuple[Shape, ...]:
    """Return the shapes of these tensors, leaving out proxies and ragged tensors."""
    if len(specs) == 1:
        return specs[0].shapes
    return tuple([shape for spec in specs for shape in spec.shapes])


def dtypes_of(specs: Sequence[TensorSpec]) -> tuple[str, ...]:
    """Return the name of a dtype for each shape that `shapes_of` returns."""
    if len(specs) == 1:
        return specs[0].dtypes
    return tuple([dtype for spec in specs for dtype in spec.dtypes])

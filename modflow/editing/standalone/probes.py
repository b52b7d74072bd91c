"""Run a tail's graph from the model's inputs, to see how some of its nodes depend on their size.

Sizes near the traced one run for real. They do not show a crop to a context window or padding to a
least length, so each dimension is also tried on `meta`, down to 1 and up to `_HUGE`, or as far as
the model lets it go.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.models import slots
from modflow.editing.standalone.assembly import Assembly
from modflow.editing.standalone.graph import (
    PartGraph,
    Unfollowable,
    is_assertion,
    origin_of,
    prerequisites,
)
from modflow.editing.standalone.recording import ON_VALUES
from modflow.editing.standalone.samples import Arguments, Dimension, dimensions_on_meta
from modflow.editing.stores import sparing_stores
from modflow.tracing import nested, ops
from modflow.tracing.dependencies import upstream

_HUGE = 2**16
_MAX_REAL_ELEMENTS = 2**20  # of one tensor in a run on `meta`
_SPARE_OPS = 2_000  # that such a run may call beyond twice the number for the traced size
Samples = dict[fx.Node, list[Any]]  # a node's value in each run; a tensor has only its shape


class _Stopped(BaseException):
    """A run on `meta` cannot tell what the model does. The model must not be able to catch it."""


class Probes:
    """The values of some nodes of a graph, at first only for the traced arguments.

    Attributes:
        failed: The assertions that some size has failed, where the model takes another branch.
        are_complete: Whether every dimension could be tried as far as the model lets it go.
    """

    def __init__(
        self, part: PartGraph, model: nn.Module, nodes: Sequence[fx.Node], traced: Arguments
    ) -> None:
        self.samples: Samples = {node: [] for node in nodes}
        self.failed, self.are_complete = set[fx.Node](), False
        self._part, self._model, self._traced = part, model, traced
        self._assembly = Assembly(part, model)
        self._module = self._runnable(self._assembly.root, self._assembly.twins)
        if not self._run(traced, counter := _Counter()):
            raise Unfollowable("the recorded graph fails on the traced input")
        self._max_ops = 2 * counter.op_count + _SPARE_OPS

    def try_other_sizes(self, nearby: Iterable[Arguments]) -> None:
        for arguments in nearby:
            self._run(arguments, nullcontext())
        self.are_complete = sparing_stores(self._model, self._try_extremes)

    def _try_extremes(self) -> bool:
        """Try each dimension on `meta`, and tell whether none of those runs had to be stopped."""
        root, twins = self._assembly.root, self._assembly.twins
        on_meta = {id(x): torch.empty_like(x, device="meta") for _, _, x in slots(root)}
        weightless = ModelCopier(on_meta).copy(root)
        # The rest of the graph can only reject more sizes, so it is left out if it cannot run.
        for nodes in (twins, upstream(self.samples, prerequisites)):
            self._module = self._runnable(weightless, nodes)
            with suppress(_Stopped):
                for dimension in dimensions_on_meta(self._traced):
                    self._try_dimension(dimension)
                return True
        return False

    def _try_dimension(self, dimension: Dimension) -> None:
        def fits(size: int) -> bool:
            arguments = dimension.resized(size)
            return any(
                self._run(arguments, _Frugal(answer, self._max_ops)) for answer in (False, True)
            )

        def find_limit(good: int, bad: int) -> None:
            while abs(good - bad) > 1:
                size = (good + bad) // 2
                good, bad = (size, bad) if fits(size) else (good, size)

        if not fits(size := dimension.size):
            raise _Stopped
        if not fits(1):
            find_limit(size, 1)
        # Small steps let `_Frugal` see a real tensor grow before it fills the memory.
        while size < _HUGE and fits(size * dimension.step):
            size *= dimension.step
        if size < _HUGE:
            find_limit(size, size * dimension.step)

    def _runnable(self, root: nn.Module, nodes: Iterable[fx.Node]) -> fx.GraphModule:
        """Return a module that runs these nodes, and returns the values of the sampled ones."""
        twins, graph = self._assembly.twins, fx.Graph()
        # The submodules are in the traced mode, which the graph of the other mode would refuse.
        copies: dict[fx.Node, Any] = {
            twins[node]: mode for node, mode in self._part.modes.items() if node in twins
        }
        kept = upstream([twins[node] for node in nodes], lambda node: node.all_input_nodes)
        for node in self._assembly.graph.nodes:
            if node.op == "placeholder" or (node in kept and node.op != "output"):
                copies[node] = copies[node] if node in copies else graph.node_copy(node, copies.get)
        graph.output([copies[twins[node]] for node in self.samples])
        return fx.GraphModule(root, graph)

    def _run(self, arguments: Arguments, context: Any) -> bool:
        """Add the samples for these arguments, and tell whether the graph has taken them."""
        module: Any = self._module
        names = [node.target for node in module.graph.nodes if node.op == "placeholder"]
        given = nested.replace([arguments[name] for name in names], Tensor.clone)

        def run(log: object) -> Any:
            with torch.device("meta") if isinstance(context, _Frugal) else nullcontext(), context:
                return type(module).forward(module, *given)

        try:
            values = dry_run(module, run)
        except Exception as error:
            failed = (
                x for x in filter(is_assertion, self._assembly.twins) if x.args[1] == str(error)
            )
            if ON_VALUES not in str(error):
                self.failed.update(each for each in failed if not origin_of(each).is_check)
            return False
        for samples, value in zip(self.samples.values(), values, strict=True):
            samples.append(nested.replace(value, _without_values))
        return True


class _Counter(TorchFunctionMode):
    op_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_count += 1
        return func(*args, **(kwargs or {}))


class _Frugal(TorchFunctionMode):
    """Stops a run on `meta` that needs values, makes a large real tensor, or loops for long.

    Args:
        answer: What `if tensor:` gets, as from code that asks whether a mask pads anything.
    """

    def __init__(self, answer: bool, max_ops: int) -> None:
        super().__init__()
        self._answer, self._ops_left = answer, max_ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops_left -= 1
        if self._ops_left < 0:
            raise _Stopped
        op, tensors = ops.lookup(func), nested.tensors_in((args, kwargs), objects=False)
        on_meta = [each.is_meta for each in tensors if each.dim() or op.is_value_read]
        if op.name == "bool" and any(on_meta):
            return self._answer
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            needs_values = op.is_value_read or op.kind is ops.Kind.MEMORY
            is_mixed = not all(on_meta)  # A real run would have all of them on one device.
            if any(on_meta) and (needs_values or is_mixed or type(error) is NotImplementedError):
                raise _Stopped from None
            raise
        tensors += nested.tensors_in(result, objects=False)
        if any(each.numel() > _MAX_REAL_ELEMENTS and not each.is_meta for each in tensors):
            raise _Stopped
        return result


def _without_values(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

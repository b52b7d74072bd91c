"""Make a part's graph start at its cut.

The graph was recorded from the model's inputs on. Code after the cut may still use something from
before it, as the batch size in

    batch = x.shape[0]
    return self.fc(self.stem(x).view(batch, -1))

`parts/cuts.py` has checked that no such use needs a skipped module's *values*. So the graph is
run on inputs of several sizes. A size from before the cut is replaced with a size at the cut that
equals it in all those runs, and a tensor with one of the same shape. What cannot be replaced stays,
and the tail then takes the model input from which it is computed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.models import slots
from modflow.editing.standalone.assembly import Assembly
from modflow.editing.standalone.graph import (
    Origin,
    PartGraph,
    Unfollowable,
    is_assertion,
    origin_of,
    placeholder_name,
)
from modflow.editing.standalone.samples import Arguments, dimensions_on_meta
from modflow.editing.stores import sparing_stores
from modflow.tracing import nested
from modflow.tracing.dependencies import upstream

_SHORTER, _LONG, _HUGE = (257, 65), 1025, (65537, 4097)  # sizes to try on `meta`
_MAX_OPS = 50_000  # in one such run
Samples = dict[fx.Node, list[Any]]  # a node's value in each run, with a shape for a tensor


def start_at_cut(
    part: PartGraph, model: nn.Module, inputs: Sequence[Arguments], needed_inputs: Container[str]
) -> None:
    """Make the graph take the results at its cuts, and only those model inputs that it needs.

    Args:
        inputs: Arguments of the model, the traced ones first, by the names of the placeholders.
        needed_inputs: The placeholders whose values the outputs need.
    """
    graph, cuts = part.graph, set(part.cuts.values())
    for node in cuts:
        origin_of(node).is_kept = True
    samples = _sample(part, model, inputs)
    skipped = _skipped_nodes(part, needed_inputs)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    at_cut: dict[fx.Node, list[Any]] = {}
    for cut, placeholder in _add_placeholders(part).items():
        part.replace(cut, placeholder)
        origin_of(cut).is_kept = False
        for keys, _ in nested.leaves(samples[cut][0], objects=False):
            with graph.inserting_before(first):
                node = placeholder
                for how, key in keys:
                    pick: Any = operator.getitem if how == "item" else getattr
                    node = part.call(origin_of(cut), pick, node, key)
            at_cut[node] = [nested.pick(value, keys) for value in samples[cut]]
    for node, writer, path in part.attribute_reads:
        if not skipped.isdisjoint((writer, *writer.all_input_nodes)):
            origin_of(node).problem = f"reads {path}, which a call that the tail skips may set"
    for node in [each for each in samples if each not in skipped and each not in cuts]:
        _replace_skipped_arguments(part, node, skipped, samples, at_cut)
    for node in graph.nodes:
        origin = origin_of(node)
        origin.after[:] = [each for each in origin.after if each not in skipped]
        if origin.is_kept and node.op != "output" and node not in part.cuts.values():
            origin.is_kept = _stays(node, skipped)
    part.raise_problems()


def _sample(part: PartGraph, model: nn.Module, inputs: Sequence[Arguments]) -> Samples:
    """Return what each needed node gives for those inputs that the graph takes.

    Very long and very short inputs are tried too, on `meta`, since a crop to a context window or
    padding to a least length leaves all others as they are.
    """
    assembly = Assembly(part, model)
    samples: Samples = {node: [] for node in assembly.twins}
    names = [str(node.target) for node in assembly.graph.nodes if node.op == "placeholder"]
    # The submodules are in the traced mode, which the graph of the other mode would refuse.
    modes = {twin: part.modes[node] for node, twin in assembly.twins.items() if node in part.modes}

    def add_sample(root: nn.Module, arguments: Arguments, *contexts: Any) -> bool:
        runner = fx.Interpreter(root, garbage_collect_values=False, graph=assembly.graph)
        given = nested.replace([arguments[name] for name in names], Tensor.clone)

        def run(log: object) -> None:
            with ExitStack() as stack:
                for each in contexts:
                    stack.enter_context(each)
                runner.run(*given, initial_env=dict(modes))

        try:
            dry_run(root, run)
        except Exception:
            return False
        for node, twin in assembly.twins.items():
            samples[node].append(nested.replace(runner.env.get(twin), _without_values))
        return True

    if not add_sample(assembly.root, inputs[0]):
        raise Unfollowable("the recorded graph fails on the traced input")
    for arguments in inputs[1:]:
        add_sample(assembly.root, arguments)
    on_meta = {id(x): torch.empty_like(x, device="meta") for _, _, x in slots(assembly.root)}
    weightless = ModelCopier(on_meta).copy(assembly.root)

    def fits(make: Callable[[int], Arguments], size: int) -> bool:
        return add_sample(weightless, make(size), torch.device("meta"), _Frugal())

    def add_extremes() -> None:
        for traced, make in dimensions_on_meta(inputs[0]):
            fits(make, 1)
            # A huge input is tried only once a long one has been seen to take no memory.
            sizes = _HUGE if fits(make, _LONG) else _SHORTER
            any(fits(make, size) for size in sizes if size > traced)

    sparing_stores(model, add_extremes)
    return samples


class _Frugal(TorchFunctionMode):
    """Ends a run on `meta` that makes a large real tensor, or that loops over a long input."""

    op_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_count += 1
        result = func(*args, **(kwargs or {}))
        tensors = nested.tensors_in((args, result), objects=False)
        if self.op_count > _MAX_OPS or any(
            x.numel() >= _LONG**2 and not x.is_meta for x in tensors
        ):
            raise MemoryError
        return result


def _without_values(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _skipped_nodes(part: PartGraph, needed_inputs: Container[str]) -> set[fx.Node]:
    """Return the nodes whose values come from a skipped module or an unneeded input."""
    skipped = set[fx.Node]()
    for node in part.graph.nodes:
        origin = origin_of(node)
        reads = node.all_input_nodes if origin.reads is None else origin.reads
        is_whole = node.op == "call_module" or origin.is_helper or node in part.cuts.values()
        if node.op == "placeholder":
            origin.is_skipped = node.target not in needed_inputs
        if origin.is_skipped or not (is_whole or node.op == "output" or skipped.isdisjoint(reads)):
            skipped.add(node)
    return skipped


def _add_placeholders(part: PartGraph) -> dict[fx.Node, fx.Node]:
    """Add a placeholder for each cut, before those of the model. Returns them by the cut's node."""
    found, taken = {}, {node.target for node in part.graph.nodes if node.op == "placeholder"}
    with part.graph.inserting_before(next(iter(part.graph.nodes))):
        for name, cut in part.cuts.items():
            target = placeholder_name(name)
            while target in taken:
                target += "_"
            taken.add(target)
            found[cut] = part.add(Origin("", "", is_kept=True), "placeholder", target)
    part.cuts = dict(zip(part.cuts, found.values(), strict=True))
    return found


def _replace_skipped_arguments(
    part: PartGraph, node: fx.Node, skipped: set[fx.Node], samples: Samples, at_cut: Samples
) -> None:
    """Replace a node's skipped arguments with tensors from the cut, or with constants."""
    for source in [each for each in node.all_input_nodes if each in skipped]:
        values = samples[source]
        if isinstance(values[0], Tensor):
            twins = (x for x, own in at_cut.items() if _layouts(own) == _layouts(values))
            if twin := next(twins, None):
                node.replace_input_with(source, twin)
    origin = origin_of(node)
    is_query = origin.reads is not None and not origin.reads and len(node.all_input_nodes) == 1
    if not is_query or node.all_input_nodes[0] not in skipped:
        return
    values, other = samples[node], samples[node][0]
    with part.graph.inserting_before(node):
        for tensor, own in at_cut.items():
            if node.target is getattr and [getattr(x, str(node.args[1])) for x in own] == values:
                part.replace(node, part.call(origin, getattr, tensor, node.args[1]))
                return
            for dim in range(own[0].dim()) if values.count(other) < len(values) else ():
                if [each.shape[dim] for each in own] == values:
                    size = Origin(origin.scope, origin.place)
                    part.replace(node, part.add(size, "call_method", "size", (tensor, dim)))
                    return
    if type(other) in nested.LITERALS and values.count(other) == len(values) > 1:
        part.replace(node, other)


def _layouts(values: list[Tensor]) -> list[Any]:
    return [(each.shape, each.dtype) for each in values]


def _stays(node: fx.Node, skipped: set[fx.Node]) -> bool:
    """Tell whether a node that was kept for its own sake belongs in the tail."""
    if not is_assertion(node):
        return node not in skipped and node.op != "placeholder"
    sources = upstream([node], lambda each: each.all_input_nodes)
    if all(each.op == "call_function" for each in sources):
        return False  # It has become a statement about constants.
    return not origin_of(node).is_check or skipped.isdisjoint(sources)


def accept_a_dict(part: PartGraph) -> None:
    """Let a tail also take its inputs as the dict that a head with several outputs returns."""
    origin, placeholders = Origin("", ""), list(part.cuts.values())
    users = {node: list(node.users) for node in placeholders}
    with part.graph.inserting_before(next(x for x in part.graph.nodes if x.op != "placeholder")):
        is_dict = part.call(origin, hasattr, placeholders[0], "keys")
        by_name = part.call(origin, operator.getitem, (part.cuts, placeholders[0]), is_dict)
        for name, placeholder in part.cuts.items():
            picked = part.call(origin, operator.getitem, by_name, name)
            for user in users[placeholder]:
                user.replace_input_with(placeholder, picked)
        for node in [x for x in part.needed() if x.op == "placeholder"][1:]:
            node.args = (None,)
            if node not in placeholders:
                is_given = part.call(origin, operator.is_not, node, None)
                message = f"This standalone part also needs the model's input {node.target!r}."
                origin_of(part.call(origin, torch._assert, is_given, message)).is_kept = True

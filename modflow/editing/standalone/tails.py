"""Make a part's graph start at its cut.

The graph was recorded from the model's inputs on. Code after the cut may still use something from
before it, as the batch size in

    batch = x.shape[0]
    return self.fc(self.stem(x).view(batch, -1))

`parts/cuts.py` has checked that no such use needs a skipped module's *values*. So `probes.py`
runs the graph on inputs of many sizes. A size from before the cut is replaced with a size at the
cut that equals it in all those runs, and a tensor with one of the same shape. What cannot be
replaced stays, and the tail then takes the model input from which it is computed.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import (
    Origin,
    PartGraph,
    is_assertion,
    origin_of,
    placeholder_name,
)
from modflow.editing.standalone.probes import Probes, Samples
from modflow.editing.standalone.samples import Arguments
from modflow.tracing import nested
from modflow.tracing.dependencies import upstream


def start_at_cut(
    part: PartGraph,
    model: nn.Module,
    traced: Arguments,
    needed_inputs: Container[str],
    *,
    asserts_dtypes: bool,
) -> None:
    """Make the graph take the results at its cuts, and only those model inputs that it needs.

    Args:
        traced: The traced arguments, by the names of the placeholders.
        needed_inputs: The placeholders whose values the outputs need.
        asserts_dtypes: Whether a branch on an input's dtype is asserted on that input. Most such
            branches only cast it, and do not matter after the cut.
    """
    cuts = set(part.cuts.values())
    for node in cuts:
        origin_of(node).is_kept = True
    skipped, nodes = _skipped_nodes(part, needed_inputs), part.needed()
    # The arguments that the code after the cut takes from before it.
    crossing = [
        (node, argument)
        for node in nodes
        for argument in node.all_input_nodes
        if argument in skipped and node not in skipped and node not in cuts
    ]
    queries = [node for node, _ in crossing if _is_a_query(node)]
    sampled = [*cuts, *(argument for _, argument in crossing), *queries]
    probes = Probes(part, model, traced, sampled, [x for x in crossing if x[0].op != "output"])
    if crossing or any(map(is_assertion, skipped.intersection(nodes))):
        probes.try_other_dtypes(counts_failures=asserts_dtypes)
        probes.try_other_sizes()
    at_cut = _take_cuts_as_arguments(part, probes.samples)
    for node, writer, path in part.attribute_reads:
        if not skipped.isdisjoint((writer, *writer.all_input_nodes)):
            origin_of(node).problem = f"reads {path}, which a call that the tail skips may set"
    # A probe that failed an assertion has shown nothing of the cut. On that branch the cut's sizes
    # may differ from the input's, so the assertion must stay, and must check the true input.
    # Where the probes were stopped, a count before the cut may fail unseen.
    failing = probes.failed | (set() if probes.reached_limits else part.counted & skipped)
    # The sizes beyond a failed assertion were not tried, and the tail takes the input anyway.
    probes.reached_limits &= not probes.failed
    asserted = upstream(failing, lambda node: [] if node in cuts else node.all_input_nodes)
    for assertion in failing:
        origin_of(assertion).is_kept = True
    for node, argument in (pair for pair in crossing if pair[0] not in asserted):
        if probes.reached_limits and node.op != "output" and (node, argument) not in probes.read:
            _replace_tensor(node, argument, probes.samples[argument], at_cut)
        if node in queries and argument in node.all_input_nodes:
            _replace_query(part, node, probes, at_cut)
    _drop_skipped_nodes(part, skipped)
    part.raise_problems()


def _skipped_nodes(part: PartGraph, needed_inputs: Container[str]) -> set[fx.Node]:
    """Return the nodes whose values come from a skipped module or an unneeded input."""
    skipped = set[fx.Node]()
    for node in part.graph.nodes:
        origin = origin_of(node)
        reads = node.all_input_nodes if origin.reads is None else origin.reads
        is_whole = node.op == "call_module" or origin.is_helper or node in part.cuts.values()
        if node.op == "placeholder":
            origin.is_skipped = node.target not in needed_inputs
        if origin.is_skipped:
            # No output needs an op of `nn.Identity`, but one may need what it hands back.
            is_skipped = skipped.issuperset(origin.hands_back)
        else:
            # An output may need a skipped count or flag, so the skipping ends at one.
            tensors = (each for each in reads if not origin_of(each).is_literal)
            is_skipped = not (is_whole or node.op == "output" or skipped.isdisjoint(tensors))
        if is_skipped:
            skipped.add(node)
    return skipped


def _take_cuts_as_arguments(part: PartGraph, samples: Samples) -> Samples:
    """Replace each cut with a placeholder. Returns the samples of the tensors in those."""
    first = part.first_step()
    at_cut: Samples = {}
    for cut, placeholder in _add_placeholders(part).items():
        part.replace(cut, placeholder)
        origin_of(cut).is_kept = False
        for keys, _ in nested.leaves(samples[cut][0], objects=False):
            with part.graph.inserting_before(first):
                node = part.pick(origin_of(cut), placeholder, keys)
            at_cut[node] = [nested.pick(value, keys) for value in samples[cut]]
    return at_cut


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


def _replace_tensor(node: fx.Node, argument: fx.Node, values: list[Any], at_cut: Samples) -> None:
    """Replace a node's argument with a tensor from the cut that is always alike but for values."""
    if isinstance(values[0], Tensor):
        alike = (each for each, own in at_cut.items() if _layouts(own) == _layouts(values))
        if tensor := next(alike, None):
            node.replace_input_with(argument, tensor)


def _replace_query(part: PartGraph, node: fx.Node, probes: Probes, at_cut: Samples) -> None:
    """Ask a tensor from the cut for a size, a dtype or the like, or else use a constant."""
    origin, values = origin_of(node), probes.samples[node]
    is_a_size = type(traced := values[0]) is int and node.target != "dim"
    if type(traced) not in nested.LITERALS or (is_a_size and not probes.reached_limits):
        return
    is_constant = values.count(traced) == len(values)
    with part.graph.inserting_before(node):
        for tensor, own in at_cut.items():
            if node.target is getattr and [getattr(x, str(node.args[1])) for x in own] == values:
                part.replace(node, part.call(origin, getattr, tensor, node.args[1]))
                return
            for dim in range(own[0].dim()) if not is_constant else ():
                if [each.shape[dim] for each in own] == values:
                    size = Origin(origin.scope, origin.place)
                    part.replace(node, part.add(size, "call_method", "size", (tensor, dim)))
                    return
    if is_constant:
        part.replace(node, traced)


def _is_a_query(node: fx.Node) -> bool:
    """Tell whether a node takes only the size, the dtype or the like of one tensor."""
    reads = origin_of(node).reads
    return reads is not None and not reads and len(node.all_input_nodes) == 1


def _layouts(values: list[Tensor]) -> list[Any]:
    return [(each.shape, each.dtype, each.device) for each in values]


def _drop_skipped_nodes(part: PartGraph, skipped: set[fx.Node]) -> None:
    """Let a skipped node stay in the tail only if another takes it as an argument."""
    settled = set(filter(_is_about_constants, filter(is_assertion, part.graph.nodes)))
    unneeded = skipped | settled
    for node in part.graph.nodes:
        origin = origin_of(node)
        taken = (each for each in (node, *node.all_input_nodes) if not origin_of(each).is_literal)
        # The writes to a skipped tensor must still happen if the tail computes that tensor.
        dropped = unneeded if skipped.isdisjoint(taken) else settled
        origin.after[:] = [each for each in origin.after if each not in dropped]
        if node in settled:
            origin.is_kept, origin.goes_with = False, None
        elif origin.is_kept and node.op != "output" and node not in part.cuts.values():
            origin.is_kept = _stays(node, skipped)


def _is_about_constants(node: fx.Node) -> bool:
    """Tell whether an assertion is left with arithmetic on the constants that replaced sizes."""
    before = upstream(node.all_input_nodes, _arguments)
    modules = {getattr(each.target, "__module__", None) for each in before}
    return modules <= {"_operator", "builtins", "math"}


def _stays(node: fx.Node, skipped: set[fx.Node]) -> bool:
    """Tell whether a node that was kept for its own sake belongs in the tail."""
    if not is_assertion(node):
        return node not in skipped and node.op != "placeholder"
    return not origin_of(node).is_check or skipped.isdisjoint(upstream([node], _arguments))


def _arguments(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes


def accept_a_dict(part: PartGraph) -> None:
    """Let a tail also take its inputs as the dict that a head with several outputs returns."""
    origin, placeholders = Origin("", ""), list(part.cuts.values())
    users = {node: list(node.users) for node in placeholders}
    with part.graph.inserting_before(part.first_step()):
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

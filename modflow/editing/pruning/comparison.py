"""Compare the run of a pruned model with the original's, op by op.

The pruned model must run the same ops, with the shapes that the axes predict. Its arguments must be
the same too, apart from those that a channel rule knows as sizes:

    original    view(2, 8)   mul(_, 0.354)
    pruned      view(2, 4)   mul(_, 0.5)

The 4 is a size and was predicted. The 0.5 shows that Python computed a number from a size, as in
`1 / np.sqrt(n)`, where a `TrackedInt` cannot see it.

Pruning changes the values of activations, and so may rightly change what a value read returns or
how many elements a mask selects. From the first such difference on, the runs cannot be compared in
step. So the copy is run again with the original's decisions (see `decisions.py`). A kernel such as
`nms` may still select another number of elements. After it, arguments are compared only in the
module calls that contain no value read and are not nested in a call that does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count, zip_longest
from numbers import Number
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing.pruning.decisions import RecordDecisions, RepeatDecisions
from modflow.editing.pruning.following import RunAxes, origin_facts
from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.tracked_int import map_ints
from modflow.tracing.attempts import Outcome
from modflow.tracing.dependencies import downstream, enclosing
from modflow.tracing.facts import (
    ConstantFacts,
    Facts,
    OpFacts,
    RunFacts,
    StateFacts,
    ValueReadFacts,
    facts_of,
    run_facts,
    shapes_of,
)
from modflow.tracing.observer import Observer
from modflow.tracing.ops.channels.system import Axis
from modflow.tracing.start import trace_again
from modflow.wording import shapes_text


@dataclass
class Comparison:
    """How a second run differs from the original's. All nodes are the original's.

    Attributes:
        unchanged: The ops that were compared and have the same arguments.
        changed: Maps each op in which an argument other than a size changed to `(old, new)`.
        other_branch: Where and how the runs diverge, unless changed activations explain it.
        is_cut_short: Whether changed activations kept the runs from being compared to their end.
    """

    unchanged: set[fx.Node] = field(default_factory=set)
    changed: dict[fx.Node, tuple[Any, Any]] = field(default_factory=dict)
    other_branch: str | None = None
    is_cut_short: bool = False


def compare_with_copy(
    analysis: ChannelAnalysis, copied: nn.Module, new_size: Callable[[Axis], int]
) -> tuple[Outcome, Comparison]:
    """Trace a pruned copy, and return that trace and its differences from the analysed run.

    Args:
        new_size: Returns the size of an axis in the copy.
    """
    run_axes = analysis.run_axes

    def trace(model: nn.Module, observer: Observer | None = None) -> Outcome:
        return trace_again(model, analysis.example, run_axes.run, analysis.limits, observer)

    outcome = trace(copied)
    found = _compare_runs(run_axes, run_facts(outcome.graph), new_size)
    if found.is_cut_short:
        trace(analysis.model, recorded := RecordDecisions())
        in_step = run_facts(trace(copied, RepeatDecisions(recorded)).graph)
        further = _compare_runs(run_axes, in_step, new_size, has_same_answers=True)
        found.changed |= further.changed
        found.unchanged = (found.unchanged | further.unchanged) - found.changed.keys()
    return outcome, found


def _compare_runs(
    run_axes: RunAxes,
    other: RunFacts,
    new_size: Callable[[Axis], int],
    *,
    has_same_answers: bool = False,
) -> Comparison:
    """Return the differences between the analysed run and that of a pruned copy.

    Args:
        has_same_answers: Whether the copy's value reads were given the original's answers.
    """
    found, may_vary = Comparison(), downstream(run_axes.run.nodes, _is_changed_by_pruning)
    for old, new in zip_longest(_ops_of(run_axes.run), _ops_of(other)):
        expected = old and [tuple(map(new_size, axes)) for axes in run_axes.results[old]]
        actual = new and list(shapes_of(facts_of(new).results))
        before: Any = old and facts_of(old)
        after: Any = new and facts_of(new)
        is_same_op = old and new and old.target == new.target
        if not is_same_op or expected != actual:
            if not (is_same_op and old in may_vary and before.sized_by_values):
                found.other_branch = (
                    f"in {(before or after).call.scope}: it runs {_op_text(after, actual)} where "
                    f"{_op_text(before, expected)} was expected"
                )
            break
        if old in may_vary and isinstance(before, ValueReadFacts) and not has_same_answers:
            answer = getattr(after, "answer", None)
            if before.answer is None or before.answer != answer:
                break
        _compare_arguments(old, new, run_axes, found)
    else:
        return found
    found.is_cut_short = not found.other_branch
    news = {} if found.other_branch else _ops_apart_from_reads(other)
    for key, old in _ops_apart_from_reads(run_axes.run).items():
        if key in news and old not in found.unchanged and old not in found.changed:
            _compare_arguments(old, news[key], run_axes, found)
    return found


def _compare_arguments(old: fx.Node, new: fx.Node, run_axes: RunAxes, found: Comparison) -> None:
    """Add an op of the original's run to `found.changed` or to `found.unchanged`."""
    before, after = cast(OpFacts, facts_of(old)), cast(OpFacts, facts_of(new))
    if change := _changed_argument(before, after, run_axes.size_positions.get(old, ())):
        found.changed[old] = change
    else:
        found.unchanged.add(old)


def _ops_apart_from_reads(run: RunFacts) -> dict[Hashable, fx.Node]:
    """Return the ops that no value read in their call, or in one around it, can have affected.

    An op's key is the same in another run: its module's path, its name, and its number among those.
    """
    reading = {facts.call for facts in map(facts_of, run.nodes) if type(facts) is ValueReadFacts}
    reading |= {read.reader for read in run.unrecorded.sizes_from_values}
    affected = {call.site.path for call in run.calls if not reading.isdisjoint(enclosing(call))}
    ops: dict[Hashable, fx.Node] = {}
    counts = Counter[Hashable]()
    for node in _ops_of(run):
        if (path := facts_of(node).call.site.path) is not None and path not in affected:
            counts[place := (path, node.target)] += 1
            ops[place, counts[place]] = node
    return ops


def _is_changed_by_pruning(facts: Facts) -> bool:
    """Tell whether a node's values may differ in a pruned model even on the same input.

    Random numbers may, since an earlier op such as dropout draws fewer of them on fewer channels.
    """
    return isinstance(facts, StateFacts) or (isinstance(facts, OpFacts) and facts.signature.draws)


def _ops_of(run: RunFacts) -> list[fx.Node]:
    """Return the ops and value reads of a run in execution order."""
    return [node for node in run.nodes if isinstance(facts_of(node), OpFacts)]


def _op_text(facts: OpFacts | None, shapes: Any) -> str:
    """Describe an op and the shapes of its results. `facts` is None past the end of a run."""
    if facts is None:
        return "no op"
    return facts.signature.op.name + f" with output {shapes_text(shapes)}" * bool(shapes)


def _changed_argument(old: OpFacts, new: OpFacts, sizes: Collection[int]) -> tuple[Any, Any] | None:
    """Return the old and new value of the first argument or constant operand that differs.

    Args:
        sizes: The positions, among the op's integer arguments, of those that may differ.
    """
    pairs = list(zip(map(_constant, old.operands), map(_constant, new.operands), strict=False))
    if old.signature is not new.signature:
        pairs += zip_longest(_arguments(old, sizes), _arguments(new, sizes))
    return next((pair for pair in pairs if not _are_equal(*pair)), None)


def _constant(node: fx.Node) -> Any:
    """Return an operand's tensor if no op made it, as for `torch.from_numpy`, and else None."""
    facts = origin_facts(node)
    return facts.value if isinstance(facts, ConstantFacts) else None


def _arguments(facts: OpFacts, sizes: Collection[int]) -> Iterator[Any]:
    """Yield each number, text and array among an op's arguments, with None for each size."""
    positions = count()
    arguments = facts.signature.spelled([None] * len(facts.operands), lambda value: value)
    pending = [map_ints(arguments, lambda number: None if next(positions) in sizes else number)]
    while pending:
        value = pending.pop()
        if isinstance(value, tuple | list):
            pending += reversed(value)
        elif isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, slice):
            pending += value.step, value.stop, value.start
        else:
            yield value if isinstance(value, Number | str | range | np.ndarray) else None


def _are_equal(first: Any, second: Any) -> bool:
    """Tell whether two arguments are equal. NaN equals NaN, and tensors without values all do."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if any(
            each.is_meta or each.is_nested or each.is_quantized or each.layout is not torch.strided
            for each in (first, second)
        ):
            return True
        return first.shape == second.shape and bool(
            ((first == second) | (first.isnan() & second.isnan())).all()
        )
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return True  # Only one is a constant, as when a cache was filled between the two runs.
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    return type(first) is type(second) and (first == second or str(first) == str(second))

"""Mark the ops between two nodes of a wiring, above all with the role of each operand.

Attention that is written out has two products, and any order of their factors is in use. The first
product marks its factors "left" and "right", by the dimension of the scores that they give. The
second shows which of those it sums over. In `softmax(q @ k.mT) @ v`, q is "left" and k is "right".
The second product sums over the right dimension, so "right" becomes "key" and "left" "query".
"""

from __future__ import annotations

from modflow.analysis.matching import moves
from modflow.analysis.matching.operands import (
    is_second_term,
    operand_of,
    shape_of,
)
from modflow.analysis.matching.uses import PRODUCTS, factors_of, product_terms
from modflow.analysis.matching.wiring import Detail, Flow, Mark, Wiring
from modflow.record import Operation, Result

ATTENTION_ROLES = ("query", "key", "value")
_LONGEST_ROUTE = 48  # Later marks are dropped, so that a long loop of ops takes linear time.
_UNMARKED = frozenset({"dropout", "repeat", "repeat_interleave"})
_LINEAR = frozenset(
    {*moves.JOINS, *PRODUCTS, "einsum", "add", "sub", "mul", "div", "neg", "softmax"}
)
_LEFT, _RIGHT = (Detail.ROLE, "left"), (Detail.ROLE, "right")
_QUERY, _KEY, _VALUE = ((Detail.ROLE, role) for role in ATTENTION_ROLES)
_SOFTMAX = Detail.NAME, "softmax"
OPTION = "option"  # begins the mark of an op that picks one expert's tokens


def marked(flow: Flow, *marks: Mark) -> Flow:
    return {source: (route + marks)[:_LONGEST_ROUTE] for source, route in flow.items()}


def through(row: Operation, flows: dict[Result, Flow], wiring: Wiring) -> Flow:
    """Return the flow of the result of an op without weights, from those of what it reads."""
    if (option := _option(row, wiring)) is not None:
        return marked(wiring.merge(flows.values()), (Detail.NAME, f"{OPTION} {option}"))
    if moves.is_move(row) or row.kind != "op":
        flow = wiring.merge(flows.values()) if len(flows) > 1 else next(iter(flows.values()), {})
        axes = row.axes or ()
        is_transposed = len(axes) > 1 and axes[-2:] == (len(axes) - 1, len(axes) - 2)
        return _renamed(flow, {_LEFT: _RIGHT, _RIGHT: _LEFT}) if is_transposed else flow
    flows = dict(flows)
    is_attention = row.name == "scaled_dot_product_attention"
    if is_attention:
        roles = {operand_of(row, role): role for role in ATTENTION_ROLES}
    elif len({_sources(flow, wiring) for flow in flows.values()} - {frozenset()}) < 2:
        roles = {}  # A value that meets only itself, as in `x * x.sigmoid()`, has no role.
    elif row.name in PRODUCTS or row.name == "einsum":
        roles = _product_roles(row, flows, wiring)
    elif row.name in moves.JOINS:
        roles = {read: f"place {at}" for at, read in enumerate(x for x in flows if flows[x])}
    elif row.name in ("sub", "div"):
        roles = {read: row.name for read in flows if is_second_term(row, read)}
    elif row.name == "mul":
        roles = dict.fromkeys(flows, "factor")
    else:
        roles = {read: f"operand {at}" for at, read in enumerate(flows) if row.name != "add"}
    marks: tuple[Mark, ...] = ()
    if not is_attention and row.name not in _UNMARKED:
        marks = ((Detail.NONLINEAR, ""),) * (row.name not in _LINEAR) + ((Detail.NAME, row.name),)
    return wiring.merge(
        marked(flow, (Detail.ROLE, roles[read]), *marks) if read in roles else marked(flow, *marks)
        for read, flow in flows.items()
    )


def _option(row: Operation, wiring: Wiring) -> int | None:
    """Return the number in `chosen == 3` or `mask[3]`, which picks an expert's tokens."""
    if row.name not in ("eq", "getitem") or len(row.reads) != 1:
        return None
    source, slot = row.reads[0]
    if "float" in (wiring.weights.rows[source].results[slot].dtype or ""):
        return None
    given = (row.arguments or {}).get("other" if row.name == "eq" else "key")
    numbers = [x for x in (given if isinstance(given, list) else [given]) if type(x) is int]
    return numbers[0] if len(numbers) == 1 else None


def _sources(flow: Flow, wiring: Wiring) -> frozenset[int]:
    """Return the nodes upstream of a value, without the inputs. A mask then has none."""
    return frozenset(at for at in flow if not wiring.nodes[at].is_input_or_output)


def _product_roles(
    row: Operation, flows: dict[Result, Flow], wiring: Wiring
) -> dict[Result | None, str]:
    """Return the roles of a product's factors. If one of them is scores, rename its flow."""
    factors = factors_of(row)
    shapes = [shape_of(wiring.record, each) for each in factors]
    terms = product_terms(row, shapes) if len(factors) == 2 else None
    if terms is None:
        return {factor: f"operand {at}" for at, factor in enumerate(factors)}
    are_scores = [
        any(_LEFT in route or _RIGHT in route for route in flows.get(factor, {}).values())
        for factor in factors
    ]
    if sum(are_scores) == 1:
        at = are_scores.index(True)
        own = [x for x in terms[at] if (x in terms[1 - at]) != (x in terms[2])]
        sums_right = bool(own) and own[-1] not in terms[2]
        # Linear attention may compute `q @ (k.mT @ v)`. The values give the last dimension.
        scores = flows[factors[at]]
        has_values = terms[2][-1:] not in terms[1 - at] and all(
            _SOFTMAX not in x for x in scores.values()
        )
        kept = _VALUE if has_values else _QUERY
        scores = _renamed(
            scores, {_LEFT: kept, _RIGHT: _KEY} if sums_right else {_LEFT: _KEY, _RIGHT: kept}
        )
        flows[factors[at]] = {
            x: tuple(m for m in route if m != _SOFTMAX) for x, route in scores.items()
        }
        return {factors[1 - at]: "query" if has_values else "value"}
    free = [letter for letter in terms[2] if (letter in terms[0]) != (letter in terms[1])]
    right = 0 if len(free) > 1 and free[-1] in terms[0] else 1
    return {factors[1 - right]: "left", factors[right]: "right"}


def _renamed(flow: Flow, names: dict[Mark, Mark]) -> Flow:
    return {at: tuple(names.get(mark, mark) for mark in route) for at, route in flow.items()}

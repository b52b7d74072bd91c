"""Mark the ops between two nodes of a wiring, above all with the role of each operand.

Attention that is written out has two products, and any order of their factors is in use. The first
product marks its factors "left" and "right", by the dimension of the scores that they give. The
second shows which of those it sums over. That factor was the key, and the other one the query.
"""

from __future__ import annotations

from modflow.analysis.matching import moves
from modflow.analysis.matching.moves import operand_of, shape_of
from modflow.analysis.matching.uses import PRODUCTS, factors_of, product_terms
from modflow.analysis.matching.weights import is_second_term
from modflow.analysis.matching.wiring import Detail, Flow, Mark, Wiring
from modflow.record import Operation, Result

ATTENTION_ROLES = ("query", "key", "value")
_LONGEST_ROUTE = 48  # Later marks are dropped, so that a long loop of ops takes linear time.
_UNMARKED = frozenset({"dropout", "repeat", "repeat_interleave", "softmax"})
_LINEAR = frozenset({*moves.JOINS, *PRODUCTS, "einsum", "add", "sub", "mul", "div", "neg"})
_LEFT, _RIGHT = (Detail.ROLE, "left"), (Detail.ROLE, "right")
_QUERY, _KEY = (Detail.ROLE, "query"), (Detail.ROLE, "key")


def marked(flow: Flow, *marks: Mark) -> Flow:
    return {source: (route + marks)[:_LONGEST_ROUTE] for source, route in flow.items()}


def through(row: Operation, flows: dict[Result, Flow], wiring: Wiring) -> Flow:
    """Return the flow of the result of an op without weights, from those of what it reads."""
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


def _sources(flow: Flow, wiring: Wiring) -> frozenset[int]:
    """Return the nodes behind a value. Masks and positions, which have only inputs, have none."""
    return frozenset(at for at in flow if not wiring.nodes[at].is_port)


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
        names = {_LEFT: _QUERY, _RIGHT: _KEY} if sums_right else {_LEFT: _KEY, _RIGHT: _QUERY}
        flows[factors[at]] = _renamed(flows[factors[at]], names)
        return {factors[1 - at]: "value"}
    free = [letter for letter in terms[2] if (letter in terms[0]) != (letter in terms[1])]
    right = 0 if len(free) > 1 and free[-1] in terms[0] else 1
    return {factors[1 - right]: "left", factors[right]: "right"}


def _renamed(flow: Flow, names: dict[Mark, Mark]) -> Flow:
    return {at: tuple(names.get(mark, mark) for mark in route) for at, route in flow.items()}

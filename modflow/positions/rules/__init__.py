"""A rule for each op, which says how it moves and combines the elements of its operands.

A rule takes a `Call`, and returns the state of each result, or None for a form of the call that it
does not know. An op without a rule may combine everything with everything.
"""

from modflow.positions.rules import elementwise, indexing, layers, moving, products, sequences
from modflow.positions.rules.registry import RULES, Call, Rule
from modflow.tracing.ops import Op
from modflow.tracing.ops.channels.computing import pointwise

__all__ = [
    "Call",
    "elementwise",
    "indexing",
    "layers",
    "moving",
    "products",
    "rule_for",
    "sequences",
]


def rule_for(op: Op) -> Rule | None:
    """Return an op's rule. Every op that the op table or torch calls pointwise has one."""
    return RULES.get(op.qualified_name) or (elementwise.each if op.channels is pointwise else None)

"""The op table: one entry for each op of which torch's schemas do not tell enough.

To teach modflow an op, add a `define` call to the file for its subject:

    define("linear", cost=costs.linear, channels=layers.linear)

The keywords are the fields of `Op`, which `entry.py` explains. An op needs no entry to be traced:
without one it counts as reading all its operands, and it fixes their channels unless torch tags
it as pointwise.
"""

# Importing a subject adds its entries.
from modflow.tracing.ops.table import (  # noqa: F401
    arithmetic,
    autograd,
    indexing,
    layers,
    queries,
    tensors,
)
from modflow.tracing.ops.table.registry import ENTRIES

__all__ = ["ENTRIES"]

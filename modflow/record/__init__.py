"""A whole trace as plain data, with no tensors or modules. Every view and query is built on it.

`tracing/lowering/` makes a `Record`, and `formats/` saves and loads it. Nothing here imports torch.

- `tables.py` defines the record and its rows, with the lookups that other code shares.
- `names.py` makes node ids, and works with class names, paths and dtype names.
- `constants.py` finds the ops that depend on no input and no weight.
- `schema.py` converts a record to and from JSON data, and `migrations.py` upgrades older files.
"""

from modflow.record.names import Ids, call_name, class_name, common_parts, item_size, qualified_name
from modflow.record.tables import (
    Call,
    Module,
    Operation,
    Record,
    Result,
    Shape,
    Step,
    TensorType,
    Weight,
)

__all__ = [
    "Call",
    "Ids",
    "Module",
    "Operation",
    "Record",
    "Result",
    "Shape",
    "Step",
    "TensorType",
    "Weight",
    "call_name",
    "class_name",
    "common_parts",
    "item_size",
    "qualified_name",
]

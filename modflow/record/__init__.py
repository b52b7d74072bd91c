"""A whole trace as plain data: no tensors and no modules. Every view and answer comes from it."""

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

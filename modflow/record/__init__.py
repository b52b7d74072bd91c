"""A whole trace as plain data: no tensors and no modules. Every view and answer comes from it."""

from modflow.record.names import Ids, class_name, common_parts, qualified_name
from modflow.record.tables import Call, Module, Record, Shape, Step, Weight

__all__ = [
    "Call",
    "Ids",
    "Module",
    "Record",
    "Shape",
    "Step",
    "Weight",
    "class_name",
    "common_parts",
    "qualified_name",
]

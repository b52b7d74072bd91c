"""Read the operands, shapes and arguments of recorded ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from modflow.record import Operation, Record, Result, Shape


def is_operand(argument: object) -> bool:
    """Tell whether a recorded argument stands for a tensor."""
    return isinstance(argument, dict) and "operand" in argument


def is_padded_or_dilated(arguments: dict[str, object]) -> bool:
    return any(
        np.any(np.array(arguments.get(x, n)) != n) for x, n in (("padding", 0), ("dilation", 1))
    )


def shape_of(record: Record, result: Result) -> Shape:
    """Return the shape of one result of an operation. A ragged tensor counts as a scalar."""
    results = (record.operations or [])[result[0]].results
    return (results[result[1]].shape or ()) if result[1] < len(results) else ()


def operand_of(row: Operation, name: str) -> Result | None:
    """Return the tensor that an op was passed for a parameter, or None if it got no tensor."""
    value: Any = (row.arguments or {}).get(name)
    return row.operands[value["operand"]] if is_operand(value) else None


def squeezed(shape: Shape | None) -> Shape:
    return tuple(size for size in shape or () if size != 1)


def is_second_term(row: Operation, operand: Result) -> bool:
    """Tell whether an operand is the one that `sub` subtracts, or by which `div` divides."""
    return (operand_of(row, "other") == operand) != bool((row.arguments or {}).get("reflected"))

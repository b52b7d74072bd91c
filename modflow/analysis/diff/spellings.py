"""Bring an op's recorded arguments into one form, so that two spellings of a call are equal.

The tracer names arguments as torch does, which leaves some differences. `torch.split` and
`Tensor.split` have their own names for their parameters, and `torch.sub(other=y, input=x)` numbers
its operands in another order than `x - y`.

Saved graphs may also hold names that the tracer no longer gives. They have `axis` as it was typed,
`other=2` for the `dim` of `torch.max(x, 2)`, and "1" or "2" for arguments that were not named.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from modflow.record import Operation

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_SYNONYMS_BY_OP = {
    "split": {"tensor": "input", "split_size_or_sections": "split_size"},
    "tensor": {"t": "data"},
    "setitem": {"1": "key", "2": "value"},
    "type": {"1": "dtype", "2": "non_blocking"},
    "cuda": {"1": "device", "2": "non_blocking"},
}
_STATISTICS = ("std", "var", "std_mean", "var_mean")
_TAKE_ANY_NUMBER_OF_TENSORS = (
    *("einsum", "broadcast_tensors", "block_diag", "cartesian_prod"),
    *("atleast_1d", "atleast_2d", "atleast_3d"),
)
# The tracer leaves out a default, but saved graphs have it if it was passed under NumPy's name.
_DEFAULT_DIMS = {
    **dict.fromkeys(("cat", "stack", "chunk", "unbind", "tensor_split", "split_with_sizes"), 0),
    **dict.fromkeys(("sort", "argsort", "topk"), -1),
}


def usual_spelling(row: Operation, rows: Sequence[Operation]) -> tuple[dict[str, Any], list[int]]:
    """Return an op's arguments under their usual names, and the usual order of its operands.

    The order lists positions in `row.operands`. The operands in the arguments are renumbered to it.
    `rows` are all the ops of the record.
    """
    synonyms = _SYNONYMS | _SYNONYMS_BY_OP.get(row.name, {})
    arguments = {synonyms.get(key, key): value for key, value in (row.arguments or {}).items()}
    _correct_names(row, arguments)
    if row.name == "where" and _has_values_as_condition(row, rows) and "input" in arguments:
        arguments["condition"], arguments["input"] = arguments["input"], arguments["condition"]
    order = list(dict.fromkeys([*_operands_in([*arguments.values()]), *range(len(row.operands))]))
    return {key: _renumbered(value, order) for key, value in arguments.items()}, order


def without_brackets(value: Any) -> Any:
    """Return the item of a list of one, since `sum(1)` is `sum([1])`. Return any other value."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _correct_names(row: Operation, arguments: dict[str, Any]) -> None:
    """Change, in place, the arguments that a saved graph has under the wrong parameter."""
    name, size = row.name, arguments.get("size")
    has_dimensions = any(result.shape for result in row.results)
    if name in ("max", "min") and type(arguments.get("other")) is int:
        arguments["dim"] = arguments.pop("other")
    elif name in _STATISTICS and type(arguments.get("unbiased")) is int:
        arguments["dim"] = arguments.pop("unbiased")
    elif name in _STATISTICS and arguments.keys() == {"input"} and has_dimensions:
        arguments["dim"] = 1  # It was taken for `unbiased=True`, which is the default.
    elif name in ("add", "sub") and isinstance(arguments.get("other"), int | float):
        if isinstance(arguments.get("alpha"), dict):  # The deprecated `add(x, 2, y)`
            arguments["other"], arguments["alpha"] = arguments["alpha"], arguments["other"]
    elif name == "repeat_interleave" and type(arguments.get("repeats")) is int:
        arguments.setdefault("input", {"operand": 0})
    elif name == "view" and isinstance(without_brackets(size), str):
        arguments["dtype"] = without_brackets(arguments.pop("size"))
    elif name == "randint" and isinstance(size, list) and size[1:] and isinstance(size[1], list):
        arguments.update(low=arguments.get("high"), high=size[0], size=size[1])
    elif name in _TAKE_ANY_NUMBER_OF_TENSORS and "input" in arguments:
        values = [arguments.pop(key) for key in list(arguments) if key == "input" or key.isdigit()]
        if isinstance(values[0], str):
            arguments["equation"] = values.pop(0)
        arguments["tensors"] = values
    for key, default in (("keepdim", False), ("dim", _DEFAULT_DIMS.get(name))):
        if key in arguments and arguments[key] == default:
            del arguments[key]
    for key in ("device", "non_blocking"):  # The tracer records neither.
        arguments.pop(key, None)


def _has_values_as_condition(row: Operation, rows: Sequence[Operation]) -> bool:
    """Return whether a saved graph names the `x` of `x.where(mask, y)` as the condition."""
    if (row.arguments or {}).get("condition") != {"operand": 0} or not any(row.operands[:1]):
        return False
    source, slot = row.operands[0] or (0, 0)
    results = rows[source].results[slot : slot + 1]
    return any(each.dtype not in (None, "bool", "uint8") for each in results)


def _operands_in(value: Any) -> Iterator[int]:
    """Yield the position of each operand in a recorded argument."""
    if isinstance(value, dict) and type(value.get("operand")) is int:
        yield value["operand"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _operands_in(item)


def _renumbered(value: Any, order: list[int]) -> Any:
    """Return a recorded argument in which each operand is numbered by its place in `order`."""
    if isinstance(value, dict):
        if type(value.get("operand")) is int:
            return {"operand": order.index(value["operand"])}
        return {key: _renumbered(item, order) for key, item in value.items()}
    return [_renumbered(item, order) for item in value] if isinstance(value, list) else value

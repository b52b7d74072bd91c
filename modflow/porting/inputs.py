"""Give two models the same input, although their arguments may have other names and layouts."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modflow.analysis.matching.pairing import Pairing
from modflow.errors import ModflowError
from modflow.record import Record
from modflow.tracing import nested
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import run_facts
from modflow.tracing.inputs.example import Example, dtype_and_device, from_data, parameters_of
from modflow.tracing.modules.layers import walk

# Batch first against sequence first, and channels first against channels last.
_LAYOUTS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x.transpose(0, 1),
    lambda x: x.movedim(1, -1),
    lambda x: x.movedim(-1, 1),
)


def same_inputs(
    a: Outcome, b: Outcome, input_data: Any, byte_limit: int, records: tuple[Record, Record]
) -> tuple[Example, list[Example], list[str]]:
    """Return the first model's arguments, those to try on the second, and notes.

    The second model has two candidates if it was traced with its input in another layout.
    """
    traced = [outcome.example.make(on_meta=False) for outcome in (a, b)]
    ours, theirs = _with_values(a.example, traced[0]), _with_values(b.example, traced[1])
    if input_data is not None:
        given = replace(from_data(input_data), method=ours.method)
        given.fit_to(list(walk(run_facts(a.graph).model)), None, byte_limit)
        plain = {
            k: v for k, v in ours.kwargs.items() if not _has_tensor(v) and k not in given.names
        }
        ours = replace(ours, args=given.args, kwargs=plain | given.kwargs, names=given.names)
    if any(tensor.is_meta for tensor in nested.tensors_in(ours.named)):
        raise ModflowError("The input is on the meta device. Pass real tensors as input_data=.")
    names = _paired_names(ours, theirs, [x.name for x in _parameters(b)], records)
    notes = []
    for outcome, example, shared in ((a, ours, names), (b, theirs, names.values())):
        optional = {x.name for x in _parameters(outcome) if x.default is not x.empty}
        for name in [k for k, v in example.named.items() if _has_tensor(v) and k not in shared]:
            if name in optional and name in example.kwargs:
                del example.kwargs[name]
                notes.append(f"{name} is left out, since only one model was given it")
            else:
                notes.append(f"only one model takes {name}")
    candidates = []
    for is_moved in (True, False):
        example, has_moved = theirs, False
        for name, other in names.items():
            value = ours.named[name]
            if is_moved and (move := _layout(traced[0].get(name), traced[1].get(other))):
                value, has_moved = move(value).contiguous(), True
            value = _cast(value, b, traced[1].get(other))
            if other in example.named:
                example = example.with_argument(other, value)
            else:
                example = replace(example, kwargs=example.kwargs | {other: value})
        if has_moved or not is_moved:
            candidates.append(_placed(example, b))
    for name, value in ours.named.items():
        ours = ours.with_argument(name, _cast(value, a, traced[0].get(name)))
    return _placed(ours, a), candidates, notes


def _with_values(example: Example, values: dict[str, Any]) -> Example:
    args = tuple(values[name] for name in example.names)
    return replace(example, args=args, kwargs={name: values[name] for name in example.kwargs})


def _has_tensor(value: Any) -> bool:
    return bool(nested.tensors_in(value))


def _parameters(outcome: Outcome) -> list[inspect.Parameter]:
    return parameters_of(run_facts(outcome.graph).model, outcome.example.method)


def _paired_names(
    ours: Example, theirs: Example, parameters: list[str], records: tuple[Record, Record]
) -> dict[str, str]:
    """Map the first model's tensor arguments to the second's: by name, wiring or order."""
    left, right = ([k for k, v in x.named.items() if _has_tensor(v)] for x in (ours, theirs))
    names = {name: name for name in left if name in right}
    if len(left) - len(names) > 1:
        wired = _wired_inputs(Pairing(*records, {})).items()
        names |= {x: y for x, y in wired if x in left and y in right and not {x, y} & {*names}}
    left, right = [x for x in left if x not in names], [x for x in right if x not in names.values()]
    if len(left) == len(right):
        return names | dict(zip(left, right, strict=True))
    if not names:
        names = dict(zip(left[:1], right[:1], strict=False))
    return {x: x for x in left if x in parameters and x not in names.values()} | names


def _wired_inputs(pairing: Pairing) -> dict[str, str]:
    """Map each argument to the one of the second model that leads to the same pairs of layers."""
    sides: list[dict[frozenset[int], list[str]]] = [{}, {}]
    for side, (wiring, found) in enumerate(zip(pairing.wirings, sides, strict=True)):
        for at, node in enumerate(wiring.nodes):
            if node.kind == "input":
                reached = (wiring.ancestors[pair[side][0]] >> at & 1 for pair in pairing.node_pairs)
                key = frozenset(n for n, is_reached in enumerate(reached) if is_reached)
                found.setdefault(key, []).append(wiring.weights.rows[node.row].name)
    unique = (key for key in sides[0] if len(sides[0][key]) == len(sides[1].get(key, ())) == 1)
    return {sides[0][key][0]: sides[1][key][0] for key in unique}


def _layout(ours: Any, theirs: Any) -> Callable[[Tensor], Tensor] | None:
    """Return the move that gives one traced input the shape of the other, if they differ so."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)) or ours.ndim < 2:
        return None
    fitting = [move for move in _LAYOUTS if move(ours).shape == theirs.shape]
    if ours.shape == theirs.shape:  # Only the values can show that a square input was transposed.
        is_known = not (ours.is_meta or theirs.is_meta) and not torch.equal(
            ours, theirs := theirs.to(ours)
        )
        fitting = [move for move in fitting if is_known and torch.equal(move(ours), theirs)]
    return next(iter(fitting), None)


def _cast(value: Any, outcome: Outcome, traced: Any) -> Any:
    """Return an argument with its floats in the model's dtype, on the traced argument's device."""
    facts = run_facts(outcome.graph)
    dtype = dtype_and_device(list(walk(facts.model)))[0]
    template = next(iter(nested.tensors_in(traced)), torch.empty(0, dtype=dtype, device="cpu"))
    # A model in half precision may take one argument, such as a time step, in float32.
    weight_dtypes = {f"torch.{weight.dtype}" for weight in facts.weights}
    if template.is_floating_point() and str(template.dtype) not in weight_dtypes:
        dtype = template.dtype
    device = "cpu" if template.is_meta else template.device
    return nested.replace(value, lambda x: x.to(device, dtype if x.is_floating_point() else None))


def _placed(example: Example, outcome: Outcome) -> Example:
    return example.on_device_of(list(walk(run_facts(outcome.graph).model)), [])

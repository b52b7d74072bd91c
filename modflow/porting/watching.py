"""Catch the tensors of a real run that the checks ask for, and take the randomness out of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modflow.analysis.matching.routes import ATTENTION_ROLES
from modflow.porting.checks import Probe
from modflow.porting.distance import Value
from modflow.record import Record
from modflow.tracing import nested, ops
from modflow.tracing.facts import OpFacts, facts_of
from modflow.tracing.observer import Arguments, LiveRun, Observer, OpEvent

_Address = tuple[str, str, int]  # a call's id, an op's name, and which such op of that call
# Equal seeds give other noise in another layout or dtype, so these ops give a constant instead.
_NOISE = {"rand": 0.25, "rand_like": 0.25, "randn": 0.5, "randn_like": 0.5}
_NOISE_IN_PLACE = {"uniform": 0.25, "normal": 0.5}


def has_dropout(record: Record) -> bool:
    """Tell whether a run has dropout that is on. A record leaves out default arguments."""
    for row in record.operations or ():
        given = row.arguments or {}
        rate = given.get("p", 0.5) if "dropout" in row.name else given.get("dropout_p")
        if rate and given.get("training", given.get("train", True)):
            return True
    return False


class Catcher(Observer):
    """Hands each probed tensor to `receive` as soon as it exists, and the outputs at the end.

    The tensor is the model's own, so `receive` must clone what it keeps.
    """

    def __init__(
        self,
        record: Record,
        probes: Iterable[Probe],
        receive: Callable[[Probe, Value], None],
        stops_dropout: bool,
    ) -> None:
        self._receive, self._probes = receive, dict[_Address, list[Probe]]()
        self._stops_dropout = stops_dropout
        addresses, counts = [], Counter[tuple[str, str]]()
        for row in record.operations or ():
            name = record.calls[row.call].id, row.name if row.kind in ("op", "escape") else ""
            counts[name] += 1
            addresses.append((*name, counts[name]))
        for probe in probes:
            self._probes.setdefault(addresses[probe.result[0]], []).append(probe)

    def start(self, run: LiveRun) -> None:
        self._counts, self._outputs = Counter[tuple[str, str]](), list[tuple[Probe, Value]]()

    def before_op(self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if op.values.is_random:
            torch.manual_seed(0)
        if op.values.is_random and self._stops_dropout:
            # `torch.nn.functional` passes these arguments on by keyword.
            if "dropout" in op.name and "training" in kwargs:
                kwargs = kwargs | {"training": False}
            elif op.name == "scaled_dot_product_attention" and len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            elif "dropout_p" in kwargs:
                kwargs = kwargs | {"dropout_p": 0.0}
        return args, kwargs

    def after_op(self, event: OpEvent) -> Any:
        noise = _NOISE_IN_PLACE if event.op.memory.in_place else _NOISE
        if event.op.name in noise:
            event.result.detach().fill_(noise[event.op.name])
        for facts in map(facts_of, event.nodes):
            assert isinstance(facts, OpFacts)
            name = event.call_id, facts.signature.op.qualified_name
            self._counts[name] += 1
            for probe in self._probes.get((*name, self._counts[name]), ()):
                if len(event.nodes) == 1 and (value := _value_of(probe, event)):
                    if probe.is_output:
                        self._outputs.append((probe, value))
                    else:
                        self._receive(probe, value)
        return event.result

    def finish(self) -> None:
        """Hand over the outputs, after the run."""
        while self._outputs:
            self._receive(*self._outputs.pop())


def _value_of(probe: Probe, event: OpEvent) -> Value | None:
    """Return the probed tensor of an op, or None if it is no ordinary dense tensor."""
    tensors = nested.tensors_in(event.result)[probe.result[1] :]
    if probe.projection:
        tensors = [_projection(probe.projection, event)]
    if not tensors or tensors[0].is_nested or tensors[0].layout is not torch.strided:
        return None
    return Value(tensors[0].detach(), probe.channel_dims)


def _projection(role: str, event: OpEvent) -> Tensor:
    """Compute the queries, keys or values that `nn.MultiheadAttention` does not return."""
    signature, tensors = ops.signature_of(event.op, event.args, event.kwargs)
    given, place = signature.named(tensors), ATTENTION_ROLES.index(role)
    weight, bias = (
        None if given[name] is None else given[name].chunk(3)[place]
        for name in ("in_proj_weight", "in_proj_bias")
    )
    return functional.linear(
        given[role], given[f"{role[0]}_proj_weight"] if weight is None else weight, bias
    )

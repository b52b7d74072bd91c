"""Run two models on one input, and find the first pair of layers whose results disagree.

Both models are traced again on that input in eval mode, and paired. The first then runs for real,
and its probed tensors are kept. As the second runs, each of its tensors is compared at once, and
the kept one is dropped.

Rounding errors grow from layer to layer, and a fault makes them jump. So by default a pair
disagrees if its error is above what its dtype explains, and also ten times the largest before it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.wiring import Wiring
from modflow.editing import models
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError
from modflow.options import Limits
from modflow.porting import report
from modflow.porting.checks import Check, Probe, checks_of
from modflow.porting.distance import Value, channels_last, relative_error
from modflow.porting.inputs import same_inputs
from modflow.porting.results import Comparison
from modflow.porting.watching import Catcher, has_dropout
from modflow.record import Record
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import run_facts
from modflow.tracing.inputs.example import Example
from modflow.tracing.lowering import lower
from modflow.tracing.start import repeat, watch

# The relative error that rounding can cause within one layer, by the coarsest dtype in either run.
_ROUNDING = {"float64": 1e-11, "float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}
_GROWTH = 10  # by how much one layer may amplify the error before it


def compare(
    a: Outcome,
    b: Outcome,
    input_data: Any,
    tolerance: float | None,
    limits: Limits,
    records: tuple[Record, Record],
) -> Comparison:
    """Compare two traced models. `modflow.compare` explains the arguments."""
    for outcome, which in ((a, "first"), (b, "second")):
        if any(tensor.is_meta for _, _, tensor in models.slots(run_facts(outcome.graph).model)):
            raise ModflowError(
                f"compare runs both models, but the {which} has weights on the meta device. Load "
                "its weights, or use match, which needs none."
            )
    example, candidates, notes = same_inputs(a, b, input_data, limits.input_bytes, records)
    ours = _Run.of(a, example, "first", limits)
    results: list[tuple[int, Comparison]] = []
    for candidate in candidates:
        try:
            results.append(_compare(ours, _Run.of(b, candidate, "second", limits), tolerance))
        except ModflowError:
            if candidate is candidates[-1] and not results:
                raise
        if results and results[-1][1].first is None:
            break
    # Of two layouts of the input, the right one agrees for longer.
    best = max(reversed(results), key=lambda result: result[0])[1]
    return replace(best, notes=notes + best.notes)


@dataclass
class _Run:
    """A model with its input, and the record of its run on that input in eval mode."""

    model: torch.nn.Module
    example: Example
    record: Record
    which: str
    limits: Limits

    @classmethod
    def of(cls, traced: Outcome, example: Example, which: str, limits: Limits) -> _Run:
        model, options = run_facts(traced.graph).model, replace(traced.options, mode="eval")
        again = replace(traced, example=example, options=replace(options, for_editing=False))
        outcome = sparing_stores(model, lambda: repeat(again, gradients=False))
        _raise_if_failed(outcome, which)
        return cls(model, outcome.example, lower(outcome.graph, consume=True), which, limits)

    def catch(
        self, probes: Iterable[Probe], receive: Callable[[Probe, Value], None], other: _Run
    ) -> None:
        """Run the model for real, and pass each probed tensor to `receive`.

        Dropout that stays on in eval mode is a fault, unless the `other` model has some too.
        """
        probes, state = list(probes), self.model.state_dict()
        for probe in probes:
            if probe.key in state:
                receive(probe, Value(state[probe.key].squeeze()))
        catcher = Catcher(
            self.record, [x for x in probes if x.key is None], receive, has_dropout(other.record)
        )
        arguments = self.model, self.example, self.record, self.limits, catcher
        _raise_if_failed(sparing_stores(self.model, lambda: watch(*arguments)), self.which)
        catcher.finish()


def _raise_if_failed(outcome: Outcome, which: str) -> None:
    if outcome.error:
        raise ModflowError(
            f"The {which} model fails on the input of the comparison: "
            f"{str(outcome.error).splitlines()[0]} Both models must take the first one's input."
        ) from outcome.error


def _compare(a: _Run, b: _Run, tolerance: float | None) -> tuple[int, Comparison]:
    """Return the number of checks that hold before the first that fails, and the comparison."""
    pairing = Pairing(a.record, b.record, {})
    rounding = max(_rounding(a), _rounding(b))
    # In low precision a class or a token may flip, so integer outputs are then not compared.
    checks = checks_of(pairing, with_integers=rounding <= _ROUNDING["float32"])
    _measure(a, b, checks)
    _share_out_ties(checks)
    seen = [check for check in checks if check.errors]
    if not any(check.options[0][0].key is None for check in seen):
        raise ModflowError(
            "The two models have no results to compare: no layer has a partner. "
            "Print modflow.match(a, b) to see what they are made of."
        )
    at = _first_failure(seen, pairing.a, tolerance, rounding)
    errors: dict[str, float] = {}
    for check in seen:
        error = (
            math.inf
            if check.error is None and at is not None and check is seen[at]
            else check.error
        )
        names = [check.best[0].name] if check.node is None else pairing.a.names([check.node])
        if error is not None:
            errors.update({name: max(error, errors.get(name, 0)) for name in names})
    first = None if at is None else report.divergence(seen[at], seen[:at], pairing)
    notes = list(report.notes(pairing, checks, seen[:at], first is None and tolerance is None))
    return math.inf if at is None else at, Comparison(errors, first, notes)  # type: ignore[return-value]


def _measure(a: _Run, b: _Run, checks: list[Check]) -> None:
    """Run both models, and store in each check how far its tensors are apart."""
    uses = {y: (check, at, x) for check in checks for at, (x, y) in enumerate(check.options)}

    def identity(probe: Probe) -> Any:
        return probe.result, probe.projection, probe.key, probe.is_output

    # The pieces of a fused projection share one kept tensor.
    kept: dict[Any, torch.Tensor] = {}
    users = Counter(identity(x) for _, _, x in uses.values())

    def keep(probe: Probe, value: Value) -> None:
        kept[identity(probe)] = value.tensor if probe.key else value.tensor.clone()

    def measure(probe: Probe, value: Value) -> None:
        check, at, ours = uses[probe]
        if (tensor := kept.get(identity(ours))) is None:
            return
        users[identity(ours)] -= 1
        if not users[identity(ours)]:
            del kept[identity(ours)]
        both = _piece(ours, Value(tensor, ours.channel_dims)), _piece(probe, value)
        check.errors[at] = relative_error(*both, broadcasts=check.broadcasts)
        if check.errors[at] == check.error:
            check.shapes = [tuple(each.tensor.shape) for each in both]
            check.non_finite = tuple(not x.tensor.isfinite().all() for x in both)  # type: ignore[assignment]

    a.catch({identity(x): x for _, _, x in uses.values()}.values(), keep, b)
    b.catch(uses, measure, a)


def _share_out_ties(checks: list[Check]) -> None:
    """Take from each check of a tie the partners that agree better with another check."""
    tied = [x for x in checks if x.is_tie and x.error is not None]
    for check in sorted(tied, key=lambda check: check.error or 0):
        taken = check.best[1].name
        for other in tied:
            rest = {at: x for at, x in other.errors.items() if other.options[at][1].name != taken}
            if other is not check and rest and (other.error or 0) > (check.error or 0):
                other.errors = rest


def _piece(probe: Probe, value: Value) -> Value:
    """Return the channels of a fused projection's result that a probe asks for."""
    if probe.channels is None:
        return value
    tensor = channels_last(value)
    return Value(tensor[..., torch.from_numpy(probe.channels).to(tensor.device)], (-1,))


def _rounding(run: _Run) -> float:
    """Return the relative error that rounding can cause within one layer of a run."""
    rows = run.record.operations or []
    dtypes = {result.dtype for row in rows for result in row.results}
    if any(tensor.is_cuda for _, _, tensor in models.slots(run.model)):
        dtypes.add("float16")  # CUDA may compute float32 in TF32, which is as precise as that.
    return max(_ROUNDING.get(dtype or "", 0) for dtype in dtypes)


def _first_failure(
    checks: list[Check], wiring: Wiring, tolerance: float | None, rounding: float
) -> int | None:
    """Return the index of the first check that fails, or None.

    Results of different sizes count only if the next that can be compared disagree too. One model
    may normalize all tokens and the other only the class token, which changes no output.
    """
    measured: dict[int, float] = {}
    largest, size_mismatch = 0.0, None
    for at, check in enumerate(checks):
        if check.error is None:
            size_mismatch = at if size_mismatch is None else size_mismatch
            continue
        before = largest
        if check.node is not None:
            bits = wiring.ancestors[check.node]
            before = max((x for node, x in measured.items() if bits >> node & 1), default=0)
        limit = max(rounding, _GROWTH * before) if tolerance is None else tolerance
        follows_mismatch = size_mismatch is not None and _follows(
            check, checks[size_mismatch], wiring
        )
        if check.error > limit or check.error == math.inf:
            return size_mismatch if follows_mismatch else at
        size_mismatch = None if follows_mismatch else size_mismatch
        if check.node is not None and check.error > before:
            measured[check.node] = check.error
        largest = max(largest, check.error)
    return size_mismatch


def _follows(check: Check, earlier: Check, wiring: Wiring) -> bool:
    if check.node is None or earlier.node is None:
        return True
    return bool(wiring.ancestors[check.node] >> earlier.node & 1)

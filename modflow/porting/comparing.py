"""Run two models on one input, and find the first pair of layers whose results disagree.

Both models are traced again on that input in eval mode, and paired. The first then runs for real,
and its probed tensors are kept. As the second runs, each of its tensors is compared at once, and
the kept one is dropped.

Rounding errors grow from layer to layer, and a fault makes them jump. So by default a pair
disagrees if its error is above what its dtype explains, and also ten times the largest before it.
"""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from modflow.analysis.diff.operations import argument_text
from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.wiring import Wiring
from modflow.editing import models
from modflow.editing.stores import sparing_stores
from modflow.errors import ModflowError
from modflow.options import Limits
from modflow.porting.checks import Check, Probe, checks_of
from modflow.porting.distance import Value, channels_last, relative_error
from modflow.porting.inputs import same_inputs
from modflow.porting.results import Comparison, Divergence
from modflow.porting.watching import Catcher
from modflow.record import Operation, Record
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import run_facts
from modflow.tracing.inputs.example import Example
from modflow.tracing.lowering import lower
from modflow.tracing.start import repeat, watch
from modflow.wording import shapes_text, some

# The relative error that rounding can cause within one layer, by the coarsest dtype in either run.
_ROUNDING = {"float64": 1e-11, "float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}
_GROWTH = 10  # by how much one layer may amplify the error before it
_MOST_OPS = 40  # in the text of a divergence


def compare(
    a: Outcome, b: Outcome, input_data: Any, tolerance: float | None, limits: Limits
) -> Comparison:
    """Compare two traced models. `modflow.compare` explains the arguments."""
    for outcome, which in ((a, "first"), (b, "second")):
        if any(tensor.is_meta for _, _, tensor in models.slots(run_facts(outcome.graph).model)):
            raise ModflowError(
                f"compare runs both models, but the {which} has weights on the meta device. Load "
                "its weights, or use match, which needs none."
            )
    example, candidates, notes = same_inputs(a, b, input_data, limits.input_bytes)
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

    def catch(self, probes: Iterable[Probe], receive: Callable[[Probe, Value], None]) -> None:
        """Run the model for real, and pass each probed tensor to `receive`."""
        probes, state = list(probes), self.model.state_dict()
        for probe in probes:
            if probe.key in state:
                receive(probe, Value(state[probe.key].squeeze()))
        catcher = Catcher(self.record, [x for x in probes if x.key is None], receive)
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
    checks = checks_of(pairing)
    _measure(a, b, checks)
    seen = [check for check in checks if check.errors]
    if not any(check.options[0][0].key is None for check in seen):
        raise ModflowError(
            "The two models have no results to compare: no layer has a partner. "
            "Print modflow.match(a, b) to see what they are made of."
        )
    rounding = max(_rounding(a), _rounding(b))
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
    first = None if at is None else _divergence(seen[at], seen[:at], pairing)
    notes = list(_notes(pairing, checks, seen[:at], first is None and tolerance is None))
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

    a.catch({identity(x): x for _, _, x in uses.values()}.values(), keep)
    b.catch(uses, measure)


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
    largest, unlike = 0.0, None
    for at, check in enumerate(checks):
        if check.error is None:
            unlike = at if unlike is None else unlike
            continue
        before = largest
        if check.node is not None:
            bits = wiring.ancestors[check.node]
            before = max((x for node, x in measured.items() if bits >> node & 1), default=0)
        limit = max(rounding, _GROWTH * before) if tolerance is None else tolerance
        follows_unlike = unlike is not None and _follows(check, checks[unlike], wiring)
        if check.error > limit or check.error == math.inf:
            return unlike if follows_unlike else at
        unlike = None if follows_unlike else unlike
        if check.node is not None and check.error > before:
            measured[check.node] = check.error
        largest = max(largest, check.error)
    return unlike


def _follows(check: Check, earlier: Check, wiring: Wiring) -> bool:
    if check.node is None or earlier.node is None:
        return True
    return bool(wiring.ancestors[check.node] >> earlier.node & 1)


def _divergence(check: Check, agreed: list[Check], pairing: Pairing) -> Divergence:
    """Return the divergence at a check, with its text."""
    probes, error = check.best, math.inf if check.error is None else check.error
    finding = f"relative error {error:.2g}"
    if check.error is None:
        finding = f"the shapes are {' and '.join(shapes_text([x]) for x in check.shapes)}"
    elif error == math.inf:
        sides = [x for x, y in zip(("first", "second"), check.non_finite, strict=True) if y]
        finding = f"NaN or infinity in the {' and the '.join(sides)} model"
    lines = [f"first divergence: {probes[0].name} and {probes[1].name}, {finding}"]
    for side, (wiring, probe) in enumerate(zip(pairing.wirings, probes, strict=True)):
        names = {x.best[side].result[0]: x.best[side].name for x in agreed if x.error is not None}
        rows, starts = _ops_since(wiring, probe, names)
        steps = wiring.record.steps
        source = next((step.source for step in steps if step.name == probe.name), None)
        source = source or wiring.weights.rows[probe.result[0]].source
        lines.append(f"  {'ab'[side]}: {probe.name}{f'  at {source}' * bool(source)}")
        texts = [_op_text(row) for row in rows]
        if len(texts) > _MOST_OPS:
            texts[_MOST_OPS // 2 : -_MOST_OPS // 2] = ["…"]
        text = f"ops since {some(starts) or 'the input'}: {', '.join(texts)}"
        if probe.key is not None:
            text = "the weights themselves differ"
        lines += textwrap.wrap(text, 100, initial_indent=" " * 5, subsequent_indent=" " * 7)
    return Divergence(probes[0].name, probes[1].name, error, tuple(lines))


def _ops_since(
    wiring: Wiring, probe: Probe, agreed: dict[int, str]
) -> tuple[list[Operation], list[str]]:
    """Return the ops between the nearest results that agreed and a probe, and those results' names.

    Args:
        agreed: The name of each operation whose result agreed.
    """
    rows, end = wiring.weights.rows, probe.result[0]
    between, starts = {end}, set()
    for at in range(end, -1, -1):
        if at in between and (at == end or at not in agreed):
            between.update(source for source, _ in rows[at].reads)
        elif at in between:
            starts.add(at)
    # A residual stream leads back to every earlier block. Only the nearest results matter.
    nodes = {at: node.row for at, node in enumerate(wiring.nodes) if node.row in starts}
    implied = {y for at in nodes for x, y in nodes.items() if wiring.ancestors[at] >> x & 1}
    nearest = sorted(starts - implied)
    listed = [at for at in sorted(between - starts) if at > min(nearest, default=-1)]
    return [rows[at] for at in listed if rows[at].kind == "op"], [agreed[at] for at in nearest]


def _op_text(row: Operation) -> str:
    """Return an op with its arguments that are no tensors, such as `layer_norm(eps=0.001)`."""
    given = [
        f"{name}={argument_text(value)}"
        for name, value in (row.arguments or {}).items()
        if "'operand'" not in str(value) and name != "reflected"
    ]
    return f"{row.name}({', '.join(given)})" if given else row.name


def _notes(
    pairing: Pairing, checks: list[Check], agreed: list[Check], is_clean: bool
) -> Iterator[str]:
    """Yield what a comparison leaves open."""
    for side, which in enumerate(("first", "second")):
        if names := pairing.names(side, pairing.unpaired(side)):
            yield f"only the {which} model has {some(names)}"
    skipped = [x for x in checks if not x.errors] + [x for x in agreed if x.error is None]
    if names := list(dict.fromkeys(check.options[0][0].name for check in skipped)):
        yield f"{some(names)} could not be compared, as when the results have different sizes"
    if not any(check.errors and check.options[0][0].is_output for check in checks):
        yield "the outputs were not compared, since no two have the same size and the same layers"
    if spoiled := [check.best[0].name for check in agreed if all(check.non_finite)]:
        yield f"both models give NaN or infinity at {some(spoiled)}"
    largest = max((check.error or 0 for check in agreed), default=0)
    if is_clean and largest * _GROWTH > 1:
        yield (
            f"the error grows to {largest:.2g} without a jump, which could hide a fault; "
            "compare in a more precise dtype"
        )

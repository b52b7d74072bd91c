"""Word the result of `compare`: the text of a divergence, and the notes."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

from modflow.analysis.diff.operations import argument_text
from modflow.analysis.matching.doubts import doubts
from modflow.analysis.matching.operands import is_operand
from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.wiring import Wiring
from modflow.porting.checks import Check, Probe
from modflow.porting.results import Divergence
from modflow.record import Operation
from modflow.wording import shapes_text, some

_MOST_OPS = 40  # in the text of a divergence


def divergence(check: Check, agreed: list[Check], pairing: Pairing) -> Divergence:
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
        if name != "reflected"
        and not any(map(is_operand, value if isinstance(value, list) else [value]))
    ]
    return f"{row.name}({', '.join(given)})" if given else row.name


def notes(
    pairing: Pairing, checks: list[Check], agreed: list[Check], is_clean: bool
) -> Iterator[str]:
    """Yield what a comparison leaves open."""
    for side, which in enumerate(("first", "second")):
        if names := pairing.names(side, pairing.unpaired(side)):
            yield f"only the {which} model has {some(names)}"
    if len(agreed) < sum(bool(check.errors) for check in checks):
        yield from doubts(pairing)  # One of them may explain the divergence.
    skipped = [x for x in checks if not x.errors] + [x for x in agreed if x.error is None]
    if names := list(dict.fromkeys(check.options[0][0].name for check in skipped)):
        yield f"{some(names)} could not be compared, as when the results have different sizes"
    if not any(check.errors and check.options[0][0].is_output for check in checks):
        yield "the outputs were not compared, since no two of one size follow paired layers"
    if spoiled := [check.best[0].name for check in agreed if all(check.non_finite)]:
        yield f"both models give NaN or infinity at {some(spoiled)}"
    largest = max((check.error or 0 for check in agreed), default=0)
    if is_clean and largest > 0.1:
        yield (
            f"the error grows to {largest:.2g} without a jump, which could hide a fault; "
            "compare in a more precise dtype"
        )

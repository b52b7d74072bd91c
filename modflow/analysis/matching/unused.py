"""Pair the tensors that a run did not use, where two modules of one class hold them.

Examples are a batch norm's counter and a head that runs only in training. They have no wiring, but
the same attribute of the same class has the same job.
"""

from __future__ import annotations

from collections.abc import Iterator

from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.weights import Held
from modflow.analysis.matching.wiring import Wiring
from modflow.record import Record


def used_tensors(wiring: Wiring) -> set[Held]:
    return {held for node in wiring.nodes for slot in node.slots.values() for held in slot.tensors}


def unused_pairs(pairing: Pairing) -> Iterator[tuple[Held, Held]]:
    """Yield each unused tensor of the first model with its partner in the second."""
    a, b = pairing.wirings
    partners = _modules_of_one_class(pairing)
    used = used_tensors(a), used_tensors(b)
    spare = {key: x for x in a.weights.holders if x not in used[0] for key in a.weights.keys(x)}
    for held, holders in b.weights.holders.items():
        module: int | None = holders[0][0]
        while module is not None and module not in partners:
            module = b.record.modules[module].parent
        if held in used[1] or module is None or (partner := partners[module]) is None:
            continue
        inner = b.weights.keys(held)[0].removeprefix(b.record.modules[module].path or "")
        source = spare.get(f"{a.record.modules[partner].path}.{inner.lstrip('.')}".lstrip("."))
        if source and a.weights.info(source).shape == b.weights.info(held).shape:
            yield source, held


def _modules_of_one_class(pairing: Pairing) -> dict[int, int | None]:
    """Map modules of the second model to the module of the first with the same class and job.

    The value is None where there are several.
    """
    a, b = pairing.a.record, pairing.b.record
    found: dict[int, int | None] = {0: 0} if _is_same_class(a, 0, b, 0) else {}
    for ours, theirs in pairing.pairs:
        first: int | None = a.calls[a.steps[ours[0]].call].module
        second: int | None = b.calls[b.steps[theirs[0]].call].module
        while first is not None and second is not None and len(ours) == len(theirs) == 1:
            if _is_same_class(a, first, b, second) and found.setdefault(second, first) != first:
                found[second] = None
            first, second = a.modules[first].parent, b.modules[second].parent
    return found


def _is_same_class(a: Record, first: int, b: Record, second: int) -> bool:
    """Tell whether one class decides the attributes of two modules. A `Sequential` does not."""
    ours, theirs = a.modules[first], b.modules[second]
    if ours.role == theirs.role == "layer":  # A subclass of a layer has its base's tensors too.
        return not {*ours.classes[:-1]}.isdisjoint(theirs.classes[:-1])
    return ours.classes[0] == theirs.classes[0] and not ours.classes[0].startswith("torch.nn.")

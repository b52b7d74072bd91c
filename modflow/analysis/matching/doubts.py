"""Find the reasons why converted weights may not give the first model's results."""

from __future__ import annotations

from collections.abc import Iterator

from ubelt import group_items

from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.transfers import paired_nodes
from modflow.analysis.matching.wiring import Wiring
from modflow.wording import some


def doubts(pairing: Pairing) -> list[str]:
    """Return the notes of a `Match`. Names with the same reason share a note."""
    found = [*_other_weights(pairing), *_other_orders(pairing), *_dropped_layers(pairing)]
    by_reason = group_items([name for name, _ in found], [reason for _, reason in found])
    notes = [f"{some(list(dict.fromkeys(names)))}: {reason}" for reason, names in by_reason.items()]
    if pairing.alignment.could_shift:
        notes.append(
            "one model has more layers of a repeated kind, and the wiring does not show which are "
            "the extra ones; the last were left unpaired, and given= can change that"
        )
    return notes


def _other_weights(pairing: Pairing) -> Iterator[tuple[str, str]]:
    """Yield the key of each weight that its layer's partner lacks or treats in another way."""
    for ours, theirs in paired_nodes(pairing):
        for role, slot in ours.slots.items():
            other = theirs.slots.get(role)
            for key in pairing.a.weights.keys(slot.tensors[0])[:1]:
                if other is None:
                    yield key, f"its partner has no such {role.split()[0]}, so it is left out"
                elif {*slot.arithmetic} != {*other.arithmetic}:
                    first, second = (", ".join(x.arithmetic) or "nothing" for x in (slot, other))
                    yield (
                        key,
                        f"the first model applies {first} to it first, and the second {second}",
                    )


def _other_orders(pairing: Pairing) -> Iterator[tuple[str, str]]:
    """Yield the layers whose inputs the two models concatenate in different orders."""
    numbers = [
        {at: n for n, pair in enumerate(pairing.node_pairs) for at in pair[x]} for x in (0, 1)
    ]

    def order(wiring: Wiring, at: int, number: dict[int, int]) -> dict[int, list[str]]:
        sources = wiring.nodes[at].sources.items()
        places = {
            x: [text for _, text in route if text.startswith("place")] for x, route in sources
        }
        return {number[x]: marks for x, marks in places.items() if marks and x in number}

    for pair in pairing.node_pairs:
        ours, theirs = map(order, pairing.wirings, (pair[0][0], pair[1][0]), numbers)
        if any(len(x) == len(theirs.get(n, ())) and x != theirs[n] for n, x in ours.items()):
            for name in pairing.a.names(pair[0]):
                yield name, "the two models concatenate its input in different orders"


def _dropped_layers(pairing: Pairing) -> Iterator[tuple[str, str]]:
    """Yield the first model's layers that have no partner, although they feed one that has."""
    wiring, unpaired = pairing.a, set(pairing.unpaired(0))
    paired = sum(1 << at for ours, _ in pairing.node_pairs for at in ours)
    for at, node in enumerate(
        wiring.nodes if unpaired and not pairing.alignment.could_shift else ()
    ):
        if wiring.descendants[at] & paired and not unpaired.isdisjoint(node.steps):
            for name in wiring.names([at]):
                yield name, "it feeds paired layers but has no partner, so it is left out"

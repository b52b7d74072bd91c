"""The option `color_by`: which number each node has, and which colour stands for a number."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx

from modflow.errors import ModflowError, suggestion
from modflow.views.view import View
from modflow.wording import rounded

ColorBy = str | Mapping[str, float] | None
COSTS = ("macs", "params", "weight_bytes", "out_bytes")
RAMP = ("#FFFFFF", "#FEE8C8", "#FDC58A", "#FC9A61", "#F0704F")  # Black text is legible on each.


@dataclass(frozen=True)
class Measure:
    """The number by which nodes are coloured.

    If `given` is None, `name` is one of `COSTS`, which every view has as node attributes. Otherwise
    `given` holds the user's own numbers, by node id or module path.
    """

    name: str
    given: Mapping[str, float] | None = None

    @classmethod
    def parse(cls, color_by: Any, graph: nx.DiGraph[str], view: View | None) -> Measure | None:
        """Check the value of `color_by`, and return its measure, or None if it is None."""
        if color_by is None:
            return None
        if isinstance(color_by, str):
            name = "weight_bytes" if color_by == "bytes" else color_by
            found = ((node, facts.get(name)) for node, facts in graph.nodes.items())
            values = {node: value for node, value in found if value is not None}
            if name in COSTS and not values:
                raise ModflowError(
                    f"This graph has no {name}. Trace the model again with an input."
                )
            if not values:
                raise ModflowError(
                    f"color_by is one of {', '.join(COSTS)}, a node attribute of your own or a "
                    f"dict of numbers, and no node has {name!r}.{suggestion(name, COSTS)}"
                )
            return cls(name) if name in COSTS else cls(name, _checked(values))
        if not isinstance(color_by, Mapping) or not color_by:
            raise ModflowError(
                "color_by takes a cost such as 'macs', or a dict of numbers by node."
            )
        known = {*graph, *(call.id for call in view.record.calls)} if view else {*graph}
        known |= {module.path for module in view.record.modules if module.path} if view else set()
        for key in color_by.keys() - known - {""}:
            raise ModflowError(f"color_by names {key!r}, which is no node.{suggestion(key, known)}")
        return cls("value", _checked(color_by))

    def of(self, node: str, facts: Mapping[str, Any], view: View | None) -> float | None:
        """Return a node's number, or None if it has none. `facts` are the node's attributes.

        A closed module for which the user gave no number gets the sum of the numbers inside it.
        Where both a module and its child have one, only the module's counts.
        """
        if self.given is None:
            return facts.get(self.name)
        if node in self.given or view is None or node not in view.inside:
            return self.given.get(node)
        record, keys = view.record, set()
        for step in view.inside[node]:
            ids = [record.calls[call].id for call in record.enclosing(record.steps[step].call)]
            keys.update([key for key in ids[: ids.index(node)] if key in self.given][-1:])
        return sum(self.given[key] for key in sorted(keys)) if keys else None


class Scale:
    """A linear map from numbers to the colours of `RAMP`, over a range that includes zero."""

    def __init__(self, name: str, values: Sequence[float]) -> None:
        self.name, self.low, self.high = name, min([0, *values]), max([0, *values])

    def color(self, value: float) -> str:
        """Return the colour for a value as `#RRGGBB`, mixed from the two nearest in `RAMP`."""
        place = (value - self.low) / (self.high - self.low or 1) * (len(RAMP) - 1)
        at = min(int(place), len(RAMP) - 2)
        pairs = zip(bytes.fromhex(RAMP[at][1:]), bytes.fromhex(RAMP[at + 1][1:]), strict=True)
        return "#" + bytes(round(a + (b - a) * (place - at)) for a, b in pairs).hex().upper()

    def stops(self) -> list[tuple[str, str]]:
        """Return the entries of the key: each colour of `RAMP`, after the number it stands for."""
        step = (self.high - self.low) / (len(RAMP) - 1)
        return [(number_text(self.low + at * step), color) for at, color in enumerate(RAMP)]


def number_text(value: float) -> str:
    return rounded(value) if value >= 1000 else f"{value:.3g}"


def _checked(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the values as floats. Each must be a number, or a scalar tensor or array.

    Infinity, which `compare` gives for an overflow, is coloured as twice the largest other number.
    """
    for key, value in values.items():
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if not is_number or not (math.isfinite(value) or value == math.inf):
            raise ModflowError(f"color_by needs finite numbers, and {key!r} has {value!r}.")
    largest = max([float(value) for value in values.values() if value != math.inf], default=0)
    return {key: min(float(value), max(2 * largest, 1)) for key, value in values.items()}

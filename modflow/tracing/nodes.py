"""What the tracer writes down as it goes: one entry for each module call and each fx node to be."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from modflow.record import Shape
from modflow.tracing.sites import Site


@dataclass(slots=True, eq=False)
class Frame:
    """One call of a module."""

    index: int
    site: Site
    parent: Frame | None
    scope: str
    in_shapes: tuple[Shape, ...] = ()
    out_shapes: tuple[Shape, ...] = ()


@dataclass(slots=True, eq=False)
class Node:
    """An fx node without its bookkeeping. It becomes a real one only on request."""

    role: str  # "input", "output", "layer", "op", "weight", "glue" or, after an error, "failed"
    name: str
    frame: Frame  # a layer's own call; for anything else, the call it happened in
    op: str
    target: Any
    # The nodes whose values flow into this one. Edges come from these, and not from `args`,
    # which also hold what is only asked for its shape.
    reads: Collection[Node] = ()
    out_shapes: tuple[Shape, ...] = ()
    args: Any = ()
    kwargs: Any = None
    in_shapes: tuple[Shape, ...] = ()
    floating: bool = True
    slot: int = 0  # which of several results it picks
    holder: tuple[Site, str] | None = None  # of a weight

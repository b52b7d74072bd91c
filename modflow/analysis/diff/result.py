"""Define `Diff`, the result of `modflow.diff`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import networkx as nx

from modflow.errors import ModflowError
from modflow.wording import printable


@dataclass(frozen=True)
class Diff:
    """The difference from one model to another. It is false when there is none.

    Printing it gives a summary, with the source line of each change where the trace has one. Nodes
    and modules that both models have go by their names in the second.

    Attributes:
        added: The nodes that only the second model has.
        removed: The nodes that only the first model has.
        changed: Maps a node to `{attribute: (before, after)}`.
        edges_added: New edges between nodes that both models have, skip connections included.
        edges_removed: Lost edges between such nodes.
        blocks: Maps a container to its number of blocks before and after, where these differ.
        ops: Maps a module to its first differing op, before and after, unless a node explains it.
        renamed: Maps a node's name in the first model to its name in the second.
    """

    added: list[str]
    removed: list[str]
    changed: dict[str, dict[str, tuple[Any, Any]]]
    edges_added: list[tuple[str, str]]
    edges_removed: list[tuple[str, str]]
    blocks: dict[str, tuple[int, int]]
    # The printed lines. They are left out of `==`, since they name source lines, which may move.
    _summary: tuple[str, ...] = field(default=(), compare=False)
    ops: dict[str, tuple[str, str]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        nodes = (self.added, self.removed, self.changed, self.renamed)
        return any((*nodes, self.edges_added, self.edges_removed, self.ops))

    def to_dict(self) -> dict[str, Any]:
        """Return the public fields as plain data that `json.dumps` accepts."""
        return {name: value for name, value in asdict(self).items() if name != "_summary"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw both models as one graph, with what was added, removed and changed marked.

        The suffix names the format: .html, .svg, .png or .pdf. Unchanged modules are closed.
        """
        if "_draw" not in vars(self):
            raise ModflowError(
                "A copied or pickled Diff does not hold the graphs. Call modflow.diff again."
            )
        vars(self)["_draw"](path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_draw"}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._summary)) if self else "no difference"

    __repr__ = __str__

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"ops": {}, "renamed": {}} | state)  # Older pickles lack these fields.


@dataclass(frozen=True)
class Changes:
    """A `Diff`, with what a picture of it needs.

    Attributes:
        old, new: The default views of both models.
        texts: What differs at each changed node. A node is given as "old" or "new", and its name.
        module_types: The class name and the configuration of each container, by path.
    """

    diff: Diff
    old: nx.DiGraph[str]
    new: nx.DiGraph[str]
    texts: list[tuple[tuple[str, str], str]]
    module_types: dict[str, tuple[str, str]]

    def drawable(self, draw: Callable[[Changes, str | os.PathLike[str]], None]) -> Diff:
        """Return the `Diff`, whose `save` now calls `draw`. This package imports no renderer."""
        vars(self.diff)["_draw"] = lambda path: draw(self, path)
        return self.diff

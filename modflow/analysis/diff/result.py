"""The answer of `modflow.diff`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from modflow.wording import printable


@dataclass(frozen=True)
class Diff:
    """The difference from one model to another. It is false when there is none.

    `changed` maps a node to `{attribute: (before, after)}`. `ops` maps a module to the first of its
    ops that differs otherwise, before and after. The edges are those between nodes that both models
    have, skips included. `blocks` maps a container to its number of blocks in each. What both
    models have goes by its name in the second; `renamed` maps the first's to those.
    """

    added: list[str]
    removed: list[str]
    changed: dict[str, dict[str, tuple[Any, Any]]]
    edges_added: list[tuple[str, str]]
    edges_removed: list[tuple[str, str]]
    blocks: dict[str, tuple[int, int]]
    _summary: tuple[str, ...] = ()
    ops: dict[str, tuple[str, str]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        nodes = (self.added, self.removed, self.changed, self.renamed)
        return any((*nodes, self.edges_added, self.edges_removed, self.ops))

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "_summary"}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._summary)) if self else "no difference"

    __repr__ = __str__

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"ops": {}, "renamed": {}} | state)  # older pickles lack these

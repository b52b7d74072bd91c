"""The module calls of a run, and which of them is running now."""

from __future__ import annotations

from modflow.tracing.facts import ModuleCall
from modflow.tracing.modules.sites import Site
from modflow.tracing.recording.source_lines import SourceLine


class CallStack:
    """Owns every call so far in `all`. Whoever enters a call sets `current` back when it ends.

    The model's own call is the first. It exists from the start, so that the ops of the model's
    forward pre-hooks have a call to belong to.

    Args:
        is_method: Whether a method such as `generate` is traced. That method is then the first
            call, and each call of the model from inside it is a further one.
    """

    def __init__(self, root: Site, *, is_method: bool = False) -> None:
        self.current = ModuleCall(0, root, None, root.cls.__name__)
        self.all = [self.current]
        self._root_entered = is_method

    def enter(self, site: Site, source: SourceLine | None) -> ModuleCall:
        """Begin a call of the module at `site`, made from the line `source`, and return it."""
        if site.index or self._root_entered:
            outer = self.current
            self.current = ModuleCall(len(self.all), site, outer, site.path or outer.scope, source)
            self.all.append(self.current)
        else:
            self._root_entered = True
        return self.current

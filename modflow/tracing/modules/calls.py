"""The module calls of a run."""

from __future__ import annotations

from modflow.tracing.facts import ModuleCall
from modflow.tracing.modules.sites import Site


class CallStack:
    """Owns every call so far in `all`, and knows which is `current`. The first is the model's."""

    def __init__(self, root: Site, *, is_method: bool = False) -> None:
        self.current = ModuleCall(0, root, None, root.cls.__name__)
        self.all = [self.current]
        self._root_entered = is_method  # a call of the model from its method is a further one

    def enter(self, site: Site) -> ModuleCall:
        if site.index or self._root_entered:
            outer = self.current
            self.current = ModuleCall(len(self.all), site, outer, site.path or outer.scope)
            self.all.append(self.current)
        else:
            self._root_entered = True  # its call was made early, for its hooks
        return self.current

    def return_to(self, call: ModuleCall) -> None:
        self.current = call

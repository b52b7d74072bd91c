"""Follow the lists, dicts and objects that the opened code passes to a whole call to be changed.

    y = self.down(x, skips)     # appends to `skips`
    y = y + skips.pop()         # is tied to the item of the list that the graph has passed

After such a call, the argument's contents are tracked anew, as those of a result are.
"""

from __future__ import annotations

import inspect
from collections.abc import Container
from contextlib import suppress
from typing import Any

from torch import fx, nn

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.holders import DICTS, holders_in
from modflow.editing.standalone.numbers import plain
from modflow.editing.standalone.recording import Recording
from modflow.editing.standalone.results import Results


class Passed:
    """The arguments of one whole call. Create it when their nodes have been looked up.

    A call that may change a list or a dict must get that very object. So its symbolic numbers are
    made plain in place, until `follow_changes` puts symbolic ones back.
    """

    def __init__(self, recording: Recording, results: Results, args: Any, kwargs: Any) -> None:
        self.values = [*args, *kwargs.values()]
        self._recording, self._results, self._keywords = recording, results, list(kwargs)
        self._before = {id(x): x.copy() for x in self.values if type(x) in (list, *DICTS)}
        for each in self.values:
            if id(each) in self._before:
                _refill(each, plain(each))

    def by_name(self, called: Any) -> dict[str, Any]:
        """Return the arguments by the names of a module's or a function's parameters."""
        function = called.forward if isinstance(called, nn.Module) else called
        count = len(self.values) - len(self._keywords)
        args = self.values[:count]
        kwargs = dict(zip(self._keywords, self.values[count:], strict=True))
        with suppress(TypeError, ValueError):  # It is built in, and does not tell.
            return inspect.signature(function).bind_partial(*args, **kwargs).arguments | kwargs
        return dict(zip(map(str, range(count)), args, strict=True)) | kwargs

    def follow_changes(self, node: fx.Node, changed: Container[int]) -> None:
        """Tie the contents of the arguments with these ids to what the call leaves in them."""
        for at, each in enumerate(self.values):
            is_changed = any(id(holder) in changed for holder in holders_in(each))
            is_tracked = type(each) in self._recording.plan.classes
            if is_tracked or (is_changed and not isinstance(each, tuple)):
                self._follow(each, self._node_for(node, at), node)
            elif id(each) in self._before:
                _refill(each, self._before[id(each)])

    def _follow(self, value: Any, passed: fx.Node, call: fx.Node) -> None:
        recording = self._recording
        origin_of(call).after += recording.writers[id(value)]
        recording.writers[id(value)].append(call)
        is_known, node_count = id(value) in recording.known.objects, len(recording.graph.nodes)
        if passed.op == "get_attr" and not is_known:  # The part would pass the same one each time.
            origin_of(call).problem = f"passes on a {type(value).__name__} that the call may change"
        if id(value) in self._before and not is_known:
            _refill(value, self._results.track(value, passed))
        else:
            self._results.track_tensors(value, passed)
        recording.bind(value, passed)
        for node in list(recording.graph.nodes)[node_count:]:
            recording.read_attributes(node, {call: f"an item of a {type(value).__name__}"})

    def _node_for(self, call: fx.Node, at: int) -> fx.Node:
        """Return the node of an argument. A literal list gets one, so that it can be read later."""
        recording, value = self._recording, self.values[at]
        literal = [*call.args, *call.kwargs.values()][at]
        if isinstance(literal, fx.Node):
            return literal
        with recording.graph.inserting_before(call):
            if id(value) in recording.known.objects:
                node = recording.get_attr(value)
            else:
                node = recording.call(origin_of(call), type(value), literal)
                origin_of(node).is_helper = True
        if at < len(call.args):
            call.update_arg(at, node)
        else:
            call.update_kwarg(self._keywords[at - len(call.args)], node)
        return node


def _refill(container: Any, other: Any) -> None:
    """Give a list or a dict the items of another, which has the same keys."""
    if type(container) is list:
        container[:] = other
    else:
        container.update(other)

"""Follow the lists, dicts and objects that the opened code passes to a whole call to be changed.

    y = self.down(x, skips)     # appends to `skips`
    y = y + skips.pop()         # is tied to the item of the list that the graph has passed

After such a call, the argument's contents are tracked anew, as those of a result are.
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import fx, nn

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.holders import DICTS, contents, holders_in
from modflow.editing.standalone.numbers import plain, refill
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
        self._literals = list(self._written_out(self.values))
        containers = [x for x in holders_in(tuple(self.values)) if type(x) in (list, *DICTS)]
        self._before = {id(each): (each, each.copy()) for each in containers}  # with their items
        for each in reversed(containers):  # the inner ones first, or `plain` would copy them
            refill(each, plain(each))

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
        # A container that the graph writes out is a copy, so a change would reach no other place.
        for each in (x for x in self._literals if id(x) in changed):
            is_known = id(each) in self._recording.known.objects
            is_inside = not any(each is value for value in self.values)
            if is_inside if is_known else sum(x is each for x in self._literals) > 1:
                origin_of(node).problem = _cannot_pass(each)
        unchanged = dict(self._before)
        for at, each in enumerate(self.values):
            inside = {id(holder): holder for holder in holders_in(each)}
            if type(each) in self._recording.plan.classes or any(x in changed for x in inside):
                self._follow(each, self._node_for(node, at), node)
                unchanged = {key: x for key, x in unchanged.items() if key not in inside}
        for container, before in unchanged.values():
            refill(container, before)

    def _written_out(self, values: Iterable[Any]) -> Iterator[Any]:
        """Yield the containers that have no node, once for each place at which they occur."""
        for each in values:
            if isinstance(each, tuple | list | dict) and self._recording.node_of(each) is None:
                yield each
                yield from self._written_out(contents(each).values())

    def _follow(self, value: Any, passed: fx.Node, call: fx.Node) -> None:
        recording = self._recording
        origin_of(call).after += recording.writers[id(value)]
        recording.writers[id(value)].append(call)
        is_known, node_count = id(value) in recording.known.objects, len(recording.graph.nodes)
        if passed.op == "get_attr" and not is_known:  # The part would pass the same one each time.
            origin_of(call).problem = _cannot_pass(value)
        if (id(value) in self._before or isinstance(value, tuple)) and not is_known:
            self._results.track(value, passed, refills=True)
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


def _cannot_pass(holder: Any) -> str:
    return f"passes on a {type(holder).__name__} that the call may change"

"""Tie what a call returns to the call's node, so that the opened code's use of it is recorded.

    y, (h, w) = self.embed(x)   # `y` is tied to `embed[0]`; `h` and `w` become symbolic numbers

A value that Python can branch on unseen, such as a bool or the length of a tuple, gets an
assertion. The attributes of any other object are followed when they are read; see `attributes.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, wraps
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.holders import (
    CONTAINERS,
    DICTS,
    SEQUENCES,
    are_all_reads_seen,
    can_be_watched,
    contents,
)
from modflow.editing.standalone.numbers import is_symbolic, plain, refill, with_items
from modflow.editing.standalone.recording import UNCHANGING, Recording, items_of
from modflow.editing.standalone.rehearsals import Executor
from modflow.tracing import nested
from modflow.tracing.recording import call_site
from modflow.tracing.runners.real import Runner
from modflow.wording import plural


class Results:
    """Ties results to the nodes of one recording.

    Attributes:
        on_object: Is told of each object that a node gives, if its attributes can be watched.
    """

    def __init__(self, recording: Recording, executor: Executor) -> None:
        self.on_object: Callable[[Any], None] = lambda value: None
        self._recording, self._known, self._executor = recording, recording.known, executor

    def track(
        self, value: Any, node: fx.Node, *, rebinds: bool = False, refills: bool = False
    ) -> Any:
        """Tie a call's result to its node, and return what the model is to get in its place.

        Args:
            rebinds: Whether a tensor that has a node already is tied to this one from now on.
                Otherwise the model gets an alias, since the call may not return its argument for
                every input, or in every mode.
            refills: Whether the lists and dicts in the value get their new items in place, as
                is needed if the opened code has them already. The model's own are never changed.
        """
        recording = self._recording
        if is_symbolic(value) or type(value) in nested.LITERALS:
            return recording.track_literal(plain(value), node, frozenset([call_site.users_line()]))
        if isinstance(value, Tensor):
            if not rebinds and (recording.is_bound(value) or id(value) in self._known.paths):
                value = self._executor.run("alias", partial(Runner().alias, value))
        elif type(value) in (*SEQUENCES, *DICTS) or hasattr(value, "_make"):
            value = self._track_items(value, node, rebinds=rebinds, refills=refills)
        elif isinstance(value, tuple):  # such as the result of `max`
            value = type(value)(self._track_items(tuple(value), node, rebinds=rebinds))
        elif self._is_comparable(value):
            recording.note_trouble()
            self.require_same(value, node, f"depends on getting the same {type(value).__name__}")
            return value
        elif isinstance(value, np.ndarray) and id(value) not in self._known.objects:
            recording.problem("gets a NumPy array from a call", is_kept=True)
        elif isinstance(value, FunctionType):
            value = self._only_for_passing_on(value)
        else:
            self._track_object(value, node, rebinds=rebinds)
        recording.bind(value, node)
        return value

    def track_tensors(self, value: Any, node: fx.Node, *, rebinds: bool = False) -> None:
        """Tie the new tensors inside an object, such as a model's output class, to its node."""
        recording = self._recording
        for keys, tensor in nested.leaves(value):
            if rebinds or not recording.is_bound(tensor):
                picked = recording.pick(origin_of(node), node, keys)
                origin_of(picked).after += recording.writers.get(id(value), ())
                recording.bind(tensor, picked)

    def length(self, value: Any) -> Any:
        """Return `len(value)`, as a symbolic number for a tensor or for the result of a node."""
        recording = self._recording
        if isinstance(value, Tensor) and value.dim():
            return value.size(0)
        if (node := recording.node_of(value)) is None or node.op == "get_attr":
            return len(value)
        count = recording.call(recording.here(), len, node)
        origin_of(count).after += recording.writers.get(id(value), ())
        return self.track(len(value), count)

    def require_same(self, value: Any, node: fx.Node, what: str) -> None:
        """Assert that a node gives what is in a value now.

        Nothing is asserted of a new tensor or object, or of a value of an unknown built-in class.
        """
        recording = self._recording
        origin = recording.here()
        if isinstance(value, Tensor) or are_all_reads_seen(value):
            if id(value) in self._known.objects:
                is_same = recording.call(origin, operator.is_, node, recording.argument(value))
                recording.require(origin, is_same, what)
        elif isinstance(value, set):
            recording.require_equal(origin, node, recording.get_attr(value.copy()), what)
        elif type(value) in nested.LITERALS or is_symbolic(value) or self._is_comparable(value):
            recording.require_equal(origin, node, recording.argument(value), what)
        elif isinstance(value, SimpleNamespace):
            origin_of(attributes := recording.call(origin, vars, node)).is_helper = True
            self.require_same(vars(value), attributes, what)
        elif isinstance(value, (*CONTAINERS, tuple)):
            origin_of(self._require_same_keys(value, node)).is_kept = True
            for key, item in contents(value).items():
                self.require_same(item, self._pick(node, key), what)

    def _track_items(
        self, container: Any, node: fx.Node, *, rebinds: bool, refills: bool = False
    ) -> Any:
        """Tie each item of a tuple, list or dict to a node. Using one asserts their number."""
        recording, items = self._recording, []
        assertion = recording.length_checks[node] = self._require_same_keys(container, node)
        # The code may depend on which items a whole call has returned, even if it takes none.
        call = node
        while call.target is operator.getitem and isinstance(call.args[0], fx.Node):
            call = call.args[0]
        if call.op == "call_module" or origin_of(call).is_helper:
            origin_of(assertion).goes_with = call
        elif call is not node and type(container) is list:  # an inner list from `tolist()`
            origin_of(assertion).is_kept = True
        for key, item in contents(container).items():
            picked = self._pick(node, key)
            origin_of(picked).after += [assertion, *recording.writers.get(id(container), ())]
            if item is None:
                items.append(self._executor.answer(recording, picked, None))
            else:
                items.append(self.track(item, picked, rebinds=rebinds, refills=refills))
        if (
            refills
            and not isinstance(container, tuple)
            and id(container) not in self._known.objects
        ):
            refill(container, with_items(container, items))
        is_unchanged = all(map(operator.is_, items, items_of(container)))
        return container if is_unchanged else with_items(container, items)

    def _track_object(self, value: Any, node: fx.Node, *, rebinds: bool) -> None:
        """Have the reads of an object's attributes followed, and assert what cannot be."""
        what = f"depends on what is in a {type(value).__name__}"
        if can_be_watched(value):
            self.on_object(value)
            for key, item in contents(value).items() if isinstance(value, CONTAINERS) else ():
                if type(item) in nested.LITERALS:
                    self.require_same(item, self._pick(node, key), what)
        else:
            self.require_same(value, node, what)
        self.track_tensors(value, node, rebinds=rebinds)

    def _only_for_passing_on(self, function: Any) -> Any:
        """Return a wrapper for a function that a call has made, whose closure may hold sizes."""

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._recording.is_paused:
                self._recording.problem("calls a function that another call has made", is_kept=True)
            return function(*args, **kwargs)

        return wrapper

    def _is_comparable(self, value: Any) -> bool:
        """Tell whether `==` can assert a value as a whole, as for an enum or a function."""
        if isinstance(value, set | frozenset):
            return all(type(each) in nested.LITERALS for each in value)
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return "<" not in value.__qualname__ or id(value) in self._known.objects
        if isinstance(value, nn.Module):
            return id(value) in self._known.paths
        return isinstance(value, (*UNCHANGING, np.generic))

    def _require_same_keys(self, container: Any, node: fx.Node) -> fx.Node:
        """Add an assertion of a container's keys or length, which stays only if it is needed."""
        recording, origin = self._recording, origin_of(node)
        has_keys = isinstance(container, dict) and all(type(key) in (str, int) for key in container)
        ask: Any = list if has_keys else len
        what = f"the keys {[*container]}" if has_keys else plural(len(container), "result")
        query = recording.call(origin, ask, node)
        origin_of(query).after += recording.writers.get(id(container), ())
        assertion = recording.require_equal(
            origin, query, ask(container), f"depends on getting {what}"
        )
        origin_of(assertion).is_kept = False
        return assertion

    def _pick(self, node: fx.Node, key: Any) -> fx.Node:
        recording = self._recording
        return recording.call(origin_of(node), operator.getitem, node, recording.argument(key))

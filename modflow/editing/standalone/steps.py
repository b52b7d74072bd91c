"""Add the nodes for the ops and the whole calls that `recorder.py` intercepts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.numbers import is_symbolic, plain
from modflow.editing.standalone.recording import ON_VALUES, Recording
from modflow.editing.standalone.rehearsals import Executor
from modflow.editing.standalone.results import Results
from modflow.editing.standalone.tampering import Tampering
from modflow.tracing import nested, ops, torch_compat
from modflow.wording import plural


class Steps:
    """Runs the steps of one recording, and notes which writes each must come after."""

    def __init__(
        self, recording: Recording, results: Results, executor: Executor, tampering: Tampering
    ) -> None:
        self._recording, self._results = recording, results
        self._executor, self._tampering = executor, tampering

    def run(self, target: Any, call: Callable[[], Any]) -> Any:
        """Carry out a call. A failure is a problem, in case the opened code catches it."""
        try:
            return self._executor.run(target, call)
        except Exception as error:
            self._recording.problem(f"catches the {type(error).__name__} of a call", is_kept=True)
            raise

    def answer(self, node: fx.Node, value: Any) -> Any:
        """Return what the opened code is to get for a node whose value is no plain tensor."""
        return self._executor.answer(self._recording, node, value)

    def note_write(self, node: fx.Node, tensor: Tensor) -> None:
        """Note a node's write. One to a weight is kept, even if only a later call reads it."""
        self._recording.writers[torch_compat.storage_of(tensor)].append(node)
        self._tampering.accept_write(tensor)
        origin_of(node).is_kept |= self._tampering.is_a_weight(tensor)

    def detached(self, value: Any, *, is_detached: bool) -> Any:
        """Tie the tensors in a value to `detach` nodes. A graph cannot hold a `no_grad` block."""
        recording = self._recording
        for tensor in nested.tensors_in(value) if is_detached else ():
            source = recording.argument(tensor)
            recording.bind(
                tensor, recording.add(recording.here(), "call_method", "detach", (source,))
            )
        return value

    def add_call(
        self, op: str, target: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]
    ) -> fx.Node:
        """Add the node for a call, to run after every write to the tensors that it is passed."""
        recording, origin = self._recording, self._recording.here()
        if self._executor.is_autocast_switched():
            origin.problem = "switches autocast"
            recording.note_trouble()
        node = recording.add(origin, op, target, args, kwargs)
        for storage in filter(None, map(torch_compat.storage_of, tensors)):
            origin.after += recording.writers[storage]
            recording.read_attributes(node, recording.possible_writers[storage])
        return node

    def record_op(self, op: ops.Op, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Run an op and add its node. Returns the result for the opened code."""
        recording = self._recording
        fx_args, fx_kwargs = recording.argument(tuple(args)), recording.argument(kwargs)
        signature, tensors = ops.signature_of(op, plain(tuple(args)), plain(kwargs))
        views = [_view_of(tensors[at]) for at in signature.written]
        result = self.run(op.name, run)
        if op.kind is ops.Kind.SIZE and isinstance(result, torch.Size):
            return self._track_shape(fx_args[0], result)
        if op.kind is ops.Kind.MEMORY or op.kind is ops.Kind.POINTER:
            recording.problem("hands a tensor's memory to Python", is_kept=True)
            return result
        if op.autograd.adds_hook or op.autograd.sets_gradients:
            recording.problem("works with gradients itself", is_kept=True)
            return result
        if is_detached := self._executor.are_gradients_turned_off() and not op.is_metadata:
            # A change of `data`, of a shape or of `requires_grad` would reach only the alias.
            pairs = zip(signature.written, views, strict=True)
            altered = {at for at, view in pairs if _view_of(tensors[at]) != view}
            altered.update(signature.written if op.spelling.attribute else ())
            sources = {recording.argument(x) for at, x in enumerate(tensors) if at not in altered}
            detach = partial(recording.add, recording.here(), "call_method", "detach")
            fx_args, fx_kwargs = fx.node.map_arg(
                (fx_args, fx_kwargs), lambda x: detach((x,)) if x in sources else x
            )
        node = self.add_call(*_spelling(op, fx_args), fx_kwargs, () if op.is_metadata else tensors)
        if not self._executor.optional.isdisjoint(node.all_input_nodes):
            recording.note_trouble()  # The code may have asked whether that tensor is None.
        origin = origin_of(node)
        origin.is_random, origin.is_kept = signature.draws, op.values.asserts
        if op.is_metadata:  # No tensor at a tail's cut can tell another's strides or gradient flag.
            origin.reads = None if op.kind is ops.Kind.LAYOUT else ()
        elif not signature.reads_all:
            origin.reads = [recording.argument(tensors[at]) for at in signature.read]
        for at in (*signature.written, *signature.updated):
            self.note_write(node, tensors[at])
        if op.is_value_read:
            recording.note_value_read(node)
        if op.name == "bool" and op.is_value_read:  # `x.bool()` has that name too.
            if not _is_always_false(fx_args[0]):
                recording.decide(node, result, ON_VALUES)
            return result
        if op.is_metadata and op.kind is not ops.Kind.SIZE and not isinstance(result, tuple):
            return self.answer(node, result)
        if is_detached and signature.written:
            return result  # The tensor keeps its node, and with that its gradient.
        result = self._results.track(result, node, rebinds=bool(signature.written))
        if type(result) in (tuple, list):
            return self.answer(node, result)  # The code may count the items, and take none.
        return result.fixed() if op.name in _GIVE_PLAIN_NUMBERS and is_symbolic(result) else result

    def _track_shape(self, tensor: fx.Node, shape: torch.Size) -> torch.Size:
        """Return a shape of symbolic numbers, and assert how many there are."""
        recording, origin = self._recording, self._recording.here()
        origin.reads = ()
        rank = recording.add(origin, "call_method", "dim", (tensor,))
        what = f"depends on a tensor having {plural(len(shape), 'dimension')}"
        assertion = recording.require_equal(origin, rank, len(shape), what)
        origin_of(assertion).is_kept, origin_of(assertion).goes_with = False, tensor
        sizes = []
        for dim, size in enumerate(shape):
            own = replace(origin, after=[assertion])
            node = recording.add(own, "call_method", "size", (tensor, dim))
            sizes.append(self._results.track(size, node))
        return torch.Size(sizes)


_GIVE_PLAIN_NUMBERS = ("len", "int", "float", "index")  # Python accepts nothing else from these.
_CONVERSIONS = {"__len__": len, "__bool__": bool, "__int__": int, "__float__": float}


def _view_of(tensor: Tensor) -> Any:
    """Return all that a tensor does not share with a detached alias."""
    return torch_compat.storage_of(tensor), tensor.shape, tensor.requires_grad


def _spelling(op: ops.Op, args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """Return the kind, the target and the arguments of an op's node, with operators as such."""
    spelling = op.spelling
    target = spelling.fx_target
    if spelling.attribute:
        return "call_function", target, (args[0], spelling.attribute, *args[1:])
    if isinstance(target, str) and target.endswith("__"):
        if spelling.is_reflected:
            target, args = f"__{target[3:]}".replace("__div__", "__truediv__"), args[::-1]
        if function := _CONVERSIONS.get(target) or getattr(operator, target, None):
            return "call_function", function, args
    return spelling.fx_op, target, args


def _is_always_false(node: fx.Node) -> bool:
    """Tell whether a node is `torch.rand(...) < 0`, as LayerDrop is when its rate is zero."""
    if node.target not in ("lt", operator.lt) or len(node.args) != 2:
        return False
    drawn, rate = node.args
    return getattr(drawn, "target", None) is torch.rand and bool(rate == 0)

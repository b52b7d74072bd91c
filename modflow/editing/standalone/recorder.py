"""Run a copy of the model, and record the code of the modules that enclose a cut.

Those modules are *opened*. Whatever their code calls is one node, and runs unrecorded: an op, any
other submodule with its hooks, or a helper function that the plan keeps whole.

modflow's tracer cannot serve here. It follows the code of every module, and sees sizes, dtypes and
helper functions only through their effects on ops.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from modflow.editing import models
from modflow.editing.parts.hooks import Point
from modflow.editing.standalone import numbers
from modflow.editing.standalone.access import Access
from modflow.editing.standalone.arguments import Passed
from modflow.editing.standalone.attributes import Attributes
from modflow.editing.standalone.bytecode import bytecode_of
from modflow.editing.standalone.graph import origin_of, passed_on, placeholder_name
from modflow.editing.standalone.holders import DICTS
from modflow.editing.standalone.numbers import plain
from modflow.editing.standalone.plan import Helper, Plan, has_a_module
from modflow.editing.standalone.recording import Known, Recording
from modflow.editing.standalone.rehearsals import Executor
from modflow.editing.standalone.results import Results
from modflow.editing.standalone.shared import SharedState
from modflow.editing.standalone.shells import SettingsCheck
from modflow.editing.standalone.steps import Steps
from modflow.editing.standalone.tampering import Tampering
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.inputs.example import entry
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording import call_site
from modflow.tracing.recording.call_site import users_frames
from modflow.tracing.recording.limits import EarlyExit
from modflow.undo import UndoLog


class Recorder(TorchFunctionMode):
    """Makes one `Recording`. Use it inside a dry run, whose log takes all interception off again.

    Attributes:
        outputs: The part's outputs so far by name, as arguments of a node.
    """

    def __init__(self, plan: Plan, known: Known, executor: Executor) -> None:
        self.recording = Recording(plan, known)
        self._results = Results(self.recording, executor)
        self.outputs: dict[str, Any] = {}
        self._plan, self._known, self._executor = plan, known, executor
        self._thread = threading.get_ident()
        self._in_a_module = False  # A whole module is running, as opposed to a helper or an op.
        self._running: list[nn.Module] = []
        self._call_counts = Counter[int]()
        self._op_points: list[tuple[list[Point], Counter[str]]] = []  # of each running opened call
        self._at_points: list[tuple[str, Any, int]] = []  # a name, a storage and its writes so far
        self._weights_written: list[Tensor] = []  # by the ops of the running whole helper
        self._tampering, self._class_count = Tampering(self.recording), len(plan.classes)
        self._steps = Steps(self.recording, self._results, executor, self._tampering)

    def record(self, arguments: dict[str, Any], positional: int, method: Any, log: UndoLog) -> None:
        """Call the model with its arguments by name, until it has made the last output."""
        recording, given, placeholders = self.recording, dict(arguments), {}
        for name, value in arguments.items():
            if nested.tensors_in(value):
                origin = replace(recording.here(), is_kept=True)
                placeholders[name] = recording.add(origin, "placeholder", placeholder_name(name))
        called = entry(self._known.model, method)
        self._shared = SharedState(recording, self._results, self._executor, called)
        self._intercept(log)
        with recording.paused():
            self._attributes.note_arguments(arguments.values())
            for name, node in placeholders.items():
                given[name] = self._results.track(arguments[name], node)
        args = [given.pop(name) for name in list(given)[:positional]]
        run = partial(call_site.call_model, called, args, given)
        with suppress(EarlyExit), self:
            self._run_opened(self._known.model, 1, run) if method else run()
        for name, storage, count in self._at_points:
            if len(recording.writers[storage]) > count:
                self._plan.cloned.add(name)

    def _intercept(self, log: UndoLog) -> None:
        """Route the calls of modules, whole helpers, tracked classes and custom functions here."""
        plan = self._plan
        for module in walk(self._known.model):
            for name in (torch_compat.CALL, "forward"):
                vars(module)[name] = self._module_wrapper(module, getattr(module, name))
        for helper, references in plan.helpers.items():
            wrapper = self._wrapper(helper.function, partial(self._call_helper, helper))
            self.recording.originals[id(wrapper)] = helper.function
            if helper.owner:
                torch_compat.replace_attribute(helper.owner, helper.code.co_name, wrapper, log)
            for table, key in references:
                if table.get(key) is helper.function:
                    numbers.shadow(table, key, wrapper, log)
        for cls in plan.classes:
            members = {
                name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()
            }
            for name, function in members.items():
                if type(function) is FunctionType and (name == "__init__" or name[:2] != "__"):
                    wrapper = self._wrapper(function, partial(self._call_method, name, function))
                    torch_compat.replace_attribute(cls, name, wrapper, log)
        for space in plan.shadowed.values():
            numbers.shadow_conversions(space, log)
        # It only rearranges memory, as `to` does too. Its tests of the dtype need no assertions.
        flatten = self._wrapper(nn.RNNBase.flatten_parameters, lambda args, kwargs: None)
        torch_compat.replace_attribute(nn.RNNBase, "flatten_parameters", flatten, log)
        torch_compat.wrap_custom_functions(self._call_custom_function, log)
        for function in self._shared.opened.functions:
            if "len" in bytecode_of(function.__code__).names and "len" not in function.__globals__:
                numbers.shadow(function.__globals__, "len", self._length, log)
        self._attributes = Attributes(self._shared, self._is_recording, log)

    def _length(self, value: Any) -> Any:
        return self._results.length(value) if self._is_recording() else len(value)

    def _wrapper(self, function: Any, record: Callable[[Any, Any], Any]) -> Any:
        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return record(args, kwargs) if self._is_recording() else function(*args, **kwargs)

        return wrapper

    def _is_recording(self) -> bool:
        return not self.recording.is_paused and threading.get_ident() == self._thread

    # Modules

    def _module_wrapper(self, module: nn.Module, function: Any) -> Any:
        """Return a stand-in for a module's call or its `forward`. Only the outer of them counts."""

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._running and self._running[-1] is module:
                return function(*args, **kwargs)
            self._running.append(module)
            try:
                return self._call_module(module, function, args, kwargs)
            finally:
                self._running.pop()

        return wrapper

    def _call_module(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        plan, recording = self._plan, self.recording
        self._call_counts[id(module)] += 1
        number = self._call_counts[id(module)]
        if not self._in_a_module:
            plan.inlined.update(frame.f_code for frame in users_frames())
        if not self._is_recording():
            return function(*args, **kwargs)
        path = self._known.paths[id(module)]
        if id(module) in plan.opened:
            return self._run_opened(module, number, partial(function, *args, **kwargs))
        recording.held[path] = module
        with recording.paused():
            self._tampering.check_storages(module)
        is_swapped, self._in_a_module = self._tampering.has_other_parameters(module), True
        try:
            node, result = self._call_whole("call_module", path, function, args, kwargs)
        finally:
            self._in_a_module = False
        result = self._steps.answer(node, None) if result is None else result
        origin = origin_of(node)
        if is_swapped:
            origin.problem = f"calls {path} with other parameters than its own"
        origin.is_skipped = (id(module), number) not in plan.needed_calls
        origin.is_kept = not origin.is_skipped  # It may leave something behind for a later call.
        if origin.is_skipped and type(result) in (tuple, list, *DICTS):
            result = self._steps.answer(node, result)  # The code may only ask whether it is empty.
        points = self._points_in(module, number, at_ops=False)
        # The code may branch on what was asserted of the result. A tail asserts its cut anew.
        for each in takewhile(lambda each: each is not node, reversed(recording.graph.nodes)):
            origin_of(each).is_check = any(point.is_input for point in points)
        return self._handle_points(points, result)

    def _run_opened(self, module: nn.Module, number: int, run: Callable[[], Any]) -> Any:
        recording, outer = self.recording, self.recording.scope
        recording.scope = self._known.paths[id(module)]
        if torch_compat.has_backward_hooks(module):
            recording.problem("has a backward hook", is_kept=True)
        self._op_points.append((self._points_in(module, number, at_ops=True), Counter()))
        try:
            return self._handle_points(self._points_in(module, number, at_ops=False), run())
        finally:
            self._op_points.pop()
            recording.scope = outer

    # Inputs and outputs

    def _points_in(self, module: nn.Module, number: int, *, at_ops: bool) -> list[Point]:
        points = self._plan.points.get(id(module), ())
        return [each for each in points if each.number == number and bool(each.op) == at_ops]

    def _handle_points(self, points: Sequence[Point], result: Any) -> Any:
        """Mark the inputs among these points, then collect the outputs. Returns the result."""
        recording = self.recording
        for point in sorted(points, key=lambda point: not point.is_input):
            self._plan.inlined.update(frame.f_code for frame in users_frames())
            if point.is_input:
                with recording.paused():
                    node = recording.call(recording.here(), passed_on, recording.argument(result))
                    recording.cuts[point.name] = node
                    for tensor in nested.tensors_in(result):
                        recording.possible_writers.pop(torch_compat.storage_of(tensor), None)
                    result = self._results.track(result, node, rebinds=True)
                result = self._safe_from_writes(point, result)
                continue
            found = {nested.label(keys): keys for keys, _ in nested.results(result)}
            if point.label is None or point.label in found:
                value = result if point.label is None else nested.pick(result, found[point.label])
                value = self._safe_from_writes(point, value)
                with recording.paused():
                    self.outputs[point.name] = recording.argument(value)
        wanted = sum(not each.is_input for group in self._plan.points.values() for each in group)
        if len(self.outputs) == wanted:
            with recording.paused():
                self._tampering.check_random_state()
                self._tampering.check_storages(self._known.model)
                self._shared.finish()
                self._attributes.finish()
            raise EarlyExit
        return result

    def _safe_from_writes(self, point: Point, value: Any) -> Any:
        """Return a copy of a point's value if the model is known to write to it later."""
        if point.name in self._plan.cloned:
            return models.map_tensors(value, lambda tensor: tensor.clone())
        with self.recording.paused():
            for storage in map(torch_compat.storage_of, nested.tensors_in(value)):
                self._at_points.append((point.name, storage, len(self.recording.writers[storage])))
        return value

    # Calls that are one node

    def _call_helper(self, helper: Helper, args: Any, kwargs: Any) -> Any:
        function = helper.function
        node, result = self._call_whole("call_function", function, function, args, kwargs)
        lacks_an_argument = any(origin_of(each).problem for each in node.all_input_nodes)
        # If this run has met a new class, the next one may have a node for that argument.
        will_lack_it = lacks_an_argument and len(self._plan.classes) == self._class_count
        if will_lack_it or origin_of(node).problem:
            self._plan.inlined.add(helper.code)
        is_optional = result is None or isinstance(result, Tensor)
        return self._steps.answer(node, result) if is_optional else result

    def _call_method(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Record how an object of a tracked class is made, or a call of one of its methods."""
        instance = args[0]
        if name == "__init__" and type(instance) in self._plan.classes:
            with self.recording.paused():
                function(*plain(args), **plain(kwargs))
            self._call_whole("call_function", type(instance), None, args[1:], kwargs, instance)
            return None
        if name == "__init__" or not self.recording.is_bound(instance):
            return function(*args, **kwargs)
        return self._call_whole("call_method", name, function, args, kwargs)[1]

    def _call_custom_function(self, cls: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        """Record an `autograd.Function` as a call of its `apply`, which keeps its backward pass."""
        if not self._is_recording():
            return forward(*args, **kwargs)
        has_context = isinstance(args[0], torch.autograd.function.FunctionCtx)
        run = partial(forward, *args[:has_context])
        return self._call_whole("call_function", cls.apply, run, args[has_context:], kwargs)[1]

    def _call_whole(
        self, op: str, target: Any, function: Any, args: Any, kwargs: Any, made: Any = None
    ) -> tuple[fx.Node, Any]:
        """Run a call unrecorded, and return its node and the result for the model.

        Args:
            function: What to run, or None if the call has run already and has given `made`.
        """
        recording = self.recording
        with recording.paused():
            self._tampering.check_random_state()
            fx_args = tuple(map(recording.shell_or_argument, args))
            fx_kwargs = {name: recording.shell_or_argument(each) for name, each in kwargs.items()}
            self._attributes.note_arguments([*args, *kwargs.values()])
            with self._shared.own_changes():
                passed = Passed(recording, self._results, args, kwargs)
            called = recording.held[target] if op == "call_module" else function or target
            by_name = passed.by_name(called)
            call = self._shared.before_call(called, by_name)
            tensors = nested.tensors_in(passed.values)
            versions = list(map(torch_compat.version, tensors))
            written = self._weights_written = []
            if function is not None:
                run = partial(function, *plain(tuple(args)), **plain(dict(kwargs)))
                made = self._steps.run(target, run)
            node = self._steps.add_call(op, target, fx_args, fx_kwargs, tensors)
            origin_of(node).is_helper = op == "call_function"
            self._check_shells(node, called, passed.values, by_name)
            origin_of(node).hands_back = [
                recording.node_of(each)
                for each in nested.tensors_in(made, objects=False)
                if recording.is_bound(each) or id(each) in self._known.paths
            ]
            changed = self._shared.after_call(call, node)
            changed_versions = zip(tensors, versions, strict=True)
            written += (x for x, version in changed_versions if torch_compat.version(x) != version)
            self._note_writes_of_call(node, call.access, written)
            made = self._results.track(made, node)
            with self._shared.own_changes():
                passed.follow_changes(node, changed)
            self._tampering.accept_call(called)
            # torch itself turns gradients off around the `forward` of a custom function.
            is_custom = isinstance(getattr(target, "__self__", None), type)
            is_detached = self._executor.are_gradients_turned_off() and not is_custom
            return node, self._steps.detached(made, is_detached=is_detached)

    def _note_writes_of_call(self, node: fx.Node, access: Access, written: list[Tensor]) -> None:
        """Note what a whole call has written to, and what it may write to on another branch."""
        recording = self.recording
        for tensor in written:
            self._steps.note_write(node, tensor)
        named = access.tensors_it_may_write(next(iter(users_frames()), None))
        for tensor, name, _ in named:
            if node not in recording.writers[storage := torch_compat.storage_of(tensor)]:
                recording.possible_writers[storage][node] = f"the tensor {name}"
        if node.op != "call_module":
            suspects = (*named, *access.tensors_it_may_write_through_variables())
            origin_of(node).is_kept |= any(self._tampering.is_a_weight(x.value) for x in suspects)

    def _check_shells(
        self, node: fx.Node, called: Any, values: list[Any], by_name: dict[str, Any]
    ) -> None:
        """Mark a call that is passed an opened module, and may need more than its shell."""
        for module in (each for each in values if id(each) in self._plan.opened):
            check = SettingsCheck(module, self._known.leading_to_model)
            names = [name for name, each in by_name.items() if each is module]
            is_in_varargs = len(names) < sum(each is module for each in values)
            if is_in_varargs or not all(check.allows(called, name) for name in names):
                callee = getattr(node.target, "__name__", node.target)
                origin_of(node).problem = (
                    f"passes the enclosing {type(module).__name__} to {callee}, which may use its "
                    "weights or submodules"
                )

    # Ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(func, *plain(tuple(args)), **plain(kwargs or {}))
        if self._in_a_module:
            return run()
        if (op := ops.lookup(func)).autograd.sets_grad_mode:
            if not self.recording.is_paused:
                self._executor.grad_mode.switch(*args, **kwargs or {})
            return run()
        tensors = nested.tensors_in((args, kwargs), objects=False)
        if any(id(tensor) in self._known.paths for tensor in tensors):
            self._plan.inlined.update(x.f_code for x in users_frames() if has_a_module(x))
        if op.kind is ops.Kind.TEXT or op.name == "hash":
            return run()
        if not (op.is_metadata or self.recording.is_paused):
            self._tampering.check_seed()
        if self.recording.is_paused:
            result = run()
            if not op.is_metadata:
                signature, operands = ops.signature_of(op, plain(tuple(args)), plain(kwargs or {}))
                written = (operands[at] for at in (*signature.written, *signature.updated))
                self._weights_written += filter(self._tampering.is_a_weight, written)
        else:
            with self.recording.paused():
                result = self._steps.record_op(op, run, args, kwargs or {})
        if not op.is_metadata:
            self._tampering.accept_op()
        points, counts = self._op_points[-1] if self._op_points else ((), Counter())
        if points and not (op.is_metadata or op.is_value_read):
            counts[op.name] += 1
            with self:
                due = [each for each in points if each.op == (op.name, counts[op.name])]
                result = self._handle_points(due, result) if due else result
        return result

"""The tracer: it follows one run of a model, and returns that run as a `torch.fx.Graph`.

fx's own tracer passes proxies through `forward`, and so fails on any branch that looks at a tensor.
This one runs the model on an example input and watches. It keeps fx's interface: the hooks
`is_leaf_module`, `path_of_module`, `call_module` and `create_node` decide what they decide in fx,
and a subclass can override them.

The tracer itself handles only module calls. For the rest it builds the components in `modules/`
and `recording/`, and hands each the others that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.options import Limits
from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import RUN, ModuleCall, RunFacts
from modflow.tracing.inputs.declared import symbolic_example
from modflow.tracing.inputs.example import entry
from modflow.tracing.modules import intercept, inventory, prepare, random_state
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.layers import Matcher, is_stateful, matcher, walk
from modflow.tracing.modules.sites import Site, Sites
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.observer import LiveRun, Observer
from modflow.tracing.recording import call_site, notes
from modflow.tracing.recording.assignments import assigned_nodes
from modflow.tracing.recording.boundary import Boundary
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import Dataflow
from modflow.tracing.recording.executor import Executor
from modflow.tracing.recording.for_editing import EditingRecorder
from modflow.tracing.recording.limits import Budget, EarlyExit, Stop
from modflow.tracing.recording.notes import Notes
from modflow.tracing.recording.observing import Observing
from modflow.tracing.recording.outside_writes import scopes_with_outside_writes
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.recording.shortcut import Shortcut
from modflow.tracing.recording.source_lines import SourceLines
from modflow.tracing.runners import leaks
from modflow.tracing.runners.real import Runner
from modflow.tracing.runners.symbolic import Proxies, SymbolicRunner
from modflow.undo import UndoLog, undoing


@dataclass(frozen=True)
class TraceOptions:
    """How a `Tracer` runs the model, and how much it keeps."""

    mode: str | None = "eval"
    is_layer: Matcher = matcher("stateful")  # noqa: RUF009
    limits: Limits = Limits()  # noqa: RUF009
    gradients: bool = False  # whether autograd is on
    not_leaves: frozenset[int] = frozenset()  # the ids of layers to treat as containers
    keep_bodies: bool = False  # whether every layer's node gets a body, even a stock layer's
    for_editing: bool = False  # whether to keep what `extract` and `graph_module` need
    observer: Observer | None = None
    call_ids: Mapping[tuple[str, int], str] = field(default_factory=dict)  # for the observer


@dataclass(frozen=True)
class Report:
    """How a run went. `attempts.py` decides from this whether another run would do better."""

    graph: fx.Graph
    work: float  # the ops and calls that ran, which tells how far a failed run got
    caught_an_error: bool  # An op or a module raised, whether or not `forward` went on.
    used_autograd: bool
    read_grad_mode: bool  # The model passed `torch.is_grad_enabled()` to `set_grad_enabled`.
    not_leaves: frozenset[int]  # the ids of the layers that called a layer which they do not hold


class Tracer(fx.Tracer):
    """Follows one run of a model, and leaves the model as it was. Use a tracer only once.

    Args:
        runner: What carries out the ops. Without one the run is symbolic, as in fx's own tracer.
    """

    def __init__(self, runner: Runner | None = None, options: TraceOptions | None = None) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.runner, self.options = runner or SymbolicRunner(), options or TraceOptions()
        self._budget = Budget(self.options.limits)
        self._has_started = self._has_finished = False
        self._appends_quickly = torch_compat.can_append_quickly()
        self._not_leaves: set[int] = set()

    def trace(  # type: ignore[override]
        self,
        root: nn.Module,
        concrete_args: dict[str, Any] | None = None,
        positional: int = 0,
        method: Callable[..., Any] | None = None,
    ) -> fx.Graph:
        """Run a model and return the graph of that run.

        The graph has a `call_module` node for each call of a layer, with what ran inside the layer
        in `meta["body"]`. If `forward` raises, the graph ends there and `run_facts(graph).failure`
        has the exception.

        Args:
            concrete_args: All arguments by name. If None, each argument gets a symbolic input.
            positional: How many of the arguments, from the first, are passed by position.
            method: An unbound method to call on `root` instead of calling `root` itself.
        """
        if concrete_args is None:
            example = symbolic_example(root, {})
            example.fit_to([root], None, self.options.limits.input_bytes)
            concrete_args, positional = example.make(on_meta=False), len(example.args)
        self.root, self._method = root, method
        return undoing(partial(self._prepare_and_run, concrete_args, positional))

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Decide whether a module is a layer: one node, whatever runs inside it.

        It is asked once for each name of each module, from the outside in, and not for the modules
        inside a layer. The answer follows the option `layers`.
        """
        return self.options.is_layer(module_qualified_name, m, self._sites.is_leaf(m))

    def path_of_module(self, mod: nn.Module) -> str:
        """Return the name that a module's calls get in the graph.

        It is asked once for each name under which the model holds a submodule. The answer is the
        attribute path of that name.
        """
        path = self._sites.attribute_path(mod)
        if path is None:
            raise NameError("module is not installed as a submodule")
        return path

    def create_node(
        self,
        kind: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
    ) -> fx.Node:
        """Add a node to the graph, or to the body of the layer that is running, and return it."""
        graph = self._builder.current
        if self._appends_quickly and name is not None and type_expr is None:
            return torch_compat.append_quickly(graph, kind, target, args, kwargs, name)
        return graph.create_node(kind, target, args, kwargs, name, type_expr)

    def create_arg(self, a: Any) -> Any:
        """Return a value as an argument of a node: with a node in the place of each tensor."""
        return self._boundary.argument(a)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        """Record an op on proxies, which report here as real tensors do to the recorder."""
        assert self._proxies is not None
        func = getattr(Tensor, target) if kind == "call_method" else target
        return self._proxies.apply(func, tuple(args), kwargs)

    def call_module(
        self,
        m: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run and record one call of a module, and return its result.

        For a module with several names, `m` is the stand-in for the name that the caller used.
        """
        calls, builder = self._calls, self._builder
        if self._recorder.running is not None:
            self._notes.add_here(notes.INSIDE_OP.format(self._recorder.running.name))
            return forward(*args, **kwargs)
        self._budget.count()
        site, outer = self._sites.of_handle[id(m)], calls.current
        if builder.body is not None:
            self._note_if_foreign_layer(site, outer.site)
            return forward(*args, **kwargs)

        is_layer, tensors, node = site.role == "layer", args, None
        try:
            with torch_compat.no_function_modes():
                is_simple = len(args) == 1 and not kwargs and type(args[0]) is Tensor
                if not is_simple:
                    tensors = tuple(nested.tensors_in((*args, *kwargs.values()), objects=False))
                call = calls.enter(site, self._lines.find(outer.source, m))
                call.inputs = self._dataflow.specs(tensors)
                if site.children and isinstance(m, torch.jit.ScriptModule):
                    self._notes.add(call.scope, notes.SCRIPTED)
                if is_layer:
                    if is_simple and self._shortcut:
                        result = self._shortcut.take(call, forward, args[0])
                        if result is not None:
                            return result
                    states = self._editing.before_layer(site) if self._editing else None
                    fx_args = self._boundary.start_layer(call, args, kwargs)
            is_cut_short = False
            try:
                result = forward(*args, **kwargs)
            except EarlyExit as early:
                result, is_cut_short = early.args[0], True
            except Exception:
                if not (self._proxies and self._proxies.can_replace(call, args, kwargs)):
                    raise
                self._executor.failure = None
                result = self._proxies.replace_failed_call(call, args, kwargs)
            with torch_compat.no_function_modes():
                is_simple = type(result) is Tensor
                returned = (result,) if is_simple else nested.tensors_in(result, objects=False)
                call.results = self._dataflow.specs(returned)
                if is_layer:
                    node, result = self._boundary.finish_layer(call, *fx_args, result, states)
                if self._editing:
                    self._editing.after_module(call, result)
                if self._observing:
                    self._observing.report_module(call, node, args, kwargs, result)
        except BaseException as error:
            self._executor.fail(error, list(map(self._dataflow.known, tensors)))
            builder.close_body()
            raise
        finally:
            calls.current = outer
        if is_cut_short:
            raise EarlyExit(result)
        return result

    @property
    def work(self) -> float:
        """How many ops and calls have run so far. Another thread may ask, to show progress."""
        return self._budget.ops

    def report(self) -> Report:
        """Return how the run went, after `trace` has returned."""
        return Report(
            self.graph,
            self.work,
            caught_an_error=self._executor.failure is not None,
            used_autograd=self._recorder.used_autograd,
            read_grad_mode=self._recorder.grad_mode.is_uncertain,
            not_leaves=frozenset(self._not_leaves),
        )

    def repair_leaks(self, real_inputs: Callable[[], dict[str, Any]]) -> bool:
        """Give true values to the tensors that outlived a shape-only run; see `runners/leaks.py`.

        Returns whether none is left without them.
        """
        return not self._has_started or leaks.repair(
            self._dataflow, self._builder.all_nodes, real_inputs, self._executor.errors
        )

    def _prepare_and_run(
        self, arguments: dict[str, Any], positional: int, log: UndoLog
    ) -> fx.Graph:
        """Put the model into the state in which it is traced, and run it. `log` undoes all."""
        options, modules = self.options, list(walk(self.root))
        snapshot = self._snapshot = Snapshot(log)
        torch_compat.keep_thread_state(log)
        prepare.finish_setup(modules)
        snapshot.keep_modules(modules)
        snapshot.keep((arguments, random_state.generators_in_reach(modules)))
        prepare.replace_lazy_weights(modules)
        prepare.replace_iterators(modules, snapshot.attribute_types)
        prepare.set_mode_for_trace(modules, options.mode, snapshot)
        is_inference = torch.is_inference_mode_enabled() and not options.gradients
        torch_compat.set_inference_mode(is_inference, log)
        torch.set_grad_enabled(options.gradients)
        self._make_components(modules)
        prepare.disable_parallelism(modules, lambda: self._has_finished, log)
        prepare.wrap_setup_hooks(modules, self._boundary.run_untraced)
        if self._proxies:
            arguments = self._proxies.install(arguments, log)
        log.add(self._disconnect)
        self._has_started = True
        return self._run(modules, arguments, positional)

    def _make_components(self, modules: list[nn.Module]) -> None:
        options, runner = self.options, self.runner
        self._budget.allow_for(len(modules))
        sites = self._sites = Sites(self.is_leaf_module, self.path_of_module, options.not_leaves)
        calls = self._calls = CallStack(sites.add(self.root, ""), is_method=bool(self._method))
        self._notes = Notes(calls)
        self._lines = SourceLines(Tracer.call_module.__code__)
        dataflow = self._dataflow = Dataflow(sites.find_weight)
        builder = self._builder = GraphBuilder(self.create_node, sites, dataflow, calls)
        self.graph = builder.graph
        self._boundary = Boundary(builder, dataflow, sites, calls, modules, runner.alias)
        self._executor = Executor(runner, self._snapshot, calls, sites.weights)
        recorder = self._recorder = OpRecorder(
            builder, dataflow, calls, self._executor, self._budget, self._notes, self._lines
        )
        runner.start(self._notes)

        # Each of these components serves only some runs, and is None in the others.
        self._shortcut: Shortcut | None = None
        self._editing: EditingRecorder | None = None
        self._observing: Observing | None = None
        self._proxies: Proxies | None = None
        if runner.skips_layers and not (options.keep_bodies or options.observer):
            self._shortcut = Shortcut(builder, dataflow, recorder, runner)
        if options.for_editing:
            self._editing = EditingRecorder(builder, dataflow, recorder)
        if options.observer:
            self._observing = Observing(options.observer, options.call_ids, calls, builder)
            recorder.observe = self._observing.run_op
        if isinstance(runner, SymbolicRunner):
            self._proxies = Proxies(self, sites, builder, dataflow, recorder, self._notes)

    def _disconnect(self) -> None:
        """Let go of the arguments, and of the hooks through which components refer back.

        Without those cycles, the tracer is freed at once and not by the next garbage collection.
        """
        self._boundary.forget_inputs()
        self._sites.forget_hooks()
        self._builder.forget_hooks()
        self._recorder.observe = self._proxies = None

    def _run(
        self, modules: list[nn.Module], arguments: dict[str, Any], positional: int
    ) -> fx.Graph:
        """Run the model between its input and output nodes, and attach the `RunFacts`."""
        executor, dataflow = self._executor, self._dataflow
        for name, given in arguments.items():
            self._boundary.add_input(name, given)
        tensors = nested.tensors_in(arguments)
        self._calls.current.inputs = dataflow.specs(tensors)
        failure = None
        drawn = random_state.positions(self._snapshot.generators)
        try:
            result = undoing(partial(self._call_model, modules, arguments, positional))
            if executor.failure and isinstance(executor.failure.error, Stop):
                raise executor.failure.error  # A bare `except` in the model swallowed it.
            output, outputs = self._boundary.add_output(result)
            self._has_finished = True
        except BaseException as error:
            executor.fail(error, list(map(dataflow.known, tensors)))
            if not isinstance(error, Exception | Stop):
                raise
            failure, (output, outputs) = executor.failure, self._boundary.add_output(None)
        self._note_side_effects(drawn)
        output.meta[RUN] = RunFacts(
            self.runner.name,
            self.options.mode,
            *inventory.tables(self._sites, self._builder.attribute_nodes),
            self._calls.all,
            self._notes.lines(),
            outputs,
            failure,
            self._builder.all_nodes,
            self._recorder.unrecorded,
        )
        return self.graph

    def _call_model(
        self, modules: list[nn.Module], arguments: dict[str, Any], positional: int, log: UndoLog
    ) -> Any:
        """Call the model while its module calls and ops are routed here. `log` ends the routing."""
        recorder, names = self._recorder, list(arguments)
        torch_compat.keep_thread_state(log)  # This also takes the two modes off again.
        router = intercept.Router(
            self._sites,
            self._notes,
            self._snapshot,
            self.call_module,
            recorder.record_custom_function,
        )
        intercept.route_calls(router, log)
        if observer := self.options.observer:
            log.add(observer.stop)
            observer.start(LiveRun(modules, self._current_call, self._builder.node_of))
        recorder.relay.start()
        recorder.__enter__()  # type: ignore[no-untyped-call]
        return call_site.call_model(
            entry(self.root, self._method),
            [arguments[name] for name in names[:positional]],
            {name: arguments[name] for name in names[positional:]},
        )

    def _current_call(self) -> ModuleCall:
        return self._calls.current

    def _note_side_effects(self, drawn: list[Any]) -> None:
        """Note what the run changed in Python. `drawn` is where the generators stood before it."""
        unrecorded = self._recorder.unrecorded
        if drawn != random_state.positions(self._snapshot.generators)[: len(drawn)]:
            self._notes.add_for_model(notes.RANDOM_OUTSIDE_TORCH)
            unrecorded.has_state = True
        attributes = self._builder.attribute_nodes
        if self.options.for_editing and self._snapshot.has_changed():
            unrecorded.has_state = True
            unrecorded.assigned = assigned_nodes(attributes, self._dataflow)
        for scope in scopes_with_outside_writes(attributes, self._dataflow, self._sites):
            self._notes.add(scope, notes.UNDONE_WRITE)

    def _note_if_foreign_layer(self, called: Site, layer: Site) -> None:
        """Note a layer that calls another layer which it does not hold, as through a closure.

        The called layer would be hidden inside the caller's node. So the next attempt treats the
        caller as a container, and the called layer gets its own node.
        """
        names = self._sites.of_module[id(called.module)]
        is_part = any(other.layer is layer for other in names)
        if not is_part and called.role == "layer" and is_stateful(called.module):
            self._not_leaves.add(id(layer.module))

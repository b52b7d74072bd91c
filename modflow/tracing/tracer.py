"""The tracer: it follows one run of a model, and returns that run as a `torch.fx.Graph`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.options import Limits
from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import RUN, ModuleCall, RunFacts, facts_of
from modflow.tracing.inputs.declared import symbolic_example
from modflow.tracing.inputs.example import entry
from modflow.tracing.modules import intercept, inventory, prepare, random_state
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.copies import copy_layer, has_other_settings
from modflow.tracing.modules.layers import Matcher, is_stateful, matcher, walk
from modflow.tracing.modules.sites import Site, Sites
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.recording import notes
from modflow.tracing.recording.boundary import Boundary
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import Dataflow
from modflow.tracing.recording.executor import Executor
from modflow.tracing.recording.limits import Budget, Stop
from modflow.tracing.recording.notes import Notes
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.recording.shortcut import Shortcut
from modflow.tracing.runners.real import Runner
from modflow.tracing.runners.symbolic import SymbolicRunner
from modflow.undo import UndoLog, undoing


@dataclass(frozen=True)
class Settings:
    mode: str | None = "eval"
    is_layer: Matcher = matcher("stateful")  # noqa: RUF009
    limits: Limits = Limits()  # noqa: RUF009
    gradients: bool = False  # whether autograd runs
    not_leaves: frozenset[int] = frozenset()  # ids of childless modules that call other layers
    keep_layers: bool = False  # whether each layer's node gets a body
    for_editing: bool = False  # whether to keep what `extract` and a replay need besides


class Tracer(fx.Tracer):
    """Follows one run, and leaves the model as it was. A tracer is used once.

    It handles module calls itself, and joins the parts that do the rest. Each of those owns its
    state: `sites` the names, `dataflow` the tensors, `builder` the graph, `recorder` the ops.
    Without a runner it traces symbolically, as fx's own tracer does.
    """

    def __init__(self, runner: Runner | None = None, settings: Settings | None = None) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.runner, self.settings = runner or SymbolicRunner(), settings or Settings()
        self.has_finished = False
        self.hiding_layers: set[int] = set()  # leaves that turned out to call other layers
        self._layer_copies: dict[Site, nn.Module] = {}

    def trace(  # type: ignore[override]
        self,
        root: nn.Module,
        concrete_args: dict[str, Any] | None = None,
        positional: int = 0,
        method: Callable[..., Any] | None = None,
    ) -> fx.Graph:
        """Run `root` or its `method` on these arguments, the first `positional` by position.

        The graph has one `call_module` node for each call of a layer, with what ran inside it as
        the graph `meta["body"]`. If `forward` fails, the graph ends there; see `run_facts`.
        """
        if concrete_args is None:
            example = symbolic_example(root, {})
            example.fit_to([root], None, self.settings.limits.input_bytes)
            concrete_args, positional = example.make(on_meta=False), len(example.args)
        self._method = method
        return undoing(partial(self._trace, root, concrete_args, positional))

    def call_module(
        self,
        m: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run one call of a module. `m` is the stand-in for the name that the caller used."""
        if self.recorder.running is not None:
            self.notes.add_here(notes.INSIDE_OP.format(self.recorder.running.name))
            return forward(*args, **kwargs)
        self.budget.count()
        site, outer = self.sites.of_handle[id(m)], self.calls.current
        if self.builder.body is not None:
            self._check_is_part(site, outer.site)
            return forward(*args, **kwargs)

        is_layer, given = site.role == "layer", args
        try:
            with torch_compat.no_function_modes():
                is_simple = len(args) == 1 and not kwargs and type(args[0]) is Tensor
                if not is_simple:
                    given = tuple(nested.tensors_in((args, kwargs), objects=False))
                call = self._enter(site, given)
                if is_layer:
                    if is_simple and self._shortcut:
                        result = self._shortcut.take(call, forward, args[0])
                        if result is not None:
                            return result
                    fx_args = self._open_layer(call, args, kwargs)
            try:
                result = forward(*args, **kwargs)
            except Exception:
                result = self.runner.replace_failed_call(call, args, kwargs)
                if result is NotImplemented:
                    raise
            with torch_compat.no_function_modes():
                call.results = self._specs(nested.tensors_in(result, objects=False))
                if is_layer:
                    node, result = self.boundary.finish_layer(call, *fx_args, result)
                    facts_of(node).held = self._layer_copies.get(site)
                if self.settings.for_editing:
                    self._note_return(call, result)
            return result
        except BaseException as error:
            self.executor.fail(error, list(map(self.dataflow.known, given)))
            self.builder.close_body()
            raise
        finally:
            self.calls.return_to(outer)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self.sites.of_handle[id(m)].role == "layer"

    def path_of_module(self, mod: nn.Module) -> str:
        site = self.sites.of_handle.get(id(mod))
        if site is None or site.path is None:
            raise NameError("module is not installed as a submodule")
        return site.path

    def create_arg(self, a: Any) -> Any:
        return self.boundary.argument(a)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        """fx's proxies report their ops here, as real tensors do to the recorder."""
        func = getattr(Tensor, target) if kind == "call_method" else target
        return self.runner.apply_to_proxies(func, tuple(args), kwargs)

    def _trace(
        self, root: nn.Module, arguments: dict[str, Any], positional: int, log: UndoLog
    ) -> fx.Graph:
        settings, modules = self.settings, list(walk(root))
        self.root, self.snapshot = root, Snapshot(log)
        torch_compat.keep_thread_state(log)
        prepare.finish_setup(modules)
        self.snapshot.keep_modules(modules)
        self.snapshot.keep((arguments, random_state.generators_in_reach(modules)))
        prepare.replace_lazy_weights(modules)
        prepare.set_mode(modules, settings.mode, self.snapshot)
        with torch.inference_mode(torch.is_inference_mode_enabled() and not settings.gradients):
            torch.set_grad_enabled(settings.gradients)
            self._assemble(modules)
            prepare.disable_parallelism(modules, self, log)
            return self._run(arguments, positional, log)

    def _assemble(self, modules: list[nn.Module]) -> None:
        limits = self.settings.limits
        self.sites = Sites(self.root, self.settings.is_layer, self.settings.not_leaves)
        self.calls = CallStack(self.sites.root, is_method=self._method is not None)
        self.notes = Notes(self.calls)
        self.budget = Budget(limits.ops_for(len(modules)), limits.growth_bytes)
        self.dataflow = Dataflow(self.sites.find_weight)
        self.builder = GraphBuilder(self.sites, self.dataflow, self.calls)
        self.boundary = Boundary(self.builder, self.dataflow, modules, self.runner.alias)
        self.executor = Executor(self.runner, self.snapshot, self.calls, self.sites.weights)
        self.recorder = OpRecorder(
            self.builder, self.dataflow, self.calls, self.executor, self.budget, self.notes
        )
        self.graph = self.builder.graph
        self._shortcut = None
        if self.runner.skips_layers and not self.settings.keep_layers:
            self._shortcut = Shortcut(self.builder, self.dataflow, self.recorder, self.runner)

    def _run(self, arguments: dict[str, Any], positional: int, log: UndoLog) -> fx.Graph:
        arguments = self.runner.start(self, arguments, log)
        for name, given in arguments.items():
            self.boundary.add_input(name, given)
        tensors = nested.tensors_in(arguments)
        self.calls.current.inputs = self._specs(tensors)
        failure, drawn = None, random_state.positions(self.snapshot.generators)
        log.add(self.boundary.forget_inputs)
        unrecorded = self.recorder.unrecorded
        try:
            result = undoing(partial(self._follow, arguments, positional))
            if self.executor.failure and isinstance(self.executor.failure.error, Stop):
                raise self.executor.failure.error  # a bare `except` swallowed it
            output, outputs = self.boundary.add_output(result)
            self.has_finished = True
        except BaseException as error:
            self.executor.fail(error, list(map(self.dataflow.known, tensors)))
            if not isinstance(error, Exception | Stop):
                raise
            failure, outputs = self.executor.failure, []
            output = self.builder.add(
                self.builder.facts("output"), "output", "output", "output", (None,)
            )
        if drawn != random_state.positions(self.snapshot.generators)[: len(drawn)]:
            self.notes.add(self.calls.current.scope, notes.CHANCE_OUTSIDE)
            unrecorded.has_state = True
        if self.settings.for_editing and self.snapshot.has_changed():
            unrecorded.has_state = True
        self._note_writes_outside()
        tables = inventory.tables(self.sites, self.builder.attribute_nodes)
        lines, name = self.notes.lines(), self.runner.name
        facts = RunFacts(name, self.settings.mode, *tables, self.calls.all, lines, outputs, failure)
        facts.nodes, facts.unrecorded = self.builder.all_nodes, unrecorded
        output.meta[RUN] = facts
        return self.graph

    def _follow(self, arguments: dict[str, Any], positional: int, log: UndoLog) -> Any:
        names, values = list(arguments), list(arguments.values())
        torch_compat.keep_thread_state(log)  # which takes the two modes off again
        intercept.route_calls(self, log)
        self.recorder.relay.start()
        self.recorder.__enter__()  # type: ignore[no-untyped-call]
        return entry(self.root, self._method)(
            *values[:positional], **{name: arguments[name] for name in names[positional:]}
        )

    def _enter(self, site: Site, given: tuple[Any, ...]) -> ModuleCall:
        call = self.calls.enter(site)
        call.inputs = self._specs(given)
        if site.children and isinstance(site.module, torch.jit.ScriptModule):
            self.notes.add(call.scope, notes.SCRIPTED)
        return call

    def _open_layer(
        self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Start a layer's body. Returns its arguments as fx spells them, as they are now."""
        self.calls.return_to(call.parent or call)  # they are the caller's
        fx_args = self.create_arg(args), self.create_arg(kwargs) if kwargs else {}
        self.calls.return_to(call)
        if self.settings.for_editing:
            self.recorder.note_autocast()
            if call.site not in self._layer_copies:
                self._layer_copies[call.site] = copy_layer(call.site.module)
            elif has_other_settings(self._layer_copies[call.site], call.site.module):
                self.recorder.unrecorded.has_state = True
        self.builder.open_body()
        return fx_args

    def _note_return(self, call: ModuleCall, result: Any) -> None:
        returned: list[fx.Node | None] = []
        for value in map(self.dataflow.value, nested.tensors_in(result)):
            returned += (value.node or value.memory.creator, *value.memory.writes[value.seen :])
        call.returned, call.end = list(filter(None, returned)), len(self.builder.all_nodes)
        if call.site.role == "layer" and nested.has_numbers(result):
            self.recorder.unrecorded.reads_sizes = True

    def _specs(self, tensors: Any) -> list[Any]:
        return [self.dataflow.value(tensor).spec for tensor in tensors]

    def _note_writes_outside(self) -> None:
        """Such a write is undone, but a flag that says that it was made may stay."""
        changed = [
            facts
            for facts in map(facts_of, self.builder.attribute_nodes)
            if facts.role == "constant" and facts.results
            if self.dataflow.value(facts.held).memory.was_changed
        ]
        if changed:
            held = nested.tensors_in(
                [vars(site.module) | {"forward": None} for site in self.sites.all]
            )
            own = set(map(torch_compat.storage_of, held))
            for facts in changed:
                if torch_compat.storage_of(facts.held) not in own:
                    self.notes.add(facts.call.scope, notes.UNDONE_WRITE)

    def _check_is_part(self, site: Site, layer: Site) -> None:
        is_part = any(other.layer is layer for other in self.sites.of_module[id(site.module)])
        if not is_part and site.role == "layer" and is_stateful(site.module):
            self.hiding_layers.add(id(layer.module))

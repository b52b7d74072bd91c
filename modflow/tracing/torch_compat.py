"""Wraps every private torch API that modflow relies on, and the differences between versions.

Keeping them in one file means that a new torch release needs changes only here. A function that
takes an `UndoLog` changes global state, and adds to the log the steps that restore it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import _functorch
from torch.fx import _symbolic_trace
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode

from modflow.undo import UndoLog

# Inside this context no TorchFunctionMode is called, so the tracer does not see its own work.
no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction

# Inside this context no dispatch mode is called, including `KernelRelay`. Use it only with plain
# tensors, because it also turns off the dispatch of tensor subclasses.
no_dispatch_modes: Callable[[], Any] = torch._C._DisableTorchDispatch

no_transforms: Callable[[], Any] = torch._C._DisableFuncTorch
is_any_transform_active = torch._C._are_functorch_transforms_active  # `vmap`, `grad`, `jvp`
is_transformed = _functorch.is_functorch_wrapped_tensor

_function_mode_count = torch._C._len_torch_function_stack

_BREAK_TAKES_A_REASON = torch.__version__ >= "2.7"
_PLAIN = (Tensor, nn.Parameter)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")

CALL = "_call_impl"  # the method behind `module(...)`, hooks included
COMPILED_CALL = "_compiled_call_impl"  # its replacement after `module.compile()`
APPLY = "_apply"  # the method behind `to`, `cuda`, `half` and the like
CONV_FORWARD = "_conv_forward"
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
GRAPH = "_graph"  # of a GraphModule
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hooks" in name)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return a module's `(name, child)` pairs.

    Unlike `named_children`, this lists a shared child under each of its names, and a model cannot
    override or shadow it.
    """
    return _non_none_items(table) if (table := module._modules) else []


def parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the `(name, parameter)` pairs that a module holds itself, tied ones included."""
    return _non_none_items(table) if (table := module._parameters) else []


def buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the `(name, buffer)` pairs that a module holds itself."""
    return _non_none_items(table) if (table := module._buffers) else []


def has_hooks(module: nn.Module) -> bool:
    """Tell whether calling a module does more than call its `forward`."""
    hooks = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def global_forward_hooks() -> list[Any]:
    """Return the hooks that run before or after the `forward` of every module."""
    hooks = nn.modules.module
    return [*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    """Tell whether a hook, on this module or on all, sees or changes the module's gradients."""
    hooks = nn.modules.module
    on_all = hooks._global_backward_hooks or hooks._global_backward_pre_hooks
    return bool(module._backward_hooks or module._backward_pre_hooks or on_all)


def has_own_loading(module: nn.Module) -> bool:
    """Tell whether `load_state_dict` runs a hook or a method of the user's for this module."""
    methods = ("_load_from_state_dict", "set_extra_state")
    overrides = any(getattr(type(module), x) is not getattr(nn.Module, x) for x in methods)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return overrides or bool(hooks)


def is_exporting() -> bool:
    """Tell whether `torch.export` is running. torch 2.6 cannot tell, and the answer is False."""
    return getattr(torch.compiler, "is_exporting", bool)()


def break_graph(reason: str) -> None:
    """End the graph that `torch.compile` is building. With `fullgraph`, that raises the reason."""
    if _BREAK_TAKES_A_REASON:
        torch._dynamo.graph_break(msg=reason)


def is_in_backward() -> bool:
    """Tell whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def own_slots(module: nn.Module) -> list[tuple[Any, str, Tensor]]:
    """Return each place where a module itself holds a parameter or a buffer.

    A place is a table, a name in it and the tensor. Assigning to the table swaps the tensor without
    the checks of `nn.Module.__setattr__`.
    """
    tables = module._parameters, module._buffers
    return [(table, name, tensor) for table in tables for name, tensor in _non_none_items(table)]


def scripted_attributes(module: nn.Module) -> dict[str, Any]:
    """Return what a scripted module stores in C++: its weights, its mode and other attributes."""
    found = {"training": module.training} | {name: x for _, name, x in own_slots(module)}
    with suppress(RuntimeError):  # It was loaded, and holds an object whose class is not defined.
        found |= torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return found


def set_scripted_attribute(module: Any, name: str, value: Any) -> None:
    module._c.setattr(name, value)


def spectral_norms(module: nn.Module) -> list[tuple[Tensor, Tensor, Tensor, int]]:
    """Return the raw weight, the vectors u and v and the `dim` of each spectral norm of a module.

    For the parametrized form, the module to ask is the `ParametrizationList`.
    """
    held = {name: tensor for _, name, tensor in own_slots(module)}
    found = [
        (*(held.get(f"{hook.name}_{part}") for part in ("orig", "u", "v")), hook.dim)
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, SpectralNorm)
    ]
    first = next(iter(module._modules.values()), None)
    if isinstance(first, nn.utils.parametrizations._SpectralNorm):
        vectors = first._buffers.get("_u"), first._buffers.get("_v")
        found.append((held.get("original"), *vectors, first.dim))
    return [each for each in found if all(part is not None for part in each)]  # type: ignore[misc]


def masked_name(hook: Any) -> str:
    """Return the name of the tensor that a hook of `torch.nn.utils.prune` masks."""
    return str(hook._tensor_name)


def all_tensors(modules: Iterable[nn.Module], table: str) -> list[Tensor]:
    """Return the `PARAMETERS` or the `BUFFERS` that these modules hold themselves."""
    tables = filter(None, map(operator.attrgetter(table), modules))
    return [tensor for each in tables for tensor in each.values() if tensor is not None]


@cache
def can_append_quickly() -> bool:
    """Tell whether the private fields of `fx.Graph` are the ones that `append_quickly` expects.

    A small graph is built both ways, and must come out the same and stay usable.
    """

    def build(append: Callable[..., fx.Node]) -> list[Any]:
        graph = fx.Graph()
        node = append(graph, "placeholder", "x", (), {}, "x")
        # The names include a repeated one and a Python built-in, both of which fx renames.
        for name in ("add", "add", "sum"):
            node = append(graph, "call_method", "add", (node,), {"other": node}, name)
        graph.output(graph.create_node("call_method", "add", (node, 1), name="add"))
        graph.lint()
        found = graph.find_nodes(op="call_method")
        return [str(graph), len(graph.nodes), len(found), [vars(each).keys() for each in found]]

    try:
        return build(append_quickly) == build(fx.Graph.create_node)
    except Exception:
        return False


def append_quickly(
    graph: fx.Graph, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> fx.Node:
    """Add a node without the checks that take nine tenths of the time of `graph.create_node`."""
    namespace = graph._graph_namespace
    names = namespace._used_names
    base = name = _identifier(name)
    while name in names:
        count = namespace._base_count[base] = namespace._base_count.get(base, 0) + 1
        name = f"{base}_{count}"
    names.add(name)
    node = fx.Node(graph, name, op, target, args, kwargs)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


@lru_cache(maxsize=2**12)
def _identifier(name: str) -> str:
    """Return the valid Python identifier that fx gives to the first node with this name."""
    return fx.graph._Namespace().create_name(name, None)


def _non_none_items(table: Any) -> list[tuple[str, Any]]:
    return [item for item in table.items() if item[1] is not None]


def dispatcher_name(func: Any) -> str | None:
    """Return an op's qualified name, such as "aten::add", or None for a Python function."""
    if isinstance(func, torch._ops.OpOverload):
        return str(func._schema.name)
    if isinstance(func, torch._ops.OpOverloadPacket):
        return str(func._qualified_op_name)
    return f"higher_order::{func.name()}" if is_higher_order(func) else None


def overloads(func: Any) -> list[Any]:
    """Return the overloads of a dispatcher op, which carry its schemas and tags.

    The list is empty for any other function.
    """
    if isinstance(func, torch._ops.OpOverloadPacket):
        return [getattr(func, overload) for overload in func.overloads()]
    return [func] if isinstance(func, torch._ops.OpOverload) else []


def aten_overloads(name: str) -> list[Any]:
    return overloads(getattr(torch.ops.aten, name, None))


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def schema(overload: Any) -> Any:
    return overload._schema


def storage_of(tensor: Any) -> Any:
    """Return a tensor's storage, or None for a proxy or a layout without one, such as sparse."""
    if type(tensor) not in _PLAIN and not isinstance(tensor, Tensor):  # The first test is quicker.
        return None
    try:
        if type(tensor) not in _PLAIN:
            return tensor.untyped_storage()
        with no_function_modes():  # A mode would take this for the model's own access.
            return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        inner = unwrapped(tensor)
        return None if inner is tensor else storage_of(inner)


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the tensor inside the wrappers that `torch.vmap` and `torch.func` add."""
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def version(tensor: Tensor) -> int | None:
    """Return autograd's count of in-place writes to a tensor, or None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    """Set autograd's count of in-place writes to a tensor."""
    arguments: Any = ((tensor,), (value,)) if torch.__version__ >= "2.7" else (tensor, value)
    torch._C._autograd._unsafe_set_version_counter(*arguments)


def gradient_hooks(tensor: Tensor) -> dict[str, Any]:
    """Return a tensor's tables of gradient hooks by attribute name. An unused table is None."""
    return {
        name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    }


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange the contents of two tensor objects, even if they are on different devices."""
    torch._C._swap_tensor_impl(first, second)


def is_channels_last(tensor: Tensor) -> bool:
    """Tell whether kernels treat a tensor as channels-last, as they do a slice of one."""
    return torch._prims_common.suggest_memory_format(tensor) is not torch.contiguous_format


def with_index(device: Any) -> torch.device:
    """Return a device as a tensor on it would report it: "cuda" becomes "cuda:0", for example."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device  # type: ignore[no-any-return]
    backend = getattr(torch, device.type, None)
    is_set = backend in accelerators_in_use() and hasattr(backend, "current_device")
    return torch.device(device.type, backend.current_device() if backend and is_set else 0)


def accelerators_in_use() -> list[Any]:
    """Return the backends that are in use, such as `torch.cuda`, without initializing others."""
    backends = [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]
    return [*backends, torch.mps] if torch.backends.mps.is_available() else backends


def autocast_state() -> tuple[Any, ...]:
    """Return autocast's dtype, or False, for each device type. Return `()` if autocast is off."""
    # torch's test for "any" device leaves MPS out.
    if not (torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")):
        return ()
    return tuple(
        torch.is_autocast_enabled(name) and torch.get_autocast_dtype(name)
        for name in _AUTOCAST_DEVICES
    )


def autocast_changes(state: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return the device types on which autocast is not as in `state`, with the dtype or False."""
    off = (False,) * len(_AUTOCAST_DEVICES)
    settings = zip(_AUTOCAST_DEVICES, state or off, autocast_state() or off, strict=True)
    return [(device_type, wanted) for device_type, wanted, now in settings if wanted != now]


def is_autocast_on() -> bool:
    """Tell whether autocast is on anywhere, in a way that `torch.compile` can follow."""
    return any([torch.is_autocast_enabled(device_type) for device_type in _AUTOCAST_DEVICES])  # noqa: C419


def tensor_without_storage(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return an instance of the tensor subclass `cls` that has metadata but no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def remove_function_mode(mode: Any) -> None:
    """Remove a `TorchFunctionMode` from torch's stack, even if it is not on top."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(_function_mode_count())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def keep_thread_state(log: UndoLog) -> None:
    """Have `log` restore this thread's mode stacks, grad mode and autocast settings.

    A `with` block does not restore these if Ctrl-C interrupts it just as it begins or ends.
    """
    C = torch._C
    functions = [C._get_function_stack_at(at) for at in range(_function_mode_count())]
    kernels, grad = C._len_torch_dispatch_stack(), torch.is_grad_enabled()
    autocasts = [
        (name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name))
        for name in _AUTOCAST_DEVICES
    ]

    def restore() -> None:
        _close_interrupted_contexts()
        # The stack may also be too short, since torch takes a mode off while that mode runs.
        while _function_mode_count():
            C._pop_torch_function_stack()
        for mode in functions:
            C._push_on_torch_function_stack(mode)
        while C._len_torch_dispatch_stack() > kernels:
            C._pop_torch_dispatch_stack(None)
        C._set_grad_enabled(grad)
        for name, is_enabled, dtype in autocasts:
            torch.set_autocast_enabled(name, is_enabled)
            torch.set_autocast_dtype(name, dtype)

    log.add(restore)


def _close_interrupted_contexts() -> None:
    """Finish each `@contextmanager` that the current exception hit as it was entered or left.

    Its generator is still suspended, and would run its `finally` only when the traceback is freed,
    after everything has been restored. torch takes a function mode off with such a generator, which
    would then put the mode of a finished trace back on the stack.
    """
    manager = contextlib._GeneratorContextManager
    edges = manager.__enter__.__code__, manager.__exit__.__code__
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:  # A second Ctrl-C may hide the first.
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code in edges and (context := frame.f_locals.get("self")):
                context.gen.close()
        error = error.__context__


def is_thread_traced() -> bool:
    """Tell whether this thread is running a model's own code for a trace."""
    stack = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(isinstance(mode, KernelRelay) for mode in stack)


def wrap_legacy_type_check(wrapper: Callable[..., bool], log: UndoLog) -> None:
    """Have `isinstance(x, torch.FloatTensor)` and its like run as `wrapper(check, cls, x)`.

    torch's own `check` reads the tensor in C++, where no mode sees it. It belongs to a metaclass
    that refuses `setattr`, so it is replaced in the dict behind that metaclass's `__dict__`.
    """
    metaclass, name = type(torch.FloatTensor), "__instancecheck__"
    (attributes,) = gc.get_referents(vars(metaclass))
    check = attributes[name]

    def install(method: Any) -> None:
        replaced.append(attributes[name])  # Python's method cache holds no reference to it.
        attributes[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(metaclass))  # This clears that cache.

    replaced: list[Any] = []
    log.add(partial(install, check))
    install(lambda cls, instance: wrapper(check, cls, instance))


def set_inference_mode(is_on: bool, log: UndoLog) -> None:
    """Switch inference mode on or off, and the grad mode with it, until `log` is undone.

    `torch.inference_mode` would not do. If Ctrl-C interrupts it, it restores the old state only
    when it is freed, which may be long after that state has ended.
    """
    guard: Any = torch._C._InferenceMode(is_on)
    log.add(partial(guard.__exit__, None, None, None))
    guard.__enter__()


def force_eager(log: UndoLog) -> None:
    """Make compiled code run eagerly until `log` is undone. `torch._dynamo` must be imported."""
    frames = sys.modules["torch._dynamo"].eval_frame
    log.add(partial(frames._set_stance, frames._stance))
    torch.compiler.set_stance("force_eager")


def wrap_custom_functions(wrapper: Callable[..., Any], log: UndoLog) -> None:
    """Have the `forward` of each `autograd.Function` run as `wrapper(cls, forward, args, kwargs)`.

    Models often keep `Function.apply` under another name, so wrapping that would miss calls. But
    every call makes a context object before it looks up `forward`.
    """
    context: Any = torch.autograd.function.BackwardCFunction
    wrapped: set[Any] = set()

    def on_new_context(self: Any, *_: Any, **__: Any) -> None:
        cls = self._forward_cls
        if (forward := cls.forward) not in wrapped:

            @wraps(forward)
            def watched(*args: Any, **kwargs: Any) -> Any:
                return wrapper(cls, forward, args, kwargs)

            wrapped.add(watched)
            replace_attribute(cls, "forward", staticmethod(watched), log)

    replace_attribute(context, "__init__", on_new_context, log)


def replace_attribute(cls: type, name: str, value: Any, log: UndoLog) -> None:
    """Set a class attribute, and have `log` restore or delete it."""
    if name in vars(cls):
        log.add(partial(setattr, cls, name, vars(cls)[name]))
    else:
        log.add(lambda: delattr(cls, name) if name in vars(cls) else None)
    setattr(cls, name, value)


def finish_fsdp_setup(module: Any) -> None:
    """Run the setup that FSDP would do at a module's first call.

    FSDP registers hooks then and never again, so this must happen before the snapshot is taken.
    Otherwise restoring the model would remove the hooks for good.
    """
    module._get_fsdp_state()._lazy_init()


def is_fsdp_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


def reset_fsdp(root: Any) -> None:
    """Reset FSDP's internal state after a `forward` that raised partway through."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    context = root._get_fsdp_state()._state_ctx
    context.iter_forward_root = None
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()
    for state in context.all_states:
        for holder in filter(None, (state, getattr(state, "_fsdp_param_group", None))):
            holder._training_state = type(holder._training_state).IDLE


def wrap_fx_leaf_functions(namespaces: Iterable[dict[str, Any]], log: UndoLog) -> None:
    """Let `math` and the functions marked with `fx.wrap` take proxies, as classic fx does."""
    functions = {id(value) for value in vars(math).values() if callable(value)}
    spaces = [vars(math), *namespaces]
    patched = [(space, name) for space in spaces for name in space if id(space[name]) in functions]
    wrapped = _symbolic_trace._wrapped_fns_to_patch.items()
    for space, name in (*patched, *((space, name) for (_, name), space in wrapped)):
        undo = partial(space.__setitem__, name, space[name]) if name in space else None
        log.add(undo or partial(space.pop, name, None))
    patcher = _symbolic_trace._Patcher()
    log.add(partial(patcher.__exit__, None, None, None))
    _symbolic_trace._patch_wrapped_functions(patcher)
    for space in spaces:
        _symbolic_trace._autowrap_check(patcher, space, functions)


class KernelRelay(TorchDispatchMode):
    """A dispatch mode that calls each kernel from Python, where a `TorchFunctionMode` sees it.

    TorchScript and C++ extensions call kernels directly, so without the relay their edges would be
    lost silently. Use `start` and `stop`, because `with` also sets flags that all threads share.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> bool:
        """Remove this mode from the stack if it is on top, and return whether it was."""
        size = torch._C._len_torch_dispatch_stack()
        if size and torch._C._get_dispatch_stack_at(size - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)
            return True
        return False


class KernelWatch(KernelRelay):
    """A relay that has `run(kernel, args, kwargs)` call each kernel, unseen by function modes."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            return self._run(func, args, kwargs or {})

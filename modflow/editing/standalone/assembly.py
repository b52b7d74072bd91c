"""Turn a part's graph into a plain `fx.GraphModule` that survives `torch.save` and `torch.load`.

fx saves a graph module as source code, and loads it by tracing that code with proxies. A call that
no proxy reaches is then run once, and its result is frozen: `torch.randn(3)` would give the same
numbers for ever. A helper function would be traced through, and fail at its first `if`. Calls of
modules always stay calls. So each such call becomes a module whose `forward` is the function, and
each buffer is read through an `nn.Identity`.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing.copying import ModelCopier
from modflow.editing.models import flatten_rnns
from modflow.editing.standalone.graph import PartGraph, origin_of
from modflow.editing.targets import safe_name
from modflow.tracing import torch_compat

_ACCESSORS = (getattr, operator.getitem, operator.setitem)  # fx writes these as syntax.


class Assembly:
    """The runnable graph of a part, and a module tree with what its nodes name.

    The tree still holds the modules and the weights of the copy that was recorded.

    Attributes:
        twins: For each needed node of the part's graph, the node that gives its value here.
    """

    def __init__(self, part: PartGraph, model: nn.Module) -> None:
        self.graph, self.root = fx.Graph(), nn.Module().train(model.training)
        self.twins: dict[fx.Node, fx.Node] = {}
        self._part, self._model = part, model
        self._names: dict[str, str] = {}
        nodes = part.needed()
        targets = dict.fromkeys(x.target for x in nodes if x.op in ("get_attr", "call_module"))
        for target in sorted(targets, key=lambda path: str(path).count(".")):
            self._hold(str(target), part.held[str(target)])
        for node in nodes:
            self.twins[node] = self._add(node)

    def module(self) -> fx.GraphModule:
        """Return the graph module, with copies of its own of all that it holds."""
        root = ModelCopier().copy(self.root)
        flatten_rnns(root)
        _tie_like(self.root, root)
        module = fx.GraphModule(root, self.graph)
        for name, child in torch_compat.children(root):  # fx has made containers of its own.
            setattr(module, name, child)
        getattr(module, torch_compat.UNSAVED_BUFFERS).update(_unsaved_buffers(root))
        return module

    def _add(self, node: fx.Node) -> fx.Node:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.twins.__getitem__)
        target: Any = node.target
        add = partial(self.graph.create_node, args=args, kwargs=kwargs)
        if node.op == "call_module":
            return add(node.op, self._names[target])
        if node.op == "get_attr":
            return self._read(node)
        is_helper = origin_of(node).is_helper
        if node.op != "call_function" or not (is_helper or _is_lost_on_loading(node)):
            return add(node.op, target)
        is_python = getattr(target, "__module__", None) in ("builtins", "math", "_operator")
        if is_python and node.all_input_nodes and not is_helper and target not in _ACCESSORS:
            call = add(node.op, target)
            call.meta["is_wrapped"] = True  # fx then writes `fx.wrap(...)` above the code.
            return call
        path = f"{origin_of(node).scope}._{node.name}".lstrip(".")
        return add("call_module", self._hold(path, _as_module(target)))

    def _read(self, node: fx.Node) -> fx.Node:
        """Add the nodes that give what a `get_attr` node stands for."""
        name, held = self._names[str(node.target)], self._part.held[str(node.target)]
        if not isinstance(held, Tensor | nn.Module):
            return self.graph.create_node("call_module", name)
        read = self.graph.create_node("get_attr", name)
        if isinstance(held, nn.Parameter | nn.Module):
            return read
        return self.graph.create_node("call_module", self._hold("_read", nn.Identity()), (read,))

    def _hold(self, path: str, held: Any) -> str:
        """Put an object into the tree, and return its path there, which fx can write as code."""
        if path in self._names:
            return self._names[path]
        name = self._names[path] = safe_name(
            path, len(self._names), _RESERVED & {path.partition(".")[0]}
        )
        *parents, own = name.split(".")
        holder, original = self.root, self._model
        for parent in parents:
            original = getattr(original, parent, original)
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module().train(original.training))
            holder = getattr(holder, parent)
        if getattr(holder, own, None) is held:
            return name
        if isinstance(held, nn.Parameter | nn.Module):
            setattr(holder, own, held)
        elif isinstance(held, Tensor):
            is_saved = own in dict(torch_compat.buffers(original)).keys() - _unsaved_buffers(
                original
            )
            holder.register_buffer(own, held, persistent=is_saved)
        else:
            setattr(holder, own, _as_module(partial(operator.getitem, (held,), 0)))
        return name


_RESERVED = frozenset({*dir(fx.GraphModule), *vars(nn.Module()), "meta"})


def _tie_like(original: nn.Module, copied: nn.Module) -> None:
    """Let the copies share memory where parameters do, as after `nn.Parameter(weight.T)`."""
    pairs = zip(*map(nn.Module.parameters, (original, copied)), strict=True)
    bases = defaultdict[Any, list[tuple[Tensor, Tensor]]](list)
    for old, new in sorted(pairs, key=lambda pair: -pair[0].numel()):
        if type(old) is not nn.Parameter or (storage := torch_compat.storage_of(old)) is None:
            continue
        extent = 1 + sum((n - 1) * step for n, step in zip(old.shape, old.stride(), strict=True))
        for base, own in bases[storage, old.dtype]:
            start = old.storage_offset() - base.storage_offset()
            if 0 <= start <= base.numel() - extent:
                start += own.storage_offset()
                new.data = own.data.as_strided(old.shape, old.stride(), start)
                break
        else:
            if extent == old.numel() and old.stride() == new.stride():  # It leaves no gaps.
                bases[storage, old.dtype].append((old, new))


def _unsaved_buffers(module: nn.Module) -> set[str]:
    return getattr(module, torch_compat.UNSAVED_BUFFERS, set())


def _as_module(function: Callable[..., Any]) -> nn.Module:
    module = nn.Module()
    vars(module)["forward"] = function
    return module


def _is_lost_on_loading(node: fx.Node) -> bool:
    """Tell whether a function call would not become a node again when fx traces it with proxies."""
    if not node.all_input_nodes:
        return True
    scratch = fx.Graph()
    proxy: Any = fx.Proxy(scratch.placeholder("x"), fx.proxy.GraphAppendingTracer(scratch))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: proxy)
    try:
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:
        return True
    return not (isinstance(result, fx.Proxy) or len(scratch.nodes) > 1)

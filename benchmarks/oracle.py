"""Checks of a graph that share no code with the tracer.

Hooks cut each layer's output from its history and tag it. Walking `grad_fn` back from each
layer's input then gives the edges that autograd sees: all must be in the graph. Autograd is blind
to integers, masks, `detach` and `no_grad`, so a second witness marks storages as kernels run:
all that the kernels carried into a layer's result must be in the graph too, and nothing else.
"""

import inspect
import weakref
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only, tree_map_with_path

OUTPUTS = "any output"
OVERWRITES = ("copy_", "fill_", "zero_")


def tensors(value, seen=None):
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        return [value]
    if id(value) in seen or isinstance(value, nn.Module | type | str):
        return []
    seen.add(id(value))
    if isinstance(value, Mapping):
        parts = list(value.values())
    else:
        is_sequence = isinstance(value, tuple | list)
        parts = value if is_sequence else list(getattr(value, "__dict__", {}).values())
    return [tensor for part in parts for tensor in tensors(part, seen)]


class KernelWitness(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.marks = weakref.WeakKeyDictionary()

    def of(self, tensor):
        return self.marks.get(tensor.untyped_storage(), frozenset())

    def mark(self, tensor, tags):
        self.marks[tensor.untyped_storage()] = frozenset(tags)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in OVERWRITES and result.nbytes == result.untyped_storage().nbytes():
            self.mark(result, frozenset().union(*map(self.of, tensors(args[1:]))))
        elif not (name.endswith("_like") or name.startswith("new_")):
            tags = frozenset().union(*map(self.of, tensors((args, kwargs))))
            for tensor in tensors(result):
                self.mark(tensor, tags | self.of(tensor))
        return result


class Observation:
    """One run of the model with hooks on `layers`. Sources are calls, weights and inputs."""

    def __init__(self, model, layers, args, kwargs):
        self.calls, self.ran = [], set()
        self.offered, self.used, self.carried = {}, {}, {}
        self._tags, self._found, self._depth = {}, {}, 0
        self._witness = KernelWitness()
        for weight in model.parameters():
            self._tags[id(weight)] = weight, ("weight", id(weight))
            self._witness.mark(weight, [("weight", id(weight))])
        handles = []
        for module in model.modules():
            is_stateful = [*module.parameters(), *module.buffers()]
            if is_stateful and not list(module.children()):
                handles.append(module.register_forward_pre_hook(lambda m, _: self.ran.add(m)))
        for layer in layers:
            handles.append(layer.register_forward_pre_hook(self._enter, with_kwargs=True))
            handles.append(layer.register_forward_hook(self._leave))
        try:
            with torch.enable_grad(), self._witness:
                args, kwargs = self._tagged_inputs(model, args, kwargs)
                returned = tensors(model(*args, **kwargs))
                self._observe(OUTPUTS, returned)
                self.used[OUTPUTS] = self.offered[OUTPUTS] | self.carried[OUTPUTS]
        finally:
            for handle in handles:
                handle.remove()

    def _tagged_inputs(self, model, args, kwargs):
        """Each tensor is tagged with the id that the manual gives its node."""

        def tagged(name, given):
            def tag(path, item):
                parts = [name, *(str(key).strip("[].'") for key in path)]
                return self._cut(item, f"<input:{'.'.join(parts)}>") if tensors(item) else item

            return tree_map_with_path(tag, given)

        names = inspect.signature(model.forward).parameters
        return list(map(tagged, names, args)), {k: tagged(k, v) for k, v in kwargs.items()}

    def _enter(self, module, args, kwargs):
        self._depth += 1
        if self._depth == 1:
            self.calls.append(module)
            self._observe(len(self.calls) - 1, tensors((args, kwargs)))

    def _leave(self, module, args, output):
        self._depth -= 1
        if self._depth:
            return None
        call, own = len(self.calls) - 1, {("weight", id(w)) for w in module.parameters()}
        witnessed = map(self._witness.of, tensors(output))
        self.used[call] = self._behind(tensors(output)).union(*witnessed) - own
        return tree_map_only(Tensor, lambda tensor: self._cut(tensor, call), output)

    def _observe(self, target, given):
        self.offered[target] = self._behind(given)
        self.carried[target] = frozenset().union(*map(self._witness.of, given))

    def _cut(self, tensor, tag):
        cut = tensor.detach()
        if tensor.is_floating_point() or tensor.is_complex():
            self._tags[id(cut)] = cut.requires_grad_(), tag
        cut = cut.clone()  # no leaf, so that it may be changed in place
        self._witness.mark(cut, [tag])
        return cut

    def _behind(self, given):
        found = {self._tags[id(tensor)][1] for tensor in given if id(tensor) in self._tags}
        roots = [tensor.grad_fn for tensor in given if tensor.grad_fn is not None]
        pending = list(roots)
        while pending:
            node = pending[-1]
            earlier = [each for each, _ in node.next_functions if each is not None]
            if unknown := [each for each in earlier if each not in self._found]:
                pending += unknown
                continue
            leaf = self._tags.get(id(getattr(node, "variable", None)))
            own = frozenset([leaf[1]] if leaf else [])
            self._found[pending.pop()] = own.union(*(self._found[each] for each in earlier))
        return found.union(*(self._found[root] for root in roots))


def disagreements(model, graph, args=(), kwargs=None):
    """What is wrong with an unreduced, exactly folded graph of `model(*args, **kwargs)`."""
    facts = graph.nodes
    called = [n for n in graph if facts[n]["kind"] == "layer" and not facts[n]["functional"]]
    modules = [model.get_submodule(facts[node]["path"]) for node in called]
    seen = Observation(model, set(modules), args, kwargs or {})
    covered = {part for module in modules for part in module.modules()}
    # A module that is called inside a functional call, such as a parametrization, is its part.
    covered |= {
        part
        for node in graph
        if facts[node]["functional"]
        for part in model.get_submodule(facts[node]["path"]).modules()
    }
    problems = [
        f"{path} ran but is no node"
        for path, module in model.named_modules()
        if module in seen.ran - covered
    ]
    if seen.calls != modules:
        return [*problems, f"{len(seen.calls)} layer calls ran, the graph has others"]

    number = {node: call for call, node in enumerate(called)}
    names = {("weight", id(weight)): path for path, weight in model.named_parameters()}
    names |= dict(enumerate(called))

    def claims(node):
        """Sets of sources, of each of which at least one reaches the node. Hooks miss a
        functional call, so it counts as its weights together with what feeds it."""
        for source in graph.pred[node]:
            if facts[source]["kind"] == "parameter":
                yield {("weight", id(model.get_parameter(source)))}
            elif facts[source]["functional"]:
                weights = model.get_submodule(facts[source]["path"]).parameters()
                yield {("weight", id(weight)) for weight in weights}
                yield from claims(source)
            else:
                yield {number.get(source, source)}

    outputs = [node for node in graph if facts[node]["kind"] == "output"]
    for target, nodes in [*((call, [node]) for node, call in number.items()), (OUTPUTS, outputs)]:
        claimed = [sources for node in nodes for sources in claims(node)]
        name = names.get(target, target)
        # What is offered but not used is an argument of which the layer reads only the shape.
        for source in sorted(seen.used[target] - set().union(*claimed), key=str):
            problems.append(f"missing edge {names.get(source, source)} -> {name}")
        for sources in claimed:
            if sources.isdisjoint(seen.offered[target] | seen.used[target] | seen.carried[target]):
                source = next(iter(sources))
                problems.append(f"invented edge {names.get(source, source)} -> {name}")
    return problems


def bare(replayed):
    """A graph module's graph alone, which cannot turn to the model."""
    return partial(type(replayed).forward, replayed)


def replay_mismatch(model, replayed, args=(), kwargs=None):
    """Why a graph module does not give the model's own outputs, or None if it does."""
    outputs = []
    for module in (model, replayed):
        torch.manual_seed(0)
        given, named = tree_map_only(Tensor, Tensor.clone, (args, kwargs or {}))
        with torch.no_grad():
            outputs.append(module(*given, **named))
    expected, actual = outputs
    if type(expected) is not type(actual) and not isinstance(actual, type(expected)):
        return f"it returns a {type(actual).__name__}, not a {type(expected).__name__}"
    try:
        torch.testing.assert_close(
            tensors(actual), tensors(expected), rtol=1e-4, atol=1e-5, equal_nan=True
        )
    except AssertionError as error:
        return str(error).splitlines()[0]
    return None

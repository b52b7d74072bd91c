"""Follow a constructor's arguments, to learn which attributes describe a layer or a weight.

    def __init__(self, width, batch_size):
        self.width, self.batch_size = width, batch_size
        self.fc = nn.Linear(4, width)

Here `self.width` is set from the same variable as the `out_features` of `self.fc`, so it changes
with that layer. `self.batch_size` reaches no layer and stays, even if it is the same number.

The constructor is read and never run, since running it could load files or draw random numbers.
A link counts only if the model confirms it: the attribute must have the layer's old size. A
variable that sizes several layers changes only if they all agree on its new value. Where there is
no source, or a size takes a way that is not followed here, the attribute keeps its value.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from modflow.tracing import torch_compat

_BASE_CALL = re.compile(r"super\(.*\)\.__init__")
_FACTORY = re.compile(r"torch\.(empty|zeros|ones|rand|randn|Tensor)")


class Change(NamedTuple):
    """A size before and after pruning. The two may be equal."""

    old: int
    new: int


# The sizes that each expression of a constructor is used for. An expression goes by its text, with
# "." in place of "self.", as in "width", "config.width" and ".width".
_Uses = defaultdict[str, set[Change]]


class _Constructor(NamedTuple):
    """What one `__init__` does with its variables."""

    assignments: list[tuple[str, ast.expr]]  # each attribute of `self`, with the value it is given
    base_calls: list[ast.Call]  # the calls of `super().__init__`
    variables: dict[str, list[ast.expr]]  # the values that each local variable is given
    self_name: str

    def key(self, expression: ast.expr) -> str:
        """Return the name under which an expression's uses are collected."""
        text = ast.unparse(expression)
        return text.removeprefix(self.self_name) if text.startswith(f"{self.self_name}.") else text

    def values_of(self, expression: ast.expr) -> list[ast.expr]:
        """Return the values that a local variable is given. Any other expression is its own."""
        return self.variables.get(ast.unparse(expression), [expression])


class ConstructorReader:
    """Finds how the constructor arguments and the attributes of a model's modules change.

    Args:
        known: For each original module by id, the attributes whose change is already known.
        copies: The pruned copy of each original module, by the original's id.
        piece_counts: For a module's id and an attribute such as `head_dim`, the number of pieces of
            that size into which `forward` splits an axis.
    """

    def __init__(
        self,
        known: Mapping[int, dict[str, Change]],
        copies: Mapping[int, nn.Module],
        piece_counts: Mapping[tuple[int, str], set[Change]],
    ) -> None:
        self._known, self._copies, self._piece_counts = known, copies, piece_counts
        self._constructors: dict[type, _Constructor | None] = {}
        self._results: dict[tuple[int, type], dict[str, Change]] = {}

    def attributes(self, module: nn.Module) -> dict[str, Change]:
        """Return the change of each attribute of a module that is known or can be followed."""
        found = {
            key[1:]: change
            for cls in _classes_with_a_constructor(module)
            for key, change in self._variables(module, cls).items()
            if key.startswith(".")
        }
        return found | self._known[id(module)]

    def _variables(self, module: nn.Module, cls: type) -> dict[str, Change]:
        """Return the change of each expression in the constructor of one of a module's classes."""
        if (id(module), cls) not in self._results:
            self._results[id(module), cls] = {}  # This ends the recursion if modules form a cycle.
            self._results[id(module), cls] = self._follow(module, cls)
        return self._results[id(module), cls]

    def _follow(self, module: nn.Module, cls: type) -> dict[str, Change]:
        known = self._known[id(module)]
        if cls.__module__.startswith("torch.nn.") and not torch_compat.children(module):
            return known  # torch's layers store each argument under its own name.
        if cls not in self._constructors:
            self._constructors[cls] = _read_constructor(cls)
        if (constructor := self._constructors[cls]) is None:
            return {}
        uses: _Uses = defaultdict(set)
        for expression, change in self._sized_expressions(module, cls, constructor):
            if not isinstance(expression, ast.Constant):
                uses[constructor.key(expression)].add(change)
        _spread(uses, constructor, vars(module), known)
        return {key: next(iter(changes)) for key, changes in uses.items() if len(changes) == 1}

    def _sized_expressions(
        self, module: nn.Module, cls: type, constructor: _Constructor
    ) -> Iterator[tuple[ast.expr, Change]]:
        """Yield each expression that sizes a child, a tensor or the base class, with that size."""
        classes = _classes_with_a_constructor(module)
        for base in classes[classes.index(cls) + 1 :][:1]:
            for call in constructor.base_calls:
                yield from self._arguments(call, module, base)
                if base is nn.Sequential:  # Further layers may have been appended to the list.
                    layers = (layer for _, layer in torch_compat.children(module))
                    for item, layer in zip(_first_items(call, constructor), layers, strict=False):
                        yield from self._sizes_in(item, layer, self._copies[id(layer)])
        held, copied = _members(module), _members(self._copies[id(module)])
        for name, value in constructor.assignments:
            for made in constructor.values_of(value):
                yield from self._sizes_in(made, held.get(name), copied.get(name))
            if divisor := _divisor(value):  # `self.head_dim = width // heads`
                counts = self._piece_counts.get((id(module), name), ())
                yield from ((divisor, count) for count in counts)

    def _sizes_in(self, value: ast.expr, old: Any, new: Any) -> Iterator[tuple[ast.expr, Change]]:
        """Yield the sizes within the expression that made `old`, whose pruned copy is `new`."""
        if isinstance(value, ast.IfExp):
            yield from self._sizes_in(value.body, old, new)
            yield from self._sizes_in(value.orelse, old, new)
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            for sizes in _shapes_in(value):
                if len(sizes) == old.ndim:
                    yield from zip(sizes, map(Change, old.shape, new.shape), strict=True)
        elif type(old) in (nn.Sequential, nn.ModuleList) and isinstance(value, ast.Call):
            for item, layer in _items(value, list(old)):
                yield from self._sizes_in(item, layer, self._copies[id(layer)])
        elif isinstance(old, nn.Module) and isinstance(value, ast.Call):
            yield from self._arguments(value, old, _classes_with_a_constructor(old)[0])

    def _arguments(
        self, call: ast.Call, module: nn.Module, cls: type
    ) -> Iterator[tuple[ast.expr, Change]]:
        """Yield each argument of a constructor call whose parameter is a size of the module."""
        changes = self._variables(module, cls)
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        with suppress(TypeError, ValueError):  # The constructor has no readable signature.
            names = list(inspect.signature(vars(cls)["__init__"]).parameters)[1:]
            for name, argument in zip(names, call.args, strict=False):
                if isinstance(argument, ast.Starred):
                    break
                given[name] = argument
        yield from ((value, changes[name]) for name, value in given.items() if name in changes)


def _spread(
    uses: _Uses, constructor: _Constructor, values: Mapping[str, Any], known: Mapping[str, Change]
) -> None:
    """Extend `uses` along the assignments of integers to attributes, in both directions.

    An attribute's own uses take precedence over those of the variable that it was set from. In
    `self.width = self.heads * self.head_dim`, two known sizes give the third.
    """
    uses.update({f".{name}": {change} for name, change in known.items()})
    links = [
        (f".{name}", values[name], value)
        for name, value in constructor.assignments
        if type(values.get(name)) is int and not isinstance(value, ast.Constant)
    ]
    direct = {key: set(changes) for key, changes in uses.items()}
    for attribute, _, value in links:
        uses[constructor.key(value)] |= direct.get(attribute, set())
    for attribute, old, value in links:
        if not uses[attribute]:
            uses[attribute] = {each for each in uses[constructor.key(value)] if each.old == old}
    for attribute, _, value in links:
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
            left, right = uses[constructor.key(value.left)], uses[constructor.key(value.right)]
            unknown, other = (right, left) if left else (left, right)
            if not unknown and len(other) == len(uses[attribute]) == 1:
                (whole,), (factor,) = uses[attribute], other
                if all(factor) and not (whole.old % factor.old or whole.new % factor.new):
                    unknown.add(Change(whole.old // factor.old, whole.new // factor.new))


def _read_constructor(cls: type) -> _Constructor | None:
    """Return what a class's `__init__` assigns and calls, or None if it has no source."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"]))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(function, ast.FunctionDef):
        return None
    parameters = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    constructor = _Constructor([], [], {}, parameters[0] if parameters else "self")
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                for name, value in pairs:
                    if (key := constructor.key(name)).startswith("."):
                        constructor.assignments.append((key[1:], value))
                    elif isinstance(name, ast.Name):
                        constructor.variables.setdefault(key, []).append(value)
        elif isinstance(node, ast.Call) and _BASE_CALL.fullmatch(ast.unparse(node.func)):
            constructor.base_calls.append(node)
    return constructor


def _classes_with_a_constructor(module: nn.Module) -> list[type]:
    """Return the module's class and its bases, as far as they define an `__init__`."""
    return [cls for cls in type(module).__mro__ if "__init__" in vars(cls)]


def _members(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, buffers and children by name."""
    tensors = {name: tensor for _, name, tensor in torch_compat.own_slots(module)}
    return tensors | dict(torch_compat.children(module))


def _shapes_in(value: ast.expr) -> Iterator[list[ast.expr]]:
    """Yield the sizes in each call such as `torch.zeros(a, b)` or `torch.zeros((a, b))`."""
    for call in ast.walk(value):
        if isinstance(call, ast.Call) and call.args and _FACTORY.fullmatch(ast.unparse(call.func)):
            first = call.args[0]
            yield first.elts if isinstance(first, ast.Tuple | ast.List) else call.args


def _divisor(value: ast.expr) -> ast.expr | None:
    """Return the `b` of `a // b` or `int(a / b)`, also as the default of `getattr`, or None."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("int", "getattr") and value.args:
        value = value.args[-1]
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.FloorDiv | ast.Div):
        return value.right
    return None


def _first_items(call: ast.Call, constructor: _Constructor) -> Iterator[ast.expr]:
    """Yield the arguments of a call, up to the end of the list that a `*layers` began as."""
    for argument in call.args:
        if isinstance(argument, ast.Starred):
            first, *others = constructor.values_of(argument.value)
            if isinstance(first, ast.List) and not others:
                yield from takewhile(lambda item: not isinstance(item, ast.Starred), first.elts)
            return
        yield argument


def _items(call: ast.Call, layers: list[nn.Module]) -> list[tuple[ast.expr, nn.Module]]:
    """Pair each layer of a `Sequential` or a `ModuleList` with the expression that made it."""
    items = call.args
    if len(items) == 1:
        only = items[0].value if isinstance(items[0], ast.Starred) else items[0]
        if isinstance(only, ast.ListComp | ast.GeneratorExp):
            return [(only.elt, layer) for layer in layers]
        items = only.elts if isinstance(only, ast.List | ast.Tuple) else items
    return list(zip(items, layers, strict=True)) if len(items) == len(layers) else []

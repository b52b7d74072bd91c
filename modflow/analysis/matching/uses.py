"""Say what an op does with its weights, in terms that do not depend on how it is spelled.

There are three kinds of use, and every other op with a weight is a kind of its own:

- A *map* multiplies by a matrix. `F.linear`, `addmm`, `@`, `einsum` and convolutions are maps.
- A *scale* acts on each channel alone. Norms are scales, and so is `x * gamma + beta`.
- A *table* is a weight that serves as data, such as an embedding or a class token.

Each weight of a use has a role: "weight", "bias", "mean" or "var".
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from modflow.analysis.matching.operands import (
    is_operand,
    is_second_term,
    operand_of,
    shape_of,
    squeezed,
)
from modflow.analysis.matching.weights import Weights
from modflow.record import Operation, Result, Shape

# In the order in which a norm applies them. A later one may follow in an op of its own.
SCALE_ROLES = ("mean", "var", "weight", "bias")
_NORM_ROLES = {"running_mean": "mean", "running_var": "var", "weight": "weight", "bias": "bias"}
_CHANNEL_FIRST_NORMS = ("batch_norm", "instance_norm", "group_norm")
_CONVOLUTIONS = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
_ELEMENTWISE_ROLES = {"mul": "weight", "div": "weight", "add": "bias", "sub": "bias"}
# The two factors of each matrix product, and the term that it adds.
PRODUCTS = {
    "matmul": ("input", "other", ""),
    "mm": ("input", "mat2", ""),
    "bmm": ("input", "mat2", ""),
    "addmm": ("mat1", "mat2", "input"),
    "baddbmm": ("batch1", "batch2", "input"),
}
ATTENTION_OPS = (*PRODUCTS, "einsum", "scaled_dot_product_attention")


@dataclass(frozen=True)
class Matrix:
    """How a map's weight is laid out, as a matrix of outputs by inputs."""

    order: tuple[int, ...]  # the weight's dimensions, with those of the outputs first
    outputs: int
    inputs: int  # for a convolution, the input channels of a group times the kernel's size
    kernel: Shape = ()
    reads_last_dimension: bool = True  # of its input; a convolution does not


@dataclass
class Use:
    """One use of weights. `roles` has the prepared value in each role."""

    kind: str
    roles: dict[str, Result]
    data: Result | None = None  # the operand that a map or a scale acts on
    channel_dims: tuple[int, ...] = ()  # of the op's result, where they are known
    matrix: Matrix | None = None
    others: list[Result] = field(default_factory=list)  # further operands that it reads
    divides: bool = False  # whether a scale divides by its weight


def use_in(row: Operation, weights: Weights, has_data: bool) -> Use | None:
    """Return how an op uses weights, or None if it uses none, or only as tables.

    Args:
        has_data: Whether the op reads anything but weights and constants. A layer's op counts as a
            use even if it does not, as when it projects a learned query.
    """

    def prepared(name: str) -> Result | None:
        operand = operand_of(row, name)
        return operand if operand and operand[0] in weights.prepared else None

    data, weight = operand_of(row, "input"), prepared("weight")
    roles = {role: found for name, role in _NORM_ROLES.items() if (found := prepared(name))}
    shape = shape_of(weights.record, weight) if weight else ()
    if row.name == "embedding" and weight:
        return Use("table", roles, data, (-1,))
    if (row.name == "linear" and len(shape) == 2) or (row.name in _CONVOLUTIONS and weight):
        is_linear, order = row.name == "linear", tuple(range(len(shape)))
        matrix = Matrix(order, shape[0], math.prod(shape[1:]), shape[2:], is_linear)
        return Use("map", roles, data, (1 - len(shape),), matrix)
    if row.name in _CHANNEL_FIRST_NORMS and roles:
        return Use("scale", roles, data, (1,))
    if row.name in ("layer_norm", "rms_norm") and roles:
        return Use("scale", roles, data, (-1,))
    if row.name in (*PRODUCTS, "einsum") and (product := _product(row, weights)):
        return product
    if not has_data:
        return None
    if row.name in _ELEMENTWISE_ROLES:
        return _elementwise(row, weights)
    return _other_use(row, weights)


def product_terms(row: Operation, shapes: list[Shape]) -> tuple[str, str, str] | None:
    """Return the einsum subscripts of a product's two factors and of its result, if it has such."""
    if row.name != "einsum":
        left, right = ("j" if len(shapes[0]) == 1 else "ij"), ("j" if len(shapes[1]) == 1 else "jk")
        return left, right, (left + right).replace("j", "")
    equation = str((row.arguments or {}).get("equation")).replace(" ", "").replace("...", "")
    given, arrow, result = equation.partition("->")
    terms = given.split(",")
    return (terms[0], terms[1], result) if arrow and len(terms) == 2 else None


def factors_of(row: Operation) -> list[Result]:
    """Return the tensors that a matrix product or an `einsum` multiplies."""
    found = row.operands
    if row.name in PRODUCTS:
        found = tuple(operand_of(row, name) for name in PRODUCTS[row.name][:2])
        found = found[::-1] if (row.arguments or {}).get("reflected") else found
    return [operand for operand in found if operand is not None]


def _product(row: Operation, weights: Weights) -> Use | None:
    """Return the map in a product of data and one weight matrix."""
    factors = factors_of(row)
    shapes = [shape_of(weights.record, each) for each in factors]
    places = [at for at, factor in enumerate(factors) if factor[0] in weights.prepared]
    if row.name == "addmm" and len(places) == 2:
        places = [1]
    terms = product_terms(row, shapes) if len(factors) == 2 and len(places) == 1 else None
    if terms is None:
        return None
    own, other, result, shape = terms[places[0]], terms[1 - places[0]], terms[2], shapes[places[0]]
    extra = len(shape) - len(own)
    outputs = [letter for letter in result if letter in own and letter not in other]
    inputs = [letter for letter in other if letter in own and letter not in result]
    if math.prod(shape[:extra]) != 1 or not outputs or len(outputs + inputs) != len(own):
        return None
    order = (*range(extra), *(extra + own.index(letter) for letter in outputs + inputs))
    size = math.prod(shape[extra + own.index(letter)] for letter in outputs)
    matrix = Matrix(order, size, math.prod(shape) // max(size, 1), (), inputs == [*other[-1:]])
    dims = tuple(result.index(letter) - len(result) for letter in outputs)
    use = Use("map", {"weight": factors[places[0]]}, factors[1 - places[0]], dims, matrix)
    if row.name in PRODUCTS and (term := operand_of(row, PRODUCTS[row.name][2])):
        if term[0] in weights.prepared:
            use.roles["bias"] = term
        else:
            use.others.append(term)
    return use


def _elementwise(row: Operation, weights: Weights) -> Use | None:
    """Return the scale in `x * weight` or `x + bias`. Only a vector can be a bias."""
    terms = [operand_of(row, "input"), operand_of(row, "other")]
    found = [term for term in terms if term and term[0] in weights.prepared]
    if len(found) != 1 or None in terms:
        return None
    role, tensors = _ELEMENTWISE_ROLES[row.name], weights.prepared[found[0][0]]
    if role == "bias" and any(len(squeezed(weights.info(held).shape)) > 1 for held in tensors):
        return None
    if row.name == "sub" and is_second_term(row, found[0]):
        role = "mean"
    shape = shape_of(weights.record, found[0])
    dims = tuple(dim - len(shape) for dim, size in enumerate(shape) if size > 1)
    divides = row.name == "div" and is_second_term(row, found[0])
    return Use("scale", {role: found[0]}, terms[terms[0] == found[0]], dims[-1:], divides=divides)


def _other_use(row: Operation, weights: Weights) -> Use | None:
    """Return the use in an op such as `lstm` or `prelu`, with the parameters' names as roles."""
    if row.kind != "op" or row.name in _TAKE_TABLES:
        return None
    roles = {}
    for name, value in (row.arguments or {}).items():
        for at, item in enumerate(value if isinstance(value, list) else [value]):
            operand = row.operands[item["operand"]] if is_operand(item) else None
            if operand and operand[0] in weights.prepared and operand in row.reads:
                roles[f"{name}[{at}]" if isinstance(value, list) else name] = operand
    others = [read for read in row.reads if read not in roles.values()]
    return Use(row.name, roles, others=others) if roles else None


_TAKE_TABLES = frozenset(
    [
        "cat",
        "stack",
        "getitem",
        "setitem",
        "index_select",
        "gather",
        "where",
        "masked_fill",
        "masked_scatter",
        "copy",
        "scaled_dot_product_attention",
    ]
)

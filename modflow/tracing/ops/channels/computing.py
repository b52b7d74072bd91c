"""Channel rules for elementwise ops, reductions and matrix products.

The package's docstring explains axes, and how a rule is called.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.arguments import as_dim, as_dims, as_tensors, knows
from modflow.tracing.ops.channels.moving import Axes, Shapes
from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem, Dims


@knows(
    operands="""input other x n mask value values src exponent min max end weight tensor1 tensor2
    v g""",
    ignored="""alpha rounding_mode inplace non_blocking approximate scale input_scale negative_slope
    min_val max_val beta threshold lambd eps p nan posinf neginf decimals dim""",
)
def pointwise(system: AxisSystem, out: Shapes, /, operands: Sequence[Dims]) -> Axes:
    """Merge the axes of all the operands, as broadcasting aligns them."""
    return system.broadcast(*(each.axes for each in operands))


def where(system: AxisSystem, out: Shapes, /, condition: Dims, input: Any, other: Any) -> Axes:
    """Follow `where` as elementwise. `where(condition)` gives positions, and is not covered."""
    tensors = [each for each in (condition, input, other) if isinstance(each, Dims)]
    return pointwise(system, out, tensors)


@knows(ignored="keepdim dtype unbiased correction p ord")
def reduction(system: AxisSystem, out: Shapes, /, input: Dims, dim: Any = None) -> list[Axes]:
    """Keep the axes that are not reduced. A reduced axis stays free: any length can be summed."""
    reduces_all = not isinstance(dim, int) and not dim
    reduced = range(input.ndim) if reduces_all else as_dims(dim, input.ndim)
    keepdim = len(out[0]) == input.ndim
    axes = [ONE if at in reduced else axis for at, axis in enumerate(input.axes)]
    return [tuple(a for at, a in enumerate(axes) if keepdim or at not in reduced)] * len(out)


@knows(ignored="keepdim")
def max_or_min(
    system: AxisSystem, out: Shapes, /, input: Dims, dim: Any = None, other: Dims | None = None
) -> list[Axes]:
    """Follow `max` or `min` as a reduction, or as `argmax` if the model uses the indices.

    With a second tensor, the op is elementwise.
    """
    if other:
        return [pointwise(system, out, [input, other])]
    return (argmax if system.uses_indices else reduction)(system, out, input, dim)


@knows(ignored="keepdim")
def argmax(system: AxisSystem, out: Shapes, /, input: Dims, dim: Any = None) -> list[Axes]:
    """Fix the reduced axis, since the result names positions in it, and keep the others.

    A call without `dim` is not covered: its result is a position in the flattened input.
    """
    system.fix(input.axes[as_dim(dim, input.ndim)])
    return reduction(system, out, input, dim)


@knows(operands="input mat1 batch1 other mat2 batch2 vec", ignored="beta alpha out_dtype")
def matmul(system: AxisSystem, out: Shapes, /, operands: Sequence[Dims]) -> Axes:
    """Merge the two axes that a matrix product sums over, and broadcast the batch axes.

    The factors are the last two operands. An operand before them is added, as in `addmm`.
    """
    require(len(operands) >= 2, "two factors")
    *added, left, right = operands
    require(left.ndim and right.ndim, "factors that are vectors or matrices")
    rows, columns = left.axes[-2:-1], right.axes[-1:] if right.ndim > 1 else ()
    inner = system.same(left.axes[-1], right.axes[-2 if columns else -1])
    system.transforms(inner, *columns)
    axes = (*system.broadcast(left.axes[:-2], right.axes[:-2]), *rows, *columns)
    return system.broadcast(axes, *(each.axes for each in added))


@knows(operands="input mat_a mat2 mat_b offs bias", ignored="out_dtype")
def grouped_matmul(system: AxisSystem, out: Shapes, /, operands: Sequence[Dims]) -> Axes:
    """Follow rows that are each multiplied by one expert's matrix. Rows and experts are fixed."""
    require([each.ndim for each in operands] == [2, 3, 1], "rows, a stack of matrices and offsets")
    (rows, inner), (experts, read, made), offsets = (each.axes for each in operands)
    system.fix(rows, experts, *offsets)
    system.transforms(system.same(inner, read), made)
    return rows, made


@knows(ignored="path")
def einsum(system: AxisSystem, out: Shapes, /, equation: str, tensors: Sequence[Dims]) -> Axes:
    """Merge the dimensions that have the same letter, and broadcast those under `...`."""
    operands = as_tensors(tensors)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    require(inputs.count(",") + 1 == len(operands), "a tensor for each term")
    letters: dict[str, Axis] = {}
    batch: Axes = ()
    for subscripts, operand in zip(inputs.split(","), operands, strict=True):
        before, _, after = subscripts.partition("...")
        end = operand.ndim - len(after)
        batch = system.broadcast(batch, operand.axes[len(before) : end])
        named = (*operand.axes[: len(before)], *operand.axes[end:])
        for letter, axis in zip(before + after, named, strict=True):
            letters[letter] = system.same(letters.get(letter, ONE), axis)
    if not arrow:  # The implied output has the letters that appear once, in alphabetical order.
        output = "..." + "".join(sorted(key for key in letters if inputs.count(key) == 1))
    before, dots, after = output.partition("...")
    system.in_channels += [axis for letter, axis in letters.items() if letter not in output]
    system.out_channels += [letters[letter] for letter in (before + after)[-1:]]
    return (
        *map(letters.__getitem__, before),
        *(batch if dots else ()),
        *map(letters.__getitem__, after),
    )

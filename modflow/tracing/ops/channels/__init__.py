"""Channel rules: which indices of an op's tensors must be removed together when pruning.

Every dimension of every tensor has an *axis*, a list of indices that pruning may shorten.
Dimensions that must lose the same indices share one axis. In

    y = linear(x, w1, b1)    # x is (8, 16), w1 is (32, 16), b1 is (32,)
    z = linear(y.relu(), w2)  # w2 is (10, 32)

the rule for `linear` gives dimension 1 of `y` the axis of `w1`'s rows and of `b1`. The rule for
`relu` passes that axis on, and the second `linear` ties it to `w2`'s columns. So removing index 5
of that axis removes a row of `w1`, an entry of `b1` and a column of `w2`. `system.py` has the other
relations that a rule can state.

A rule is called as `rule(system, out, **arguments)`. `out` holds the shapes of the op's results,
and `arguments` are the call's own, by name, with a `Dims` in place of each tensor. The rule returns
the axes of the result, or a list of them for several results. For a form of the call that it does
not cover, it raises `UnsupportedCall`. The caller then fixes all the channels that the op touches,
as it does for an op without a rule, and for an argument that the rule does not name (see
`arguments.py`). `python -m benchmarks.rules` checks the rules against torch's kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from modflow.tracing.ops.calling import UnsupportedCall, accepts
from modflow.tracing.ops.channels.arguments import arguments_for
from modflow.tracing.ops.channels.moving import Axes
from modflow.tracing.ops.channels.system import AxisSystem, Dims


def apply_rule(
    rule: Callable[..., Any],
    system: AxisSystem,
    result_shapes: Sequence[tuple[int, ...] | None],
    arguments: dict[str, Any],
) -> list[Axes] | None:
    """Run a rule on one call, and return the axes of each result.

    Returns None if the rule does not cover the call. That includes a call without results, or with
    one whose shape is None, as a nested tensor's is. A rule may have tied some axes before it
    declined, which is harmless once the caller fixes them. Any exception other than
    `UnsupportedCall` is a bug in the rule, and propagates.
    """
    if not result_shapes or None in result_shapes:
        return None
    try:
        arguments = arguments_for(rule, arguments)
        if not accepts(rule, arguments, Dims):
            return None
        found = rule(system, result_shapes, **arguments)
    except UnsupportedCall:
        return None
    return found if isinstance(found, list) else [found]

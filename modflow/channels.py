"""Define the result types of `Trace.channel_groups`.

They live apart from `editing/pruning/`, which computes them, so that `import modflow` can export
`ChannelGroup` without importing torch.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Role = Literal["producer", "consumer", "elementwise"]


@dataclass(frozen=True)
class Member:
    """One dimension of a parameter or buffer that a channel group spans.

    `indices[unit]` lists the indices along `dim` that belong to that unit of the group. `role`
    says whether those slices produce the units, consume them by summing over them, or act on each
    alone, as a norm's do.
    """

    path: str
    dim: int
    indices: list[list[int]] = field(repr=False)
    role: Role | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class ChannelGroup:
    """A set of units that can be removed or reordered one by one, with the weights that they span.

    A unit is the smallest part that can be removed: a channel, an attention head, or one group of a
    grouped convolution. `size` is the number of units. `fixed` is None if the group can be pruned,
    and otherwise says what fixes its units. `params` and `macs` are the parameters and
    multiply-adds that all its units account for.
    """

    name: str
    size: int
    members: list[Member] = field(repr=False)
    fixed: str | None
    params: int
    macs: int

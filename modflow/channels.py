"""What `Trace.channel_groups` returns. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Member:
    """One dimension of a parameter or buffer. `indices` has those of each unit along it."""

    path: str
    dim: int
    indices: list[list[int]] = field(repr=False)


@dataclass(frozen=True)
class ChannelGroup:
    """Units that can be removed or reordered one by one: channels, heads or a convolution's groups.

    `fixed` is None, or says why they cannot. `params` and `macs` are those of all its units.
    """

    name: str
    size: int
    members: list[Member] = field(repr=False)
    fixed: str | None
    params: int
    macs: int

"""Channel rules for recurrent layers, their cells, and the packed sequences that they take.

A recurrent weight stacks its gates along dimension 0. In `nn.LSTMCell(4, 6)`, the 24 rows of
`weight_ih` and of `weight_hh` are the hidden axis four times over, and the 6 columns of `weight_hh`
are that axis too. So hidden unit 1 is rows 1, 7, 13 and 19 of both weights and both biases, and
column 1 of `weight_hh`. The package's docstring explains axes, and how a rule is called.
"""

from __future__ import annotations

from collections.abc import Sequence

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.arguments import as_tensors, knows
from modflow.tracing.ops.channels.moving import Axes, Shapes
from modflow.tracing.ops.channels.system import Axis, AxisSystem, Dims


@knows(operands="input data batch_sizes", ignored="has_biases num_layers dropout train batch_first")
def layers(
    system: AxisSystem,
    out: Shapes,
    /,
    operands: Sequence[Dims],
    hx: Dims | Sequence[Dims],
    params: Sequence[Dims],
    bidirectional: bool,
) -> list[Axes]:
    """Tie every gate of every layer and direction of an RNN, GRU or LSTM to one hidden axis.

    They cannot shrink separately, because one tensor holds all their states. An LSTM with
    `proj_size` has a second axis, which is that of its output and of the state `h`. The operands
    are the input, or the `data` and the `batch_sizes` of a packed sequence.
    """
    require(operands, "an input")
    input, states = operands[0], _as_states(hx)
    system.fix(*input.axes[:-1], *(axis for each in operands[1:] for axis in each.axes))
    system.fix(*(axis for state in states for axis in state.axes[:-1]))
    # `emitted` is the axis of `h`, and `hidden` that of an LSTM's `c`.
    emitted, hidden = states[0].axes[-1], states[-1].axes[-1]
    is_projected = states[0].shape != states[-1].shape  # Torch's kernel tells it the same way.
    if is_projected:
        system.smaller(emitted, hidden, "an LSTM's proj_size must be smaller than its hidden_size")
    else:
        system.same(emitted, hidden)
    directions = 1 + bidirectional
    output = system.join(system.new(out[0][-1]), [emitted] * directions)

    # Each direction of each layer has two weights, maybe two biases, and maybe a projection.
    count = states[0].shape[0]
    require(count and not len(as_tensors(params)) % count, "equally many weights for each layer")
    step = len(params) // count
    for at in range(count):
        weights = list(params[at * step : (at + 1) * step])
        projection = weights.pop() if is_projected else None
        _gates(system, input.axes[-1] if at < directions else output, emitted, hidden, weights)
        if projection:
            made, read = projection.axes
            system.transforms(system.same(hidden, read), system.same(emitted, made))
    return [(*input.axes[:-1], output), *(state.axes for state in states)]


@knows(operands="w_ih w_hh b_ih b_hh")
def cell(
    system: AxisSystem,
    out: Shapes,
    /,
    input: Dims,
    hx: Dims | Sequence[Dims],
    operands: Sequence[Dims],
) -> list[Axes]:
    """Tie the gates of one step of an RNN, GRU or LSTM cell to its old and its new states."""
    states = _as_states(hx)
    require(all(each.ndim == 2 for each in (input, *states)), "a batch of inputs and of states")
    batch, hidden = system.broadcast(*(state.axes for state in states))
    _gates(system, input.axes[1], hidden, hidden, operands)
    return [(system.same(input.axes[0], batch), hidden)] * len(states)


def _as_states(hx: Dims | Sequence[Dims]) -> Sequence[Dims]:
    """Return the argument `hx` as a list: `h` alone, or an LSTM's `h` and `c`."""
    return [hx] if isinstance(hx, Dims) else as_tensors(hx)


def _gates(
    system: AxisSystem, read: Axis, fed_back: Axis, hidden: Axis, weights: Sequence[Dims]
) -> None:
    """Tie the rows of one layer's gates to `hidden`, and their columns to the two axes they read.

    Args:
        read: The features of the layer's input.
        fed_back: The features of the state `h` from the step before.
        weights: The weight for the input, the weight for the state, and then any biases.
    """
    require([each.ndim for each in weights[:2]] == [2, 2], "two matrices as the weights")
    require(system.sizes[hidden], "at least one hidden unit")
    for each in weights:
        system.join(each.axes[0], [hidden] * (each.shape[0] // system.sizes[hidden]))
    system.transforms(system.same(read, weights[0].axes[1]), hidden)
    system.transforms(system.same(fed_back, weights[1].axes[1]), hidden)


@knows(ignored="batch_first")
def pack(system: AxisSystem, out: Shapes, /, input: Dims, lengths: Dims) -> list[Axes]:
    """Pass the features through `pack_padded_sequence`, and fix the steps and the batch."""
    system.fix(*input.axes[:2], *lengths.axes)
    return [(*system.new_fixed(out[0][:1]), *input.axes[2:]), system.new_fixed(out[1])]


@knows(ignored="batch_first padding_value total_length")
def pad_packed(system: AxisSystem, out: Shapes, /, data: Dims, batch_sizes: Dims) -> list[Axes]:
    """Pass the features through `pad_packed_sequence`, and fix the steps and the batch."""
    system.fix(*data.axes[:1], *batch_sizes.axes)
    return [(*system.new_fixed(out[0][:2]), *data.axes[1:]), system.new_fixed(out[1])]


@knows(ignored="batch_first padding_value padding_side")
def pad_sequence(system: AxisSystem, out: Shapes, /, sequences: Sequence[Dims]) -> Axes:
    """Merge the features of the sequences that `pad_sequence` stacks, and fix their lengths."""
    tensors = as_tensors(sequences)
    require(len({each.shape[1:] for each in tensors}) == 1, "sequences with equal features")
    system.fix(*(axis for each in tensors for axis in each.axes[:1]))
    return (*system.new_fixed(out[0][:2]), *system.broadcast(*(each.axes[1:] for each in tensors)))

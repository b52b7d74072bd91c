"""Pruning recurrent cells, packed sequences, projected LSTMs and deformable convolutions."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.testing import assert_close

import modflow
from benchmarks import pruning
from modflow import ModflowError
from tests.helpers import Net, large
from tests.test_pruning import free

# Torch says so for every LSTM with `proj_size` on the CPU.
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


@pytest.fixture(params=["real", "shapes"])
def build(request):
    """Make a model that the default run computes, or one so large that it follows only shapes."""
    torch.manual_seed(0)

    def make(body, **layers):
        model = (Net if request.param == "real" else large)(body, "", **layers).eval()
        model.expected_run = request.param
        return model

    return make


def prove(model, x):
    """Return the free groups' sizes, after shuffling them and removing units that nothing reads.

    A layer that is built from a pruned layer's attributes must also accept that layer's weights.
    """
    traced = modflow.trace(model, input_data=x)
    assert traced.layer_graph().graph["run"] == model.expected_run
    groups = list(free(traced).values())
    assert_close(traced.prune(keep=pruning.shuffles(groups))(x), model(x))

    quiet = copy.deepcopy(model).to(x.device)  # On CUDA, this flattens an RNN's weights.
    for group in groups:
        readers = [m for m in group.members if m.dim == 1]
        assert readers
        for member in readers:
            pruning.tensor_at(quiet, member.path).data[:, member.indices[0]] = 0
    assert not torch.allclose(quiet(x), model(x))
    keep = {group.name: list(range(1, group.size)) for group in groups}
    smaller = modflow.trace(quiet, input_data=x).prune(keep=keep)
    assert_close(smaller(x), quiet(x))

    for pruned in (smaller, traced.prune(0.5)):
        with torch.backends.cudnn.flags(enabled=False):  # Its RNN has no backward in eval mode.
            pruned(x).sum().backward()
        for layer in pruned.modules():
            if (fresh := rebuilt(layer)) is not None:
                fresh.load_state_dict(layer.state_dict())
    return {group.name: group.size for group in groups}


def rebuilt(layer):
    """Return a new layer that is built from a layer's attributes, or None for other classes."""
    if isinstance(layer, nn.RNNCellBase):
        names = "input_size hidden_size bias"
    elif isinstance(layer, nn.RNNBase):
        names = "input_size hidden_size num_layers bias bidirectional"
        names += " proj_size" * isinstance(layer, nn.LSTM)
    elif hasattr(layer, "groups"):
        sizes = layer.in_channels, layer.out_channels, layer.kernel_size
        return type(layer)(*sizes, groups=layer.groups, bias=layer.bias is not None)
    else:
        return None
    return type(layer)(**{name: getattr(layer, name) for name in names.split()})


def around(layer, width):
    return {"a": nn.Linear(4, 6), "rnn": layer, "b": nn.Linear(width, 2)}


def first(state):
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize(
    "cell",
    [
        lambda: nn.LSTMCell(6, 8),
        lambda: nn.GRUCell(6, 8, bias=False),
        lambda: nn.RNNCell(6, 8),
        lambda: nn.RNNCell(6, 8, nonlinearity="relu"),
    ],
)
def test_cells_in_a_loop(build, cell):
    def body(m, x):
        state = None
        for step in m.a(x).unbind(1):
            state = m.rnn(step, state)
        return m.b(first(state))

    assert prove(build(body, **around(cell(), 8)), torch.randn(2, 3, 4)) == {"a": 6, "rnn": 8}


def test_a_cell_without_a_batch_whose_state_comes_from_a_layer(build):
    def body(m, x):
        start = m.start(x)
        return m.b(sum(m.rnn(m.a(x), (start, start.tanh()))))

    model = build(body, start=nn.Linear(4, 8), **around(nn.LSTMCell(6, 8), 8))
    assert prove(model, torch.randn(4)) == {"start": 8, "a": 6}


def test_a_state_that_the_caller_passes_is_fixed():
    model = Net(lambda m, x: m.b(m.rnn(m.a(x), x)), "", **around(nn.GRUCell(6, 4), 4))
    assert list(free(modflow.trace(model, (2, 4)))) == ["a"]


def sorted_lengths(m, x):
    lengths = torch.tensor([5, 3, 2], device="cpu")
    packed = rnn.pack_padded_sequence(m.a(x), lengths, batch_first=True)
    return m.b(rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0])


def unsorted_lengths(m, x):
    packed = rnn.pack_padded_sequence(m.a(x), [2, 3, 1, 2, 2], enforce_sorted=False)
    output, state = m.rnn(packed)
    padded, _ = rnn.pad_packed_sequence(output, padding_value=0.5, total_length=x.size(0))
    return m.b(padded) + m.b(torch.cat([first(state)[-1]] * (1 + m.rnn.bidirectional), 1))


def listed_sequences(m, x):
    sequences = [m.a(x[0, :2]), m.a(x[1]), m.a(x[2, :4])]
    with torch.device("cpu"):  # for the lengths
        packed = rnn.pack_sequence(sequences, enforce_sorted=False)
    return m.b(m.rnn(packed)[0].data)


@pytest.mark.parametrize(
    ("body", "layer", "width"),
    [
        (sorted_lengths, lambda: nn.LSTM(6, 8), 8),
        (sorted_lengths, lambda: nn.RNN(6, 8, 2, bias=False), 8),
        (unsorted_lengths, lambda: nn.LSTM(6, 8, 2, bidirectional=True), 16),
        (unsorted_lengths, lambda: nn.GRU(6, 8), 8),
        (listed_sequences, lambda: nn.GRU(6, 8, 2, bidirectional=True), 16),
    ],
)
def test_packed_sequences(build, body, layer, width):
    model = build(body, **around(layer(), width))
    assert prove(model, torch.randn(3, 5, 4)) == {"a": 6, "rnn": 8}


def test_a_state_that_does_not_fit_a_packed_sequence_is_an_error(build):
    def body(m, x):
        packed = rnn.pack_padded_sequence(m.a(x), [3, 2])
        return m.rnn(packed, (torch.zeros(1, 2, 8), torch.zeros(1, 2, 7)))[0].data

    with pytest.raises(modflow.TraceError, match="rnn"):
        modflow.trace(build(body, **around(nn.LSTM(6, 8), 8)), (3, 2, 4))


def test_a_hidden_unit_has_a_row_in_each_gate_and_a_column_in_each_reader():
    model = Net(lambda m, x: m.b(m.rnn(m.a(x))[0]), "", **around(nn.LSTMCell(6, 8, False), 8))
    members = free(modflow.trace(model, (2, 4)))["rnn"].members
    assert {(member.path, member.dim): member.indices[1] for member in members} == {
        ("rnn.weight_ih", 0): [1, 9, 17, 25],
        ("rnn.weight_hh", 0): [1, 9, 17, 25],
        ("rnn.weight_hh", 1): [1],
        ("b.weight", 1): [1],
    }


def padded(m, x):
    return m.b(m.rnn(m.a(x))[0])


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (padded, {}),
        (padded, {"num_layers": 2, "bidirectional": True, "bias": False, "batch_first": True}),
        (unsorted_lengths, {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_projected_lstms(build, body, options):
    layer = nn.LSTM(6, 8, proj_size=4, **options)
    model = build(body, **around(layer, 4 * (1 + layer.bidirectional)))
    assert prove(model, torch.randn(3, 5, 4)) == {"a": 6, "rnn": 8, "rnn:2": 4}


@pytest.mark.parametrize("hidden", [4, 2])
def test_a_projection_must_stay_smaller_than_the_hidden_state(build, hidden):
    traced = modflow.trace(build(padded, **around(nn.LSTM(6, 8, proj_size=4), 4)), (3, 5, 4))
    with pytest.raises(ModflowError, match=f"proj_size .* 4 and {hidden}. Keep more .* 'rnn'"):
        traced.prune(keep={"rnn": list(range(hidden))})


def test_a_projection_that_halving_would_make_as_wide_as_the_hidden_state(build):
    def body(m, x):
        return padded(m, x) * 0.37

    for hidden, projected in (4, 3), (5, 4), (3, 2):
        model = build(body, **around(nn.LSTM(6, hidden, proj_size=projected), projected))
        assert list(free(modflow.trace(model, (3, 5, 4)))) == ["a", "rnn", "rnn:2"]


def test_a_tensor_as_one_size_leaves_the_other_sizes_free(build):
    def body(m, x):
        y = m.a(x)
        return m.b(y + torch.ones(torch.tensor(2), y.shape[1])) + m.d(
            m.c(x) + torch.ones(2, torch.tensor(4))
        )

    layers = {name: nn.Linear(4, 4) for name in "abcd"}
    assert list(free(modflow.trace(build(body, **layers), (2, 4)))) == ["a"]


def deformable(build, groups, offset_groups, *, has_mask=True, reads_input=False):
    ops = pytest.importorskip("torchvision.ops")

    def body(m, x):
        y = x if reads_input else m.a(x)
        first, second, mask = m.offsets(y).chunk(3, 1)
        return m.b(m.conv(y, torch.cat([first, second], 1), mask.sigmoid() if has_mask else None))

    return build(
        body,
        offsets=nn.Conv2d(8, 27 * offset_groups, 1),
        conv=ops.DeformConv2d(8, 16, 3, padding=1, groups=groups, bias=has_mask),
        b=nn.Conv2d(16, 2, 1),
        **({} if reads_input else {"a": nn.Conv2d(8, 8, 1)}),
    )


@pytest.mark.parametrize(
    ("groups", "offset_groups", "options", "sizes"),
    [
        (1, 1, {}, {"a": 8, "conv": 16}),
        (1, 2, {"has_mask": False}, {"a": 4, "conv": 16}),
        (4, 1, {}, {"a": 4}),
        (8, 2, {}, {"a": 4}),
        (2, 2, {}, {"a": 4, "conv": 8}),
        (2, 4, {}, {"a": 2, "conv": 8}),
        (2, 1, {"reads_input": True}, {"conv": 8}),
    ],
)
def test_deformable_convolutions(build, groups, offset_groups, options, sizes):
    model = deformable(build, groups, offset_groups, **options)
    x = torch.randn(2, 8, 5, 5)
    assert prove(model, x) == sizes
    pruned = modflow.trace(model, input_data=x).prune(0.5)
    assert pruned.conv.in_channels == pruned.offsets.in_channels
    assert pruned.conv.out_channels == pruned.b.in_channels


def test_a_deformable_convolution_costs_as_much_as_a_plain_one(build):
    graph = modflow.layer_graph(deformable(build, 2, 1), (2, 8, 5, 5))
    plain = modflow.layer_graph(nn.Sequential(nn.Conv2d(8, 16, 3, 1, 1, groups=2)), (2, 8, 5, 5))
    assert graph.nodes["conv"]["macs"] == plain.nodes["0"]["macs"] == 2 * 16 * 25 * 4 * 9
    assert not graph.graph.get("unknown_costs")


def test_a_borrowed_weight_that_loses_channels_of_each_group_keeps_its_groups():
    def body(m, x):
        return m.b(F.conv2d(x, m.a.weight, m.a.bias, groups=2))

    model = Net(body, "", a=nn.Conv2d(4, 8, 1, groups=2), b=nn.Conv2d(8, 2, 1))
    layer = modflow.trace(model, (1, 4, 3, 3)).prune(0.5).a
    assert (layer.in_channels, layer.out_channels, layer.groups) == (4, 4, 2)

"""Scores, budgets and the choice of groups, each checked by acting on the model."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune as masking
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modflow
from benchmarks import pruning
from benchmarks.zoo import fingerprint
from modflow import ModflowError
from tests.helpers import SIZE, Net, large, tiny_llama, torchvision_model
from tests.test_pruning import IMAGE, free, linears

pytestmark = pytest.mark.filterwarnings("ignore:.*from_pretrained")


def mlp(*widths):
    pairs = ((nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths))
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


@pytest.fixture(scope="module")
def resnet():
    model = torchvision_model("resnet18").eval()
    return model, modflow.trace(model, IMAGE)


def test_a_contribution_is_the_activation_times_the_weights_that_read_it():
    model, batches = mlp(4, 800, 800), [torch.randn(5, 4), torch.randn(9, 4)]
    activations = model[:2](torch.cat(batches))
    expected = activations.square().mean(0).sqrt() * model[2].weight.norm(dim=0)
    scores = modflow.trace(model, SIZE).unit_scores(iter(batches))
    assert_close(torch.tensor(scores["0"]), expected)


def test_the_scores_of_heads_and_the_stream_estimate_the_change_in_the_loss():
    model, ids = tiny_llama().double().requires_grad_(False), torch.randint(96, (2, 8))
    traced, before = modflow.trace(model, input_data=ids), fingerprint(model)

    def loss(model, ids):
        return F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())

    scores = traced.unit_scores([ids], loss)
    assert fingerprint(model) == before and all(p.grad is None for p in model.parameters())
    assert all(min(each) > 0 for each in traced.unit_scores([ids]).values())
    for name, group in free(traced).items():
        nudged = copy.deepcopy(model)
        for member in (each for each in group.members if each.role == "consumer"):
            weight = pruning.tensor_at(nudged, member.path).movedim(member.dim, 0)
            weight[member.indices[1]] *= 0.99
        change = abs(float(loss(nudged, ids) - loss(model, ids))) / 0.01
        assert scores[name][1] == pytest.approx(change, rel=0.05, abs=1e-6), name


def test_scoring_in_train_mode_leaves_statistics_and_gradients():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model(torch.randn(SIZE)).sum().backward()
    traced, before = modflow.trace(model, SIZE, mode="train"), fingerprint(model)
    gradient = model[2].weight.grad.clone()
    for loss in (None, lambda model, x: model(x).square().sum()):
        assert min(traced.unit_scores([torch.randn(6, 4)], loss)["0"]) > 0
    assert fingerprint(model) == before and torch.equal(model[2].weight.grad, gradient)


def test_an_rnn_in_eval_mode_is_scored_by_a_loss_without_its_dropout():
    model = Net(lambda m, x: m.b(m.rnn(m.a(x))[0]), "ab", rnn=nn.LSTM(4, 4, 2, dropout=0.5)).eval()
    traced, batches = modflow.trace(model, SIZE), [torch.randn(SIZE)]
    scores = traced.unit_scores(batches, lambda model, x: model(x).square().sum())
    assert not model.rnn.training and model.rnn.dropout == 0.5 and min(scores["a"]) > 0
    model.rnn.dropout = 0.0
    assert traced.unit_scores(batches, lambda model, x: model(x).square().sum()) == scores


def test_the_users_own_scores_choose_the_units():
    traced = modflow.trace(mlp(4, 4, 2), SIZE)
    assert traced.pruning_plan(0.5, scores={"0": torch.tensor([3, -1, 0, 7])}) == {"0": [0, 3]}


@pytest.mark.parametrize("share", [0.9, 0.3, 0.02])
def test_a_budget_is_met_closely_with_even_shares(resnet, share):
    model, traced = resnet
    x, sizes = torch.randn(IMAGE), {name: group.size for name, group in free(traced).items()}
    macs = share * pruning.flops(model, (x,), {}) / 2
    plan = traced.pruning_plan(max_macs=macs)
    assert 0.98 * macs < pruning.flops(traced.prune(keep=plan), (x,), {}) / 2 <= macs
    shares = [len(units) / sizes[name] for name, units in plan.items()]
    assert max(shares) - min(shares) < 0.04
    params = share * sum(p.numel() for p in model.parameters())
    assert (
        0.98 * params
        < sum(p.numel() for p in traced.prune(max_params=params).parameters())
        <= params
    )


def test_an_impossible_budget_gives_the_least():
    traced = modflow.trace(mlp(4, 8, 2), SIZE)
    with pytest.raises(ModflowError, match=r"the least .* is 9, from 58"):
        traced.prune(max_params=8)
    assert [len(traced.pruning_plan(max_params=n)["0"]) for n in (9, 57, 58, 999)] == [1, 7, 8, 8]


def test_round_to(resnet):
    for options in ({"ratio": 0.37}, {"max_macs": 5e7}):
        layers = resnet[1].prune(**options, round_to=8).modules()
        assert {each.out_channels % 8 for each in layers if isinstance(each, nn.Conv2d)} == {0}
    plan = modflow.trace(tiny_llama(), (1, 4)).pruning_plan(0.5, round_to=8, only="*.q_proj")
    assert list(map(len, plan.values())) == [1, 1]  # One head has 8 channels.


def test_only_and_skip(resnet):
    plan = resnet[1].pruning_plan
    assert list(plan(0.5, only="layer1.*")) == ["layer1.0.conv1", "layer1.1.conv1"]
    assert list(plan(0.5, only=["layer1", "conv1"], skip="*.0.conv1")) == [
        "conv1",
        "layer1.1.conv1",
    ]
    assert plan(0.5, only=nn.Conv2d) == plan(0.5, only="Conv2d") == plan(0.5)
    assert plan(0.5, skip=(nn.Conv2d,)) == {}


def test_an_adapter_keeps_its_rank_unless_only_names_it():
    def body(m, x):
        return m.out((m.base(x) + 2 * m.up(m.down(x))).relu())

    down = nn.Linear(4, 2, bias=False)
    traced = modflow.trace(linears(body, base=(4, 8), down=down, up=(2, 8), out=(8, 2)), SIZE)
    assert (
        list(traced.pruning_plan(0.5)) == list(traced.pruning_plan(0.5, only=nn.Linear)) == ["base"]
    )
    assert traced.prune(0.5, only="down").up.in_features == 1


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_stays_narrower_than_the_hidden_state():
    model = large(
        lambda m, x: m.out(m.lstm(x)[0]), lstm=nn.LSTM(4, 8, proj_size=4), out=nn.Linear(4, 2)
    )
    pruned = modflow.trace(model, SIZE, run="real").pruning_plan(0.9)
    assert list(map(len, pruned.values())) == [2, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.prune(), "in one way"),
        (lambda t: t.prune(0.5, max_macs=9), "in one way"),
        (lambda t: t.prune(keep={}, round_to=8), "lists the units already"),
        (lambda t: t.prune(max_macs="1G"), "positive number"),
        (lambda t: t.prune(0.5, round_to=0), "whole number"),
        (lambda t: t.prune(0.5, only=3), "globs"),
        (lambda t: t.prune(0.5, only=[]), "only is empty"),
        (lambda t: t.unit_scores([], nn.MSELoss()), "criterion"),
        (lambda t: t.prune(0.5, skip=[nn.ReLU()]), "not a ReLU"),
        (lambda t: t.prune(0.5, only="*.mlp.*"), "no group"),
        (lambda t: t.prune(0.5, only="2"), "the model's output"),
        (lambda t: t.prune(0.5, scores={}), "no entry"),
        (lambda t: t.prune(0.5, scores={"0": [float("nan")] * 8}), "8 numbers"),
        (lambda t: t.unit_scores(torch.ones(SIZE)), "into a list"),
        (lambda t: t.unit_scores([]), "empty"),
        (lambda t: t.unit_scores([(torch.ones(SIZE), torch.ones(2))]), "no labels"),
        (lambda t: t.unit_scores([torch.ones(SIZE)], lambda m, x: m(x)), "one element"),
        (lambda t: t.unit_scores([torch.ones(SIZE)], lambda m, x: x.sum()), "does not depend"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ModflowError, match=message):
        call(modflow.trace(mlp(4, 8, 2), SIZE))


@pytest.mark.parametrize("loss", [None, lambda model, x: model(x).sum()])
def test_each_batch_gets_other_random_numbers_even_in_inference_mode(loss):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
    traced, batches = modflow.trace(model, SIZE, mode="train"), torch.randn(30, 1, 4)
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert min(traced.unit_scores([x.clone() for x in batches], loss)["0"]) > 0
    assert torch.equal(state, torch.get_rng_state())


def test_units_that_no_weight_reads_get_their_weight_norms():
    model = linears(lambda m, x: m.a(x) @ m.b(x).T, a=(4, 3), b=(4, 3))
    model.a.weight.data[0] = model.b.weight.data[0] = 0
    with pytest.warns(UserWarning, match="their weight norms"):
        scores = modflow.trace(model, SIZE).unit_scores([torch.randn(SIZE)])["a"]
    assert scores[0] == 0 < scores[1]


def test_a_reentrant_checkpoint_is_refused():
    def body(m, x):
        return m.c(checkpoint(m.b, m.a(x), use_reentrant=True) if x.sum() > 99 else m.b(m.a(x)))

    with pytest.raises(ModflowError, match="use_reentrant=False"):
        modflow.trace(Net(body), SIZE).unit_scores([torch.ones(99, 4)], lambda m, x: m(x).sum())


def test_a_group_that_the_loss_does_not_reach_is_named():
    body = lambda m, x: (m.b(m.a(x)), m.d(m.c(x)))  # noqa: E731
    traced = modflow.trace(linears(body, a=(4, 8), b=(8, 2), c=(4, 8), d=(8, 2)), SIZE)
    with pytest.warns(UserWarning, match="no gradient to the weights of 'c'"):
        scores = traced.unit_scores([torch.ones(SIZE)], lambda m, x: m(x)[0].sum())
    assert any(scores["a"]) and not any(scores["c"])


def test_masked_weights_do_not_count():
    model = mlp(4, 2, 2)
    model[0].weight.data[0] = 100
    masking.custom_from_mask(model[0], "weight", torch.tensor([[0.0], [1.0]]).expand(2, 4))
    model[2].weight.data[:] = 1
    assert modflow.trace(model, SIZE).pruning_plan(0.5) == {"0": [1]}


def test_a_bottleneck_is_no_adapter():
    down, up = nn.Linear(8, 4, bias=False), nn.Linear(4, 8, bias=False)
    body = lambda m, x: m.c((y := m.a(x)) + m.up(m.down(y)))  # noqa: E731
    traced = modflow.trace(linears(body, a=(4, 8), down=down, up=up, c=(8, 2)), SIZE)
    assert "down" in traced.pruning_plan(0.5)

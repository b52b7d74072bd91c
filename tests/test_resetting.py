"""The roles of members, and resetting units in place."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as masking
from torch.testing import assert_close

import modflow
from benchmarks import pruning
from benchmarks.zoo import fingerprint
from modflow import ModflowError
from tests.helpers import SIZE, large, tiny_llama, torchvision_model
from tests.test_pruning import IMAGE, MAPS, free, linears


def roles(model, size=SIZE):
    group = next(iter(free(modflow.trace(model, size)).values()))
    return {f"{member.path}:{member.dim}": member.role[0] for member in group.members}


def test_roles_in_a_square_residual_layer():
    model = linears(lambda m, x: m.c((y := m.a(x)) + m.b(y) * m.gain), a=(4, 8), b=(8, 8), c=(8, 2))
    model.gain = nn.Parameter(torch.ones(8))
    found = roles(model)
    assert found["b.weight:0"] + found["b.weight:1"] + found["gain:0"] + found["b.bias:0"] == "pcep"


def test_roles_in_convolutions():
    layers = nn.ConvTranspose2d(4, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 2, 1)
    assert roles(nn.Sequential(*layers), MAPS) == {
        "0.weight:1": "p",
        "0.bias:0": "p",
        "1.weight:0": "e",
        "1.bias:0": "e",
        "2.weight:0": "c",
    }


@pytest.mark.parametrize(
    "read",
    [
        lambda y, w: y @ w.T,
        lambda y, w: (w @ y.T).T,
        lambda y, w: torch.einsum("bi,oi->bo", y, w),
        lambda y, w: F.linear(y, w.double().float() * 2),
    ],
)
def test_a_role_follows_the_op(read):
    model = linears(lambda m, x: read(m.a(x), m.w), a=(4, 8), w=nn.Parameter(torch.randn(3, 8)))
    assert roles(model)["w:1"] == "c"


def test_a_reset_in_a_resnet():
    model = pruning.randomize(torchvision_model("resnet18", num_classes=3))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(2, *IMAGE[1:])
    model(x).square().sum().backward()
    optimizer.step()
    traced, old = modflow.trace(model.eval(), IMAGE), copy.deepcopy(model)
    tensors, units = list(model.parameters()), {"conv1": [3, 7], "layer1.0.conv1": [0]}
    traced.reset_units(units, optimizer)

    assert all(a is b for a, b in zip(tensors, model.parameters(), strict=True))
    weight, norm, others = model.conv1.weight, model.bn1, [0, 1, 2, 4, 5, 6, *range(8, 64)]
    assert (weight[3] != old.conv1.weight[3]).all()
    assert 0.9 * 147**-0.5 < weight[[3, 7]].abs().max() <= 147**-0.5  # as in a new Conv2d
    assert [x[7] for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var)] == [
        1,
        0,
        0,
        1,
    ]
    assert torch.equal(weight[others], old.conv1.weight[others]) and norm.num_batches_tracked == 1
    moments = optimizer.state[weight]["exp_avg_sq"]
    assert not moments[3].any() and moments[others].all()
    for name, group in free(traced).items():
        if name in units:
            pruning.zero_units(old, group, units[name])
    assert_close(model(x), old(x))


def test_a_reset_in_a_transformer():
    model, ids = pruning.randomize(tiny_llama()), torch.randint(96, (1, 5))
    traced, old = modflow.trace(model, input_data=ids), copy.deepcopy(model)
    inner = {name: group for name, group in free(traced).items() if "layers" in name}
    traced.reset_units({name: [1] for name in inner})
    for group in inner.values():
        pruning.zero_units(old, group, [1])
    assert_close(model(ids).logits, old(ids).logits)
    traced.reset_units({"model.embed_tokens": torch.tensor([5])})
    assert model.model.norm.weight[5] == 1 and not model.lm_head.weight[:, 5].any()


def test_one_trace_serves_a_model_that_is_converted_or_edited():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    traced = modflow.trace(model, SIZE)
    traced.reset_units({"0": [0]})
    model[2] = nn.Linear(8, 5)
    traced.reset_units({"0": [1]})
    model.double()[1].running_mean.fill_(3)
    traced.reset_units({"0": [2]})
    assert model[2].weight.any(0).tolist() == [True, False, False, *[True] * 5]
    assert model[1].running_mean.tolist() == [3, 3, 0, *[3] * 5]


def test_a_mask_stays_and_a_recurrent_layer_gets_new_rows():
    model = large(lambda m, x: m.out(m.gru(x)[0]), "", gru=nn.GRU(4, 6), out=nn.Linear(6, 2))
    masking.identity(model.out, "weight")
    before = model.gru.weight_ih_l0.clone()
    with pytest.warns(UserWarning, match="To reset them too"):
        model.spare = nn.Linear(6, 1)
        modflow.trace(model, SIZE).reset_units({"gru": [1]})
    assert (model.gru.weight_ih_l0 != before).any(1).nonzero().flatten().tolist() == [1, 7, 13]
    assert not model.gru.weight_hh_l0[:, 1].any() and not model.out.weight_orig[:, 1].any()
    assert model.out.weight_mask.all()


@pytest.mark.parametrize(
    ("units", "optimizer", "message"),
    [
        ({"0": [0], "1": [8]}, None, "cannot reset unit 8"),
        ({"0": [0], "1": [0]}, None, "parametrized"),
        ({"0": [0], "2": [0]}, None, "the model's output"),
        ({"0": [0]}, "adam", "must be an optimizer"),
        ([0], None, "maps a group's name"),
    ],
)
def test_a_refused_reset_changes_nothing(units, optimizer, message):
    last = parametrizations.weight_norm(nn.Linear(8, 2))
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), last)
    traced, before = modflow.trace(model, SIZE), fingerprint(model)
    with pytest.raises(ModflowError, match=message):
        traced.reset_units(units, optimizer)
    assert fingerprint(model) == before


def test_bare_parameters_and_gradients_get_a_fresh_start():
    shapes = {"w": (4, 8), "bias": (8,), "gain": (8,), "out": (8, 2)}
    weights = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    model = linears(lambda m, x: ((x @ m.w + m.bias) * m.gain).tanh() @ m.out, **weights)
    model(torch.randn(SIZE)).sum().backward()
    model.w.data[0, 1] = torch.nan
    modflow.trace(model, SIZE).reset_units({"<model>": [1, 2]})
    assert (model.bias[1], model.gain[1]) == (0, 1) and model.w.isfinite().all()
    assert not model.out.grad[1].any() and model.out.grad[0].all()


def test_a_transformers_model_draws_on_its_own_scale():
    model = tiny_llama()
    modflow.trace(model, (1, 4)).reset_units({"model.embed_tokens": [5]})
    assert 0.01 < model.model.embed_tokens.weight[:, 5].std() < 0.04


@pytest.mark.parametrize("change", [torch.exp, lambda w: w - w.mean(1, keepdim=True)])
def test_a_consumer_whose_zeros_would_not_stay_is_refused(change):
    model = linears(lambda m, x: F.linear(m.a(x), change(m.b.weight)), a=(4, 8), b=(8, 2))
    with pytest.raises(ModflowError, match="would not silence"):
        modflow.trace(model, SIZE).reset_units({"a": [0]})


def test_a_frozen_or_missing_consumer_and_a_foreign_optimizer_are_reported():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2).requires_grad_(False))
    traced = modflow.trace(model, SIZE)
    with pytest.warns(UserWarning, match="1.weight is frozen"):
        traced.reset_units({"0": [0]})
    with pytest.raises(ModflowError, match="holds none of the weights"):
        traced.reset_units({"0": [0]}, torch.optim.SGD(copy.deepcopy(model).parameters()))
    with pytest.warns(UserWarning, match="no weight consumes them"):
        modflow.trace(linears(lambda m, x: m.a(x).sum(-1), a=(4, 8)), SIZE).reset_units({"a": [0]})

"""Pruning models whose Python code does more with sizes, tensors and values than the ops show."""

import math
import random
import time
import types
import warnings

import numpy as np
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
from modflow.editing.pruning import equations
from tests.helpers import SIZE
from tests.test_pruning import TOKENS, free, in_turn, linears, prove


def hidden(op=lambda m, y: y, **members):
    """Two layers with 8 channels between them, to which `op` is applied."""
    return linears(lambda m, x: m.b(op(m, m.a(x))), a=(4, 8), b=(8, 2), **members).eval()


# Attributes that only describe


class Block(nn.Module):
    def __init__(self, width, inner, batch_size):
        super().__init__()
        self.width, self.batch_size = width, batch_size
        self.anything = inner
        self.hidden_size = 8
        self.layers = nn.Sequential(nn.Linear(width, inner), nn.Linear(inner, out_features=width))

    def forward(self, x):
        return x + self.layers(x)


class Scaled(nn.Linear):
    def __init__(self, given, made):
        super().__init__(given, made)
        self.made = made


class Gain(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.gain = count, nn.Parameter(torch.ones(1, count))

    def forward(self, x):
        return x * self.gain


class Described(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.width, self.inner = width, inner
        self.a, self.gain = Scaled(4, width), Gain(width)
        self.block = Block(width, inner, batch_size=8)
        self.b, self.c = nn.Linear(width, inner), nn.Linear(inner, 2)

    forward = in_turn


def test_an_attribute_follows_the_constructor_argument_that_set_it():
    traced = modflow.trace(Described(8, 8), SIZE)
    pruned = traced.prune(keep={"a": range(6), "block.layers.0": range(3)})
    block = pruned.block
    assert (block.width, block.anything, block.batch_size, block.hidden_size) == (6, 3, 8, 8)
    assert (pruned.a.made, pruned.a.out_features, pruned.gain.count) == (6, 6, 6)
    assert pruned.inner == 8  # Its layers now have 3 and 8 channels.
    assert traced.prune(0.5).width == traced.prune(0.5).inner == 4


class Heads(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.head_dim = heads, width // heads
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.b(self.a(x).unflatten(-1, (-1, self.head_dim)).softmax(-1).flatten(-2))


class Stage(nn.Sequential):
    def __init__(self, given, made):
        layers = [nn.Linear(given, made)]
        layers.append(nn.ReLU())
        super().__init__(*layers)
        self.made = made


def test_a_head_count_that_forward_does_not_use():
    traced = modflow.trace(nn.Sequential(Stage(4, 8), Heads(8, 4)), SIZE)
    narrow, fewer = traced.prune(keep={"0.0": range(4)}), traced.prune(keep={"1.a": range(3)})
    assert [(each[0].made, each[1].heads) for each in (narrow, fewer)] == [(4, 4), (8, 3)]


def test_a_convolution_whose_weight_is_used_without_a_call():
    def op(m, y):
        return F.conv1d(y[..., None], m.conv.weight, m.conv.bias, groups=y.shape[1])[..., 0]

    pruned = modflow.trace(hidden(op, conv=nn.Conv1d(8, 8, 1, groups=8)), SIZE).prune(0.5)
    assert repr(pruned.conv) == repr(nn.Conv1d(4, 4, 1, groups=4))


def test_a_name_and_an_equal_value_prove_nothing():
    pruned = modflow.trace(hidden(out_features=8, dim=8), SIZE).prune(0.5)
    assert (pruned.out_features, pruned.dim, pruned.b.in_features) == (8, 8, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: nn.Conv1d(n, n, 1, groups=n // 2),
        lambda n: nn.ConvTranspose1d(n, n, 1, groups=n // 2),
        nn.BatchNorm1d,
        lambda n: nn.BatchNorm1d(n, affine=False, track_running_stats=False),
        nn.InstanceNorm1d,
        lambda n: nn.GroupNorm(n // 2, n),
        lambda n: nn.GroupNorm(n // 2, n, affine=False),
        nn.PReLU,
        lambda n: parametrizations.weight_norm(nn.Conv1d(n, n, 1)),
    ],
)
def test_torchs_layers_print_their_new_sizes(make):
    def build(width):
        return nn.Sequential(nn.Conv1d(4, width, 1), make(width), nn.Conv1d(width, 2, 1))

    assert repr(modflow.trace(build(8), (2, 4, 5)).prune(0.5)) == repr(build(4))


def test_the_sizes_of_attention_and_recurrent_layers():
    def body(m, x):
        y = m.a(x)
        return m.b(m.gru(m.attend(y, y, y)[0])[0])

    model = linears(body, a=(4, 8), attend=nn.MultiheadAttention(8, 4), gru=nn.GRU(8, 6), b=(6, 2))
    pruned = modflow.trace(model, TOKENS).prune(0.5)
    attend = pruned.attend
    assert (attend.embed_dim, attend.kdim, attend.vdim, attend.out_proj.in_features) == (4,) * 4
    assert (attend.num_heads, attend.head_dim, repr(pruned.gru)) == (2, 2, "GRU(4, 3)")


# Numbers that are computed from sizes

SCALES = [
    lambda y, n: y * (1.0 / n),
    lambda y, n: y / np.sqrt(n),
    lambda y, n: y / math.sqrt(n),
    lambda y, n: y * math.log(n),
    lambda y, n: y / int(n),
    lambda y, n: y * torch.tensor(2.0 / n),
    lambda y, n: y * torch.from_numpy(np.full(1, 1.0 / n, dtype="float32")).to(y.device),
    lambda y, n: F.leaky_relu(y, 1.0 / n),
]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("size", [lambda m, y: y.shape[1], lambda m, y: m.b.out_features])
def test_only_the_channels_behind_a_scale_are_fixed(scale, size):
    def body(m, x):
        y = m.b(m.a(x))
        return m.d(m.c(scale(y, size(m, y))))

    traced = modflow.trace(linears(body, a=(4, 8), b=(8, 8), c=(8, 8), d=(8, 2)), SIZE)
    assert list(free(traced)) == ["a", "c"]
    assert traced.prune(0.5).b.weight.shape == (8, 4)


def test_the_search_for_scales_leaves_the_weights_alone():
    def op(m, y):
        m.a.weight.data.mul_(0.5)
        return y / np.sqrt(y.shape[1])

    before = fingerprint(model := hidden(op))
    assert not free(modflow.trace(model, SIZE))
    assert fingerprint(model) == before


def test_a_scale_from_two_groups_fixes_both():
    def body(m, x):
        second = m.b(first := m.a(x))
        return m.d(m.c(second * np.log(first.shape[1] + second.shape[1])))

    traced = modflow.trace(linears(body, a=(4, 8), b=(8, 6), c=(6, 8), d=(8, 2)), SIZE)
    assert list(free(traced)) == ["c"]


def test_a_number_that_only_some_sizes_change_is_refused():
    traced = modflow.trace(hidden(lambda m, y: y * max(0.25, 1.0 / y.shape[1])), SIZE)
    assert traced.prune(0.5).a.out_features == 4
    with pytest.raises(ModflowError, match=r"computes a number.*gets 0\.5 where it got 0\.25"):
        traced.prune(0.75)


def test_a_number_that_differs_in_every_run_fixes_nothing():
    traced = modflow.trace(hidden(lambda m, y: y * (time.perf_counter_ns() / 1e18)), SIZE)
    assert traced.prune(0.5).a.out_features == 4


class Attention(nn.Module):
    def __init__(self, width, heads, reads_width):
        super().__init__()
        self.width, self.heads, self.reads_width = width, heads, reads_width
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        width = x.shape[-1] if self.reads_width else self.width
        y = self.a(x).view(-1, self.heads, width // self.heads).softmax(-1)
        return x + self.b(y.view(*x.shape[:2], width))


def test_a_width_that_is_divided_by_the_heads():
    model = nn.Sequential(nn.Linear(4, 32), Attention(32, 4, False), nn.Linear(32, 2))
    assert prove(model, torch.randn(TOKENS)) == {"0": 32, "1.a": 4}
    pruned = modflow.trace(model, TOKENS).prune(0.25)[1]
    assert (pruned.width, pruned.heads) == (24, 3)


def test_all_blocks_join_the_residual_stream_at_once(monkeypatch):
    rounds, units = [], equations.Units
    monkeypatch.setattr(equations, "Units", lambda *args: rounds.append(1) or units(*args))
    blocks = [Attention(32, heads, True) for heads in [8, 4] * 10]
    traced = modflow.trace(nn.Sequential(nn.Linear(4, 32), *blocks, nn.Linear(32, 2)), TOKENS)
    assert {name: group.size for name, group in free(traced).items()} == {"0": 4}
    assert len(rounds) == 2


# Tensors that the run does not use, or computes


@pytest.mark.parametrize(
    "held",
    [nn.Buffer, lambda t: t, lambda t: {"key": [t]}, lambda t: types.SimpleNamespace(table=t)],
)
def test_an_unused_tensor_is_warned_of_even_for_a_reordering(held):
    traced = modflow.trace(hidden(mean=held(torch.randn(8)), other=held(torch.randn(5))), SIZE)
    with pytest.warns(UserWarning, match="^mean did not run"):
        traced.prune(keep={"a": [1, 0, *range(2, 8)]})


def old_weight_norm(layer, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer, **options)


def masked_by_own_hook(layer):
    layer.raw = layer.weight
    del layer.weight
    layer.weight = layer.raw.tanh()
    layer.register_forward_pre_hook(lambda own, _: setattr(own, "weight", own.raw.tanh()))
    return layer


COMPUTED_WEIGHTS = [
    old_weight_norm,
    lambda layer: old_weight_norm(layer, dim=None),
    parametrizations.weight_norm,
    lambda layer: parametrizations.weight_norm(layer, dim=1),
    lambda layer: masking.l1_unstructured(layer, "weight", 0.3),
    masked_by_own_hook,
]


@pytest.mark.parametrize("wrap", COMPUTED_WEIGHTS)
def test_a_computed_weight_is_sliced_and_keeps_its_values(wrap):
    model = linears(in_turn, a=(4, 8), b=wrap(nn.Linear(8, 6)), c=(6, 2))
    pruned = modflow.trace(model, SIZE).prune(keep={"a": [5, 1, 2], "b": [4, 0]})
    expected = model.b.weight[[4, 0]][:, [5, 1, 2]]
    assert_close(pruned.b.weight, expected)
    pruned(torch.randn(SIZE))
    assert_close(pruned.b.weight, expected)
    assert (pruned.b.in_features, pruned.b.out_features) == (3, 2)


def test_a_normalized_row_that_loses_all_its_weights_is_zero():
    model = linears(in_turn, a=(4, 8), b=parametrizations.weight_norm(nn.Linear(8, 2)))
    model.b.parametrizations.weight.original1.data[0, :4] = 0
    assert_close(
        modflow.trace(model, SIZE).prune(keep={"a": range(4)}).b.weight, model.b.weight[:, :4]
    )


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_a_spectral_norm_keeps_its_weight(wrap):
    model = linears(in_turn, a=(4, 8), b=(8, 8), c=wrap(nn.Linear(8, 6)), d=(6, 2)).eval()
    model(torch.randn(SIZE))
    pruned = modflow.trace(model, SIZE).prune(keep={"b": [6, 1, 3]})
    assert_close(pruned.c.weight, model.c.weight[:, [6, 1, 3]])
    pruned(torch.randn(SIZE))
    assert_close(pruned.c.weight, model.c.weight[:, [6, 1, 3]])


@pytest.mark.parametrize("view", [lambda bias: bias, lambda bias: bias.detach()[:1]])
def test_a_result_that_reads_the_original_is_refused(view):
    class Held:  # A copy of the model shares its classes.
        bias = None

    model = linears(lambda m, x: m.b(m.a(x)) + Held.bias, a=(4, 8), b=(8, 2))
    Held.bias = view(model.b.bias)
    with pytest.raises(ModflowError, match=r"still use the original's b\.bias in Net"):
        modflow.trace(model, SIZE).prune(0.5)


# Outputs, values and edits


def test_the_outputs_of_a_traced_method_keep_their_sizes():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 8), nn.Linear(4, 6)

        def forward(self, x, states=None):
            return {"states": types.SimpleNamespace(keys=self.a(x), values=self.b(x))}

        def encode(self, x):
            return self.forward(x)

    assert list(free(modflow.trace(Encoder(), SIZE))) == ["a", "b"]
    assert not free(modflow.trace(Encoder().encode, SIZE))


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()), random.random, np.random.rand],
    ids=["torch", "python", "numpy"],
)
def test_numbers_may_be_drawn_between_the_calls(draw):
    model = linears(lambda m, x: m.b(m.a(x[x[:, 0] < draw()])).sum(0), a=(4, 8), b=(8, 2))
    traced = modflow.trace(model, (500, 4))
    plan = traced.pruning_plan(0.5)
    draw()
    assert traced.prune(keep=plan).a.out_features == 4


def test_a_sample_that_is_drawn_after_dropout():
    def body(m, x):
        y = F.dropout(m.a(x))
        return m.c(y).sum() + m.b(x[torch.rand(len(x)) < 0.5]).sum()

    traced = modflow.trace(linears(body, a=(4, 8), b=(4, 2), c=(8, 2)), (500, 4))
    assert traced.prune(keep={"a": [0, 1]}).a.out_features == 2


def require(condition):
    if not condition:
        raise ValueError("bad values")


def test_a_check_of_values_is_known_by_what_it_does():
    def check(m, y):
        is_fine = torch.equal(y, y)
        require(is_fine)
        return y

    traced = modflow.trace(hidden(check, spare=(8, 2)), SIZE)
    with pytest.warns(UserWarning, match="spare did not run"):
        assert traced.prune(0.5).a.out_features == 4


def test_a_branch_that_looks_like_a_check():
    def body(m, x):
        if (y := m.a(x)).sum() > 1e9:
            if m.is_lenient:
                return m.c(y)
            raise ValueError("too large")
        return m.b(y)

    model = linears(body, a=(4, 8), b=(8, 2), c=(8, 2), is_lenient=True)
    assert "c may use them" in modflow.trace(model, SIZE).channel_groups()[0].fixed


def test_values_that_are_checked_and_then_used():
    def weigh(m, y):
        if not (first := y[0].tolist()):
            raise ValueError("no values")
        return y * first[0]

    assert not free(modflow.trace(hidden(weigh), SIZE))


def test_the_comparison_goes_on_after_a_branch_that_stays():
    def op(m, y):
        y = y if y.isfinite().all() else -y
        return y if y.shape[1] != 3 else y.relu()

    with pytest.raises(ModflowError, match="takes another branch in"):
        modflow.trace(hidden(op), SIZE).prune(keep={"a": range(3)})


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "act", Cumulative()),
        lambda m: setattr(m.options, "sums", True),
        lambda m: m.act.register_forward_hook(lambda _, __, y: y.cumsum(1)),
    ],
)
def test_an_edit_after_the_first_analysis_is_seen(edit):
    def op(m, y):
        return m.act(y.cumsum(1) if m.options.sums else y)

    model = hidden(op, act=nn.ReLU(), options=types.SimpleNamespace(sums=False))
    traced = modflow.trace(model, SIZE)
    assert list(free(traced)) == ["a"]
    edit(model)
    assert not free(traced)


class Cumulative(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


# All of these kinds at random


@pytest.mark.parametrize("seed", range(25))
def test_removing_dead_channels_from_a_random_model(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    widths = [4, *(draw.choice([4, 6, 8]) for _ in range(draw.randint(2, 5))), 2]
    scales = [draw.choice(SCALES) if draw.random() < 0.3 else None for _ in widths[2:]]
    checked = [draw.random() < 0.3 for _ in scales]
    dead, layers = {}, {}
    for at, name in enumerate(f"layer{at}" for at in range(len(widths) - 1)):
        layer = nn.Linear(widths[at], widths[at + 1])
        layers[name] = draw.choice([*COMPUTED_WEIGHTS, lambda layer: layer])(layer)
        if at < len(scales):
            dead[name] = draw.sample(range(widths[at + 1]), 2)
            layer.bias.data[dead[name]] = -1e4  # The ReLU gives zeros there.

    def body(m, x):
        *inner, last = m.children()
        for layer, scale, is_checked in zip(inner, scales, checked, strict=True):
            x = layer(x).relu()
            x = scale(x, x.shape[1]) if scale else x
            require(not is_checked or x.isfinite().all())
        return last(x)

    model, x = linears(body, **layers, batch_size=widths[1]), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    groups = free(traced)
    assert list(groups) == [name for name, scale in zip(dead, scales, strict=True) if not scale]
    orders = pruning.shuffles(groups.values())
    keep = {name: [u for u in order if u not in dead[name]] for name, order in orders.items()}
    pruned = traced.prune(keep=keep)
    for layer in pruned.children():
        assert layer.weight.shape == (layer.out_features, layer.in_features)
    assert_close(pruned(x), model(x))
    assert pruned.batch_size == widths[1]


def test_a_scale_after_a_module_whose_read_pruning_changes():
    router = linears(lambda m, x: (y := m.b(m.a(x))) * y.sum().item(), a=(4, 8), b=(8, 4))
    later = linears(lambda m, x: m.b((y := m.a(x)) / np.sqrt(y.size(-1))), a=(4, 8), b=(8, 2))
    groups = modflow.trace(nn.Sequential(router, later), (2, 4)).channel_groups()
    fixed = {group.name: group.fixed for group in groups}
    assert "computed from their count" in fixed["1.a"] and fixed["0.a"] is None


class Widening(nn.Module):
    def __init__(self, dim, dim_out):
        super().__init__()
        self.dim, self.dim_out = dim, dim_out
        self.proj, self.fc = nn.Linear(dim, dim_out), nn.Linear(dim_out, 2)

    def forward(self, x):
        return self.fc(self.proj(x) if self.dim != self.dim_out else x)


def test_attributes_that_forward_finds_unequal_stay_unequal():
    traced = modflow.trace(Widening(4, 8), (2, 4))
    assert traced.prune(keep={"proj": range(6)}).dim_out == 6
    assert traced.prune(0.5).proj.out_features == 4


def mixture(scale):
    """Each token goes to one of three experts, by a router behind a layer that can be pruned."""

    def expert():
        return linears(lambda m, x: m.b(scale(m.a(x))), a=(8, 6), b=(6, 2))

    def body(m, x):
        choice, out = m.router(x := m.stem(x)).argmax(-1), torch.zeros(len(x), 2)
        for at, count in enumerate(torch.bincount(choice, minlength=3).tolist()):
            if count:
                out[choice == at] = m.experts[at](x[choice == at]) / count
        return out

    torch.manual_seed(0)
    experts = nn.ModuleList(expert() for _ in range(3))
    return modflow.trace(linears(body, stem=(4, 8), router=(8, 3), experts=experts), (200, 4))


def test_a_scale_inside_a_mixture_of_experts():
    groups = mixture(lambda y: y * (1.0 / y.size(-1))).channel_groups()
    fixed = {group.name: group.fixed for group in groups}
    assert all("computed from their count" in fixed[f"experts.{at}.a"] for at in range(3))
    assert fixed["stem"] is None


def test_a_number_from_the_routing_is_no_scale():
    pruned = mixture(lambda y: y * 0.5).prune(0.5)
    assert (pruned.stem.out_features, pruned.experts[2].a.out_features) == (4, 3)


def test_a_branch_that_needs_two_other_answers():
    def body(m, x):
        high, low = bool((y := m.a(x)).max() > 50), bool(y.min() < -50)
        return m.c(y) if high and low else m.b(y)

    group = modflow.trace(linears(body, a=(4, 8), b=(8, 2), c=(8, 2)), SIZE).channel_groups()[0]
    assert "values chose not to run it" in group.fixed

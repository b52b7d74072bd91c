"""A tail does not silently draw again the random numbers that its head has drawn."""

import itertools
import queue
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from benchmarks.zoo import fingerprint
from tests.helpers import large, saved_and_loaded
from tests.test_standalone import TOKENS, seeded, standalone


def on_both_sides(noisy, **members):
    def body(m, x):
        x = noisy(m, x)
        return m.c(m.b(m.a(x)) + x)

    return large(
        body, drop=nn.Dropout(), noise=Noise(), sometimes=Sometimes(), own=OwnNoise(), **members
    )


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Sometimes(nn.Module):
    def forward(self, x):
        return x.flip(-1) if self.training and random.random() < 0.3 else x


GENERATOR = np.random.default_rng(0)


class OwnNoise(nn.Module):
    def forward(self, x):
        return x + GENERATOR.normal() if self.training else x


DRAWS = {
    "a layer": lambda m, x: m.drop(x),
    "a function": lambda m, x: F.dropout(x, 0.5, m.training),
    "a mask": lambda m, x: x * m.drop(torch.ones(4)),
    "only in training": lambda m, x: m.noise(x),
}
DRAWS["in some calls"] = lambda m, x: m.sometimes(x)
DRAWS["another generator"] = lambda m, x: m.own(x)
WARNING = "depends on random numbers that the model draws before the cut at b"
BYPASS = r"random numbers from .* bypass the cut"


def halves(model, size=TOKENS, **options):
    before, traced = fingerprint(model), modflow.trace(model, size, **options)
    parts = traced.extract("b"), traced.extract("c", inputs="b")
    assert fingerprint(model) == before
    return parts


@pytest.mark.parametrize("noisy", DRAWS.values(), ids=DRAWS)
def test_a_standalone_tail_asserts_eval_mode(noisy):
    model, x = on_both_sides(noisy), torch.randn(3, 5, 4)
    head, tail = standalone(model, "b"), saved_and_loaded(standalone(model, "c", "b"))
    assert_close(tail(head(x), x), model(x))
    with pytest.raises(AssertionError, match=BYPASS):
        tail.train()(head(x), x)


def test_a_standalone_tail_asserts_the_mode_of_the_dropout_itself():
    model = on_both_sides(lambda m, x: m.stem(x), stem=nn.Sequential(nn.Tanh(), nn.Dropout()))
    tail, x = saved_and_loaded(standalone(model, "c", "b")), torch.randn(3, 5, 4)
    assert_close(tail(model.b(model.a(x.tanh())), x), model(x))
    tail.stem[1].train()
    with pytest.raises(AssertionError, match=BYPASS):
        tail(x, x)


@pytest.mark.parametrize("mode", ["eval", None])
@pytest.mark.parametrize("noisy", DRAWS.values(), ids=DRAWS)
def test_a_default_tail_warns_when_it_is_called_in_train_mode(noisy, mode):
    model, x = on_both_sides(noisy), torch.randn(3, 5, 4)
    head, tail = halves(model, mode=mode)
    assert_close(tail(head(x), x=x), model(x))
    with pytest.warns(UserWarning, match=WARNING) as caught:
        tail.train()(head(x), x=x)
    assert caught[0].filename == __file__


def add_noise_in_training(m, x):
    if m.training:
        x = x + torch.randn_like(x)
    return m.c(m.b(m.a(x)) + x)


def test_a_saved_default_tail_still_warns():
    tail = saved_and_loaded(halves(large(add_noise_in_training))[1])
    with pytest.warns(UserWarning, match=WARNING):
        tail.train()(torch.randn(TOKENS), x=torch.randn(TOKENS))


def test_a_default_tail_warns_of_monte_carlo_dropout():
    tail = halves(on_both_sides(DRAWS["a layer"]))[1]
    tail.drop.train()
    with pytest.warns(UserWarning, match=WARNING):
        tail(torch.randn(TOKENS), x=torch.randn(TOKENS))


def test_noise_that_runs_only_in_eval_mode():
    model = on_both_sides(lambda m, x: x if m.training else x + torch.rand_like(x))
    tail = halves(model, mode="train")[1]
    with pytest.warns(UserWarning, match=WARNING):
        tail.eval()(torch.randn(TOKENS), x=torch.randn(TOKENS))


class FrozenDropout(nn.Dropout):
    def train(self, mode=True):
        return super().train(False)


def test_a_dropout_that_stays_frozen_is_no_reason_to_warn():
    model = on_both_sides(lambda m, x: m.frozen(x), frozen=FrozenDropout())
    (head, tail), x = halves(model), torch.randn(3, 5, 4)
    assert_close(tail.train()(head.train()(x), x=x), model.train()(x))


def test_a_batch_norm_that_cannot_train_on_the_traced_sample():
    members = {"norm": nn.BatchNorm1d(4), "drop": nn.Dropout()}
    model, x = large(lambda m, x: m.c(m.b(m.drop(m.norm(x)))), **members), torch.randn(3, 4)
    head, tail = halves(model, (1, 4))
    assert_close(seeded(lambda: tail.train()(head.train()(x))), seeded(model.train(), x))
    model = on_both_sides(lambda m, x: m.drop(m.norm(x)), norm=nn.BatchNorm1d(4, affine=False))
    with pytest.warns(UserWarning, match=WARNING):
        halves(model, (1, 4))[1].train()(x, x=x)


NUMBERS = {
    "NumPy": lambda: np.random.beta(1, 1),
    "Python": random.random,
    "item": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("draw", NUMBERS.values(), ids=NUMBERS)
def test_a_default_tail_warns_of_a_number_as_in_mixup(draw, mode):
    def body(m, x):
        share = draw() if m.training else 1.0
        return m.c(m.b(x * share) / share)

    head, tail = halves(large(body), mode=mode)
    with pytest.warns(UserWarning, match=WARNING):
        tail.train()(head.train()(torch.randn(TOKENS)))


def test_a_standalone_tail_is_refused_if_it_draws_again_in_the_traced_mode():
    with pytest.raises(modflow.ModflowError, match="random numbers from 'own' bypass the cut"):
        standalone(on_both_sides(DRAWS["another generator"]), "c", "b", mode="train")


def test_the_search_leaves_the_generators_and_a_hooks_list_as_one_call_does():
    model, seen, x = on_both_sides(DRAWS["a layer"]), [], torch.randn(TOKENS)
    model.c.register_forward_hook(lambda *_: seen.append(1))
    tail, results = halves(model)[1].train(), []
    seen.clear()
    for _ in range(2):  # Only the first call searches.
        with pytest.warns(UserWarning, match=WARNING):
            results.append((seeded(lambda: tail(x, x=x)), torch.rand(())))
    assert_close(*results)
    assert seen == [1, 1]


def test_training_only_the_last_layer_is_no_reason_to_warn():
    model, x = on_both_sides(DRAWS["a layer"]), torch.randn(TOKENS)
    head, tail = halves(model)
    tail.c.train()
    assert_close(tail(head(x), x=x), model(x))


def test_a_tail_trains_if_each_side_has_its_own_random_numbers():
    model = large(lambda m, x: m.c(m.b(m.a(m.drop(x))) + m.drop(x)), drop=nn.Dropout())
    head, tail, x = standalone(model, "b"), standalone(model, "c", "b"), torch.randn(3, 5, 4)
    actual = seeded(lambda: tail.train()(head.train()(x), x))
    assert_close(actual, seeded(model.train(), x))
    head, tail = halves(model)  # A warning would fail the test.
    assert not torch.equal(tail(head(x), x=x), tail.train()(head(x), x=x))


def test_zeros_do_not_hide_a_draw():
    model, x = on_both_sides(DRAWS["a layer"]), torch.randn(TOKENS)
    nn.init.zeros_(model.c.weight)
    with pytest.raises(AssertionError, match=BYPASS):
        standalone(model, "c", "b").train()(x, x)
    tail = halves(model)[1].train()
    with pytest.warns(UserWarning, match=WARNING):
        tail(x, x=torch.zeros(TOKENS))
    assert tail.c.weight is model.c.weight and not model.c.weight.any()


def test_the_search_is_not_repeated_in_each_epoch():
    model, calls = large(lambda m, x: random.random() + 1 and m.c(m.b(x))), queue.Queue()
    model.c.register_forward_hook(lambda *_: calls.put(1))
    tail, x = halves(model)[1], torch.randn(TOKENS)
    for _ in range(2):
        before = calls.qsize()
        tail.train()(x), tail.eval()(x)
    assert calls.qsize() == before + 2


def test_the_first_call_of_a_tail_may_be_under_a_transform():
    model = large(lambda m, x: m.c(m.b(x)))
    assert_close(torch.func.jacrev(halves(model, (4,))[1])(torch.randn(4)), model.c.weight)


@pytest.mark.on_cpu
def test_a_warning_that_another_thread_may_have_caused_says_so():
    def body(m, x):
        if m.training:
            draw_in_another_thread()
        y = m.a(x)
        if m.training:
            draw_in_another_thread()
        return m.b(m.drop(y))

    def draw_in_another_thread():
        pool.submit(torch.rand, 4 * next(counts), device=x.device).result()

    model, x, counts = large(body, drop=nn.Dropout()), torch.randn(2, 4), itertools.count(1)
    with ThreadPoolExecutor(1) as pool:
        tail = modflow.trace(model, (2, 4)).extract("b", inputs="a").train()
        with pytest.warns(UserWarning, match="as under DataParallel, this may be a false alarm"):
            tail(x)

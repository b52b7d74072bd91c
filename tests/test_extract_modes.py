"""What the model's own `train` keeps frozen stays frozen in a part."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from tests.helpers import Net, large, saved_and_loaded
from tests.test_extract_caches import Positions, Trains, warm
from tests.test_standalone import TOKENS

SIZE = (3, 4)


def with_a_norm(m, x):
    return m.c(m.norm(m.b(m.a(x))))


def freezes(m):
    for each in m.a.parameters():
        each.requires_grad = False


class KeepsNormsInEvalMode(Net):
    """Its `train` first runs `prepare(self)`, as a detector's backbone freezes its first stages."""

    def train(self, mode=True):
        super().train(mode)
        self.prepare(self)
        self.norm.eval()
        return self


class LooksUpItsBias(nn.Linear):
    def train(self, mode=True):
        self.looked_up = self.bias[:2].detach()
        return super().train(mode)


def freezes_with_a_method(m):
    m.a.requires_grad_(False)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("first", [nn.Linear, LooksUpItsBias])
@pytest.mark.parametrize("prepare", [freezes, freezes_with_a_method, nn.Module.zero_grad])
def test_a_tail_runs_the_models_train_past_the_weights_that_it_lacks(prepare, first, is_loaded):
    members = {"a": first(4, 4), "norm": nn.BatchNorm1d(4), "prepare": prepare}
    model = KeepsNormsInEvalMode(with_a_norm, "bc", **members).train()
    tail, x = modflow.trace(model, SIZE).extract("c", inputs="a"), torch.randn(SIZE)
    tail = saved_and_loaded(tail) if is_loaded else tail
    assert_close(tail.train()(model.a(x)), model(x))
    assert not model.norm.running_mean.any()


def test_a_train_method_that_needs_the_values_of_a_missing_weight_gives_a_warning():
    members = {"norm": nn.BatchNorm1d(4), "prepare": lambda m: m.a.weight.data.clamp_(-9, 9)}
    tail = modflow.trace(KeepsNormsInEvalMode(with_a_norm, **members), SIZE).extract("c", "a")
    with pytest.warns(UserWarning, match="has stopped there"):
        tail.train()


def disabled_train(self, mode=True):
    return self


class NeverTrains(nn.Sequential):
    def train(self, mode=True):
        return self


@pytest.mark.parametrize("cls", [nn.Sequential, NeverTrains])
@pytest.mark.parametrize("output", ["encoder.1", "c"])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_module_whose_train_does_nothing_stays_in_eval_mode(is_standalone, mode, output, cls):
    encoder = cls(nn.Linear(4, 4).eval(), nn.BatchNorm1d(4).eval())
    encoder.training = False
    if cls is nn.Sequential:
        encoder.train = disabled_train
    model, x = large(lambda m, x: m.c(m.encoder(x)), encoder=encoder), torch.randn(SIZE)
    part = modflow.trace(model, SIZE, mode=mode).extract(output, standalone=is_standalone)
    twin = copy.deepcopy(model).train()
    assert_close(part.train()(x), twin(x) if output == "c" else twin.encoder(x))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_train_method_that_freezes_weights_still_empties_its_caches():
    def make():
        body = lambda m, x: m.c(m.a(x) + m.positions.bias())  # noqa: E731
        return Trains(body, on_train=lambda m, mode: freezes(m), positions=Positions())

    model, tuned, x = warm(make), warm(make), torch.randn(TOKENS)
    part = modflow.trace(model, TOKENS).extract("c")
    part.train().load_state_dict(tuned.state_dict(), strict=False)
    assert_close(part.eval()(x), tuned(x))


def test_weights_that_train_has_yet_to_freeze_give_a_warning():
    model = Trains(lambda m, x: m.c(m.a(x)), on_train=lambda m, mode: freezes(m))
    with pytest.warns(UserWarning, match=r"sets requires_grad of a\.bias, a\.weight"):
        modflow.trace(model, SIZE).extract("c").train()
    assert model.a.weight.requires_grad


class Decodes(nn.Linear):
    """In eval mode it also returns decoded boxes, as a YOLO head does."""

    def forward(self, x):
        raw = [super().forward(x)]
        return raw if self.training else (raw[0].sigmoid(), raw)


def test_the_assertion_of_a_tails_mode_gives_its_advice_once():
    model = large(lambda m, x: m.head(m.b(m.a(x))), head=Decodes(4, 4))
    tail = modflow.trace(model, SIZE).extract("head", inputs="a", standalone=True)
    with pytest.raises(AssertionError, match=r"^With mode='train', Net at") as error:
        tail.train()(torch.randn(SIZE))
    assert str(error.value).count("Trace the model") == 1


class AlwaysDrops(nn.Dropout):
    def train(self, mode=True):
        return self


class ScalesInTrainMode(Net):
    def train(self, mode=True):
        if mode != self.training:
            self.scale = 2.0 if mode else 1.0
        return super().train(mode)


def shares_a_dropout():
    drop = nn.Dropout()
    return large(lambda m, x: m.c(m.drop(m.a(x))), frozen=NeverTrains(drop), drop=drop)


@pytest.mark.parametrize(
    "make",
    [
        lambda: large(lambda m, x: m.c(m.drop(m.a(x))), drop=AlwaysDrops()),
        lambda: ScalesInTrainMode(lambda m, x: m.c(x * m.scale), scale=2.0).eval(),
        shares_a_dropout,
    ],
)
def test_a_part_switches_its_mode_as_torch_does(make):
    model, x = make(), torch.randn(SIZE)
    part = modflow.trace(model, SIZE).extract("c")
    for training in (True, False, True):
        results = []
        for each in (part, model):
            torch.manual_seed(0)
            results.append(each.train(training)(x))
        assert_close(*results)


def test_a_training_loop_in_the_place_of_train_is_never_called():
    model, calls = Net(lambda m, x: m.c(x)), []
    model.train = partial(lambda model, epochs=1: calls.append(epochs), model)
    modflow.trace(model, SIZE).extract("c").train()
    assert not calls


OUTSIDE = {}
CHANGES = {
    "an unregistered module": lambda m: m.ema[0].load_state_dict(m.a.state_dict()),
    "its requires_grad": lambda m: m.ema[0].requires_grad_(False),
    "a gradient": lambda m: m.ema[0].bias.grad.mul_(2),
    "a trainable attribute": lambda m: m.gain.data.mul_(0.5),
    "a global": lambda m: OUTSIDE["scale"].contiguous().mul_(0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_parts_train_leaves_shared_tensors_that_are_no_registered_weights(change):
    members = {"ema": [ema := nn.Linear(4, 4)], "gain": torch.ones(4, requires_grad=True)}
    model = Trains(lambda m, x: m.c(m.a(x)), on_train=lambda m, mode: change(m), **members)
    ema.bias.grad, OUTSIDE["scale"] = torch.ones(4), torch.ones(4)
    shared = ema.weight, ema.bias.grad, model.gain, OUTSIDE["scale"]
    before = [each.detach().clone() for each in shared]
    modflow.trace(model, SIZE, mode="train").extract("c").eval().train()
    assert_close(list(shared), before)
    assert ema.weight.requires_grad

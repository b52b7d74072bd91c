"""A part uses its present weights, even if the model has cached what it computed from them."""

import copy
import threading
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import Net, large
from tests.test_standalone import TOKENS, standalone


class CachesItsBias(Net):
    """In eval mode it looks its bias up only once, as the attention of LeViT does."""

    def __init__(self):
        super().__init__(None, "fg", table=nn.Parameter(torch.randn(9)), cache={})

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return self.g(self.f(x) + self.table[2:6].exp())
        if "bias" not in self.cache:
            self.cache["bias"] = self.table[2:6].exp()
        return self.g(self.f(x) + self.cache["bias"])


def test_a_full_cache_does_not_become_a_constant_of_the_graph():
    model = large(lambda m, x: m.e(x), e=CachesItsBias())
    with torch.no_grad():
        model(torch.randn(TOKENS))
    with pytest.raises(ModflowError, match=r"a change to e\.cache.*Cut at 'e'"):
        standalone(model, "e.g")


@pytest.mark.parametrize(("output", "is_standalone"), [("e.g", False), ("e", False), ("e", True)])
def test_a_weight_behind_a_full_cache_is_in_the_part(output, is_standalone):
    model, tuned = (large(lambda m, x: m.e(x), e=CachesItsBias()) for _ in range(2))
    with torch.no_grad():
        model(x := torch.randn(TOKENS))
    part = modflow.trace(model, TOKENS).extract(output, standalone=is_standalone)
    assert list(model.e.cache) == ["bias"] and "e.table" in part.state_dict()
    part.load_state_dict(tuned.state_dict(), strict=False)
    assert_close(part.train().eval()(x), tuned(x))


class FillsInEval(CachesItsBias):
    def train(self, mode=True):
        super().train(mode)
        self.cache = {} if mode else {"bias": self.table[2:6].exp().detach()}
        return self


def test_a_cache_that_eval_fills():
    model = large(lambda m, x: m.e(x), e=FillsInEval())
    assert "e.table" in modflow.trace(model, TOKENS).extract("e.g").state_dict()
    with pytest.raises(
        ModflowError, match=r"reads e\.cache, which its train\(\) or eval\(\) computes anew"
    ):
        standalone(model, "e.g")


class TakesAPrompt(Net):
    def train(self, mode=True):
        self.prompt = None if mode else self.prompt
        return super().train(mode)

    def set_prompt(self, prompt):
        self.prompt = prompt

    def forward(self, x):
        return self.c(x if self.prompt is None else x + self.prompt)


def test_a_tensor_that_the_user_has_set_is_no_cache():
    model, x = TakesAPrompt(None, prompt=torch.randn(4)).eval(), torch.randn(TOKENS)
    assert_close(standalone(model)(x), model(x))
    assert list(modflow.trace(model, TOKENS).extract("c").state_dict()) == ["c.weight", "c.bias"]


def bias_from(table):
    return table[2:6].exp()


class Positions(nn.Module):
    """Gives a cached bias through a method, and is never called."""

    def __init__(self):
        super().__init__()
        self.table, self.cache = nn.Parameter(torch.randn(9)), {}

    def train(self, mode=True):
        if mode:
            self.cache.clear()
        return super().train(mode)

    def bias(self):
        if self.training:
            return bias_from(self.table)
        if "bias" not in self.cache:
            self.cache["bias"] = bias_from(self.table)
        return self.cache["bias"]


def with_positions():
    return large(lambda m, x: m.c(m.a(x) + m.positions.bias()), positions=Positions())


class AddsItsCache(nn.Module):
    """Has no `train` of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.cache = nn.Parameter(torch.randn(9)), None

    def forward(self, x):
        if self.training:
            return x + bias_from(self.table)
        if self.cache is None:
            self.cache = bias_from(self.table)
        return x + self.cache


class ResetsItsChild(Net):
    def __init__(self, renew=lambda model: None):
        super().__init__(lambda m, x: m.c(m.e(m.a(x))), e=AddsItsCache(), renew=renew)
        self.ballast, self.table = nn.Linear(600, 600), nn.Parameter(torch.randn(9))

    def train(self, mode=True):
        self.e.cache = None if mode else self.renew(self)
        return super().train(mode)


class RefillsInPlace(Net):
    def __init__(self):
        super().__init__(lambda m, x: m.c(m.a(x) + m.bias), ballast=nn.Linear(600, 600))
        self.register_buffer("bias", torch.zeros(4), persistent=False)
        self.table = nn.Parameter(torch.randn(9))

    def train(self, mode=True):
        if not mode:
            self.bias.copy_(bias_from(self.table.detach()))
        return super().train(mode)


RENEWED_BY_THE_MODEL = {
    "emptied": ResetsItsChild,
    "from its own weight": lambda: ResetsItsChild(lambda m: bias_from(m.table).detach()),
    "from a later layer": lambda: ResetsItsChild(lambda m: m.b.bias.detach() * 2),
    "with an in-place op": lambda: ResetsItsChild(lambda m: m.table.detach()[:4].exp().mul_(2)),
    "a number": lambda: ResetsItsChild(lambda m: m.table[0].item()),
    "a buffer": RefillsInPlace,
}


def warm(make):
    model = make().train().eval()
    with torch.no_grad():
        model(torch.randn(TOKENS))
    return model


def assert_follows_a_checkpoint(part, make):
    tuned, x = warm(make), torch.randn(TOKENS)
    part.train().load_state_dict(tuned.state_dict(), strict=False)
    assert_close(part.eval()(x), tuned(x))


@pytest.mark.parametrize("is_emptied_after_the_trace", [False, True])
@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_full_cache_in_a_module_that_is_never_called(is_standalone, is_emptied_after_the_trace):
    traced = modflow.trace(model := warm(with_positions), TOKENS)
    if is_emptied_after_the_trace:
        model.train().eval()
    part = traced.extract("c", standalone=is_standalone)
    assert list(model.positions.cache) == ([] if is_emptied_after_the_trace else ["bias"])
    assert_follows_a_checkpoint(part, with_positions)


@pytest.mark.parametrize("is_in_train_mode", [False, True])
@pytest.mark.parametrize("kind", [x for x in RENEWED_BY_THE_MODEL if x != "a buffer"])
def test_a_default_part_has_the_weights_from_which_the_model_renews_a_cache(kind, is_in_train_mode):
    make = RENEWED_BY_THE_MODEL[kind]
    model = warm(make).train(is_in_train_mode)
    assert_follows_a_checkpoint(modflow.trace(model, TOKENS).extract("c"), make)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("make", RENEWED_BY_THE_MODEL.values(), ids=RENEWED_BY_THE_MODEL)
def test_a_standalone_part_that_would_keep_a_stale_cache_is_refused(make, is_warm):
    with pytest.raises(ModflowError, match=r"renews e\.cache, which depends on|writes to bias"):
        standalone(warm(make) if is_warm else make().eval())


def test_a_default_part_shares_a_buffer_that_the_model_refills():
    model, tuned, x = warm(RefillsInPlace), warm(RefillsInPlace), torch.randn(TOKENS)
    with pytest.warns(UserWarning, match="writes to bias.*switch the model's mode too"):
        part = modflow.trace(model, TOKENS).extract("c")
    part.load_state_dict(tuned.state_dict(), strict=False)
    model.train().eval()
    assert_close(part(x), tuned(x))


def test_a_cache_of_constants_that_the_model_renews_causes_no_refusal():
    model, x = warm(lambda: ResetsItsChild(lambda m: torch.ones(4))), torch.randn(TOKENS)
    assert_close(standalone(model).train().eval()(x), model(x))


def test_the_weights_behind_the_cache_of_a_later_layer_are_left_out():
    model = warm(lambda: large(lambda m, x: m.h(m.e(x)), e=FillsInEval(), h=FillsInEval()))
    keys = modflow.trace(model, TOKENS).extract("e.g").state_dict()
    assert "e.table" in keys and "h.table" not in keys


class Trains(Net):
    """Its `train` runs `on_train(self, mode)`."""

    def train(self, mode=True):
        self.on_train(self, mode)
        return super().train(mode)


def test_a_train_method_that_seeds_torch_and_warns_has_no_effect():
    def on_train(m, mode):
        if mode:
            torch.manual_seed(0)
            warnings.warn("seeded", stacklevel=1)

    model = Trains(lambda m, x: m.c(x + m.offset), offset=torch.ones(4), on_train=on_train).eval()
    traced, state = modflow.trace(model, TOKENS), torch.get_rng_state()
    traced.extract("c")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_constant_that_train_swaps_is_no_cache(mode):
    def on_train(m, mode):
        m.temperature = torch.tensor(1.0 if mode else 0.5)

    model = Trains(lambda m, x: m.c(x / m.temperature), on_train=on_train).train(mode == "train")
    x = torch.randn(TOKENS)
    assert_close(standalone(model, mode=mode)(x), model(x))


def test_a_parameter_in_a_plain_list_is_no_cache():
    def on_train(m, mode):
        m.history = []

    model = Trains(
        lambda m, x: m.c(x + m.plain[0]), on_train=on_train, w=nn.Parameter(torch.ones(4))
    )
    model.plain, x = [model.w], torch.randn(TOKENS)
    assert_close(standalone(model.eval())(x), model(x))


def with_a_target_that_eval_syncs():
    def on_train(m, mode):
        if not mode:
            m.b.load_state_dict(m.a.state_dict())

    return Trains(lambda m, x: m.d(m.c(m.b(x) + m.a(x))), "dcab", on_train=on_train).eval()


@pytest.mark.parametrize("output", ["b", "c"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_target_network_that_eval_syncs(mode, output):
    traced = modflow.trace(with_a_target_that_eval_syncs(), TOKENS, mode=mode)
    with pytest.raises(ModflowError, match=r"writes to b\.bias, and the part would lack"):
        traced.extract(output, standalone=True)
    with pytest.warns(UserWarning, match=r"writes to b\.bias, b\.weight"):
        traced.extract(output)


class ResetsInEval(Net):
    def eval(self):
        self.e.cache = None
        return super().eval()


class SpellsOutEval(Net):
    def eval(self):
        return torch.nn.Module.eval(self)


@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_models_own_eval_gives_a_warning_unless_it_only_calls_train(is_standalone):
    def extract(cls):
        model = cls(lambda m, x: m.c(m.e(x)), e=AddsItsCache())
        return modflow.trace(model, TOKENS).extract("c", standalone=is_standalone)

    extract(SpellsOutEval)
    with pytest.warns(UserWarning, match=r"ResetsInEval has its own eval\(\)"):
        extract(ResetsInEval)


class ResetsAfterEachStep(Net):
    def forward(self, x):
        y = self.c(self.e(x))
        if self.training:
            self.e.cache = None
        return y


@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_cache_that_is_reset_after_the_last_output_in_the_other_mode(is_standalone):
    traced = modflow.trace(warm(lambda: ResetsAfterEachStep(None, e=AddsItsCache())), TOKENS)
    with pytest.warns(UserWarning, match=r"may assign e\.cache after this part's last output"):
        traced.extract("c", standalone=is_standalone)


def test_a_cache_that_is_stale_already_and_that_the_model_resets():
    model = warm(ResetsItsChild)
    nn.init.normal_(model.e.table)
    with pytest.raises(ModflowError, match=r"resets e\.cache, and the part would lack"):
        standalone(model)


def test_a_cache_beside_an_object_that_cannot_be_copied():
    def body(m, x):
        if "bias" not in m.state:
            m.state["bias"] = m.a.bias.exp()
        return m.c(x + m.state["bias"])

    def on_train(m, mode):
        m.state.pop("bias", None)

    model = warm(lambda: Trains(body, on_train=on_train, state={"lock": threading.Lock()}))
    assert "a.bias" in modflow.trace(model, TOKENS).extract("c").state_dict()


@pytest.mark.filterwarnings("ignore:The model's own train")
@pytest.mark.parametrize("is_standalone", [False, True])
def test_averaged_weights_that_eval_swaps_in_are_left_alone(is_standalone):
    def on_train(m, mode):
        if mode != m.is_live:
            m.a.weight.data, m.shadow.data, m.is_live = m.shadow.data, m.a.weight.data, mode

    members = {"on_train": on_train, "shadow": torch.randn(4, 4), "is_live": True}
    model = Trains(lambda m, x: m.c(m.a(x)), **members).eval()
    before, traced = copy.deepcopy((model.shadow, model.a.weight)), modflow.trace(model, TOKENS)
    with suppress(ModflowError):
        traced.extract("c", standalone=is_standalone)
    assert_close((model.shadow, model.a.weight), before)


EPOCHS = []


class CountsEpochs(Net):
    def train(self, mode=True):
        EPOCHS.append(mode)
        return super().train(mode)


def test_the_search_for_caches_leaves_a_global_that_train_changes():
    traced = modflow.trace(CountsEpochs(lambda m, x: m.c(x)).eval(), TOKENS)
    before = list(EPOCHS)
    traced.extract("c")
    assert before == EPOCHS


def test_a_cache_behind_a_setting_that_train_clears():
    def on_train(m, mode):
        m.context = None if mode else m.context

    members = {"on_train": on_train, "context": None, "positions": Positions()}
    model = Trains(lambda m, x: m.c(x + m.context + m.positions.bias()), **members).eval()
    model.context = torch.ones(4)
    with torch.no_grad():
        model(torch.randn(TOKENS))
    assert "positions.table" in modflow.trace(model, TOKENS).extract("c").state_dict()


def test_a_tied_weight_is_listed_only_where_the_part_uses_it():
    members = {"on_train": lambda m, mode: None, "offset": torch.ones(4)}
    model = Trains(lambda m, x: m.c(m.b(x + m.offset)), **members).eval()
    model.c.weight = model.b.weight
    assert list(modflow.trace(model, TOKENS).extract("b").state_dict()) == ["b.weight", "b.bias"]

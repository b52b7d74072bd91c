"""A default part and its model agree on a flag that describes the weights which they share."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from modflow import ModflowError
from tests.helpers import Net, large, saved_and_loaded

SIZE = (2, 4)


class Rescaling(Net):
    """Halves its weights for eval mode, as RWKV does."""

    def __init__(self):
        super().__init__(None, ballast=nn.Linear(600, 600))
        self.is_rescaled = False

    def forward(self, x):
        if self.training == self.is_rescaled:
            self.rescale()
        return self.c(self.b(self.a(x)))

    @torch.no_grad()
    def rescale(self):
        for layer in (self.a, self.b):
            layer.weight.mul_(2 if self.training else 0.5)
        self.is_rescaled = not self.training


def test_a_part_hands_a_flag_to_the_model_and_takes_it_back():
    model, x = Rescaling().eval(), torch.randn(SIZE)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract("c")
    for first, second in ((part, model), (model, part)):
        for training in (False, True, False):
            for each in (first, second):
                assert_close(each.train(training)(x), twin.train(training)(x))
    assert_close(saved_and_loaded(part)(x), twin(x))


def test_a_part_with_only_some_of_the_weights_leaves_the_model_alone():
    model, x = Rescaling().eval(), torch.randn(SIZE)
    twin, tail = copy.deepcopy(model), modflow.trace(model, SIZE).extract("c", inputs="a")
    with pytest.raises(ModflowError, match=r"notes that in is_rescaled.*Call the model once"):
        tail(x)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(model(x), twin(x))
    assert_close(tail(model.a(x)), twin(x))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.extra, self.merged = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.extra.data if mode else self.extra.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.extra.T)


def test_a_part_follows_the_merging_of_an_adapter():
    model, x = large(lambda m, x: m.c(m.k(m.a(x))), k=Adapted()), torch.randn(SIZE)
    tail, expected = modflow.trace(model, SIZE).extract("c", inputs="a"), model(x)
    with pytest.warns(UserWarning, match=r"Call train\(\) on the model too"):
        assert_close(tail.train()(model.a(x)), expected)
    model.train()
    assert_close(result := tail(model.a(x)), expected)
    result.sum().backward()
    assert model.k.extra.grad is not None


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_ready, self.table = False, 0

    def forward(self, x):
        if not self.is_ready:
            self.table, self.is_ready = torch.ones(4), True
        self.weight.data.clamp_(-1, 1)
        return super().forward(x) + self.table


def test_a_flag_that_describes_no_weight_stays_the_parts_own():
    model, x = large(lambda m, x: m.c(m.k(x)), k=Caching()), torch.randn(SIZE)
    result = modflow.trace(model, SIZE).extract("c")(x)
    assert not model.k.is_ready
    assert_close(result, model(x))


class InitialisedFromData(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_ready, self.mean = False, 0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        if not self.is_ready and not torch.is_grad_enabled():
            self.scale.mul_(2)
            self.mean, self.is_ready = x.mean(0), True
        return super().forward(x - self.mean) * self.scale


def test_a_later_change_is_handed_back_with_the_attributes_that_go_with_it():
    model, x = large(lambda m, x: m.c(m.k(x)), k=InitialisedFromData()), torch.randn(SIZE)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract("c")
    assert_close(part(x), twin(x))
    with torch.no_grad():
        for each in (part, part, model):
            assert_close(each(x), twin(x))


class NotesLate(Net):
    def __init__(self):
        super().__init__(None, ballast=nn.Linear(600, 600))
        self.is_done = False

    def forward(self, x):
        if not self.is_done:
            self.a.weight.data.mul_(0.5)
        y = self.c(self.b(self.a(x)))
        self.is_done = True
        return y


class Halving(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_done = False

    def forward(self, x):
        if not self.is_done:
            self.weight.data.mul_(0.5)
        return super().forward(x)


class NotesForItsChild(Net):
    def __init__(self):
        super().__init__(None, "bc", a=nn.Sequential(Halving()), ballast=nn.Linear(600, 600))

    def forward(self, x):
        y = self.c(self.b(self.a(x)))
        self.a[0].is_done = True
        return y


@pytest.mark.parametrize("output", ["b", "c"])
@pytest.mark.parametrize("cls", [NotesLate, NotesForItsChild])
def test_a_part_that_ends_before_the_flag_is_set_leaves_the_model_alone(cls, output):
    model, x = cls().eval(), torch.randn(SIZE)
    with pytest.warns(UserWarning, match=r"may assign .*is_done after"):
        twin, head = copy.deepcopy(model), modflow.trace(model, SIZE).extract(output)
    for _ in range(2):
        with pytest.raises(ModflowError, match=r"is_done, but this part does not run the line"):
            head(x)
        assert_close(model.state_dict(), twin.state_dict())
    assert_close(model(x), twin(x))
    for _ in range(2):
        assert_close(model.c(head(x)) if output == "b" else head(x), twin(x))


@pytest.mark.parametrize("cls", [NotesLate, NotesForItsChild])
def test_a_late_flag_that_is_reset_after_the_extraction(cls):
    model, x = cls().eval(), torch.randn(SIZE)
    model(x)
    with pytest.warns(UserWarning, match=r"may assign .*is_done after"):
        head = modflow.trace(model, SIZE).extract("b")
    (model if cls is NotesLate else model.a[0]).is_done = False
    twin = copy.deepcopy(model)
    with pytest.raises(ModflowError, match=r"is_done, but this part does not run the line"):
        head(x)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(model(x), twin(x))
    assert_close(model.c(head(x)), twin(x))


class WarmsUpLate(NotesLate):
    steps = 0

    def forward(self, x):
        if self.is_done:
            self.a.weight.data.mul_(0.9)
        y = self.c(self.b(self.a(x)))
        self.steps += 1
        self.is_done = self.steps >= 2
        return y


@pytest.mark.parametrize("output", ["c", "<output>"])
def test_a_late_flag_that_is_computed_anew_in_each_call(output):
    model, x = WarmsUpLate().eval(), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    warnings.filterwarnings("ignore", "The model may assign is_done")
    part = traced.extract(output)
    for _ in range(2):
        model(x)
    twin = copy.deepcopy(model)
    if output == "c":
        with pytest.raises(ModflowError, match="leaves is_done as it is, the model has changed"):
            part(x)
        part = traced.extract(output)
    assert_close(part(x), twin(x))


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_averaging, self.steps = True, 0

    def forward(self, x):
        if self.is_averaging:
            self.weight.data.mul_(0.9)
        self.steps += 1
        if self.steps == 3:
            self.is_averaging = False
        return super().forward(x)


def test_a_flag_may_let_several_calls_write():
    model, x = large(lambda m, x: m.c(m.k(x)), k=Averaging()), torch.randn(SIZE)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract("c")
    for _ in range(5):
        assert_close(part(x), twin(x))


class WarmsUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_warm, self.steps = False, 0

    def forward(self, x):
        if self.is_warm:
            self.weight.data.mul_(0.9)
        self.steps += 1
        self.is_warm = self.steps >= 3
        return super().forward(x)


class Calibrates(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.is_calibrating = True

    def forward(self, x):
        if self.is_calibrating:
            self.weight.data.mul_(0.9)
            if len(x) == 2:
                self.is_calibrating = False
        return super().forward(x)


@pytest.mark.parametrize("output", ["k", "c", "<output>"])
@pytest.mark.parametrize("cls", [WarmsUp, Calibrates])
def test_a_flag_that_the_part_itself_may_set_causes_no_refusal(cls, output):
    model, x = large(lambda m, x: m.c(m.k(x)), k=cls()), torch.randn(3, 4)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract(output)
    for _ in range(5):
        assert_close(part(x), twin.k(x) if output == "k" else twin(x))


class PreparesItsChild(Net):
    def __init__(self):
        super().__init__(None, ballast=nn.Linear(600, 600))
        self.a.is_done, self.a.gain = False, 1.0

    def forward(self, x):
        if not self.a.is_done:
            self.a.weight.data.mul_(0.5)
            self.a.gain, self.a.is_done = 2.0, True
        return self.c(self.a(x) * self.a.gain)


def test_a_childs_flag_is_handed_back_with_what_the_parent_sets_beside_it():
    model, x = PreparesItsChild().eval(), torch.randn(SIZE)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract("c")
    for each in (part, model, part):
        assert_close(each(x), twin(x))


@pytest.mark.parametrize("merges_the_part", [False, True])
def test_an_adapter_that_is_merged_on_one_side_only_gives_a_warning(merges_the_part):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["a"], init_lora_weights=False)
    model, x = (
        peft.inject_adapter_in_model(config, large(lambda m, x: m.b(m.a(x)))),
        torch.randn(SIZE),
    )
    part = modflow.trace(model, SIZE).extract("b")
    layer, expected = (part if merges_the_part else model).a, part(x)
    layer.merge()
    with pytest.warns(UserWarning, match="merged_adapters of a differs"):
        part(x)
    layer.unmerge()
    assert_close(part(x), expected)


def test_a_merge_that_unloads_the_adapter_gives_a_warning():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["a"], init_lora_weights=False)
    model = peft.get_peft_model(large(lambda m, x: m.b(m.a(x))), config)
    part = modflow.trace(model, SIZE).extract("base_model.model.b")
    model = model.merge_and_unload()
    gc.collect()
    with pytest.warns(UserWarning, match="merged_adapters of .* differs"):
        part(torch.randn(SIZE))


class Logs(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.seen = []

    def forward(self, x):
        self.seen.append(str(x.data.shape))
        return super().forward(x)


def test_a_list_that_forward_fills_gives_no_warning():
    model, x = large(lambda m, x: m.k(x), k=Logs()), torch.randn(SIZE)
    part = modflow.trace(model, SIZE).extract("k")
    assert_close(part(x), part(x))
    assert len(part.k.seen) == 2 and not model.k.seen

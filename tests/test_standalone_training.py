"""A standalone part trains as its model does, or says why it does not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modflow
from modflow import ModflowError
from tests.helpers import Net, large, saved_and_loaded
from tests.test_standalone import TOKENS, between, standalone


def assert_trains_like(part, model):
    x = torch.randn(3, 5, 4)
    for each in (part.train(), model.train()):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            (each(x) - 5).square().mean().backward()
            optimizer.step()
    state = part.state_dict()
    assert_close(state, {key: model.state_dict()[key] for key in state})


def with_teacher(body):
    """A model whose `teacher` starts as a copy of `a`, so that an update changes nothing yet."""
    model = large(body)
    model.teacher = copy.deepcopy(model.a).requires_grad_(False)
    return model


UPDATES = {
    "data.clamp_": lambda own, other: other.data.clamp_(-0.5, 0.5),
    "data.mul_": lambda own, other: own.data.mul_(0.9).add_(other.data, alpha=0.1),
    "data.copy_": lambda own, other: own.data.copy_(other.data),
    "an item of data": lambda own, other: own.data.__setitem__(0, other.data[0]),
    "detach": lambda own, other: own.detach().lerp_(other.detach(), 0.1),
    "data =": lambda own, other: setattr(own, "data", 0.9 * own.data + 0.1 * other.data),
    "both": lambda own, other: (
        setattr(own, "data", own.data + 0) or own.data.lerp_(other.data, 0.1)
    ),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_of_a_weight_through_an_alias(update, gradients):
    def body(m, x):
        if gradients:
            update(m.teacher.weight, m.a.weight)
        else:
            with torch.no_grad():
                update(m.teacher.weight, m.a.weight)
        return m.c(m.a(x) + m.teacher(x))

    model = with_teacher(body)
    assert_trains_like(saved_and_loaded(standalone(model, mode="train")), model)


def averages(own, other):
    if other.abs().max() < 1e9:
        own.lerp_(other, 0.1)


def averages_the_data(own, other):
    if other.abs().max() < 1e9:
        own.data.lerp_(other.data, 0.1)


def averages_a_view(own, other):
    if other.abs().max() < 1e9:
        flat = own.data.view(-1)
        flat.lerp_(other.view(-1), 0.1)
    return own.sum()


def averages_once_they_differ(own, other):
    if not own.equal(other):
        for row, source in zip(own.data, other.data, strict=True):
            row.lerp_(source, 0.1)
    return own.sum()


@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.detach])
@pytest.mark.parametrize("helper", ["plain", "data", "later", "view"])
def test_a_helper_that_updates_a_weight_through_an_alias(helper, alias):
    def body(m, x):  # A helper stays whole only if it is called by its global name.
        own, other = alias(m.teacher.weight), alias(m.a.weight)
        if helper == "plain":
            averages(own, other)
        elif helper == "data":
            averages_the_data(own, other)
        elif helper == "view":
            _ = averages_a_view(own, other)
        else:
            _ = averages_once_they_differ(own, other)
        return m.c(m.a(x) + m.teacher(x))

    model = with_teacher(body)
    assert_trains_like(saved_and_loaded(standalone(model, mode="train")), model)


class Centring(Net):
    def __init__(self):
        super().__init__(None, "fg", mean=nn.Buffer(torch.zeros(())))

    def forward(self, x):
        y = self.f(x) - self.mean
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * y.detach().mean()
        return self.g(y)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_buffer_that_the_code_around_the_cut_replaces_is_refused(calls):
    model = large(lambda m, x: [m.e(x + n) for n in range(calls)], e=Centring())
    with pytest.raises(ModflowError, match=r"e\.mean"):
        modflow.trace(model, (2, 4), mode="train").extract("e.g", standalone=True)


class Codebook(nn.Module):
    """Updates its codes by assigning new tensors, as a VQ-VAE with moving averages may."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.counts = wrap, nn.Buffer(torch.ones(6))
        self.sums, self.codes = (wrap(torch.randn(6, 4)) for _ in range(2))

    def forward(self, x):
        chosen = F.one_hot(torch.cdist(x, self.codes).argmin(1), 6).to(x.dtype)
        quantized = chosen @ self.codes
        if self.training:
            self.counts = 0.9 * self.counts + 0.1 * chosen.sum(0)
            self.sums = self.wrap(0.9 * self.sums + 0.1 * chosen.T @ x.detach())
            self.codes = self.wrap(self.sums / self.counts[:, None])
        return x + (quantized - x).detach()


@pytest.mark.parametrize("is_standalone", [False, True])
@pytest.mark.parametrize("wrap", [nn.Parameter, nn.Buffer])
def test_state_that_forward_assigns_anew_is_kept_up(wrap, is_standalone):
    model = large(lambda m, x: m.c(m.book(m.a(x))), book=Codebook(wrap)).train()
    twin, traced = copy.deepcopy(model), modflow.trace(model, (2, 4), mode="train")
    part = traced.extract("c", standalone=is_standalone)
    for x in torch.randn(3, 5, 4):
        assert_close(part(x), twin(x))
    assert_close(part.book.state_dict(), twin.book.state_dict())


class ClearsGradients(Net):
    def train(self, mode=True):
        self.zero_grad()
        return super().train(mode)


@pytest.mark.parametrize("is_standalone", [False, True])
def test_a_train_method_that_clears_gradients_leaves_the_models(is_standalone):
    model = ClearsGradients(lambda m, x: m.c(m.a(x)))
    model(torch.randn(TOKENS)).sum().backward()
    gradient = model.a.weight.grad
    modflow.trace(model, TOKENS).extract("c", standalone=is_standalone).train().eval()
    assert model.a.weight.grad is gradient


def test_a_buffer_that_is_assigned_after_the_last_output_gives_a_warning():
    def body(m, x):
        y = m.b(m.a(x) - m.centre)
        m.centre = 0.9 * m.centre + 0.1 * y.detach().mean()
        return m.c(y)

    with pytest.warns(UserWarning, match="updates centre after"):
        modflow.trace(large(body, centre=nn.Buffer(torch.zeros(()))), TOKENS).extract("b")


def test_a_generator_of_the_models_own_starts_where_the_models_does():
    generator = torch.Generator(torch.get_default_device())
    model = large(lambda m, x: m.b(m.a(x + torch.randn(x.shape, generator=m.g))), g=generator)
    part, x = standalone(model, "a"), torch.randn(TOKENS)
    assert_close(model.b(part(x)), model(x))


def penalty(x, weight):
    total = 0
    if x.abs().max() < 1e9:
        total += (x @ weight).square().mean()
    return total


def test_a_helper_that_only_reads_a_weight_is_left_out():
    def body(m, x):
        y = m.b(m.a(x))
        _ = penalty(x, m.teacher.weight)
        return m.c(y)

    model, y = with_teacher(body), torch.randn(TOKENS)
    assert not hasattr(standalone(model), "teacher")
    assert_close(standalone(model, "c", "b")(y), model.c(y))


@pytest.mark.parametrize("has_helper", [False, True])
def test_set_on_a_weight_is_refused(has_helper):
    def body(m, x):
        m.teacher.weight.set_(m.a.weight.detach().clone())
        extra = penalty(x, m.teacher.weight) if has_helper else 0
        return m.c(m.a(x) + m.teacher(x) + extra)

    with pytest.raises(ModflowError, match=r"gives teacher\.weight other memory"):
        standalone(with_teacher(body))


class KeepsFeatures(nn.Linear):
    def forward(self, x):
        self.features = super().forward(x)
        return self.features.relu()


def reads_the_teachers_features(m, y):
    with torch.no_grad():
        m.teacher(y)
    return y + m.teacher.features


def passes_through_no_grad(m, y):
    with torch.no_grad():
        return m.same(y)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (reads_the_teachers_features, r"reach teacher\.bias in the part and not in the model"),
        (passes_through_no_grad, r"reach a\.bias in the model and not in the part"),
    ],
)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_gradients_that_detaching_cannot_mimic(op, message, mode):
    model = between(op, teacher=KeepsFeatures(4, 4), same=nn.Identity())
    with pytest.raises(ModflowError, match=message):
        standalone(model, mode=mode)


class FreezesItsStem(Net):
    def train(self, mode=True):
        super().train(mode)
        if mode:
            self.a.requires_grad_(False)
        return self


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_stem_that_train_freezes_stays_frozen(mode):
    model = FreezesItsStem(lambda m, x: m.c(m.a(x)))
    part = standalone(model, mode=mode)
    assert model.a.weight.requires_grad
    assert_trains_like(part, model)


class ChangesASetting(Net):
    def train(self, mode=True):
        self.noise.inplace = None if mode else False
        return super().train(mode)


def test_a_setting_that_train_changes_is_found_behind_a_closed_gate():
    members = {"noise": nn.Dropout(), "gate": nn.Parameter(torch.zeros(()))}
    part = standalone(ChangesASetting(lambda m, x: m.c(x + m.gate * m.noise(x)), **members))
    with pytest.raises(AssertionError, match=r"own train\(\) sets noise\.inplace"):
        part.train()(torch.randn(TOKENS))


def test_an_update_after_the_last_output_in_train_mode_gives_a_warning():
    def body(m, x):
        y = m.c(m.a(x) + m.teacher(x))
        if m.training:
            m.teacher.weight.lerp_(m.a.weight.detach(), 0.1)
        return y

    with pytest.warns(UserWarning, match=r"updates teacher\.weight after this part's last output"):
        standalone(with_teacher(body))


def test_parameters_that_share_their_memory_stay_tied():
    model = between(lambda m, y: y)
    model.b.weight = nn.Parameter(model.a.weight.detach().T)
    model.c.bias = nn.Parameter(model.a.weight.detach()[:, 1])
    assert_trains_like(saved_and_loaded(standalone(model)), model)


class HasExtraState(Net):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


def test_code_that_runs_on_loading_a_checkpoint_gives_a_warning():
    hooked = between(lambda m, y: y)
    hooked.register_load_state_dict_post_hook(lambda module, keys: None)
    for model in (hooked, HasExtraState(lambda m, x: m.c(x))):
        with pytest.warns(UserWarning, match="runs when a checkpoint is loaded"):
            modflow.trace(model, TOKENS).extract("c", standalone=True)


def test_a_buffer_that_is_assigned_anew_is_named():
    def centred(m, y):
        m.centre = 0.9 * m.centre + 0.1 * y.detach().mean()
        return y - m.centre

    with pytest.raises(ModflowError, match="replaces the buffer centre"):
        standalone(between(centred, centre=nn.Buffer(torch.zeros(()))))


def test_flatten_parameters_asserts_no_dtype():
    def recurrent(m, y):
        m.lstm.flatten_parameters()
        return m.lstm(y)[0]

    model, x = between(recurrent, lstm=nn.LSTM(4, 4)), torch.randn(3, 5, 4).double()
    assert_close(standalone(model).double()(x), model.double()(x))


def test_a_branch_that_was_not_taken_can_be_exported():
    model, x = between(lambda m, y: y[:, :16] if y.size(1) > 16 else y), torch.randn(3, 9, 4)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    exported = torch.export.export(standalone(model), (torch.randn(2, 5, 4),), dynamic_shapes=sizes)
    assert_close(exported.module()(x), model(x))


def test_the_name_of_a_module_whose_weight_is_used_before_its_call():
    model, x = large(lambda m, x: m.c(m.b(F.linear(x, m.b.weight.T)))), torch.randn(TOKENS)
    traced = modflow.trace(model, TOKENS)
    with pytest.warns(UserWarning, match="its first call, name 'b:2'"):
        assert_close(traced.extract("b")(x), x @ model.b.weight)
    assert_close(traced.extract("b:2", standalone=True)(x), model.b(x @ model.b.weight))
    with pytest.raises(ModflowError, match="its first call, name 'b:2'"):
        modflow.trace(large(lambda m, x: m.c(m.b(m.a(x - m.b.bias)))), TOKENS).extract("b")


class Quantizer(nn.Module):
    """Updates its codebook from two moving averages, after the lookup."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(6, 4).requires_grad_(False)
        self.counts, self.sums = nn.Buffer(torch.ones(6)), nn.Buffer(self.codes.weight.clone())

    def forward(self, z):
        indices = torch.cdist(z, self.codes.weight).argmin(-1)
        nearest, chosen = self.codes(indices), F.one_hot(indices, 6).flatten(0, 1).float()
        if self.training:
            self.counts.data.lerp_(chosen.sum(0), 0.1)
            self.sums.data.lerp_(chosen.T @ z.detach().flatten(0, 1), 0.1)
            self.codes.weight.data.copy_(self.sums / self.counts[:, None])
        return z + (nearest - z).detach()


class Averaging(nn.Module):
    """Keeps a mean that only eval mode reads."""

    def __init__(self):
        super().__init__()
        self.fc, self.mean = nn.Linear(4, 4), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        y = self.fc(x)
        if self.training:
            self.mean.lerp_(y.detach().mean((0, 1)), 0.1)
        return y if self.training else y - self.mean


@pytest.mark.parametrize("is_standalone", [False, True])
@pytest.mark.parametrize("cut", [None, "b"])
@pytest.mark.parametrize("kind", [Quantizer, Averaging])
def test_state_that_the_outputs_do_not_read_is_updated(kind, cut, is_standalone):
    model = between(lambda m, y: m.k(y), k=kind())
    twin = copy.deepcopy(model)
    part = modflow.trace(model, TOKENS, mode="train").extract("c", cut, standalone=is_standalone)
    for training in (True, True, True, False):
        x = torch.randn(TOKENS)
        actual = part.train(training)(twin.b(twin.a(x)) if cut else x)
        assert_close(actual, twin.train(training)(x))


def test_an_update_that_needs_a_skipped_layer_gives_a_warning():
    def body(m, x):
        y = m.a(x) - m.mean
        m.mean.copy_(m.b(x).detach().mean())
        return m.c(y)

    traced = modflow.trace(large(body, mean=nn.Buffer(torch.zeros(()))), TOKENS)
    with pytest.warns(UserWarning, match="updates mean after .* or in code that it skips"):
        assert "b.weight" not in traced.extract("c").state_dict()


def test_a_default_part_lists_the_layers_that_were_dropped_in_the_trace():
    def body(m, x):
        for layer in m.layers:
            x = x if m.training and torch.rand(()) < 0.5 else layer(x)
        return m.c(x)

    model = large(body, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(20)))
    assert len(modflow.trace(model, TOKENS, mode="train").extract("c").layers.state_dict()) == 40


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_batch_norm_that_the_model_calls_for_a_second_view(mode):
    def body(m, x):
        first, second = m.norm(x), m.norm(x.flip(0) + 1)
        return m.c(first), second

    model, x = large(body, norm=nn.BatchNorm1d(4)), torch.randn(5, 4)
    with pytest.warns(UserWarning, match=r"updates .*norm\.running_mean"):
        part = standalone(model, size=(3, 4), mode=mode)
    assert_close(part.train()(x), model.train()(x)[0])


def test_an_input_whose_values_cannot_be_reordered():
    def body(m, x):
        assert (x[..., 0] < x[..., -1]).all()
        return m.c(x)

    model, x = large(body), torch.randn(TOKENS).sort().values
    assert_close(modflow.trace(model, input_data=x).extract("c", standalone=True)(x), model(x))


def test_a_part_for_train_mode_takes_the_branch_with_gradients():
    model = between(lambda m, y: y.relu() if torch.is_grad_enabled() else y)
    assert_trains_like(standalone(model, mode="train"), model)


def test_a_cut_that_train_mode_runs_in_a_reentrant_checkpoint():
    def body(m, x):
        return m.c(checkpoint(m.b, m.a(x), use_reentrant=True) if m.training else m.b(m.a(x)))

    model, y = large(body), torch.randn(TOKENS)
    assert_close((tail := standalone(model, "c", "b"))(y), model.c(y))
    with pytest.raises(AssertionError, match="inside a reentrant checkpoint"):
        tail.train()(y)
